"""What is particular to attention on FP8 cores: its quantisers, and scales that are applied after the products."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import documents, inputs, with_gradients
from helpers import assert_trees_close, hostile

import nybble
from nybble.framework import attention_modes
from nybble.framework.formats import FORMATS
from nybble.pallas_kernels.attention.hopper import encode_fp8

pytestmark = pytest.mark.usefixtures("hopper")

FORMAT = FORMATS["fp8_per_token"]
KEY_ORDER = (np.arange(0, 128, 16)[:, None] + [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]).ravel()
SIZES = [pytest.param(64, marks=pytest.mark.gpu), 128]
attend = functools.partial(nybble.attention, precision="mxfp8", backend="hopper_fp8")
reference = functools.partial(attend, backend="reference")


def hostile_heads(size):
    """Of the two heads' two blocks, one is tiny, one huge, one zero, and one holds an infinity."""
    x = hostile(256, 2 * size, dtype=jnp.bfloat16).reshape(1, 256, 2, size)
    return (
        x.at[:, :128, 0]
        .multiply(1e-25)
        .at[:, :128, 1]
        .multiply(1e25)
        .at[:, 128:, 0]
        .set(0)
        .at[0, 200, 1, 3]
        .set(np.inf)
    )


@pytest.mark.parametrize("size", [*SIZES, pytest.param(192, marks=pytest.mark.gpu)])
def test_the_codes_of_q_and_k_are_the_references(size):
    x = hostile_heads(size)
    codes, scales = jax.tree.map(np.float32, jax.jit(encode_fp8.encode_heads, static_argnums=1)(x, FORMAT))
    assert np.isfinite(scales).all()
    np.testing.assert_array_equal(codes * scales.mT[..., None], np.float32(attention_modes.round_heads(x, FORMAT)))


@pytest.mark.parametrize("size", SIZES)
def test_the_codes_of_v_are_the_references_transposed_and_reordered(size):
    v = hostile_heads(size)
    codes, scales = jax.tree.map(np.float32, jax.jit(encode_fp8.encode_values, static_argnums=1)(v, FORMAT))
    expected = np.float32(attention_modes.round_values(v, FORMAT)).reshape(2, 128, 2, size).transpose(2, 0, 3, 1)
    np.testing.assert_array_equal(codes.reshape(expected.shape) * scales[0, ..., None, None], expected[..., KEY_ORDER])


@pytest.mark.exhaustive
def test_any_magnitude():
    (q, k, v), factors = inputs(256, jnp.bfloat16, heads=(2, 2), batch=1), jnp.bfloat16([[1e-25], [1e25]])
    arguments = q * factors, k / factors, v.at[:, :128].multiply(factors**0.4)
    results = [with_gradients(function, *arguments) for function in (attend, reference)]
    for head in range(2):
        assert_trees_close(*jax.tree.map(lambda x, head=head: x[:, :, head], results), 5e-3)


@pytest.mark.exhaustive
def test_an_infinity_reaches_just_the_queries_that_see_it():
    q, k, v = inputs(384, jnp.bfloat16, heads=(3, 3), batch=1)
    q = q.at[0, [150, 380], 0, 1].set(jnp.inf)  # The second is padding.
    arguments = q, k.at[0, 200, 1, 1].set(jnp.inf), v.at[0, 5, 2, 1].set(jnp.inf)
    ids = documents([(1, 256), (2, 120), (-1, 8)])
    spoiled = ~np.isfinite(np.float32(attend(*arguments, segment_ids=ids))).all(-1)[0]
    assert [np.flatnonzero(head).tolist() for head in spoiled.T[:2]] == [[150], list(range(200, 256))]
    assert spoiled[5:256, 2].all() and not spoiled[256:, 2].any()
