"""`nybble.block_sparse_matmul`. Tokens may be sharded; sharded blocks are gathered."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nybble.framework.padding import pad_to_multiple
from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.sparsity.block_sparse import BlockSparse
from nybble.pallas_kernels.linear.sparse.pattern import Pattern
from nybble.parallel.matmul import MatmulOptions, check_operands, split_matmul
from nybble.parallel.regions import gather
from nybble.parallel.structure import Compact


def block_sparse_matmul(
    x: ArrayLike,
    w: BlockSparse,
    recipe: str | Recipe,
    key: jax.Array | None = None,
    *,
    backend: str = "auto",
) -> jax.Array:
    """x[..., K] @ w, quantised as `nybble.matmul` would quantise it with `w.to_dense()`.

    All three matmuls compute only the kept blocks, and the gradient of `w.blocks` is zero in spare slots.
    """
    if not isinstance(w, BlockSparse):
        raise TypeError(f"block_sparse_matmul takes a BlockSparse, not {type(w).__name__}. See BlockSparse.from_dense.")
    x, w = jnp.asarray(x), jax.tree.map(gather, w.checked())
    check_operands("block_sparse_matmul", x, w.blocks, w.shape)
    if not x.size:
        return jnp.zeros((*x.shape[:-1], w.shape[1]), jnp.result_type(x, w.blocks))
    x = pad_to_multiple(x if w.order is None else x[..., w.order], w.block)
    structure = Compact(Pattern(w.rows, w.columns, w.grid, w.block))
    return split_matmul(x, w.blocks, MatmulOptions(get_recipe(recipe), backend, structure=structure), key)[0][
        ..., : w.shape[1]
    ]
