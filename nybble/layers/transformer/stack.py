"""Running a list of blocks, which may all differ, so that each kind of block is traced only once."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nybble.layers.layer import Path, Reported, Statistics, collect, name_of, pass_on
from nybble.layers.norm import Stream
from nybble.layers.remat import rematerialized
from nybble.layers.variables import cast, castable
from nybble.pallas_kernels import norm
from nybble.parallel.loops.marks import once_a_step

LOOP_SCOPE = "layer_loop"
"""The name by which profiles and the planner know a loop over layers."""

type Found = dict[Path, Statistics]
type _Entry = tuple[jax.Array, nnx.State]
"""A block's index and its state."""


class Tokens(NamedTuple):
    """What a block is told of its tokens, each as [batch, seq] or None."""

    segment_ids: jax.Array | None
    positions: jax.Array | None
    mask: jax.Array | None
    """False for padding."""


def run_block(block: nnx.Module, x: jax.Array, tokens: Tokens, key: jax.Array | None) -> tuple[jax.Array, Found]:
    """Calls a copy of a block that is dropped afterwards, so any change that it makes to its state would be lost."""
    before = _settled_state(block)
    result = collect(block, lambda block: block(x, tokens.segment_ids, tokens.positions, key), tokens.mask)
    if changed := [path for path, array in _settled_state(block).items() if array is not before.get(path)]:
        raise ValueError(
            f"A block of a Transformer may only read its state, and this one changes {name_of(changed[0])}. "
            "Have a Layer `report` statistics, and change its state in `after_update`."
        )
    return result


def kind_of(block: nnx.Module) -> Hashable:
    """Blocks of one kind run the same code on arrays of the same types."""
    return _kind(*nnx.split(block))


def periods(kinds: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cuts a sequence into repeating patterns, each as its start, its period and how often it repeats.

    From each start it takes the pattern that reaches furthest, and of those the shortest.
    """

    def repeats(period: int) -> int:
        pattern, count = kinds[start : start + period], 1
        while kinds[start + count * period : start + (count + 1) * period] == pattern:
            count += 1
        return count

    start = 0
    while start < len(kinds):
        candidates = [(period, repeats(period)) for period in range(1, (len(kinds) - start) // 2 + 1)]
        period, count = max([(1, 1), *(each for each in candidates if each[1] > 1)], key=lambda each: each[0] * each[1])
        yield start, period, count
        start += period * count


@dataclasses.dataclass(frozen=True)
class Stack:
    blocks: Sequence[nnx.Module]
    dtype: DTypeLike
    scan: bool
    remat: str

    def __call__(self, x: jax.Array, tokens: Tokens, key: jax.Array | None) -> tuple[jax.Array, list[Found]]:
        """The last block's output, and each block's statistics."""
        split = [nnx.split(_with_own_streams(block)) for block in self.blocks]
        numbers: dict[Hashable, int] = {}
        kinds = [numbers.setdefault(_kind(*each), len(numbers)) for each in split]
        functions = [self._function(split[kinds.index(kind)][0], tokens, key) for kind in range(len(numbers))]
        entries = [(jnp.int32(index), state) for index, (_, state) in enumerate(split)]
        found: list[Found] = []
        # Each block can then hand the next the squares that its first norm needs.
        if has_streams := norm.suits(x) and all(getattr(block, "takes_streams", False) for block in self.blocks):
            x = Stream(x).measured()  # type: ignore[assignment]
        if self.scan:
            for start, period, count in periods(kinds):
                pattern = [functions[kind] for kind in kinds[start : start + period]]
                x, of_run = self._loop(pattern, start, entries[start : start + period * count], x)
                found += of_run
        else:
            functions = [jax.jit(function) for function in functions]
            for kind, entry in zip(kinds, entries, strict=True):
                x, of_block = functions[kind](x, entry)
                found.append(of_block)
        for block, of_block in zip(self.blocks, found, strict=True):
            pass_on(block, of_block)
        return x[0] if has_streams else x, found

    def _function(
        self, graph: nnx.GraphDef, tokens: Tokens, key: jax.Array | None
    ) -> Callable[[jax.Array, _Entry], tuple[jax.Array, Found]]:
        def apply(x: jax.Array, block: _Entry) -> tuple[jax.Array, Found]:
            index, state = block
            own_key = None if key is None else jax.random.fold_in(key, index)
            return run_block(nnx.merge(graph, state, copy=True), x, tokens, own_key)

        return rematerialized(apply, self.remat, in_loop=self.scan)

    def _loop(
        self, pattern: list[Callable[..., tuple[jax.Array, Found]]], start: int, entries: list[_Entry], x: jax.Array
    ) -> tuple[jax.Array, list[Found]]:
        """One turn of the loop runs the whole pattern."""

        def turn(x: jax.Array, blocks: list[_Entry]) -> tuple[jax.Array, list[Found]]:
            found = []
            for function, block in zip(pattern, blocks, strict=True):
                x, of_block = function(x, block)
                found.append(of_block)
            return x, found

        period, stacks = len(pattern), []
        for place in range(period):
            paths = castable(self.blocks[start + place])
            alike = [(index, cast(state, paths, self.dtype)) for index, state in entries[place::period]]
            stacks.append(jax.tree.map(lambda *leaves: once_a_step(jnp.stack(leaves)), *alike))
        with jax.named_scope(LOOP_SCOPE):
            x, found = jax.lax.scan(turn, x, stacks)
        turns = range(len(entries) // period)
        return x, [jax.tree.map(operator.itemgetter(index), each) for index in turns for each in found]


def _kind(graph: nnx.GraphDef, state: nnx.State) -> Hashable:
    arrays, structure = jax.tree.flatten(state)
    return graph, structure, tuple((array.shape, array.dtype) for array in arrays)


def _with_own_streams(block: nnx.Module) -> nnx.Module:
    """Draws a key from each of the block's random streams, for a copy of the block to take its noise from."""

    def streams(module: nnx.Module) -> list[nnx.RngStream]:
        return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]

    if not (keys := [stream() for stream in streams(block)]):
        return block
    block = nnx.clone(block)
    for stream, key in zip(streams(block), keys, strict=True):
        stream.key[...] = key
    return block


def _settled_state(block: nnx.Module) -> dict[Path, jax.Array]:
    state = nnx.state(block, nnx.Not((nnx.RngState, nnx.Intermediate, Reported)))
    return {path: leaves[0] for path, each in nnx.to_flat_state(state) if (leaves := jax.tree.leaves(each))}
