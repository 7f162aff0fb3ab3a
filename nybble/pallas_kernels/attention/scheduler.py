"""The tile scheduler of our attention kernels: which tiles they visit, and in what order.

A work item is 128 tokens of one head, which stay resident in shared memory while steps of the other side's tokens
stream past: keys past queries or, for the gradients of keys and values, queries past keys. An item covers only the
steps from the first to the last that its mask lets through, and names a range of them that are clear, meaning that they
need no mask at all. Under a block mask or in an 8-bit mode it has a list of its steps instead, and iterates over that.
The rounded steps come first. Where the forward pass's consumers run freely, an item has 64 or 128 tokens for each of
them, and its list says what each is to do in each step.

Each thread block takes the next item of one list whenever it is free. Putting the longest items first evens out the
load. But the items in flight must also read the same tokens, or these do not stay in the L2 cache. So only a section of
a few rounds is sorted together, where a round is one item for each multiprocessor. No item's arithmetic depends on
which block takes it, or when.

Throughout, `xp` is NumPy if the costs are constants, and otherwise `jax.numpy`.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nybble.framework.attention_modes import is_off_diagonal
from nybble.framework.masks import Band
from nybble.framework.padding import split_last_axis
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref
from nybble.pallas_kernels.mosaic.durations import ATTENTION_FLOPS
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS, Block

_CLEAR, _PARTIAL, _HIDDEN = range(3)
_KIND_BITS = 6  # An entry of a list is a step, above two bits for each consumer's kind.
_FAR = 1 << 30
_ROUNDS_OF_QUERIES = 8  # The L2 cache holds the keys and values of many heads, so these sections can be long.

type _Array = jax.Array | np.ndarray


class Geometry(NamedTuple):
    """The shape of a head's scores, and the band of them that is visible."""

    rows: int
    columns: int
    least: int
    greatest: int
    """These two bound a row's index minus a column's."""
    offset: int
    """The column at which the diagonal crosses the first row."""

    @classmethod
    def of(cls, band: Band, queries: int, keys: int) -> "Geometry":
        return cls(queries, keys, *band.limits, band.offset)

    def transposed(self) -> "Geometry":
        return Geometry(self.columns, self.rows, -self.greatest, -self.least, -self.offset)


def unpack(entry: jax.Array, consumer: jax.Array | int = 0) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns a listed step, whether it is clear, and whether it is hidden."""
    kind = (entry >> 2 * consumer) & 3
    return entry >> _KIND_BITS, kind == _CLEAR, kind == _HIDDEN


class Item(NamedTuple):
    batch: jax.Array
    head: jax.Array
    start: jax.Array
    """The index of the first resident token."""
    first: jax.Array
    steps: jax.Array
    first_clear: jax.Array
    clear_steps: jax.Array
    diagonal: jax.Array
    after_diagonal: jax.Array
    """The iterations at which the blocks on the diagonal begin and end. They are equal if the item visits none."""
    rounded_steps: jax.Array
    """The number of iterations, from the first, that are rounded."""
    descends: jax.Array
    """Whether to visit the steps last to first. That is so in even rounds, whose items start together.

    The blocks with the shortest of those take the longest of the next round, whose items therefore end together.
    """
    listed: Ref | None = None
    """This item's row of `Worklist.lists`. Without one, iteration i visits step i."""

    def entry(self, iteration: jax.Array | int) -> jax.Array:
        return mosaic.load_scalar(self.listed, iteration)

    def step(self, iteration: jax.Array) -> jax.Array:
        return iteration if self.listed is None else unpack(self.entry(iteration))[0]

    def is_clear(self, iteration: jax.Array) -> jax.Array:
        if self.listed is not None:
            return unpack(self.entry(iteration))[1]
        return (iteration >= self.first_clear) & (iteration < self.first_clear + self.clear_steps)

    def unless_hidden(self, iteration: jax.Array, column: jax.Array) -> jax.Array:
        """Returns `column`, or one that no row can see if this step is hidden."""
        return column if self.listed is None else jnp.where(unpack(self.entry(iteration))[2], _FAR, column)

    def fold_queries[T](self, group: int, body: Callable[[jax.Array, jax.Array, T], T], carry: T) -> T:
        """Folds `body(head, iteration, carry)` over the queries of the `group` heads that share the resident keys."""

        def visit(index: jax.Array, carry: T) -> T:
            # Causal items all end at the last query. This order brings them to each query together, while it is in L2.
            offset = lax.div(index, group)
            iteration = self.first + jnp.where(self.descends == 1, self.steps - 1 - offset, offset)
            return body(self.head * group + lax.rem(index, group), iteration, carry)

        return lax.fori_loop(0, self.steps * group, visit, carry)

    def fold_phases[T](self, phases: int, body: Callable[[int, "Item", T], T], carry: T) -> T:
        """Folds `body(phase, part, carry)` over an item's parts that have steps. The first of two is rounded."""
        others = self._replace(first=self.rounded_steps, steps=self.steps - self.rounded_steps)
        for phase, part in enumerate([self] if phases == 1 else [self._replace(steps=self.rounded_steps), others]):
            carry = lax.cond(part.steps > 0, functools.partial(body, phase, part), lambda carry: carry, carry)
        return carry

    def fold_around_diagonal[T](self, body: Callable[["Item", T], T], carry: T) -> T:
        """Folds `body(part, carry)` over an item's parts: the steps before, on and after the diagonal's blocks."""
        end = self.first + self.steps
        lowest, highest = jnp.where(self.first < self.diagonal, 0, 1), jnp.where(self.after_diagonal < end, 2, 1)

        def bound(part: jax.Array) -> jax.Array:
            return jnp.where(part == 1, self.diagonal, self.after_diagonal)

        def visit(index: jax.Array, carry: T) -> T:
            part = jnp.where(self.descends == 1, lowest + highest - index, index)
            first = jnp.where(part == 0, self.first, bound(part))
            return body(self._replace(first=first, steps=jnp.where(part == 2, end, bound(part + 1)) - first), carry)

        return lax.fori_loop(lowest, highest + 1, visit, carry)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Worklist:
    items: jax.Array
    """int32[items, fields], in the order in which they start."""
    lists: Ref | None
    """int32[batch or 1, masks, block, iterations + 1]: what `unpack` takes. Kernels may read one entry ahead."""
    rows: int = dataclasses.field(metadata={"static": True})
    """The resident tokens of an item."""
    cluster_size: int = dataclasses.field(metadata={"static": True})
    """The thread blocks that take an item together, for as many neighbouring heads. The table has the first head."""
    heads_per_mask: int = dataclasses.field(metadata={"static": True})
    scores: int = dataclasses.field(metadata={"static": True})
    """The scores in all tiles that the band reaches. Only the device knows how many of them the other masks spare."""

    @property
    def clusters(self) -> int:
        return min(self.items.shape[0], devices.current().cores // self.cluster_size)

    def seconds(self, *sizes: int) -> float:
        """Estimates a kernel's duration from the head size of each matmul in its steps."""
        return 2 * self.scores * sum(sizes) / ATTENTION_FLOPS

    def fold[T](self, block: Block, body: Callable[[Item, T], T], carry: T) -> T:
        """Inside a kernel, folds `body` over the items that this thread block takes."""
        count, fields = self.items.shape

        def visit(index: jax.Array, carry: T) -> T:
            item = Item(*(mosaic.load_scalar(self.items, index, field) for field in range(fields)))
            if self.cluster_size > 1:
                item = item._replace(head=item.head + lax.axis_index("block"))
            if self.lists is not None:
                sequence = item.batch if self.lists.shape[0] > 1 else 0
                place = sequence, lax.div(item.head, self.heads_per_mask), lax.div(item.start, self.rows)
                item = item._replace(listed=self.lists.at[place])
            return body(item, carry)

        return block.fold_tiles(count, visit, carry)


type Ids = tuple[jax.Array, ...]
"""The segment ids of the resident tokens, and then those of the streamed ones."""


def plan(
    batch: int,
    heads: int,
    geometry: Geometry,
    segment_ids: Ids | None,
    block_mask: jax.Array | None,
    step: int,
    keys_resident: bool = False,
    rounded: _Array | None = None,
    cluster_size: int = 1,
) -> Worklist:
    """Lists the work items.

    The rows of `geometry` are the resident tokens. `block_mask` is bool[batch, masks, resident block, streamed block],
    and neighbouring heads share a mask. `rounded`, bool[batch or 1, resident block, streamed block], marks the tiles
    that multiply 8-bit codes. Runs of `cluster_size` heads must share a mask.
    """
    xp: ModuleType = np if segment_ids is None and block_mask is None else jnp  # The whole list may be a constant.
    needed, clear = (each[:, None] for each in classify_tiles(geometry, segment_ids, step))
    ranges, lists = _step_ranges(xp, _at_least_one(needed, geometry, step), clear, geometry, step), None
    # Items with resident keys stream a whole group's queries, output gradients and sums of dq, so sections are short.
    # The longest documents go first, which leaves small items to even out the end. Under a block mask only one head's
    # items share tiles, so they stay together.
    documents = _longest_with_the_same_end(xp, ranges) if keys_resident and block_mask is None else None
    rounds = _ROUNDS_OF_QUERIES if not keys_resident else 2 if block_mask is None else 1
    if block_mask is not None or rounded is not None:
        ranges, lists = _lists(xp, needed, clear, block_mask, rounded, geometry, step)
    items, heads_per_mask = _in_order(xp, batch, heads, ranges, TILE_ROWS, rounds, cluster_size, documents)
    return Worklist(items, lists, TILE_ROWS, cluster_size, heads_per_mask, batch * heads * _scores(geometry, step))


def plan_by_consumer(
    batch: int,
    heads: int,
    geometry: Geometry,
    segment_ids: Ids | None,
    block_mask: jax.Array | None,
    rounded: _Array | None,
    consumers: int,
    rows: int = WARPGROUP_ROWS,
) -> Worklist:
    """The same for resident queries and steps of 128 keys, with items of so many `rows` for each consumer.

    A step that is rounded for some of an item's consumers and not for others is listed twice. An item may be empty.
    """
    xp: ModuleType = np if segment_ids is None and block_mask is None else jnp
    needed, clear = (each[:, None] for each in classify_tiles(geometry, segment_ids, TILE_ROWS, rows))
    needed = needed if block_mask is None else needed & jnp.repeat(block_mask, TILE_ROWS // rows, 2)
    steps, kinds = np.arange(needed.shape[-1]), xp.where(needed, xp.where(clear, _CLEAR, _PARTIAL), _HIDDEN)
    if rounded is not None:
        rounded, steps = xp.repeat(rounded[:, None], TILE_ROWS // rows, 2), np.tile(steps, 2)
        kinds = xp.concatenate([xp.where(rounded, kinds, _HIDDEN), xp.where(rounded, _HIDDEN, kinds)], -1)
    kinds = xp.pad(kinds, [(0, 0), (0, 0), (0, -kinds.shape[2] % consumers), (0, 1)], constant_values=_HIDDEN)
    kinds = kinds.reshape(*kinds.shape[:2], -1, consumers, len(steps) + 1)
    entries = (kinds << 2 * np.arange(consumers)[:, None]).sum(3) + (np.append(steps, 0) << _KIND_BITS)
    listed = (kinds != _HIDDEN).any(3)
    lists = xp.take_along_axis(entries, xp.argsort(~listed, stable=True), -1)
    rounded_steps = listed[..., : len(steps) - needed.shape[-1]].sum(-1)
    fields = xp.stack(xp.broadcast_arrays(0, listed.sum(-1), 0, 0, 0, 0, rounded_steps), -1)
    items, heads_per_mask = _in_order(xp, batch, heads, fields, consumers * rows, _ROUNDS_OF_QUERIES, 1)
    scores = batch * heads * _scores(geometry, TILE_ROWS)
    return Worklist(items, jnp.asarray(lists, jnp.int32), consumers * rows, 1, heads_per_mask, scores)


def _scores(geometry: Geometry, step: int) -> int:
    return int(classify_tiles(geometry, None, step)[0].sum()) * TILE_ROWS * step


def _in_order(
    xp: ModuleType,
    batch: int,
    heads: int,
    fields: _Array,
    rows: int,
    rounds: int,
    cluster_size: int,
    documents: _Array | None = None,
) -> tuple[jax.Array, int]:
    """Gives every run of `cluster_size` heads its items, and sorts them in sections of so many `rounds`.

    Returns their table, and the number of heads that share a mask. `documents` is the length of each block's document.
    """
    (_, masks, blocks, _), cores = fields.shape, devices.current().cores // cluster_size
    sequence, head, block = np.mgrid[:batch, :heads:cluster_size, :blocks].reshape(3, -1)
    own, ranks = fields[sequence % len(fields), head // (heads // masks), block], xp.arange(len(block))
    order = ranks if documents is None else xp.argsort(-documents[sequence % len(documents), 0, block], stable=True)
    items = xp.column_stack([sequence, head, block * rows, own])[_longest_first(xp, own[:, 1], order, rounds * cores)]
    return jnp.asarray(xp.column_stack([items, ranks // cores % 2 == 0]), jnp.int32), heads // masks


def _longest_first(xp: ModuleType, costs: _Array, order: _Array, section: int) -> _Array:
    """Sorts each `section` items of `order` by falling cost. The last section takes the remainder too."""
    sections = np.minimum(np.arange(len(costs)) // section, max(len(costs) // section - 1, 0))
    return order[xp.argsort(sections * (xp.max(costs) + 1) - costs[order], stable=True)]


def _longest_with_the_same_end(xp: ModuleType, step_ranges: _Array) -> _Array:
    """Returns the length in steps of each block's document, whose blocks of keys all end at its last query."""
    steps, ends = step_ranges[..., 1], step_ranges[..., 0] + step_ranges[..., 1]
    return xp.max(xp.where(ends[..., None] == ends[..., None, :], steps[..., None, :], 0), -1)


def _at_least_one(needed: _Array, geometry: Geometry, step: int) -> _Array:
    """Gives each item that needs no step the one nearest to the diagonal, since a kernel cannot run an empty item."""
    return needed | ~needed.any(-1, keepdims=True) & (np.arange(needed.shape[-1]) == _nearest(geometry, step))


def _nearest(geometry: Geometry, step: int) -> np.ndarray:
    return np.clip(np.arange(0, geometry.rows, TILE_ROWS) + geometry.offset, 0, geometry.columns - 1)[:, None] // step


def _steps_to_diagonal(visited: _Array, geometry: Geometry, step: int) -> list[_Array]:
    """Counts each item's visited steps before the blocks on the diagonal, and up to the end of those blocks."""
    ahead = np.arange(0, geometry.columns, step) // TILE_ROWS - np.arange(geometry.rows // TILE_ROWS)[:, None]
    before = ahead < geometry.offset // TILE_ROWS
    return [(visited & each).sum(-1) for each in (before, before | ~is_off_diagonal(ahead, geometry.offset))]


def _step_ranges(xp: ModuleType, needed: _Array, clear: _Array, geometry: Geometry, step: int) -> _Array:
    """Returns [batch or 1, 1, block, 7]: each item's fields from `first` to `rounded_steps`."""
    steps = np.arange(needed.shape[-1])
    first, first_clear = xp.argmax(needed, -1), xp.argmax(clear, -1)
    end = xp.max(xp.where(needed, steps + 1, 0), -1)
    clear_end = xp.min(xp.where(~clear & (steps >= first_clear[..., None]), steps, len(steps)), -1)
    diagonal = _steps_to_diagonal((steps >= first[..., None]) & (steps < end[..., None]), geometry, step)
    return xp.stack(
        [first, end - first, first_clear, clear_end - first_clear, *(first + n for n in diagonal), 0 * end], -1
    )


def _lists(
    xp: ModuleType,
    needed: _Array,
    clear: _Array,
    block_mask: jax.Array | None,
    rounded: _Array | None,
    geometry: Geometry,
    step: int,
) -> tuple[_Array, jax.Array]:
    """Returns the same fields for items with lists of steps, and the lists. A hidden step follows each list's end."""
    listed = needed if block_mask is None else needed & jnp.repeat(block_mask, TILE_ROWS // step, -1)
    first = listed & (False if rounded is None else xp.repeat(rounded[:, None], TILE_ROWS // step, -1))
    entries = (np.arange(needed.shape[-1]) << _KIND_BITS) + xp.where(clear, _CLEAR, _PARTIAL)
    keys = xp.sort(xp.where(listed, xp.where(first, entries, entries + _FAR // 2), _FAR))
    keys = xp.pad(keys, [(0, 0)] * 3 + [(0, 1)], constant_values=_FAR)
    lists = xp.where(keys == _FAR, (_nearest(geometry, step) << _KIND_BITS) + _HIDDEN, keys % (_FAR // 2))
    steps = xp.maximum(listed.sum(-1), 1)
    fields = xp.broadcast_arrays(0, steps, 0, 0, *_steps_to_diagonal(listed, geometry, step), first.sum(-1))
    return xp.stack(fields, -1), jnp.asarray(lists, jnp.int32)


def classify_tiles(
    geometry: Geometry, segment_ids: Ids | None, step: int, rows: int = TILE_ROWS
) -> tuple[_Array, _Array]:
    """Marks the tiles that may hold a visible pair, and those that need no mask, as bool[batch or 1, block, step]."""
    corner = np.arange(0, geometry.rows, rows)[None, :, None] - np.arange(0, geometry.columns, step)
    least, greatest = corner - (step - 1), corner + (rows - 1)
    needed = (greatest >= geometry.least) & (least <= geometry.greatest)
    clear = (least >= geometry.least) & (greatest <= geometry.greatest)
    if segment_ids is None:
        return needed, clear

    def ranges(counted: Callable[[jax.Array], jax.Array | bool]) -> list[jax.Array]:
        """The least and greatest counted id of each block, and then of each step."""
        top, bounds = jnp.iinfo(jnp.int32).max, []
        for ids, size, axis in zip(segment_ids, (rows, step), (2, 1), strict=True):
            low, high = (split_last_axis(jnp.where(counted(ids), ids, fill), size) for fill in (top, -top))
            bounds += [jnp.expand_dims(low.min(-1), axis), jnp.expand_dims(high.max(-1), axis)]
        return bounds

    # Tokens can share an id only if their ranges of ids overlap. Id 0 often pads the end of a sequence, where it
    # would stretch a range over every document, so it is compared separately.
    overlap = jnp.zeros((), bool)
    for counted in (lambda ids: ids > 0, lambda ids: ids == 0):
        low, high, step_low, step_high = ranges(counted)
        overlap |= (low <= step_high) & (step_low <= high)
    low, high, step_low, step_high = ranges(lambda _: True)
    one_document = (low == high) & (step_low == step_high) & (low == step_low) & (low >= 0)
    return needed & overlap, clear & one_document
