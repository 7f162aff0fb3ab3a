"""The compiled steps of a run, and the state that they carry."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding

from nybble.layers.sharding import placements, shard
from nybble.parallel.regions import per_device
from nybble.train import mixtures
from nybble.train.config import Config
from nybble.train.data import Batch
from nybble.train.errors import UserError
from nybble.train.gradients import Objective, Parameters
from nybble.train.layout import choose_axes, choose_stages, notes_on
from nybble.train.model import build_model, describe_backends, flops_per_token
from nybble.train.optimizer import build_optimizer, build_schedule


class TrainState(NamedTuple):
    step: jax.Array
    """How many steps have finished."""
    parameters: Parameters
    optimizer: optax.OptState
    buffers: Parameters
    """The model's state that no gradient moves: the routers' biases."""


class Program:
    """A config's model, optimizer and mesh, as functions of a TrainState. Building one compiles nothing."""

    def __init__(self, config: Config, vocab_size: int, devices: Sequence[jax.Device] | None = None) -> None:
        self._config, self._vocab_size, devices = config, vocab_size, devices or jax.devices()
        # An argument of the step rather than a constant in it, so that runs with other seeds find it already compiled.
        self._seed = np.uint32(config.run.seed)
        self._optimizer, self._schedule = build_optimizer(config), build_schedule(config)
        try:  # These check their arguments, and run no forward pass.
            model = nnx.eval_shape(lambda: build_model(config, vocab_size))
            axes = choose_axes(config, model, len(devices))
            shard(model, axes)
            self.backends = describe_backends(model)
        except ValueError as error:
            raise UserError(str(error)) from error
        self.mesh, self.mesh_sizes = axes.mesh(devices), axes.sizes
        if idle := {each.process_index for each in devices} - {each.process_index for each in self.mesh.devices.flat}:
            raise UserError(
                f"The mesh takes {self.mesh.size} of the {len(devices)} devices, which leaves {len(idle)} of the "
                "processes with none. Start fewer, or set mesh.data=null."
            )
        self._objective = Objective(model, placements(model), choose_stages(config, model))
        self.notes = notes_on(self._objective.placements[0], self._objective.stages)
        self._specs = jax.tree.map(lambda placement: placement.spec, self._objective.placements)
        self._batch_sharding = NamedSharding(self.mesh, jax.P(None, axes.batch.names or None))
        self.abstract_state = self._placed_state(*map(nnx.to_pure_dict, nnx.state(model, nnx.Param, ...)))
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state.parameters))
        self.flops_per_token = flops_per_token(model, config.data.seq_len)
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self._train = jax.jit(self._update, donate_argnums=0, out_shardings=(self._shardings, None))
        self._evaluate = jax.jit(self._summed_loss)

    @functools.cached_property
    def local_rows(self) -> np.ndarray:
        """The rows of each batch that this process's devices take. A step is given these alone, in this order."""
        rows = np.arange(self._config.data.batch_size).reshape(self._config.data.microbatches, -1)
        held = self._batch_sharding.addressable_devices_indices_map(rows.shape).values()
        return np.unique([rows[index] for index in held])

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
            loss, _, gradients = jax.jit(self._differentiate)(state, self._microbatches(batch), self._seed)
        return loss, gradients

    def lower(self, platform: str) -> jax.stages.Lowered:
        """The training step, with no state or data at hand. The devices need not exist."""
        data = self._config.data
        shape = data.microbatches, data.batch_size // data.microbatches, data.seq_len
        rows: Any = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self._batch_sharding)
        batch = Batch(*[rows] * (4 if data.mask_documents else 2))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            traced = self._train.trace(self.abstract_state, batch, self._seed)
        return traced.lower(lowering_platforms=(platform,))

    def _new_state(self) -> TrainState:
        model = build_model(self._config, self._vocab_size)
        return self._state_of(*map(nnx.to_pure_dict, nnx.state(model, nnx.Param, ...)))

    def _state_of(self, parameters: Parameters, buffers: Parameters) -> TrainState:
        return TrainState(jnp.zeros((), jnp.int32), parameters, self._optimizer.init(parameters), buffers)

    def _placed_state(self, parameters: Parameters, buffers: Parameters) -> TrainState:
        """The state's types and shardings. The optimizer's moments lie as their parameters do."""

        def place(leaf: Any, spec: jax.P | None = None, memory: str | None = None) -> Any:
            sharding = NamedSharding(self.mesh, jax.P() if spec is None else spec, memory_kind=memory)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        def place_in_optimizer(part: Any) -> Any:
            memory = "pinned_host" if self._config.mesh.offload_optimizer else None
            if not isinstance(part, dict):
                return place(part)
            return jax.tree.map(functools.partial(place, memory=memory), part, self._specs[0])

        state = jax.eval_shape(self._state_of, parameters, buffers)
        optimizer = jax.tree.map(place_in_optimizer, state.optimizer, is_leaf=lambda part: isinstance(part, dict))
        parameters, buffers = jax.tree.map(place, (state.parameters, state.buffers), self._specs)
        return TrainState(place(state.step), parameters, optimizer, buffers)

    def _microbatches(self, batch: Batch) -> Batch:
        """[local rows, seq] on the host to [microbatch, rows, seq] on the mesh."""
        data = self._config.data

        def place(rows: np.ndarray) -> jax.Array:
            shape = data.microbatches, data.batch_size // data.microbatches, rows.shape[-1]
            local = rows.reshape(data.microbatches, -1, rows.shape[-1])
            return jax.make_array_from_process_local_data(self._batch_sharding, local, shape)

        return jax.tree.map(place, batch)

    def _update(self, state: TrainState, batch: Batch, seed: jax.Array) -> tuple[TrainState, dict[str, jax.Array]]:
        loss, statistics, gradients = self._differentiate(state, batch, seed)
        if self._config.mesh.offload_optimizer:
            state = state._replace(optimizer=jax.device_put(state.optimizer, jax.memory.Space.Device))
        norm = optax.tree.norm(gradients)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.parameters)
        model = nnx.merge(nnx.graphdef(self._objective.model), state.parameters, state.buffers)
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

    def _differentiate(self, state: TrainState, batch: Batch, seed: jax.Array) -> Any:
        on_each = self._on_each_device(self._objective.differentiate, [jax.P()], (jax.P(), jax.P(), self._specs[0]))
        return on_each(state.parameters, state.buffers, batch, jax.random.fold_in(jax.random.key(seed), state.step))

    def _summed_loss(self, parameters: Parameters, buffers: Parameters, batch: Batch) -> tuple[jax.Array, jax.Array]:
        on_each = self._on_each_device(self._objective.evaluate, [], jax.P())
        return on_each(parameters, buffers, batch), jnp.sum(batch.targets >= 0)

    def _on_each_device(self, function: Callable[..., Any], more_specs: list[jax.P], out_specs: Any) -> Any:
        in_specs = *self._specs, self._batch_sharding.spec, *more_specs
        return per_device(function, self.mesh.abstract_mesh, in_specs, out_specs)
