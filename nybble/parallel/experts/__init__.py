"""The experts of an MoE layer and their gradients: token dispatch, the experts' passes, and the weighted combine.

Under expert tensor parallelism, an expert whose hidden size is split over n devices counts as n narrow experts, all of
which take its tokens.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nybble.framework import activations
from nybble.framework.activations import Activation
from nybble.framework.padding import as_matrix
from nybble.framework.recipes import Recipe
from nybble.framework.routing import Router, Routing, round_tokens
from nybble.framework.straight_through import working_dtype
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.groups import TILE
from nybble.pallas_kernels.linear import self_check
from nybble.pallas_kernels.linear.dense import Role
from nybble.pallas_kernels.linear.grouped.dispatch import Dispatch
from nybble.pallas_kernels.linear.grouped.experts import Addends, ExpertPasses
from nybble.pallas_kernels.linear.grouped.passes import GroupedPasses, choose_backend
from nybble.pallas_kernels.linear.low_rank import LowRank
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.quantize.job import Grouping, Shard
from nybble.pallas_kernels.seeds import Amax, Seeds
from nybble.parallel.experts.dispatchers import AllToAllDispatcher, ExpertInputs, LocalDispatcher
from nybble.parallel.matmul.layout import Dimensions, assign, split_of
from nybble.parallel.matmul.passes import OUTPUT_NAME
from nybble.parallel.matmul.quantized_shards import QuantizedShards
from nybble.parallel.matmul.weights import UNSPLIT, Split
from nybble.parallel.partitioning import Layout, Operation, by_factor, is_sharded, partitioned, unpartitioned
from nybble.parallel.regions import Sides, mesh_of, per_device, spec_of
from nybble.parallel.xla_partitioner import Factors

type _Result = tuple[jax.Array, jax.Array | None]


class Kernels(NamedTuple):
    """The weights of one projection of every expert, and how they are multiplied."""

    values: jax.Array
    """[experts, in, out]."""
    recipe: Recipe
    backend: str
    gated: bool
    split: Split = UNSPLIT
    prequantized: QuantizedShards | None = None
    probe: jax.Array | int | None = None
    is_frozen: bool = False
    adapter: tuple[jax.Array, jax.Array] | None = None
    """Two stacks of matrices whose product is added to the weights, for those that this device multiplies by."""
    amax: Amax | None = None
    bias: jax.Array | None = None
    """[experts, 1, out], for the up projection only."""
    activation: Activation = activations.swiglu
    """What follows the up projection."""

    @property
    def passes(self) -> GroupedPasses:
        backend = choose_backend(self.recipe, self.values.dtype, devices.current(), self.backend).name
        return GroupedPasses(self.recipe, backend, gated=self.gated)


def round_each_devices_tokens(routing: Routing) -> jax.Array:
    """Applies token rounding on each device, so that the tokens that it gives each expert fill whole tiles."""

    def local(routing: Routing) -> jax.Array:
        return round_tokens(jax.tree.map(as_matrix, routing), TILE).reshape(routing.chosen.shape)

    spec = spec_of(routing.chosen)
    return per_device(local, mesh_of(routing.chosen), (spec,), spec)(jax.lax.stop_gradient(routing))


def apply_experts(
    x: jax.Array,
    chosen: jax.Array,
    weights: jax.Array,
    router: Router,
    up: Kernels,
    down: Kernels,
    key: jax.Array | None,
) -> _Result:
    """Returns the weighted sum of each token's `chosen` experts, and the largest magnitude that `down` was given.

    `x` is [..., width], and `chosen` and `weights` are [..., experts]. The magnitude is this device's. It is None
    unless `down` has static scales, and for sharded arrays.
    """
    dtype, x = x.dtype, x.astype(working_dtype(x.dtype, up.recipe, down.recipe))
    up, down = (each._replace(values=each.values.astype(x.dtype)) for each in (up, down))
    for each in (up, down):
        self_check.before_first_use(each.passes)
    shapes, trained = (up.values.shape, down.values.shape), (not up.is_frozen, not down.is_frozen)
    operation = _Experts(up.passes, down.passes, router, x.shape[:-1], shapes, trained, up.activation)
    seeds = tuple(
        Seeds.of(key, each.recipe, x, each.probe, each.amax).part(index) for index, each in enumerate((up, down))
    )
    factors = jax.tree.map(lambda each: each.astype(x.dtype), (up.adapter, down.adapter, up.bias))
    operands = x, weights, up.values, down.values, factors, chosen, seeds
    if is_sharded(x, up.values):
        return partitioned(operation, operands, spec_of(x)).astype(dtype), None
    prequantized = up.prequantized, down.prequantized
    y, largest = operation.on_device((up.split, down.split), prequantized, *unpartitioned(operation, operands))
    return y.astype(dtype), jax.lax.stop_gradient(largest)


@dataclasses.dataclass(frozen=True)
class _Experts(Operation):
    """Its operands are x, the weights, the two kernels, their adapters and bias, the chosen experts and the seeds."""

    up: GroupedPasses
    down: GroupedPasses
    router: Router
    tokens: tuple[int, ...]
    kernels: tuple[tuple[int, ...], tuple[int, ...]]
    trained: tuple[bool, bool]
    activation: Activation

    differentiable = 5

    def factors(self) -> tuple[Sequence[Factors], Factors]:
        tokens = self._dimensions(0).names("tokens")
        # Each kernel has names of its own, so that XLA shards its gradient as it is sharded itself.
        up, down = (tuple(f"{name}{index}" for index in range(3)) for name in ("up", "down"))
        return [tokens, tokens, up, down, (), tokens, ()], tokens

    def lay_out(self, operands: Sequence[Sides], result: Sides) -> Layout:
        """Outside the trainer, each device takes its own tokens to every expert."""
        names = self._dimensions(0).names
        x, y = by_factor(names("tokens"), operands[0]), by_factor(names("tokens"), result)

        def split(index: int, recipe: Recipe) -> tuple[Split, Sides, Sides]:
            dimensions, w = self._dimensions(index), by_factor(names("stack", "inputs", "outputs"), operands[2 + index])
            assignment = assign(dimensions, recipe, x, {}, y)
            return *split_of(dimensions, assignment, recipe, w), assignment.sides(names("tokens"))

        (up, of_up, tokens), (down, of_down, _) = split(0, self.up.recipe), split(1, self.down.recipe)

        def function(*operands: PyTree) -> jax.Array:
            return self.on_device((up, down), (None, None), *operands)[0]

        return Layout(function, [tokens, tokens, of_up, of_down, (), tokens, ()], tokens)

    def on_device(self, splits: tuple[Split, Split], prequantized: PyTree, *operands: PyTree) -> _Result:
        x, weights, up, down, factors, chosen, expert_seeds = operands

        def for_each_part(numbers: jax.Array) -> jax.Array:
            by_device = numbers.reshape(-1, splits[0].experts.size, 1, len(up))
            return jnp.repeat(by_device, splits[0].outputs.size, 2).reshape(len(by_device), -1)

        kernels = [self.up.prepare(up, Role.WEIGHT), self.down.prepare(down, Role.WEIGHT)]
        shapes = splits[0].shape(kernels[0]), splits[1].shape(kernels[1])
        call = _Call(self.up, self.down, splits, shapes, x.dtype, self.router, self.trained, self.activation)
        of_up, of_down = (
            pair and LowRank(passes.prepare(pair[0], Role.WEIGHT), pair[1])
            for pair, passes in zip(factors[:2], (self.up, self.down), strict=True)
        )
        addends = Addends(of_up, of_down, factors[2])
        rows = call.up.prepare(as_matrix(x), Role.INPUT)
        arrays = rows, for_each_part(chosen), for_each_part(weights), kernels, addends
        arrays = jax.tree.map(lambda each: vary_like(each, *jax.tree.leaves(arrays)), arrays)
        y, largest = _apply(call, *arrays, list(prequantized), expert_seeds)
        return y.reshape(x.shape), largest

    def _dimensions(self, index: int) -> Dimensions:
        experts, inputs, outputs = self.kernels[index]
        return Dimensions((experts,), self.tokens, (inputs,), (outputs,))


@dataclasses.dataclass(frozen=True)
class _Call:
    up: GroupedPasses
    down: GroupedPasses
    splits: tuple[Split, Split]
    shapes: tuple[tuple[int, int], tuple[int, int]]
    dtype: DTypeLike
    router: Router
    trained: tuple[bool, bool]
    activation: Activation

    @property
    def dispatcher(self) -> LocalDispatcher | AllToAllDispatcher:
        split = self.splits[0]
        axis = split.experts + split.outputs
        shard = Shard((split.tokens - axis).names, split.outputs.names)
        passes = ExpertPasses(
            self.up.of(shard), self.down.of(shard), *self.shapes, self.dtype, self.trained, self.activation
        )
        return AllToAllDispatcher(passes, axis, split.tokens - axis, split.storage) if axis else LocalDispatcher(passes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(call: _Call, *arguments: PyTree) -> _Result:
    return _forward(call, *arguments, for_backward=False)[0]


def _forward(call: _Call, *arguments: PyTree, for_backward: bool = True) -> tuple[_Result, PyTree]:
    x, chosen, weights, kernels, addends, prequantized, expert_seeds = arguments
    of_each = zip((call.up, call.down), call.splits, kernels, prequantized, expert_seeds, strict=True)
    backward_kernels, forward_kernels = zip(
        *(ready or split.quantize_weight(passes, w, own, for_backward) for passes, split, w, ready, own in of_each),
        strict=True,
    )
    choices = call.router.top_k * call.splits[0].outputs.size
    dispatch = Dispatch.of(chosen, choices, may_exceed=call.router.token_rounding)
    inputs = ExpertInputs(
        x, Grouping(dispatch.groups, dispatch.sources()), forward_kernels, backward_kernels, expert_seeds, addends
    )
    rows, activations, largest = call.dispatcher.forward(inputs)
    saved = jax.tree.map(lambda leaf: checkpoint_name(leaf, OUTPUT_NAME), (dispatch, inputs.grouping, activations))
    result = jax.tree.map(lambda each: vary_like(each, x), (dispatch.combine(rows, weights), largest))
    return result, (inputs._replace(grouping=saved[1]), weights, *saved[::2])


def _backward(call: _Call, kept: PyTree, cotangents: _Result) -> tuple[PyTree, ...]:
    (inputs, weights, dispatch, activations), (dy, _) = kept, cotangents
    gates = dispatch.to_rows(weights, inputs.grouping.sources)
    dtype = call.splits[0].partial_dtype(call.dtype, call.up.recipe)
    activations = jax.tree.map(lambda each: vary_like(each, dy), activations)
    drows, dgates, others = call.dispatcher.backward(inputs, dy, gates, activations, dtype)
    dkernels = [
        split.reduce(others.pop(0), call.dtype) if is_trained else None
        for split, is_trained in zip(call.splits, call.trained, strict=True)
    ]
    daddends = jax.tree.unflatten(jax.tree.structure(inputs.addends), [each.astype(call.dtype) for each in others])
    gradients = dispatch.combine(drows), None, dispatch.from_rows(dgates), dkernels, daddends, None, None
    return jax.tree.map(lambda each: vary_like(each, dy), gradients)


_apply.defvjp(_forward, _backward)
