"""The fusions that newer families need: other activations, biases, and widths that end half-way through a tile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, assert_trees_close_and_unscaled, both_passes, normal, relative_error

from nybble.framework.activations import ClampedSwiglu, geglu, swiglu
from nybble.framework.recipes import RECIPES
from nybble.layers import MLP, Block, Linear, MoE, RMSNorm
from nybble.layers.norm import Stream, add_normalized
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm import add_gemm, kernel
from nybble.pallas_kernels.gemm.residual import gemm_with_residual
from nybble.pallas_kernels.operand import Operand
from nybble.train.step.compilation import compile_with_kernels

pytestmark = pytest.mark.usefixtures("hopper")
gpu, exhaustive = pytest.mark.gpu, pytest.mark.exhaustive
BF16, CLAMPED = jnp.bfloat16, ClampedSwiglu(limit=1.5)


def results(layer, shape, kernels=()):
    """The output and all gradients of a layer whose vectors are random, once sure that it runs these `kernels`."""
    for seed, (path, variable) in enumerate(nnx.to_flat_state(nnx.state(layer, nnx.Param))):
        if "bias" in path[-1] or path[-1] == "scale":
            variable[...] += normal(*variable.shape, seed=seed) / 2
    (graph, state), x = nnx.split(layer), normal(*shape, dtype=BF16)

    def call(state, x):
        return nnx.merge(graph, state)(x, key=jax.random.key(0))

    out = jax.eval_shape(call, state, x).shape
    # All tokens share a part of the cotangent, so that the biases' gradients are no sums that cancel.
    arguments = normal(*out, seed=1) + normal(out[-1], seed=2), state, x
    traced = both_passes(call).trace(*arguments)
    assert not [name for name in kernels if name not in str(traced.jaxpr)]
    return compile_with_kernels(traced.lower())(*arguments)


@pytest.mark.parametrize(
    ("activation", "tokens", "width", "ffn"),
    [
        pytest.param(geglu, 128, 128, 192, marks=exhaustive),
        pytest.param(geglu, 2304, 1152, 1792, marks=gpu),
        pytest.param(CLAMPED, 1100, 576, 1216, marks=gpu),
        pytest.param(swiglu, 2304, 704, 2880, marks=gpu),
    ],
)
def test_an_mlp(activation, tokens, width, ffn):
    def run(backend, *kernels):
        layer = MLP(width, ffn, activation=activation, recipe="mxfp8", backend=backend, rngs=nnx.Rngs(0))
        return results(layer, (tokens, width), kernels)

    ours = run("auto", f"gemm_{activation.name}", "gemm_swiglu_gradient")
    assert_trees_close_and_unscaled(ours, run("reference_folded"), 2.5e-2)


WIDE_RECIPES = [name for name, recipe in RECIPES.items() if recipe.matmuls and not recipe.narrow_slopes]


@pytest.mark.parametrize(
    ("recipe", "activation", "tokens", "width", "ffn"),
    [
        pytest.param("fp8_per_token", CLAMPED, 128, 128, 192, marks=exhaustive),
        *(pytest.param(recipe, geglu, 2304, 1152, 1792, marks=gpu) for recipe in WIDE_RECIPES),
        *(pytest.param(recipe, CLAMPED, 1100, 576, 2880, marks=gpu) for recipe in ("mxfp8", "fp8", "nvfp4")),
        pytest.param("quartet", CLAMPED, 1088, 576, 2880, marks=gpu),
    ],
    ids=str,
)
def test_an_mlp_with_biases_that_keeps_its_gates_and_values(recipe, activation, tokens, width, ffn):
    """The reference is given the activation as a plain function, which XLA applies and differentiates."""

    def run(backend, activation, *kernels):
        options = {"recipe": recipe, "backend": backend, "rngs": nnx.Rngs(0)}
        layer = MLP(width, ffn, activation=activation, **options)
        layer.up = Linear(width, 2 * ffn, parts=2, use_bias=True, **options)
        layer.down = Linear(ffn, width, use_bias=True, **options)
        return results(layer, (tokens, width), kernels)

    ours = run("auto", activation, "basis_chained" if recipe == "quartet" else f"gemm_{activation.name}_backward")
    expected = run(
        "reference_folded", lambda x: jax.lax.optimization_barrier(activation(jax.lax.optimization_barrier(x)))
    )
    assert_trees_close_and_unscaled(ours, expected, 3e-2 if "fp8" in recipe else 8e-2)


@pytest.mark.parametrize(
    ("recipe", "tokens", "width", "ffn"),
    [
        pytest.param("mxfp8", 40, 64, 64, marks=exhaustive),
        pytest.param("bf16", 40, 64, 64, marks=exhaustive),
        pytest.param("mxfp8", 1500, 832, 832, marks=gpu),
        pytest.param("mxfp8", 1500, 448, 704, marks=gpu),
        pytest.param("bf16", 1500, 832, 832, marks=gpu),
        pytest.param("fp8", 1500, 448, 704, marks=gpu),
        *(pytest.param(recipe, 1500, 448, 768, marks=gpu) for recipe in WIDE_RECIPES),
    ],
)
def test_experts_with_biases(recipe, tokens, width, ffn):
    def run(backend):
        options = {"experts": 2 if tokens < 128 else 5, "top_k": 2, "use_bias": True, "activation": CLAMPED}
        return results(MoE(width, ffn, **options, recipe=recipe, backend=backend, rngs=nnx.Rngs(0)), (1, tokens, width))

    tolerance = 1.5e-2 if recipe == "bf16" else 4e-2 if "fp8" in recipe else 0.1
    assert_trees_close_and_unscaled(run("auto"), run("reference_folded"), tolerance)


@pytest.mark.parametrize(
    ("recipe", "shape"),
    [
        pytest.param("fp8_per_token", (70, 128, 192), marks=exhaustive),
        *(pytest.param(recipe, (1500, 704, 2880), marks=gpu) for recipe in ("mxfp8", *WIDE_RECIPES[:5])),
        pytest.param("mxfp8", (4224, 640, 5120), marks=gpu),
    ],
    ids=str,
)
def test_a_gemm_adds_the_bias(recipe, shape):
    (tokens, inputs, outputs), bias = shape, normal(shape[2], seed=3)
    layer, x = (
        Linear(inputs, outputs, recipe=recipe, use_bias=True, rngs=nnx.Rngs(0)),
        normal(tokens, inputs, dtype=BF16),
    )
    call, (graph, state) = jax.jit(lambda state: nnx.merge(graph, state)(x)), nnx.split(layer)
    without, state["bias"] = np.float32(call(state)), nnx.Param(bias)
    assert layer.fuses_bias(x) and relative_error(call(state), without + bias) < 3e-3


@pytest.mark.parametrize(
    "shape", [(128, 64), pytest.param((4224, 2880), marks=gpu), pytest.param((4224, 1216), marks=gpu)], ids=str
)
def test_a_gemm_adds_a_bias_and_a_residual_stream_that_ends_within_a_tile(shape):
    (x, w), stream = (normal(size, 128, seed=size, dtype=BF16) for size in shape), normal(*shape, dtype=BF16)
    left, bias = Operand(x, tensor_scale=jnp.float32(0.1)), normal(shape[1], seed=1)
    total, squares = jax.jit(gemm_with_residual)(left, Operand(w).with_bias(bias), stream)
    assert relative_error(total, np.float32(stream) + 0.1 * np.float32(x) @ np.float32(w).T + bias) < 3e-3
    np.testing.assert_allclose(squares, np.sum(np.float32(total) ** 2, 1), rtol=1e-5)


@pytest.mark.parametrize("shape", [pytest.param((64, 192), marks=exhaustive), pytest.param((2880, 2880), marks=gpu)])
def test_a_weights_gradient_that_ends_within_a_tile_is_written_in_place(shape):
    x, dy = (Operand(normal(size, 256, seed=seed, dtype=BF16)) for seed, size in enumerate(shape))
    expected = np.float32(x.data) @ np.float32(dy.data).T
    product, squares = jax.jit(lambda x, dy: kernel.gemm_with_squares(x, dy, BF16, shape))(x, dy)
    assert relative_error(product, expected) < 3e-3
    np.testing.assert_allclose(squares, np.sum(np.float64(product) ** 2), rtol=1e-5)
    if jax.default_backend() == "gpu":  # TMA's reductions cannot be interpreted.
        add = jax.jit(lambda total: add_gemm(Accumulator(total, jnp.int32(1), False), x, dy, in_kernel=True))
        total = add(jnp.ones((3, *shape)))
        assert relative_error(total[1], expected + 1) < 1e-5 and (total[::2] == 1).all()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 3, 192), BF16),
        *(pytest.param((2, 700, width), BF16, marks=gpu) for width in (2560, 2880, 5376, 16384)),
        pytest.param((1, 77, 1001), jnp.float16, marks=gpu),
    ],
    ids=str,
)
def test_a_norm_after_a_sublayer_is_added_to_the_stream(shape, dtype):
    """Tokens differ in size by 2^12, and one of them is zero."""

    def ours(residual, x, scale):
        layer = RMSNorm(len(scale), epsilon=1e-4)
        layer.scale = nnx.Param(scale)
        return add_normalized(residual, Stream(x), layer, "auto")

    def plain(residual, x, scale):
        return residual + x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-4) * scale

    sizes = 2.0 ** (np.arange(shape[1]) * 5 % 13 - 6) * (np.arange(shape[1]) != 1)
    x, residual = (normal(*shape) * sizes[:, None]).astype(dtype), normal(*shape, seed=3, dtype=dtype)
    cotangent, scale = normal(*shape, seed=1, dtype=dtype), normal(shape[-1], seed=2)
    total, squares = jax.jit(ours)(residual, x, scale)
    np.testing.assert_allclose(squares, np.sum(np.float32(total) ** 2, -1), rtol=1e-3)  # The interpreter rounds less.
    actual = both_passes(lambda *given: ours(*given).value)(cotangent, residual, x, scale)
    assert_trees_close(actual, both_passes(plain)(cotangent, *map(jnp.float32, (residual, x)), scale), 3e-3)


_BIASED_EXPERTS = {"experts": 4, "top_k": 4, "use_bias": True, "activation": CLAMPED}
BLOCKS = {
    "gemma3": (
        {"head_dim": 256, "qk_norm": True, "window": 200, "norms": "both", "activation": geglu},
        "gemm_geglu gemm_squares rotary_backward norm_residual norm_backward",
    ),
    "olmo3": (
        {"head_dim": 128, "qk_norm": "all_heads", "window": 200, "norms": "after"},
        "gemm_swiglu gemm_squares rotary_backward norm_residual norm_backward",
    ),
    "glm4_moe": (
        {"head_dim": 128, "qk_norm": True, "qkv_bias": True, "rotary_fraction": 0.5}
        | {"moe": {"experts": 4, "top_k": 4, "score": "sigmoid", "shared_experts": 1}},
        "gemm_swiglu gemm_residual rotary_backward grouped_rows",
    ),
    "gpt_oss": (
        {"head_dim": 64, "qkv_bias": True, "out_bias": True, "sinks": True, "window": 128, "moe": _BIASED_EXPERTS},
        "gemm_rope gemm_residual grouped_rows",
    ),
    "qwen3_5": (
        {"head_dim": 256, "qk_norm": True, "rotary_fraction": 0.25, "output_gate": True},
        "gemm_swiglu gemm_residual rotary_backward",
    ),
}


def kernels_of(family, recipe):
    """cuBLAS runs the other unquantised matmuls, and the shared experts'."""
    names, has_experts = BLOCKS[family][1].split(), "moe" in BLOCKS[family][0]
    kept = "gemm_geglu", *["gemm_swiglu"] * (not has_experts)
    return [name for name in names if recipe != "bf16" or name in kept or not name.startswith("gemm")]


def block_of(family, recipe, backend="auto"):
    backends = {"backend": backend, "attention_backend": backend.removesuffix("_folded")}
    return Block(576, 4, 448, kv_heads=2, recipe=recipe, **backends, **BLOCKS[family][0], rngs=nnx.Rngs(0))


@gpu
@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "fp8", "fp8_per_token", "nvfp4", "quartet"])
@pytest.mark.parametrize("family", BLOCKS)
def test_a_whole_block(family, recipe):
    """Every token takes every expert, so that rounding flips no choice. It still moves the later matmuls' codes."""
    ours = results(block_of(family, recipe), (2, 640, 576), kernels_of(family, recipe))
    expected = results(block_of(family, recipe, "reference_folded"), (2, 640, 576))
    assert_trees_close(ours, expected, 2e-2 if recipe == "bf16" else 0.15 if "fp8" in recipe else 0.4)
    assert_trees_close(*jax.tree.map(np.linalg.norm, (ours, expected)), 0.06)
