"""Which tiles the Hopper kernels visit, and on which multiprocessor.

An item is 128 tokens of one head, which stay in shared memory while steps of the other side's tokens stream past:
keys past queries or, for the gradients of keys and values, queries past keys. It covers only the steps from the first
to the last that its mask lets through, and names a run of them that needs no mask at all.

Items are sorted by cost and dealt out back and forth, which evens out the load with no atomic counter.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from nybble.framework.padding import split_last_axis
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.warpgroups import TILE_ROWS

_ROUNDS_PER_SECTION = 8
"""Only this many rounds are sorted together, so that the items in flight share few heads, and those stay in L2."""


class Item(NamedTuple):
    batch: jax.Array
    head: jax.Array
    start: jax.Array
    """The position of the first resident token."""
    first: jax.Array
    steps: jax.Array
    first_clear: jax.Array
    clear_steps: jax.Array
    descends: jax.Array
    """Whether the worker was dealt this item on the way out, and so starts it together with the others."""

    def is_clear(self, step: jax.Array) -> jax.Array:
        return (step >= self.first_clear) & (step < self.first_clear + self.clear_steps)

    def fold_queries[T](self, group: int, body: Callable[[jax.Array, jax.Array, T], T], carry: T) -> T:
        """With keys resident, folds `body(head, step, carry)` over the queries of the `group` heads that share them."""

        def visit(index: jax.Array, carry: T) -> T:
            # Causal items all end at the last query. This order brings them to each query together, while it is in L2.
            offset = lax.div(index, group)
            step = self.first + jnp.where(self.descends == 1, self.steps - 1 - offset, offset)
            return body(self.head * group + lax.rem(index, group), step, carry)

        return lax.fori_loop(0, self.steps * group, visit, carry)

    def fold_around_own_block[T](self, step: int, body: Callable[["Item", T], T], carry: T) -> T:
        """Folds `body(part, carry)` over the steps that hold the resident tokens, and over any before and after."""
        own, width, end = lax.div(self.start, step), TILE_ROWS // step, self.first + self.steps
        lowest, highest = jnp.where(self.first < own, 0, 1), jnp.where(own + width < end, 2, 1)

        def visit(index: jax.Array, carry: T) -> T:
            part = jnp.where(self.descends == 1, lowest + highest - index, index)
            first = jnp.where(part == 0, self.first, own + (part - 1) * width)
            return body(self._replace(first=first, steps=jnp.where(part == 2, end, own + part * width) - first), carry)

        return lax.fori_loop(lowest, highest + 1, visit, carry)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Worklist:
    items: jax.Array
    """int32[workers, rounds, fields]."""
    counts: jax.Array

    def fold[T](self, body: Callable[[Item, T], T], carry: T) -> T:
        """Inside a kernel, folds `body` over this cluster's items."""
        worker = lax.axis_index("cluster")

        def visit(index: jax.Array, carry: T) -> T:
            fields = (mosaic.load_scalar(self.items, worker, index, field) for field in range(len(Item._fields)))
            return body(Item(*fields), carry)

        return lax.fori_loop(0, self.counts[worker], visit, carry)


type Ids = tuple[jax.Array, ...]
"""The segment ids of the resident tokens, and of the streamed ones."""


def plan(shape: tuple[int, ...], limits: tuple[int, int], segment_ids: Ids | None, step: int, workers: int) -> Worklist:
    """`shape` is [batch, seq, heads]; `limits` bound a resident token's position minus a streamed one's."""
    xp: Any = np if segment_ids is None else jnp  # With no segment ids, the whole list is a constant.
    batch, length, heads = shape
    needed, clear = classify_tiles(length, limits, segment_ids, step)
    steps = np.arange(length // step)
    first, first_clear = xp.argmax(needed, -1), xp.argmax(clear, -1)
    end = xp.max(xp.where(needed, steps + 1, 0), -1)
    clear_end = xp.min(xp.where(~clear & (steps >= first_clear[..., None]), steps, len(steps)), -1)
    spans = xp.stack([first, end - first, first_clear, clear_end - first_clear], -1)
    spans = xp.broadcast_to(spans, (batch, *spans.shape[1:]))

    row, head, block = np.indices((batch, heads, length // TILE_ROWS)).reshape(3, -1)
    items, index = xp.column_stack([row, head, block * TILE_ROWS, spans[row, block]]), np.arange(len(row))
    workers = min(workers, len(items))
    per_section = _ROUNDS_PER_SECTION * workers
    section = np.minimum(index // per_section, max(len(items) // per_section - 1, 0))
    order = xp.argsort(section * (len(steps) + 1) - spans[row, block, 1], stable=True)

    rounds = np.arange(pl.cdiv(len(items), workers))
    outward = np.broadcast_to(rounds % 2 == 0, (workers, len(rounds)))
    ranks = rounds * workers + np.where(outward, np.arange(workers)[:, None], np.arange(workers)[::-1, None])
    table = xp.concatenate([items[order[ranks % len(items)]], outward[..., None]], -1)
    return Worklist(jnp.asarray(table, jnp.int32), jnp.asarray(np.sum(ranks < len(items), 1), jnp.int32))


def classify_tiles(length: int, limits: tuple[int, int], segment_ids: Ids | None, step: int) -> tuple[Any, Any]:
    """bool[batch or 1, block, step], twice: the tiles that may hold a visible pair, and those that hold no other."""
    corner = np.arange(0, length, TILE_ROWS)[None, :, None] - np.arange(0, length, step)
    least, greatest = corner - (step - 1), corner + (TILE_ROWS - 1)
    needed = (greatest >= limits[0]) & (least <= limits[1])
    clear = (least >= limits[0]) & (greatest <= limits[1])
    if segment_ids is None:
        return needed, clear

    def ranges(counted: Callable[[jax.Array], Any]) -> list[jax.Array]:
        """The least and greatest counted id of each block, and then of each step."""
        top, bounds = jnp.iinfo(jnp.int32).max, []
        for ids, size, axis in zip(segment_ids, (TILE_ROWS, step), (2, 1), strict=True):
            low, high = (split_last_axis(jnp.where(counted(ids), ids, fill), size) for fill in (top, -top))
            bounds += [jnp.expand_dims(low.min(-1), axis), jnp.expand_dims(high.max(-1), axis)]
        return bounds

    # Tokens can share an id only if their ranges of ids overlap. Id 0 often pads the end of a row, where it would
    # stretch a range over every document, so it is compared apart.
    overlap = jnp.zeros((), bool)
    for counted in (lambda ids: ids > 0, lambda ids: ids == 0):
        low, high, step_low, step_high = ranges(counted)
        overlap |= (low <= step_high) & (step_low <= high)
    low, high, step_low, step_high = ranges(lambda _: True)
    one_document = (low == high) & (step_low == step_high) & (low == step_low) & (low >= 0)
    on_diagonal = (least <= 0) & (greatest >= 0)  # Kept even in padding, so that no item is empty.
    return needed & (overlap | on_diagonal), clear & one_document
