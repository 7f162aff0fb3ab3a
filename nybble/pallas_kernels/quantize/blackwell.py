"""The parts of the quantiser's kernel that differ on Blackwell, which has no `wgmma` and reads block scales itself."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework import floats
from nybble.framework.formats import E4M3, Format
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import Ref, private_jax
from nybble.pallas_kernels.quantize import scale_tiles

_COLUMNS = 16
"""How many columns of a rotation are in registers at a time."""
_E4M3_NAN = 0x7F


def rotate(terms: list[jax.Array], rotation: Ref) -> list[jax.Array]:
    """Returns the sum of term @ `rotation` over the terms, one run at a time, as float32 pieces side by side."""
    size, dtype = rotation.shape[0], rotation.dtype
    runs = [map(private_jax.as_mma_operand, mosaic.split_columns(term, size)) for term in terms]
    pieces = []
    for run in zip(*runs, strict=True):
        for first in range(0, size, _COLUMNS):
            part = plgpu.load(rotation.at[pl.ds(first, _COLUMNS)].transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(dtype))
            total = mosaic.filled(0, (mosaic.WARPGROUP_ROWS, _COLUMNS))
            for term in run:
                total = plgpu.mma(total, term, part)
            pieces.append(total)
    return pieces


def store_scales(
    format: Format, scales: list[jax.Array], words: Ref, first_row: jax.Array, first_block: jax.Array
) -> None:
    """Writes block scales in the tensor cores' layout.

    Each of `scales` is one block's, for 64 rows. `words` is int32[tiles of rows, tiles of blocks * 128].
    """
    rows = first_row + plgpu.broadcasted_iota(jnp.int32, scales[0].shape, 0, layout=mosaic.PER_ROW)
    own = words.at[lax.div(first_row, scale_tiles.ROWS)]
    for first in range(0, len(scales), scale_tiles.PER_WORD):
        four = enumerate(scales[first : first + scale_tiles.PER_WORD])
        word = functools.reduce(jnp.bitwise_or, (_byte(format, scale) << 8 * index for index, scale in four))
        tile = lax.div(first_block + first, scale_tiles.PER_WORD)
        private_jax.scatter(own, tile * scale_tiles.ROWS + scale_tiles.word_in_tile(rows), word)


def _byte(format: Format, scale: jax.Array) -> jax.Array:
    if format.is_microscaled:
        return floats.exponent_field(scale)
    lowest = floats.BIAS + E4M3.min_exponent  # The least normal exponent, as a float32 exponent field.
    bits = (floats.to_bits(scale) & (floats.EXPONENT_MASK | floats.FRACTION_MASK)) >> (floats.FRACTION_BITS - 3)
    subnormal = (scale * 2.0 ** (E4M3.fraction_bits - E4M3.min_exponent)).astype(jnp.int32)
    return jnp.where(bits < lowest << 3, subnormal, jnp.minimum(bits - ((lowest - 1) << 3), _E4M3_NAN))
