"""A GEMM whose epilogue applies RoPE, and stores attention's q, k and v as three arrays."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm import kernel
from nybble.pallas_kernels.gemm.epilogue import BUFFERS, Epilogue
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS
from nybble.pallas_kernels.mosaic.warpgroups import Block
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.rotary import Heads, Tables, rotate


def suits(heads: Heads, seq: int) -> bool:
    """A head must lie within one tile, and a warpgroup's rows within one sequence."""
    return heads.size in (64, 128) and seq % WARPGROUP_ROWS == 0


def gemm_with_rope(a: Operand, b: Operand, heads: Heads, tables: Tables, dtype: DTypeLike) -> list[jax.Array]:
    """Returns the q, k and v in a @ b.T as matrices, which must need no padding. The tables are as in `split_heads`."""
    extra = [table.reshape(-1, heads.pairs) for table in tables]
    return kernel.dense("gemm_rope", a, b, _Rotate(heads=heads), dtype, extra=extra)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Rotate(Epilogue):
    heads: Heads

    @property
    def stores_panels(self) -> bool:
        """Both panels share one load of the tables."""
        return False

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        rows, columns = out.shape[0], out.shape[1] // (self.heads.group + 2)
        return [jax.ShapeDtypeStruct((rows, count * columns), out.dtype) for count in (self.heads.group, 1, 1)]

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        group, size, staging = self.heads.group, self.heads.size, block.scratch["staging"]
        top, dtype, width = tile.out_row + block.rows.start, block.outputs[0].dtype, staging.shape[-1]
        # A table that all sequences share has the tokens of only one.
        tables = (each.at[pl.ds(lax.rem(top, each.shape[0]), WARPGROUP_ROWS)] for each in block.inputs.extra)
        cos, sin = (
            mosaic.split_columns(plgpu.load(each, layout=mosaic.MATRIX, optimized=False), self.heads.piece)
            for each in tables
        )
        for scale in tensor_scales:
            total *= scale

        def locate(offset: int) -> tuple[jax.Array, jax.Array]:
            """Returns which key-value head a column of the tile belongs to, and which of that one's heads it is in."""
            head = lax.div(tile.out_column + offset, size)
            return lax.div(head, group + 2), lax.rem(head, group + 2)

        def rotated(head: jax.Array) -> jax.Array:
            return jnp.concatenate(rotate(mosaic.split_columns(head, self.heads.piece), cos, sin), 1).astype(dtype)

        def finish(offset: int) -> jax.Array:
            is_value = locate(offset)[1] > group
            return lax.cond(is_value, lambda head: head.astype(dtype), rotated, total[:, offset : offset + size])

        def send(buffer: int, offset: int) -> None:
            index, place = locate(offset)
            kinds = (place < group, index * group + place), (place == group, index), (place > group, index)
            for out, (is_kind, head) in zip(block.outputs, kinds, strict=True):
                destination = out.at[pl.ds(top, WARPGROUP_ROWS), pl.ds(head * size + offset % size, width)]
                source = staging.for_tma.at[block.warpgroup, buffer]
                pl.when(is_kind)(functools.partial(plgpu.copy_smem_to_gmem, source, destination))

        for first in range(0, total.shape[1], BUFFERS * width):
            run = jnp.concatenate([finish(offset) for offset in range(first, first + BUFFERS * width, size)], 1)
            pieces = enumerate(mosaic.split_columns(run, width))
            mosaic.stage([(piece, staging.at[block.warpgroup, buffer]) for buffer, piece in pieces])
            for buffer in range(BUFFERS):
                send(buffer, first + buffer * width)
