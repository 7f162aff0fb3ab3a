"""The quantiser in pure JAX, which defines what the kernel must write."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from nybble.framework import floats, folding, hadamard, noise
from nybble.framework.encoding import Encoded, encode
from nybble.framework.error_statistics import ErrorStatistics, measure_errors
from nybble.framework.padding import join_last_axes, split_last_axis
from nybble.framework.qtensor import pack
from nybble.pallas_kernels.groups import NO_ROW, TILE, Groups, take_rows
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.job import Grouping, Job


def measure(x: jax.Array, jobs: list[Job], grouping: Grouping | None) -> list[jax.Array]:
    """Returns the largest magnitude of the matrix for each job, after that job's rotation."""
    if grouping is None:
        return [floats.largest_magnitude(_view(x, job)) for job in jobs]
    tiles = take_rows(x, grouping.sources).reshape(-1, TILE, x.shape[1])
    return [grouping.groups.largest(top, TILE) for top in jax.vmap(lambda tile: measure(tile, jobs, None))(tiles)]


def quantize(x: jax.Array, jobs: list[Job], grouping: Grouping | None) -> list[Operand]:
    if grouping is None:
        return [_quantize(_view(x, job), job) for job in jobs]
    return [_quantize_groups(take_rows(x, grouping.sources), job, grouping.groups) for job in jobs]


def error_statistics(x: jax.Array, job: Job, grouping: Grouping | None) -> ErrorStatistics:
    """Measures the quantisation error of the whole matrix or, with groups, of each piece of a group."""

    def of_view(x: jax.Array, job: Job) -> ErrorStatistics:
        storage = job.storage
        whole_rows = storage.portable and storage.is_folded
        return measure_errors(x, storage.format, _dither(x, job), job.largest, storage.shared_scales, whole_rows)

    if grouping is None:
        return of_view(_view(x, job), job)
    return _for_each_piece(of_view, take_rows(x, grouping.sources), job, grouping.groups, folding.K_BLOCK)


def _for_each_piece[T](
    function: Callable[[jax.Array, Job], T], x: jax.Array, job: Job, groups: Groups, length: int
) -> T:
    """Applies `function` to each piece of each group, as if it were a matrix of its own."""

    def of_piece(group: jax.Array, offset: jax.Array, extent: jax.Array) -> T:
        first, rows = groups.aligned_starts[group] + offset, jnp.arange(length)
        own = job._replace(first_row=job.first_row + first, largest=None if job.largest is None else job.largest[group])
        return function(_view(take_rows(x, jnp.where(rows < extent, first + rows, NO_ROW)), own), own)

    return jax.vmap(of_piece)(*groups.cut(length)[:3])


def _quantize_groups(x: jax.Array, job: Job, groups: Groups) -> Operand:
    length = max(job.storage.k_block or TILE, TILE) if job.transposed else TILE
    pieces, tiles, each = groups.cut(length), groups.cut(TILE), _for_each_piece(_quantize, x, job, groups, length)
    scales = each.k_block_scales if each.k_block else None
    tensor_scale = None if each.tensor_scale is None else each.tensor_scale[pieces.first[:-1]]
    if job.transposed:
        by_tile = split_last_axis(each.data, TILE)
        data = by_tile[pieces.first[tiles.group] + tiles.offset // length, :, tiles.offset % length // TILE]
        data, k_block_scales = join_last_axes(data.swapaxes(0, 1)), None if scales is None else scales[:, 0]
    else:
        data = each.data.reshape(len(x), -1)
        k_block_scales = None if scales is None else join_last_axes(scales.swapaxes(0, 1))
    return Operand(data, k_block_scales, tensor_scale, k_block=each.k_block)


def _view(x: jax.Array, job: Job) -> jax.Array:
    x = x.T if job.transposed else x
    return hadamard.rotate(x, job.rotation, job.signs) if job.rotation else x


def _dither(x: jax.Array, job: Job) -> jax.Array | None:
    if not job.storage.quantizer.stochastic:
        return None
    assert job.seed is not None
    rows, columns = (start + jnp.arange(size) for start, size in zip(job.origin, x.shape, strict=True))
    return noise.uniform(noise.row_seeds(job.seed, rows[:, None]), columns)


def _quantize(x: jax.Array, job: Job) -> Operand:
    storage, dither = job.storage, _dither(x, job)
    if not storage.format.is_quantized:
        return Operand(x)
    if storage.is_folded:
        codes, scales, tensor_scale = folding.encode_folded(x, storage.format, dither, storage.shared_scales)
    else:
        codes, scales, tensor_scale = encode(x, storage.format, dither, job.largest)
    if storage.is_packed:
        codes, scales = pack(Encoded(codes, scales, None), storage.format)
    elif storage.is_premultiplied and scales is not None:
        assert storage.format.block is not None
        codes, scales = join_last_axes(split_last_axis(codes, storage.format.block) * scales[..., None]), None
    return Operand(
        codes.astype(storage.dtype), None if scales is None else scales.T, tensor_scale, k_block=storage.k_block
    )
