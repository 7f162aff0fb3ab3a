"""The parts of the quantiser's kernel that differ on Blackwell, which has no `wgmma` and reads block scales itself."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework import floats
from nybble.framework.formats import E4M3, Format
from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import Ref, private_jax
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize import rounding, scale_tiles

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


def store_scales(format: Format, scales: list[jax.Array], words: Ref, first_row: Index, first_block: Index) -> None:
    """Writes block scales in the tensor cores' layout.

    Each of `scales` is one block's, for 64 rows. `words` has a row for each tile of rows, of whole or half words.
    """
    rows = first_row + plgpu.broadcasted_iota(jnp.int32, scales[0].shape, 0, layout=mosaic.PER_ROW)
    own, at_once = words.at[lax.div(first_row, scale_tiles.ROWS)], words.dtype.itemsize
    for first in range(0, len(scales), at_once):
        neighbours = enumerate(scales[first : first + at_once])
        word = functools.reduce(jnp.bitwise_or, (_byte(format, scale) << 8 * index for index, scale in neighbours))
        tile = lax.div(first_block + first, scale_tiles.PER_WORD)
        places = tile * scale_tiles.ROWS + scale_tiles.word_in_tile(rows)
        if at_once < scale_tiles.PER_WORD:
            places = 2 * places + (((first_block + first) >> 1) & 1)
        private_jax.scatter(own, places, word.astype(words.dtype))


def square_types(format: Format, shape: Sequence[int]) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """Returns the types of the codes and the scales of a matrix[..., rows, K] that `quantize_square` writes."""
    assert format.is_microscaled and format.block == 32
    *stack, rows, k = shape
    halves = *stack, rows // scale_tiles.ROWS, k // mosaic.WARPGROUP_ROWS * scale_tiles.ROWS
    return jax.ShapeDtypeStruct(shape, format.element.dtype), jax.ShapeDtypeStruct(halves, jnp.int16)


def quantize_square(
    format: Format, values: jax.Array, staging: Ref, out: Sequence[Ref], row: Index, column: Index
) -> None:
    """Writes 64 x 64 values of an operand, whose scales are half a word in each row. It includes two barriers.

    `out` has the operand's codes and scales, of `square_types`.
    """
    codes, scales = out
    assert format.block is not None
    blocks = mosaic.split_columns(values, format.block)
    found = [rounding.encode_block(format, x, rounding.block_magnitude(format, x), None, None) for x in blocks]
    store_scales(format, [scale for _, scale in found], scales, row, lax.div(column, format.block))
    result = jnp.concatenate([each.astype(codes.dtype) for each, _ in found], 1)
    mosaic.store(result, staging, codes.at[pl.ds(row, len(values)), pl.ds(column, values.shape[1])])


def operand(codes: jax.Array, scales: jax.Array) -> Operand:
    """Returns the operand that `quantize_square` has written."""
    tiles = scales.view(jnp.float8_e8m0fnu).reshape(*scales.shape[:-1], -1, *scale_tiles.TILE)
    return Operand(codes, block_scales=tiles)


def _byte(format: Format, scale: jax.Array) -> jax.Array:
    if format.is_microscaled:
        return floats.exponent_field(scale)
    lowest = floats.BIAS + E4M3.min_exponent  # The least normal exponent, as a float32 exponent field.
    bits = (floats.to_bits(scale) & (floats.EXPONENT_MASK | floats.FRACTION_MASK)) >> (floats.FRACTION_BITS - 3)
    subnormal = (scale * 2.0 ** (E4M3.fraction_bits - E4M3.min_exponent)).astype(jnp.int32)
    return jnp.where(bits < lowest << 3, subnormal, jnp.minimum(bits - ((lowest - 1) << 3), _E4M3_NAN))
