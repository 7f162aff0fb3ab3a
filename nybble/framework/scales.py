"""The rules that turn a largest magnitude into a scale.

The order of operations is part of each format's definition: a different one moves values that lie near a tie.
A magnitude that is not finite always gives a NaN scale, so that the fault reaches the loss.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nybble.framework import floats
from nybble.framework.formats import E4M3, Format, Scaling

E8M0_NAN = 255
LARGEST_INVERTIBLE = 2.0**126
"""The inverse of a larger multiplier is subnormal, and would be flushed to zero."""
_CLIP = 2.92247856
"""The clipping threshold, in standard deviations, that gives a Gaussian its least squared error in FP4."""


class Scale(NamedTuple):
    """Elements are multiplied by `encode` before rounding, and codes by `decode` to give values."""

    encode: jax.Array
    decode: jax.Array


class TensorScale(NamedTuple):
    """The scale of a whole tensor, with the constants that two-level scaling derives from it."""

    encode: jax.Array
    decode: jax.Array
    inverse: jax.Array
    """1 / encode, which can differ from `decode` in the last bit."""
    per_block: jax.Array
    """The factor that takes a block's largest magnitude to its unrounded scale."""


def tensor_scale(format: Format, largest: jax.Array) -> TensorScale:
    if format.is_two_level:
        encode = jnp.minimum(floats.divide(format.reach, largest), floats.LARGEST)
        encode = jnp.where(encode > 0, encode, 1)
        decode = _nan_unless_finite(largest, floats.divide(largest, format.reach))
    else:
        encode, decode = float_scale(format, largest)
    decode = undo_gain(format, decode)
    per_block = encode * np.float32(1 / format.element.largest)
    # The barrier stops XLA from merging the constant above into later products.
    return lax.optimization_barrier(TensorScale(encode, decode, floats.divide(1, encode), per_block))


def undo_gain(format: Format, scale: jax.Array) -> jax.Array:
    return scale if format.gain == 1 else lax.optimization_barrier(scale) * np.float32(1 / format.gain)


def block_scale(format: Format, largest: jax.Array, tensor: TensorScale | None) -> Scale:
    """Returns each block's scale, given its largest magnitude."""
    if format.is_microscaled:
        return e8m0_scale(e8m0_field(format, largest), largest)
    if tensor is None:
        return float_scale(format, largest)
    return e4m3_scale(format, largest * tensor.per_block, tensor)


def e4m3_scale(
    format: Format,
    unrounded: jax.Array,
    tensor: TensorScale,
    round: Callable[[jax.Array], jax.Array] = E4M3.round,
    invert: Callable[[jax.Array], jax.Array] = lambda x: floats.divide(1, x),
) -> Scale:
    """Rounds a block scale to E4M3. A kernel may pass faster functions to `round` and to `invert`."""
    decode = round(unrounded)
    if format.correction:
        decode = jnp.where(decode == 0, 1.0, decode)
    if format.bound is not None:  # Nothing measured this tensor, so only the block's scale can report a NaN.
        decode = _nan_unless_finite(unrounded, decode)
    return Scale(jnp.minimum(invert(decode * tensor.inverse), floats.LARGEST), decode)


def four_and_six(largest: jax.Array, tensor: TensorScale) -> tuple[jax.Array, jax.Array]:
    """Returns the unrounded scales that take a block's largest magnitude to 4 and to 6."""
    six = lax.optimization_barrier(floats.divide(largest, 6) * tensor.encode)
    return six * 1.5, six


def corrected(scale: jax.Array, squares: jax.Array, products: jax.Array) -> jax.Array:
    """Returns EDEN's corrected scale before rounding, given a run's sums of x * x and of x * round(x)."""
    return jnp.where(products > 0, scale * (squares / products), scale)


def normalizer(largest: jax.Array) -> jax.Array:
    """The power of two that brings a block's largest magnitude near 1, so that its squares stay in range."""
    return floats.from_exponent_field(2 * floats.BIAS - _normal_field(largest))


def deviation_magnitude(format: Format, largest: jax.Array, variance: jax.Array) -> jax.Array:
    """The magnitude for which the floor rule gives Quartet's scale. `variance` is that of the normalised block."""
    element = format.element
    square = variance * np.float32((_CLIP / element.largest * 2**element.max_exponent) ** 2)
    # Taking the square root halves the exponent.
    field = _normal_field(largest) + ((floats.exponent_field(square) - floats.BIAS) >> 1)
    return _nan_unless_finite(largest, floats.from_exponent_field(jnp.minimum(jnp.maximum(field, 0), 2 * floats.BIAS)))


def e8m0_field(format: Format, largest: jax.Array) -> jax.Array:
    """The biased exponent of an MX scale, for a finite `largest`."""
    bits = floats.to_bits(largest)
    if format.scaling is Scaling.E8M0_UP:
        # This carries into the exponent exactly when the significand exceeds that of the element's largest value.
        bits += floats.FRACTION_MASK - (int(np.float32(format.element.largest).view(np.int32)) & floats.FRACTION_MASK)
    return jnp.maximum((bits >> floats.FRACTION_BITS) - format.element.max_exponent, 0)


def e8m0_scale(field: jax.Array, largest: jax.Array) -> Scale:
    """Returns the scale with a biased exponent of `field`. Field 0 is the subnormal 2^-127, and decodes as 0 here."""
    encode = floats.from_exponent_field(2 * floats.BIAS - field)
    return Scale(encode, _nan_unless_finite(largest, floats.from_exponent_field(field)))


def float_scale(format: Format, largest: jax.Array) -> Scale:
    encode = jnp.minimum(floats.divide(format.reach, largest), LARGEST_INVERTIBLE)
    encode = jnp.where(largest == 0, 1, encode)
    if format.scaling is Scaling.POWER_OF_TWO or format.per_row:
        encode = floats.from_exponent_field(floats.exponent_field(encode))
    return Scale(encode, _nan_unless_finite(largest, floats.divide(1, encode)))


def _normal_field(x: jax.Array) -> jax.Array:
    """Returns the exponent field of `x`, clamped so that its power of two and the inverse are both normal numbers."""
    return jnp.minimum(jnp.maximum(floats.exponent_field(x), 1), 2 * floats.BIAS - 1)


def _nan_unless_finite(largest: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.where(largest <= floats.LARGEST, scale, jnp.nan)
