"""Q and K as Blackwell's tensor cores multiply them, and V's 8-bit codes. XLA does the quantising."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework import attention_modes, encoding, floats
from nybble.framework.attention_modes import BLOCK
from nybble.framework.formats import E4M3, FORMATS, Format
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels.attention.call import Codes
from nybble.pallas_kernels.quantize import scale_tiles

_MX_BLOCK = FORMATS["mxfp8"].block or 0


class Factor(NamedTuple):
    """One side of the scores' matmul. Its values are `data` times both kinds of scale."""

    data: jax.Array
    """[batch, seq, heads, size]."""
    block_scales: jax.Array | None = None
    """The bytes of the scales that the tensor core applies, as uint8[batch, heads, seq, blocks]."""
    token_scales: jax.Array | None = None
    """float32[batch, heads, seq], which multiply the scores in registers."""

    @classmethod
    def in_nvfp4(cls, x: jax.Array, format: Format) -> "Factor":
        """Quantises `x`. Heads are padded to a power of two, so that a row of codes is one run of the swizzle."""
        padded = pad_to_multiple(floats.as_stored(x), 1 << (x.shape[3] - 1).bit_length())
        codes, block_scales, token_scales = encoding.encode(padded, format)
        assert block_scales is not None and token_scales is not None
        block_scales = block_scales.astype(E4M3.dtype).view(jnp.uint8).swapaxes(1, 2)
        return cls(codes.astype(format.element.dtype), block_scales, token_scales.mT)

    @classmethod
    def in_8_bits(cls, x: jax.Array, dtype: jax.typing.DTypeLike, tokens: int) -> "Factor":
        """Quantises `x` with a scale for each run of so many `tokens`.

        E4M3 becomes MXFP8 whose blocks share their token's scale. Mosaic multiplies four blocks at a time, so a head is
        padded to that. INT8 codes are held exactly in bfloat16, since sm_103 has no `tcgen05` instruction for integers.
        """
        codes, scales = attention_modes.encode_heads(x, dtype, tokens)
        scales = jnp.repeat(scales, tokens, 2)
        if dtype == jnp.int8:
            return cls(codes.astype(jnp.bfloat16), None, scales)
        codes = pad_to_multiple(codes, scale_tiles.PER_WORD * _MX_BLOCK)
        fields = floats.exponent_field(scales).astype(jnp.uint8)
        return cls(codes, jnp.repeat(fields[..., None], codes.shape[3] // _MX_BLOCK, 3))

    @property
    def is_plain(self) -> bool:
        return self.block_scales is None and self.token_scales is None

    def tiled_scales(self, tokens: int) -> jax.Array | None:
        """Returns a row of `scale_tiles` for each run of so many `tokens`, by sequence, head and run."""
        if self.block_scales is None:
            return None
        runs = self.block_scales.reshape(-1, tokens, self.block_scales.shape[3])
        tiles = scale_tiles.tile(pad_to_multiple(runs, scale_tiles.ROWS, 1))[:, 0]
        return tiles.view(jnp.float8_e8m0fnu if self.data.dtype == E4M3.dtype else E4M3.dtype)


def encode_values(v: jax.Array) -> Codes:
    """Quantises V to E4M3 codes of the same shape, and scales of [batch, heads, blocks].

    A NaN lives in the codes and not in the scale, which would carry it over to the blocks that follow.
    """
    blocks = floats.as_stored(v).reshape(len(v), -1, BLOCK, *v.shape[2:]).astype(jnp.float32)
    largest = floats.largest_magnitude(blocks, (2, 4))[:, :, None, :, None]
    scale, finite = attention_modes.code_scale(E4M3.dtype, largest), largest <= floats.LARGEST
    codes = (blocks * jnp.where(finite, scale.encode, jnp.nan)).astype(E4M3.dtype)
    scales = jnp.where(finite & (largest > 0), scale.decode, floats.SMALLEST_NORMAL)
    return Codes(codes.reshape(v.shape), scales[:, :, 0, :, 0].mT)
