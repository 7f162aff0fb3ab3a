"""A batch's loss and gradients: the program that each device runs, inside one `shard_map` over the whole mesh.

A device differentiates its own share of the loss. The collectives within the layers transpose exactly, so the shares'
gradients need only be summed, once, over the devices that store the same shard of a parameter.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.layers import Transformer
from nybble.layers.distributed.pipelined import Microbatch, Pipelined
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.layer import Path, auxiliary_loss, modules_of
from nybble.layers.linear import Projection, QuantizedWeight, quantize_weights
from nybble.layers.linear.calibration import for_calibration
from nybble.layers.transformer.stack import Found
from nybble.layers.variables import Arrays, arrays_of, is_trained, overlaid, random_state
from nybble.parallel.loops.microbatches import accumulate
from nybble.parallel.loops.scans import with_lean_scans
from nybble.parallel.loops.sources import Source, at_source
from nybble.parallel.pipeline.schedules import Stages
from nybble.train.objectives.objective import Batch, Head, Objective, RunFrozen, StepInputs, Sums
from nybble.train.optimizers.quantized_kernels import on_device
from nybble.train.step.operands import Operands


class Outcome(NamedTuple):
    """What the forward and backward passes over a batch give."""

    loss: jax.Array
    """The mean loss. It leaves out the layers' own losses, such as MoE's balance loss, though the gradients include
    them."""
    statistics: Found
    gradients: Arrays
    """Each is exact in its parameter's dtype, but may come in the narrower one that its kernel wrote."""
    changed_buffers: dict[Path, jax.Array]
    """Those that the forward pass has written to, as batch normalisation does."""
    metrics: dict[str, jax.Array]
    """The means of the objective's further figures."""
    squares: dict[Path, jax.Array] = {}
    """For the gradients whose kernels have summed their squares, float32[devices, parts] that add up to that sum."""


@dataclasses.dataclass(frozen=True)
class ForwardBackward:
    """A batch is [microbatches, examples, ...]. Parameters and buffers are each device's stored shards.

    So is `reference`, which has the arrays in which the objective's reference model, if any, differs from the model.
    """

    sharded: ShardedModel
    objective: Objective
    stages: Stages | None
    """How the blocks are cut into a pipeline's stages, or None without a pipeline."""

    def frozen(self, parameters: Arrays, buffers: Arrays) -> tuple[Transformer, RunFrozen]:
        """Returns this device's module for use without gradients, and the means to run it on stacked microbatches."""
        step = self._inputs(self.sharded, parameters, buffers, {}, None, None)
        model = step.build(None)
        assert isinstance(model, Transformer)
        return model, step.run_reference

    def evaluate(
        self, parameters: Arrays, buffers: Arrays, reference: Arrays, batch: Batch
    ) -> tuple[jax.Array, jax.Array]:
        """The summed loss and its count, with the model in evaluation."""

        loss, count, _ = self._forward(self.sharded.in_evaluation(), parameters, buffers, reference, batch)
        return loss, count

    def input_ranges(self, parameters: Arrays, buffers: Arrays, reference: Arrays, batch: Batch) -> Found:
        """The statistics from which static scales are calibrated."""
        models = {name: for_calibration(getattr(self.sharded, name)) for name in ("plain", "model")}
        return self._forward(dataclasses.replace(self.sharded, **models), parameters, buffers, reference, batch)[2]

    def _forward(
        self, sharded: ShardedModel, parameters: Arrays, buffers: Arrays, reference: Arrays, batch: Batch
    ) -> tuple[jax.Array, jax.Array, Found]:
        def of_microbatch(microbatch: Microbatch) -> tuple[Sums, Found]:
            return self.objective.loss(sharded, step.build(None), microbatch, None)

        step = self._inputs(sharded, parameters, buffers, reference, batch, None)
        microbatches = self.objective.microbatches(step)
        if self.stages:
            sums, found, _ = self._pipelined(sharded, 1).run(parameters, buffers, (microbatches, None))
        else:
            each = with_lean_scans(functools.partial(jax.lax.map, of_microbatch), microbatches)
            sums, found = jax.tree.map(lambda stack: jnp.sum(stack, 0), each)
        return sharded.axes.all.sum(sums.loss), self.objective.counts(step)[0], sharded.axes.all.sum(found)

    def differentiate(
        self, parameters: Arrays, buffers: Arrays, reference: Arrays, batch: Batch, key: jax.Array, operands: Operands
    ) -> Outcome:
        """Runs both passes. Everything that the objective counts weighs the same, whichever microbatch or device has
        it."""
        axes, count = self.sharded.axes, len(jax.tree.leaves(batch)[0])
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))
        step = self._inputs(self.sharded, parameters, buffers, reference, batch, keys)
        targets, tokens = _as_divisors(self.objective.counts(step))
        microbatches, weight_key = (self.objective.microbatches(step), keys), jax.random.fold_in(key, count)
        if self.stages:
            pipelined = self._pipelined(self.sharded, targets)
            sums, statistics, shares = pipelined.run(parameters, buffers, microbatches, 1 / tokens, weight_key)
            own = Outcome(sums.loss, statistics, shares, {}, sums.metrics)  # type: ignore[arg-type]
        else:
            own = self._accumulate(parameters, buffers, operands, microbatches, targets, 1 / tokens, weight_key)
        gradients = jax.tree.map(
            lambda placement, x: placement.replicas.sum(x), self.sharded.placements[0], own.gradients
        )
        changed = jax.tree.map(axes.batch.mean, own.changed_buffers)
        loss, statistics, metrics = axes.all.sum((own.loss, own.statistics, own.metrics))
        return Outcome(loss, statistics, gradients, changed, metrics, own.squares)

    def _accumulate(
        self,
        stored: Arrays,
        buffers: Arrays,
        operands: Operands,
        microbatches: tuple[Microbatch, jax.Array],
        targets: jax.Array,
        auxiliary_scale: jax.Array,
        key: jax.Array,
    ) -> Outcome:
        """Gradient accumulation over the microbatches. The result is this device's share."""
        sharded, count = self.sharded, len(microbatches[1])
        parameters, to_stored = jax.vjp(sharded.take, stored)
        buffers = sharded.for_modules(sharded.take(buffers, 1), 1)
        model = nnx.merge(nnx.graphdef(sharded.model), parameters, buffers, random_state(sharded.model, None))
        if count > 1 and isinstance(model, Transformer):
            quantize_weights(model, model.dtype, key)
        for path, layer in modules_of(model, Projection).items() if operands else ():  # type: ignore[type-abstract]
            if ready := operands.get((*path, "kernel")):
                layer.quantized = QuantizedWeight(on_device(ready))
        graph, rest = nnx.graphdef(model), nnx.state(model, nnx.Not((is_trained, nnx.RngState)))
        # The blocks of a Transformer only read their state. Any other model may write to its buffers.
        writable, written = {} if sharded.is_staged else flatten_dict(buffers), set[Path]()

        @functools.partial(jax.grad, has_aux=True)
        def share(parameters: Arrays, before: dict[Path, jax.Array], microbatch: Microbatch, key: jax.Array) -> tuple:
            streams = random_state(sharded.model, key, sharded.axes.tokens)
            model = nnx.merge(graph, sharded.for_modules(parameters), rest, streams, copy=True)
            nnx.update(model, unflatten_dict(before))
            sums, statistics = self.objective.loss(sharded, model, microbatch, key)
            means = jax.tree.map(lambda each: each / targets, sums)
            now = flatten_dict(arrays_of(model)[1]) if before else {}
            written.update(path for path in before if now[path] is not before[path])
            after = {path: now[path] for path in before}
            return means.loss + auxiliary_scale * auxiliary_loss(statistics), (after, (means, statistics))

        def as_stored(gradients: Arrays) -> Arrays:
            return to_stored(jax.tree.map(lambda total, each: total.astype(each.dtype), gradients, parameters))[0]

        def of_only_microbatch() -> tuple[Arrays, tuple]:
            gradients, others = share(parameters, writable, *jax.tree.map(lambda each: each[0], microbatches))
            return as_stored(gradients), others

        # A kernel's result is a piece of the whole gradient only if it is of all the step's tokens.
        if count == 1 and not sharded.axes.batch + sharded.axes.context:
            sources, (after, (means, statistics)) = with_lean_scans(functools.partial(at_source, of_only_microbatch))
            gradients, squares = self._final(flatten_dict(sources), flatten_dict(stored))
        else:
            totals, after, (means, statistics) = accumulate(
                lambda before, microbatch: share(parameters, before, *microbatch), writable, microbatches
            )
            gradients, squares = as_stored(totals), {}
        changed = {path: after[path] for path in written}
        return Outcome(means.loss, statistics, gradients, changed, means.metrics, squares)

    def _final(
        self, sources: dict[Path, Source], parameters: dict[Path, jax.Array]
    ) -> tuple[Arrays, dict[Path, jax.Array]]:
        """Returns the gradients and their squares. One that is yet to be summed over devices is wide, and has none."""
        placements, gradients, found = flatten_dict(self.sharded.placements[0]), {}, {}
        for path, (values, squares) in sources.items():
            is_final = not placements[path].replicas
            gradients[path] = values if is_final else values.astype(parameters[path].dtype)
            if is_final and squares is not None:
                found[path] = squares.reshape(1, -1)
        return unflatten_dict(gradients), found

    def _inputs(
        self,
        sharded: ShardedModel,
        parameters: Arrays,
        buffers: Arrays,
        reference: Arrays,
        batch: Batch,
        keys: jax.Array | None,
    ) -> StepInputs:
        def build(key: jax.Array | None) -> nnx.Module:
            if not self.stages:
                return sharded.build(sharded.take(parameters), sharded.take(buffers, 1), key)
            pipelined = self._pipelined(sharded, 1)
            return pipelined.ends(pipelined.take_ends(parameters, sharded.placements[0]), buffers, key)

        def run_reference(head: Head, microbatches: Microbatch) -> jax.Array:
            frozen = overlaid(parameters, reference), overlaid(buffers, reference)
            return self._map_forward(sharded, *frozen, head, (microbatches, keys))

        return StepInputs(sharded, batch, keys, build, run_reference)

    def _map_forward(
        self,
        sharded: ShardedModel,
        parameters: Arrays,
        buffers: Arrays,
        head: Head,
        entries: tuple[Microbatch, jax.Array | None],
    ) -> jax.Array:
        """Runs a Transformer's blocks and then `head` on each microbatch with its key, and stacks the results."""

        def of_entry(entry: tuple[Microbatch, jax.Array | None]) -> jax.Array:
            (inputs, _, segment_ids, positions, is_token), key = entry
            model = sharded.build(parts[0], parts[1], key)
            assert isinstance(model, Transformer)
            return head(model, entry[0], model.features(inputs, segment_ids, positions, key, mask=is_token)[0], key)

        def in_place(model: Transformer, microbatch: Microbatch, x: jax.Array, key: jax.Array | None) -> jax.Array:
            """A pipeline adds up its head's results, so each is given the place of its microbatch among zeros."""
            index, targets = microbatch.targets
            result = head(model, microbatch._replace(targets=targets), x, key)
            return jnp.zeros((count, *result.shape), result.dtype).at[index].set(result)

        if not self.stages:
            parts = sharded.take(parameters), sharded.take(buffers, 1)
            return with_lean_scans(functools.partial(jax.lax.map, of_entry), entries)
        (microbatches, keys), count = entries, len(entries[0].inputs)
        numbered = microbatches._replace(targets=(jnp.arange(count), microbatches.targets))
        pipelined = dataclasses.replace(self._pipelined(sharded, 1), head_loss=in_place)
        return sharded.axes.pipeline.sum(pipelined.run(parameters, buffers, (numbered, keys))[0])

    def _pipelined(self, sharded: ShardedModel, targets: jax.Array | int) -> Pipelined:
        def head_loss(model: Transformer, microbatch: Microbatch, x: jax.Array, key: jax.Array | None) -> Sums:
            sums = self.objective.head_loss(sharded, model, microbatch, x, key)
            return jax.tree.map(lambda each: each / targets, sums)

        assert self.stages and isinstance(sharded.model, Transformer)
        return Pipelined(sharded.model, sharded.placements, self.stages, head_loss)


def _as_divisors(counts: jax.Array) -> jax.Array:
    """Replaces a count of zero by one, so that a batch with nothing to count has a loss of zero."""
    return jnp.maximum(counts, 1) if jnp.issubdtype(counts.dtype, jnp.integer) else jnp.where(counts == 0, 1, counts)
