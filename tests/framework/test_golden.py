"""Bit-exactness against vectors from torchao and Transformer Engine."""

import dataclasses

import jax
import numpy as np
import pytest

import nybble
from nybble.framework import hadamard
from nybble.framework.formats import FORMATS, Scaling


def with_float32_scales(name):
    return dataclasses.replace(FORMATS[name], scaling=Scaling.FLOAT32)


FILES = {
    "mxfp8_e4m3_roundup": "mxfp8",
    "mxfp8_e4m3_floor": "mxfp8_floor",
    "mxfp8_e5m2_roundup": "mxfp8_e5m2",
    "mxfp8_e5m2_floor": "mxfp8_e5m2_floor",
    "mxfp4_roundup": "mxfp4",
    "mxfp4_floor": "mxfp4_floor",
    "nvfp4_1x16": "nvfp4",
    "nvfp4_16x16": "nvfp4_16x16",
    "nvfp4_rht": "nvfp4",
    "nvfp4_4over6": "nvfp4_4over6",
    "fp8_1x128_pow2": "fp8_blockwise",
    "fp8_1x128_fp32": with_float32_scales("fp8_blockwise"),
    "fp8_128x128_pow2": "fp8_128x128",
    "fp8_128x128_fp32": with_float32_scales("fp8_128x128"),
}


def cases(vectors):
    found = [key.removesuffix("__codes") for key in vectors if key.endswith("__codes")]
    assert found
    return found


def assert_same_bytes(actual, expected, case):
    np.testing.assert_array_equal(np.ascontiguousarray(actual).view(np.uint8), expected.view(np.uint8), err_msg=case)


@pytest.mark.parametrize("file", FILES)
def test_codes_scales_and_values(reference_data, file):
    inputs, vectors = (np.load(reference_data / "golden" / f"{name}.npz") for name in ("inputs", file))

    @jax.jit
    def round_trip(x):
        quantized = nybble.quantize(x, FILES[file])
        return quantized, quantized.dequantize()

    for case in cases(vectors):
        x = vectors[f"{case}__rotated"] if file == "nvfp4_rht" else inputs[case]
        quantized, values = round_trip(x.reshape(vectors[f"{case}__dequant"].shape))
        scales = quantized.scales[::128] if "128x128" in file else quantized.scales
        assert_same_bytes(quantized.codes, vectors[f"{case}__codes"], case)
        assert_same_bytes(scales, np.ascontiguousarray(vectors[f"{case}__scales"]), case)
        assert_same_bytes(values, np.ascontiguousarray(vectors[f"{case}__dequant"]), case)


def test_rotation(reference_data):
    inputs, vectors = (np.load(reference_data / "golden" / f"{name}.npz") for name in ("inputs", "nvfp4_rht"))
    np.testing.assert_array_equal(np.sign(hadamard.matrix(16)[:, 0]), vectors["signs"])
    for case in cases(vectors):
        rotated, expected = hadamard.rotate(inputs[case].T, 16), vectors[f"{case}__rotated"]
        assert np.mean(rotated != expected) < 1e-3, case
        np.testing.assert_allclose(rotated, expected, rtol=2**-7, atol=2**-20 * np.abs(expected).max())
