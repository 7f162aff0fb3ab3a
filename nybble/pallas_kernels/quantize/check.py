"""The inputs and the reference with which the quantiser is checked at first use on Blackwell."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from nybble.framework import floats
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels import first_use
from nybble.pallas_kernels.groups import NO_ROW, Groups
from nybble.pallas_kernels.mosaic import ALIGNMENT
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize import reference, scale_tiles
from nybble.pallas_kernels.quantize.deferred import Chained, computed
from nybble.pallas_kernels.quantize.job import Grouping, Job


def example(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    x, jobs, grouping = first_use.made_up(arguments)
    if isinstance(x, Chained):  # The derivatives' scales are powers of two.
        x = dataclasses.replace(
            x, derivatives=dataclasses.replace(x.derivatives, scales=jnp.ones_like(x.derivatives.scales))
        )
    if grouping is not None:
        groups = Groups.uneven(len(grouping.groups), grouping.groups.rows)
        sources = jnp.where(groups.sources() == NO_ROW, NO_ROW, groups.sources() % x.shape[0])
        grouping = Grouping(groups, None if grouping.sources is None else sources)
    largest = 4 * floats.largest_magnitude(computed(x))  # A rotation may make values larger.
    return (
        x,
        [job if job.largest is None else job._replace(largest=job.largest * 0 + largest) for job in jobs],
        grouping,
    )


def measure(x: jax.Array, jobs: list[Job], grouping: Grouping | None) -> list[jax.Array]:
    return reference.measure(_padded(x, grouping), jobs, grouping)


def quantize(x: Any, jobs: list[Job], grouping: Grouping | None) -> list[jax.Array]:
    """Returns each operand's values before its tensor scale, with NaN beyond the last group."""
    exact = [job._replace(storage=dataclasses.replace(job.storage, native=False)) for job in jobs]
    found = [each.data.astype(jnp.bfloat16) for each in reference.quantize(_padded(x, grouping), exact, grouping)]
    if grouping is None:
        return found
    in_use = jnp.arange(grouping.groups.aligned_rows) < grouping.groups.aligned_starts[-1]
    masks = (in_use if job.transposed else in_use[:, None] for job in jobs)
    return [jnp.where(mask, each, jnp.nan) for mask, each in zip(masks, found, strict=True)]


def errors(actual: list[Operand], expected: list[jax.Array]) -> list[jax.Array]:
    values = [x.data if x.block_scales is None else scale_tiles.apply(x.data, x.block_scales) for x in actual]
    return first_use.errors_where_written(values, expected)


def _padded(x: Any, grouping: Grouping | None) -> jax.Array:
    return pad_to_multiple(floats.as_stored(computed(x)), ALIGNMENT if grouping is None else 1, ALIGNMENT)
