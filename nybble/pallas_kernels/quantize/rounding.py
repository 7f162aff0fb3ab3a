"""The quantiser's arithmetic on registers. It gives the bits of `framework.scales` and `Element.round`, faster."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework import floats, folding, scales
from nybble.framework.formats import E4M3, Element, Format, Scaling
from nybble.framework.scales import Scale, TensorScale
from nybble.pallas_kernels import mosaic

_SIGN_BIT = np.int32(-(2**31))


def row_maxima(values: jax.Array) -> jax.Array:
    """Returns each row's largest magnitude. Mosaic's maximum keeps NaN, and handles two 16-bit values at a time."""
    return jnp.max(jnp.abs(values), 1).astype(jnp.float32)


def block_magnitude(format: Format, values: jax.Array) -> jax.Array:
    """Returns the magnitude that sets the scale of each row of one block."""
    largest = row_maxima(values)
    if format.scaling is not Scaling.E8M0_DEVIATION:
        return largest
    normalized = mosaic.scale_rows(values.astype(jnp.float32), scales.normalizer(largest))
    centred = normalized - mosaic.along_rows(_row_means(normalized), values.shape)
    return scales.deviation_magnitude(format, largest, _row_means(centred * centred))


def largest_block(format: Format, values: jax.Array) -> jax.Array:
    """Returns each row's largest `block_magnitude` among several blocks."""
    if format.scaling is not Scaling.E8M0_DEVIATION or format.block is None:
        return row_maxima(values)
    blocks = mosaic.split_columns(values, format.block)
    return functools.reduce(jnp.maximum, (block_magnitude(format, block) for block in blocks))


def is_inside(format: Format, values: jax.Array) -> jax.Array:
    """Marks the elements of several blocks that are not clipped, as `framework.encoding.is_inside` does."""

    def scaled(block: jax.Array) -> jax.Array:
        scale = block_scale(format, block_magnitude(format, block), None)
        return mosaic.scale_rows(block.astype(jnp.float32), scale.encode * format.gain)

    blocks = mosaic.split_columns(values, format.block or values.shape[1])
    return jnp.abs(jnp.concatenate(list(map(scaled, blocks)), 1)) < format.element.largest


def block_scale(format: Format, magnitude: jax.Array, tensor: TensorScale | None) -> Scale:
    if format.is_two_level and tensor is not None:
        return _e4m3_scale(format, magnitude * tensor.per_block, tensor)
    return scales.block_scale(format, magnitude, None)


def encode_block(
    format: Format, values: jax.Array, magnitude: jax.Array, tensor: TensorScale | None, noise: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns one block's codes and each row's scale. Under EDEN's correction, `noise` rounds the scales instead."""
    if format.scaling is Scaling.FOUR_OVER_SIX and tensor is not None:
        scale = _four_or_six(format, values.astype(jnp.float32), magnitude, tensor)
    else:
        scale = block_scale(format, magnitude, tensor)
    scaled = mosaic.scale_rows(values.astype(jnp.float32), scale.encode)
    scaled = scaled if format.gain == 1 else scaled * format.gain
    if not format.correction:
        return to_codes(scaled, format, noise), scale.decode
    codes = to_codes(scaled, format, None)
    corrected = scales.corrected(scale.decode, jnp.sum(scaled * scaled, 1), jnp.sum(scaled * codes, 1))
    return codes, round_magnitude(corrected, E4M3, noise)


def _e4m3_scale(format: Format, unrounded: jax.Array, tensor: TensorScale) -> Scale:
    return scales.e4m3_scale(format, unrounded, tensor, functools.partial(round_magnitude, element=E4M3), reciprocal)


def _four_or_six(format: Format, values: jax.Array, largest: jax.Array, tensor: TensorScale) -> Scale:
    """Chooses each row's scale by the four-over-six rule.

    The errors are summed in another order than in the reference, so a near tie may go the other way.
    """
    magnitudes = jnp.abs(values)

    def error(scale: Scale) -> jax.Array:
        codes = round_magnitude(mosaic.scale_rows(magnitudes, scale.encode), format.element)
        difference = mosaic.scale_rows(codes, scale.decode) - magnitudes * tensor.encode
        return jnp.sum(difference * difference, 1)

    four, six = (_e4m3_scale(format, each, tensor) for each in scales.four_and_six(largest, tensor))
    return jax.tree.map(functools.partial(jnp.where, error(four) < error(six)), four, six)


def _row_means(x: jax.Array) -> jax.Array:
    return jnp.sum(x, 1) * (1 / x.shape[1])


def folding_base(format: Format, largest: jax.Array, shared_scales: bool) -> Scale:
    """Returns the folded scale of each row of a K block, given its largest magnitude. All the rows may share one."""
    fields = folding.base_field(format, scales.e8m0_field(format, largest))
    if shared_scales:
        fields = folding.shared_scale_field(fields, jnp.max(jnp.where(largest <= floats.LARGEST, fields, 0)))
    return scales.e8m0_scale(fields, largest)


def to_codes(scaled: jax.Array, format: Format, noise: jax.Array | None) -> jax.Array:
    """Rounds to the format's element type. The result is in FP8 if the hardware did it, and in float32 otherwise."""
    element = format.element
    if noise is not None or element.bits != 8:
        rounded = round_magnitude(jnp.abs(scaled), element, noise)
        return floats.from_bits(floats.to_bits(rounded) | (floats.to_bits(scaled) & _SIGN_BIT))
    # In the other formats, nothing exceeds the largest code.
    if format.is_microscaled and not folding.can_round_once(format):
        scaled = jnp.minimum(jnp.maximum(scaled, -element.largest), element.largest)
    return scaled.astype(element.dtype)


def reciprocal(x: jax.Array) -> jax.Array:
    """Returns 1 / x correctly rounded, for x >= 0, by moving the hardware's estimate one unit where it is off."""
    estimate = 1 / x
    divisor = floats.significand(x)
    # The significands' product should be a multiple of 2^32, so what is left after wrapping around is its error.
    error = 2 * floats.significand(estimate) * divisor
    correction = (error < -divisor).astype(jnp.int32) - (error > divisor).astype(jnp.int32)
    return floats.from_bits(floats.to_bits(estimate) + correction)


def round_magnitude(magnitude: jax.Array, element: Element, noise: jax.Array | None = None) -> jax.Array:
    """Rounds to the element type without a conversion instruction, since Hopper has none for FP4.

    Adding and then subtracting 1.5 * 2^23 spacings makes the float32 adder do the rounding.
    """
    magnitude = jnp.minimum(magnitude, element.largest)
    binade = jnp.maximum(floats.from_bits(floats.to_bits(magnitude) & floats.EXPONENT_MASK), 2.0**element.min_exponent)
    spacing = 2.0**-element.fraction_bits  # In units of the binade.
    rounded = magnitude if noise is None else magnitude + noise * spacing * binade
    offset = 1.5 * 2**floats.FRACTION_BITS * spacing
    return (rounded + binade * offset) + binade * -offset
