import functools

import numpy as np
import pytest
from helpers import both_passes, hostile, normal, relative_error

import nybble
from nybble.framework import folding
from nybble.framework.encoding import encode
from nybble.framework.formats import FORMATS


def values(encoded, length):
    scales = np.repeat(np.asarray(encoded.block_scales, np.float64), folding.K_BLOCK, -1)
    return np.asarray(encoded.codes)[..., :length] * scales[..., :length]


def blocks_of_every_size(rows=64, columns=1100):
    magnitudes = 2.0 ** np.random.default_rng(0).integers(-20, 1, (rows, -(-columns // 32)))
    return hostile(rows, columns) * np.repeat(magnitudes, 32, 1)[:, :columns].astype(np.float32)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_floor", "mxfp8_e5m2", "mxfp4"])
@pytest.mark.parametrize(("shared_scales", "least"), [(False, 2.0**-13), (True, 2.0**-8)])
def test_only_values_far_below_their_k_block_change(format, shared_scales, least):
    x = blocks_of_every_size()
    exact = np.asarray(nybble.quantize(x, format).dequantize())
    folded = values(folding.encode_folded(x, FORMATS[format], None, shared_scales), x.shape[1])
    for start in range(0, x.shape[1], folding.K_BLOCK):
        k_block = slice(start, start + folding.K_BLOCK)
        near = np.abs(x[:, k_block]) >= least * np.abs(x[:, k_block]).max(1, keepdims=True)
        np.testing.assert_array_equal(folded[:, k_block][near], exact[:, k_block][near])


def test_rounding_once_is_the_shift_where_that_is_lossless_and_never_worse():
    x, format = np.asarray(blocks_of_every_size()), FORMATS["mxfp8"]
    exact = np.asarray(nybble.quantize(x, format).dequantize())
    shifted = values(folding.fold(encode(x, format), format), x.shape[1])
    once = values(folding.encode_folded(x, format, None), x.shape[1])
    lossless = shifted == exact
    assert 0.2 < lossless.mean() < 0.9
    np.testing.assert_array_equal(once[lossless], exact[lossless])
    assert (np.abs(once - x) <= np.abs(shifted - x)).all()


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_near_bases_are_shared_and_the_others_kept(format):
    exponents = np.resize([0, -1, -5, -6, -20], 70) - 10 * (np.arange(70) >= folding.SHARED_SCALE_ROWS)
    x = np.ones((70, 32), np.float32) * np.exp2(exponents, dtype=np.float32)[:, None]
    x[5, 0], x[10, 0] = np.nan, np.inf
    own, shared_scales = (folding.encode_folded(x, FORMATS[format], None, each) for each in (False, True))
    rise = np.resize([1.0, 2, 32, 1, 1], 70)
    rise[[5, 10]] = np.nan
    np.testing.assert_array_equal((shared_scales.block_scales / own.block_scales)[:, 0], rise)
    np.testing.assert_array_equal(values(shared_scales, 32), values(own, 32))


def test_sharing_scales_costs_even_the_worst_row_little():
    """Adam makes each row matter, however small. This has the least maximum that shares a scale, and loses the rest."""
    x = np.full((2, folding.K_BLOCK), 2.0**-10, np.float32)
    x[:, 0] = 448, 240 / 2**folding.MAX_BASE_RISE
    shared_scales = values(folding.encode_folded(x, FORMATS["mxfp8"], None, shared_scales=True), folding.K_BLOCK)
    assert not shared_scales[1, 1:].any() and relative_error(shared_scales[1], x[1]) < 3e-3


def test_no_token_shares_a_base_with_another():
    x, w = blocks_of_every_size(64, 384), normal(384, 384)
    x /= np.abs(x).max(1, keepdims=True)
    run = both_passes(functools.partial(nybble.matmul, recipe="mxfp8", backend="reference_folded"))
    before, after = run(x, x, w), run(*[x.at[1:].multiply(4)] * 2, w)
    for one, other in zip(before[:2], after[:2], strict=True):
        np.testing.assert_array_equal(one[0], other[0])


def test_a_folded_product_is_close_to_the_exact_one():
    x, w = hostile(64, 1100), normal(1100, 64)
    folded, exact = (nybble.matmul(x, w, "mxfp8", backend=backend) for backend in ("reference_folded", "reference"))
    assert 0 < relative_error(folded, exact) < 1e-4
