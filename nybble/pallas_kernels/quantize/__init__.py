"""Quantises a matrix in both orientations, for the matmuls that contract its rows and its columns."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework import floats, folding, hadamard, noise, scales
from nybble.framework.encoding import without_row_scales
from nybble.framework.error_statistics import ErrorStatistics
from nybble.framework.recipes import Quantizer
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.groups import TILE, take_rows
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import kernel, portable, reference
from nybble.pallas_kernels.quantize.deferred import Deferred, Padded, RowScaled, computed, padded
from nybble.pallas_kernels.quantize.job import WHOLE, Grouping, Job, Shard


class Request(NamedTuple):
    """A request for one orientation of the matrix."""

    storage: Storage
    signs: jax.Array | None = None
    """The seed of a rotation's fresh signs."""
    report: Callable[[ErrorStatistics], None] | None = None
    """If given, it is called with the statistics of the quantisation error."""
    largest: jax.Array | None = None
    """If given, the tensor scale is set for this magnitude, in every group, and the matrix is not measured."""


def quantize(
    x: jax.Array | Deferred,
    plain: Request | None,
    transposed: Request | None,
    *,
    in_kernel: bool,
    seed: jax.Array | None = None,
    shard: Shard = WHOLE,
    grouping: Grouping | None = None,
    unit: jax.Array | None = None,
) -> tuple[Operand | None, Operand | None]:
    """Returns `x` and `x.T` as operands, each quantised from the original along its last axis, or None if unwanted.

    `seed` drives stochastic rounding. Given a `unit`, or one for each group, the matrix to quantise is `x` times that.
    """
    requests = {index: each for index, each in enumerate((plain, transposed)) if each}
    by_xla = [each.storage.is_written_by_xla for each in requests.values()]
    if in_kernel and any(by_xla) and not all(by_xla):
        each_side = functools.partial(quantize, x, in_kernel=True, seed=seed, shard=shard, grouping=grouping, unit=unit)
        return each_side(plain, None)[0], each_side(None, transposed)[1]
    for_kernel, in_kernel = in_kernel, in_kernel and not any(by_xla)
    whole = padded(x) if in_kernel and not (grouping and grouping.sources is not None) else x
    # Padding would move a shard's place in the whole matrix, which keys its noise.
    if any(axes and old != new for axes, old, new in zip(shard, x.shape, whole.shape, strict=True)):
        whole = x
    is_portable = any(each.storage.portable for each in requests.values())
    if is_portable and all(portable.is_one_cast(each.storage) for each in requests.values()):
        x = portable.unstored(x)
    else:
        x = whole if in_kernel and _need_not_be_stored(whole, requests.values()) else floats.as_stored(computed(x))
    matrix = _Matrix(kernel if in_kernel else portable if is_portable else reference, x, grouping, shard)
    rows = len(x) if grouping is None else grouping.groups.aligned_rows
    top, left = (lax.axis_index(axes) * n if axes else 0 for axes, n in zip(shard, (rows, x.shape[1]), strict=True))
    jobs = matrix.measured(
        [
            Job(storage, bool(index), None if seed is None else noise.substream(seed, index), top, left, signs, largest)
            for index, (storage, signs, _, largest) in requests.items()
        ]
    )
    fused, operands = iter(matrix.together([job for job in jobs if not job.storage.format.per_row])), {}
    for job, (index, request) in zip(jobs, requests.items(), strict=True):
        operands[index] = _times(matrix.by_rows(job) if job.storage.format.per_row else next(fused), unit)
        if (for_kernel or is_portable) and not job.storage.format.is_quantized:  # Both operands need one dtype.
            operands[index] = dataclasses.replace(operands[index], data=operands[index].data.astype(job.storage.dtype))
        if request.report:
            request.report(matrix.error_statistics(job, unit))
    return operands.get(0), operands.get(1)


def _need_not_be_stored(x: jax.Array | Deferred, requests: Iterable[Request]) -> bool:
    """Whether `x` can go to the kernel as it is, with no padding. A Deferred is computed once more to be measured.

    An array then needs no barrier, which would make XLA copy a slice of a stack rather than let the kernel read it.
    """

    def allows(request: Request) -> bool:
        format = request.storage.format
        is_measured = format.has_tensor_scale and request.largest is None
        return not (format.square or request.report) and (isinstance(x, Deferred) or not is_measured)

    return _is_whole(x) and jnp.dtype(x.dtype).itemsize == 2 and all(map(allows, requests))


def _is_whole(x: jax.Array | Deferred) -> bool:
    return all(size % mosaic.ALIGNMENT == 0 for size in x.shape)


def _times(operand: Operand, unit: jax.Array | None) -> Operand:
    if unit is None:
        return operand
    return dataclasses.replace(
        operand, tensor_scale=unit * (1 if operand.tensor_scale is None else operand.tensor_scale)
    )


@dataclasses.dataclass(frozen=True)
class _Matrix:
    implementation: ModuleType
    x: Any
    """A Deferred is allowed only where `_need_not_be_stored` says so."""
    grouping: Grouping | None
    shard: Shard

    def measured(self, jobs: list[Job]) -> list[Job]:
        """Returns the jobs with `largest` filled in, for those whose format has a tensor scale."""

        def given(job: Job) -> jax.Array | float | None:
            return job.storage.format.bound if job.largest is None else job.largest

        def is_measured(job: Job) -> bool:
            return job.storage.format.has_tensor_scale and not job.storage.format.per_row and given(job) is None

        def largest(job: Job) -> jax.Array | None:
            if is_measured(job):
                return _over_shards(next(maxima), self.shard.axes)
            return None if (value := given(job)) is None else self._for_each_group(value)

        unknown = [job for job in jobs if is_measured(job)]
        maxima = iter(self._measure(unknown) if unknown else [])
        return [job._replace(largest=largest(job)) for job in jobs]

    def together(self, jobs: list[Job]) -> list[Operand]:
        return self.implementation.quantize(self.x, jobs, self.grouping) if jobs else []

    def error_statistics(self, job: Job, unit: jax.Array | None) -> ErrorStatistics:
        errors = reference.error_statistics(self.x, job, self.grouping)
        if unit is None:
            return errors
        unit = unit if self.grouping is None else unit[self.grouping.groups.cut(folding.K_BLOCK).group]
        return errors._replace(amax=errors.amax * unit, unit=errors.unit * unit)

    def by_rows(self, job: Job) -> Operand:
        """Quantises to a format with a scale per row.

        A power of two brings each row within the format's reach, exactly. What remains is the plain format under a
        tensor scale of one.
        """
        x, grouping, format, axis = self.x, self.grouping, job.storage.format, 0 if job.transposed else 1
        is_gathered = grouping is not None and grouping.sources is not None
        fits = self.implementation is kernel and x.dtype == jnp.bfloat16 and _is_whole(x)
        if not (scales_as_loaded := fits and not (job.transposed or job.rotation or is_gathered)):
            x = floats.as_stored(x.value()) if isinstance(x, Deferred) else x
        if job.rotation:  # A row's scale is computed from its rotated values.
            x = hadamard.rotate(x.swapaxes(axis, 1), job.rotation, job.signs).swapaxes(axis, 1).astype(jnp.bfloat16)
        rows = scales.float_scale(format, _over_shards(_largest_magnitude(x, axis), self.shard[axis]))
        if scales_as_loaded:
            scaled: Any = RowScaled(x if isinstance(x, Deferred) else Padded(x), rows.encode)
        else:
            scaled = (x * jnp.expand_dims(rows.encode, axis)).astype(jnp.float32 if x.dtype == jnp.float16 else x.dtype)
        quantizer = Quantizer(without_row_scales(format), stochastic=job.storage.quantizer.stochastic)
        storage = dataclasses.replace(job.storage, quantizer=quantizer)
        job = job._replace(storage=storage, signs=None, largest=self._for_each_group(format.reach))
        (operand,) = self.implementation.quantize(scaled, [job], grouping)
        return dataclasses.replace(
            operand, tensor_scale=None, row_scales=take_rows(rows.decode, grouping and grouping.sources)
        )

    def _for_each_group(self, value: jax.Array | float) -> jax.Array:
        return jnp.full(() if self.grouping is None else len(self.grouping.groups), value, jnp.float32)

    def _measure(self, jobs: list[Job]) -> list[jax.Array]:
        """Returns the largest magnitude of the matrix for each job, after that job's rotation."""
        if any(job.rotation for job in jobs):
            return self.implementation.measure(self.x, jobs, self.grouping)
        if self.grouping is None:
            return [_largest_magnitude(self.x)] * len(jobs)
        groups, sources = self.grouping
        return [groups.largest(take_rows(_largest_magnitude(self.x, 1), sources), TILE)] * len(jobs)


def _largest_magnitude(x: jax.Array | Deferred, axis: int | None = None) -> jax.Array:
    """XLA computes a Deferred inside the reduction, and may skip its rounding there. Rounding the maximum makes up."""
    largest = floats.largest_magnitude(computed(x), axis)
    return floats.as_stored(largest.astype(x.dtype)).astype(jnp.float32) if isinstance(x, Deferred) else largest


def _over_shards(largest: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Takes the maximum over all shards. It compares integers, because a float maximum over devices may drop NaN."""
    return lax.pmax(largest.view("int32"), axes).view("float32") if axes else largest
