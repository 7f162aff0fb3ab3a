"""Converts between a whole block mask and a device's shard of a weight, which need not hold whole blocks.

A kernel is [K, N] or, with parts that share the mask, [K, parts, N]. `sides` has what splits each of its axes.
"""

import math

import jax
import jax.numpy as jnp

from nybble.parallel.axis import Axis


def spread(mask: jax.Array, block: int, sides: tuple[Axis, ...]) -> jax.Array:
    """Expands a block mask to a mask of each element of this device's shard."""
    for side in (0, -1):
        mask = sides[side].local_slice(jnp.repeat(mask, block, side), side)
    return mask[:, None] if len(sides) == 3 else mask


def block_norms(piece: jax.Array, block: int, sides: tuple[Axis, ...]) -> jax.Array:
    """Returns the Frobenius norm of every block, on every device. Only sums of squares are communicated."""
    runs = [math.gcd(piece.shape[side], block) for side in (0, -1)]
    sums = _sum_cells(jnp.square(piece.astype(jnp.float32)), *runs)
    sums = sides[-1].gather(sides[0].gather(sums, 0), 1)
    sums = _sum_cells(sums, *(block // run for run in runs))
    return jnp.sqrt(sides[1].sum(sums) if len(sides) == 3 else sums)


def _sum_cells(x: jax.Array, height: int, width: int) -> jax.Array:
    return x.reshape(len(x) // height, -1, x.shape[-1] // width, width).sum((1, 3))
