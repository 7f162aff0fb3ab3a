"""Applies an optimizer's elementwise rule to a weight in place, and quantises the result both ways in the same pass.

Each operand has a scale for a K block, so the matrix is cut into squares of that side. A square is too large for one
multiprocessor's shared memory, so a cluster takes it, and each of its thread blocks, one warpgroup, takes 64 rows.

A block streams its rows of the weight, the gradient and the moments through registers, and keeps the new weight in
shared memory, in 16 bits. That gives the plain operand at once. The transposed one needs each column's maximum over
the whole square, so the blocks first exchange their own maxima through global memory.

A side may end half-way through a tile of the GEMMs. The operands are then padded with zeros, as the quantiser's are.

On Blackwell a scale spans only 32 elements, so the blocks have nothing to exchange, and form no cluster.

Several blocks share a multiprocessor, which is what overlaps one's loads with another's arithmetic.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.folding import K_BLOCK
from nybble.framework.padding import pad_to_multiple, round_up
from nybble.framework.qtensor import quantize
from nybble.framework.scales import Scale
from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import first_use, mosaic
from nybble.pallas_kernels.mosaic import ALIGNMENT, Barrier, Ref, private_jax
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS as ROWS
from nybble.pallas_kernels.mosaic.durations import BYTES_PER_SECOND, timed_kernel
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import blackwell, bounded, rounding, scale_tiles
from nybble.pallas_kernels.sharing import shared

type Rule = Callable[[PyTree, jax.Array, list[jax.Array], jax.Array], list[jax.Array]]
"""Takes some scalars, a piece of the gradient, that piece of the weight and of each moment, and its elements' indices
in the flattened array. Returns the new weight and moments. It must be hashable."""

_TILES = K_BLOCK // ROWS
_PIECE = 8, ALIGNMENT
"""The shape of what a block updates at a time, while the next is on its way to the L2 cache."""
_NARROW_PIECE = 16, ROWS
_ALONG_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
"""A thread has four neighbours in a row, and half a warp has 64, so that global memory is read in long runs."""


def suits(shape: Sequence[int], dtype: DTypeLike, storages: Sequence[Storage]) -> bool:
    """Whether the kernel can write these operands of a weight[..., K, N] that is cast to `dtype`."""
    is_whole = all(size and size % ROWS == 0 for size in shape[-2:])
    is_plain = all(
        (x.rounds_once or (x.is_tiled and x.format == bounded.FORMAT))
        and not (x.is_premultiplied or x.quantizer.stochastic or x.quantizer.rotation)
        for x in storages
    )
    is_plain = is_plain and not any(x.portable for x in storages)
    return is_whole and is_plain and len({x.dtype for x in storages}) == 1 and jnp.dtype(dtype).itemsize == 2


def operand_types(shape: Sequence[int], storages: Sequence[Storage]) -> tuple[Operand, ...]:
    """Returns the types of the operands of a weight[..., K, N] and of its transpose."""

    def operand(storage: Storage, rows: int, length: int) -> Operand:
        codes: PyTree = jax.ShapeDtypeStruct((*stack, rows, length), storage.dtype)
        if storage.is_tiled:
            return jax.eval_shape(blackwell.operand, *blackwell.square_types(storage.format, codes.shape))
        scales: PyTree = jax.ShapeDtypeStruct((*stack, pl.cdiv(length, K_BLOCK), rows), jnp.float32)
        return Operand(codes, scales, k_block=K_BLOCK)

    stack, (k, n) = shape[:-2], (round_up(size, ALIGNMENT) for size in shape[-2:])
    return tuple(map(operand, storages, (k, n), (n, k)))


def update_and_quantize(
    rule: Rule,
    scalars: PyTree,
    gradient: jax.Array,
    state: list[jax.Array],
    dtype: DTypeLike,
    storages: tuple[Storage, Storage],
) -> tuple[list[jax.Array], list[Operand]]:
    """Returns the new `state`, which is the weight and then its moments, and the operands of the weight and of its
    transpose. Those are just what the quantiser makes of the new weight in `dtype`.

    Every array is [..., K, N].
    """
    if not storages[0].is_tiled:
        return _update_and_quantize(rule, scalars, gradient, state, dtype, storages)
    update = first_use.Check("The quantising update", _update_and_quantize, _reference, _example, _errors)
    return first_use.checked(update, rule, scalars, gradient, state, dtype, storages)


@shared
def _update_and_quantize(
    rule: Rule,
    scalars: PyTree,
    gradient: jax.Array,
    state: list[jax.Array],
    dtype: DTypeLike,
    storages: tuple[Storage, Storage],
) -> tuple[list[jax.Array], list[Operand]]:
    *stack, k, n = gradient.shape
    gradient = gradient.reshape(-1, k, n)
    squares = len(gradient), pl.cdiv(k, K_BLOCK), pl.cdiv(n, K_BLOCK)
    strips = min(round_up(k, ALIGNMENT), K_BLOCK) // ROWS
    numbers, tree = jax.tree.flatten(scalars)

    is_tiled = storages[0].is_tiled

    def kernel(*refs: Ref, **scratch: Ref) -> None:
        words, gradient, *state, plain, transposed, exchange = refs
        given = jax.tree.unflatten(tree, [_from_word(words[index], x.dtype) for index, x in enumerate(numbers)])
        matrix, row, column = mosaic.unravel(lax.axis_index("square"), squares)
        strip = (_TiledStrip if is_tiled else _Strip)((k, n), matrix, row, column, lax.axis_index("strip"), **scratch)
        strip.run(functools.partial(rule, given), gradient, state, storages, (plain, transposed), exchange)

    refs = [jax.new_ref(each.reshape(gradient.shape)) for each in state]
    exchange = jax.ShapeDtypeStruct((*squares, strips, K_BLOCK), jnp.float32)
    out_types: PyTree = [*operand_types(gradient.shape, storages), exchange]
    scratch = {"maxima": plgpu.SMEM((K_BLOCK,), jnp.float32), "sent": plgpu.ClusterBarrier(collective_axes=("strip",))}
    grid: PyTree = {
        "grid": (math.prod(squares),),
        "grid_names": ("square",),
        "cluster": (strips,),
        "cluster_names": ("strip",),
    }
    if is_tiled:
        out_types = [*(blackwell.square_types(storages[0].format, x.data.shape) for x in out_types[:2]), None]
        scratch, grid = (
            dict.fromkeys(scratch),
            {"grid": (math.prod(squares), strips), "grid_names": ("square", "strip")},
        )
    *outputs, _ = timed_kernel(
        kernel,
        out_type=out_types,
        scratch_types={
            "tiles": mosaic.swizzled((_TILES, ROWS, ROWS), dtype),
            "staging": mosaic.swizzled((ROWS, ROWS), storages[0].dtype),
            **scratch,
        },
        # The state is passed by reference, which would count as free.
        compute_seconds=(gradient.nbytes + 2 * gradient.size + 2 * sum(x.nbytes for x in state)) / BYTES_PER_SECOND,
        **grid,
        kernel_name="nybble_update",
        compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, reduction_scratch_bytes=16, approx_math=True),
    )(jnp.stack([_to_word(each) for each in numbers]), gradient, *refs)
    outputs = [blackwell.operand(*each) for each in outputs] if is_tiled else outputs
    operands = jax.tree.map(lambda x: x.reshape(*stack, *x.shape[1:]), outputs)
    return [jax.freeze(each).reshape(*stack, k, n) for each in refs], operands


def _example(arguments: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
    """Makes up arguments for the check at first use. Moments are positive, and the update is applied."""
    rule, scalars, gradient, (weight, *moments), *rest = first_use.made_up(arguments)
    scalars = jax.tree.map(lambda x: jnp.abs(x) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.ones_like(x), scalars)
    return rule, scalars, gradient, [weight, *map(jnp.abs, moments)], *rest


def _reference(
    rule: Rule, scalars: PyTree, gradient: jax.Array, state: list[jax.Array], dtype: DTypeLike, storages: PyTree
) -> tuple[list[jax.Array], list[jax.Array]]:
    after = rule(scalars, gradient, state, lax.iota(jnp.int32, gradient.size).reshape(gradient.shape))
    weight = pad_to_multiple(floats.as_stored(after[0].astype(dtype)), ALIGNMENT, ALIGNMENT)
    return after, [quantize(x, storages[0].format).dequantize() for x in (weight, weight.mT)]


def _errors(actual: tuple[list[jax.Array], list[Operand]], expected: PyTree) -> list[jax.Array]:
    state, operands = actual
    values = [scale_tiles.apply(x.data, x.block_scales) for x in operands if x.block_scales is not None]
    return first_use.relative_errors((state, values), expected)


def _to_word(scalar: jax.Array) -> jax.Array:
    return scalar.astype(jnp.int32) if scalar.dtype == bool else scalar.view(jnp.int32)


def _from_word(word: jax.Array, dtype: DTypeLike) -> jax.Array:
    return word != 0 if dtype == jnp.bool_ else lax.bitcast_convert_type(word, dtype)


@dataclasses.dataclass(frozen=True)
class _Strip:
    """One thread block's 64 rows of a square."""

    shape: tuple[int, int]
    matrix: jax.Array
    square_row: jax.Array
    square_column: jax.Array
    index: jax.Array
    tiles: Ref
    staging: Ref
    maxima: Ref
    """The largest magnitude in each of the square's columns."""
    sent: Barrier

    @property
    def top(self) -> jax.Array:
        return self.square_row * K_BLOCK + self.index * ROWS

    @property
    def left(self) -> jax.Array:
        return self.square_column * K_BLOCK

    def count(self, side: int, unit: int, padded: bool = True) -> Index:
        """Returns the square's height or width in whole units. The last squares may be smaller than the others."""
        size = round_up(self.shape[side], ALIGNMENT if padded else 1)
        start = (self.square_row, self.square_column)[side] * K_BLOCK
        return lax.div(jnp.minimum(size - start, K_BLOCK), unit) if size % K_BLOCK else K_BLOCK // unit

    def run(
        self,
        rule: Callable[..., list[jax.Array]],
        gradient: Ref,
        state: list[Ref],
        storages: tuple[Storage, Storage],
        outputs: tuple[Ref, Ref],
        exchange: Ref,
    ) -> None:
        exchange = exchange.at[self.matrix, self.square_row, self.square_column]
        exists = self.top < round_up(self.shape[0], ALIGNMENT)

        @pl.when(exists)
        def _() -> None:
            self.update(rule, gradient, state)
            self.send_maxima(exchange)

        # A strip beyond the matrix's end takes part too, since a block must outlive the signals that it is sent.
        plgpu.barrier_arrive(self.sent)
        pl.when(exists)(lambda: self.quantize_rows(storages[0], outputs[0]))
        plgpu.barrier_wait(self.sent)

        @pl.when(exists)
        def _() -> None:
            self.receive_maxima(exchange)
            self.quantize_columns(storages[1], outputs[1])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def update(self, rule: Callable[..., list[jax.Array]], gradient: Ref, state: list[Ref]) -> None:
        """Updates the strip, and fills the tiles with its new weights and any padding."""

        def clear(tile: Index) -> None:
            self.tiles[tile] = mosaic.filled(0, (ROWS, ROWS)).astype(self.tiles.dtype)

        def update_rows() -> None:
            across = self.count(1, ALIGNMENT, padded=False)
            self.update_pieces(rule, gradient, state, _PIECE, across)
            if self.shape[1] % ALIGNMENT:

                @pl.when(self.left + K_BLOCK > self.shape[1])
                def _() -> None:
                    self.update_pieces(rule, gradient, state, _NARROW_PIECE, 1, across * ALIGNMENT)
                    clear(2 * across + 1)

        if self.shape[0] % ALIGNMENT:
            lax.cond(self.top < self.shape[0], update_rows, lambda: pl.loop(0, _TILES)(clear))
        else:
            update_rows()
        plgpu.commit_smem()  # The tiles are read in another layout.

    def update_pieces(
        self,
        rule: Callable[..., list[jax.Array]],
        gradient: Ref,
        state: list[Ref],
        shape: tuple[int, int],
        across: Index,
        start: Index | None = None,
    ) -> None:
        """Updates so many columns of pieces of this `shape`, from the square's first column or from `start`."""
        height, width = shape

        def locate(piece: jax.Array) -> tuple[jax.Array, jax.Array, PyTree]:
            row, column = lax.div(piece, across) * height, lax.rem(piece, across) * width
            column = column if start is None else column + start
            return row, column, (self.matrix, pl.ds(self.top + row, height), pl.ds(self.left + column, width))

        @pl.loop(0, pieces := ROWS // height * across)
        def _(piece: jax.Array) -> None:
            @pl.when(piece + 1 < pieces)
            def _() -> None:
                for each in (gradient, *state):
                    plgpu.async_prefetch(each.at[locate(piece + 1)[2]])

            row, column, place = locate(piece)
            of_gradient, *before = (
                plgpu.load(each.at[place], layout=_ALONG_ROWS, optimized=False) for each in (gradient, *state)
            )
            rows, columns = (plgpu.broadcasted_iota(jnp.int32, shape, side, layout=_ALONG_ROWS) for side in range(2))
            first = (self.matrix * self.shape[0] + self.top + row) * self.shape[1] + self.left + column
            after = rule(of_gradient, before, first + (rows * self.shape[1] + columns))
            for ref, x in zip(state, after, strict=True):
                ref[place] = x
            for part, tile in enumerate(mosaic.split_columns(after[0].astype(self.tiles.dtype), ROWS)):
                self.tiles[lax.div(column, ROWS) + part, pl.ds(row, height)] = tile

    def send_maxima(self, exchange: Ref) -> None:
        @pl.loop(0, self.count(1, ROWS))
        def _(tile: jax.Array) -> None:
            largest = rounding.row_maxima(mosaic.load_tile(self.tiles.at[tile], transposed=True))
            exchange[self.index, pl.ds(tile * ROWS, ROWS)] = largest

        private_jax.fence_cluster()

    def receive_maxima(self, exchange: Ref) -> None:
        def load(strip: int) -> jax.Array:
            source = exchange.at[jnp.minimum(strip, self.count(0, ROWS) - 1)]
            return plgpu.load(source, layout=plgpu.Layout.WG_STRIDED((K_BLOCK,), vec_size=1), optimized=False)

        private_jax.fence_cluster()
        self.maxima[...] = functools.reduce(jnp.maximum, map(load, range(exchange.shape[0])))
        plgpu.commit_smem()

    def quantize_rows(self, storage: Storage, output: Ref) -> None:
        def include(tile: jax.Array, largest: jax.Array) -> jax.Array:
            return jnp.maximum(largest, rounding.row_maxima(mosaic.load_tile(self.tiles.at[tile], transposed=False)))

        rows, tiles = pl.ds(self.top, ROWS), self.count(1, ROWS)
        largest = lax.fori_loop(0, tiles, include, mosaic.filled(0, (ROWS,), mosaic.PER_ROW))
        base = rounding.folding_base(storage.format, largest, storage.shared_scales)
        output.k_block_scales[self.matrix, self.square_column, rows] = base.decode

        @pl.loop(0, tiles)
        def _(tile: jax.Array) -> None:
            place = self.matrix, rows, pl.ds(self.left + tile * ROWS, ROWS)
            self.store(storage, tile, False, base, output.data.at[place])

    def quantize_columns(self, storage: Storage, output: Ref) -> None:
        @pl.loop(0, self.count(1, ROWS))
        def _(tile: jax.Array) -> None:
            rows, largest = (
                pl.ds(self.left + tile * ROWS, ROWS),
                mosaic.load_rows(self.maxima.at[pl.ds(tile * ROWS, ROWS)]),
            )
            base = rounding.folding_base(storage.format, largest, storage.shared_scales)

            @pl.when(self.index == 0)
            def _() -> None:
                output.k_block_scales[self.matrix, self.square_row, rows] = base.decode

            self.store(storage, tile, True, base, output.data.at[self.matrix, rows, pl.ds(self.top, ROWS)])

    def store(self, storage: Storage, tile: jax.Array, transposed: bool, base: Scale, destination: Ref) -> None:
        values = mosaic.load_tile(self.tiles.at[tile], transposed).astype(jnp.float32)
        codes = rounding.to_codes(mosaic.scale_rows(values, base.encode), storage.format, None)
        mosaic.store(codes.astype(storage.dtype), self.staging, destination)


class _TiledStrip(_Strip):
    """The same for Blackwell's block scales."""

    def run(
        self,
        rule: Callable[..., list[jax.Array]],
        gradient: Ref,
        state: list[Ref],
        storages: tuple[Storage, Storage],
        outputs: tuple[Ref, Ref],
        exchange: Ref,
    ) -> None:
        @pl.when(self.top < round_up(self.shape[0], ALIGNMENT))
        def _() -> None:
            self.update(rule, gradient, state)

            @pl.loop(0, self.count(1, ROWS))
            def _(tile: jax.Array) -> None:
                corner = self.top, self.left + tile * ROWS
                for transposed, out in zip((False, True), outputs, strict=True):
                    values, own = mosaic.load_tile(self.tiles.at[tile], transposed), [x.at[self.matrix] for x in out]
                    row, column = corner[::-1] if transposed else corner
                    blackwell.quantize_square(storages[0].format, values, self.staging, own, row, column)

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
