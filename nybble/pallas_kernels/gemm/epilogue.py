"""GEMM epilogues, which scale a finished tile, add any bias, apply any activation, and store it through shared memory.

Given an accumulator, TMA adds the tile to the running sum in the L2 cache, so the sum never passes through registers.
The output may end half a tile early on either side. Pieces beyond its end are not stored.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.activations import GatedActivation
from nybble.framework.padding import round_up
from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.gemm.tiles import WIDE_COLUMNS, Tiles
from nybble.pallas_kernels.mosaic import ALIGNMENT, WARPGROUP_ROWS, Ref, Scratch
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS, Block

BUFFERS = 2


@dataclasses.dataclass(frozen=True)
class Epilogue:
    activation: GatedActivation | None = None
    """If given, the output's columns are gates and then values. A tile takes half from each, and stores this too."""
    interleaved: bool = False
    """Whether each tile's gates are followed by its own values instead."""
    packed_groups: int | None = None
    """How many groups the output holds, if it is packed. A tile then stores only its own rows, and spare ones zeros."""
    transposed: bool = False
    """Whether the result is stored transposed. That needs 16 bits, in which a warpgroup's pieces are square."""

    @property
    def parts(self) -> int:
        """How many separate runs of the output's columns a tile has."""
        return 2 if self.activation and not self.interleaved else 1

    @property
    def needs_wide_tiles(self) -> bool:
        """Whether tiles must be as wide as they can be, even if that leaves multiprocessors idle."""
        return self.activation is not None

    @property
    def approx_math(self) -> bool:
        """Whether exponentials and reciprocals may use the hardware's approximations."""
        return self.activation is not None

    @property
    def stores_panels(self) -> bool:
        """Whether `store` takes any panel of a tile by itself, as a narrower tile that starts at the panel's column."""
        return self.activation is None

    def tiled_columns(self, total: int) -> int:
        """Returns how many columns the tiles cover, given B's rows. Gates and values may each end within a tile."""
        return round_up(total, WIDE_COLUMNS) if self.parts > 1 else total

    def column(self, first: Index, offset: int, width: int, total: int) -> Index:
        """Maps `offset` within a tile of `width` columns to one of the output's `total`. Earlier tiles hold `first`."""
        part, within = divmod(offset, width // self.parts)
        return (first >> (self.parts - 1)) + part * (total // self.parts) + within

    def runs_of_b(self, first: Index, tiles: Tiles, panel: int, total: int) -> list[pl.Slice]:
        """Returns the slices of B's `total` rows in one panel of the tile that starts at column `first`."""
        width = min(tiles.panel, tiles.columns // self.parts)
        offsets = range(panel * tiles.panel, (panel + 1) * tiles.panel, width)
        return [pl.ds(self.column(first, offset, tiles.columns, total), width) for offset in offsets]

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        if self.activation:
            return [out, jax.ShapeDtypeStruct((out.shape[0], out.shape[1] // 2), out.dtype)]
        return [out]

    def allocate(self, dtype: DTypeLike, columns: int, writers: int) -> Scratch:
        """Returns the staging buffers for a tile of `columns` columns, whose rows `writers` warpgroups share."""
        width = min(mosaic.swizzle_width(dtype), columns // 2 if self.activation else columns)
        return mosaic.AnyRow.allocate((writers, BUFFERS, TILE_ROWS // writers, width), dtype)

    def prefetch(self, block: Block, tile: Tile, columns: int) -> None:
        """Starts bringing what `store` will read into the L2 cache. FP8 tiles call it before their last K block."""

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        """Stores one warpgroup's rows of a tile, which are all in its registers."""
        writer = Writer(self, block, tile, total.shape[1])
        pieces = [writer.finish(piece, tensor_scales) for piece in mosaic.split_columns(total, writer.width)]
        writer.send(dict(enumerate(pieces)))


def apply_vectors(
    epilogue: Epilogue, block: Block, tile: Tile, panel: int, total: jax.Array, tensor_scales: list[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    """Applies the operands' row scales and bias, if any, to the totals of a tile's columns from `panel` on.

    Also returns the tensor scales that are yet to be applied.
    """
    (a, b, *_), tiles = block.inputs, block.inputs.schedule.tiles
    if a.row_scales is None and b.row_scales is None and b.bias is None:
        return total, tensor_scales
    for scale in tensor_scales:
        total *= scale

    def of_rows(vector: Ref | None) -> jax.Array | None:
        if vector is None:
            return None
        # A tile of spare rows may lie beyond A.
        first = jnp.minimum(tile.rows[0] + block.rows.start, vector.shape[0] - WARPGROUP_ROWS)
        return mosaic.load_rows(vector.at[pl.ds(first, WARPGROUP_ROWS)])

    scales, bias_factors = of_rows(a.row_scales), of_rows(a.bias)

    def by_columns(piece: jax.Array, run: pl.Slice) -> jax.Array:
        def load(vector: Ref) -> jax.Array:
            return mosaic.along_columns(mosaic.load_columns(tile.own(vector, 1).at[run]), piece.shape)

        if b.row_scales is not None:
            piece *= load(b.row_scales)
        if b.bias is None:
            return piece
        return piece + (load(b.bias) if bias_factors is None else mosaic.scale_rows(load(b.bias), bias_factors))

    def apply(total: jax.Array) -> jax.Array:
        panels = range(panel, panel + total.shape[1] // tiles.panel)
        runs = [run for each in panels for run in epilogue.runs_of_b(tile.column, tiles, each, b.rows)]
        return jnp.concatenate(list(map(by_columns, mosaic.split_columns(total, total.shape[1] // len(runs)), runs)), 1)

    total = total if scales is None else mosaic.scale_rows(total, scales)
    if b.row_scales is None and b.bias is None:
        return total, []
    # ptxas would otherwise hold the columns' vectors in registers that an activation needs.
    return mosaic.without_delay(apply, total, jnp.asarray(tile.out_column)), []


@dataclasses.dataclass(frozen=True)
class Writer:
    """Stores one warpgroup's rows of one tile, which is cut into pieces of `width` columns."""

    epilogue: Epilogue
    block: Block
    tile: Tile
    columns: int

    @property
    def width(self) -> int:
        return self.block.scratch["staging"].shape[-1]

    @property
    def out(self) -> Ref:
        if accumulator := self.block.inputs.accumulator:
            return accumulator.total.at[accumulator.slot[0]]
        return self.block.outputs[0]

    def finish(self, piece: jax.Array, tensor_scales: list[jax.Array]) -> jax.Array:
        for scale in tensor_scales:
            piece *= scale
        return piece.astype(jnp.float32 if self.block.inputs.accumulator else self.block.outputs[0].dtype)

    def send(self, pieces: dict[int, jax.Array]) -> None:
        """Stores finished pieces, keyed by their place in the tile.

        Under an activation they are gates and then their values.
        """
        out, first, arrays = self.out, self.tile.out_column, list(pieces.values())
        columns = [self.epilogue.column(first, index * self.width, self.columns, out.shape[-1]) for index in pieces]
        exist = [self._exists(index) for index in pieces]
        self._send(arrays, out.at[self.tile.group] if out.ndim == 3 else out, columns, exist)
        if activation := self.epilogue.activation:  # It uses the rounded values, which the backward pass will see.
            half, columns = len(arrays) // 2, [(first >> 1) + index * self.width for index in pieces]
            self._send(list(map(activation.gated, arrays[:half], arrays[half:])), self.block.outputs[1], columns, exist)

    def _exists(self, index: int) -> jax.Array | bool:
        """Whether this warpgroup's rows of a piece begin within the output."""
        (rows, columns), parts, tile = self.out.shape[-2:], self.epilogue.parts, self.tile
        exists: jax.Array | bool = True
        if rows % ALIGNMENT and self.epilogue.packed_groups is None:
            exists = tile.out_row + self.block.warpgroup * self.block.scratch["staging"].shape[-2] < rows
        if columns // parts % ALIGNMENT:
            within = index * self.width % (self.columns // parts)
            exists &= (tile.out_column >> (parts - 1)) + within < columns // parts
        return exists

    def _send(self, pieces: list[jax.Array], out: Ref, columns: list[Index], exist: list[jax.Array | bool]) -> None:
        staging, tile, warpgroup = self.block.scratch["staging"], self.tile, self.block.warpgroup
        any_row, full_height = staging.for_tma.at[warpgroup], staging.shape[-2]
        top = warpgroup * full_height
        height, transposed = tile.height - top, self.epilogue.transposed
        is_first = (accumulator := self.block.inputs.accumulator) and accumulator.is_first[0] != 0

        def copy(first_piece: int, first_row: Index, count: int, add: bool = False) -> None:
            rows = pl.ds(tile.out_row + top + first_row, count)
            for buffer in range(min(BUFFERS, len(pieces))):
                place = rows, pl.ds(columns[first_piece + buffer], self.width)
                destination = out.at[place[::-1] if transposed else place]
                source = any_row.at[buffer, pl.ds(first_row, count)]
                send = functools.partial(plgpu.copy_smem_to_gmem, reduction_op="add" if add else None)
                pl.when(exist[first_piece + buffer])(functools.partial(send, source, destination))

        def copy_in_parts(first_piece: int) -> None:
            """Copies part of a tile.

            TMA's boxes have fixed sizes, so there is one copy for each set bit of the height.
            """
            for count in (full_height >> shift for shift in range(1, full_height.bit_length())):
                pl.when(height & count != 0)(functools.partial(copy, first_piece, height & -(2 * count), count))

        for first in range(0, len(pieces), BUFFERS):
            staged = [(piece, staging.at[warpgroup, i]) for i, piece in enumerate(pieces[first:][:BUFFERS])]
            mosaic.stage(staged, transposed)
            copy_whole = functools.partial(copy, first, 0, full_height)
            if accumulator:
                lax.cond(is_first, copy_whole, functools.partial(copy_whole, add=True))
            else:
                pl.when(isinstance(tile.height, int) or height >= full_height)(copy_whole)
            if self.epilogue.packed_groups is not None:
                pl.when((height > 0) & (height < full_height))(functools.partial(copy_in_parts, first))
