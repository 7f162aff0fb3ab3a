"""Inputs beyond the range of a dtype that an operation would narrow them to."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, both_passes, normal

import nybble
from nybble.framework.arguments import as_int32
from nybble.framework.recipes import RECIPES

WRAPS_TO_7 = 2**32 + 7


def test_wide_integers_never_wrap():
    with pytest.raises(ValueError, match="ids must fit in int32, and -4294967303 does not"):
        as_int32("ids", [7, -WRAPS_TO_7])
    convert = jax.jit(lambda x: as_int32("ids", x))
    np.testing.assert_array_equal(convert(np.uint32([7, 2**32 - 1])), [7, 2**31 - 1])
    with jax.enable_x64():
        np.testing.assert_array_equal(convert(np.int64([7, WRAPS_TO_7, -WRAPS_TO_7])), [7, 2**31 - 1, -(2**31)])


def test_segment_ids_token_ids_and_targets():
    q, ids = normal(1, 2, 1, 8), np.int64([[7, WRAPS_TO_7]])
    model = nybble.layers.Transformer(vocab_size=256, width=8, layers=1, heads=1, ffn=8, rngs=nnx.Rngs(0))
    for call in (
        lambda: nybble.attention(q, q, q, segment_ids=ids),
        lambda: model(ids % 8, ids),
        lambda: model(ids),
        lambda: model.summed_loss(q[:, :, 0], ids),
    ):
        with pytest.raises(ValueError, match="must fit in int32"):
            jax.eval_shape(call)
    with pytest.raises(ValueError, match="Target 256 lies beyond the vocabulary"):
        jax.eval_shape(lambda: model.summed_loss(q[:, :, 0], np.int32([[1, 256]])))
    np.testing.assert_array_equal(model.embed(np.uint8([[0, 255]])), model.embed(np.int32([[0, 255]])))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": np.int64([0, 2**32 + 1])}, "must fit in int32"),
        ({"rows": np.int32([0, 2])}, "its own place within"),
        ({"columns": np.int32([0, -1])}, "its own place within"),
        ({"rows": np.int32([1, 1])}, "its own place within"),
        ({"order": np.arange(1, 65)}, "a permutation"),
    ],
)
def test_the_indices_of_a_sparse_matrix(change, message):
    w = dataclasses.replace(nybble.BlockSparse.from_dense(normal(64, 32), np.ones((2, 1), bool)), **change)
    for call in (w.to_dense, lambda: nybble.block_sparse_matmul(normal(1, 64), w, "bf16")):
        with pytest.raises(ValueError, match=message):
            call()


def experts(x, w, recipe, key):
    layer = nybble.layers.MoE(128, 64, experts=1, top_k=1, recipe=recipe, rngs=nnx.Rngs(0))
    layer.up.kernel[...], layer.down.kernel[...] = w.reshape(1, 128, 2, 64) / 64, w[None, :64]
    return layer(x, key)


PRODUCTS = {
    "dense": nybble.matmul,
    "grouped": lambda x, w, *rest: nybble.grouped_matmul(x, w[None], [len(x)], *rest),
    "sparse": lambda x, w, *rest: nybble.block_sparse_matmul(x, nybble.BlockSparse.from_dense(w, [[True]]), *rest),
    "experts": experts,
}
ROTATING = [name for name, recipe in RECIPES.items() if any(each.rotation for each in recipe.quantizers)]


@pytest.mark.parametrize(
    ("product", "recipe"),
    [
        pytest.param("dense", "quartet", marks=pytest.mark.slow),
        *(pytest.param("dense", name, marks=pytest.mark.exhaustive) for name in ROTATING if name != "quartet"),
        *(pytest.param(name, "quartet", marks=pytest.mark.exhaustive) for name in list(PRODUCTS)[1:]),
    ],
)
def test_a_rotation_does_not_overflow_float16(product, recipe):
    """Rows of 2e4 all rotate into one element, beyond 65,504. Every true result fits."""
    x, w, dy = jnp.full((32, 128), 2e4), normal(128, 128) * 2**-8, normal(32, 128, seed=1) * 2**-8
    narrow = [each.astype(jnp.float16) for each in (dy, x, w)]
    run = both_passes(lambda x, w: PRODUCTS[product](x, w, recipe, jax.random.key(0)))
    actual, expected = run(*narrow), run(*(each.astype(jnp.float32) for each in narrow))
    assert {each.dtype for each in actual} == {np.dtype(np.float16)}
    assert_trees_close(actual[::2], expected[::2], 2e-3)
    assert np.isfinite(actual[1]).all()


def test_a_basis_widens_float16_within_every_matmul_alone():
    for product in PRODUCTS.values():
        traced = jax.make_jaxpr(lambda x, w, product=product: product(x, w, "quartet", None))
        jaxpr = traced(jnp.zeros((32, 128), jnp.float16), jnp.zeros((128, 128), jnp.float16))
        assert jaxpr.out_avals[0].dtype == jnp.float16 and "f16[32,4,32]" not in str(jaxpr)
        assert "f32[32,4,32]" in str(jaxpr)
