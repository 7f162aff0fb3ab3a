"""Blocks that differ from one another, and modules of a user's own within them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close

from nybble import layers
from nybble.layers.cost import flops_per_token
from nybble.layers.transformer.generation import generate
from nybble.layers.transformer.stack import periods
from nybble.layers.variables import Role, roles

IDS = jnp.arange(8)[None]


def transformer(depth, **options):
    return layers.Transformer(
        vocab_size=8, width=8, layers=depth, heads=2, ffn=8, dtype="float32", rngs=nnx.Rngs(0), **options
    )


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("aaaa", [(0, 1, 4)]),
        ("aabaab", [(0, 3, 2)]),
        ("cababa", [(0, 1, 1), (1, 2, 2), (5, 1, 1)]),
        ("aaabbb", [(0, 1, 3), (3, 1, 3)]),
        ("abc", [(0, 1, 1), (1, 1, 1), (2, 1, 1)]),
    ],
)
def test_repeating_periods(kinds, expected):
    assert list(periods(kinds)) == expected


@pytest.mark.exhaustive
def test_scan_loops_once_over_alternating_blocks_and_changes_nothing():
    @nnx.jit
    def run(model):
        return nnx.value_and_grad(lambda model: jnp.sum(model(IDS) ** 2))(model)

    unrolled, scanned = (transformer(4, scan=scan) for scan in (False, True))
    for model in (unrolled, scanned):
        for index, block in list(enumerate(model.blocks))[::2]:
            block.attention = layers.Attention(8, 2, window=2, rngs=nnx.Rngs(index))
            block.mlp = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(index)), nnx.gelu)
    loops = [each for each in jax.make_jaxpr(lambda: scanned(IDS))().eqns if each.primitive.name == "scan"]
    assert [each.params["length"] for each in loops] == [2]
    assert_trees_close(run(scanned), run(unrolled), 1e-5)


def test_dropout_within_blocks_differs_from_block_to_block_and_from_call_to_call():
    class Noise(nnx.Module):
        def __init__(self, rngs):
            self.rngs = rngs

        def __call__(self, x, *_):
            jax.debug.callback(lambda bits: seen.add(int(bits)), jax.random.bits(self.rngs.dropout()))
            return x

    seen, model, shared = set(), transformer(1, scan=True), nnx.Rngs(0)
    model.blocks = nnx.List([Noise(shared), Noise(shared)])
    jax.block_until_ready([model(IDS), model(IDS)])
    jax.effects_barrier()
    assert len(seen) == 4


def test_state_that_a_block_would_lose_is_refused():
    model = transformer(1)
    model.blocks[0].mlp = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="may only read its state, and this one changes mlp/mean"):
        nnx.eval_shape(lambda: model(IDS))


def test_a_mixer_without_a_cache_cannot_generate():
    class Mixer(layers.Layer):
        def __call__(self, x, *_):
            return jnp.cumsum(x, 1)

    model = transformer(1)
    model.blocks[0].attention = Mixer()
    with pytest.raises(ValueError, match="Mixer must be a Layer with a `start_cache`"):
        next(generate(model, [1], 1, jax.random.key(0), 0, 1, 8))


def test_flops_count_each_blocks_own_window_and_stock_layers():
    model = transformer(2, tie_embeddings=True)
    model.blocks[0].attention = layers.Attention(8, 2, window=4, rngs=nnx.Rngs(0))
    model.blocks[0].mlp = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    weights, mean_keys = 8 * 8 * (4 + 1 + 4 + 3 + 1), (4 - 0.5) + 8
    assert flops_per_token(model, 16) == 6 * (weights + mean_keys * 2 * 8)


def test_roles_follow_metadata_and_not_rank():
    model = transformer(1, moe={"experts": 2, "top_k": 1}, qkv_bias=True)
    model.stock = nnx.LinearGeneral(8, (2, 4), rngs=nnx.Rngs(0))
    found = {"/".join(map(str, path)): role for path, role in roles(model).items()}
    assert found["blocks/0/mlp/up/kernel"] == Role(muon=True, keep_float32=False)
    assert found["head/kernel"] == Role(keep_float32=False)
    assert found["embedding"] == found["blocks/0/mlp/router"] == found["stock/kernel"] == Role()
    assert np.ndim(model.stock.bias[...]) == 2
    assert (
        found["stock/bias"] == found["norm/scale"] == found["blocks/0/attention/qkv/bias"] == Role(weight_decay=False)
    )
