"""A Transformer as the stages of a pipeline, inside `shard_map`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nybble.layers.linear import quantize_weights, subkey
from nybble.layers.remat import rematerialized
from nybble.layers.statistics import call_with_statistics
from nybble.layers.transformer import Block, Transformer, cast_matrices
from nybble.parallel.pipeline import Pipeline, Stack
from nybble.parallel.placement import Placement
from nybble.parallel.schedules import Stages


@dataclasses.dataclass(frozen=True)
class Pipelined:
    """States are nested dicts of each device's stored pieces."""

    model: Transformer
    """Sharded, and with only the types of its arrays."""
    placements: tuple[Any, Any]
    """Of the parameters, and of the buffers."""
    stages: Stages

    def run(
        self,
        parameters: Any,
        buffers: Any,
        microbatches: Any,
        target_count: jax.Array | int = 1,
        auxiliary_scale: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, dict[int, Any], Any]:
        """This device's share of the summed loss, of each mixture's statistics and, given a `key`, of the gradients.

        `microbatches` are (rows, key) pairs, stacked. Rows have `inputs`, `targets`, `segment_ids`, `positions` and
        `is_token`. The loss is divided by `target_count`. The gradients include `auxiliary_scale` times the mixtures'
        losses.
        """
        without_blocks = nnx.clone(self.model)
        without_blocks.blocks = nnx.List()
        ends_graph, of_ends = (
            nnx.graphdef(without_blocks),
            {name: buffers[name] for name in buffers if name != "blocks"},
        )

        def embed(ends: Any, microbatch: Any) -> jax.Array:
            return nnx.merge(ends_graph, ends, of_ends).embed(microbatch[0].inputs)

        def loss_of(ends: Any, microbatch: Any, y: jax.Array) -> jax.Array:
            (rows, key), model = microbatch, nnx.merge(ends_graph, ends, of_ends)
            return model.summed_loss(y, rows.targets, subkey(key, len(self.model.blocks))) / target_count

        (ends, _), to_pieces = jax.vjp(self._distribute, parameters)
        stacks = [self._stack(kind, parameters, buffers, auxiliary_scale, key) for kind in self._kinds]
        pipeline = Pipeline(self.model.axes.pipeline, self.stages, embed, loss_of, ends, stacks, microbatches)
        sums = pipeline.run(with_gradients=key is not None)
        of_layers = ((layer, sums.statistics[kind]) for layer, kind in enumerate(self.stages.kinds))
        statistics = {layer: each._make(x[layer] for x in each) for layer, each in of_layers if each is not None}
        return sums.loss, statistics, None if key is None else to_pieces((sums.of_ends, sums.of_stacks))[0]

    @property
    def _kinds(self) -> range:
        return range(max(self.stages.kinds) + 1)

    def _distribute(self, parameters: Any) -> tuple[Any, list[Any]]:
        """This is linear, and its transpose takes the gradients back to where the parameters are stored."""
        placements, names = self.placements[0], [name for name in parameters if name != "blocks"]
        ends = {name: jax.tree.map(Placement.take, placements[name], parameters[name]) for name in names}
        return ends, [self._deal(kind, placements, parameters) for kind in self._kinds]

    def _deal(self, kind: int, placements: Any, state: Any, dtypes: Any = None) -> Any:
        """This stage's layers of one kind, stacked, and cast before they travel."""

        def deal(placement: Placement, dtype: Any, *pieces: jax.Array) -> jax.Array:
            return placement.deal([[pieces[layers.index(layer)].astype(dtype) for layer in stack] for stack in stacks])

        stacks = self.stages.stacks(kind)
        layers = [layer for stack in stacks for layer in stack]
        blocks = [state.get("blocks", {}).get(layer, {}) for layer in layers]
        dtypes = jax.tree.map(lambda each: each.dtype, dtypes or blocks[0])
        return jax.tree.map(deal, placements.get("blocks", {}).get(layers[0], {}), dtypes, *blocks)

    def _stack(self, kind: int, parameters: Any, buffers: Any, auxiliary_scale: Any, key: jax.Array | None) -> Stack:
        def prepare(entry: tuple[jax.Array, Any, Any]) -> Any:
            number, *state = entry
            block = nnx.merge(graph, *state, copy=True)
            if key is not None:
                quantize_weights(block, model.dtype, jax.random.fold_in(key, number))
            return nnx.graphdef(block), nnx.state(block, nnx.Not(nnx.Param))

        def run(weights: Any, fixed: Any, x: jax.Array) -> Any:
            (graph, rest), layer, (rows, key) = fixed
            block = nnx.merge(graph, weights, rest, copy=True)
            y, found = call_with_statistics(
                block, Block, x, rows.segment_ids, rows.positions, subkey(key, layer), mask=rows.is_token
            )
            return (y, jnp.float32(0) if found is None or key is None else auxiliary_scale * found.loss), found

        model, stacks = self.model, self.stages.stacks(kind)
        example = model.blocks[self.stages.kinds.index(kind)]
        graph, types = nnx.graphdef(example), nnx.state(example, nnx.Param)
        dtypes = nnx.to_pure_dict(jax.eval_shape(functools.partial(cast_matrices, dtype=model.dtype), types))
        weights = self._deal(kind, self.placements[0], parameters, dtypes)
        numbers = jnp.array([np.resize(stack or 0, max(map(len, stacks))) for stack in stacks])
        entries = numbers[model.axes.pipeline.index()], weights, self._deal(kind, self.placements[1], buffers)
        return Stack(rematerialized(run, model.remat, in_loop=True), weights, jax.lax.map(prepare, entries))
