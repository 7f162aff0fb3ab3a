"""A Transformer as the stages of a pipeline, inside `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from nybble.framework.types import PyTree
from nybble.layers.layer import auxiliary_loss
from nybble.layers.linear import quantize_weights, subkey
from nybble.layers.remat import rematerialized
from nybble.layers.transformer import Transformer
from nybble.layers.transformer.stack import Found, Tokens, run_block
from nybble.layers.variables import Arrays, castable, is_trained, random_state
from nybble.parallel.loops.scans import with_lean_scans
from nybble.parallel.pipeline import Pipeline
from nybble.parallel.pipeline.layers import Stack
from nybble.parallel.pipeline.schedules import Stages
from nybble.parallel.placement import Placement


class Microbatch(NamedTuple):
    """One device's part of a microbatch. Apart from `targets`, each field is [sequences, length] or None."""

    inputs: jax.Array
    targets: Any
    """Whatever the loss needs, which is a tree of arrays."""
    segment_ids: jax.Array | None
    positions: jax.Array | None
    is_token: jax.Array | None


type HeadLoss = Callable[[Transformer, Microbatch, jax.Array, jax.Array | None], PyTree]
"""This device's share of the loss, from a model without its blocks' arrays, the last block's output and a key. The loss
may be the first leaf of a tree, whose other leaves are summed too."""


@dataclasses.dataclass(frozen=True)
class Pipelined:
    """Runs a Transformer through a pipeline. Its methods take each device's stored shards of the parameters and
    buffers."""

    model: Transformer
    """The model after `shard`. It is abstract: it has only the shapes and types of its arrays."""
    placements: tuple[Arrays, Arrays]
    """The placements of the parameters, and of the buffers."""
    stages: Stages
    head_loss: HeadLoss

    def run(
        self,
        parameters: Arrays,
        buffers: Arrays,
        microbatches: tuple[Microbatch, jax.Array | None],
        auxiliary_scale: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> tuple[PyTree, Found, Arrays | None]:
        """This device's share of the loss, of the layers' statistics and, given a `key`, of the gradients.

        The microbatches and their keys are stacked. The gradients include `auxiliary_scale` times the layers' own
        losses.
        """

        def embed(ends: Arrays, microbatch: tuple[Microbatch, jax.Array | None]) -> jax.Array:
            return self._with_ends(ends, fixed, microbatch[1]).embed(microbatch[0].inputs)

        def loss_of(ends: Arrays, microbatch: tuple[Microbatch, jax.Array | None], y: jax.Array) -> PyTree:
            return self.head_loss(self._with_ends(ends, fixed, microbatch[1]), microbatch[0], y, microbatch[1])

        # Taking these communicates between stages, so it cannot be left to the one stage that runs an end.
        fixed = self.take_ends(buffers, self.placements[1])
        (ends, _), to_shards = jax.vjp(self._distribute, parameters)
        stacks = [self._stack(kind, parameters, buffers, auxiliary_scale, key) for kind in self._kinds]
        pipeline = Pipeline(self.model.axes.pipeline, self.stages, embed, loss_of, ends, stacks, microbatches)
        sums = pipeline.evaluate() if key is None else pipeline.differentiate()
        statistics: Found = {
            ("blocks", layer, *path): jax.tree.map(lambda x, layer=layer: x[layer], of_layers)
            for layer, kind in enumerate(self.stages.kinds)
            for path, of_layers in sums.statistics[kind].items()
        }
        return sums.loss, statistics, None if key is None else to_shards((sums.of_ends, sums.of_stacks))[0]

    def take_ends(self, arrays: Arrays, placements: Arrays) -> Arrays:
        """Every stage has all that lies outside the blocks, so a tied embedding is one table."""
        return {
            name: jax.tree.map(Placement.take, placements[name], arrays[name]) for name in arrays if name != "blocks"
        }

    def ends(self, parameters: Arrays, buffers: Arrays, key: jax.Array | None) -> Transformer:
        """The model with the arrays from `take_ends`. Its blocks have no arrays, so that using one is an error."""
        return self._with_ends(parameters, self.take_ends(buffers, self.placements[1]), key)

    def _with_ends(self, parameters: Arrays, buffers: Arrays, key: jax.Array | None) -> Transformer:
        model = nnx.clone(self.model)
        for placements, arrays in zip(self.placements, (parameters, buffers), strict=True):
            nnx.update(
                model, {name: jax.tree.map(Placement.for_module, placements[name], arrays[name]) for name in arrays}
            )
        nnx.update(model, random_state(model, key, self.model.axes.tokens))
        return model

    @property
    def _kinds(self) -> range:
        return range(max(self.stages.kinds) + 1)

    def _distribute(self, parameters: Arrays) -> tuple[Arrays, list[Arrays]]:
        """Sends the parameters to the stages that use them. This is linear, so its transpose returns the gradients to
        storage."""
        ends = self.take_ends(parameters, self.placements[0])
        return ends, [self._to_stage(kind, self.placements[0], parameters) for kind in self._kinds]

    def _of_kind(self, kind: int, tree: Arrays) -> Arrays:
        return tree.get("blocks", {}).get(self.stages.kinds.index(kind), {})

    def _to_stage(self, kind: int, placements: Arrays, arrays: Arrays, dtypes: Arrays | None = None) -> Arrays:
        """This stage's blocks of one kind, stacked, and cast before they travel."""

        def send(placement: Placement, dtype: DTypeLike, *shards: jax.Array) -> jax.Array:
            return placement.to_stages(
                [[shards[layers.index(layer)].astype(dtype) for layer in stack] for stack in stacks]
            )

        stacks = self.stages.stacks(kind)
        layers = [layer for stack in stacks for layer in stack]
        blocks = [arrays.get("blocks", {}).get(layer, {}) for layer in layers]
        dtypes = dtypes or jax.tree.map(lambda each: each.dtype, blocks[0])
        return jax.tree.map(send, self._of_kind(kind, placements), dtypes, *blocks)

    def _stack(
        self, kind: int, parameters: Arrays, buffers: Arrays, auxiliary_scale: jax.Array | None, key: jax.Array | None
    ) -> Stack:
        def prepare(entry: tuple[jax.Array, Arrays, Arrays]) -> tuple[nnx.GraphDef, nnx.State]:
            number, weights, fixed = entry
            fixed = jax.tree.map(Placement.for_module, self._of_kind(kind, self.placements[1]), fixed)
            block = nnx.merge(graph, weights, fixed, random_state(example, None), copy=True)
            if key is not None:
                quantize_weights(block, model.dtype, jax.random.fold_in(key, number))
            return nnx.graphdef(block), nnx.state(block, nnx.Not((is_trained, nnx.RngState)))

        def run(weights: Arrays, fixed: Any, x: jax.Array) -> tuple[tuple[jax.Array, jax.Array], Found]:
            (graph, rest), layer, (microbatch, key) = fixed
            weights = jax.tree.map(Placement.for_module, self._of_kind(kind, self.placements[0]), weights)
            tokens, key = Tokens(*microbatch[2:]), subkey(key, layer)
            block = nnx.merge(graph, weights, rest, random_state(example, key, model.axes.tokens), copy=True)
            y, found = run_block(block, x, tokens, key)
            if not found or auxiliary_scale is None:
                return (y, jnp.float32(0)), found
            return (y, auxiliary_scale * auxiliary_loss(found)), found

        model, stacks = self.model, self.stages.stacks(kind)
        example = model.blocks[self.stages.kinds.index(kind)]
        graph, narrowed, own = nnx.graphdef(example), castable(example), flatten_dict(self._of_kind(kind, parameters))
        dtypes = unflatten_dict({path: model.dtype if path in narrowed else x.dtype for path, x in own.items()})
        weights = self._to_stage(kind, self.placements[0], parameters, dtypes)
        numbers = jnp.array([np.resize(stack or 0, max(map(len, stacks))) for stack in stacks])
        entries = numbers[model.axes.pipeline.index()], weights, self._to_stage(kind, self.placements[1], buffers)
        fixed = with_lean_scans(functools.partial(jax.lax.map, prepare), entries)
        return Stack(rematerialized(run, model.remat, in_loop=True), weights, fixed)
