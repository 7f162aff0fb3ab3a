"""`nybble.attention` in the form that Flax's attention layers call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nybble.framework.masks import Band, Segments, visible
from nybble.parallel.attention import attention


def attention_fn(causal: bool, **options: Any) -> "_AttentionFunction":
    """Returns an `attention_fn` for an NNX or Linen attention layer. `options` are those of `nybble.attention`.

    A mask that the layer is given applies on top of `causal` and any `window`. One of documents and padding becomes
    segment ids, which the kernels run. Any other takes the reference; for a traced mask the device decides which.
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
        module: object = None,
        bias: object = None,
        **_: object,
    ) -> jax.Array:
        """Names every keyword that matters, because Linen silently drops any other, even a mask."""
        if (dropout_rate and not deterministic) or module is not None or bias is not None:
            raise ValueError("nybble's attention never forms its weights: it has no dropout, bias or sow_weights.")
        causal, options, length = self.causal or is_causal, dict(self.options), query.shape[-3]
        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (query, key, value))
        shape = *query.shape[:-1], value.shape[-1]
        if mask is None:
            return attention(q, k, v, causal, **options).reshape(shape)
        heads = mask.shape[-3] if mask.ndim > 2 else 1
        band, positions = Band(causal, options.get("window")), jnp.arange(length)
        mask = jnp.broadcast_to(mask != 0, (*query.shape[:-3], heads, length, length))
        mask = mask.reshape(-1, heads, length, length) & visible(band, length, None, positions)
        ids = _segment_ids(mask[:, 0], band.window)
        ours = visible(band, length, Segments.of(ids), positions)
        # What padding sees does not matter, as long as it is no other padding.
        is_free = (ids < 0)[:, None, :, None] & (ids >= 0)[:, None, None, :]
        fits = jnp.all((mask == ours[:, None]) | is_free)
        by_ids: Callable[..., jax.Array] = functools.partial(attention, causal=causal, segment_ids=ids, **options)
        by_mask = functools.partial(by_ids, segment_ids=None, mask=mask, backend="reference")
        if isinstance(fits, jax.core.Tracer):
            # The backward pass keeps what either branch saves, so the rare branch is made to save only its inputs.
            return jax.lax.cond(fits, by_ids, jax.checkpoint(by_mask), q, k, v).reshape(shape)
        return (by_ids if fits else by_mask)(q, k, v).reshape(shape)


def _segment_ids(mask: jax.Array, window: int | None) -> jax.Array:
    """Infers segment ids from a mask. A token that cannot see itself is padding; any other's id is its first key."""
    ids = jnp.argmax(mask, -1)
    if window is not None:  # A window moves that key, so a document starts where a token sees no earlier one.
        ids = jnp.cumsum(ids == jnp.arange(mask.shape[-1]), -1)
    return jnp.where(jnp.diagonal(mask, axis1=-2, axis2=-1), ids, -1)
