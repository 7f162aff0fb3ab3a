"""Prune and grow, after BLaST: which blocks of a weight to keep as training makes it sparser."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def cubic_sparsity(step: ArrayLike, start: int, end: int, final: float) -> jax.Array:
    """Returns the scheduled sparsity, which is zero until `start` and `final` from `end` on.

    Most blocks are pruned early, while the remaining ones can still make up for them.
    """
    remaining = jnp.clip(jnp.subtract(end, step) / max(end - start, 1), 0, 1)
    return final * (1 - remaining**3)


def blocks_to_keep(total: int, sparsity: ArrayLike) -> jax.Array:
    return jnp.maximum(jnp.round(total * jnp.subtract(1, sparsity)), 1).astype(jnp.int32)


def prune_and_grow(
    mask: jax.Array, weights: jax.Array, gradients: jax.Array, sparsity: ArrayLike, regrow: ArrayLike
) -> jax.Array:
    """Returns the next mask, given the norm of each block of the weight and of its dense gradient.

    The heaviest blocks of `mask` are kept. A fraction `regrow` of the new mask is then chosen from all other blocks, by
    the norm of their gradient. Ties go to the earlier block.
    """
    count = blocks_to_keep(mask.size, sparsity)
    by_weight = jnp.minimum(count - jnp.round(regrow * count).astype(jnp.int32), jnp.sum(mask))
    heaviest = _largest(weights, mask, by_weight)
    return heaviest | _largest(gradients, ~heaviest, count - by_weight)


def _largest(norms: jax.Array, eligible: jax.Array, count: jax.Array) -> jax.Array:
    ranks = jnp.argsort(jnp.lexsort((-norms.ravel(), ~eligible.ravel())))
    return ranks.reshape(norms.shape) < count
