"""The block-sparse GEMMs in pure JAX, one kept block after another."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.pallas_kernels.gemm.reference import product, values, with_row_scales, with_tensor_scales
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.operand import Operand


def by_weight(a: Operand, b: Weight, dtype: DTypeLike) -> jax.Array:
    pattern, left, right = b.pattern, values(a), values(b.operand)

    def add(slot: jax.Array, total: jax.Array) -> jax.Array:
        inputs = lax.dynamic_slice_in_dim(left, pattern.rows[slot] * pattern.block, pattern.block, 1)
        block = lax.dynamic_slice(right, (b.first_rows[slot], b.first_ks[slot]), (pattern.width, pattern.block))
        return total.at[pattern.columns[slot]].add(product(inputs, block))

    total = _fold(pattern, add, jnp.zeros_like(left, jnp.float32, shape=(pattern.grid[1], a.rows, pattern.width)))
    total = total.swapaxes(0, 1).reshape(a.rows, -1)
    return with_row_scales(with_tensor_scales(total, a.tensor_scale, b.operand.tensor_scale), a, 0).astype(dtype)


def kept_blocks(a: Operand, b: Operand, pattern: Pattern, dtype: DTypeLike) -> jax.Array:
    left, right = values(a), values(b)

    def put(slot: jax.Array, blocks: jax.Array) -> jax.Array:
        inputs = lax.dynamic_slice_in_dim(left, pattern.rows[slot] * pattern.block, pattern.block)
        outputs = lax.dynamic_slice_in_dim(right, pattern.columns[slot] * pattern.width, pattern.width)
        return blocks.at[slot].set(with_tensor_scales(product(inputs, outputs), a.tensor_scale, b.tensor_scale))

    shape = pattern.capacity, pattern.block, pattern.width
    return _fold(pattern, put, jnp.zeros_like(left, jnp.float32, shape=shape)).astype(dtype)


def _fold(pattern: Pattern, body: Callable[[jax.Array, jax.Array], jax.Array], carry: jax.Array) -> jax.Array:
    """Folds `body(slot, carry)` over the slots that hold a kept block."""
    (slots,) = jnp.nonzero(pattern.is_kept, size=pattern.capacity)
    return lax.fori_loop(0, jnp.sum(pattern.is_kept), lambda index, carry: body(slots[index], carry), carry)
