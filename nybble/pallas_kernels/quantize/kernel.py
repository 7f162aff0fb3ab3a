"""The fused quantiser for Hopper and Blackwell: both orientations, rotation, rounding and scales in one pass.

The matrix is cut into squares, and each square into strips of 64 rows for the plain operand and of 64 columns for the
transposed one. A thread block, one warpgroup, loads a strip and quantises it a chunk at a time. A folded strip is
exactly one K block long, so its base needs only a first look at shared memory. A square's strips are neighbours in the
grid and run together: each element is requested twice, and the second request finds it in the L2 cache.

With groups of rows, a square ends where its group does, and its rows can be gathered as they are loaded.

Several blocks share a multiprocessor, which is what overlaps one strip's loads with another's arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework import floats, folding, noise, scales
from nybble.framework.encoding import block_magnitudes, constant_scale
from nybble.framework.padding import pad_to_multiple
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices, first_use, mosaic
from nybble.pallas_kernels.groups import TILE
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import blackwell, check, rounding, scale_tiles
from nybble.pallas_kernels.quantize.deferred import Deferred
from nybble.pallas_kernels.quantize.job import Grouping, Job
from nybble.pallas_kernels.quantize.rotation import rotate
from nybble.pallas_kernels.quantize.strip import ROWS, Strip, for_each_strip
from nybble.pallas_kernels.sharing import shared

_SHORT_STRIP = 256


def unsupported_reason(storage: Storage) -> str | None:
    """Returns the reason why this kernel cannot write `storage`, or None."""
    format = storage.format
    if storage.has_short_blocks or storage.is_folded:
        if format.block not in (16, 32, 64):
            return f"has no blocks of {format.block}"
        if format.is_two_level and format.element.bits != 4:
            return "has two-level scales for FP4 only"
        if format.correction not in (None, format.block):
            return "corrects each block's scale by itself"
    elif format.block not in (None, 128):
        return f"has float32 scales per tensor or per 128, not per {format.block}"
    if format.square and (storage.quantizer.rotation or storage.is_folded):
        return "can neither rotate nor fold square tiles"
    return None


def measure(x: Any, jobs: list[Job], grouping: Grouping | None) -> list[jax.Array]:
    """Returns the largest magnitude of the matrix for each job, after its rotation. At least one job must rotate."""
    if not devices.current().is_blackwell:
        return _measure(x, jobs, grouping)
    maxima = first_use.Check("The quantiser's search for maxima", _measure, check.measure, check.example)
    return first_use.checked(maxima, x, jobs, grouping)


def quantize(x: Any, jobs: list[Job], grouping: Grouping | None) -> list[Operand]:
    """Runs all jobs in one kernel. A Deferred `x` must need no padding."""
    if not devices.current().is_blackwell:
        return _quantize(x, jobs, grouping)
    codes = first_use.Check("The quantiser", _quantize, check.quantize, check.example, check.errors)
    return first_use.checked(codes, x, jobs, grouping)


@shared
def _measure(x: Any, jobs: list[Job], grouping: Grouping | None) -> list[jax.Array]:
    def strip_maxima(strip: Strip, _: None, out: Ref) -> None:
        def visit(index: jax.Array, maxima: list[jax.Array]) -> list[jax.Array]:
            chunk = strip.read(index)
            found = map(rounding.row_maxima, (chunk, rotate(chunk, strip.rotation)))
            return jax.tree.map(jnp.maximum, maxima, list(found))

        zero = mosaic.filled(0, (ROWS,), mosaic.PER_ROW)
        for which, maxima in enumerate(lax.fori_loop(0, strip.chunks, visit, [zero, zero])):
            out[which, strip.index, strip.rows] = maxima

    def largest(job: Job, of_strips: jax.Array) -> jax.Array:
        if grouping is None:
            return floats.largest_magnitude(of_strips)
        return grouping.groups.largest(*((of_strips, length) if job.transposed else (of_strips.T, TILE)))

    x, length = _padded(x, grouping), _strip_length(jobs)
    rotated = [job for job in jobs if job.rotation]
    out_types = [jax.ShapeDtypeStruct((2, *_per_k_block(x, job, grouping, length)), jnp.float32) for job in rotated]
    work = [(job, strip_maxima) for job in rotated]
    outputs = for_each_strip(_name("measure", x), x, grouping, length, work, [None] * len(rotated), out_types)
    maxima = [[largest(job, each) for each in output] for job, output in zip(rotated, outputs, strict=True)]
    after_rotation = (both[1] for both in maxima)
    return [next(after_rotation) if job.rotation else maxima[0][0] for job in jobs]


class _Inputs(NamedTuple):
    """What a job's strips read besides the matrix. Each is None where the format has no use for it."""

    tensor_scale: Ref | None
    """float32[4, groups or 1], the fields of a TensorScale."""
    noise: Ref | None
    """int32[3]: the seed, and the position of the operand's first element."""
    tile_maxima: Ref | None
    """float32[blocks, rows]. A square tile can span several strips, so XLA measures those beforehand."""


@shared
def _quantize(x: Any, jobs: list[Job], grouping: Grouping | None) -> list[Operand]:
    name, x = _name("quantize", x), _padded(x, grouping)
    inputs = [_inputs(x, job) for job in jobs]
    out_types = [
        (jax.ShapeDtypeStruct(job.shape(x, grouping), job.storage.dtype), _scales_type(x, job, grouping))
        for job in jobs
    ]
    work: list[tuple[Job, Callable[..., None]]] = [(job, functools.partial(_strip, job.storage)) for job in jobs]
    outputs = for_each_strip(name, x, grouping, _strip_length(jobs), work, inputs, out_types, staged=True)
    operands = []
    for job, given, (data, found) in zip(jobs, inputs, outputs, strict=True):
        tensor_scale = constant_scale(job.storage.format)
        if given.tensor_scale is not None:
            tensor_scale = given.tensor_scale[1, slice(None) if grouping else 0]
        elif tensor_scale is not None and grouping:
            tensor_scale = jnp.full(len(grouping.groups), tensor_scale)
        if job.storage.is_tiled:
            tiles = found.view(job.storage.scale_dtype).reshape(len(found), -1, *scale_tiles.TILE)
            operands.append(Operand(data, tensor_scale=tensor_scale, block_scales=tiles))
        else:
            operands.append(Operand(data, found, tensor_scale, k_block=job.storage.k_block))
    return operands


def _scales_type(x: jax.Array, job: Job, grouping: Grouping | None) -> jax.ShapeDtypeStruct | None:
    (rows, k), block, k_block = job.shape(x, grouping), job.storage.format.block, job.storage.k_block
    if job.storage.is_tiled and block:
        across, along, *_ = scale_tiles.shape(rows, k // block)
        return jax.ShapeDtypeStruct((across, along * scale_tiles.ROWS), jnp.int32)
    return None if k_block is None else jax.ShapeDtypeStruct(_per_k_block(x, job, grouping, k_block), jnp.float32)


def _name(operation: str, x: jax.Array | Deferred) -> str:
    return f"{operation}_{type(x).__name__.lower()}" if isinstance(x, Deferred) else operation


def _padded(x: Any, grouping: Grouping | None) -> Any:
    if isinstance(x, Deferred):
        return x
    return pad_to_multiple(x, mosaic.ALIGNMENT if grouping is None else 1, mosaic.ALIGNMENT)


def _strip_length(jobs: list[Job]) -> int:
    """Returns one K block if any job is folded, and otherwise less, since more short strips fit on a multiprocessor."""
    return folding.K_BLOCK if any(job.storage.is_folded for job in jobs) else _SHORT_STRIP


def _per_k_block(x: jax.Array, job: Job, grouping: Grouping | None, k_block: int) -> tuple[int, int]:
    """Returns the shape of an array with a number for each K block of each of the operand's rows."""
    rows, k = job.shape(x, grouping)
    return len(grouping.groups.cut(k_block).group) if grouping and job.transposed else pl.cdiv(k, k_block), rows


def _inputs(x: jax.Array, job: Job) -> _Inputs:
    format, tensor_scale, position, maxima = job.storage.format, None, None, None
    if format.has_tensor_scale:
        assert job.largest is not None
        tensor_scale = jnp.stack(scales.tensor_scale(format, jnp.atleast_1d(job.largest)))
    if job.storage.quantizer.stochastic:
        assert job.seed is not None
        position = jnp.stack([job.seed.view(jnp.int32), *map(jnp.int32, job.origin)])
    if format.square:
        assert format.block is not None
        tiles = block_magnitudes(x, format)[:: format.block]  # Both orientations share this expression.
        maxima = jnp.repeat(tiles if job.transposed else tiles.T, format.block, 1)
    return _Inputs(tensor_scale, position, maxima)


def _strip(storage: Storage, strip: Strip, inputs: _Inputs, outputs: tuple[Ref, Ref]) -> None:
    format, (data, scale_output) = storage.format, outputs
    block = format.block if format.block and not storage.rounds_once else strip.chunk_width
    tensor = row_seeds = base = None
    if inputs.tensor_scale is not None:
        tensor = scales.TensorScale(*(inputs.tensor_scale[index, strip.group] for index in range(4)))
    if inputs.noise is not None:
        rows = inputs.noise[1] + strip.first_row + plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=mosaic.PER_ROW)
        row_seeds = noise.row_seeds(lax.bitcast_convert_type(inputs.noise[0], jnp.uint32), rows)
        first_column = inputs.noise[2]

    def read(index: jax.Array, wait: bool) -> jax.Array:
        chunk = strip.read(index, wait)
        return rotate(chunk, strip.rotation) if storage.quantizer.rotation else chunk

    if storage.is_folded:
        largest = lax.fori_loop(
            0,
            strip.chunks,
            lambda index, largest: jnp.maximum(largest, rounding.largest_block(format, read(index, wait=True))),
            mosaic.filled(0, (ROWS,), mosaic.PER_ROW),
        )
        base = rounding.folding_base(format, largest, storage.shared_scales)
        scale_output[strip.index, strip.rows] = base.decode

    def quantize_block(values: jax.Array, column: jax.Array) -> tuple[jax.Array, PyTree]:
        """Returns what is stored for one block's elements, and its scale unless that is part of those values."""
        dither = None
        if row_seeds is not None and format.correction:
            dither = noise.uniform(row_seeds, first_column + column)
        elif row_seeds is not None:
            columns = first_column + column + plgpu.broadcasted_iota(jnp.int32, values.shape, 1, layout=mosaic.MATRIX)
            dither = noise.uniform([mosaic.along_rows(seed, values.shape) for seed in row_seeds], columns)
        if format.block is None:
            assert tensor is not None
            return rounding.to_codes(values.astype(jnp.float32) * tensor.encode, format, dither), None
        if base is not None and storage.rounds_once:
            # Multiplying by a power of two is exact in bfloat16, whose instructions take two values at a time.
            dtype = jnp.bfloat16 if values.dtype == jnp.bfloat16 else jnp.float32
            scaled = mosaic.scale_rows(values.astype(dtype), base.encode.astype(dtype))
            return rounding.to_codes(mosaic.widened(scaled), format, dither), None

        if inputs.tile_maxima is None:
            magnitude = rounding.block_magnitude(format, values)
        else:
            magnitude = mosaic.load_rows(inputs.tile_maxima.at[lax.div(column, block), strip.rows])
        codes, scale = rounding.encode_block(format, values, magnitude, tensor, dither)
        if storage.is_premultiplied or base is not None:
            return mosaic.scale_rows(codes.astype(jnp.float32), scale if base is None else scale * base.encode), None
        if not storage.is_tiled:
            scale_output[lax.div(column, block), strip.rows] = scale
        return codes, scale

    @pl.loop(0, strip.chunks)
    def _(index: jax.Array) -> None:
        column, width, results, found = strip.first_column + index * strip.chunk_width, strip.staging.shape[1], [], []
        for number, values in enumerate(mosaic.split_columns(read(index, wait=not storage.is_folded), block)):
            result, scale = quantize_block(values, column + number * block)
            results.append(result.astype(storage.dtype))
            found.append(scale)
        if storage.is_tiled:
            blackwell.store_scales(format, found, scale_output, strip.first_row, lax.div(column, block))
            column &= -2  # It is even already, but Mosaic copies 4-bit codes only if it can see that.
        for part, piece in enumerate(mosaic.split_columns(jnp.concatenate(results, 1), width)):
            mosaic.store(piece, strip.staging, data.at[strip.rows, pl.ds(column + part * width, width)])
