"""How the quantiser's kernels move data: a strip of the matrix into shared memory, and chunks of results out."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework import hadamard
from nybble.pallas_kernels import devices, mosaic, private_jax
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.quantize import blackwell
from nybble.pallas_kernels.quantize.job import Grouping, Job

ROWS = mosaic.WARPGROUP_ROWS
"""A strip is held as square tiles of this side, which fit the same buffer in either orientation."""

# The registers of `mosaic.MATRIX`, without its demand that neighbours in a row be neighbours in memory.
_UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)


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
    sources: Ref | None
    """The row of the input that each row of the matrix is gathered from."""
    tiles: Ref
    loaded: Ref
    rotation: Ref
    staging: Ref

    @property
    def rows(self) -> pl.Slice:
        return pl.ds(self.first_row, ROWS)

    def start_loading(self, matrix: Ref) -> None:
        @pl.loop(0, self.chunks)
        def _(chunk: jax.Array) -> None:
            for tile in self._tiles_of(chunk):
                along = pl.ds(self.first_column + tile * ROWS, ROWS)
                rows, columns = (along, self.rows) if self.transposed else (self.rows, along)
                if self.sources is None:
                    plgpu.copy_gmem_to_smem(matrix.at[rows, columns], self.tiles.at[tile], self.loaded.at[tile])
                else:
                    sources = mosaic.load_rows(self.sources.at[rows])
                    private_jax.start_gather(matrix, sources, columns.start, self.tiles.at[tile])

        if self.sources is not None:
            private_jax.finish_gathers()

    def read(self, chunk: jax.Array, wait: bool = True) -> jax.Array:
        """Only the first read of a chunk waits."""

        def load(index: jax.Array) -> jax.Array:
            if wait and self.sources is None:
                plgpu.barrier_wait(self.loaded.at[index])
            tile = self.tiles.at[index]
            source = tile.transpose((1, 0)) if self.transposed else tile
            # `ldmatrix` transposes 16-bit elements for free; wider ones are read one by one.
            if self.transposed and tile.dtype.itemsize > 2:
                return plgpu.layout_cast(plgpu.load(source, layout=_UNPAIRED, optimized=False), mosaic.MATRIX)
            return plgpu.load(source, layout=mosaic.MATRIX)

        return jnp.concatenate([load(index) for index in self._tiles_of(chunk)], 1)

    def _tiles_of(self, chunk: jax.Array) -> list[jax.Array]:
        count = self.chunk_width // ROWS
        return [count * chunk + index for index in range(count)]

    def rotate(self, chunk: jax.Array) -> jax.Array:
        """The Hadamard transform on tensor cores. A wider input is split into bfloat16 terms that sum to it."""
        terms = [chunk.astype(jnp.float32).astype(jnp.bfloat16) if chunk.dtype != jnp.bfloat16 else chunk]
        rest = chunk.astype(jnp.float32)
        for _ in range(jnp.finfo(chunk.dtype).nmant // 8):
            rest -= terms[-1].astype(jnp.float32)
            terms.append(rest.astype(jnp.bfloat16))

        def finish(sums: Iterable[jax.Array]) -> jax.Array:
            return jnp.concatenate([(x if remainder == 1 else x * remainder).astype(jnp.bfloat16) for x in sums], 1)

        def multiply(*sums: Ref) -> jax.Array:
            for term in terms:
                for total, run in zip(sums, mosaic.split_columns(term, size), strict=True):
                    plgpu.wgmma(total, run, self.rotation)
            return finish(total[...] for total in sums)

        size = self.rotation.shape[0]
        remainder = hadamard.remainder(size)
        if devices.current().is_blackwell:
            return finish(blackwell.rotate(terms, self.rotation))
        return pl.run_scoped(multiply, *[plgpu.ACC((ROWS, size), jnp.float32)] * (self.chunk_width // size))


class _Side(NamedTuple):
    """A square's rows or its columns."""

    index: Any
    start: Any
    extent: Any


def for_each_strip(
    name: str,
    x: jax.Array,
    grouping: Grouping | None,
    length: int,
    work: Sequence[tuple[Job, Callable[[Strip, Any, Any], None]]],
    inputs: list[Any],
    out_types: list[Any],
    staged: bool = False,
) -> list[Any]:
    """Runs each job's function on every strip of its operand, with that job's entry of `inputs` and of the outputs.

    `staged` reserves `Strip.staging`, a buffer for one chunk of results.
    """
    squares, pieces, sources = [pl.cdiv(size, length) for size in x.shape], None, grouping and grouping.sources
    if grouping is not None:
        group, offset, extent, _ = grouping.groups.cut(length)
        squares[0], pieces = len(group), jnp.stack([grouping.groups.aligned_starts[group] + offset, extent, group])
    strips_per_square = length // ROWS
    matrices, sizes = [_rotation(job) for job, _ in work], [job.rotation or hadamard.SIZES[0] for job, _ in work]
    flat_inputs, input_tree = jax.tree.flatten((x, pieces, sources, matrices, inputs))
    flat_out_types, output_tree = jax.tree.flatten(out_types)

    def side(index: jax.Array, size: int) -> _Side:
        return _Side(index, index * length, jnp.minimum(size - index * length, length) if size % length else length)

    def kernel(*refs: Ref, tiles: Ref, loaded: Ref, rotations: Any, rotation_loaded: Ref, staging: Any) -> None:
        matrix, pieces, sources, matrices, input_refs = jax.tree.unflatten(input_tree, refs[: len(flat_inputs)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(flat_inputs) :])
        row, column, strip_index, which = mosaic.unravel(
            lax.axis_index("strip"), (*squares, strips_per_square, len(work))
        )
        rows = side(row, x.shape[0]) if pieces is None else _Side(row, pieces[0, row], pieces[1, row])
        columns, group = side(column, x.shape[1]), 0 if pieces is None else pieces[2, row]
        for number, (job, function) in enumerate(work):
            across, along = (columns, rows) if job.transposed else (rows, columns)
            width, rotation = max(_staged_width(job.storage.dtype), job.rotation), rotations[sizes[number]]
            chunks = along.extent // width if isinstance(along.extent, int) else lax.div(along.extent, width)
            place = across.start + strip_index * ROWS, along.start, along.index
            buffers = tiles, loaded, rotation, staging.get(jnp.dtype(job.storage.dtype).name)
            strip = Strip(job.transposed, *place, width, chunks, group, sources, *buffers)

            def run(job: Job = job, function: Any = function, strip: Strip = strip, number: int = number) -> None:
                strip.start_loading(matrix)
                if job.rotation:
                    plgpu.copy_gmem_to_smem(matrices[number], strip.rotation, rotation_loaded)
                    plgpu.barrier_wait(rotation_loaded)
                function(strip, input_refs[number], output_refs[number])
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

            pl.when((which == number) & (strip_index * ROWS < across.extent) & (along.extent > 0))(run)

    dtypes = {jnp.dtype(job.storage.dtype) for job, _ in work if staged}
    outputs = plgpu.kernel(
        kernel,
        out_type=flat_out_types,
        scratch_types={
            "tiles": mosaic.swizzled((length // ROWS, ROWS, ROWS), x.dtype),
            "staging": {dtype.name: mosaic.swizzled((ROWS, _staged_width(dtype)), dtype) for dtype in dtypes},
            "rotations": {size: mosaic.swizzled((size, size), jnp.bfloat16) for size in sizes},
            "loaded": plgpu.Barrier(num_barriers=length // ROWS),
            "rotation_loaded": plgpu.Barrier(),
        },
        grid=(squares[0] * squares[1] * strips_per_square * len(work),),
        grid_names=("strip",),
        kernel_name=f"nybble_{name}",
        compiler_params=mosaic.COMPILER_PARAMS,
    )(*flat_inputs)
    return jax.tree.unflatten(output_tree, outputs)


def _staged_width(dtype: DTypeLike) -> int:
    return min(mosaic.swizzle_width(dtype), mosaic.ALIGNMENT)


def _rotation(job: Job) -> jax.Array | None:
    if not job.rotation:
        return None
    matrix = hadamard.matrix(job.rotation, job.signs).astype(jnp.bfloat16)
    return matrix.T if devices.current().is_blackwell else matrix  # `mma` holds its right side by columns.
