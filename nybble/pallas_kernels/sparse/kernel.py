"""The block-sparse products on a GPU: the GEMM's main loop, under the schedules of `schedule.py`.

Tokens are the 128 rows of a tile in fprop and dgrad, and its depth in wgrad. A tile is as wide as a block. Under a
block of 128 bytes, the steps and the swizzle narrow to fit it, and the rings lengthen.
"""

import dataclasses

import jax
from jax.typing import DTypeLike

from nybble.framework import folding
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.kernel import fit, multiply
from nybble.pallas_kernels.gemm.tiles import Tiles
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.sparse.schedule import KeptBlocks, SparseDepth
from nybble.pallas_kernels.warpgroups import TILE_ROWS

_RING_BYTES = 192 * 1024
_MOST_STAGES = 16
_BAND_BYTES = 8 << 20
"""Of A, which stay in the L2 cache while every column of blocks passes."""


def by_weight(a: Operand, b: Weight, dtype: DTypeLike) -> jax.Array:
    return _by_weight(a, b, Epilogue(), dtype)[0]


def with_swiglu(a: Operand, b: Weight, dtype: DTypeLike) -> list[jax.Array]:
    return _by_weight(a, b, Epilogue(swiglu=True, interleaved=True), dtype)


def kept_blocks(a: Operand, b: Operand, pattern: Pattern, dtype: DTypeLike) -> jax.Array:
    if a.depth_first and pattern.block < TILE_ROWS:  # A tile's blocks can be loaded only one below another.
        a = dataclasses.replace(a, data=a.data.T, depth_first=False)
    a, b = _with_whole_steps(a), _with_whole_steps(b)
    step = pattern.width if b.depth_first else mosaic.SWIZZLE_BYTES
    tiles = _tiles(a, pattern, step, scales_in_every_stage=a.span == step)
    schedule, places = KeptBlocks.plan(tiles, a.depth // tiles.step, pattern)
    out = jax.ShapeDtypeStruct((schedule.most_visits * tiles.cluster * TILE_ROWS, pattern.width), dtype)
    blocks = multiply("kept_blocks", a, b, schedule, Epilogue(), out)[0].reshape(-1, pattern.block, pattern.width)
    return blocks.at[places].get(mode="fill", fill_value=0)


def _by_weight(a: Operand, b: Weight, epilogue: Epilogue, dtype: DTypeLike) -> list[jax.Array]:
    a, pattern = a.map_rows(lambda x, axis: pad_to_multiple(x, TILE_ROWS, *[1] * (-1 - axis))), b.pattern
    tiles = _tiles(a, pattern, pattern.block, scales_in_every_stage=a.span is not None)
    cluster = 1 if a.rows % (tiles.cluster * TILE_ROWS) else tiles.cluster
    band = min(max(_BAND_BYTES // (cluster * TILE_ROWS * a.depth * a.data.dtype.itemsize), 2), tiles.band)
    tiles = dataclasses.replace(tiles, cluster=cluster, band=band)
    schedule = SparseDepth.plan(tiles, a.rows, b, a.span or folding.SPAN)
    out = jax.ShapeDtypeStruct((a.rows, pattern.grid[1] * pattern.width), dtype)
    return multiply("sparse_depth", a, b.operand, schedule, epilogue, out)


def _tiles(a: Operand, pattern: Pattern, longest_step: int, scales_in_every_stage: bool) -> Tiles:
    itemsize, step = a.data.dtype.itemsize, min(mosaic.swizzle_width(a.data.dtype), longest_step)
    panel = min(pattern.width, TILE_ROWS * itemsize)
    stage_bytes = (TILE_ROWS + panel) * (step * itemsize + 4 * scales_in_every_stage)
    stages = min(_RING_BYTES // stage_bytes, _MOST_STAGES)
    panels = pattern.width // panel
    # Sharing a narrow B saves little, and in FP8 a wide tile gains less than it loses by waiting for its neighbour.
    cluster = 2 if pattern.block == TILE_ROWS and panels == 1 else 1
    return fit(Tiles(panel, panels, stages, step, cluster, lead=2), a)


def _with_whole_steps(x: Operand) -> Operand:
    """Its rows are whole blocks, and need no padding."""
    return dataclasses.replace(x, data=pad_to_multiple(x.data, mosaic.ALIGNMENT, *[1] * x.depth_first))
