"""A batch's loss and gradients: the program that each device runs, inside one `shard_map` over the whole mesh.

A device differentiates its own share of the loss. The collectives within the layers transpose exactly, so the shares'
gradients need only be summed, once, over the devices that store the same piece of a parameter.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from nybble.framework.routing import RouterStatistics
from nybble.layers import Transformer
from nybble.layers.linear import quantize_weights, subkey
from nybble.layers.pipelined import Pipelined
from nybble.parallel.schedules import Stages
from nybble.train.data import Batch

type Parameters = dict[str, Any]
type Statistics = dict[int, RouterStatistics]


class _Rows(NamedTuple):
    """A Batch, cut to this device's part of the context."""

    inputs: jax.Array
    targets: jax.Array
    segment_ids: jax.Array | None
    positions: jax.Array | None
    is_token: jax.Array


@dataclasses.dataclass(frozen=True)
class Objective:
    """A batch is [microbatch, rows, seq]. States are each device's stored pieces."""

    model: Transformer
    """Sharded, and with only the types of its arrays."""
    placements: tuple[Any, Any]
    stages: Stages

    @property
    def specs(self) -> tuple[Any, Any]:
        return jax.tree.map(lambda placement: placement.spec, self.placements)

    def evaluate(self, parameters: Parameters, buffers: Parameters, batch: Batch) -> jax.Array:
        """The loss, summed over the targets, with the model in evaluation."""

        def of_microbatch(rows: _Rows) -> jax.Array:
            return self._forward(nnx.merge(nnx.graphdef(model), self._take(parameters), buffers), rows, None)[0]

        model = nnx.clone(self.model)
        model.eval()
        if self.model.axes.pipeline:
            loss = Pipelined(model, self.placements, self.stages).run(parameters, buffers, (self._rows(batch), None))[0]
        else:
            loss = jnp.sum(jax.lax.map(of_microbatch, self._rows(batch)))
        return self.model.axes.all.sum(loss)

    def differentiate(
        self, parameters: Parameters, buffers: Parameters, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Statistics, Parameters]:
        """Every token of the batch weighs the same, whichever microbatch or device it falls to.

        The gradients include those of the mixtures' auxiliary losses, and the loss does not.
        """
        axes, count = self.model.axes, len(batch.inputs)
        counts = axes.batch.sum(jnp.stack([jnp.sum(batch.targets >= 0), jnp.sum(batch.is_token)]))
        targets, tokens = jnp.maximum(counts, 1)
        microbatches = self._rows(batch), jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))
        run = Pipelined(self.model, self.placements, self.stages).run if axes.pipeline else self._accumulate
        weight_key = jax.random.fold_in(key, count)
        loss, statistics, gradients = run(parameters, buffers, microbatches, targets, 1 / tokens, weight_key)
        return *axes.all.sum((loss, statistics)), self._each(lambda placement, x: placement.replicas.sum(x), gradients)

    def _accumulate(
        self, pieces: Parameters, buffers: Parameters, microbatches: Any, targets: Any, auxiliary_scale: Any, key: Any
    ) -> tuple[jax.Array, Statistics, Parameters]:
        """As `Pipelined.run`, on one stage."""
        parameters, to_pieces = jax.vjp(self._take, pieces)
        model, count = nnx.merge(nnx.graphdef(self.model), parameters, buffers), len(microbatches[1])
        if count > 1:
            quantize_weights(model, model.dtype, key)
        graph, rest = nnx.graphdef(model), nnx.state(model, nnx.Not(nnx.Param))

        @functools.partial(jax.grad, has_aux=True)
        def share(parameters: Parameters, rows: _Rows, key: jax.Array) -> tuple[jax.Array, Any]:
            value, statistics = self._forward(nnx.merge(graph, parameters, rest, copy=True), rows, key)
            value /= targets
            return value + auxiliary_scale * sum(each.loss for each in statistics.values()), (value, statistics)

        def accumulate(total: Any, microbatch: tuple[_Rows, jax.Array]) -> tuple[Any, Any]:
            gradients, results = share(parameters, *microbatch)
            return optax.tree.add(total, gradients), results

        if count == 1:
            gradients, results = share(parameters, *jax.tree.map(lambda each: each[0], microbatches))
        else:
            gradients, results = jax.lax.scan(accumulate, optax.tree.zeros_like(parameters), microbatches)
            results = jax.tree.map(lambda each: jnp.sum(each, 0), results)
        return *results, *to_pieces(gradients)

    def _forward(self, model: Transformer, rows: _Rows, key: Any) -> tuple[jax.Array, Statistics]:
        x, statistics = model.features(rows.inputs, rows.segment_ids, rows.positions, key, mask=rows.is_token)
        return model.summed_loss(x, rows.targets, subkey(key, len(model.blocks))), statistics

    def _rows(self, batch: Batch) -> _Rows:
        axes, rows = self.model.axes, _Rows(*batch, batch.is_token)  # type: ignore[arg-type]
        if axes.context and rows.positions is None:
            rows = rows._replace(positions=jax.lax.broadcasted_iota(jnp.int32, rows.inputs.shape, 2))
        return jax.tree.map(jax.vmap(axes.context_part), rows)

    def _take(self, pieces: Parameters) -> Parameters:
        return self._each(lambda placement, x: placement.take(x), pieces)

    def _each(self, function: Any, parameters: Parameters) -> Parameters:
        return jax.tree.map(function, self.placements[0], parameters)
