"""Which keys a query may attend to."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework.padding import round_up

PADDING = -1
"""A token with a negative segment id sees no key, and no query sees it."""


class Segments(NamedTuple):
    """Segment ids, int32[batch, seq]. The two differ when queries and keys are different parts of a sequence."""

    queries: jax.Array
    keys: jax.Array

    @classmethod
    def of(cls, segment_ids: jax.Array | None) -> "Segments | None":
        return None if segment_ids is None else cls(segment_ids, segment_ids)


@dataclasses.dataclass(frozen=True)
class Band:
    """The limits on a query's position minus its key's. A window of w admits keys fewer than w positions away."""

    causal: bool
    window: int | None

    def limits(self, length: int) -> tuple[int, int]:
        """Returns the least and the greatest distance that is allowed."""
        reach = min(self.window or length, length) - 1
        return 0 if self.causal else -reach, reach


def visible(band: Band, length: int, segments: Segments | None, queries: jax.Array) -> jax.Array:
    """Returns the mask, bool[batch or 1, query, key], of the queries at the positions `queries`."""
    distance, (least, greatest) = queries[None, :, None] - jnp.arange(length), band.limits(length)
    mask = (least <= distance) & (distance <= greatest)
    if segments is None:
        return mask
    ids = segments.queries[:, queries, None]
    return mask & (ids == segments.keys[:, None, :]) & (ids >= 0)


def pad_segments(segments: Segments | None, band: Band, shape: tuple[int, ...], multiple: int) -> Segments | None:
    """Pads the segment ids of [batch, seq] = `shape` to a multiple, so that no real query sees the padding."""
    extra = round_up(shape[1], multiple) - shape[1]
    if not extra or (segments is None and band.causal):
        return segments
    segments = segments or Segments.of(jnp.zeros(shape, jnp.int32))
    return jax.tree.map(lambda ids: jnp.pad(ids, ((0, 0), (0, extra)), constant_values=PADDING), segments)
