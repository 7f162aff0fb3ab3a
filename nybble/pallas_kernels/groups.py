"""Rows that fall into groups, whose sizes are known only on the device.

Callers hold such rows *packed*: one group straight after another, and then spare rows that belong to none. Kernels
prefer them *aligned*: each group starts at a multiple of `TILE` and is padded with zeros to the next, so that no tile,
scale block or K block holds two groups. An empty group has one tile of zeros. What follows the last group is never read
for a result, and may be unwritten memory.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework import floats
from nybble.framework.padding import round_up

TILE = 128
NO_ROW = -1


class Pieces(NamedTuple):
    """Groups cut into pieces of equal length, except the last of each. Pieces beyond the last group's are empty."""

    group: jax.Array
    offset: jax.Array
    """Where each piece starts within its group."""
    extent: jax.Array
    first: jax.Array
    """The index of each group's first piece, followed by the total number of pieces."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    sizes: jax.Array
    """int32[groups]."""
    rows: int = dataclasses.field(metadata={"static": True})
    """The number of packed rows, spare ones included. The sizes add up to no more than this."""

    @classmethod
    def uneven(cls, count: int, rows: int) -> "Groups":
        """Returns groups to try a kernel on: of several sizes, with every fourth empty, and with some spare rows."""
        shares = [(2, 3, 0, 1)[index % 4] for index in range(count)]
        return cls(jnp.array([(rows - rows // 16) * share // sum(shares) for share in shares], jnp.int32), rows)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def aligned_rows(self) -> int:
        return round_up(self.rows + TILE * len(self), TILE)

    @property
    def extents(self) -> jax.Array:
        """The number of aligned rows in each group."""
        return jnp.maximum(-(-self.sizes // TILE), 1) * TILE

    @property
    def packed_starts(self) -> jax.Array:
        """The first packed row of each group, followed by the first spare row."""
        return _starts(self.sizes)

    @property
    def aligned_starts(self) -> jax.Array:
        return _starts(self.extents)

    def with_spare_rows(self) -> "Groups":
        """Returns the groups with the spare rows as one more."""
        return Groups(jnp.append(self.sizes, self.rows - jnp.sum(self.sizes)), self.rows)

    def cut(self, length: int) -> Pieces:
        """Cuts the aligned rows into pieces of `length`, which must be a multiple of `TILE`."""
        first = _starts(-(-self.extents // length))
        index = jnp.arange(-(-self.rows // length) + len(self))
        group = _owners(first, index)
        offset = (index - first[group]) * length
        return Pieces(group, offset, jnp.clip(self.extents[group] - offset, 0, length), first)

    def sources(self) -> jax.Array:
        """The packed row that each aligned row holds, or `NO_ROW`."""
        tiles = self.cut(TILE)
        offsets = tiles.offset[:, None] + jnp.arange(TILE)
        is_held = offsets < self.sizes[tiles.group][:, None]
        return jnp.where(is_held, self.packed_starts[tiles.group][:, None] + offsets, NO_ROW).ravel()

    def places(self) -> jax.Array:
        """The aligned row that holds each packed row, or `NO_ROW` for a spare one."""
        starts, rows = self.packed_starts, jnp.arange(self.rows)
        group = _owners(starts, rows)
        return jnp.where(rows < starts[-1], self.aligned_starts[group] + rows - starts[group], NO_ROW)

    def largest(self, magnitudes: jax.Array, length: int) -> jax.Array:
        """Each group's largest magnitude, from float32[pieces of `length`, ...]."""
        pieces = self.cut(length)
        of_pieces = floats.largest_magnitude(magnitudes.reshape(len(pieces.group), -1), 1)
        is_own = (pieces.group == jnp.arange(len(self))[:, None]) & (pieces.extent > 0)
        return floats.largest_magnitude(jnp.where(is_own, of_pieces, 0), 1)


def take_rows(x: jax.Array, rows: jax.Array | None) -> jax.Array:
    """Returns x[rows], with zeros for `NO_ROW`. If `rows` is None, it returns x."""
    return x if rows is None else x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def count_below(keys: jax.Array, limits: jax.Array) -> jax.Array:
    """Counts the keys below each limit. XLA makes one kernel of this, but two or more of a `searchsorted`."""
    return jnp.sum(keys < limits[:, None], 1, dtype=jnp.int32)


def _starts(sizes: jax.Array) -> jax.Array:
    return jnp.cumulative_sum(sizes, include_initial=True)


def _owners(starts: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the group that each index falls in. Indices beyond the last group count as its own."""
    return count_below(starts[1:-1], index + 1)
