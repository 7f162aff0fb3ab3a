"""What is particular to attention on 8-bit tensor cores: its quantisers, and scales applied after the matmuls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import documents, inputs, with_gradients
from helpers import assert_trees_close, hostile
from rotation import variations

import nybble
from nybble.framework import attention_modes
from nybble.framework.formats import FORMATS
from nybble.pallas_kernels.attention.hopper import encode

pytestmark = pytest.mark.usefixtures("hopper")

FORMAT = FORMATS["fp8_per_token"]
KEY_ORDER = (np.arange(0, 128, 16)[:, None] + [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]).ravel()
SIZES = [pytest.param(64, marks=pytest.mark.gpu), 128]
PRECISIONS = pytest.mark.parametrize("precision", [pytest.param("mxfp8", marks=pytest.mark.gpu), "int8"])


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


@pytest.mark.parametrize(
    ("dtype", "tokens", "size"),
    [
        (jnp.int8, 128, 128),
        pytest.param(jnp.int8, 1, 64, marks=pytest.mark.exhaustive),
        pytest.param(jnp.int8, 1, 192, marks=pytest.mark.gpu),
        pytest.param(jnp.float8_e4m3fn, 1, 128, marks=pytest.mark.exhaustive),
        pytest.param(jnp.float8_e4m3fn, 128, 192, marks=pytest.mark.gpu),
    ],
)
def test_the_codes_of_q_and_k_are_the_references(dtype, tokens, size):
    x = hostile_heads(size)
    codes, scales = map(np.float32, jax.jit(lambda x: encode.encode_heads(x, dtype, tokens == 1, None))(x))
    wanted_codes, wanted_scales = map(np.float32, attention_modes.encode_heads(x, dtype, tokens))
    np.testing.assert_allclose(scales, wanted_scales, rtol=1e-6)
    assert np.isnan(scales).sum() == 1
    errors = abs(codes - wanted_codes)[np.isfinite(scales).repeat(tokens, 2).mT]
    # The rotation's sums take another order, and the kernel rounds each product once, so a tie may fall the other way.
    assert errors.max() <= (dtype == jnp.int8) and errors.mean() < 2e-3


@pytest.mark.parametrize("heads", [4, *variations(3)])
def test_a_heads_codes_do_not_depend_on_the_heads_that_share_its_thread_block(heads):
    x = hostile(128, heads * 64, dtype=jnp.bfloat16).reshape(1, 128, heads, 64)
    encoded = jax.jit(lambda x: encode.encode_heads(x, jnp.int8, False, None))
    (codes, scales), (rolled, rolled_scales) = encoded(x), encoded(jnp.roll(x, 1, 2))
    np.testing.assert_array_equal(np.roll(codes, 1, 2), rolled)
    np.testing.assert_array_equal(np.roll(scales, 1, 1), rolled_scales)
    np.testing.assert_allclose(scales, attention_modes.encode_heads(x, jnp.int8, 128)[1], rtol=1e-6)


@pytest.mark.parametrize("size", SIZES)
def test_the_codes_of_v_are_the_references_transposed_and_reordered(size):
    v = hostile_heads(size)
    codes, scales = jax.tree.map(np.float32, jax.jit(encode.encode_values)(v, None))
    expected = np.float32(attention_modes.round_values(v, FORMAT)).reshape(2, 128, 2, size).transpose(2, 0, 3, 1)
    np.testing.assert_array_equal(codes.reshape(expected.shape) * scales[0, ..., None, None], expected[..., KEY_ORDER])


@pytest.mark.exhaustive
@PRECISIONS
def test_any_magnitude(precision):
    attend = functools.partial(nybble.attention, precision=precision)
    (q, k, v), factors = inputs(384, jnp.bfloat16, heads=(2, 2), batch=1), jnp.bfloat16([[1e-25], [1e25]])
    arguments = q * factors, k / factors, v.at[:, :128].multiply(factors**0.4)  # Beyond that, dk overflows.
    results = [with_gradients(functools.partial(attend, backend=name), *arguments) for name in ("hopper", "reference")]
    for head in range(2):
        assert_trees_close(*jax.tree.map(lambda x, head=head: x[:, :, head], results), 5e-3)


@pytest.mark.exhaustive
@PRECISIONS
def test_an_infinity_reaches_just_the_queries_that_see_it(precision):
    q, k, v = inputs(384, jnp.bfloat16, heads=(3, 3), batch=1)
    q = q.at[0, [150, 380], 0, 1].set(jnp.inf)  # The second is padding.
    arguments = q, k.at[0, 100, 1, 1].set(jnp.inf), v.at[0, 5, 2, 1].set(jnp.inf)
    ids = documents([(1, 256), (2, 120), (-1, 8)])
    spoiled = ~np.isfinite(np.float32(nybble.attention(*arguments, segment_ids=ids, precision=precision))).all(-1)[0]
    # On the diagonal nothing is quantised, so a score of minus infinity is a weight of zero.
    of_key = [query for query in range(100, 256) if query >= 128 or q[0, query, 1, 1] > 0]
    assert [np.flatnonzero(head).tolist() for head in spoiled.T[:2]] == [[150], of_key]
    assert spoiled[5:256, 2].all() and not spoiled[256:, 2].any()
