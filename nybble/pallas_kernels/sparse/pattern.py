"""Which blocks of a matrix are kept, known only on the device, and how products walk over them."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework.block_sparse import NO_BLOCK
from nybble.pallas_kernels.operand import Operand


class Runs(NamedTuple):
    """The kept blocks in the order of a walk, and then the spare slots. Each run is a stretch of that order."""

    slots: jax.Array
    run: jax.Array
    """Of each of `slots`. A spare one is beyond every run."""
    place: jax.Array
    """Within its run."""

    def by_slot(self, values: jax.Array) -> jax.Array:
        """Values in the order of the walk, put back in that of the slots."""
        return jnp.zeros_like(values).at[self.slots].set(values, unique_indices=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """Of w[K, N], whose rows are the depth of x @ w. The arrays are those of a `BlockSparse`."""

    rows: jax.Array
    columns: jax.Array
    grid: tuple[int, int] = dataclasses.field(metadata={"static": True})
    block: int = dataclasses.field(metadata={"static": True})
    parts: int = dataclasses.field(default=1, metadata={"static": True})
    """How many squares lie side by side in each block."""

    @classmethod
    def of(cls, mask: jax.Array, block: int, parts: int = 1) -> Self:
        """With a slot for every block, row by row."""
        rows, columns = (jnp.where(mask, index, NO_BLOCK).ravel() for index in jnp.indices(mask.shape, jnp.int32))
        return cls(rows, columns, (mask.shape[0], mask.shape[1]), block, parts)

    @property
    def capacity(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.parts * self.block

    @property
    def is_kept(self) -> jax.Array:
        return self.rows != NO_BLOCK

    def transposed(self) -> "Pattern":
        """Of w.T, in squares."""
        columns = jnp.where(
            self.is_kept[:, None], self.columns[:, None] * self.parts + jnp.arange(self.parts), NO_BLOCK
        )
        grid = self.grid[1] * self.parts, self.grid[0]
        return Pattern(columns.ravel(), jnp.repeat(self.rows, self.parts), grid, self.block)

    def runs(self, span: int, longest: int | None = None, spans_first: bool = False) -> Runs:
        """A run has the blocks of one column that lie in one `span` of the depth, or `longest` of them.

        The walk finishes a column before the next or, with `spans_first`, a span before the next.
        """
        spans, index = self.rows // max(span // self.block, 1), jnp.arange(self.capacity, dtype=jnp.int32)
        major, minor = (spans, self.columns) if spans_first else (self.columns, spans)
        major = jnp.where(self.is_kept, major, jnp.iinfo(jnp.int32).max)
        major, minor, _, slots = lax.sort((major, minor, self.rows, index), num_keys=3)
        differs = (major != jnp.roll(major, 1)) | (minor != jnp.roll(minor, 1))
        place = (index - lax.cummax(jnp.where(differs, index, 0))) % (longest or self.capacity)
        run = jnp.cumsum(place == 0, dtype=jnp.int32) - 1
        return Runs(slots, jnp.where(self.is_kept[slots], run, self.capacity), place)

    def most_runs(self, span: int) -> int:
        """With no `longest`."""
        return min(self.capacity, self.grid[1] * -(-self.grid[0] // max(span // self.block, 1)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """The right side of a block-sparse product: a pattern, and where each slot's block lies in an operand."""

    pattern: Pattern
    operand: Operand
    first_rows: jax.Array
    first_depths: jax.Array

    @classmethod
    def in_place(cls, pattern: Pattern, operand: Operand) -> Self:
        """The operand has the whole matrix."""
        return cls(pattern, operand, pattern.columns * pattern.width, pattern.rows * pattern.block)
