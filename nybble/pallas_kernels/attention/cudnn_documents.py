"""Packed documents, as the offsets that cuDNN's attention takes.

A call has a fixed number of slots, for documents of up to a fixed length. Its workspace and some of its time grow with
the product of the two, however short the documents are. So the first call has few slots of the full length, which the
whole batch shares, and it takes the longest documents. If any are left, a second call has `GROWTH` times as many slots,
each that many times shorter. They suffice, since a batch can hold only so many longer documents. A third goes on alike.

XLA gives V the offsets of K, and the output those of Q, in elements. Where V's heads are narrower, as in latent
attention, each of its documents must therefore be moved to the offset that it has in K.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nybble.pallas_kernels.groups import NO_ROW, take_rows

GROWTH = 8
_MOST_CALLS, _SHORTEST_SLOT = 3, 64


class Tier(NamedTuple):
    """The shape of one call."""

    pieces: int
    """A slot is this many times shorter than a sequence."""
    slots: int
    """For each sequence."""


def tiers(length: int) -> list[Tier]:
    pieces = (GROWTH**index for index in range(_MOST_CALLS))
    # Padding a length to a multiple of twice the last `pieces` changes none of these.
    return [Tier(each, each * GROWTH) for each in pieces if each == 1 or length > each * _SHORTEST_SLOT // 2]


class Documents(NamedTuple):
    """The documents of a batch in their order, followed by empty ones. Padding belongs to none."""

    starts: jax.Array
    lengths: jax.Array
    tier: jax.Array
    of_tokens: jax.Array
    """Each token's document, or `NO_ROW`."""
    calls: jax.Array
    """How many tiers are needed. It is one more than there are if offsets cannot describe the documents."""

    @classmethod
    def of(cls, ids: jax.Array) -> Self:
        """Takes segment ids, int32[batch, seq]."""
        (batch, length), flat = ids.shape, ids.ravel()
        ends = jnp.array([batch * each.slots for each in tiers(length)]).cumsum()
        most = batch * sum(each.slots for each in tiers(length))
        is_first = (ids != jnp.roll(ids, 1, 1)).at[:, 0].set(True).ravel() & (flat >= 0)
        is_last = (ids != jnp.roll(ids, -1, 1)).at[:, -1].set(True).ravel() & (flat >= 0)
        numbers, places = jnp.cumsum(is_first, dtype=jnp.int32) - 1, jnp.arange(len(flat))
        starts, stops = (
            jnp.full_like(flat, len(flat), shape=most).at[jnp.where(marks, numbers, most)].set(where, mode="drop")
            for marks, where in ((is_first, places), (is_last, places + 1))
        )
        lengths, count, order = stops - starts, numbers[-1] + 1, jnp.arange(most)
        is_earlier = order < order[:, None]
        ranks = jnp.sum((lengths > lengths[:, None]) | ((lengths == lengths[:, None]) & is_earlier), 1)
        owners, rows = flat[jnp.minimum(starts, len(flat) - 1)], starts // length
        resumes = (owners == owners[:, None]) & (rows == rows[:, None]) & is_earlier & (order < count)[:, None]
        calls = jnp.where(jnp.any(resumes), len(ends), jnp.sum(count > ends)) + 1
        return cls(starts, lengths, jnp.sum(ranks[:, None] >= ends, 1), jnp.where(flat >= 0, numbers, NO_ROW), calls)


class _Geometry(NamedTuple):
    """The arrays that cuDNN is given have `rows` sequences, and a document of V starts `wide / narrow` times later."""

    batch: int
    length: int
    wide: int
    narrow: int

    @classmethod
    def of(cls, batch: int, length: int, size: int, value_size: int) -> Self:
        return cls(batch, length, *(each // math.gcd(size, value_size) for each in (size, value_size)))

    @property
    def rows(self) -> int:
        gaps = (self.narrow - 1) * sum(each.slots for each in tiers(self.length))
        return -(-self.batch * (self.length + gaps) * self.wide // (self.narrow * self.length))

    def slots(self, tier: Tier) -> tuple[int, int]:
        """The pieces of a call's arrays, and the slots of each. XLA reads offsets only if there are two or more."""
        return self.rows * tier.pieces, max(-(-self.batch * tier.slots // (self.rows * tier.pieces)), 2)

    def statistics(self, tier: Tier, heads: int) -> tuple[int, int, int]:
        return math.prod(self.slots(tier)), heads, self.length // tier.pieces


def statistics_size(batch: int, length: int, heads: int, size: int, value_size: int) -> int:
    """The length of the vector in which `run` keeps the softmax's statistics."""
    geometry = _Geometry.of(batch, length, size, value_size)
    return sum(math.prod(geometry.statistics(tier, heads)) for tier in tiers(length))


def run(
    fused: Callable[[Sequence[jax.Array], Sequence[jax.Array]], Sequence[jax.Array]],
    calls: int,
    is_whole: bool,
    documents: Documents,
    arrays: Sequence[jax.Array],
) -> list[jax.Array]:
    """Runs a pass in the first `calls` tiers. The arrays are those of `cudnn_attention`, with flat statistics.

    `is_whole` says that the first call has every token. Otherwise padding, which no call writes, is cleared.
    """
    (q, k, v), is_forward = arrays[:3], len(arrays) == 3
    (batch, length, heads, size), tokens = q.shape, len(documents.of_tokens)
    geometry = _Geometry.of(batch, length, size, v.shape[3])
    starts, places = documents.starts, None
    if size != v.shape[3]:
        steps = jnp.cumulative_sum(-(-documents.lengths // geometry.narrow), include_initial=True)[:-1]
        starts, within = steps * geometry.narrow, jnp.arange(tokens) - documents.starts[documents.of_tokens]
        places = {
            each: jnp.where(documents.of_tokens >= 0, steps[documents.of_tokens] * step + within, NO_ROW)
            for each, step in ((size, geometry.narrow), (v.shape[3], geometry.wide))
        }

    def spread(x: jax.Array) -> jax.Array:
        x = x.reshape(tokens, *x.shape[2:])
        if places is None:
            return x
        sources = jnp.full_like(starts, NO_ROW, shape=geometry.rows * length).at[places[x.shape[2]]]
        return take_rows(x, sources.set(jnp.arange(tokens), mode="drop", wrap_negative_indices=False))

    inputs = [spread(x) for x in (q, k, v, *arrays[4:])]
    tier_of_tokens = jnp.where(documents.of_tokens >= 0, documents.tier[documents.of_tokens], NO_ROW)
    likes, statistics, first = [q[..., : v.shape[3]]] if is_forward else [q, k, v], [], 0
    results = [jnp.zeros_like(x).reshape(tokens, *x.shape[2:]) for x in likes]
    for index, tier in enumerate(tiers(length)[:calls]):
        (pieces, slots), shape = geometry.slots(tier), geometry.statistics(tier, heads)
        is_own = (documents.tier == index) & (documents.lengths > 0)
        (own,) = jnp.nonzero(is_own, size=pieces * (slots + 1), fill_value=NO_ROW)
        offsets = jnp.where(own >= 0, starts[own], starts[-1] + documents.lengths[-1]).reshape(pieces, -1)
        lengths = take_rows(documents.lengths, own[: pieces * slots]).reshape(pieces, -1)
        given = [x.reshape(pieces, -1, *x.shape[1:]) for x in inputs]
        if not is_forward:
            given.insert(3, arrays[3][first : (first := first + math.prod(shape))].reshape(shape))
        found = fused(given, (lengths, *(offsets * x.shape[2] * size for x in (q, k))))
        statistics += [found[1].ravel()] if is_forward else []
        for place, x in enumerate(found[: len(results)]):
            x = take_rows(x.reshape(-1, *x.shape[2:]), places[x.shape[3]] if places else None)
            results[place] = x if is_whole else jnp.where((tier_of_tokens == index)[:, None, None], x, results[place])
    results = [x.reshape(like.shape) for x, like in zip(results, likes, strict=True)]
    if not is_forward:
        return results
    room = statistics_size(batch, length, heads, size, v.shape[3])
    return [*results, jnp.pad(kept := jnp.concatenate(statistics), (0, room - len(kept)))]
