"""The block-sparse GEMMs on a GPU: the main loop of `gemm/`, under the tile schedules of `schedule.py`.

Tokens are the 128 rows of a tile in fprop and dgrad, and the contracted axis in wgrad. A tile is as wide as a sparse
block. If a block's side is under 128 bytes, the steps and the swizzle narrow to fit it, and the rings get more stages.

Tiles of 128 x 128 load more than the L2 cache can deliver, and only their columns can grow. So where blocks are that
size, Hopper computes the transposed result, with 256 tokens as the columns, and transposes each tile as it stores it.
In wgrad, it puts two blocks of one row side by side. Blackwell shares the loads between the blocks of a pair instead.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework.activations import GatedDerivatives, swiglu
from nybble.framework.padding import pad_to_multiple
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.gemm.blackwell import gradient
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.gated import DerivativesEpilogue, GradientEpilogue
from nybble.pallas_kernels.gemm.kernel import fit, multiply
from nybble.pallas_kernels.gemm.promotion import promotion_interval
from nybble.pallas_kernels.gemm.tiles import WIDE_COLUMNS, Tiles
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.linear.sparse.schedule import KeptBlocks, SparseK
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.bounded import Factors

_RING_BYTES = 192 * 1024
_MOST_STAGES = 16


def by_weight(a: Operand, b: Weight, dtype: DTypeLike) -> jax.Array:
    return _by_weight(a, b, Epilogue(), dtype)[0]


def with_activation(a: Operand, b: Weight, dtype: DTypeLike) -> list[jax.Array]:
    return _by_weight(a, b, Epilogue(swiglu, interleaved=True), dtype)


def with_derivatives(a: Operand, b: Weight, dtype: DTypeLike) -> list[jax.Array]:
    return _by_weight(a, b, DerivativesEpilogue(swiglu, interleaved=True), dtype)


def through_activation(dy: Operand, w: Weight, factors: Factors) -> list[jax.Array]:
    return _by_weight(dy, w, GradientEpilogue(), jnp.bfloat16, (factors, None))


def through_activation_with_scales(dy: Operand, w: Weight, derivatives: GatedDerivatives) -> tuple[Operand, Operand]:
    extra = derivatives.padded(TILE_ROWS), None
    return gradient.operands(_by_weight(dy, w, gradient.ScaledGradientEpilogue(), jnp.bfloat16, extra))


def kept_blocks(a: Operand, b: Operand, pattern: Pattern, dtype: DTypeLike) -> jax.Array:
    if a.k_first and pattern.block < TILE_ROWS:  # A tile's blocks can be loaded only one below another.
        a = dataclasses.replace(a, data=a.data.T, k_first=False)
    a, b = _with_whole_steps(a), _with_whole_steps(b)
    step = pattern.width if b.k_first else mosaic.SWIZZLE_BYTES
    tiles = _tiles(a, pattern.width, step, scales_in_every_stage=a.k_block == step)
    tiles = fit(tiles, a, can_pair=pattern.block == TILE_ROWS and a.rows > TILE_ROWS, is_sparse=False)
    if _can_widen(pattern) and pattern.capacity > devices.current().cores:
        tiles = dataclasses.replace(tiles, panels=2)
    schedule, places = KeptBlocks.plan(tiles, a.k // tiles.step, pattern)
    out = jax.ShapeDtypeStruct((schedule.most_visits * tiles.cluster * TILE_ROWS, tiles.columns), dtype)
    (product,), across = multiply("kept_blocks", a, b, schedule, Epilogue(), out), tiles.columns // pattern.width
    blocks = product.reshape(-1, pattern.block, across, pattern.width)
    return blocks.at[places // across, :, places % across].get(mode="fill", fill_value=0)


def _by_weight(a: Operand, b: Weight, epilogue: Epilogue, dtype: DTypeLike, extra: PyTree = None) -> list[jax.Array]:
    a, pattern = a.map_rows(lambda x, axis: pad_to_multiple(x, TILE_ROWS, *[1] * (-1 - axis))), b.pattern
    transposed = extra is None and _runs_transposed(a.rows, pattern, dtype)
    tiles = _tiles(a, WIDE_COLUMNS if transposed else pattern.width, pattern.block, a.k_block is not None)
    tiles = fit(tiles, a, can_pair=a.rows > TILE_ROWS, is_sparse=True)
    k_block = promotion_interval(a) if devices.current().is_hopper else None
    schedule = SparseK.plan(tiles, a.rows, b, k_block, transposed)
    out = jax.ShapeDtypeStruct((a.rows, pattern.grid[1] * pattern.width), dtype)
    operands = (b.operand, a) if transposed else (a, b.operand)
    epilogue = dataclasses.replace(epilogue, transposed=transposed)
    return multiply("sparse_depth", *operands, schedule, epilogue, out, extra=extra)


def _runs_transposed(tokens: int, pattern: Pattern, dtype: DTypeLike) -> bool:
    fills_device = 2 * tokens // WIDE_COLUMNS * pattern.grid[1] > devices.current().cores
    return _can_widen(pattern) and tokens % WIDE_COLUMNS == 0 and fills_device and jnp.dtype(dtype).itemsize == 2


def _can_widen(pattern: Pattern) -> bool:
    return devices.current().is_hopper and pattern.block == pattern.width == TILE_ROWS


def _tiles(a: Operand, columns: int, longest_step: int, scales_in_every_stage: bool) -> Tiles:
    """Chooses Hopper's tiles, without clusters: waiting for each other costs more than sharing a narrow load."""
    itemsize, step = a.data.dtype.itemsize, min(mosaic.swizzle_width(a.data.dtype), longest_step)
    panel = min(columns, TILE_ROWS * itemsize)
    stage_bytes = (TILE_ROWS + panel) * (step * itemsize + 4 * scales_in_every_stage)
    stages = min(_RING_BYTES // stage_bytes, _MOST_STAGES)
    return Tiles(panel, columns // panel, stages, step, lead=2)


def _with_whole_steps(x: Operand) -> Operand:
    """Pads K to whole steps. The operand's rows are whole blocks already."""
    return dataclasses.replace(x, data=pad_to_multiple(x.data, mosaic.ALIGNMENT, *[1] * x.k_first))
