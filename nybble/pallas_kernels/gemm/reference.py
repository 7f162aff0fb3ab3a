"""The scaled product in pure JAX, which defines what the kernel must compute."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.pallas_kernels.operand import Operand


def gemm(a: Operand, b: Operand, dtype: DTypeLike) -> jax.Array:
    # Formats with different blocks pad to different depths, with zeros.
    depth = min(a.depth, b.depth)
    left, right = (_values(operand)[:, :depth] for operand in (a, b))
    product = jnp.dot(left, right.T, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
    return with_tensor_scales(product, a.tensor_scale, b.tensor_scale).astype(dtype)


def with_tensor_scales(product: jax.Array, *scales: jax.Array | None) -> jax.Array:
    for scale in scales:
        if scale is not None:
            # One at a time, and kept apart: the product of two small scales can underflow where the result does not.
            product = lax.optimization_barrier(product * scale)
    return product


def _values(operand: Operand) -> jax.Array:
    if operand.data.dtype.itemsize > 1:
        return operand.data.T if operand.depth_first else operand.data
    values = operand.data.astype(jnp.float32)
    if operand.span_scales is None or operand.span is None:
        # The barrier keeps XLA from handing FP8 to cuBLAS, whose accumulator is narrower than float32.
        return lax.optimization_barrier(values)
    return values * jnp.repeat(operand.span_scales.T, operand.span, 1)[:, : values.shape[1]]
