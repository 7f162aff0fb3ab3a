"""How the quantiser's kernels move data: a strip of the matrix into shared memory, and chunks of results out."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework import hadamard
from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import Barrier, Ref, private_jax
from nybble.pallas_kernels.mosaic.durations import timed_kernel
from nybble.pallas_kernels.quantize.deferred import Deferred, Place
from nybble.pallas_kernels.quantize.job import Grouping, Job
from nybble.pallas_kernels.quantize.rotation import as_input

ROWS = mosaic.WARPGROUP_ROWS
"""A strip is held as square tiles of this side, which fit the same buffer in either orientation."""


@dataclasses.dataclass(frozen=True)
class Strip:
    """64 rows of an operand, from `first_column` on. In a transposed job they are columns of the matrix."""

    transposed: bool
    first_row: jax.Array
    first_column: jax.Array
    index: jax.Array
    """How many strips lie to the left."""
    chunk_width: int
    """The columns that are in registers at a time: one staging buffer's, or one run of a longer rotation."""
    chunks: jax.Array | int
    group: jax.Array | int
    waits: bool
    """Whether the tiles are still arriving when loading returns."""
    tiles: Ref
    loaded: Barrier
    rotation: Ref
    staging: Ref

    @property
    def rows(self) -> pl.Slice:
        return pl.ds(self.first_row, ROWS)

    def load(self, matrix: Ref) -> None:
        self._for_each_tile(
            lambda place, tile: plgpu.copy_gmem_to_smem(matrix.at[place], self.tiles.at[tile], self.loaded.at[tile])
        )

    def gather(self, matrix: Ref, sources: Ref) -> None:
        """`sources` has the row of the input that each row of the matrix is gathered from."""
        count = self.chunks * (self.chunk_width // ROWS)
        firsts = [self.first_column + jnp.minimum(tile, count - 1) * ROWS for tile in range(self.tiles.shape[0])]
        places = [(first, self.first_row) if self.transposed else (self.first_row, first) for first in firsts]
        # All the sources are loaded before the first is used, so that their latencies overlap.
        rows = [mosaic.load_rows(sources.at[pl.ds(row, ROWS)]) for row, _ in places]
        for tile, (_, column) in enumerate(places):
            pl.when(tile < count)(
                functools.partial(private_jax.start_gather, matrix, rows[tile], column, self.tiles.at[tile])
            )
        private_jax.finish_gathers()

    def compute(self, matrix: Deferred, buffers: list[Ref]) -> None:
        def arguments(place: Place, tile: jax.Array) -> tuple[Place, Ref, list[Ref]]:
            return place, self.tiles.at[tile], [buffer.at[tile] for buffer in buffers]

        def fill(place: Place, tile: jax.Array) -> None:
            if matrix.copies:
                plgpu.barrier_wait(self.loaded.at[tile])
            self.tiles[tile] = matrix.compute(*arguments(place, tile))

        if matrix.copies:
            self._for_each_tile(lambda place, tile: matrix.start(*arguments(place, tile), self.loaded.at[tile]))
        self._for_each_tile(fill)
        plgpu.commit_smem()  # A transposed read is of what other warps wrote.

    def read(self, chunk: jax.Array, wait: bool = True) -> jax.Array:
        """Loads a chunk into registers. Only the first read of each chunk may `wait` for it to arrive."""

        def load(index: jax.Array) -> jax.Array:
            if wait and self.waits:
                plgpu.barrier_wait(self.loaded.at[index])
            return mosaic.load_tile(self.tiles.at[index], self.transposed)

        return jnp.concatenate([load(index) for index in self._tiles_of(chunk)], 1)

    def _for_each_tile(self, body: Callable[[Place, jax.Array], None]) -> None:
        @pl.loop(0, self.chunks)
        def _(chunk: jax.Array) -> None:
            for tile in self._tiles_of(chunk):
                along = pl.ds(self.first_column + tile * ROWS, ROWS)
                body((along, self.rows) if self.transposed else (self.rows, along), tile)

    def _tiles_of(self, chunk: jax.Array) -> list[jax.Array]:
        count = self.chunk_width // ROWS
        return [count * chunk + index for index in range(count)]


class _Side(NamedTuple):
    """A square's rows or its columns."""

    number: jax.Array
    start: jax.Array
    extent: Index


def for_each_strip(
    name: str,
    x: jax.Array | Deferred,
    grouping: Grouping | None,
    length: int,
    work: Sequence[tuple[Job, Callable[[Strip, PyTree, PyTree], None]]],
    inputs: list[PyTree],
    out_types: list[PyTree],
    staged: bool = False,
) -> list[PyTree]:
    """Runs each job's function on every strip of its operand, with that job's entry of `inputs` and of the outputs.

    `staged` reserves `Strip.staging`, a buffer for one chunk of results.
    """
    squares, pieces, sources = [pl.cdiv(size, length) for size in x.shape], None, grouping and grouping.sources
    if grouping is not None:
        group, offset, extent, _ = grouping.groups.cut(length)
        squares[0], pieces = len(group), jnp.stack([grouping.groups.aligned_starts[group] + offset, extent, group])
    strips_per_square, deferred = length // ROWS, x if isinstance(x, Deferred) else None
    matrices, sizes = [_rotation(job) for job, _ in work], {job.rotation for job, _ in work if job.rotation}
    flat_inputs, input_tree = jax.tree.flatten((x, pieces, sources, matrices, inputs))
    flat_out_types, output_tree = jax.tree.flatten(out_types)

    def side(index: jax.Array, size: int) -> _Side:
        return _Side(index, index * length, jnp.minimum(size - index * length, length) if size % length else length)

    def kernel(
        *refs: Ref, tiles: Ref, loaded: Barrier, rotations: dict[int, Ref], rotation_loaded: Barrier, scratch: PyTree
    ) -> None:
        staging, for_deferred = scratch
        matrix, pieces, sources, matrices, input_refs = jax.tree.unflatten(input_tree, refs[: len(flat_inputs)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(flat_inputs) :])
        square, strip_index, which = mosaic.unravel(
            lax.axis_index("strip"), (squares[0] * squares[1], strips_per_square, len(work))
        )
        # Rows that are gathered many times are taken a column of squares at a time, which stays in the L2 cache.
        is_repeated = grouping is not None and sources is not None and grouping.groups.rows > len(x)
        order = -1 if is_repeated else 1
        row, column = mosaic.unravel(square, tuple(squares[::order]))[::order]
        column = deferred.column_of(column, squares[1]) if deferred else column
        rows = side(row, x.shape[0]) if pieces is None else _Side(row, pieces[0, row], pieces[1, row])
        columns, group = side(column, x.shape[1]), 0 if pieces is None else pieces[2, row]
        for number, (job, function) in enumerate(work):
            across, along = (columns, rows) if job.transposed else (rows, columns)
            width, rotation = max(_staged_width(job.storage.dtype), job.rotation), rotations.get(job.rotation)
            chunks = along.extent // width if isinstance(along.extent, int) else lax.div(along.extent, width)
            place = across.start + strip_index * ROWS, along.start, along.number
            buffers = tiles, loaded, rotation, staging.get(jnp.dtype(job.storage.dtype).name)
            strip = Strip(job.transposed, *place, width, chunks, group, sources is None and not deferred, *buffers)

            def run(
                job: Job = job, function: Callable[..., None] = function, strip: Strip = strip, number: int = number
            ) -> None:
                if deferred:
                    strip.compute(matrix, for_deferred)
                elif sources is not None:
                    strip.gather(matrix, sources)
                else:
                    strip.load(matrix)
                if job.rotation:
                    plgpu.copy_gmem_to_smem(matrices[number], strip.rotation, rotation_loaded)
                    plgpu.barrier_wait(rotation_loaded)
                function(strip, input_refs[number], output_refs[number])
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

            pl.when((which == number) & (strip_index * ROWS < across.extent) & (along.extent > 0))(run)

    dtypes = {jnp.dtype(job.storage.dtype) for job, _ in work if staged}
    staging = {dtype.name: mosaic.swizzled((ROWS, _staged_width(dtype)), dtype) for dtype in dtypes}
    for_deferred = deferred.allocate(length // ROWS) if deferred else []
    outputs = timed_kernel(
        kernel,
        out_type=flat_out_types,
        scratch_types={
            "tiles": mosaic.swizzled((length // ROWS, ROWS, ROWS), x.dtype),
            # The two share the same memory, which leaves room for one more thread block on a multiprocessor.
            "scratch": plgpu.RefUnion(staging, for_deferred) if staging and for_deferred else (staging, for_deferred),
            "rotations": {size: mosaic.swizzled((size, size), jnp.bfloat16) for size in sizes},
            "loaded": plgpu.Barrier(num_arrivals=(deferred and deferred.copies) or 1, num_barriers=length // ROWS),
            "rotation_loaded": plgpu.Barrier(),
        },
        grid=(squares[0] * squares[1] * strips_per_square * len(work),),
        grid_names=("strip",),
        kernel_name=f"nybble_{name}",
        compiler_params=dataclasses.replace(
            mosaic.COMPILER_PARAMS, reduction_scratch_bytes=16, approx_math=bool(deferred and deferred.approx_math)
        ),
    )(*flat_inputs)
    return jax.tree.unflatten(output_tree, outputs)


def _staged_width(dtype: DTypeLike) -> int:
    return min(mosaic.swizzle_width(dtype), mosaic.ALIGNMENT)


def _rotation(job: Job) -> jax.Array | None:
    return as_input(hadamard.matrix(job.rotation, job.signs)) if job.rotation else None
