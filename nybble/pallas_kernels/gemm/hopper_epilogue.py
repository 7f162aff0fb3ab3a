"""How a consumer's 64 rows of a finished tile leave the Hopper GEMM."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.activations import gated
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref
from nybble.pallas_kernels.warpgroups import CONSUMERS, Block

_BUFFERS = 2


@dataclasses.dataclass(frozen=True)
class Epilogue:
    swiglu: bool = False
    """Whether the output is gates and then values. A tile then takes half from each, and also gives their SwiGLU."""
    interleaved: bool = False
    """Whether each tile's gates are followed by its own values instead."""
    packed_groups: int | None = None
    """How many groups the output holds, if it is packed. A tile then stores only its own rows, and spare ones zeros."""

    @property
    def parts(self) -> int:
        """How many separate runs of the output's columns a tile has."""
        return 2 if self.swiglu and not self.interleaved else 1

    def column(self, first: Any, offset: int, width: int, total: int) -> Any:
        """Which of `total` columns lies at `offset` in the tile of `width` that has `first` columns before it."""
        part, within = divmod(offset, width // self.parts)
        return (first >> (self.parts - 1)) + part * (total // self.parts) + within

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        if self.swiglu:
            return [out, jax.ShapeDtypeStruct((out.shape[0], out.shape[1] // 2), out.dtype)]
        return [out]

    def allocate(self, dtype: DTypeLike, columns: int) -> Any:
        """Each consumer's buffers for results on their way out of a tile of `columns`."""
        width = min(mosaic.swizzle_width(dtype), columns // 2 if self.swiglu else columns)
        return mosaic.AnyRow.allocate((CONSUMERS, _BUFFERS, WARPGROUP_ROWS, width), dtype)

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        if self.packed_groups is None:
            self._store(block, tile, total, tensor_scales)
        else:
            lax.cond(
                tile.group < self.packed_groups,
                lambda: self._store(block, tile, total, tensor_scales),
                lambda: self._store(block, tile, mosaic.filled(0, total.shape), []),  # Spare rows.
            )

    def _store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        out, staging = block.outputs[0], block.scratch["staging"]
        width, pieces = staging.shape[-1], []
        for piece in mosaic.split_columns(total, width):
            for scale in tensor_scales:
                piece *= scale
            pieces.append(piece.astype(out.dtype))
        offsets = range(0, total.shape[1], width)
        columns = [self.column(tile.out_column, offset, total.shape[1], out.shape[-1]) for offset in offsets]
        self._send(block, tile, pieces, out.at[tile.group] if out.ndim == 3 else out, columns)
        if self.swiglu:  # From the rounded values, which are what the backward pass will see.
            half, columns = len(pieces) // 2, [(tile.out_column >> 1) + offset for offset in offsets]
            self._send(block, tile, list(map(gated, pieces[:half], pieces[half:])), block.outputs[1], columns)

    def _send(self, block: Block, tile: Tile, pieces: list[jax.Array], out: Ref, columns: list[Any]) -> None:
        staging, height = block.scratch["staging"], tile.height - block.rows.start
        any_row = staging.for_tma.at[block.warpgroup]

        def copy(first_piece: int, first_row: Any, count: int) -> None:
            rows = pl.ds(tile.out_row + block.rows.start + first_row, count)
            for buffer in range(min(_BUFFERS, len(pieces))):
                destination = out.at[rows, pl.ds(columns[first_piece + buffer], staging.shape[-1])]
                plgpu.copy_smem_to_gmem(any_row.at[buffer, pl.ds(first_row, count)], destination)

        def copy_in_parts(first_piece: int) -> None:
            """TMA's boxes have fixed sizes, so there is one for each bit of the height."""
            for count in (32, 16, 8, 4, 2, 1):
                pl.when(height & count != 0)(functools.partial(copy, first_piece, height & -(2 * count), count))

        for first in range(0, len(pieces), _BUFFERS):
            mosaic.stage((piece, staging.at[block.warpgroup, i]) for i, piece in enumerate(pieces[first:][:_BUFFERS]))
            pl.when(isinstance(tile.height, int) or height >= WARPGROUP_ROWS)(
                functools.partial(copy, first, 0, WARPGROUP_ROWS)
            )
            if self.packed_groups is not None:
                pl.when((height > 0) & (height < WARPGROUP_ROWS))(functools.partial(copy_in_parts, first))
