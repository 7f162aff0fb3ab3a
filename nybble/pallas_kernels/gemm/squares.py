"""An epilogue that also sums the squares of what it stores, so that a gradient's norm need not read it again."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from nybble.framework.padding import round_up
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.epilogue import Epilogue, Writer
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.mosaic import ALIGNMENT, WARPGROUP_ROWS
from nybble.pallas_kernels.mosaic.warpgroups import Block


@dataclasses.dataclass(frozen=True)
class SquaresEpilogue(Epilogue):
    """Its second output has a partial sum for each row and each run of `ALIGNMENT` columns.

    Each has one writer, so their total does not depend on which thread block took which tile.
    """

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        *groups, rows, columns = out.shape
        sums = *groups, pl.cdiv(columns, ALIGNMENT), round_up(rows, ALIGNMENT)
        return [out, jax.ShapeDtypeStruct(sums, jnp.float32)]

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        writer = Writer(self, block, tile, total.shape[1])
        # Without the barrier, LLVM would round each element again by itself, with a much slower instruction.
        rounded = lax.optimization_barrier(writer.finish(total, tensor_scales))
        writer.send(dict(enumerate(mosaic.split_columns(rounded, writer.width))))
        sums, rows = tile.own(block.outputs[1], 2), pl.ds(tile.out_row + block.rows.start, WARPGROUP_ROWS)
        for index, run in enumerate(mosaic.split_columns(rounded.astype(jnp.float32), ALIGNMENT)):
            sums[lax.div(tile.out_column, ALIGNMENT) + index, rows] = jnp.sum(run * run, 1)
