"""The epilogue that turns a tile of gates and values into their SwiGLU and its slopes, and stores only those."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.activations import gated_with_slopes
from nybble.framework.slopes import BLOCK, FORMAT
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS
from nybble.pallas_kernels.mosaic.warpgroups import Block
from nybble.pallas_kernels.quantize import rounding


@dataclasses.dataclass(frozen=True)
class SlopesEpilogue(Epilogue):
    """For a dense product in 16 bits on Hopper, whose tiles are one block of gates and one of values."""

    swiglu: bool = True

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        """The activation, and the slopes' codes and scales."""
        rows, columns = out.shape
        types = [((rows, columns // 2), out.dtype), (out.shape, FORMAT.element.dtype)]
        return [jax.ShapeDtypeStruct(*each) for each in (*types, ((columns // BLOCK, rows), jnp.float32))]

    def allocate(self, dtype: DTypeLike, columns: int, writers: int) -> Any:
        """Half of the activation leaves with each block of codes."""
        widths = {BLOCK // 2: dtype, BLOCK: FORMAT.element.dtype}
        return [mosaic.swizzled((writers, WARPGROUP_ROWS, width), dtype) for width, dtype in widths.items()]

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        activation_out, codes_out, scales_out = block.outputs
        staging = [buffer.at[block.warpgroup] for buffer in block.scratch["staging"]]
        rows, first = pl.ds(tile.out_row + block.rows.start, WARPGROUP_ROWS), tile.out_column >> 1
        for scale in tensor_scales:
            total *= scale
        activation, *slopes = gated_with_slopes(*mosaic.split_columns(total.astype(activation_out.dtype), BLOCK))
        for part, (half, slope) in enumerate(zip(mosaic.split_columns(activation, BLOCK // 2), slopes, strict=True)):
            codes, scale = rounding.encode_block(FORMAT, slope, rounding.row_maxima(slope), None, None)
            column = first + part * activation_out.shape[1]
            mosaic.stage(zip((half, codes), staging, strict=True))
            plgpu.copy_smem_to_gmem(staging[0], activation_out.at[rows, pl.ds(first + part * BLOCK // 2, BLOCK // 2)])
            plgpu.copy_smem_to_gmem(staging[1], codes_out.at[rows, pl.ds(column, BLOCK)])
            scales_out[lax.div(column, BLOCK), rows] = scale
