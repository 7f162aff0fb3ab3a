"""Pipeline parallelism, as one loop over ticks that every stage runs. `schedules.py` says what each stage does when.

A chunk is a loop over its layers, which has no iterations in an idle tick. Stages pass their results on between ticks,
outside any branch.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.framework.types import Index, PyTree
from nybble.parallel.axis import Axis
from nybble.parallel.pipeline.residuals import TwoPasses
from nybble.parallel.pipeline.schedules import IDLE, Stages, Work


class Stack(NamedTuple):
    """This stage's layers of one kind."""

    run: Callable[..., PyTree]
    """Runs one layer: (weights, (fixed, layer number, microbatch), x) -> ((y, auxiliary loss), statistics or None)."""
    weights: PyTree
    fixed: PyTree
    """The state that a layer reads and that gets no gradient. Like the weights, it is stacked along a first axis."""


class Sums(NamedTuple):
    """This stage's contribution to the results, summed over the microbatches."""

    loss: jax.Array
    statistics: list[PyTree]
    """The statistics of each kind of layer, stacked over all layers of the model."""
    of_ends: PyTree
    """The float32 gradients of the embedding and the head. `of_stacks` has those of the layers."""
    of_stacks: list[PyTree]


class _State(NamedTuple):
    x: jax.Array
    dx: jax.Array
    activations: list[list[jax.Array]]
    """The saved activations of each kind of layer, as [slots * layers in a chunk, ...]."""
    waiting: jax.Array
    """The loss's gradient for each microbatch whose backward pass has not started yet."""
    sums: Sums


@dataclasses.dataclass(frozen=True)
class Pipeline:
    axis: Axis
    stages: Stages
    embed: Callable[[PyTree, PyTree], jax.Array]
    """Computes the first layer's input: (ends, microbatch) -> x."""
    loss: Callable[[PyTree, PyTree, jax.Array], jax.Array]
    """Computes the float32 loss from the last layer's output: (ends, microbatch, y) -> loss."""
    ends: PyTree
    """The weights of `embed` and `loss`. Every stage has them, so a tied embedding is one table."""
    stacks: list[Stack]
    microbatches: PyTree
    """The microbatches, stacked along a first axis."""

    def run(self, with_gradients: bool) -> Sums:
        def tick(state: _State, work: tuple[Work, Work]) -> tuple[_State, None]:
            forward, backward = jax.tree.map(lambda each: each[self.axis.index()], work)
            state = self._forward(state, forward, with_gradients)
            if with_gradients:
                state = self._backward(state, backward)
                state = state._replace(dx=self.axis.ppermute(state.dx, -1))
            return state._replace(x=self.axis.ppermute(state.x)), None

        return lax.scan(tick, self._start(with_gradients), self.stages.schedule.work)[0].sums

    def _forward(self, state: _State, work: PyTree, with_gradients: bool) -> _State:
        microbatch = _entry(self.microbatches, work.microbatch)

        def run_layer(kind: int, layer: jax.Array, carry: PyTree) -> PyTree:
            (x, activations, statistics), arguments = carry, self._arguments(kind, layer, microbatch)
            if with_gradients:
                ((x, _), found), kept = self._passes[kind].forward(*arguments, x)
                place = self._place(kind, layer, work.slot)
                activations = _update(activations, kind, place, kept, lambda _, new: new)
            else:
                (x, _), found = self.stacks[kind].run(*arguments, x)
            return x, activations, _update(statistics, kind, layer, found, jnp.add)

        def finish(loss: jax.Array, of_ends: PyTree, waiting: jax.Array) -> PyTree:
            if not with_gradients:
                return loss + self.loss(self.ends, microbatch, y), of_ends, waiting
            more, (gradients, dy) = jax.value_and_grad(self.loss, (0, 2))(self.ends, microbatch, y)
            waiting = lax.dynamic_update_index_in_dim(waiting, dy, work.microbatch % len(waiting), 0)
            return loss + more, jax.tree.map(jnp.add, of_ends, gradients), waiting

        x, sums = lax.cond(work.chunk == 0, lambda: self.embed(self.ends, microbatch), lambda: state.x), state.sums
        y, activations, statistics = self._fold(work.chunk, run_layer, (x, state.activations, sums.statistics))
        loss, of_ends, waiting = _when(self._is_last(work), finish, sums.loss, sums.of_ends, state.waiting)
        return _State(y, state.dx, activations, waiting, Sums(loss, statistics, of_ends, sums.of_stacks))

    def _backward(self, state: _State, work: PyTree) -> _State:
        microbatch = _entry(self.microbatches, work.microbatch)

        def run_layer(kind: int, layer: jax.Array, carry: PyTree) -> PyTree:
            (dy, of_stacks), arguments = carry, self._arguments(kind, layer, microbatch)
            kept = _entry(state.activations[kind], self._place(kind, layer, work.slot))
            gradients, dx = self._passes[kind].backward(*arguments, kept, (dy, jnp.float32(1)))
            return dx, _update(of_stacks, kind, jnp.asarray(self.stages.places_in_stacks)[layer], gradients, jnp.add)

        def finish(of_ends: PyTree) -> PyTree:
            (gradients,) = jax.vjp(lambda ends: self.embed(ends, microbatch), self.ends)[1](dx)
            return (jax.tree.map(jnp.add, of_ends, gradients),)

        dy = jnp.where(self._is_last(work), state.waiting[work.microbatch % len(state.waiting)], state.dx)
        dx, of_stacks = self._fold(work.chunk, run_layer, (dy, state.sums.of_stacks), reverse=True)
        (of_ends,) = _when(work.chunk == 0, finish, state.sums.of_ends)
        return state._replace(dx=dx, sums=state.sums._replace(of_ends=of_ends, of_stacks=of_stacks))

    def _fold(self, chunk: jax.Array, body: Callable[..., PyTree], carry: PyTree, reverse: bool = False) -> PyTree:
        """Folds `body(kind, layer, carry)` over a chunk's layers."""
        bounds, kinds = jnp.asarray(self.stages.bounds), jnp.asarray(self.stages.kinds)
        first, end = (jnp.where(chunk == IDLE, 0, bounds[chunk + step]) for step in (0, 1))

        def visit(index: jax.Array, carry: PyTree) -> PyTree:
            layer = first + end - 1 - index if reverse else index
            if len(self.stacks) == 1:
                return body(0, layer, carry)
            # A loop of one iteration or none updates its buffers in place, where a branch would copy them.
            for kind in range(len(self.stacks)):
                carry = lax.fori_loop(layer, layer + (kinds[layer] == kind), functools.partial(body, kind), carry)
            return carry

        return lax.fori_loop(first, end, visit, carry)

    def _start(self, with_gradients: bool) -> _State:
        def zeros(tree: PyTree, *leading: int, dtype: DTypeLike | None = None) -> PyTree:
            return jax.tree.map(lambda each: jnp.zeros((*leading, *each.shape), dtype or each.dtype), tree)

        x, schedule = zeros(self._x_type), self.stages.schedule
        statistics = [zeros(passes.results[1], len(self.stages.kinds)) for passes in self._passes]
        if not with_gradients:
            return _State(x, x, [], x[None], Sums(jnp.float32(0), statistics, None, []))
        activations = [
            [_room_for(schedule.slots * self.stages.most_in_a_chunk(kind), each) for each in passes.activations]
            for kind, passes in enumerate(self._passes)
        ]
        gradients = zeros((self.ends, [stack.weights for stack in self.stacks]), dtype=jnp.float32)
        waiting = zeros(x, schedule.microbatches if schedule.drains_first else 1)
        return _State(x, x, activations, waiting, Sums(jnp.float32(0), statistics, *gradients))

    @functools.cached_property
    def _x_type(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self.embed, self.ends, _entry(self.microbatches, 0))

    @functools.cached_property
    def _passes(self) -> list[TwoPasses]:
        microbatch = _entry(self.microbatches, 0)
        return [
            TwoPasses(stack.run, *self._arguments(kind, jnp.int32(0), microbatch), self._x_type)
            for kind, stack in enumerate(self.stacks)
        ]

    def _arguments(self, kind: int, layer: jax.Array, microbatch: PyTree) -> tuple[PyTree, PyTree]:
        weights, fixed = _entry(self.stacks[kind][1:], jnp.asarray(self.stages.places_in_stacks)[layer])
        return weights, (fixed, layer, microbatch)

    def _place(self, kind: int, layer: jax.Array, slot: jax.Array) -> jax.Array:
        return slot * self.stages.most_in_a_chunk(kind) + jnp.asarray(self.stages.places_in_chunks)[layer]

    def _is_last(self, work: PyTree) -> jax.Array:
        return work.chunk == self.stages.schedule.chunks - 1


def _room_for(count: int, activation: jax.core.ShapedArray) -> jax.Array:
    """Allocates room for `count` copies of an activation, in host memory if it is offloaded."""
    room = jnp.zeros((count, *activation.shape), activation.dtype)
    return jax.device_put(room, activation.memory_space) if activation.memory_space == jax.memory.Space.Host else room


def _when(condition: jax.Array, change: Callable[..., PyTree], *values: PyTree) -> PyTree:
    return lax.cond(condition, change, lambda *values: values, *values)


def _entry(tree: PyTree, index: Index) -> PyTree:
    return jax.tree.map(lambda each: lax.dynamic_index_in_dim(each, index, keepdims=False), tree)


def _update(
    of_kinds: list[PyTree], kind: int, index: jax.Array, new: PyTree, combine: Callable[..., jax.Array]
) -> list[PyTree]:
    def update(stack: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(stack, combine(_entry(stack, index), new), index, 0)

    return [jax.tree.map(update, each, new) if own == kind else each for own, each in enumerate(of_kinds)]
