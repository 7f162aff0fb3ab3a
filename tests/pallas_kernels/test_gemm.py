"""The GEMM against NumPy in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, relative_error

from nybble.framework.folding import K_BLOCK, SHARED_SCALE_ROWS
from nybble.pallas_kernels.gemm import gemm, heuristics, kernel
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.operand import Operand

E4M3, E5M2, BF16, F32 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16, jnp.float32
gpu, slow = pytest.mark.gpu, pytest.mark.slow


def operand(rows, depth, dtype, k_block, seed):
    """An operand and its values. Scales differ widely, so that one in the wrong place shows. Most pools share one."""
    data = normal(rows, depth, seed=seed).astype(dtype)
    if k_block is None:
        return Operand(data, tensor_scale=jnp.float32(0.3 + seed)), np.asarray(data, np.float64) * (0.3 + seed)
    scales = np.exp2(np.random.default_rng(seed).uniform(-3, 3, (-(-depth // k_block), rows))).astype(np.float32)
    pool = np.arange(rows) // SHARED_SCALE_ROWS
    scales = np.where((pool + 3 * np.arange(len(scales))[:, None]) % 4 < 3, scales[:, pool * SHARED_SCALE_ROWS], scales)
    values = np.asarray(data, np.float64) * np.repeat(scales.T, k_block, 1)[:, :depth]
    return Operand(data, jnp.asarray(scales), k_block=k_block), values


@pytest.mark.parametrize("in_kernel", [False, True], ids=["reference", "hopper"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtypes", "k_block", "out"),
    [
        (128, 512, 640, (E4M3, E4M3), K_BLOCK, F32),  # Two tiles for one block, and a short last K block.
        (128, 128, 128, (E4M3, E4M3), K_BLOCK, BF16),
        (128, 384, 256, (BF16, BF16), None, F32),
        (128, 256, 128, (E4M3, E4M3), 128, F32),
        pytest.param(384, 1152, 256, (E5M2, E4M3), None, F32, marks=slow),
        pytest.param(256, 256, 384, (BF16, BF16), None, jnp.float16, marks=pytest.mark.exhaustive),
        pytest.param(4096, 2816, 3200, (E4M3, E4M3), K_BLOCK, F32, marks=gpu),
        pytest.param(3200, 2048, 4096, (E4M3, E5M2), None, BF16, marks=gpu),
        pytest.param(4096, 1408, 3200, (E4M3, E4M3), 128, F32, marks=gpu),
        pytest.param(4096, 1408, 3328, (BF16, BF16), None, F32, marks=gpu),
        pytest.param(768, 32896, 768, (E4M3, E4M3), K_BLOCK, BF16, marks=gpu),
        pytest.param(256, 16384, 384, (BF16, BF16), None, F32, marks=gpu),
        pytest.param(4096, 128, 3200, (BF16, BF16), None, BF16, marks=gpu),
    ],
)
def test_product(request, in_kernel, rows, depth, columns, dtypes, k_block, out):
    if in_kernel:
        request.getfixturevalue("hopper")
    (a, left), (b, right) = operand(rows, depth, dtypes[0], k_block, 0), operand(columns, depth, dtypes[1], k_block, 1)
    product = jax.jit(lambda a, b: gemm(a, b, (rows, columns), out, in_kernel=in_kernel))(a, b)
    assert product.dtype == out
    narrow_accumulator = in_kernel and dtypes[0] != BF16 and jax.default_backend() == "gpu"
    tolerance = max(float(jnp.finfo(out).eps) / 2, 5e-4 if narrow_accumulator else 1e-5)
    assert relative_error(product, left @ right.T) < tolerance


def test_split_k(hopper, monkeypatch):
    monkeypatch.setattr(heuristics, "LAUNCH_SECONDS", 0)  # A split then pays for a product that is quick to interpret.
    (a, left), (b, right) = operand(128, 512, E4M3, K_BLOCK, 0), operand(128, 512, E4M3, K_BLOCK, 1)
    traced = jax.jit(lambda a, b: kernel.gemm_with_squares(a, b, F32, (a.rows, b.rows))).trace(a, b)
    assert "gemm_split" in str(traced.jaxpr)
    product, squares = traced.lower().compile()(a, b)
    assert relative_error(product, left @ right.T) < (5e-4 if jax.default_backend() == "gpu" else 1e-5)
    np.testing.assert_allclose(np.sum(squares), np.sum(np.asarray(product, np.float64) ** 2), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "columns", "parts"),
    [
        ((32768, 768, 768), 256, 1),
        ((768, 32768, 768), 256, 7),
        ((768, 32768, 2304), 128, 1),
        ((768, 32768, 4096), 256, 4),
        ((4096, 16384, 14336), 256, 1),
    ],
    ids=str,
)
def test_the_heuristic_chooses_what_was_measured_to_be_fastest(shape, columns, parts):
    a, b = (Operand(jax.ShapeDtypeStruct((rows, shape[1]), E4M3)) for rows in shape[::2])
    schedule = heuristics.fastest_schedule(a, b, 132, BF16)
    assert (schedule.tiles.columns, getattr(schedule, "parts", 1)) == (columns, parts)


@pytest.mark.parametrize("in_kernel", [False, True], ids=["reference", "hopper"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "k_block", "rank"),
    [
        (100, 128, 256, None, 70),
        pytest.param(3200, 1408, 4096, K_BLOCK, 48, marks=gpu),
        pytest.param(3200, 512, 1152, 128, 200, marks=gpu),
    ],
)
def test_low_rank_parts_are_added_under_no_scale(request, monkeypatch, in_kernel, rows, depth, columns, k_block, rank):
    if in_kernel:
        request.getfixturevalue("hopper")
    monkeypatch.setattr(Epilogue, "needs_wide_tiles", True)
    (a, left), (b, right) = operand(rows, depth, E4M3, k_block, 0), operand(columns, depth, E4M3, k_block, 1)
    u, v = (normal(n, rank, seed=n, dtype=BF16) for n in (rows, columns))
    a, b = dataclasses.replace(a, low_rank=u), dataclasses.replace(b, low_rank=v)
    product = jax.jit(lambda a, b: gemm(a, b, (rows, columns), F32, in_kernel=in_kernel))(a, b)
    expected = left @ right.T + np.asarray(u, np.float64) @ np.asarray(v, np.float64).T
    assert relative_error(product, expected) < (5e-4 if jax.default_backend() == "gpu" else 1e-5)


@gpu
def test_long_positive_sums_are_promoted():
    """Unpromoted, this error is 0.13. Inputs of both signs would hide it."""
    a, b = (jnp.abs(normal(256, 65536, seed=seed)).astype(E4M3) for seed in range(2))
    product = gemm(Operand(a), Operand(b), (256, 256), F32, in_kernel=True)
    assert relative_error(product, np.asarray(a, np.float64) @ np.asarray(b, np.float64).T) < 5e-3
