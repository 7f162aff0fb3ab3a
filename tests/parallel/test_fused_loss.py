import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_trees_close, assert_trees_close_and_unscaled, normal, relative_error

from nybble.framework.recipes import RECIPES
from nybble.layers import Transformer
from nybble.layers.attention.rope import Rope
from nybble.pallas_kernels import rotary, softmax
from nybble.pallas_kernels.mosaic import vary_like
from nybble.parallel.axis import Axis
from nybble.parallel.matmul import MatmulOptions, matmul
from nybble.parallel.matmul.weights import UNSPLIT, Split
from nybble.parallel.vocabulary import loss as loss_module
from nybble.parallel.vocabulary.head import Head
from nybble.parallel.vocabulary.loss import chunked_cross_entropy, fused_cross_entropy, summed_cross_entropy

VOCABULARY = 67
TARGETS = np.random.default_rng(0).integers(-20, VOCABULARY, (3, 11))


def expected(x, w):
    logits = jnp.einsum("bsk,kn->bsn", x.astype(jnp.float32), w[:, :VOCABULARY], precision="highest")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, np.maximum(TARGETS, 0))
    return jnp.sum(losses, where=TARGETS >= 0) / 7


def head(w, recipe="bf16", backend="auto"):
    return Head(w, MatmulOptions(RECIPES[recipe], backend))


def fused(chunk, targets=TARGETS):
    def loss(x, w):
        return fused_cross_entropy(x, head(w), targets, VOCABULARY, chunk) / 7

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


@pytest.mark.parametrize(
    ("chunk", "dtype", "scale", "tolerance"),
    [(1, "float32", 1, 1e-5), (8, "float32", 1e3, 1e-5), (1000, "float32", 1, 1e-5), (8, "bfloat16", 0.2, 1e-2)],
)
def test_the_loss_and_its_gradients_equal_optaxs(chunk, dtype, scale, tolerance):
    x, w = normal(3, 11, 20).astype(dtype), scale * normal(20, VOCABULARY + 5)
    assert_trees_close(fused(chunk)(x, w), jax.value_and_grad(expected, (0, 1))(x, w), tolerance)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, w: summed_cross_entropy(x @ w, TARGETS, VOCABULARY, z_loss=0.03),
        lambda x, w: fused_cross_entropy(x, head(w), TARGETS, VOCABULARY, 8, 0.03),
        lambda x, w: chunked_cross_entropy(lambda x: x @ w, x, TARGETS, VOCABULARY, UNSPLIT, 8, 0.03),
    ],
)
def test_a_z_loss_is_in_the_gradients_and_not_in_the_value(loss):
    def with_z_loss(x, w):
        squares = jax.nn.logsumexp(x @ w[:, :VOCABULARY], -1) ** 2
        return 7 * expected(x, w) + 0.03 * jnp.sum(squares, where=TARGETS >= 0), 7 * expected(x, w)

    x, w = normal(3, 11, 20), normal(20, VOCABULARY + 5)
    gradients, value = jax.jit(jax.grad(with_z_loss, (0, 1), has_aux=True))(x, w)
    assert_trees_close(jax.jit(jax.value_and_grad(loss, (0, 1)))(x, w), (value, gradients), 1e-5)


def test_no_targets_give_zeros():
    results = fused(8, np.full_like(TARGETS, -1))(normal(3, 11, 20), normal(20, VOCABULARY))
    assert not any(np.any(each) for each in jax.tree.leaves(results))


def test_a_nan_reaches_the_loss():
    loss, _ = fused(8, np.zeros_like(TARGETS))(normal(3, 11, 20).at[2, 10, 0].set(np.nan), normal(20, VOCABULARY))
    assert np.isnan(loss)


@pytest.mark.compile
def test_a_gpu_holds_the_weights_in_16_bits_and_one_chunk_of_logits(gpus):
    tokens, width, vocabulary, chunk = 16384, 4096, 128256, 2048
    types = ((1, tokens, width), "bfloat16"), ((width, vocabulary), "float32"), ((1, tokens), "int32")
    sharding = jax.sharding.SingleDeviceSharding(gpus[0])
    step = jax.value_and_grad(lambda x, w, ids: fused_cross_entropy(x, head(w), ids, vocabulary, chunk), (0, 1))
    with jax.default_device(gpus[0]):
        lowered = jax.jit(step).lower(*(jax.ShapeDtypeStruct(*each, sharding=sharding) for each in types))
    memory = lowered.compile({"xla_gpu_enable_triton_gemm": False}).memory_analysis()
    assert memory.temp_size_in_bytes < 1.05 * 2 * ((width + chunk) * vocabulary + tokens * width)


def exponentials_in_jax(x, w, targets, columns):
    logits = x.data.astype(jnp.float32) @ (w.data if w.k_first else w.data.T)
    logits = jnp.where(jnp.arange(w.rows) < columns, logits, -jnp.inf)
    shift, chosen = jnp.max(logits, 1), jnp.sum(logits, 1, where=jnp.arange(w.rows) == targets[:, None])
    return softmax.Exponentials(jnp.exp(logits - shift[:, None]), shift, jax.nn.logsumexp(logits, 1), chosen)


@pytest.mark.parametrize("chunk", [12, 100])
def test_the_epilogues_softmax_over_a_sharded_vocabulary(monkeypatch, chunk):
    """The interpreter runs on one device, so plain JAX stands in for the kernel. The last device has some padding."""
    monkeypatch.setattr(softmax, "exponentials", exponentials_in_jax)
    monkeypatch.setattr(loss_module, "has_softmax_kernel", lambda *_: True)
    split = Split(outputs=Axis((("tensor", 3),)))
    mesh, specs = jax.sharding.Mesh(jax.devices()[:3], "tensor"), (jax.P(None, "tensor"),) * 2

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=jax.P())
    def sharded(x, w):
        own = Head(w, MatmulOptions(RECIPES["bf16"], split=split))
        return split.outputs.sum(fused_cross_entropy(x, own, TARGETS.reshape(1, -1), VOCABULARY, chunk)) / 7

    x, w = normal(3, 11, 20), normal(20, VOCABULARY + 5)
    actual = jax.jit(jax.value_and_grad(lambda x, w: sharded(x.reshape(1, 33, 20), w), (0, 1)))(x, w)
    assert_trees_close(actual, jax.value_and_grad(expected, (0, 1))(x, w), 1e-5)


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_quantised_head_in_chunks_of_whole_blocks_equals_the_unfused_one(is_tied):
    x, targets = normal(1, 64, 32), np.arange(64)[None] - 3

    def gradients(recipe, chunk):
        options = {"tie_embeddings": is_tied, "overrides": {"head": recipe}, "loss_chunk": chunk, "dtype": "float32"}
        model = Transformer(vocab_size=64, width=32, layers=0, heads=1, ffn=32, rngs=nnx.Rngs(0), **options)
        loss, state = nnx.jit(nnx.value_and_grad(lambda model: model.summed_loss(x, targets)))(model)
        return loss, state["norm"], state["embedding" if is_tied else "head"]

    fused = gradients("mxfp8", 32)
    assert_trees_close(fused, gradients("mxfp8", None), 1e-5)
    assert 1e-2 < relative_error(*(jax.tree.leaves(each)[-1] for each in (fused, gradients("bf16", None)))) < 6e-2


def test_a_glob_leaves_a_tied_head_unquantised():
    options = {"tie_embeddings": True, "overrides": {"*": "mxfp8"}}
    model = nnx.eval_shape(
        lambda: Transformer(vocab_size=8, width=8, layers=1, heads=1, ffn=8, rngs=nnx.Rngs(0), **options)
    )
    assert not model.tied_recipe.matmuls


@pytest.mark.parametrize(("chunk", "tokens"), [("auto", 4096), (None, 16384), (2048, 2048)])
def test_how_many_tokens_logits_exist_at_a_time(chunk, tokens):
    def loss():
        model = Transformer(vocab_size=151936, width=8, layers=0, heads=1, ffn=8, loss_chunk=chunk, rngs=nnx.Rngs(0))
        return model.summed_loss(jnp.zeros((8, 2048, 8), "bfloat16"), jnp.zeros((8, 2048), int))

    shapes = re.findall(r"bf16\[([\d,]+),151936\]", str(jax.make_jaxpr(loss)()))
    assert max(math.prod(map(int, each.split(","))) for each in shapes) == tokens


@pytest.mark.parametrize("chunk", [0, "all"])
def test_a_chunk_that_is_no_count_is_refused(chunk):
    with pytest.raises(ValueError, match="at least 1"):
        Transformer(vocab_size=64, width=32, layers=1, heads=1, ffn=32, loss_chunk=chunk, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "chunk", "recipe"),
    [
        pytest.param(100, 64, 300, 128, "bf16", marks=pytest.mark.slow),
        pytest.param(256, 128, 200, 128, "mxfp8", marks=pytest.mark.gpu),
        pytest.param(3000, 896, 50257, 1024, "bf16", marks=pytest.mark.gpu),
        pytest.param(1536, 512, 8192, 768, "mxfp8", marks=pytest.mark.gpu),
    ],
)
def test_the_softmax_in_the_gemms_epilogue(hopper, tokens, width, vocabulary, chunk, recipe):
    """Some rows' logits are far above or below zero, where bfloat16 cannot hold their exponentials."""
    random = np.random.default_rng(0)
    x, w = random.normal(size=(1, tokens, width)), random.normal(size=(width, vocabulary)) * 3 / width**0.5
    x[..., 0], w[0] = np.resize([0, 0, 0, 40, -40, 300, -300], tokens) * (np.arange(tokens) >= 64), 1
    x, w = jnp.asarray(x, "bfloat16"), w.astype(jnp.bfloat16).astype(np.float32)
    targets = random.integers(-vocabulary // 8, vocabulary, (1, tokens))

    def ours(x, w):
        return fused_cross_entropy(x, head(w, recipe), targets, vocabulary, chunk, 1e-4) / 8

    def unfused(x, w):
        # Beside a term of 300, the FP8 tensor cores drop low bits of the others, which the reference would keep.
        logits = matmul(x.astype(jnp.float32), w, recipe, backend="reference" if recipe == "bf16" else "hopper")
        return summed_cross_entropy(logits, targets, vocabulary, z_loss=1e-4) / 8

    traced = jax.jit(jax.value_and_grad(ours, (0, 1))).trace(x, w)
    assert "nybble_gemm_softmax" in str(traced.jaxpr)
    (loss, (dx, dw)), expected = traced.lower().compile()(x, w), jax.jit(jax.value_and_grad(unfused, (0, 1)))(x, w)
    assert float(loss) == pytest.approx(float(expected[0]), 1e-5 if recipe == "bf16" else 2e-3)
    assert_trees_close_and_unscaled((dx.astype(jnp.float32), dw), expected[1], 5e-3 if recipe == "bf16" else 3e-2)


@pytest.mark.compile
@pytest.mark.parametrize("transform", ["shard_map", pytest.param("vmap", marks=pytest.mark.exhaustive)])
def test_rope_and_the_softmax_compile_within_a_users_transform(compile_for, transform):
    def loss(x, w, gain):
        heads, tables = rotary.Heads(2, 128, 64), Rope(1e4).tables(jnp.arange(x.shape[1])[None], 64)
        arrays = jax.tree.map(lambda each: vary_like(each, x), (tables, (gain.astype(jnp.float32),) * 2))
        x = jax.lax.collapse(jnp.concatenate(rotary.split_heads(heads, x, *arrays), 2), 2)
        return fused_cross_entropy(x, head(w), jnp.ones(x.shape[:2], int), 1000, 256)[None]

    def total(x, w, gain):
        if transform == "vmap":
            return jnp.sum(jax.vmap(loss, (0, None, None))(x[:, None], w, gain))
        return jnp.sum(
            jax.shard_map(loss, mesh=jax.typeof(x).sharding.mesh, in_specs=specs, out_specs=specs[0])(x, w, gain)
        )

    specs = (jax.P("fsdp"), jax.P(), jax.P()) if transform == "shard_map" else None
    shapes = (4, 512, 512), (512, 1000), (128,)
    _, ptx = compile_for(jax.jit(jax.value_and_grad(total, (0, 1, 2))), shapes, jnp.bfloat16, specs)
    assert "nybble_gemm_softmax" in ptx and "nybble_rotary_backward" in ptx
