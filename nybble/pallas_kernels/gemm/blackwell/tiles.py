"""The tiles and stages of Blackwell's GEMM. With no GPU to measure, they are chosen to move the fewest bytes."""

import dataclasses

import jax
from jax.experimental import pallas as pl

from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.schedule import Dense, SplitK
from nybble.pallas_kernels.gemm.tiles import WIDE_COLUMNS, Tiles
from nybble.pallas_kernels.mosaic import ALIGNMENT
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize import scale_tiles

_RING_BYTES = 194 * 1024
_MOST_STAGES = 12
_MOST_PARTS = 16
_SHORTEST_PART = 16
"""A part of K has at least this many steps, or else summing the parts would take longer than splitting saves."""


def choose_tiles(rows: int, columns: int, a: Operand, epilogue: Epilogue, cores: int, can_pair: bool = True) -> Tiles:
    """Chooses pairs of wide tiles, unless those would leave over half of the `cores` idle or there is only one row.

    The last pair may have only one tile, and the last tile only one panel.
    """
    fills_device = 2 * (rows // TILE_ROWS) * pl.cdiv(columns, WIDE_COLUMNS) > cores
    is_wide = epilogue.needs_wide_tiles or (columns > ALIGNMENT and fills_device)
    step = min(mosaic.swizzle_width(a.data.dtype), ALIGNMENT)
    return fit(Tiles(ALIGNMENT, 1 + is_wide, 0, step), a, can_pair and rows > TILE_ROWS)


def fit(tiles: Tiles, a: Operand, can_pair: bool, is_sparse: bool = False) -> Tiles:
    """Completes tiles of which only the width and the step are given."""
    cluster = 2 if can_pair and tiles.columns >= ALIGNMENT and devices.current().cores > 1 else 1
    codes = (TILE_ROWS + tiles.columns // cluster) * tiles.step * jax.dtypes.itemsize_bits(a.data.dtype) // 8
    scales = (TILE_ROWS + tiles.columns) * scale_words(a) * scale_tiles.PER_WORD
    stages = min(_RING_BYTES // (steps_per_stage(a, is_sparse) * (codes + scales)), _MOST_STAGES)
    panel = min(tiles.columns, ALIGNMENT)
    return dataclasses.replace(
        tiles, panel=panel, panels=tiles.columns // panel, stages=stages, cluster=cluster, is_pair=cluster > 1
    )


def schedule_dense(a: Operand, b: Operand, epilogue: Epilogue, may_split: bool) -> Dense:
    """Schedules a @ b.T for padded operands. If it has few tiles and `may_split`, its K is cut into parts."""
    cores, columns = devices.current().cores, epilogue.tiled_columns(b.rows)
    tiles = choose_tiles(a.rows, columns, a, epilogue, cores=0)
    grid, steps = tiles.grid(a.rows, columns), a.k // tiles.step
    parts = min(cores // (tiles.cluster * grid[0] * grid[1]), steps // _SHORTEST_PART, _MOST_PARTS)
    if may_split and parts > 1:
        return SplitK(tiles, grid, steps, 2 * pl.cdiv(steps, 2 * parts), 0)
    tiles = choose_tiles(a.rows, columns, a, epilogue, cores)
    return Dense(tiles, tiles.grid(a.rows, columns), steps)


def steps_per_stage(a: Operand, is_sparse: bool) -> int:
    """Groups and sparse blocks are aligned to steps of 128 codes. A stage holds two adjacent steps of FP4."""
    return 2 if jax.dtypes.itemsize_bits(a.data.dtype) == 4 and a.k > ALIGNMENT and not is_sparse else 1


def scale_words(x: Operand) -> int:
    """Returns how many words of block scales each row has in one step."""
    return 0 if x.block_scales is None else x.block_scales.shape[-3] * ALIGNMENT // x.k
