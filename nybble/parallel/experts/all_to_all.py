"""Sending tokens to the devices that hold their experts, and the results back. None is ever dropped.

Every token might choose one device's experts, and a buffer for that would be too large to keep. So a device lines up
what it is sent, by expert and then by sender, and takes it in rounds of one modest buffer. An even load needs one.
Rows leave from and arrive in the aligned layout of `groups.py`, so neither side sorts them again.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework.padding import round_up
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.groups import TILE, Groups
from nybble.parallel.axis import Axis

HEADROOM = 1.5
"""A round's buffer, over a device's mean load."""


def capacity(sent: int) -> int:
    """The rows of a round, when each device sends so many."""
    return round_up(int(HEADROOM * sent), TILE)


class Runs(NamedTuple):
    """The arguments of `lax.ragged_all_to_all`, each with an equal share for every device."""

    starts: jax.Array
    sizes: jax.Array
    destinations: jax.Array
    """Where each run starts in its receiver's buffer."""
    arriving_sizes: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    counts: jax.Array
    """int32[sender, receiver, the receiver's experts]."""
    rounds: jax.Array
    axis: Axis = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, groups: Groups, axis: Axis, in_step: Axis) -> "Exchange":
        """`groups` are this device's rows for every expert. The devices of `in_step` take as many rounds as these."""
        counts, rows = axis.gather(groups.sizes.reshape(1, axis.size, -1), 0), capacity(groups.rows)
        return cls(counts, in_step.max(jnp.maximum(-(-jnp.max(jnp.sum(counts, (0, 2))) // rows), 1)), axis, rows)

    @property
    def aligned_rows(self) -> int:
        """Of a round's buffer."""
        return Groups(self.counts[0, 0], self.rows).aligned_rows

    def round(self, index: jax.Array) -> "Round":
        def aligned_starts(sizes: jax.Array) -> jax.Array:
            return jax.vmap(lambda sizes: Groups(sizes, 0).aligned_starts[:-1])(sizes)

        counts, me = self.counts, self.axis.index()
        totals = jnp.sum(counts, 0)
        place_in_line = _before(totals, 1) + _before(counts, 0)
        done, due = (jnp.clip(rounds * self.rows - place_in_line, 0, counts) for rounds in (index, index + 1))
        sizes = due - done
        here = aligned_starts(counts.reshape(len(counts), -1)).reshape(counts.shape) + done
        there = aligned_starts(jnp.sum(sizes, 0)) + _before(sizes, 0)
        out = Runs(*(each.ravel() for each in (here[me], sizes[me], there[me], sizes[:, me])))
        back = Runs(*(each.ravel() for each in (there[:, me], sizes[:, me], here[:, me], sizes[me])))
        return Round(self.axis, Groups(jnp.sum(sizes[:, me], 0), self.rows), out, back)


@dataclasses.dataclass(frozen=True)
class Round:
    axis: Axis
    groups: Groups
    """What arrives for this device's experts."""
    out: Runs
    back: Runs

    def send(self, rows: jax.Array, along: int = 0) -> jax.Array:
        """From the sender's aligned rows to the receiver's, with zeros in the padding."""
        rows = jnp.moveaxis(rows, along, 0)
        # Zero bits, since E8M0 has no zero, and would take NaN for it.
        buffer = jnp.zeros((self.groups.aligned_rows, *rows.shape[1:]), f"uint{8 * rows.itemsize}").view(rows.dtype)
        return jnp.moveaxis(send_runs(self.axis, rows, buffer, self.out), 0, along)

    def reply(self, rows: jax.Array, buffer: jax.Array) -> jax.Array:
        """Writes this round's rows where they came from."""
        return send_runs(self.axis, rows, buffer, self.back)


def send_runs(axis: Axis, rows: jax.Array, buffer: jax.Array, runs: Runs) -> jax.Array:
    if devices.current().compute_capability is None:
        return send_runs_by_gathering(axis, rows, buffer, runs)
    return axis.send(
        lambda rows, buffer: lax.ragged_all_to_all(rows, buffer, *runs, axis_name=axis.names), rows, buffer
    )


def send_runs_by_gathering(axis: Axis, rows: jax.Array, buffer: jax.Array, runs: Runs) -> jax.Array:
    """The same for a CPU, which has no `ragged_all_to_all`."""
    own_starts = runs.starts + axis.index() * len(rows)
    starts, destinations = (axis.all_to_all(each, 0, 0) for each in (own_starts, runs.destinations))
    offsets: Any = jnp.arange(len(buffer))[:, None] - destinations
    is_in_run = (offsets >= 0) & (offsets < runs.arriving_sizes)
    arrived = axis.gather(rows, 0)[jnp.sum(jnp.where(is_in_run, starts + offsets, 0), 1)]
    return jnp.where(lax.expand_dims(is_in_run.any(1), range(1, rows.ndim)), arrived, buffer)


def _before(x: jax.Array, along: int) -> jax.Array:
    return jnp.cumsum(x, along) - x
