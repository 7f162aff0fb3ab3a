"""From the tensor core's products to scores: the tokens' scales, the soft cap and the mask."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from nybble.pallas_kernels.attention.blackwell.stages import Side
from nybble.pallas_kernels.attention.call import Call
from nybble.pallas_kernels.attention.registers import ROW_PER_THREAD
from nybble.pallas_kernels.attention.softmax import Logits, RowMask
from nybble.pallas_kernels.attention.token_metadata import TokenMetadata

_PIECE = 32  # Masking more columns at a time, with their scales and ids, would spill.


def squashed(call: Call, products: jax.Array, rows: TokenMetadata, columns: TokenMetadata) -> jax.Array:
    """Returns scores whose product with `Logits.scale` is the logits."""
    if "scale" in rows.names:
        products *= ROW_PER_THREAD.along_columns(columns.read("scale", ROW_PER_THREAD.load_columns), products.shape)
        products = ROW_PER_THREAD.scale_rows(products, rows.read("scale", ROW_PER_THREAD.load_rows))
    return Logits(call).squash(products)


def masked(
    call: Call, products: jax.Array, rows: Side, columns: Side, mask: RowMask, is_clear: jax.Array, start: jax.Array
) -> jax.Array:
    """The same, with minus infinity where a row may not see a column. The first column's index is `start`."""

    def piece(first: int) -> jax.Array:
        metadata = columns.metadata.of_tokens(pl.ds(first, _PIECE))
        scores = squashed(call, products[:, first : first + _PIECE], rows.metadata, metadata)
        return mask.apply(scores, is_clear, start + first, metadata.find("id"))

    return jnp.concatenate([piece(first) for first in range(0, products.shape[1], _PIECE)], 1)
