"""`QTensor`, a quantised array in the bytes that hardware reads, and `quantize`, which makes one."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from nybble.framework import floats, noise, scales
from nybble.framework.encoding import Encoded, encode
from nybble.framework.formats import Format, get_format
from nybble.framework.padding import join_last_axes, split_last_axis

_FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4_SIGN = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QTensor:
    """Codes and scales, stored with the quantised axis last and padded to whole blocks."""

    codes: jax.Array
    """FP8, or uint8 with two FP4 codes in each byte, the even element in the low half."""
    scales: jax.Array | None
    """One per block, in E8M0, E4M3 or float32. A square tile's scale is repeated on each of its rows."""
    tensor_scale: jax.Array | None
    format: Format = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    """Where the quantised axis belongs, counted from the end."""
    length: int = dataclasses.field(metadata={"static": True})
    """The size of that axis without padding."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.codes.shape[:-1])
        shape.insert(self.codes.ndim + self.axis, self.length)
        return tuple(shape)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    @jax.jit
    def dequantize(self) -> jax.Array:
        """Returns the values that the codes stand for, in float32."""
        values = _unpack_fp4(self.codes) if self.format.element.bits == 4 else self.codes.astype(jnp.float32)
        # A tensor scale has leading axes under vmap, and in a format with one per row.
        scale = jnp.float32(1) if self.tensor_scale is None else self.tensor_scale
        scale = lax.expand_dims(scale, range(scale.ndim, values.ndim))
        if self.format.block is None or self.scales is None:
            values *= scale
        else:
            blocks = split_last_axis(values, self.format.block)
            if self.format.is_microscaled:
                blocks = _apply_e8m0(blocks * scale[..., None], self.scales[..., None])
            else:
                blocks *= (self.scales.astype(jnp.float32) * scale)[..., None]
            values = join_last_axes(blocks)
        return jnp.moveaxis(values[..., : self.length], -1, self.axis)


def quantize(x: ArrayLike, format: str | Format, axis: int = -1, *, key: jax.Array | None = None) -> QTensor:
    """Quantises `x` in blocks along `axis`, to nearest or, given a `key`, stochastically.

    A square format's tiles also span the last of the other axes.
    """
    x, format = jnp.asarray(x), get_format(format)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"quantize takes a floating-point array, not {x.dtype}.")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"An array of shape {x.shape} has no axis {axis}.")
    if format.square and x.ndim < 2:
        raise ValueError(f"A format with square tiles needs two axes, but the shape is {x.shape}.")
    return _quantize(x, key, format, axis % x.ndim - x.ndim)


@functools.partial(jax.jit, static_argnames=("format", "axis"))
def _quantize(x: jax.Array, key: jax.Array | None, format: Format, axis: int) -> QTensor:
    x = jnp.moveaxis(floats.as_stored(lax.stop_gradient(x)), axis, -1)
    dither = None
    if (seed := noise.seed_from_key(key)) is not None:
        rows = jnp.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1)
        dither = noise.uniform(noise.row_seeds(seed, rows), jnp.arange(x.shape[-1]))
    encoded = encode(x, format, dither)
    return QTensor(*pack(encoded, format), encoded.tensor_scale, format, axis, x.shape[-1])


def pack(encoded: Encoded, format: Format) -> tuple[jax.Array, jax.Array | None]:
    """Returns the codes and block scales in the dtypes and layout of a QTensor."""
    codes, block_scales, _ = encoded
    codes = _pack_fp4(codes) if format.element.bits == 4 else codes.astype(format.element.dtype)
    if block_scales is not None and format.is_microscaled:
        block_scales = floats.exponent_field(block_scales).astype(jnp.uint8).view(jnp.float8_e8m0fnu)
    elif block_scales is not None and format.is_two_level:
        block_scales = block_scales.astype(jnp.float8_e4m3fn)
    return codes, block_scales


def _pack_fp4(values: jax.Array) -> jax.Array:
    codes = jnp.sum(jnp.abs(values)[..., None] >= _FP4_MAGNITUDES[1:], -1) + _FP4_SIGN * jnp.signbit(values)
    pairs = split_last_axis(codes.astype(jnp.uint8), 2)
    return pairs[..., 0] | (pairs[..., 1] << 4)


def _unpack_fp4(packed: jax.Array) -> jax.Array:
    codes = join_last_axes(jnp.stack([packed & 0xF, packed >> 4], -1))
    return jnp.asarray(np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]))[codes]


def _apply_e8m0(values: jax.Array, scale: jax.Array) -> jax.Array:
    field = scale.view(jnp.uint8).astype(jnp.int32)
    # 2^-127 is subnormal, so that scale is applied in two steps.
    values = jnp.where(field == 0, values / 2, values) * floats.from_exponent_field(jnp.maximum(field, 1))
    return jnp.where(field == scales.E8M0_NAN, jnp.nan, values)
