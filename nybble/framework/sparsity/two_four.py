"""2:4 sparsity: of every four neighbours along a matmul's contracted axis, two are zero."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nybble.framework.padding import join_last_axes, split_last_axis
from nybble.framework.sparsity.block_sparse import join_blocks, split_blocks

GROUP = 4


def _transposable_patterns() -> np.ndarray:
    """Returns bool[90, 4, 4]: all patterns that keep two in every row and two in every column."""
    rows = [row for row in itertools.product((False, True), repeat=GROUP) if sum(row) == 2]
    patterns = np.array(list(itertools.product(rows, repeat=GROUP)))
    return patterns[(patterns.sum(1) == 2).all(1)]


def transposable_mask(w: jax.Array) -> jax.Array:
    """Returns a 2:4 mask of w[K, ..., N] that also serves w.T. Each 4 x 4 tile keeps its largest sum of magnitudes."""
    patterns, tiles = _transposable_patterns(), split_blocks(jnp.abs(lax.collapse(w, 1)), GROUP, GROUP)
    kept = jnp.einsum("ijkl,pkl->ijp", tiles, patterns.astype(np.float32), precision=lax.Precision.HIGHEST)
    return join_blocks(jnp.asarray(patterns)[jnp.argmax(kept, -1)]).reshape(w.shape)


def sample(x: jax.Array, uniform: jax.Array) -> jax.Array:
    """Keeps at most two of every four along the last axis, as an unbiased estimate of x with the least variance.

    Each element is kept with a probability in proportion to its magnitude, capped at 1. `uniform` has a number u in (0,
    1) for each group of four. With the probabilities laid end to end, u and u + 1 fall on the two elements that stay.
    """
    fours = split_last_axis(x.astype(jnp.float32), GROUP)
    sizes = jnp.abs(fours) / 4  # Dividing by 4 keeps their sum from overflowing.
    is_largest = jnp.argmax(sizes, -1, keepdims=True) == jnp.arange(GROUP)
    largest, rest = (jnp.sum(jnp.where(which, sizes, 0), -1, keepdims=True) for which in (is_largest, ~is_largest))
    is_sure = is_largest & (largest >= rest)
    unit = jnp.minimum((largest + rest) / 2, rest)
    odds = jnp.where(is_sure, 1, jnp.where(unit > 0, sizes / unit, 0))
    passed = jnp.clip(jnp.ceil(jnp.cumsum(odds, -1) - uniform[..., None]), 0, 2)
    stays = jnp.diff(passed, prepend=0) > 0
    sampled = jnp.where(is_sure, fours, jnp.where(stays, jnp.copysign(4 * unit, fours), 0))
    sampled = jnp.where(jnp.isfinite(largest + rest), sampled, fours)
    return join_last_axes(sampled)[..., : x.shape[-1]].astype(x.dtype)
