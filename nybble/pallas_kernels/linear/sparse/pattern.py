"""Which blocks of a matrix are kept, which is known only on the device, and the order in which GEMMs visit them."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework.sparsity.block_sparse import NO_BLOCK
from nybble.pallas_kernels.operand import Operand


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """The kept blocks of w[K, N]. `rows` and `columns` are as in a `BlockSparse`."""

    rows: jax.Array
    columns: jax.Array
    grid: tuple[int, int] = dataclasses.field(metadata={"static": True})
    block: int = dataclasses.field(metadata={"static": True})
    parts: int = dataclasses.field(default=1, metadata={"static": True})
    """How many squares lie side by side in each block."""

    @classmethod
    def of(cls, mask: jax.Array, block: int, parts: int = 1) -> Self:
        """Returns the pattern of a block mask, with a slot for every block, row by row."""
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
        """Returns the pattern of w.T, in which every square is a block of its own."""
        columns = jnp.where(
            self.is_kept[:, None], self.columns[:, None] * self.parts + jnp.arange(self.parts), NO_BLOCK
        )
        grid = self.grid[1] * self.parts, self.grid[0]
        return Pattern(columns.ravel(), jnp.repeat(self.rows, self.parts), grid, self.block)

    def ordered(self, band: int | None = None) -> tuple["Pattern", jax.Array]:
        """Sorts the slots column by column, with the spare ones last. Also returns the slot that each came from.

        With a `band`, that many rows of the matrix are finished before the next.
        """
        keys = [self.columns, self.rows] if band is None else [self._k_blocks(band), self.columns, self.rows]
        # As unsigned, NO_BLOCK sorts last.
        unsigned = [jnp.where(self.is_kept, key, NO_BLOCK).astype(jnp.uint32) for key in keys]
        *_, columns, rows, slots = lax.sort([*unsigned, lax.iota(jnp.int32, self.capacity)], num_keys=len(keys))
        return dataclasses.replace(self, rows=rows.astype(jnp.int32), columns=columns.astype(jnp.int32)), slots

    def runs(self, k_block: int, longest: int | None = None) -> tuple[jax.Array, jax.Array]:
        """Each slot's run, and its place in that. The pattern must be `ordered`.

        A run has the blocks of one column that lie in one stretch of `k_block` along K, or at most `longest` of them.
        Spare slots make runs of their own.
        """
        k_blocks, index = self._k_blocks(k_block), lax.iota(jnp.int32, self.capacity)
        is_first = (index == 0) | (k_blocks != jnp.roll(k_blocks, 1)) | (self.columns != jnp.roll(self.columns, 1))
        place = (index - lax.cummax(jnp.where(is_first, index, 0))) % (longest or self.capacity)
        return jnp.cumsum(place == 0 if longest else is_first, dtype=jnp.int32) - 1, place

    def most_runs(self, k_block: int) -> int:
        """Returns an upper bound on the runs of kept blocks that `runs` finds when it is given no `longest`."""
        return min(self.capacity, self.grid[1] * -(-self.grid[0] // max(k_block // self.block, 1)))

    def _k_blocks(self, k_block: int) -> jax.Array:
        return self.rows // max(k_block // self.block, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """The right operand of a block-sparse GEMM: an `ordered` pattern, and where each block lies in `operand`."""

    pattern: Pattern
    operand: Operand
    first_rows: jax.Array
    first_ks: jax.Array

    @classmethod
    def in_place(cls, pattern: Pattern, operand: Operand) -> Self:
        """Describes a weight whose `operand` holds the whole matrix, pruned blocks included."""
        pattern = pattern.ordered()[0]
        return cls(pattern, operand, pattern.columns * pattern.width, pattern.rows * pattern.block)
