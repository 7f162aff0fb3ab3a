"""Hadamard transforms, which spread an outlier over a run of neighbouring elements before rounding."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nybble.framework import noise
from nybble.framework.padding import pad_to_multiple

SIZES = (16, 32, 64, 128)
_NVIDIA_SIGNS = np.array([1 if sign == "+" else -1 for sign in "+++-+------+-+--"], np.float32)


def matrix(size: int, seed: jax.Array | None = None) -> jax.Array:
    """Returns random sign flips followed by the transform, in entries that bfloat16 holds exactly.

    Multiplied by `remainder(size)`, the matrix is orthonormal.

    Without a `seed` the signs are fixed for all layers and steps.
    """
    if seed is None and size == len(_NVIDIA_SIGNS):
        return jnp.asarray(_NVIDIA_SIGNS[:, None] * unsigned(size))
    bits = noise.substream(jnp.uint32(0) if seed is None else seed, jnp.arange(size))
    return jnp.where(bits[:, None] & 1 == 0, unsigned(size), -unsigned(size))


def remainder(size: int) -> float:
    """Returns the part of the normalising factor 1 / sqrt(size) that is not a power of two."""
    return 1.0 if size.bit_length() % 2 else 0.5**0.5


def rotate(x: jax.Array, size: int, seed: jax.Array | None = None) -> jax.Array:
    """Rotates each run of `size` elements along the last axis, which is padded with zeros.

    Applied to both operands of a matmul, the rotation cancels. The result has bfloat16 values, held in float32.
    """
    x = pad_to_multiple(x.astype(jnp.float32), size)
    rotated = jnp.dot(x.reshape(-1, size), matrix(size, seed), precision=lax.Precision.HIGHEST) * remainder(size)
    # XLA may skip a round trip through astype, but it never skips reduce_precision.
    return lax.reduce_precision(rotated, exponent_bits=8, mantissa_bits=7).reshape(x.shape)


def change_basis(x: jax.Array, size: int, axis: int) -> jax.Array:
    """Applies the transform without sign flips along a negative `axis`. It keeps the dtype, and is differentiable."""
    x = pad_to_multiple(x, size, *[1] * (-1 - axis))
    runs = x.reshape(*x.shape[:axis], -1, size, *x.shape[axis:][1:])
    rotated = jnp.tensordot(
        runs,
        unsigned(size).astype(x.dtype),
        (runs.ndim + axis, 0),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
    return jnp.moveaxis(rotated * remainder(size), -1, axis).astype(x.dtype).reshape(x.shape)


def unsigned(size: int) -> np.ndarray:
    """Returns `matrix` without sign flips, which is symmetric."""
    index = np.arange(size)
    signs = (-1.0) ** np.bitwise_count(index[:, None] & index)
    return (signs / 2 ** ((size.bit_length() - 1) // 2)).astype(np.float32)
