"""The softmax of a model's logits, computed in the epilogue of the head's GEMM.

A softmax is exp(logits) times one factor for each row. So the GEMM stores the exponentials in bfloat16, which has the
range of float32, with each tile's row sums. The gradients' matmuls apply the factors, and no pass reads the logits.

Where a row's largest logit in a tile is too far from zero for that, the tile subtracts it first. A second kernel then
brings the tiles of such rows to one shift. Its thread blocks return at once if their rows have no shift.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.padding import pad_to_multiple
from nybble.framework.types import Index
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.gemm import kernel as gemm
from nybble.pallas_kernels.gemm.epilogue import BUFFERS, Epilogue, Writer
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.gemm.tiles import WIDE_COLUMNS
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref, private_jax
from nybble.pallas_kernels.mosaic.durations import timed_kernel
from nybble.pallas_kernels.mosaic.warpgroups import Block
from nybble.pallas_kernels.operand import Operand

COLUMNS = WIDE_COLUMNS
"""The vocabulary must be padded to a multiple of this."""
_REACH = 64.0
"""Exponentials are unshifted while their largest is within this many binades of one. That leaves as many again for
their sum, and for the small numbers that its reciprocal multiplies."""
_LOG2_E = math.log2(math.e)


class Exponentials(NamedTuple):
    values: jax.Array
    """bfloat16[padded rows, columns]: exp(logits - shift), with zeros for the vocabulary's padding."""
    shift: jax.Array
    lse: jax.Array
    """Each row's log-sum-exp."""
    chosen: jax.Array
    """The logit of each row's target, or zero if that is not among the columns."""


def exponentials(x: Operand, w: Operand, targets: jax.Array, columns: Index) -> Exponentials:
    """Returns the exponentials of the logits x @ w.T, of which only the first `columns` in a row are not padding."""
    count = None if isinstance(columns, int) and columns >= w.rows else jnp.full(1, columns, jnp.int32)
    extra, rows = (pad_to_multiple(targets, mosaic.ALIGNMENT), count), len(targets)
    values, shifts, sums, chosen = gemm.dense("gemm_softmax", x, w, _Exponentiate(), jnp.bfloat16, extra=extra)
    # Shifts are in binades. A tile that is all padding has a sum of zero, and no say in its row's shift.
    shifts = jnp.where(sums == 0, -jnp.inf, shifts)
    shift = jnp.nan_to_num(jnp.max(shifts, 0), neginf=0)
    factors = jnp.exp2(shifts - shift)
    lse = shift / _LOG2_E + jnp.log(jnp.sum(sums * factors, 0))
    values = jax.custom_batching.sequential_vmap(_rescale)(values, factors, jnp.any((factors != 1) & (sums != 0), 0))
    return Exponentials(values, *(each[:rows] for each in (shift / _LOG2_E, lse, jnp.sum(chosen, 0))))


@dataclasses.dataclass(frozen=True)
class _Exponentiate(Epilogue):
    """Stores a tile's exponentials and, for each of its rows, their shift, their sum and the target's logit."""

    needs_wide_tiles = approx_math = True
    stores_panels = False

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        return [out, *[jax.ShapeDtypeStruct((out.shape[1] // COLUMNS, out.shape[0]), jnp.float32)] * 3]

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        targets, count = block.inputs.extra
        rows, writer = pl.ds(tile.out_row + block.rows.start, WARPGROUP_ROWS), Writer(self, block, tile, COLUMNS)
        target = mosaic.load_rows(targets.at[rows]) - tile.out_column
        for scale in tensor_scales:
            total *= scale
        if count is not None:
            real = count[0] - tile.out_column
            total = lax.cond(
                real < COLUMNS, lambda x: jnp.where(_column_ids(x) < real, x, -jnp.inf), lambda x: x, total
            )
        largest = jnp.max(total, 1) * _LOG2_E
        shift = jnp.where((jnp.abs(largest) <= _REACH) | (largest == -jnp.inf), 0, largest)
        sums, chosen = [], None
        if devices.current().is_blackwell:  # Its ptxas would mix this with the exponentials, and spill.
            chosen = mosaic.without_delay(lambda x: _pick(x, target), total, block.warpgroup, lambda _: shift)
        for index, part in enumerate(mosaic.split_columns(total, BUFFERS * writer.width)):
            powers = jnp.exp2(part * _LOG2_E - mosaic.along_rows(shift, part.shape))
            pieces = mosaic.split_columns(powers.astype(jnp.bfloat16), writer.width)
            writer.send(dict(enumerate(pieces, index * BUFFERS)))
            sums.append(jnp.sum(powers, 1))
        vectors = shift, sum(sums[1:], sums[0]), _pick(total, target) if chosen is None else chosen
        for out, vector in zip(block.outputs[1:], vectors, strict=True):
            out[lax.div(tile.out_column, COLUMNS), rows] = vector


def _column_ids(x: jax.Array) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=mosaic.MATRIX)


def _pick(x: jax.Array, column: jax.Array) -> jax.Array:
    """Returns x[row, column[row]], or zero if there is no such column. Halving x takes one instruction an element."""
    within = column & -x.shape[1]
    while (half := x.shape[1] // 2) >= 8:
        x = jnp.where(mosaic.along_rows(column & half, (len(x), half)) != 0, x[:, half:], x[:, :half])
    return jnp.sum(jnp.where(_column_ids(x) == mosaic.along_rows(within | (column & 7), x.shape), x, 0), 1)


def _rescale(values: jax.Array, factors: jax.Array, is_shifted: jax.Array) -> jax.Array:
    """Multiplies each row of each tile by its factor, in place, in those runs of rows in which any is shifted."""
    runs, (tiles, _), matrix = len(values) // WARPGROUP_ROWS, factors.shape, jax.new_ref(values)
    parts = min(tiles, pl.cdiv(8 * devices.current().cores, runs))

    def kernel(factors: Ref, is_needed: Ref, matrix: Ref) -> None:
        run, part = lax.axis_index("run"), lax.axis_index("part")
        rows = pl.ds(run * WARPGROUP_ROWS, WARPGROUP_ROWS)

        @pl.loop(0, jnp.where(is_needed[run] != 0, lax.div(tiles - part + parts - 1, parts), 0))
        def _(index: jax.Array) -> None:
            tile = part + index * parts
            place = matrix.at[rows, pl.ds(tile * COLUMNS, COLUMNS)]
            x = plgpu.load(place, layout=mosaic.MATRIX, optimized=False).astype(jnp.float32)
            scaled = mosaic.scale_rows(x, mosaic.load_rows(factors.at[tile, rows]))
            private_jax.store_unoptimized(scaled.astype(place.dtype), place)

    timed_kernel(
        kernel,
        out_type=[],
        grid=(runs, parts),
        grid_names=("run", "part"),
        kernel_name="nybble_softmax_rescale",
        compiler_params=mosaic.COMPILER_PARAMS,
    )(factors, jnp.any(is_shifted.reshape(runs, -1), 1).astype(jnp.int32), matrix)
    return jax.freeze(matrix)
