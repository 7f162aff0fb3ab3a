"""Folding: restating MX blocks under one scale per K block, so that plain FP8 tensor cores can multiply them.

A K block is `K_BLOCK` consecutive elements of the contracted axis. MX scales are powers of two, so the codes of each MX
block can be shifted down to the largest scale in their K block, which is called its base. A code changes only if it
lies more than about 2^14 below the largest value of its K block.

In a matmul's second operand, whose rows are never tokens, neighbouring rows share scales: a base that is near the
largest among them is raised to it. That costs those rows up to `MAX_BASE_RISE` binades of this range, and spares the
GEMM most of its scaling.

The portable backend has no GEMM that scales along K, so there a K block is the whole row, and no rows share a scale.
"""

import jax
import jax.numpy as jnp

from nybble.framework import floats
from nybble.framework.encoding import Encoded, encode, scaled_blocks
from nybble.framework.formats import E4M3, Element, Format, Scaling
from nybble.framework.padding import join_last_axes, split_last_axis
from nybble.framework.scales import Scale, e8m0_field, e8m0_scale

K_BLOCK = 384
"""The elements under one base. It is also the interval at which FP8 sums are promoted to a float32 accumulator."""
SHARED_SCALE_ROWS = 64
"""How many neighbouring rows may share a base."""
MAX_BASE_RISE = 5
"""The most binades by which a row's base is raised so that it can be shared."""


def folded_element(format: Format) -> Element:
    return format.element if format.element.bits == 8 else E4M3


def base_field(format: Format, largest_scale_field: jax.Array) -> jax.Array:
    """Returns the base's biased exponent. FP4 codes move to the top of E4M3's range, to leave the most room below."""
    headroom = folded_element(format).max_exponent - format.element.max_exponent
    return jnp.maximum(largest_scale_field - headroom, 0)


def shared_scale_field(own: jax.Array, greatest: jax.Array) -> jax.Array:
    """Raises a row's exponent to `greatest`, the largest among its finite neighbours, if that is near enough."""
    return jnp.where(own + MAX_BASE_RISE >= greatest, greatest, own)


def can_round_once(format: Format) -> bool:
    """Whether values may be rounded straight to the base, without a block's codes in between.

    When FP8 blocks never saturate, the base's grid is a subset of each block's. One rounding then gives the shifted
    code wherever the shift loses nothing, and elsewhere a value at least as near the original.
    """
    never_saturates = format.scaling in (Scaling.E8M0_UP, Scaling.POWER_OF_TWO)
    return format.element.bits == 8 and never_saturates and format.gain == 1


def can_fold_rows(format: Format) -> bool:
    """Whether the format's blocks have powers of two as scales, so that they can be folded over a whole row."""
    return format.is_microscaled or (format.scaling is Scaling.POWER_OF_TWO and format.block is not None)


def row_base(format: Format, largest: jax.Array) -> Scale:
    """Returns the least base under which FP8 holds a row whose largest magnitude is `largest`."""
    return e8m0_scale(e8m0_field(Format(folded_element(format), K_BLOCK, Scaling.E8M0_UP), largest), largest)


def encode_folded(x: jax.Array, format: Format, noise: jax.Array | None, shared_scales: bool = False) -> Encoded:
    if not can_round_once(format):
        return fold(encode(x, format, noise), format, shared_scales)
    k_blocks = split_last_axis(x.astype(jnp.float32), K_BLOCK)
    largest = floats.largest_magnitude(k_blocks, -1)
    base = _bases(e8m0_field(format, largest), largest, shared_scales)
    scaled = join_last_axes(scaled_blocks(k_blocks, base, format))[..., : x.shape[-1]]
    return Encoded(format.element.round(scaled, noise), base.decode, None)


def fold(encoded: Encoded, format: Format, shared_scales: bool = False, k_block: int = K_BLOCK) -> Encoded:
    """Returns the same values, as nearly as FP8 holds them, with one scale per K block."""
    assert can_fold_rows(format) and format.block is not None and encoded.block_scales is not None
    scales = split_last_axis(encoded.block_scales, k_block // format.block)
    largest = floats.largest_magnitude(scales, -1)
    base = _bases(base_field(format, floats.exponent_field(largest)), largest, shared_scales)
    shifts = join_last_axes(scales * base.encode[..., None])
    blocks = split_last_axis(encoded.codes, format.block)
    codes = folded_element(format).round(join_last_axes(blocks * shifts[..., : blocks.shape[-2], None]))
    return Encoded(codes, base.decode, encoded.tensor_scale)


def _bases(fields: jax.Array, largest: jax.Array, shared_scales: bool) -> Scale:
    """Returns the scale of each K block. `fields` and `largest` are [..., rows, K blocks]."""
    if shared_scales:
        finite = largest <= floats.LARGEST
        greatest = jnp.max(split_last_axis(jnp.where(finite, fields, 0).mT, SHARED_SCALE_ROWS), -1).mT
        fields = shared_scale_field(fields, jnp.repeat(greatest, SHARED_SCALE_ROWS, -2)[..., : fields.shape[-2], :])
    return e8m0_scale(fields, largest)
