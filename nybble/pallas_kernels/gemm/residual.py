"""A GEMM whose epilogue adds the residual stream, and sums the squares that the next norm needs."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm import kernel
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.gemm.squares import SquaresEpilogue
from nybble.pallas_kernels.mosaic import ALIGNMENT, HALF_TILE, WARPGROUP_ROWS, Ref
from nybble.pallas_kernels.mosaic.warpgroups import Block
from nybble.pallas_kernels.operand import Operand


def gemm_with_residual(a: Operand, b: Operand, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns residual + a @ b.T, and the float32 sum of the squares in each row. The rows must fill whole tiles."""
    dtype, shape = residual.dtype, residual.shape
    total, squares = kernel.dense("gemm_residual", a, b, _AddResidual(), dtype, extra=residual, shape=shape)
    return total, jnp.sum(squares, 0)


def gemm_with_row_squares(
    a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The same with no residual, for a norm that comes before the sum."""
    total, squares = kernel.dense("gemm_squares", a, b, SquaresEpilogue(), dtype, shape=shape)
    return total, jnp.sum(squares, 0)


@dataclasses.dataclass(frozen=True)
class _AddResidual(SquaresEpilogue):
    def prefetch(self, block: Block, tile: Tile, columns: int) -> None:
        plgpu.async_prefetch(_residual(block, tile, tile.out_column, columns))

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        def load(first: Index, columns: int) -> jax.Array:
            return plgpu.load(_residual(block, tile, first, columns), layout=mosaic.MATRIX, optimized=False)

        if (width := block.inputs.extra.shape[1]) % ALIGNMENT:  # The last half of a tile may lie beyond the stream.
            last = tile.out_column + total.shape[1] - HALF_TILE
            halves = [load(tile.out_column + offset, HALF_TILE) for offset in range(0, total.shape[1], HALF_TILE)]
            residual = jnp.concatenate([*halves[:-1], jnp.where(last < width, halves[-1], 0)], 1)
        else:
            residual = load(tile.out_column, total.shape[1])
        for scale in tensor_scales:
            total *= scale
        super().store(block, tile, total.astype(residual.dtype) + residual, [])


def _residual(block: Block, tile: Tile, first: Index, columns: int) -> Ref:
    """Returns one warpgroup's rows of some columns of the residual stream, or of its last ones if they lie beyond."""
    rows, stream = pl.ds(tile.out_row + block.rows.start, WARPGROUP_ROWS), block.inputs.extra
    if (width := stream.shape[1]) % ALIGNMENT:
        columns = min(columns, width)
        first = jnp.minimum(first, width - columns)
    return stream.at[rows, pl.ds(first, columns)]
