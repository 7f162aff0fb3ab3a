"""2:4 sparsity: of every four neighbours along a product's depth, two are zero."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nybble.framework.padding import join_last_axes, split_last_axis
from nybble.framework.sparsity.block_sparse import join_blocks, split_blocks

GROUP = 4


def _transposable_patterns() -> np.ndarray:
    """bool[90, 4, 4]: two in every row and in every column."""
    rows = [row for row in itertools.product((False, True), repeat=GROUP) if sum(row) == 2]
    patterns = np.array(list(itertools.product(rows, repeat=GROUP)))
    return patterns[(patterns.sum(1) == 2).all(1)]


def transposable_mask(w: jax.Array) -> jax.Array:
    """For each 4 x 4 tile of w[K, ..., N], the pattern that keeps the largest sum of magnitudes. It serves w.T too."""
    patterns, tiles = _transposable_patterns(), split_blocks(jnp.abs(lax.collapse(w, 1)), GROUP, GROUP)
    kept = jnp.einsum("ijkl,pkl->ijp", tiles, patterns.astype(np.float32), precision=lax.Precision.HIGHEST)
    return join_blocks(jnp.asarray(patterns)[jnp.argmax(kept, -1)]).reshape(w.shape)


def sample(x: jax.Array, uniform: jax.Array) -> jax.Array:
    """Keeps at most two of every four along the last axis, scaled so that the mean is x and the variance is least.

    That takes odds in proportion to magnitude, as far as a probability goes. `uniform` has a number in (0, 1) for each
    four: with the probabilities laid end to end, it and it plus one fall on the two that stay.
    """
    fours = split_last_axis(x.astype(jnp.float32), GROUP)
    sizes = jnp.abs(fours) / 4  # So that their sum cannot overflow.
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
