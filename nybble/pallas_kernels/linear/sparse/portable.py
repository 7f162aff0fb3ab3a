"""The block-sparse GEMMs of the portable backends: dense GEMMs, with zeros for the pruned blocks.

Gathering the tokens' inputs for each kept block would move more bytes than the dense GEMM costs. Only a matrix that has
slots for very few of its blocks is multiplied block by block, as the reference does.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework.sparsity.block_sparse import join_blocks, split_blocks
from nybble.pallas_kernels.gemm import portable
from nybble.pallas_kernels.linear.sparse import reference
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.operand import Operand

_MOST_BLOCKS_PER_SLOT = 32


def suits(pattern: Pattern) -> bool:
    return pattern.grid[0] * pattern.grid[1] <= _MOST_BLOCKS_PER_SLOT * pattern.capacity


def whole_matrix(blocks: jax.Array, pattern: Pattern) -> jax.Array:
    """Returns w[K, N], given the blocks in its pattern's slots."""
    return join_blocks(_on_grid(blocks, pattern))


def by_weight(a: Operand, b: Weight, rows: int, dtype: DTypeLike) -> jax.Array:
    """`b` must be held in place."""
    pattern, w = b.pattern, b.operand
    mask = _on_grid(pattern.is_kept, pattern).repeat(pattern.block, 0).repeat(pattern.width, 1)
    mask = mask if w.k_first else mask.T
    kept = jnp.where(mask, w.data[: len(mask), : mask.shape[1]], jnp.zeros((), w.data.dtype))
    return portable.gemm(a, dataclasses.replace(w, data=kept), (rows, pattern.grid[1] * pattern.width), dtype)


def kept_blocks(a: Operand, b: Operand, pattern: Pattern, dtype: DTypeLike) -> jax.Array:
    if not suits(pattern):
        of_a, of_b = (
            None if x.row_scales is None else x.row_scales.reshape(-1, size)[index]
            for x, size, index in ((a, pattern.block, pattern.rows), (b, pattern.width, pattern.columns))
        )
        blocks = portable.scaled(reference.kept_blocks(a, b, pattern, jnp.float32), of_a, of_b)
        return jnp.where(pattern.is_kept[:, None, None], blocks, 0).astype(dtype)
    whole = portable.gemm(a, b, (pattern.grid[0] * pattern.block, pattern.grid[1] * pattern.width), dtype)
    places = split_blocks(whole, pattern.block, pattern.width).at[pattern.rows, pattern.columns]
    return places.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _on_grid(of_slots: jax.Array, pattern: Pattern) -> jax.Array:
    places = jnp.zeros_like(of_slots, shape=(*pattern.grid, *of_slots.shape[1:])).at[pattern.rows, pattern.columns]
    return places.set(of_slots, mode="drop", wrap_negative_indices=False)
