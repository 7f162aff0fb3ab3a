import numpy as np
import pytest
from helpers import hostile
from rotation import variations

import nybble
from nybble.framework.error_statistics import measure_errors
from nybble.framework.formats import FORMATS


@pytest.mark.parametrize("format", ["nvfp4", "fp8", *variations("nvfp4_per_token", "mxfp4_unclipped")])
def test_the_sums_are_those_of_a_round_trip(format):
    x = hostile(40, 100) * 1e25
    found, rounded = measure_errors(x, FORMATS[format], None, None), np.float64(nybble.quantize(x, format).dequantize())
    x, unit = np.float64(x), float(found.unit)
    assert float(found.signal) * unit**2 == pytest.approx(np.sum(x**2), rel=1e-5)
    assert float(found.noise) * unit**2 == pytest.approx(np.sum((rounded - x) ** 2), rel=1e-4)
    assert (found.amax, found.nonzero) == (np.abs(x).max(), np.count_nonzero(x))
    assert found.underflowed == np.count_nonzero(x) - np.count_nonzero(rounded)


def test_saturation_and_folding():
    x = np.zeros((1, 64), np.float32)
    x[0, :3], x[0, 32] = [500, 448, -449], 2.0**-12  # Under the floor rule the first scale is 1.
    found = measure_errors(x, FORMATS["mxfp8_floor"], None, None)
    assert (found.saturated, found.underflowed) == (2, 0)
    assert np.sqrt(found.folding) * found.unit == 2.0**-12
    assert measure_errors(x, FORMATS["mxfp8"], None, None).saturated == 0
