"""Describes one job of the quantiser: a matrix in one orientation, with its groups and its sharding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.pallas_kernels.groups import Groups, take_rows
from nybble.pallas_kernels.operand import Storage


class Grouping(NamedTuple):
    """Says that the matrix to quantise has the aligned rows of `groups`, each of which is scaled by itself."""

    groups: Groups
    sources: jax.Array | None = None
    """If given, the rows are gathered on the way in: this is the row of the input that each holds, or `NO_ROW`."""

    def in_use(self, x: jax.Array) -> jax.Array:
        """The input's aligned rows, with zeros for those beyond the last group, which may be unwritten memory."""
        x = take_rows(x, self.sources)
        return jnp.where(jnp.arange(len(x))[:, None] < self.groups.aligned_starts[-1], x, 0)


class Shard(NamedTuple):
    """Inside `shard_map`, the mesh axes that split a matrix. Its scales and noise are then those of the whole."""

    rows: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()

    @property
    def axes(self) -> tuple[str, ...]:
        return self.rows + self.columns


WHOLE = Shard()


class Job(NamedTuple):
    storage: Storage
    transposed: bool
    seed: jax.Array | None
    first_row: jax.Array | int
    first_column: jax.Array | int
    """Where the untransposed matrix starts in the whole of which it is a shard."""
    signs: jax.Array | None = None
    """The seed of a rotation's fresh signs."""
    largest: jax.Array | None = None
    """The whole tensor's largest magnitude after any rotation, for a format with a tensor scale. Or each group's."""

    @property
    def rotation(self) -> int:
        return self.storage.quantizer.rotation

    def shape(self, x: jax.Array, grouping: Grouping | None) -> tuple[int, int]:
        """Returns the shape of the quantised operand."""
        rows = len(x) if grouping is None else grouping.groups.aligned_rows
        return (x.shape[1], rows) if self.transposed else (rows, x.shape[1])

    @property
    def origin(self) -> tuple[jax.Array | int, jax.Array | int]:
        """The position of the operand's first element, which keys its noise."""
        return (self.first_column, self.first_row) if self.transposed else (self.first_row, self.first_column)
