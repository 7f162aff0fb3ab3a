"""Block scales as Blackwell's tensor cores read them.

A tile holds four scales of each of 128 rows, in 32 lines of 16 bytes. Row r's four are a word, the (r // 32)-th of line
r % 32. A matrix of scales is [rows / 128, blocks / 4, 32, 16].
"""

import jax
import jax.numpy as jnp

ROWS, PER_WORD, LINES = 128, 4, 32
TILE = LINES, ROWS // LINES * PER_WORD


def shape(rows: int, blocks: int) -> tuple[int, ...]:
    return rows // ROWS, blocks // PER_WORD, *TILE


def tile(scales: jax.Array) -> jax.Array:
    """Rearranges scales of [..., rows, blocks], which must fill whole tiles, into this layout."""
    *leading, rows, blocks = scales.shape
    parts = scales.reshape(*leading, rows // ROWS, ROWS // LINES, LINES, blocks // PER_WORD, PER_WORD)
    return parts.swapaxes(-4, -2).reshape(*leading, *shape(rows, blocks))


def untile(tiles: jax.Array) -> jax.Array:
    """Undoes `tile`."""
    *leading, across, along, _, _ = tiles.shape
    parts = tiles.reshape(*leading, across, along, LINES, ROWS // LINES, PER_WORD)
    return parts.swapaxes(-4, -2).reshape(*leading, across * ROWS, along * PER_WORD)


def apply(codes: jax.Array, tiles: jax.Array) -> jax.Array:
    """Returns codes[..., rows, K] times their scales, which is exact in bfloat16."""
    scales = untile(tiles.astype(jnp.float32))
    return (codes.astype(jnp.float32) * scales.repeat(codes.shape[-1] // scales.shape[-1], -1)).astype(jnp.bfloat16)


def word_in_tile(row: jax.Array) -> jax.Array:
    """Where a row's word lies among its tile's 128."""
    return (row & (LINES - 1)) * (ROWS // LINES) + ((row & (ROWS - 1)) >> 5)
