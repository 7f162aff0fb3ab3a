"""The keys and values of earlier tokens, for generating one token at a time."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from nybble.framework.masks import visible
from nybble.pallas_kernels.attention.call import Call


class KeyValueCache(nnx.Module):
    """Attention over it is XLA's, in float32, whatever the layer's precision."""

    def __init__(self, batch: int, length: int, heads: int, sizes: tuple[int, int], dtype: DTypeLike) -> None:
        self.keys, self.values = (nnx.Cache(jnp.zeros((batch, length, heads, size), dtype)) for size in sizes)
        self.filled = nnx.Cache(jnp.int32(0))

    def attend(self, call: Call, q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None) -> jax.Array:
        """Appends k and v, which must fit."""
        (_, length, heads, _), first = self.keys.shape, self.filled[...]
        self.filled[...] += q.shape[1]
        for cached, new in ((self.keys, k), (self.values, v)):
            cached[...] = lax.dynamic_update_slice_in_dim(cached[...], new, first, 1)
        grouped = q.reshape(*q.shape[:2], heads, -1, q.shape[3]).astype(jnp.float32)
        logits = call.scale * jnp.einsum("bqhgd,bkhd->bhgqk", grouped, self.keys[...], precision="highest")
        if call.soft_cap is not None:
            logits = call.soft_cap * jnp.tanh(logits / call.soft_cap)
        logits = jnp.where(visible(call.band, length, None, first + jnp.arange(q.shape[1])), logits, -jnp.inf)
        total = jax.nn.logsumexp(logits, -1, keepdims=True)
        total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(heads, -1, 1, 1))
        out = jnp.einsum("bhgqk,bkhd->bqhgd", jnp.exp(logits - total), self.values[...], precision="highest")
        return lax.collapse(out, 2, 4).astype(q.dtype)
