"""What the kernels need of each token's decay and beta. XLA computes it, since it is a few numbers for each head."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import MATRIX, WARPGROUP_ROWS, Ref

CHUNK = WARPGROUP_ROWS
SQUARE = CHUNK, CHUNK

FIELDS = 6
KEPT, LEFT, COARSE, FINE, ROOT, SIGNED_ROOT = range(FIELDS)
"""The rows of a chunk's table.

`KEPT` is the decay from the chunk's start to each token, and `LEFT` that from each token to its end. `COARSE` + `FINE`
is log2 of `KEPT`, in two parts whose running sums are exact, so that a weak decay survives a strong one before it.
`ROOT` * `SIGNED_ROOT` is beta.
"""

_FORGETTING = -1024.0
"""A log2 of a decay that is exactly zero, and that is finite, so that sums of it can be subtracted."""
_SMALLEST_BETA = 2.0**-24
"""The gradient of beta is found by dividing by it, so a smaller one is raised to this."""


class Sums(NamedTuple):
    """What the backward pass finds for each token. In memory they are the rows of [batch, heads, chunks, 5, 64]."""

    of_queries: Ref
    """q . dq"""
    of_keys: Ref
    """k . dk where the key reads the state, less k . dk where it writes it."""
    of_writes: Ref
    """The part of the latter that is due to later chunks."""
    of_state: Ref
    """Over a chunk, these add up to the sum of S * dS_next."""
    of_corrections: Ref
    """N . dv"""


def tabulate(g: jax.Array, beta: jax.Array) -> jax.Array:
    """Returns float32[batch, heads, chunks, FIELDS, CHUNK], given [batch, seq, heads] of whole chunks."""
    g, beta = (x.mT.reshape(len(x), x.shape[2], -1, CHUNK) for x in (g, beta))
    logs = jnp.maximum(g * math.log2(math.e), _FORGETTING)
    rounded = jnp.round(16 * logs) / 16
    coarse, fine = _running_sums(rounded), _running_sums(jnp.round(2.0**22 * (logs - rounded)) / 2.0**22)
    left = jnp.exp2((coarse[..., -1:] - coarse) + (fine[..., -1:] - fine))
    # M's diagonal is beta in bfloat16. Left as an error of M alone, that rounding would count twice in beta's gradient.
    beta = jax.lax.reduce_precision(beta, exponent_bits=8, mantissa_bits=7)
    root = jnp.sqrt(jnp.maximum(jnp.abs(beta), _SMALLEST_BETA))
    return jnp.stack([jnp.exp2(coarse + fine), left, coarse, fine, root, jnp.where(beta < 0, -root, root)], 3)


def gradients(table: jax.Array, sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of g and beta, as [batch, seq, heads].

    Adding to one running sum of g is like scaling that token's query and its key as a reader up, and its key as a
    writer down. The last running sum also scales the next state.
    """
    found, of_chunk = Sums(*jnp.unstack(sums, axis=3)), table[..., KEPT, -1:]
    of_end = jnp.sum(found.of_writes + of_chunk * found.of_state, -1, keepdims=True)
    dg = _running_sums(found.of_queries + found.of_keys, reverse=True) + of_end
    forgets = jnp.diff(table[..., COARSE, :], axis=-1, prepend=0) <= _FORGETTING
    dg, dbeta = jnp.where(forgets, 0, dg), found.of_corrections / table[..., ROOT, :] ** 4
    return jax.lax.collapse(dg, 2).mT, jax.lax.collapse(dbeta, 2).mT


def _running_sums(x: jax.Array, reverse: bool = False) -> jax.Array:
    return jax.lax.cumsum(x, x.ndim - 1, reverse)


def by_row(table: Ref, field: int, columns: int = CHUNK) -> jax.Array:
    """In a kernel, spreads a field over a matrix that has a row for each token."""
    return mosaic.along_rows(mosaic.load_rows(table.at[field]), (CHUNK, columns))


def by_column(table: Ref, field: int) -> jax.Array:
    return mosaic.along_columns(mosaic.load_columns(table.at[field]), SQUARE)


def indices() -> tuple[jax.Array, jax.Array]:
    row, column = (plgpu.broadcasted_iota(jnp.int32, SQUARE, axis, layout=MATRIX) for axis in range(2))
    return row, column


def decays(table: Ref) -> jax.Array:
    """In a kernel, returns D on and below the diagonal. What lies above must be replaced, as it may be infinite."""
    coarse, fine = (by_row(table, field) - by_column(table, field) for field in (COARSE, FINE))
    return jnp.exp2(coarse + fine)
