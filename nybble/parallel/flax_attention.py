"""`nybble.attention` in the form that Flax's attention layers call."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from nybble.framework.masks import Band, Segments, visible
from nybble.parallel.attention import attention


def attention_fn(causal: bool, **options: Any) -> "_AttentionFunction":
    """For the `attention_fn` of an NNX or Linen attention layer. `options` are those of `nybble.attention`.

    A mask that the layer is given must be one that `causal`, any `window`, and documents or padding could have made.
    Any other raises or, if it is traced, gives NaN.
    """
    return _AttentionFunction(causal, tuple(options.items()))


@dataclasses.dataclass(frozen=True)
class _AttentionFunction:
    causal: bool
    options: tuple[tuple[str, Any], ...]

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        mask: jax.Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool | None = False,
        is_causal: bool = False,
        module: Any = None,
        bias: Any = None,
        **_: Any,
    ) -> jax.Array:
        """Linen passes only the keywords that are named here, and would drop a mask in silence."""
        if (dropout_rate and not deterministic) or module is not None or bias is not None:
            raise ValueError("nybble's attention never forms its weights: it has no dropout, bias or sow_weights.")
        causal, options, length = self.causal or is_causal, dict(self.options), query.shape[-3]
        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (query, key, value))
        shape = *query.shape[:-1], value.shape[-1]
        if mask is None:
            return attention(q, k, v, causal, **options).reshape(shape)
        heads = mask.shape[-3] if mask.ndim > 2 else 1
        mask = jnp.broadcast_to(mask != 0, (*query.shape[:-3], heads, length, length)).reshape(
            -1, heads, length, length
        )
        mask = jnp.tril(mask) if is_causal else mask
        ids = _segment_ids(mask[:, 0], options.get("window"))
        ours = visible(Band(causal, options.get("window")), length, Segments.of(ids), jnp.arange(length))
        # What padding sees does not matter, as long as it is no other padding.
        is_free = (ids < 0)[:, None, :, None] & (ids >= 0)[:, None, None, :]
        fits = jnp.all((mask == ours[:, None]) | is_free)
        if not isinstance(fits, jax.core.Tracer) and not fits:
            raise ValueError(f"The mask is not one of documents and padding, with causal={causal}.")
        return jnp.where(fits, attention(q, k, v, causal, ids, **options), jnp.nan).reshape(shape)


def _segment_ids(mask: jax.Array, window: int | None) -> jax.Array:
    """A token that cannot see itself is padding. The others are named by the first key that they see."""
    ids = jnp.argmax(mask, -1)
    if window is not None:  # That key moves with the query, so documents start where a token sees no earlier one.
        ids = jnp.cumsum(ids == jnp.arange(mask.shape[-1]), -1)
    return jnp.where(jnp.diagonal(mask, axis1=-2, axis2=-1), ids, -1)
