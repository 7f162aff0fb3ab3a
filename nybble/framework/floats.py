"""Float32 arithmetic that gives the same bits on every device.

XLA flushes subnormals on CPUs, divides approximately on GPUs and turns a division by a constant into a product.
Integer arithmetic on the bit patterns is beyond the reach of all three.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

BIAS = 127
FRACTION_BITS = 23
FRACTION_MASK = (1 << FRACTION_BITS) - 1
EXPONENT_MASK = 0xFF << FRACTION_BITS
LARGEST = float(np.finfo(np.float32).max)
SMALLEST_NORMAL = 2.0 ** (1 - BIAS)


def to_bits(x: ArrayLike) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: ArrayLike) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def exponent_field(x: jax.Array) -> jax.Array:
    return (to_bits(x) & EXPONENT_MASK) >> FRACTION_BITS


def significand(x: jax.Array) -> jax.Array:
    """Returns the 24-bit significand of a normal number, with its leading one."""
    return (to_bits(x) & FRACTION_MASK) | (1 << FRACTION_BITS)


def from_exponent_field(field: ArrayLike) -> jax.Array:
    """Returns 2^(field - 127) for fields 1 to 254. Field 0 gives zero, and 255 gives infinity."""
    return from_bits(field << FRACTION_BITS)  # type: ignore[operator]


def as_stored(x: jax.Array) -> jax.Array:
    """Makes sure that a 16-bit `x` has really been rounded to 16 bits.

    On a GPU, XLA skips a cast to 16 bits that is followed by a cast back, which would change some codes.
    """
    return lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x


def largest_magnitude(x: jax.Array, axis: int | tuple[int, ...] | None = None) -> jax.Array:
    """Returns max(|x|) in float32.

    The bits are compared as integers, so NaN outranks infinity, subnormals keep their order, and neither is lost.
    """
    return from_bits(jnp.max(to_bits(x.astype(jnp.float32)) & (EXPONENT_MASK | FRACTION_MASK), axis, initial=0))


def divide(numerator: ArrayLike, denominator: ArrayLike) -> jax.Array:
    """The quotient of non-negative float32 values, correctly rounded wherever all three are normal numbers."""
    a, b = jnp.asarray(numerator, jnp.float32), jnp.asarray(denominator, jnp.float32)
    top, bottom = significand(a), significand(b)
    borrow = (top < bottom).astype(jnp.int32)
    shift = FRACTION_BITS + borrow
    guess = (top.astype(jnp.float32) / bottom.astype(jnp.float32) * from_exponent_field(BIAS + shift)).astype(jnp.int32)
    # Both terms wrap around, but the guess is within a few units, so their difference is exact.
    remainder = (top << shift) - guess * bottom
    quotient = guess + (2 * remainder + bottom) // (2 * bottom)
    field = exponent_field(a) - exponent_field(b) + BIAS - borrow
    normal = _is_normal(exponent_field(a)) & _is_normal(exponent_field(b)) & _is_normal(field)
    return jnp.where(normal, from_bits(((field - 1) << FRACTION_BITS) + quotient), a / b)


def _is_normal(field: jax.Array) -> jax.Array:
    return (field > 0) & (field < 255)
