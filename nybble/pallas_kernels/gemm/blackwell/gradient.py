"""Blackwell's epilogue for the dgrad that passes through a gated activation, in MXFP8.

It multiplies the activation's gradient by the saved derivatives, and writes the result as the two operands that the up
projection's gradients need. A tile holds whole blocks of 32 in both orientations, so it measures their scales, and
writes just what the quantiser would. Hopper's epilogue, in `gemm/gated.py`, has to work under a bound instead.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.activations import DERIVATIVE_BLOCK
from nybble.framework.padding import round_up
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm import gated
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Scratch
from nybble.pallas_kernels.mosaic.warpgroups import Block
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize import blackwell
from nybble.pallas_kernels.quantize.bounded import FORMAT

_RUN = WARPGROUP_ROWS
"""It works on squares of this side, which fit the same buffer in either orientation."""


@dataclasses.dataclass(frozen=True)
class ScaledGradientEpilogue(Epilogue):
    """Its extra inputs are the `GatedDerivatives` and, if it `is_routed`, a `gated.Routed`."""

    is_routed: bool = False

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of both operands' codes and scales, and of the terms of routing weights' gradients."""
        rows, features = out.shape
        both = [blackwell.square_types(FORMAT, shape) for shape in ((rows, 2 * features), (2 * features, rows))]
        terms = jax.ShapeDtypeStruct((round_up(features, DERIVATIVE_BLOCK) // _RUN, rows), jnp.float32)
        return [*both[0], *both[1], *[terms] * self.is_routed]

    def allocate(self, dtype: DTypeLike, columns: int, writers: int) -> Scratch:
        return [mosaic.swizzled((writers, _RUN, _RUN), each) for each in (jnp.bfloat16, FORMAT.element.dtype)]

    def prefetch(self, block: Block, tile: Tile, columns: int) -> None:
        (derivatives, _), rows = block.inputs.extra, gated.rows_of(block, tile)
        for column in gated.saved_columns(tile.out_column, derivatives.codes, derivatives.interleaved):
            plgpu.async_prefetch(derivatives.codes.at[rows, pl.ds(column, columns)])

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        assert total.shape[1] == DERIVATIVE_BLOCK and not tensor_scales
        (derivatives, routed), rows = block.inputs.extra, gated.rows_of(block, tile)
        features, interleaved = block.outputs[0].shape[1] // 2, derivatives.interleaved
        square, staging = (buffer.at[block.warpgroup] for buffer in block.scratch["staging"])
        saved = gated.saved_columns(tile.out_column, derivatives.codes, interleaved)
        written = saved if interleaved else [tile.out_column, tile.out_column + features]

        def send(gradient: jax.Array, offset: int, part: jax.Array) -> None:
            source = jnp.where(part == 0, saved[0], saved[1])
            column = jnp.where(part == 0, written[0], written[1]) + offset
            codes = mosaic.load_in_register_order(derivatives.codes.at[rows, pl.ds(source + offset, _RUN)])
            scales = mosaic.load_rows(derivatives.scales.at[lax.div(source, DERIVATIVE_BLOCK), rows])
            # A code times a power of two is exact in bfloat16, whose instructions take two values at a time.
            chained = mosaic.scale_rows(mosaic.from_register_order(codes, jnp.bfloat16), scales.astype(jnp.bfloat16))
            square[...] = (chained := chained * gradient)
            # The barriers within each call keep the warps' accesses to the square apart.
            blackwell.quantize_square(FORMAT, chained, staging, block.outputs[:2], rows.start, column)
            flipped = mosaic.load_tile(square, transposed=True)
            blackwell.quantize_square(FORMAT, flipped, staging, block.outputs[2:4], column, rows.start)

        for index, gradient in enumerate(mosaic.split_columns(gated.rounded(total, jnp.bfloat16), _RUN)):
            first = tile.out_column + index * _RUN
            if routed:
                gradient = gated.weighted(routed, gradient, first, rows, block.outputs[4])
            # The gates and then the values, unless the features end before this run.
            pl.loop(0, jnp.where(first < features, 2, 0))(functools.partial(send, gradient, index * _RUN))


def operands(outputs: list[jax.Array]) -> tuple[Operand, Operand]:
    """Returns the gradient of the gates and values, and its transpose, given the epilogue's outputs."""
    return blackwell.operand(*outputs[:2]), blackwell.operand(*outputs[2:4])
