"""Hopper's epilogues for the two GEMMs on either side of a gated activation.

The forward one writes its derivatives in 8 bits. The backward one multiplies the activation's gradient by them,
and writes the result as the two operands that the up projection's gradients need. The derivatives go straight between
registers and global memory, which the order of their columns allows.

If the features end half-way through a block of derivatives, both work in runs of half a block, and skip the last one.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.activations import DERIVATIVE_BLOCK, DERIVATIVE_FORMAT
from nybble.framework.folding import K_BLOCK
from nybble.framework.padding import round_up
from nybble.framework.scales import LARGEST_INVERTIBLE
from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref, Scratch
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS, Block
from nybble.pallas_kernels.quantize import bounded, rounding

_CODE = bounded.FORMAT.element.dtype
_TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED


def run_of(features: int) -> int:
    """Returns how many columns these epilogues store at a time."""
    return math.gcd(features, DERIVATIVE_BLOCK)


@dataclasses.dataclass(frozen=True)
class DerivativesEpilogue(Epilogue):
    """Turns a tile of one block of gates and one of values into their `activation` and its derivatives.

    The output must have 16 bits.
    """

    run: int = DERIVATIVE_BLOCK

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of the activation, and of the derivatives' codes and scales."""
        rows, columns = out.shape[0], round_up(out.shape[1], 2 * DERIVATIVE_BLOCK)
        types = [((rows, out.shape[1] // 2), out.dtype), ((rows, columns), DERIVATIVE_FORMAT.element.dtype)]
        return [jax.ShapeDtypeStruct(*each) for each in (*types, ((columns // DERIVATIVE_BLOCK, rows), jnp.float32))]

    def allocate(self, dtype: DTypeLike, columns: int, writers: int) -> Scratch:
        return [mosaic.swizzled((writers, WARPGROUP_ROWS, self.run), dtype)] * (DERIVATIVE_BLOCK // self.run)

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        assert self.activation is not None
        activation_out, codes_out, scales_out = block.outputs
        rows, first, dtype = rows_of(block, tile), tile.out_column >> 1, activation_out.dtype
        for tensor_scale in tensor_scales:
            total *= tensor_scale
        gates, values = map(mosaic.widened, mosaic.split_columns(rounded(total, dtype), DERIVATIVE_BLOCK))
        if self.run < DERIVATIVE_BLOCK:  # The first values follow the last gates in B, and must not affect a scale.
            has_second = first + self.run < activation_out.shape[1]
            gates = jnp.concatenate([gates[:, : self.run], jnp.where(has_second, gates[:, self.run :], 0)], 1)
        activation, *derivatives = self.activation.with_derivatives(gates, values, mosaic.logistic)
        activation, staging = activation.astype(dtype), [each.at[block.warpgroup] for each in block.scratch["staging"]]
        mosaic.stage(zip(mosaic.split_columns(activation, self.run), staging, strict=True))
        plgpu.copy_smem_to_gmem(staging[0], activation_out.at[rows, pl.ds(first, self.run)])
        if self.run < DERIVATIVE_BLOCK:
            second = activation_out.at[rows, pl.ds(first + self.run, self.run)]
            pl.when(has_second)(lambda: plgpu.copy_smem_to_gmem(staging[1], second))
        for column, derivative in zip(saved_columns(first, codes_out, self.interleaved), derivatives, strict=True):
            scale = rounding.block_scale(DERIVATIVE_FORMAT, rounding.row_maxima(derivative), None)
            codes = codes_out.at[rows, pl.ds(column, DERIVATIVE_BLOCK)]
            mosaic.store_in_register_order(mosaic.scale_rows(derivative, scale.encode), codes)
            scales_out[lax.div(column, DERIVATIVE_BLOCK), rows] = scale.decode


class Routed(NamedTuple):
    """What an MoE layer adds to the gradient's epilogue."""

    weights: Ref
    """float32[rows]: each row's routing weight, by which its gradient is multiplied."""
    activation: Ref
    """The forward pass's activation, whose product with the unweighted gradient is the gradient of that weight."""


@dataclasses.dataclass(frozen=True)
class GradientEpilogue(Epilogue):
    """Turns a tile of the bfloat16 gradient of the activation into codes, as `bounded.Factors.codes` defines.

    Its extra inputs are the `Factors` and, if it `is_routed`, a `Routed`.
    """

    is_routed: bool = False
    run: int = DERIVATIVE_BLOCK

    @property
    def stores_panels(self) -> bool:
        """A routed tile gains nothing from it, nor from `prefetch`."""
        return not self.is_routed

    def prefetch(self, block: Block, tile: Tile, columns: int) -> None:
        if self.is_routed:
            return
        (factors, _), rows = block.inputs.extra, rows_of(block, tile)
        derivatives = factors.derivatives
        for offset in range(0, columns, DERIVATIVE_BLOCK):
            for column in saved_columns(tile.out_column + offset, derivatives.codes, derivatives.interleaved):
                plgpu.async_prefetch(derivatives.codes.at[rows, pl.ds(column, DERIVATIVE_BLOCK)])
                plgpu.async_prefetch(derivatives.scales.at[lax.div(column, DERIVATIVE_BLOCK), rows])
                if self.run == DERIVATIVE_BLOCK:
                    plgpu.async_prefetch(factors.by_token.at[lax.div(column, K_BLOCK), rows])

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of both orientations' codes, and of each run's term in a routing weight's gradient."""
        rows, features = out.shape
        codes = [jax.ShapeDtypeStruct(shape, _CODE) for shape in ((rows, 2 * features), (2 * features, rows))]
        runs = round_up(features, DERIVATIVE_BLOCK) // self.run
        return codes + [jax.ShapeDtypeStruct((runs, rows), jnp.float32)] * self.is_routed

    def allocate(self, dtype: DTypeLike, columns: int, writers: int) -> Scratch:
        shape = WARPGROUP_ROWS, self.run
        return [mosaic.swizzled((writers, *each), _CODE) for each in (shape, shape[::-1])]

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        (factors, routed), rows = block.inputs.extra, rows_of(block, tile)
        derivatives, features = factors.derivatives, block.outputs[0].shape[1] // 2
        gradients = mosaic.split_columns(rounded(total, jnp.bfloat16), self.run)
        firsts = [tile.out_column + index * self.run for index in range(len(gradients))]
        if routed:
            gradients = [
                weighted(routed, *each, rows, block.outputs[2]) for each in zip(gradients, firsts, strict=True)
            ]

        def columns_of(first: Index) -> Iterable[tuple[Index, Index]]:
            """Gives a run's gates' and its values' column among the derivatives, and in the output or else -1."""
            saved = saved_columns(first, derivatives.codes, derivatives.interleaved)
            if self.run == DERIVATIVE_BLOCK:
                return zip(saved, saved, strict=True)
            in_output = (jnp.where(first < features, each, -1) for each in (first, first + features))
            return zip(saved, in_output, strict=True)

        # All loads start before the first barrier, so that their latencies overlap.
        work = [
            (gradient, column, _load(factors, rows, pl.ds(saved, self.run), column))
            for gradient, first in zip(gradients, firsts, strict=True)
            for saved, column in columns_of(first)
        ]
        plain, transposed = (buffer.at[block.warpgroup] for buffer in block.scratch["staging"])

        def send(
            gradient: jax.Array, column: Index, codes: jax.Array, by_token: jax.Array, by_feature: jax.Array
        ) -> None:
            # The derivatives' scales are powers of two, so applying them last changes no rounding.
            chained = mosaic.from_register_order(codes, jnp.bfloat16) * gradient
            columns = pl.ds(column, self.run)
            # The two buffers take turns: one is filled while TMA empties the other.
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            plain[...] = mosaic.widened(mosaic.scale_rows(chained, by_token)).astype(_CODE)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(plain, block.outputs[0].at[rows, columns])
            flipped = plgpu.layout_cast(mosaic.scale_rows(chained, by_feature), _TRANSPOSED)
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            transposed.transpose((1, 0))[...] = mosaic.widened(flipped, _TRANSPOSED).astype(_CODE)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(transposed, block.outputs[1].at[columns, rows])

        for gradient, column, loaded in work:
            # Outside a branch, ptxas would do all the arithmetic first, and none while TMA empties the buffers.
            pl.when(lax.optimization_barrier(column) >= 0)(functools.partial(send, gradient, column, *loaded))


def rows_of(block: Block, tile: Tile) -> pl.Slice:
    """Returns one warpgroup's rows of the output."""
    return pl.ds(tile.out_row + block.rows.start, WARPGROUP_ROWS)


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Without the barrier, LLVM would round one value at a time, with an instruction that is eight times as slow."""
    return lax.optimization_barrier(x.astype(dtype))


def saved_columns(feature: Index, codes: Ref, interleaved: bool) -> list[Index]:
    """Returns where the gates and the values of the block that starts at `feature` lie among the derivatives."""
    return [2 * feature, 2 * feature + DERIVATIVE_BLOCK] if interleaved else [feature, feature + codes.shape[1] // 2]


def _load(
    factors: bounded.Factors, rows: pl.Slice, saved: pl.Slice, column: Index
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Loads a run of derivatives' codes, and each row's factor from their products to either operand's codes.

    The run lies at `saved` among the derivatives, and from `column` on in the output.
    """
    index, derivatives = lax.div(saved.start, DERIVATIVE_BLOCK), factors.derivatives
    codes = mosaic.load_in_register_order(derivatives.codes.at[rows, saved])
    scales = mosaic.load_rows(derivatives.scales.at[index, rows])
    of_rows = mosaic.load_rows(factors.by_token.at[lax.div(column, K_BLOCK), rows])
    of_block = mosaic.load_scalar(factors.by_feature, index, lax.div(rows.start, TILE_ROWS))
    # A gradient of zeros has the largest factor that there is, and zero times infinity would be NaN.
    first, second = (
        jnp.minimum(scales * each, LARGEST_INVERTIBLE).astype(jnp.bfloat16) for each in (of_rows, of_block)
    )
    return codes, first, second


def weighted(routed: Routed, gradient: jax.Array, first: Index, rows: pl.Slice, terms: Ref) -> jax.Array:
    """Stores one run's term of the routing weights' gradients, and returns the gradient times those weights."""
    run, features = gradient.shape[1], routed.activation.shape[1]
    # Beyond the last feature the gradient is zero, so any activation will do.
    column = jnp.minimum(first, features - run) if features % DERIVATIVE_BLOCK else first
    source, wide = routed.activation.at[rows, pl.ds(column, run)], mosaic.widened(gradient)
    activation = plgpu.load(source, layout=mosaic.MATRIX, optimized=False)
    terms[lax.div(first, run), rows] = jnp.sum(wide * mosaic.widened(activation), 1)
    return mosaic.scale_rows(wide, mosaic.load_rows(routed.weights.at[rows])).astype(gradient.dtype)
