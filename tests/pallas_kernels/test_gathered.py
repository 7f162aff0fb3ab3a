"""A GEMM that begins with a device's own rows gives the bits that one launch does."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from rotation import variations

from nybble.framework.activations import swiglu
from nybble.pallas_kernels.gemm import gemm, gemm_with_derivatives, kernel
from nybble.pallas_kernels.gemm.gathered import Gathered, launches
from nybble.pallas_kernels.operand import Operand


def operand(rows, k, seed):
    scales = jnp.exp2(jnp.round(2 * normal(-(-k // 384), rows, seed=seed)))
    return Operand(normal(rows, k, seed=seed).astype(jnp.float8_e4m3fn), scales, k_block=384)


with_swiglu = functools.partial(gemm_with_derivatives, activation=swiglu)


@pytest.mark.parametrize(
    ("multiply", "runs", "devices", "length", "k", "columns"),
    [
        pytest.param(gemm, 2, 2, 128, 128, 128, marks=pytest.mark.slow),
        *variations((with_swiglu, 1, 3, 256, 128, 256)),
        pytest.param(gemm, 3, 4, 768, 1408, 2560, marks=pytest.mark.gpu),
        pytest.param(with_swiglu, 1, 4, 2048, 1024, 3584, marks=pytest.mark.gpu),
    ],
)
def test_own_rows_come_from_the_shard_and_the_rest_from_the_gathered_operand(
    hopper, monkeypatch, multiply, runs, devices, length, k, columns
):
    a, b, index = operand(runs * devices * length, k, 0), operand(columns, k, 1), 1
    is_own = np.arange(a.rows) // length % devices == index
    own = a.map_rows(lambda x, along: jnp.compress(is_own, x, along))
    spoilt = dataclasses.replace(a, k_block_scales=jnp.where(is_own, jnp.nan, a.k_block_scales))
    monkeypatch.setattr(kernel, "launches", lambda a, schedule, _: launches(a, schedule, cores=1))

    run = jax.jit(lambda a, b: multiply(a, b, (a.rows, columns), jnp.bfloat16, in_kernel=True))
    actual = run(Gathered(**vars(spoilt), own=own, index=jnp.int32(index), runs=runs), b)
    for ours, expected in zip(*map(jax.tree.leaves, (actual, run(a, b))), strict=True):
        np.testing.assert_array_equal(ours.astype(jnp.float32), expected.astype(jnp.float32))
        assert jnp.isfinite(ours.astype(jnp.float32)).all()
