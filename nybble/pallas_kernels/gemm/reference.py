"""The scaled GEMM in pure JAX, which defines what the kernels must compute."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels.operand import Operand


def gemm(a: Operand, b: Operand, dtype: DTypeLike) -> jax.Array:
    total = with_tensor_scales(product(values(a), values(b)), a.tensor_scale, b.tensor_scale)
    total = with_row_scales(with_row_scales(total, a, 0), b, 1)
    if a.low_rank is not None and b.low_rank is not None:
        total += product(a.low_rank, b.low_rank)
    if b.bias is not None:
        total += b.bias if a.bias is None else a.bias[:, None] * b.bias
    return total.astype(dtype)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns left @ right.T in float32. The two may have been padded with zeros to different lengths along K."""
    k, highest = min(left.shape[1], right.shape[1]), lax.Precision.HIGHEST
    return jnp.dot(left[:, :k], right[:, :k].T, precision=highest, preferred_element_type=jnp.float32)


def with_tensor_scales(total: jax.Array, *scales: jax.Array | None) -> jax.Array:
    for scale in scales:
        if scale is not None:
            # The scales are applied one at a time, since the product of two small ones can underflow where the result
            # does not.
            total = lax.optimization_barrier(total * scale)
    return total


def with_row_scales(total: jax.Array, operand: Operand, axis: int) -> jax.Array:
    """Applies any row scales of an operand whose rows lie along this `axis` of the product."""
    if operand.row_scales is None:
        return total
    return with_tensor_scales(total, jnp.expand_dims(pad_to_multiple(operand.row_scales, operand.rows), 1 - axis))


def values(operand: Operand) -> jax.Array:
    """Returns the operand's values as [rows, K], before any tensor scale."""
    if operand.data.dtype.itemsize > 1:
        return operand.data.T if operand.k_first else operand.data
    codes = operand.data.astype(jnp.float32)
    if operand.k_block_scales is None or operand.k_block is None:
        # The barrier keeps XLA from handing FP8 to cuBLAS, whose accumulator is narrower than float32.
        return lax.optimization_barrier(codes)
    return codes * jnp.repeat(operand.k_block_scales.T, operand.k_block, 1)[:, : codes.shape[1]]
