"""The compiled steps of a run, and the state that they carry."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from nybble.layers.sharding import placements, shard
from nybble.pallas_kernels.mosaic.private_jax import remembering_ptxas_version
from nybble.pallas_kernels.quantize import probes
from nybble.parallel.regions import per_device
from nybble.train.config import Config
from nybble.train.data import Batch
from nybble.train.distributed import xla_flags
from nybble.train.errors import UserError
from nybble.train.hugging_face.loading import load_weights
from nybble.train.models.building import abstract_model, build_model, describe_backends, flops_per_token
from nybble.train.optimizers.muon import Orthogonalizer
from nybble.train.optimizers.update import AdamW, Gradients, Muon, clipped
from nybble.train.step import moe_metrics
from nybble.train.step.compilation import Compilation
from nybble.train.step.gradients import Objective, Parameters, Statistics
from nybble.train.step.layout import choose_axes, choose_stages, notes_on
from nybble.train.step.numerics import Numerics, Probes
from nybble.train.step.sparsity import build_sparsifier
from nybble.train.step.step_cache import StoredStep


class TrainState(NamedTuple):
    step: jax.Array
    """How many steps have finished."""
    parameters: Parameters
    optimizer: optax.OptState
    buffers: Parameters
    """The model's state that no gradient moves: the routers' biases, and the sparse layers' masks."""


class Program:
    """A config's model, optimizer and mesh, as functions of a TrainState. Building one compiles nothing."""

    def __init__(
        self, config: Config, vocab_size: int, devices: Sequence[jax.Device] | None = None, cache: Path | None = None
    ) -> None:
        """The training step is kept in the folder `cache` once it has been compiled, and looked for there before."""
        self._config, self._vocab_size, devices = config, vocab_size, devices or jax.devices()
        # An argument rather than a constant, so that runs with other seeds find their programs already compiled.
        self._seed = np.uint32(config.run.seed)
        model = abstract_model(config, vocab_size)
        axes = choose_axes(config, model, len(devices))
        try:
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
        layout = self._objective.placements[0], self.mesh.abstract_mesh
        self._sparsifier = build_sparsifier(config, model, *layout)
        self._optimizer = AdamW(config)
        if config.optimizer.name == "muon":
            self._optimizer = Muon(config, Orthogonalizer.of(model, *layout))
        self.notes = notes_on(config, axes, self._objective.placements[0], self._objective.stages)
        self._batch_sharding = NamedSharding(self.mesh, jax.P(None, axes.batch.names or None))
        self.abstract_state = self._placed_state(self.mesh)
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state.parameters))
        self.flops_per_token = flops_per_token(model, config.data.seq_len)
        stored = StoredStep.of(cache, config, vocab_size, list(self.mesh.devices.flat)) if cache else None
        self._train, self._evaluate = Compilation(self._lower, stored), jax.jit(self._summed_loss)
        self._examine = jax.jit(self._run_probes)
        self._gradients = jax.jit(functools.partial(self._differentiate, self._objective))

    @functools.cached_property
    def local_rows(self) -> np.ndarray:
        """The rows of each batch that this process's devices take. A step is given these alone, in this order."""
        rows = np.arange(self._config.data.batch_size).reshape(self._config.data.microbatches, -1)
        held = self._batch_sharding.addressable_devices_indices_map(rows.shape).values()
        return np.unique([rows[index] for index in held])

    @property
    def steps_ahead(self) -> int:
        """How many the host may dispatch beyond the one whose results it waits for."""
        # CPU devices share the host's cores, so running ahead gains nothing, and JAX 0.11.2 can deadlock on it.
        return 0 if self.mesh.devices.flat[0].platform == "cpu" else 2

    def initial_state(self, to_train: bool = False) -> TrainState:
        """If it is `to_train`, the step is loaded or lowered while XLA compiles this."""
        lowered = jax.jit(self._new_state, out_shardings=_shardings(self.abstract_state)).lower(self._seed)
        with ThreadPoolExecutor(1) as pool:
            compiled = pool.submit(lowered.compile)
            if to_train:
                self._train.begin()
        state = compiled.result()(self._seed)
        if self._config.model.init_from is None:
            return state
        jax.tree.map(lambda array: array.delete(), state.parameters)  # So that the two are never held together.
        return self.with_pretrained_weights(state)

    def with_pretrained_weights(self, state: TrainState) -> TrainState:
        """Those of `model.init_from`. Its own parameters are not read."""
        source, flat = self._config.model.init_from, flatten_dict(self.abstract_state.parameters)
        assert source is not None
        buffers = flatten_dict(state.buffers)
        loaded = flatten_dict(load_weights(source, self._objective.model, unflatten_dict(flat | buffers)))
        parameters, buffers = (unflatten_dict({path: loaded[path] for path in each}) for each in (flat, buffers))
        return state._replace(parameters=parameters, buffers=buffers)

    def train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        """Consumes `state`. A step whose loss or gradient is not finite changes nothing but the step count."""
        return self._train(state, self._microbatches(batch), self._seed)

    def eval_step(self, state: TrainState, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The summed loss, and the number of targets in it."""
        with jax.set_mesh(self.mesh):
            return self._evaluate(state.parameters, state.buffers, self._microbatches(batch))

    def gradients(self, state: TrainState, batch: Batch) -> tuple[jax.Array, Parameters]:
        """The loss and the raw gradients that `train_step` would use."""
        with jax.set_mesh(self.mesh):
            loss, _, gradients = self._gradients(state, self._microbatches(batch), self._seed)
        return loss, gradients

    def numerics(self, state: TrainState, batch: Batch) -> Numerics:
        """Of the operands that `train_step` would multiply. This is a program of its own, so that one pays nothing."""
        if not self._probes.paths:
            return {}
        with jax.set_mesh(self.mesh), probes.listen() as reports:
            jax.block_until_ready(self._examine(state, self._microbatches(batch), self._seed))
        return self._probes.summarize(reports)

    def trace(self) -> jax.stages.Traced:
        """The training step, with no state or data at hand. The devices need not exist."""
        mesh = self.mesh.abstract_mesh  # Imaginary GPUs have no host memory to offload to, and this has.
        state, batch = self._placed_state(mesh), self._abstract_batch(mesh)
        with jax.sharding.use_abstract_mesh(mesh):
            return self._jit_update(state).trace(state, batch, self._seed)

    def compile(self, options: dict[str, Any] | None = None) -> jax.stages.Compiled:
        """The same under these options of XLA's."""
        devices = tuple(self.mesh.devices.flat)
        platform = "cpu" if devices[0].platform == "cpu" else "cuda"
        with remembering_ptxas_version():
            lowered = self.trace().lower(lowering_platforms=(platform,))
        return lowered.compile(options, device_assignment=devices)

    def _lower(self) -> jax.stages.Lowered:
        state, batch = self.abstract_state, self._abstract_batch(self.mesh)
        with jax.set_mesh(self.mesh), remembering_ptxas_version():
            return self._jit_update(state).lower(state, batch, self._seed)

    def _jit_update(self, state: TrainState) -> Any:
        shardings, options = (_shardings(state), None), xla_flags.for_step()
        return jax.jit(self._update, donate_argnums=0, out_shardings=shardings, compiler_options=options)

    def _new_state(self, seed: jax.Array) -> TrainState:
        return self._state_of(*_arrays_of(build_model(self._config, self._vocab_size, seed)))

    def _state_of(self, parameters: Parameters, buffers: Parameters) -> TrainState:
        return TrainState(jnp.zeros((), jnp.int32), parameters, self._optimizer.init(parameters), buffers)

    def _placed_state(self, mesh: Mesh | AbstractMesh) -> TrainState:
        """The state's types and shardings. The optimizer's moments lie as their parameters do."""

        def place(leaf: Any, spec: jax.P | None = None, memory: str | None = None) -> Any:
            sharding = NamedSharding(mesh, jax.P() if spec is None else spec, memory_kind=memory)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        def place_in_optimizer(part: Any) -> Any:
            memory = "pinned_host" if self._config.mesh.offload_optimizer else None
            if not isinstance(part, dict):
                return place(part)
            specs = flatten_dict(self._objective.specs[0])
            return unflatten_dict({path: place(x, specs[path], memory) for path, x in flatten_dict(part).items()})

        state = jax.eval_shape(self._state_of, *_arrays_of(self._objective.model))
        optimizer = jax.tree.map(place_in_optimizer, state.optimizer, is_leaf=lambda part: isinstance(part, dict))
        parameters, buffers = jax.tree.map(place, (state.parameters, state.buffers), self._objective.specs)
        return TrainState(place(state.step), parameters, optimizer, buffers)

    def _abstract_batch(self, mesh: Mesh | AbstractMesh) -> Batch:
        data = self._config.data
        shape = data.microbatches, data.batch_size // data.microbatches, data.seq_len
        rows: Any = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(mesh, self._batch_sharding.spec))
        return Batch(*[rows] * (4 if data.mask_documents else 2))

    def _microbatches(self, batch: Batch) -> Batch:
        """[local rows, seq] on the host to [microbatch, rows, seq] on the mesh."""
        data = self._config.data

        def place(rows: np.ndarray) -> jax.Array:
            shape = data.microbatches, data.batch_size // data.microbatches, rows.shape[-1]
            local = rows.reshape(data.microbatches, -1, rows.shape[-1])
            return jax.make_array_from_process_local_data(self._batch_sharding, local, shape)

        return jax.tree.map(place, batch)

    def _update(self, state: TrainState, batch: Batch, seed: jax.Array) -> tuple[TrainState, dict[str, jax.Array]]:
        def unless_skipped(new: jax.Array, old: jax.Array) -> jax.Array:
            return old if new is old else jnp.where(finite, new, old)

        step, sparsifier = state.step + 1, self._sparsifier
        buffers = sparsifier.before_passes(step, state.parameters, state.buffers)
        loss, statistics, gradients = self._differentiate(self._objective, state._replace(buffers=buffers), batch, seed)
        gradients, buffers, survivors = sparsifier.before_clipping(step, state.parameters, gradients, buffers)
        norm = optax.tree.norm(gradients)
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        gradients = clipped(gradients, norm, self._config.optimizer.clip_norm)
        gradients = sparsifier.after_clipping(state.parameters, gradients, buffers)
        given = Gradients(gradients, survivors, norm, finite)
        parameters, optimizer = self._optimizer.update(given, state.parameters, state.optimizer)
        settled = self._settled(parameters, sparsifier.after_update(step, parameters, buffers), statistics)
        parameters, buffers = jax.tree.map(unless_skipped, settled, [parameters, state.buffers])
        metrics = {"loss": loss, "grad_norm": norm, "lr": self._optimizer.rate(state.optimizer), "skipped": ~finite}
        metrics |= moe_metrics.metrics(statistics) | sparsifier.metrics(buffers)
        return TrainState(step, parameters, optimizer, buffers), metrics

    def _settled(self, parameters: Parameters, buffers: Parameters, statistics: Statistics) -> list[Parameters]:
        """Both, after what the model itself does between steps."""
        model = nnx.merge(nnx.graphdef(self._objective.model), parameters, buffers)
        model.constrain()
        for index, of_block in statistics.items():
            model.blocks[index].mlp.update_bias(of_block.load)
        return _arrays_of(model)

    @functools.cached_property
    def _probes(self) -> Probes:
        return Probes(self._objective)

    def _run_probes(self, state: TrainState, batch: Batch, seed: jax.Array) -> jax.Array:
        buffers = self._probes.attach(self._sparsifier.before_passes(state.step + 1, state.parameters, state.buffers))
        return self._differentiate(self._probes.objective, state._replace(buffers=buffers), batch, seed)[0]

    def _differentiate(self, objective: Objective, state: TrainState, batch: Batch, seed: jax.Array) -> Any:
        in_specs, out_specs = (
            (*objective.specs, self._batch_sharding.spec, jax.P()),
            (jax.P(), jax.P(), objective.specs[0]),
        )
        on_each = per_device(objective.differentiate, self.mesh.abstract_mesh, in_specs, out_specs)
        return on_each(state.parameters, state.buffers, batch, jax.random.fold_in(jax.random.key(seed), state.step))

    def _summed_loss(self, parameters: Parameters, buffers: Parameters, batch: Batch) -> tuple[jax.Array, jax.Array]:
        in_specs = *self._objective.specs, self._batch_sharding.spec
        on_each = per_device(self._objective.evaluate, self.mesh.abstract_mesh, in_specs, jax.P())
        return on_each(parameters, buffers, batch), jnp.sum(batch.targets >= 0)


def _arrays_of(model: nnx.Module) -> list[Parameters]:
    """Its parameters, and its buffers."""
    return [nnx.to_pure_dict(each) for each in nnx.state(model, nnx.Param, ...)]


def _shardings(state: TrainState) -> TrainState:
    return jax.tree.map(lambda leaf: leaf.sharding, state)
