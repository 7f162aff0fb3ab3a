"""The compiled steps of a run, and the state that they carry."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding

from nybble.framework.routing import RouterStatistics
from nybble.layers.linear import quantize_weights
from nybble.parallel.mesh import BATCH_AXES, batch_shards, make_mesh, parameter_spec
from nybble.train import mixtures
from nybble.train.config import Config
from nybble.train.data import Batch
from nybble.train.errors import UserError
from nybble.train.loss import summed_cross_entropy
from nybble.train.model import build_model, describe_backends, flops_per_token
from nybble.train.optimizer import build_optimizer, build_schedule

type Parameters = dict[str, Any]
type Statistics = dict[int, RouterStatistics]


class TrainState(NamedTuple):
    step: jax.Array
    """How many steps have finished."""
    parameters: Parameters
    optimizer: optax.OptState
    buffers: Parameters
    """The model's state that no gradient moves: the routers' biases."""


class Program:
    """A config's model, optimizer and mesh, as functions of a TrainState. Building one compiles nothing."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        self._config, self._vocab_size = config, vocab_size
        # An argument of the step rather than a constant in it, so that runs with other seeds find it already compiled.
        self._seed = np.uint32(config.run.seed)
        self._optimizer, self._schedule = build_optimizer(config), build_schedule(config)
        try:  # These check their arguments, and run no forward pass.
            self.mesh = make_mesh(config.mesh.data, config.mesh.fsdp)
            model = nnx.eval_shape(lambda: build_model(config, vocab_size))
            self.backends = describe_backends(model)
            self.abstract_state = jax.tree.map(self._place, jax.eval_shape(self._new_state))
        except ValueError as error:
            raise UserError(str(error)) from error
        data, shards = config.data, batch_shards(self.mesh)
        if data.batch_size % (data.microbatches * shards):
            raise UserError(
                f"data.batch_size = {data.batch_size} must be a multiple of {data.microbatches * shards}: "
                f"{data.microbatches} microbatches on each of {shards} devices."
            )
        self._graph = nnx.graphdef(model)
        self._batch_sharding = NamedSharding(self.mesh, jax.P(None, BATCH_AXES))
        rows = np.arange(data.batch_size).reshape(data.microbatches, -1)
        held = self._batch_sharding.addressable_devices_indices_map(rows.shape).values()
        self.local_rows = np.unique([rows[index] for index in held])
        """The rows of each batch that this process's devices take. A step is given these alone, in this order."""
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state.parameters))
        self.flops_per_token = flops_per_token(model, data.seq_len)
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self._train = jax.jit(self._update, donate_argnums=0, out_shardings=(self._shardings, None))
        self._evaluate = jax.jit(self._summed_loss)

    def initial_state(self) -> TrainState:
        return jax.jit(self._new_state, out_shardings=self._shardings)()

    def train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        """Consumes `state`. A step whose loss or gradient is not finite changes nothing but the step count."""
        with jax.set_mesh(self.mesh):
            return self._train(state, self._microbatches(batch), self._seed)

    def eval_step(self, state: TrainState, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The summed loss, and the number of targets in it."""
        with jax.set_mesh(self.mesh):
            return self._evaluate(state.parameters, state.buffers, self._microbatches(batch))

    def gradients(self, state: TrainState, batch: Batch) -> tuple[jax.Array, Parameters]:
        """The loss and the raw gradients that `train_step` would use."""
        with jax.set_mesh(self.mesh):
            (loss, _), gradients = jax.jit(self._loss_and_gradients)(state, self._microbatches(batch), self._seed)
        return loss, gradients

    def _new_state(self) -> TrainState:
        parameters, buffers = map(
            nnx.to_pure_dict, nnx.state(build_model(self._config, self._vocab_size), nnx.Param, ...)
        )
        return TrainState(jnp.zeros((), jnp.int32), parameters, self._optimizer.init(parameters), buffers)

    def _place(self, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self.mesh, parameter_spec(leaf.shape, self.mesh))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def _microbatches(self, batch: Batch) -> Batch:
        """[local rows, seq] on the host to [microbatch, rows, seq] on the mesh."""
        data = self._config.data

        def place(rows: np.ndarray) -> jax.Array:
            shape = data.microbatches, data.batch_size // data.microbatches, rows.shape[-1]
            local = rows.reshape(data.microbatches, -1, rows.shape[-1])
            return jax.make_array_from_process_local_data(self._batch_sharding, local, shape)

        return jax.tree.map(place, batch)

    def _update(self, state: TrainState, batch: Batch, seed: jax.Array) -> tuple[TrainState, dict[str, jax.Array]]:
        (loss, statistics), gradients = self._loss_and_gradients(state, batch, seed)
        norm = optax.tree.norm(gradients)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.parameters)
        model = nnx.merge(self._graph, state.parameters, state.buffers)
        for index, of_block in statistics.items():
            model.blocks[index].mlp.update_bias(of_block.load)
        buffers = nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.Param)))
        updated = state._replace(
            parameters=optax.apply_updates(state.parameters, updates), optimizer=optimizer, buffers=buffers
        )
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        # The optimizer's own count, which leaves skipped steps out.
        count = optax.tree.get_all_with_path(state.optimizer, "count")[0][-1]
        metrics = {"loss": loss, "grad_norm": norm, "lr": jnp.asarray(self._schedule(count)), "skipped": ~finite}
        metrics |= mixtures.metrics(statistics)
        return optax.tree.where(finite, updated, state)._replace(step=state.step + 1), metrics

    def _loss_and_gradients(
        self, state: TrainState, batch: Batch, seed: jax.Array
    ) -> tuple[tuple[jax.Array, Statistics], Parameters]:
        """Every token of the batch weighs the same, whichever microbatch or device it falls to.

        The gradients include those of the mixtures' auxiliary losses, and the loss does not.
        """
        count = self._config.data.microbatches
        targets, tokens = (jnp.maximum(jnp.sum(mask), 1) for mask in (batch.targets >= 0, batch.is_token))
        step_key = jax.random.fold_in(jax.random.key(seed), state.step)
        model = nnx.merge(self._graph, state.parameters, state.buffers)
        if count > 1:
            quantize_weights(model, model.dtype, jax.random.fold_in(step_key, count))
        graph, (parameters, rest) = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)

        @functools.partial(jax.grad, has_aux=True)
        def share(parameters: nnx.State, rows: Batch, index: jax.Array | int) -> tuple[jax.Array, Any]:
            model = nnx.merge(graph, rest, parameters, copy=True)
            loss, statistics = _summed_loss(model, rows, jax.random.fold_in(step_key, index))
            loss /= targets
            return loss + sum(each.loss for each in statistics.values()) / tokens, (loss, statistics)

        def accumulate(total: Any, microbatch: tuple[Batch, jax.Array]) -> tuple[Any, Any]:
            gradients, results = share(parameters, *microbatch)
            return optax.tree.add(total, gradients), results

        if count == 1:
            gradients, results = share(parameters, jax.tree.map(lambda rows: rows[0], batch), 0)
        else:
            gradients, results = jax.lax.scan(accumulate, optax.tree.zeros_like(parameters), (batch, jnp.arange(count)))
            results = jax.tree.map(lambda each: jnp.sum(each, 0), results)
        return results, nnx.to_pure_dict(gradients)

    def _summed_loss(self, parameters: Parameters, buffers: Parameters, batch: Batch) -> tuple[jax.Array, jax.Array]:
        def of_microbatch(rows: Batch) -> jax.Array:
            model = nnx.merge(self._graph, parameters, buffers)
            model.eval()
            return _summed_loss(model, rows, None)[0]

        return jnp.sum(jax.lax.map(of_microbatch, batch)), jnp.sum(batch.targets >= 0)


def _summed_loss(model: Any, rows: Batch, key: jax.Array | None) -> tuple[jax.Array, Statistics]:
    logits, statistics = model.with_statistics(rows.inputs, rows.segment_ids, rows.positions, key, mask=rows.is_token)
    return summed_cross_entropy(logits, rows.targets), statistics
