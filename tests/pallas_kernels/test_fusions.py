"""What the Hopper kernels compute on the way in or out, against the same steps one after another."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, assert_trees_close_and_unscaled, both_passes, hostile, normal, relative_error

from nybble.framework import straight_through
from nybble.framework.activations import ClampedSwiglu, activate_with_derivatives, geglu, glu, swiglu
from nybble.framework.recipes import RECIPES
from nybble.layers import MLP, Block, RMSNorm, Transformer
from nybble.layers.norm import Stream, branch_off
from nybble.pallas_kernels import norm
from nybble.pallas_kernels.gemm import gemm_with_chain_rule, gemm_with_derivatives
from nybble.pallas_kernels.gemm.residual import gemm_with_residual
from nybble.pallas_kernels.linear.dense import LinearPasses, Role
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize import basis
from nybble.pallas_kernels.quantize.deferred import Activated, Chained, Narrowed, Normalized, Padded
from nybble.pallas_kernels.seeds import Seeds
from nybble.train.step.compilation import compile_with_kernels

pytestmark = pytest.mark.usefixtures("hopper")
gpu, slow = pytest.mark.gpu, pytest.mark.slow
BF16, MXFP8 = jnp.bfloat16, RECIPES["mxfp8"]


@functools.partial(jax.jit, static_argnums=(1, 2))
def operands(x, backend, role=Role.GRADIENT):
    return LinearPasses(MXFP8, backend).quantize(x, role, Seeds(), (True, True))


def assert_quantised_as_its_value(deferred):
    assert f"quantize_{type(deferred).__name__.lower()}" in str(operands.trace(deferred, "hopper").jaxpr)
    expected = operands(jax.jit(lambda x: x.padded().value())(deferred), "reference_folded")
    for ours, theirs in zip(*map(jax.tree.leaves, (operands(deferred, "hopper"), expected)), strict=True):
        np.testing.assert_array_equal(np.float32(ours), np.float32(theirs))


@pytest.mark.parametrize("shape", [(128, 512), pytest.param((2304, 3200), marks=gpu)], ids=str)
def test_a_weight_is_narrowed_as_it_is_loaded(shape):
    assert_quantised_as_its_value(Narrowed(hostile(*shape), BF16))


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(
    "shape", [pytest.param((192, 64), marks=pytest.mark.exhaustive), pytest.param((2880, 832), marks=gpu)], ids=str
)
def test_a_matrix_is_padded_as_it_is_loaded(shape, is_wide):
    assert_quantised_as_its_value(Padded(Narrowed(hostile(*shape), BF16) if is_wide else hostile(*shape, dtype=BF16)))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((128, 448), BF16), pytest.param((2304, 2880), BF16, marks=gpu), pytest.param((896, 640), jnp.float16, marks=gpu)],
    ids=str,
)
def test_an_input_is_normalised_as_it_is_loaded(shape, dtype):
    x = hostile(*shape, dtype=dtype)
    assert_quantised_as_its_value(Normalized(x, norm.row_factors(x, 1e-6), normal(shape[1], seed=1)))


MEASURING = ["fp8", "fp8_per_token", "fp8_blockwise", "nvfp4", "nvfp4_per_token"]


@pytest.mark.parametrize(
    ("recipe", "shape"),
    [
        ("fp8_per_token", (128, 128)),
        pytest.param("nvfp4", (128, 192), marks=pytest.mark.exhaustive),
        *(pytest.param(recipe, (2304, 2880), marks=gpu) for recipe in MEASURING),
    ],
    ids=str,
)
def test_a_norm_that_has_to_be_measured_is_not_stored_either(recipe, shape):
    ours = jax.jit(lambda x: LinearPasses(RECIPES[recipe], "hopper").quantize(x, Role.INPUT, Seeds(), (True, True)))
    x = hostile(*shape, dtype=BF16)
    deferred = Normalized(x, norm.row_factors(x, 1e-6), normal(shape[1], seed=1))
    stored = jax.jit(lambda x: x.padded().value())(deferred)
    assert "nybble_quantize_normalized" in str(ours.trace(deferred).jaxpr)
    for actual, expected in zip(*map(jax.tree.leaves, (ours(deferred), ours(stored))), strict=True):
        np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


def hostile_gates_and_values(shape, parts, dtype=BF16):
    """Some gates are far enough out for an exponential to overflow."""
    hidden = jnp.clip(hostile(shape[0], 2 * shape[1]), -200, 200).astype(dtype)
    return tuple(jnp.split(hidden, parts, 1))


@pytest.mark.parametrize(
    ("activation", "parts", "shape"),
    [
        (glu, 2, (128, 64)),
        pytest.param(glu, 2, (2304, 2048), marks=gpu),
        pytest.param(geglu, 1, (2304, 2880), marks=gpu),
    ],
    ids=str,
)
def test_an_activation_is_applied_as_it_is_loaded(activation, parts, shape):
    deferred = Activated(hostile_gates_and_values(shape, parts), activation)
    assert f"quantize_{type(deferred.padded()).__name__.lower()}" in str(operands.trace(deferred, "hopper").jaxpr)
    expected = operands(jax.jit(lambda x: x.padded().value())(deferred), "reference_folded")
    for ours, theirs in zip(*map(jax.tree.leaves, (operands(deferred, "hopper"), expected)), strict=True):
        # The kernel's exponential is approximate, which now and then moves a value by one step.
        assert np.mean(np.float32(ours) != np.float32(theirs)) < 2e-3


@pytest.mark.parametrize(
    ("activation", "parts", "shape", "dtype"),
    [
        (geglu, 1, (100, 192), BF16),
        pytest.param(glu, 2, (128, 64), BF16, marks=pytest.mark.exhaustive),
        pytest.param(glu, 2, (4352, 2048), BF16, marks=gpu),
        pytest.param(ClampedSwiglu(), 1, (4300, 2880), BF16, marks=gpu),
        pytest.param(swiglu, 1, (4352, 2304), jnp.float16, marks=gpu),
    ],
    ids=str,
)
def test_a_gemm_applies_the_chain_rule_of_an_activation(activation, parts, shape, dtype):
    dy, w = (normal(size, 128, seed=size, dtype=dtype) for size in shape)
    activated = Activated(hostile_gates_and_values(shape, parts, dtype), activation)
    multiply = jax.jit(functools.partial(gemm_with_chain_rule, in_kernel=True))
    actual = multiply(Operand(dy, tensor_scale=jnp.float32(0.1)), Operand(w), activated).parts
    _, pull_back = jax.vjp(activation, jnp.concatenate(activated.parts, 1).astype(jnp.float32))
    (expected,) = pull_back(jnp.asarray(0.1 * np.float32(dy) @ np.float32(w).T))
    np.testing.assert_allclose(np.float32(jnp.concatenate(actual, 1)), expected, rtol=1e-2, atol=2e-3)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 11, 330), BF16),
        pytest.param((2, 700, 2880), BF16, marks=gpu),
        pytest.param((1, 700, 8192), BF16, marks=gpu),
        pytest.param((1, 700, 5001), BF16, marks=gpu),
        pytest.param((3, 1001, 4096), BF16, marks=gpu),
        pytest.param((2, 700, 1152), jnp.float16, marks=gpu),
        pytest.param((1, 1, 128), BF16, marks=gpu),
    ],
    ids=str,
)
def test_the_gradients_of_a_norm_and_the_stream_that_it_branches_off(shape, dtype):
    """Rows differ in size by 2^12, and one of them is zero."""
    sizes = 2.0 ** (jnp.arange(shape[1]) % 13 - 6)
    x, scale = (normal(*shape) * sizes[:, None]).at[0, 3:4].set(0).astype(dtype), normal(shape[2], seed=1)
    cotangent, epsilon = normal(2, *shape, seed=2).astype(dtype), 1e-4

    def ours(x, scale):
        layer = RMSNorm(len(scale), epsilon=epsilon)
        layer.scale = nnx.Param(scale)
        stream, branch = branch_off(Stream(x), layer, "auto")
        return jnp.stack([stream, branch.value])

    def plain(x, scale):
        return jnp.stack([x, x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + epsilon) * scale])

    assert "nybble_norm_backward" in str(both_passes(ours).trace(cotangent, x, scale).jaxpr)
    y, dx, dscale = both_passes(ours)(cotangent, x, scale)
    expected = both_passes(plain)(cotangent, x.astype(jnp.float32), scale)
    assert relative_error(y, expected[0]) < 3e-3 and relative_error(dscale, expected[2]) < 1e-5
    errors = np.linalg.norm(np.float32(dx) - expected[1], axis=-1) / np.linalg.norm(expected[1], axis=-1)
    assert errors.max() < 3e-3


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((128, 192), BF16), pytest.param((2304, 1664), BF16, marks=gpu), pytest.param((896, 640), jnp.float16, marks=gpu)],
    ids=str,
)
def test_a_gradient_goes_through_the_swiglu_derivatives_as_it_is_loaded(shape, dtype):
    """With 192 features, the derivatives are padded and their gradient is not."""
    _, derivatives = jax.jit(activate_with_derivatives)(3 * normal(shape[0], 2 * shape[1], dtype=dtype))
    assert_quantised_as_its_value(Chained(hostile(*shape, dtype=dtype) / 64, derivatives))


@slow
@pytest.mark.parametrize(
    ("shape", "backend"),
    [
        ((70, 100, 256), "hopper"),
        pytest.param((2500, 1100, 3328), "hopper", marks=gpu),
        pytest.param((2304, 1280, 1792), "hopper_exact", marks=gpu),
    ],
    ids=str,
)
def test_the_epilogue_gives_the_activation_and_its_derivatives(shape, backend):
    (m, k, n), passes = shape, LinearPasses(MXFP8, backend)
    x = (hostile(m, k, dtype=BF16) / 16).at[3, 5].set(jnp.nan)
    a, b = operands(x, backend)[0], operands(normal(k, n, seed=1, dtype=BF16) / 8, backend)[1]
    activation, derivatives = jax.jit(lambda a, b: gemm_with_derivatives(a, b, (m, n), BF16, swiglu, in_kernel=True))(
        a, b
    )
    expected, of_product = jax.jit(lambda a, b: activate_with_derivatives(passes.multiply(a, b, (m, n), BF16)))(a, b)
    ones = jnp.ones((m, n // 2))
    for ours, theirs in ((activation, expected), (derivatives.chain(ones), of_product.chain(ones))):
        ours, theirs = np.float32(ours), np.float32(theirs)
        assert np.isnan(ours[3]).all() and np.isnan(ours).sum() == ours.shape[1]
        # The kernel's exponential is approximate, which now and then moves a value by one step.
        assert np.mean(~np.isclose(ours, theirs, rtol=0, atol=1e-30, equal_nan=True)) < 2e-3
        np.testing.assert_allclose(ours, theirs, rtol=0.13, atol=1e-4)


@pytest.mark.parametrize(
    "shape",
    [pytest.param((128, 128, 128), marks=pytest.mark.exhaustive), pytest.param((2304, 1280, 1664), marks=gpu)],
    ids=str,
)
def test_a_whole_mlp(shape):
    tokens, width, ffn = shape

    def passes(recipe, backend):
        graph, state = nnx.split(MLP(width, ffn, recipe=recipe, backend=backend, rngs=nnx.Rngs(0)))
        run = both_passes(lambda state, x: nnx.merge(graph, state)(x))
        return run(normal(tokens, width, seed=1), state, normal(tokens, width, dtype=BF16))

    actual = passes(MXFP8, "hopper")
    assert_trees_close(actual, passes(MXFP8, "reference"), 1.5e-2)  # Small differences move a few codes.
    assert_trees_close(actual, passes(dataclasses.replace(MXFP8, narrow_slopes=False), "reference"), 5e-2)


@gpu
@pytest.mark.parametrize(("recipe", "tolerance"), [("bf16", 1e-2), ("mxfp8", 7e-2)])
def test_a_whole_block(recipe, tolerance):
    """In MXFP8 each difference moves some codes of the next product, and the last is the eighth in a row."""

    def passes(backend):
        graph, state = nnx.split(Block(640, 5, 896, recipe=recipe, backend=backend, rngs=nnx.Rngs(0)))
        run = both_passes(lambda state, x: nnx.merge(graph, state)(x))
        arguments = normal(2, 576, 640, seed=1), state, normal(2, 576, 640, dtype=BF16)
        assert ("nybble_norm_backward" in str(run.trace(*arguments).jaxpr)) == (backend == "auto")
        return run(*arguments)

    assert_trees_close(passes("auto"), passes("reference"), tolerance)


@pytest.mark.parametrize(
    "shape", [pytest.param((128, 256), marks=slow), pytest.param((4224, 1280), marks=gpu)], ids=str
)
def test_a_gemm_adds_the_residual_stream(shape):
    (x, w), stream = (normal(size, 128, seed=size, dtype=BF16) for size in shape), normal(*shape, dtype=BF16)
    total, squares = jax.jit(gemm_with_residual)(Operand(x, tensor_scale=jnp.float32(0.1)), Operand(w), stream)
    assert relative_error(total, np.float32(stream) + 0.1 * np.float32(x) @ np.float32(w).T) < 3e-3
    np.testing.assert_allclose(squares, np.sum(np.float32(total) ** 2, 1), rtol=1e-5)


@gpu
def test_blocks_whose_gemms_apply_rope_and_hand_on_the_residual_stream():
    def passes(backend):
        options = {"scan": True, "recipe": "mxfp8", "backend": backend, "attention_backend": backend, "kv_heads": 2}
        model = Transformer(vocab_size=1024, width=256, layers=2, heads=4, ffn=256, rngs=nnx.Rngs(0), **options)
        (graph, state), cotangent = nnx.split(model), normal(4, 256, 256)
        run = both_passes(lambda state: nnx.merge(graph, state).features(np.arange(1024).reshape(4, 256))[0])
        traced = run.trace(cotangent, state)
        assert all((name in str(traced.jaxpr)) == (backend == "auto") for name in ("gemm_rope", "gemm_residual"))
        output, gradients = compile_with_kernels(traced.lower())(cotangent, state)
        return output, gradients["embedding"], gradients["blocks"]

    # Each difference moves some codes of the later matmuls.
    assert_trees_close_and_unscaled(passes("auto"), passes("reference"), 0.15)


@pytest.mark.parametrize(
    ("role", "expected"), [(Role.INPUT, [False, False]), (Role.WEIGHT, [True, True]), (Role.GRADIENT, [False, True])]
)
def test_just_the_second_operands_share_their_bases(role, expected):
    sizes = 2.0 ** (jnp.arange(64) % 2)
    found = operands(jnp.outer(sizes, sizes), "reference_folded", role)
    assert [len(np.unique(each.k_block_scales)) == 1 for each in found] == expected


@pytest.mark.parametrize("operand", [0, 1], ids=["x", "w"])
@pytest.mark.parametrize("shape", [(2, 64, 128), pytest.param((3, 1344, 2176), marks=gpu)], ids=str)
def test_the_change_of_basis(shape, operand):
    recipe = RECIPES["quartet"]
    x = hostile(shape[0] * shape[1], shape[2], dtype=BF16).reshape(shape)
    arguments = normal(*shape, seed=1), x
    ours = both_passes(lambda x: basis.prepare(x, recipe, operand, "hopper"))
    assert "nybble_basis" in str(ours.trace(*arguments).jaxpr)
    rotated, gradient = ours(*arguments)
    expected = both_passes(lambda x: straight_through.prepare(x, recipe, operand))(*arguments)
    assert np.mean(rotated != expected[0]) < 1e-3 and relative_error(rotated, expected[0]) < 1e-3
    # XLA rounds the gradient once more, and a value that is rounded the other way may change its block's mask.
    assert relative_error(gradient, expected[1]) < 1e-2
    unmasked = jax.vjp(lambda x: straight_through.hadamard.change_basis(x, 32, -1 - operand), x)[1]
    assert relative_error(gradient, unmasked(arguments[0].astype(BF16))[0]) > 0.1


@pytest.mark.parametrize(
    "shape", [pytest.param((64, 192), marks=pytest.mark.exhaustive), pytest.param((1344, 2880), marks=gpu)], ids=str
)
def test_the_change_of_basis_computes_a_norm_or_an_activation_as_it_loads(shape):
    recipe, x = RECIPES["quartet"], hostile(*shape, dtype=BF16)
    normalized = Normalized(x, norm.row_factors(x, 1e-6), normal(shape[1], seed=1))
    for source in normalized, Activated(hostile_gates_and_values(shape, 2), glu):
        ours = jax.jit(lambda source: basis.prepare(jnp.zeros_like(x), recipe, 0, "hopper", source))(source)
        expected = straight_through.prepare(jax.jit(lambda x: x.value())(source), recipe, 0)
        assert relative_error(ours, expected) < 1e-3


@pytest.mark.parametrize(
    ("shape", "parts"),
    [
        pytest.param((64, 192), 1, marks=pytest.mark.exhaustive),
        pytest.param((1344, 2880), 1, marks=gpu),
        pytest.param((1344, 2048), 2, marks=gpu),
    ],
    ids=str,
)
def test_the_change_of_basis_goes_on_through_an_activation(shape, parts):
    def passes(is_fused):
        def prepare(source):
            value = jax.lax.optimization_barrier(source.value())
            return basis.prepare(value, RECIPES["quartet"], 0, "hopper", source if is_fused else None)

        source = Activated(hostile_gates_and_values(shape, parts), geglu, is_stored=True)
        return both_passes(prepare)(normal(*shape, seed=1), source)

    assert_trees_close(passes(True), passes(False), 4e-3)
