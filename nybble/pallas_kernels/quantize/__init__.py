"""Quantising a matrix for the products that contract its rows and its columns."""

import dataclasses
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework import floats, noise, scales
from nybble.framework.encoding import without_row_scales
from nybble.pallas_kernels.groups import TILE, take_rows
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import hopper, reference
from nybble.pallas_kernels.quantize.job import WHOLE, Grouping, Job, Shard


def quantize(
    x: jax.Array,
    plain: Storage | None,
    transposed: Storage | None,
    *,
    on_hopper: bool,
    seed: jax.Array | None = None,
    shard: Shard = WHOLE,
    grouping: Grouping | None = None,
) -> tuple[Operand | None, Operand | None]:
    """`x` and `x.T` as operands, each quantised from the original along its last axis; None where not wanted.

    `seed` drives stochastic rounding. XLA writes packed operands on any device.
    """
    x = floats.as_stored(x)
    in_kernel = on_hopper and not any(storage and storage.is_packed for storage in (plain, transposed))
    matrix = _Matrix(hopper if in_kernel else reference, x, grouping, shard)
    rows = len(x) if grouping is None else grouping.groups.aligned_rows
    first_row, first_column = (
        lax.axis_index(axes) * size if axes else 0 for axes, size in zip(shard, (rows, x.shape[1]), strict=True)
    )
    jobs = [
        Job(storage, bool(index), None if seed is None else noise.substream(seed, index), first_row, first_column)
        for index, storage in enumerate((plain, transposed))
        if storage is not None
    ]
    fused = iter(matrix.together([job for job in jobs if not job.storage.format.per_row]))
    operands = (matrix.by_rows(job) if job.storage.format.per_row else next(fused) for job in jobs)
    return None if plain is None else next(operands), None if transposed is None else next(operands)


@dataclasses.dataclass(frozen=True)
class _Matrix:
    implementation: ModuleType
    x: jax.Array
    grouping: Grouping | None
    shard: Shard

    def together(self, jobs: list[Job]) -> list[Operand]:
        if any(job.storage.format.has_tensor_scale for job in jobs):
            maxima = (_over_shards(top, self.shard.axes) for top in self._measure(jobs))
            jobs = [job._replace(largest=top) for job, top in zip(jobs, maxima, strict=True)]
        return self.implementation.quantize(self.x, jobs, self.grouping) if jobs else []

    def by_rows(self, job: Job) -> Operand:
        """Powers of two bring each row within reach, exactly. The rest is the plain format under a scale of one."""
        x, grouping, format, axis = self.x, self.grouping, job.storage.format, 0 if job.transposed else 1
        largest = _over_shards(floats.largest_magnitude(x, axis), self.shard[axis])
        rows = scales.float_scale(format, largest)
        scaled = (x * jnp.expand_dims(rows.encode, axis)).astype(jnp.float32 if x.dtype == jnp.float16 else x.dtype)
        quantizer = dataclasses.replace(job.storage.quantizer, format=without_row_scales(format))
        storage = dataclasses.replace(job.storage, quantizer=quantizer)
        reach = jnp.full(() if grouping is None else len(grouping.groups), format.reach, jnp.float32)
        (operand,) = self.implementation.quantize(scaled, [job._replace(storage=storage, largest=reach)], grouping)
        return dataclasses.replace(
            operand, tensor_scale=None, row_scales=take_rows(rows.decode, grouping and grouping.sources)
        )

    def _measure(self, jobs: list[Job]) -> list[jax.Array]:
        """The largest magnitude that each job will meet."""
        if any(job.storage.quantizer.rotate for job in jobs):
            return self.implementation.measure(self.x, jobs, self.grouping)
        if self.grouping is None:
            return [floats.largest_magnitude(self.x)] * len(jobs)
        groups, sources = self.grouping
        return [groups.largest(take_rows(floats.largest_magnitude(self.x, 1), sources), TILE)] * len(jobs)


def _over_shards(largest: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """As integers, because a float maximum over devices may drop NaN."""
    return lax.pmax(largest.view("int32"), axes).view("float32") if axes else largest
