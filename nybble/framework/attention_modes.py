"""Attention's precisions: how Q, K, V and the softmax's weights P are rounded.

No scale is shared between a token and a later one or another document, so none can leak:

- Q is scaled token by token, and so is K in the 4-bit modes.
- P and V, and K in the 8-bit modes, are scaled within fixed blocks of 128 keys. So they stay unrounded in the blocks on
  the diagonal, and in any block that holds a document's boundary. The 8-bit modes round nothing there, not even Q.

A block's weights are taken relative to their own maximum, not to a running one, so no result depends on the order or
the size of a kernel's tiles.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nybble.framework import floats, hadamard, scales
from nybble.framework.arguments import look_up
from nybble.framework.encoding import round_trip
from nybble.framework.formats import FORMATS, Format
from nybble.framework.masks import Segments
from nybble.framework.padding import join_last_axes, split_last_axis
from nybble.framework.scales import Scale

BLOCK = 128
ROTATION = 64
"""Before Q and K become integers, each run of this many elements of a head takes a fixed Hadamard rotation."""


@dataclasses.dataclass(frozen=True)
class Mode:
    name: str
    heads: Format | None = None
    """The format that Q and K are rounded to in every block, token by token."""
    codes: DTypeLike | None = None
    """The 8-bit type in which Q and K are multiplied, in just the blocks where P and V are rounded."""
    values: Format | None = None
    """The format of P and V, which are quantised along the keys."""
    attn_qat: bool = False
    """Whether dV takes the rounded P, and the softmax's gradient a second output computed from the unrounded P."""


_FP8, _FP4 = FORMATS["fp8_per_token"], FORMATS["nvfp4_per_token"]
MODES = {
    mode.name: mode
    for mode in (
        Mode("bf16"),
        # MXFP8, once folded, has exactly the codes of FP8 under one power-of-two scale.
        Mode("mxfp8", codes=jnp.float8_e4m3fn, values=_FP8),
        Mode("int8", codes=jnp.int8, values=_FP8),
        Mode("nvfp4", heads=_FP4, values=_FP8, attn_qat=True),
        Mode("nvfp4_full", heads=_FP4, values=_FP4, attn_qat=True),
    )
}


def get_mode(name: str) -> Mode:
    return look_up("attention precision", name, MODES)


def round_heads(x: jax.Array, format: Format) -> jax.Array:
    """Rounds Q or K, [..., size]. The outer scales are powers of two, so bfloat16 holds the results exactly."""
    return round_trip(floats.as_stored(x), format).astype(jnp.bfloat16)


def code_scale(dtype: DTypeLike, largest: jax.Array) -> Scale:
    """Returns the scale of 8-bit codes: a power of two for E4M3, and for INT8 the one that makes `largest` 127."""
    if dtype != jnp.int8:
        return scales.float_scale(_FP8, largest)
    decode = jnp.maximum(largest * (1 / 127), floats.SMALLEST_NORMAL)
    return Scale(floats.divide(1, decode), jnp.where(largest <= floats.LARGEST, decode, jnp.nan))


def encode_heads(x: jax.Array, dtype: DTypeLike, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Quantises Q or K, [batch, seq, heads, size], with a scale for each head and each run of so many `tokens`.

    Returns the codes, and the scales as [batch, heads, runs].
    """
    x = floats.as_stored(x)
    x = hadamard.rotate(x, ROTATION) if dtype == jnp.int8 else x
    runs = x.astype(jnp.float32).reshape(len(x), -1, tokens, *x.shape[2:])
    scale = code_scale(dtype, jnp.max(jnp.abs(runs), (2, 4), keepdims=True))
    codes = jnp.round(runs * scale.encode) if dtype == jnp.int8 else runs * scale.encode
    return codes.astype(dtype).reshape(x.shape), scale.decode[:, :, 0, :, 0].mT


def round_values(v: jax.Array, format: Format) -> jax.Array:
    """Rounds V, [batch, seq, heads, size], whose length must be a multiple of `BLOCK`.

    Block scales run along the keys, and each head has one outer scale for every `BLOCK` keys.
    """
    batch, length, heads, size = v.shape
    tiles = floats.as_stored(v).reshape(batch, length // BLOCK, BLOCK, heads, size).transpose(0, 1, 3, 4, 2)
    rounded = round_trip(join_last_axes(tiles), format).reshape(tiles.shape)
    return rounded.transpose(0, 1, 4, 2, 3).reshape(v.shape).astype(jnp.bfloat16)


def round_weights(p: jax.Array, format: Format) -> jax.Array:
    """Rounds the attention weights P, [..., keys]. The largest weight of each block is kept exactly."""
    blocks = split_last_axis(p, BLOCK)
    largest = jnp.max(blocks, -1, keepdims=True)
    ratios = blocks / jnp.where(largest > 0, largest, 1)
    return join_last_axes(round_trip(ratios * format.reach, format) * (largest / format.reach))


def is_off_diagonal[T: (jax.Array, np.ndarray)](blocks_ahead: T, offset: int) -> T:
    """Whether a block of queries shares no position with the block of keys whose index is `blocks_ahead` greater.

    The first query's position is `offset`. Unless that is a multiple of `BLOCK`, the queries straddle two blocks.
    """
    return (blocks_ahead != offset // BLOCK) & (blocks_ahead != -(-offset // BLOCK))


def whole_blocks(shape: tuple[int, ...], segments: Segments | None) -> jax.Array:
    """Marks the blocks of keys that hold no document boundary, as bool[batch, blocks]. `shape` is [batch, seq]."""
    ids = split_last_axis(jnp.zeros(shape, jnp.int32) if segments is None else segments.keys, BLOCK)
    return ids.min(-1) == ids.max(-1)
