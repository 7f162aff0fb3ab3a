import jax
import numpy as np
import pytest

from nybble.framework import floats
from nybble.framework.formats import E2M1, E4M3, E5M2


def test_division_is_correctly_rounded():
    random = np.random.default_rng(0)
    a, b = random.integers(70 << 23, 185 << 23, (2, 1_000_000), dtype=np.int32).view(np.float32)
    b[:1000], b[1000:2000] = a[:1000], np.nextafter(a[1000:2000], np.float32(0))
    np.testing.assert_array_equal(jax.jit(floats.divide)(a, b), a / b)
    np.testing.assert_array_equal(jax.jit(lambda a: floats.divide(a, 2688))(a), a / np.float32(2688))


def test_division_at_the_edges():
    a, b = np.float32([1, 0, 1, np.nan, 1e30, 1e-30]), np.float32([0, 1, np.inf, 1, 1e-30, 1e30])
    np.testing.assert_array_equal(floats.divide(a, b), [np.inf, 0, 0, np.nan, np.inf, 0])


@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1])
def test_rounding_agrees_with_ml_dtypes_on_every_bfloat16(element):
    x = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    x = x[~np.isnan(x)]
    expected = np.clip(x, -element.largest, element.largest).astype(element.dtype).astype(np.float32)
    np.testing.assert_array_equal(np.asarray(jax.jit(element.round)(x)).view(np.int32), expected.view(np.int32))


@pytest.mark.parametrize("element", [E4M3, E5M2, E2M1])
@pytest.mark.parametrize("noise", [2.0**-17 - 0.5, 0.5 - 2.0**-17])
def test_no_noise_moves_a_representable_value(element, noise):
    values = np.arange(2**element.bits, dtype=np.uint8).view(element.dtype).astype(np.float32)
    values = values[np.isfinite(values)]
    np.testing.assert_array_equal(element.round(values, np.float32(noise)), values)
