import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import hostile, normal, relative_error

import nybble
from nybble.framework.formats import FORMATS

MAIN_FORMATS = ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "nvfp4_16x16", "fp8", "fp8_blockwise"]
MAIN_FORMATS += ["nvfp4_per_token", "fp8_per_token", "nvfp4_4over6", "nvfp4_eden"]


def round_trip(x, format, axis=-1, key=None):
    return np.asarray(nybble.quantize(x, format, axis, key=key).dequantize())


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_error_does_not_depend_on_magnitude(format):
    x = normal(32, 128)
    errors = [relative_error(round_trip(x * 10.0**power, format), x * 10.0**power) for power in range(-30, 31, 5)]
    assert max(errors) < (0.14 if FORMATS[format].element.bits == 4 else 0.06)
    assert max(errors) < 1.15 * min(errors)


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_zeros_stay_zero(format):
    x = normal(32, 128).at[:16].set(0).at[:, ::3].set(0)
    assert not round_trip(x, format)[x == 0].any()
    assert not round_trip(0 * x, format).any()


@pytest.mark.parametrize("format", [*MAIN_FORMATS, "mxfp4_deviation", "nvfp4_unit"])
@pytest.mark.parametrize("axis", [0, 1])
def test_non_finite_values_are_never_laundered(format, axis):
    x = np.array(normal(32, 128))
    for position in range(32):
        for bad in (np.nan, np.inf, -np.inf):
            poisoned = x.copy()
            poisoned[position, position] = bad
            block = np.moveaxis(round_trip(poisoned, format, axis), axis, 1)[position, position // 16 * 16 :][:16]
            assert np.isnan(block).all()


@pytest.mark.parametrize(
    ("format", "key", "published"),
    [
        ("nvfp4", None, 9.0),
        ("nvfp4_4over6", None, 7.6),
        ("nvfp4_16x16", None, 12.4),
        ("nvfp4_unclipped", 0, 23.5),
        pytest.param(dataclasses.replace(FORMATS["nvfp4_eden"], correction=128), 0, 9.8, id="eden per 128"),
        ("nvfp4_eden", 0, 9.3),  # The paper gives no figure for its kernels' runs of 16.
    ],
)
def test_the_squared_errors_of_quartet_ii(format, key, published):
    x = normal(256, 1024)
    error = np.mean((round_trip(x, format, key=None if key is None else jax.random.key(key)) - x) ** 2)
    assert 1e3 * error == pytest.approx(published, rel=0.03)


@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_quartets_scale_follows_the_standard_deviation(magnitude):
    x = hostile(64, 128)[1::5] * np.float32(magnitude / 1e3) + np.float32(magnitude) * normal(13, 128)
    deviations = np.float64(x).reshape(-1, 4, 32).std(-1)
    scales = nybble.quantize(x, "mxfp4_deviation").scales.astype(jnp.float32)
    np.testing.assert_array_equal(scales, 2 ** np.floor(np.log2(deviations * 2.92247856 / 6)))


def test_a_bounded_format_looks_at_no_other_block():
    x = normal(4, 64) / 8
    np.testing.assert_array_equal(round_trip(x, "nvfp4_unit")[1:], round_trip(x.at[0, 0].set(1), "nvfp4")[1:])
    assert round_trip(x.at[0, 0].set(7), "nvfp4_unit")[0, 0] == pytest.approx(1)


@pytest.mark.parametrize(("largest", "scale", "value"), [(500, 2, 512), (448, 1, 448), (449, 2, 448)])
def test_mx_scales_round_up(largest, scale, value):
    quantized = nybble.quantize(jnp.zeros(32).at[3].set(largest), "mxfp8")
    assert (float(quantized.scales[0]), quantized.dequantize()[3]) == (scale, value)


def test_subnormal_inputs_follow_the_formula():
    quantized = nybble.quantize(np.float32([2.0**-127, -3 * 2.0**-130, 2.0**-120] + [0] * 29), "mxfp8")
    assert quantized.scales.view(jnp.uint8)[0] == 0
    np.testing.assert_array_equal(quantized.codes[:3].astype(jnp.float32), [1, -0.375, 128])
    assert quantized.dequantize()[2] == 2.0**-120


@pytest.mark.parametrize(("format", "bits"), [("mxfp8", 8.25), ("mxfp4", 4.25), ("nvfp4", 4.5)])
def test_storage_is_packed(format, bits):
    assert nybble.quantize(normal(32, 128), format).nbytes == 32 * 128 * bits / 8 + 4 * (format == "nvfp4")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4_16x16", "fp8"])
def test_any_axis_and_length(format):
    x = normal(3, 37, 5)
    quantized = nybble.quantize(x, format, axis=1)
    assert quantized.shape == x.shape
    padded = jnp.pad(jnp.moveaxis(x, 1, -1), ((0, 0), (0, 0), (0, 27)))
    np.testing.assert_array_equal(quantized.dequantize(), np.moveaxis(round_trip(padded, format)[..., :37], -1, 1))
    assert round_trip(jnp.zeros((0, 7)), format).shape == (0, 7)


def test_square_tiles_commute_with_transposition():
    x = normal(40, 70)
    np.testing.assert_array_equal(round_trip(x, "nvfp4_16x16"), round_trip(x.T, "nvfp4_16x16").T)


def test_vmap_gives_each_tensor_its_own_scale():
    x = jnp.stack([normal(32, 128), 1e6 * normal(32, 128)])
    stacked = jax.vmap(lambda x: nybble.quantize(x, "nvfp4"))(x)
    np.testing.assert_array_equal(stacked.dequantize(), [round_trip(one, "nvfp4") for one in x])


def test_stochastic_rounding_is_unbiased_and_repeats():
    x = jnp.full((3300, 32), 2.25).at[:, 0].set(6)  # The scale is 1.
    first, again, other = (round_trip(x, "mxfp4", key=jax.random.key(seed))[:, 1:] for seed in (0, 0, 1))
    assert set(np.unique(first)) == {2, 3}
    assert abs(first.mean() - 2.25) < 0.01
    np.testing.assert_array_equal(first, again)
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((jnp.ones(4), "nvpf4"), ValueError, "Did you mean 'nvfp4'"),
        ((jnp.ones(4), "nvfp4", 1), ValueError, "no axis 1"),
        ((jnp.ones(4), "nvfp4_16x16"), ValueError, "needs two axes"),
        ((jnp.arange(4), "nvfp4"), TypeError, "not int32"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        nybble.quantize(*arguments)
