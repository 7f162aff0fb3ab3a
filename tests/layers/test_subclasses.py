"""No fused path skips a subclass's `__call__` or a bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, normal

import nybble
from nybble.framework.activations import swiglu
from nybble.layers import MLP, Attention, Block, BlockSparseLinear, Linear, MoE, RMSNorm, Transformer
from nybble.parallel.vocabulary.loss import summed_cross_entropy

X, TOKENS = normal(2, 6, 32), np.arange(12).reshape(2, 6)


def doubled(layer):
    """Turns `layer` into a subclass that doubles its output."""
    base = type(layer)
    layer.__class__ = type("Doubled", (base,), {"__call__": lambda *given: 2 * base.__call__(*given)})


def biased(layer):
    layer.bias = nnx.Param(normal(layer.kernel.size // len(layer.kernel), seed=3))


def transformer(**options):
    sizes = {"vocab_size": 13, "width": 32, "layers": 1, "heads": 2, "ffn": 32, "init_std": 0.2}
    return Transformer(**sizes, dtype=jnp.float32, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("change", [doubled, biased])
def test_an_mlps_up_projection(change):
    mlp = MLP(32, 32, recipe="mxfp8", rngs=nnx.Rngs(0))
    mlp.down.recipe = "bf16"
    change(mlp.up)
    assert_trees_close(*nnx.jit(lambda mlp: (mlp(X), mlp.down(swiglu(mlp.up(X)))))(mlp), 1e-6)


def test_a_sparse_up_projection_without_an_activation_of_its_own():
    mlp = MLP(32, 32, rngs=nnx.Rngs(0))
    mlp.up = BlockSparseLinear(32, 64, block=32, use_bias=True, rngs=nnx.Rngs(1))
    biased(mlp.up)
    assert_trees_close(nnx.jit(MLP.__call__)(mlp, X), mlp.down(swiglu(X @ mlp.up.kernel + mlp.up.bias)), 1e-3)


def test_what_cannot_be_applied_is_refused():
    sparse = MLP(32, 32, sparsity=32, rngs=nnx.Rngs(0))
    biased(sparse.up)
    with pytest.raises(ValueError, match="has no bias"):
        jax.eval_shape(sparse, X)
    for change, message in (doubled, "cannot apply a __call__"), (biased, r"is \[experts, outputs\]"):
        moe = MoE(32, 8, experts=2, top_k=1, rngs=nnx.Rngs(0))
        change(moe.down)
        with pytest.raises(TypeError, match=message):
            jax.eval_shape(moe, X)


@pytest.mark.usefixtures("traced_for_hopper")
def test_a_block_calls_every_sublayer_where_its_kernels_could_fuse_them():
    calls, block = [], nnx.eval_shape(lambda: Block(128, 2, 128, qk_norm=True, rngs=nnx.Rngs(0)))

    def traced_with_a_subclass_at(path):
        copy = nnx.clone(block)
        layer = dict(nnx.iter_modules(copy))[path]
        base = type(layer)

        def call(self, x, *rest):
            assert isinstance(x, jax.Array)
            calls.append(path)
            return base.__call__(self, x, *rest)

        layer.__class__ = type("Noted", (base,), {"__call__": call})
        nnx.eval_shape(lambda block: block(jnp.zeros((1, 128, 128), jnp.bfloat16)), copy)

    paths = [path for path, layer in nnx.iter_modules(block) if isinstance(layer, Linear | RMSNorm | MLP | Attention)]
    for path in paths:
        traced_with_a_subclass_at(path)
    assert calls == paths and len(paths) == 10


@pytest.mark.exhaustive
def test_subclasses_of_a_block_and_of_its_moe_layer_keep_their_statistics_and_their_mask():
    model, mask = transformer(moe={"experts": 3, "top_k": 2}, scan=True), TOKENS < 9
    run = nnx.jit(lambda model: model.features(TOKENS, mask=mask))
    expected = nnx.clone(model)
    expected.blocks[0].mlp.down.kernel[...] *= 2
    doubled(model.blocks[0].mlp)
    doubled(model.blocks[0])
    (x, statistics), (expected_x, expected_statistics) = run(model), run(expected)
    assert_trees_close(x, 2 * expected_x, 1e-6)
    jax.tree.map(np.testing.assert_allclose, statistics, expected_statistics)
    assert statistics[0].tokens == 9


def test_any_module_can_be_a_blocks_mlp():
    class Nothing(nnx.Module):
        def __call__(self, x, key):
            return 0 * x

    block = Block(32, 2, 32, rngs=nnx.Rngs(0))
    block.mlp = Nothing()
    assert_trees_close(*nnx.jit(lambda block: (block(X), X + block.attention(block.attention_norm(X))))(block), 1e-6)


def capped(model):
    model.__class__ = type("Capped", (Transformer,), {"logits": lambda *given: jnp.tanh(Transformer.logits(*given))})


@pytest.mark.parametrize(
    "change",
    [
        lambda model: doubled(model.head),
        lambda model: biased(model.head),
        lambda model: nybble.convert(model, "mxfp8", only="head", verbose=False),
        capped,
    ],
    ids=["subclass", "bias", "recipe", "logits"],
)
def test_the_loss_in_chunks_is_that_of_the_logits(change):
    model, targets = transformer(loss_chunk=5), TOKENS - 2
    model.blocks = nnx.List()
    model = change(model) or model

    @nnx.jit
    def both(model):
        losses = (
            lambda model, x: model.summed_loss(x, targets),
            lambda model, x: summed_cross_entropy(model.logits(x), targets, 13),
        )
        results = [nnx.value_and_grad(loss, argnums=(0, 1))(model, X) for loss in losses]
        return [(loss, dx, gradients["head"]["kernel"][...]) for loss, (gradients, dx) in results]

    actual, expected = both(model)
    assert_trees_close(actual[:2], expected[:2], 1e-5)
    # A quantised head's gradient is rounded in blocks of tokens, which the chunks cut differently.
    assert_trees_close(actual[2], expected[2], 0.04 if model.head.recipe.matmuls else 1e-5)
