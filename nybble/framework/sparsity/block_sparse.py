"""`BlockSparse`, a matrix that stores only some of its square blocks."""

import dataclasses
import os
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from nybble.framework.arguments import as_int32, known_values
from nybble.framework.padding import pad_to_multiple

BLOCK_SIZES = (32, 64, 128)
NO_BLOCK = -1


def check_block(block: int) -> None:
    if block not in BLOCK_SIZES:
        raise ValueError(f"A sparse block's side is 32, 64 or 128, not {block}.")


def split_blocks(w: jax.Array, height: int, width: int) -> jax.Array:
    """Reshapes [K, N] to [K / height, N / width, height, width]."""
    return w.reshape(len(w) // height, height, -1, width).swapaxes(1, 2)


def join_blocks(blocks: jax.Array) -> jax.Array:
    return blocks.swapaxes(1, 2).reshape(len(blocks) * blocks.shape[2], -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockSparse:
    """A matrix of `shape`, in a fixed number of slots. Matrices of one shape, block and capacity share compiled code.

    Only `blocks` has a gradient: differentiate with `allow_int=True`, or through `with_blocks` or `from_dense`.
    """

    blocks: jax.Array
    """[capacity, block, block]. A spare slot is never read, and what lies beyond the matrix's edge is zero."""
    rows: jax.Array
    columns: jax.Array
    """int32[capacity]: where each slot's block lies, counted in blocks, or -1 for a spare slot."""
    order: jax.Array | None
    """int32[K], if the rows were reordered: the row of the matrix that each stored row holds."""
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_dense(
        cls, w: ArrayLike, block_mask: ArrayLike, *, capacity: int | None = None, block: int | None = None
    ) -> Self:
        """The blocks of w[K, N] that `block_mask`, bool[K / block, N / block], keeps.

        Args:
            capacity: By default, just enough. A traced mask needs one, and gives NaN blocks if it keeps more.
            block: Needed only if K or N is no multiple of it. The last blocks then hang over the edge.
        """
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(block_mask))
        w, mask = jnp.asarray(w), jnp.asarray(block_mask) if is_traced else np.asarray(block_mask)
        block = _block_of(w, mask, block)
        if is_traced and capacity is None:
            raise ValueError("The size of a traced block_mask is not known, so from_dense needs a capacity.")
        size = _capacity(capacity, 0 if is_traced else int(mask.sum()))
        rows, columns = jnp.nonzero(mask, size=size, fill_value=NO_BLOCK)
        every_block = split_blocks(pad_to_multiple(w, block, block), block, block)
        blocks = every_block.at[rows, columns].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        blocks = jnp.where(mask.sum() <= size, blocks, jnp.nan) if is_traced else blocks
        return cls(blocks, rows.astype(jnp.int32), columns.astype(jnp.int32), None, (w.shape[0], w.shape[1]))

    @classmethod
    def from_scipy(
        cls,
        matrix: Any,
        *,
        block: int = 32,
        reorder: bool = True,
        capacity: int | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """A SciPy sparse matrix, with its rows reordered to make few, dense blocks. `fill` says how dense.

        Matmuls and `to_dense` undo the order, so they are those of the matrix as given.
        """
        from nybble.framework.sparsity import scipy_matrices

        check_block(block)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"A BlockSparse holds floating-point numbers, not {jnp.dtype(dtype)}.")
        matrix = scipy_matrices.checked(matrix, dtype)
        order = scipy_matrices.row_order(matrix, block) if reorder else None
        blocks, *places = scipy_matrices.blocks_of(matrix if order is None else matrix[order], block, dtype)
        spare = _capacity(capacity, len(blocks)) - len(blocks)
        rows, columns = (jnp.asarray(np.pad(each, (0, spare), constant_values=NO_BLOCK), jnp.int32) for each in places)
        blocks = jnp.asarray(np.pad(blocks, ((0, spare), (0, 0), (0, 0))))
        return cls(blocks, rows, columns, None if order is None else jnp.asarray(order, jnp.int32), matrix.shape)

    @classmethod
    def from_matrix_market(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Reads a `.mtx` file, which may be compressed with gzip or bzip2. The options are those of `from_scipy`."""
        from nybble.framework.sparsity import scipy_matrices

        return cls.from_scipy(scipy_matrices.read(path), **options)

    @property
    def block(self) -> int:
        return self.blocks.shape[-1]

    @property
    def capacity(self) -> int:
        return self.blocks.shape[-3]

    @property
    def grid(self) -> tuple[int, int]:
        """The shape, in blocks."""
        return -(-self.shape[0] // self.block), -(-self.shape[1] // self.block)

    @property
    def count(self) -> jax.Array:
        """The number of blocks that are kept."""
        return jnp.sum(self.rows != NO_BLOCK)

    @property
    def fill(self) -> jax.Array:
        """The share of the kept blocks' elements that are not zero."""
        fractions = jnp.where(self.rows != NO_BLOCK, jnp.mean(self.blocks != 0, (1, 2)), 0)
        return jnp.sum(fractions) / jnp.maximum(self.count, 1)

    def with_blocks(self, blocks: ArrayLike) -> Self:
        """Returns a matrix with the same pattern and other values."""
        if (blocks := jnp.asarray(blocks)).shape != self.blocks.shape:
            raise ValueError(f"This BlockSparse has blocks of shape {self.blocks.shape}, not {blocks.shape}.")
        return dataclasses.replace(self, blocks=blocks)

    def checked(self) -> Self:
        """Returns the matrix in JAX arrays, and raises if it was put together wrongly. Traced indices are trusted."""
        blocks, rows, columns = jnp.asarray(self.blocks), as_int32("rows", self.rows), as_int32("columns", self.columns)
        order = None if self.order is None else as_int32("order", self.order)
        if blocks.ndim != 3 or not rows.shape == columns.shape == blocks.shape[:1]:
            shapes = f"{blocks.shape}, {rows.shape} and {columns.shape}"
            raise ValueError(f"A BlockSparse has a block, a row and a column for each slot, not shapes {shapes}.")
        check_block(self.block)
        if (places := known_values([self.rows, self.columns])) is not None:
            kept = places.T[places[0] != NO_BLOCK]
            if (kept < 0).any() or (kept >= self.grid).any() or len(np.unique(kept, axis=0)) < len(kept):
                raise ValueError(f"Each slot of a BlockSparse must be spare, or have its own place within {self.grid}.")
        known = None if self.order is None else known_values(self.order)
        if known is not None and not np.array_equal(np.sort(known), np.arange(self.shape[0])):
            raise ValueError(f"The order of a BlockSparse must be a permutation of its {self.shape[0]} rows.")
        return dataclasses.replace(self, blocks=blocks, rows=rows, columns=columns, order=order)

    def to_dense(self) -> jax.Array:
        self.checked()
        blank = jnp.zeros((*self.grid, self.block, self.block), self.blocks.dtype)
        w = join_blocks(blank.at[self.rows, self.columns].set(self.blocks, mode="drop", wrap_negative_indices=False))
        w = w[: self.shape[0], : self.shape[1]]
        return w if self.order is None else w[jnp.argsort(self.order)]

    def __str__(self) -> str:
        (k, n), total = self.shape, self.grid[0] * self.grid[1]
        return f"{k} × {n} in {self.count} of {total} blocks of {self.block}, which are {self.fill:.1%} full"


def _block_of(w: jax.Array, mask: jax.Array | np.ndarray, block: int | None) -> int:
    if not jnp.issubdtype(w.dtype, jnp.floating) or mask.dtype != bool:
        raise TypeError(f"from_dense takes a floating-point w and a boolean mask, not {w.dtype} and {mask.dtype}.")
    if w.ndim != 2 or mask.ndim != 2 or not w.size or not mask.size:
        raise ValueError(f"from_dense takes two non-empty matrices, not shapes {w.shape} and {mask.shape}.")
    if block is None:
        block = len(w) // len(mask)
        if w.shape != (block * len(mask), block * mask.shape[1]):
            raise ValueError(
                f"A block_mask of {mask.shape} does not cut {w.shape} into squares. If its last blocks hang over the "
                "edge, give their side as block."
            )
    check_block(block)
    if mask.shape != (grid := tuple(-(-side // block) for side in w.shape)):
        raise ValueError(f"A matrix of {w.shape} has {grid} blocks of {block}, but block_mask is {mask.shape}.")
    return block


def _capacity(capacity: int | None, kept: int) -> int:
    if capacity is None:
        return max(kept, 1)
    if capacity < max(kept, 1):
        raise ValueError(f"The capacity must be positive and hold the {kept} kept blocks, unlike {capacity}.")
    return capacity
