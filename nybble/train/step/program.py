"""The compiled steps of a run, and the state that they carry."""

import contextlib
import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.typing import ArrayLike

from nybble.layers import Layer, Transformer
from nybble.layers.cost import expert_rows, flops_per_token
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.layer import modules_of, name_of
from nybble.layers.linear.calibration import is_scale, scale_paths, update_static_scales, with_own_scales
from nybble.layers.transformer.stack import Found
from nybble.layers.variables import Arrays, arrays_of, castable, frozen_paths, overlaid, random_state
from nybble.pallas_kernels.mosaic.private_jax import remembering_ptxas_version
from nybble.pallas_kernels.quantize import probes
from nybble.parallel.regions import per_device
from nybble.train import data as datasets
from nybble.train.config import Config
from nybble.train.distributed import xla_flags
from nybble.train.errors import UserError
from nybble.train.hugging_face.loading import load_weights
from nybble.train.models.building import abstract, build_model
from nybble.train.models.registry import is_built_in
from nybble.train.models.user_model import build_user_model
from nybble.train.objectives import choose_objective
from nybble.train.objectives.objective import Batch
from nybble.train.optimizers import build_optimizer
from nybble.train.optimizers.optimizer import Gradients, clipping_factor
from nybble.train.schedule.reordering import Reordering
from nybble.train.step import moe_metrics, operands, piecewise
from nybble.train.step.backends import describe_backends
from nybble.train.step.compilation import Compilation
from nybble.train.step.gradients import ForwardBackward, Outcome
from nybble.train.step.layout import choose_axes, choose_stages, choose_transport, notes_on
from nybble.train.step.norm import with_norm
from nybble.train.step.numerics import Numerics, Probes
from nybble.train.step.operands import Operands
from nybble.train.step.sparsity import build_sparsifier
from nybble.train.step.step_cache import StoredStep
from nybble.train.step.teacher import ReadWeights, Teacher
from nybble.train.step.user_code import FROM_CONFIG, UserCode

STEP_NAME = "jit__update"
"""What XLA calls the training step."""
_TEACHER = "objective.teacher"
"""The key of the teacher's arrays among those that are loaded. No attribute of a model has a dot in its name."""


type Loader = Callable[[Arrays], Arrays]
"""Takes the abstract parameters and buffers in one tree, and returns it with real arrays for those that it has."""


class TrainState(NamedTuple):
    step: jax.Array
    """How many steps have finished."""
    parameters: Arrays
    optimizer: optax.OptState
    buffers: Arrays
    """The model's state that no gradient moves, such as frozen parameters, routers' biases and sparse layers' masks."""
    reference: Arrays = {}
    """If the objective has a reference model, the parameters and the buffers that are not frozen, as they began.
    Under distillation, the teacher's."""


class Program:
    """A config's model, optimizer and mesh, as functions of a TrainState. Building one compiles nothing."""

    def __init__(
        self,
        config: Config,
        vocab_size: int,
        devices: Sequence[jax.Device] | None = None,
        cache: Path | None = None,
        user: UserCode = FROM_CONFIG,
        read_teacher: ReadWeights = load_weights,
    ) -> None:
        """The training step is kept in the folder `cache` once it has been compiled, and looked for there before."""
        self.config, self._vocab_size, self._user, devices = config, vocab_size, user, devices or jax.devices()
        # An argument rather than a constant, so that runs with other seeds find their programs already compiled.
        self._seed = np.uint32(config.run.seed)
        self.model = model = abstract(lambda: self._build(self._seed))
        """The model, unsharded and abstract: it has only the shapes and types of its arrays."""
        axes = choose_axes(config, model, len(devices))
        try:
            self._sharded = sharded = ShardedModel.of(model, axes)
            self.backends = describe_backends(sharded.model, config.precision.backend)
        except ValueError as error:
            raise UserError(str(error)) from error
        self.mesh, self.mesh_sizes = axes.mesh(devices), axes.sizes
        if idle := {each.process_index for each in devices} - {each.process_index for each in self.mesh.devices.flat}:
            raise UserError(
                f"The mesh takes {self.mesh.size} of the {len(devices)} devices, which leaves {len(idle)} of the "
                "processes with none. Start fewer, or set mesh.data=null."
            )
        transport, self._options = choose_transport(config, axes, self.mesh)
        self.backends |= transport
        stages = choose_stages(config, model) if isinstance(model, Transformer) else None
        objective = choose_objective(config.objective, type(model), user.loss)
        self._passes = ForwardBackward(sharded, objective, stages if axes.pipeline else None)
        self._teacher = (
            Teacher(config, vocab_size, axes, user, read_teacher) if config.objective.name == "distill" else None
        )
        self._sparsifier = build_sparsifier(config, model, sharded.placements[0], self.mesh.abstract_mesh)
        # A user's loss is free to change a kernel before it multiplies by it.
        self._optimizer = build_optimizer(config, sharded, self.mesh.abstract_mesh, user.optimizer, user.loss is None)
        self._reordering = self._choose_reordering()
        self.notes = notes_on(config, axes, sharded.placements[0])
        self._batch_sharding = NamedSharding(self.mesh, jax.P(None, axes.batch.names or None))
        self._frozen = frozen_paths(model)
        self.abstract_state = self._placed_state(self.mesh)
        self.parameter_count = sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state.parameters))
        self.frozen_names = {f"buffers/{name_of(path)}" for path in self._frozen}
        self.frozen_names |= {f"reference/{name_of(path)}" for path in flatten_dict(self.abstract_state.reference)}
        """The arrays of the state that no step changes, by the names that checkpoints give them."""
        buffers = flatten_dict(self.abstract_state.buffers)
        self.frozen_bytes = sum(buffers[path].size * buffers[path].dtype.itemsize for path in self._frozen)
        if not self.parameter_count:
            raise UserError("the model has no nnx.Param that is not frozen, so there is nothing to train")
        self.flops_per_token = flops_per_token(model, config.data.seq_len) if isinstance(model, Transformer) else None
        # A stored step is found without tracing, so nothing would notice a change to code that is not nybble's.
        is_ours = not user.parts and is_built_in(config.model.architecture)
        used, jit = list(self.mesh.devices.flat), functools.partial(jax.jit, compiler_options=self._options)
        stored = StoredStep.of(cache, config, vocab_size, used, self._options) if cache and is_ours else None
        self._train, self._evaluate = (
            Compilation(self._lower, stored, self.scheduling),
            jit(functools.partial(self._on_batch, ForwardBackward.evaluate)),
        )
        self._scales = scale_paths(model)
        self._latest_step: jax.Array | None = None
        of_scales = _shardings(_among(self.abstract_state.buffers, self._scales))
        self._calibrate = jit(self._calibrated_buffers, out_shardings=of_scales)
        self._examine = jit(self._run_probes)
        self._gradients = jit(functools.partial(self._differentiate, self._passes))

    @functools.cached_property
    def local_rows(self) -> np.ndarray:
        """The indices of the sequences of each batch that this process's devices take. A step gets only these."""
        rows = np.arange(self.config.data.batch_size).reshape(self.config.data.microbatches, -1)
        held = self._batch_sharding.addressable_devices_indices_map(rows.shape).values()
        return np.unique([rows[index] for index in held])

    @property
    def steps_ahead(self) -> int:
        """How many steps the host may dispatch beyond the one whose results it is waiting for."""
        # CPU devices share the host's cores, so running ahead gains nothing, and JAX 0.11.2 can deadlock on it.
        return 0 if self.mesh.devices.flat[0].platform == "cpu" else 2

    def initial_state(self, to_train: bool = False, load: Loader | None = None) -> TrainState:
        """Returns the state at step 0, with the weights that `load` gives, or else those of `model.init_from`.

        Only the others are drawn. With `to_train`, the training step is loaded or lowered while XLA compiles that.
        """
        new_state = piecewise.prepare(self._new_state, self._seed, self._loaded(load), _shardings(self.abstract_state))
        if to_train:
            self._train.begin()
        return new_state()

    def prepare(self) -> Callable[[], TrainState]:
        """Compiles the training step while no state takes up memory. Returns what then makes the state at step 0."""
        new_state = piecewise.prepare(self._new_state, self._seed, self._loaded(), _shardings(self.abstract_state))
        self._train.finish()
        return new_state

    def state_to_evaluate(self, weights: Sequence[Arrays] | None = None) -> TrainState:
        """Returns a state for `eval_step`, whose optimizer is abstract and takes no memory.

        `weights` are the parameters, the buffers and the reference on the host. Without them, it is as at step 0.
        """
        wanted = self.abstract_state
        shardings = _shardings([wanted.parameters, wanted.buffers, wanted.reference])
        if weights is None:
            arrays = piecewise.prepare(self._new_arrays, self._seed, self._loaded(), shardings)()
        else:
            parameters, buffers, reference = weights
            if self._teacher and not reference:
                reference = self._teacher.load(wanted.reference)
            arrays = jax.device_put([parameters, with_own_scales(self.model, buffers), reference], shardings)
        return wanted._replace(parameters=arrays[0], buffers=arrays[1], reference=arrays[2])

    def train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        """Consumes `state`. A step whose loss or gradient is not finite changes nothing but the step count."""
        if state.step is not self._latest_step:  # Checking a state that a step has just returned would wait for it.
            state = self.calibrated(state, batch)
        microbatches, ready = self._microbatches(batch), operands.take(self, state.parameters)
        if ready is None and self._optimizer.quantized:
            # A step that changes nothing still quantises the weights, so a start compiles no kernel just for that.
            state, ready, _ = self._train(state, self._blank_operands(), microbatches, self._seed, np.False_)
        state, ready, metrics = self._train(state, ready or {}, microbatches, self._seed, np.True_)
        operands.keep(ready, self, state.parameters)
        self._latest_step = state.step
        return state, metrics

    def calibrated(self, state: TrainState, batch: Batch) -> TrainState:
        """Returns the state with its static scales calibrated on the batch, if any of them has yet to be."""
        if not self._scales or _are_positive(_among(state.buffers, self._scales)):
            return state
        with jax.set_mesh(self.mesh):
            arrays = state.parameters, state.buffers, state.reference
            return state._replace(buffers=overlaid(state.buffers, self._calibrate(*arrays, self._microbatches(batch))))

    def eval_step(self, state: TrainState, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The summed loss, and the count that it is a sum of."""
        state = self.calibrated(state, batch)
        with jax.set_mesh(self.mesh):
            return self._evaluate(state.parameters, state.buffers, state.reference, self._microbatches(batch))

    def gradients(self, state: TrainState, batch: Batch) -> tuple[jax.Array, Arrays]:
        """The loss and the raw gradients that `train_step` would use."""
        state = self.calibrated(state, batch)
        with jax.set_mesh(self.mesh):
            outcome = self._gradients(state, self._microbatches(batch), self._seed)
            return outcome.loss, _widened(outcome.gradients, state.parameters)

    def module(self, state: TrainState) -> nnx.Module:
        """The model with the state's own arrays, in evaluation, for use outside the step."""
        model = nnx.merge(
            nnx.graphdef(self.model),
            *self.ordinary((state.parameters, state.buffers)),
            random_state(self.model, jax.random.key(self._seed)),
        )
        model.eval()
        return model

    def ordinary[T](self, arrays: T) -> T:
        """The same arrays for code that knows nothing of the mesh: XLA then partitions what is done with them."""
        mesh = Mesh(self.mesh.devices, self.mesh.axis_names, (AxisType.Auto,) * len(self.mesh.axis_names))
        if mesh.size == 1:
            return jax.device_put(arrays, mesh.devices.flat[0])
        return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, x.sharding.spec)), arrays)

    def digest(self) -> str:
        """Returns a digest of what the training step computes. It also differs between meshes, devices and versions of
        JAX."""
        # A kernel's own text holds the lines that called it, which move with every edit.
        text = re.sub(r'\b(kernel_hash|module) = "(?:[^"\\]|\\.)*"', "", self._train.lowered_text())
        return hashlib.sha256(text.encode()).hexdigest()

    def numerics(self, state: TrainState, batch: Batch) -> Numerics:
        """Measures the operands that `train_step` would multiply. It is a separate program, so training pays nothing
        for it."""
        if not self._probes.paths:
            return {}
        state = self.calibrated(state, batch)
        with jax.set_mesh(self.mesh), probes.listen() as reports:
            jax.block_until_ready(self._examine(state, self._microbatches(batch), self._seed))
        return self._probes.summarize(reports)

    def trace(self) -> jax.stages.Traced:
        """Traces the training step with no state or data at hand. The devices need not exist."""
        mesh = self.mesh.abstract_mesh  # Imaginary GPUs have no host memory to offload to, and this has.
        with jax.sharding.use_abstract_mesh(mesh):
            return self._trace(self._placed_state(mesh), mesh)

    def compile(self, options: dict[str, Any] | None = None) -> jax.stages.Compiled:
        """Compiles what `trace` gives, under these options of XLA's."""
        devices = tuple(self.mesh.devices.flat)
        platform = "cpu" if devices[0].platform == "cpu" else "cuda"
        with remembering_ptxas_version():
            lowered = self.trace().lower(lowering_platforms=(platform,))
        with self.scheduling():
            return lowered.compile(options, device_assignment=devices)

    def scheduling(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to compile the training step."""
        return self._reordering.applied() if self._reordering else contextlib.nullcontext()

    def _choose_reordering(self) -> Reordering | None:
        gpus, data, axes = list(self.mesh.devices.flat), self.config.data, self._sharded.axes
        if len(gpus) == 1 or gpus[0].platform == "cpu" or self.config.mesh.scheduler == "xla":
            return None
        return Reordering.of(
            STEP_NAME, gpus, expert_rows(self.model, axes, data.batch_size * data.seq_len // data.microbatches)
        )

    def _lower(self) -> jax.stages.Lowered:
        with jax.set_mesh(self.mesh), remembering_ptxas_version():
            return self._trace(self.abstract_state, self.mesh).lower()

    def _trace(self, state: TrainState, mesh: Mesh | AbstractMesh) -> jax.stages.Traced:
        carried, options = (state, self._operand_types(mesh)), xla_flags.for_step() | self._options
        shardings = *_shardings(carried), None
        update = jax.jit(self._update, donate_argnums=(0, 1), out_shardings=shardings, compiler_options=options)
        return update.trace(*carried, self._abstract_batch(mesh), self._seed, np.True_)

    def _operand_types(self, mesh: Mesh | AbstractMesh) -> Operands:
        return {path: kernel.operand_types(mesh) for path, kernel in self._optimizer.quantized.items()}

    def _blank_operands(self) -> Operands:
        types = self._operand_types(self.mesh)
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), types)

    def _loaded(self, load: Loader | None = None) -> Arrays:
        """Returns those of the parameters and the buffers that the run takes from elsewhere, in one tree."""
        if load is None and (source := self.config.model.init_from) is not None:
            assert isinstance(self.model, Transformer)
            load = functools.partial(load_weights, source, self.model)
        wanted = flatten_dict(self.abstract_state.parameters) | flatten_dict(self.abstract_state.buffers)
        found = flatten_dict(load(unflatten_dict(wanted))) if load else {}
        loaded = unflatten_dict({path: array for path, array in found.items() if isinstance(array, jax.Array)})
        return loaded | ({_TEACHER: self._teacher.load(self.abstract_state.reference)} if self._teacher else {})

    def _new_arrays(self, seed: jax.Array, loaded: Arrays) -> list[Arrays]:
        """Returns the parameters, the buffers and the reference. XLA drops the drawing of what is `loaded`."""
        parameters, buffers = (overlaid(each, loaded) for each in arrays_of(self._build(seed)))
        return [parameters, buffers, self._reference_of(parameters, buffers, seed, loaded)]

    def _reference_of(self, parameters: Arrays, buffers: Arrays, seed: jax.Array, loaded: Arrays) -> Arrays:
        """The reference model shares the frozen arrays, and keeps its kernels in the type that they are cast to."""
        if self._teacher:
            return self._teacher.arrays(seed, loaded.get(_TEACHER, {}))
        if not self._passes.objective.has_reference:
            return {}
        assert isinstance(self.model, Transformer)
        narrowed, arrays = castable(self.model), flatten_dict(parameters) | flatten_dict(buffers)
        own = {path: array for path, array in arrays.items() if path not in self._frozen and not is_scale(path)}
        return unflatten_dict({path: x.astype(self.model.dtype) if path in narrowed else x for path, x in own.items()})

    def _new_state(self, seed: jax.Array, loaded: Arrays) -> TrainState:
        return self._state_of(*self._new_arrays(seed, loaded))

    def _build(self, seed: ArrayLike) -> nnx.Module:
        if self._user.model is None:
            return build_model(self.config, self._vocab_size, seed)
        return build_user_model(self._user.model, self.config, seed)

    def _state_of(self, parameters: Arrays, buffers: Arrays, reference: Arrays) -> TrainState:
        return TrainState(jnp.zeros((), jnp.int32), parameters, self._optimizer.init(parameters), buffers, reference)

    def _placed_state(self, mesh: Mesh | AbstractMesh) -> TrainState:
        """The state's types and shardings. The optimizer's moments lie as their parameters do."""

        def place(leaf: jax.ShapeDtypeStruct, spec: jax.P | None = None, memory: str | None = None) -> Any:
            sharding = NamedSharding(mesh, jax.P() if spec is None else spec, memory_kind=memory)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        def place_in_optimizer(keys: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            path = tuple(getattr(key, "key", None) for key in keys)
            of_paths = (placements.get(path[start:]) for start in range(len(path)))
            if (own := next(filter(None, of_paths), None)) is None or own.shape != leaf.shape:
                return place(leaf)
            return place(leaf, own.spec, "pinned_host" if self.config.mesh.offload_optimizer else None)

        arrays, placements = arrays_of(self.model), flatten_dict(self._sharded.placements[0])
        state = jax.eval_shape(self._state_of, *arrays, jax.eval_shape(self._reference_of, *arrays, self._seed, {}))
        optimizer = jax.tree.map_with_path(place_in_optimizer, state.optimizer)
        parameters, buffers = jax.tree.map(place, (state.parameters, state.buffers), self._sharded.specs)
        reference = jax.tree.map(place, state.reference, self._specs_of(state.reference))
        return TrainState(place(state.step), parameters, optimizer, buffers, reference)

    def _specs_of(self, reference: Arrays) -> Arrays:
        """The reference model's arrays lie as the model's own do."""
        parameters, buffers = self._sharded.specs
        return self._teacher.specs if self._teacher else overlaid(overlaid(reference, parameters), buffers)

    def _abstract_batch(self, mesh: Mesh | AbstractMesh) -> Batch:
        data, sharding = self.config.data, NamedSharding(mesh, self._batch_sharding.spec)
        if (example := self._user.example) is None:
            sequence: Any = jax.ShapeDtypeStruct((data.seq_len,), jnp.int32)
            example = datasets.Batch(*[sequence] * (4 if data.mask_documents else 2))
        leading = data.microbatches, data.batch_size // data.microbatches
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype, sharding=sharding), example)

    def _microbatches(self, batch: Batch) -> Batch:
        """From [local examples, ...] on the host to [microbatches, examples, ...] on the mesh."""
        data = self.config.data

        def place(examples: np.ndarray) -> jax.Array:
            shape = data.microbatches, data.batch_size // data.microbatches, *examples.shape[1:]
            local = examples.reshape(data.microbatches, -1, *examples.shape[1:])
            return jax.make_array_from_process_local_data(self._batch_sharding, local, shape)

        return jax.tree.map(place, batch)

    def _update(
        self, state: TrainState, ready: Operands, batch: Batch, seed: jax.Array, counts: jax.Array
    ) -> tuple[TrainState, Operands, dict[str, jax.Array]]:
        """`ready` are the operands that the last step made. Unless the step `counts`, the state stays as it is."""

        def unless_skipped(new: jax.Array, old: jax.Array) -> jax.Array:
            return old if new is old else jnp.where(finite, new, old)

        step = self._reordering.mark(state.step) if self._reordering else state.step + 1
        sparsifier = self._sparsifier
        buffers = sparsifier.before_passes(step, state.parameters, state.buffers)
        outcome = self._differentiate(self._passes, state._replace(buffers=buffers), batch, seed, ready)
        loss, statistics, written, changed, of_objective, squares = outcome
        buffers, raw = unflatten_dict(flatten_dict(buffers) | changed), _widened(written, state.parameters)
        gradients, buffers, keep_masks = sparsifier.before_clipping(step, state.parameters, raw, buffers)
        gradients, norm = with_norm(gradients, _unchanged(squares, raw, gradients))
        finite = jnp.isfinite(loss) & jnp.isfinite(norm) & counts
        gradients = optax.tree.scale(clipping_factor(norm, self._optimizer.clip_norm), gradients)
        gradients = sparsifier.after_clipping(state.parameters, _widened(gradients, raw), buffers)
        given = Gradients(gradients, keep_masks, loss, norm, finite, written)
        parameters, optimizer, ready = self._optimizer.update(given, state.parameters, state.optimizer)
        settled = self._after_update(parameters, sparsifier.after_update(step, parameters, buffers), statistics)
        before, after = flatten_dict(parameters), flatten_dict(settled[0])
        assert all(after[path] is before[path] for path in ready), "A kernel has changed since it was quantised."
        parameters, buffers = jax.tree.map(unless_skipped, settled, [parameters, state.buffers])
        metrics = {"loss": loss, "grad_norm": norm, "skipped": ~finite}
        if (rate := self._optimizer.rate(state.optimizer)) is not None:
            metrics["lr"] = rate
        metrics |= of_objective | moe_metrics.metrics(statistics) | sparsifier.metrics(buffers)
        step = jnp.where(counts, step, state.step)
        return TrainState(step, parameters, optimizer, buffers, state.reference), ready, metrics

    def _after_update(self, parameters: Arrays, buffers: Arrays, statistics: Found) -> list[Arrays]:
        """Returns the parameters and the buffers after each layer's `after_update`, which sees whole arrays as on one
        device. It cannot change a frozen parameter."""
        model = nnx.merge(nnx.graphdef(self.model), parameters, buffers, random_state(self.model, None))
        for path, layer in modules_of(model, Layer).items():
            layer.after_update(statistics.get(path))
        update_static_scales(model, statistics)
        frozen = {path: array for path, array in flatten_dict(buffers).items() if path in self._frozen}
        parameters, buffers = arrays_of(model)
        return [parameters, unflatten_dict(flatten_dict(buffers) | frozen)]

    def _calibrated_buffers(self, parameters: Arrays, buffers: Arrays, reference: Arrays, batch: Batch) -> Arrays:
        """Returns the static scales alone."""
        model = nnx.merge(nnx.graphdef(self.model), parameters, buffers, random_state(self.model, None))
        update_static_scales(model, self._on_batch(ForwardBackward.input_ranges, parameters, buffers, reference, batch))
        return _among(arrays_of(model)[1], self._scales)

    @functools.cached_property
    def _probes(self) -> Probes:
        return Probes(self._passes)

    def _run_probes(self, state: TrainState, batch: Batch, seed: jax.Array) -> jax.Array:
        buffers = self._probes.attach(self._sparsifier.before_passes(state.step + 1, state.parameters, state.buffers))
        return self._differentiate(self._probes.passes, state._replace(buffers=buffers), batch, seed).loss

    def _differentiate(
        self, passes: ForwardBackward, state: TrainState, batch: Batch, seed: jax.Array, ready: Operands | None = None
    ) -> Outcome:
        specs, whole, of_each = passes.sharded.specs, jax.P(), jax.P(passes.sharded.axes.all.names or None)
        in_specs = *specs, self._specs_of(state.reference), self._batch_sharding.spec, whole, of_each
        out_specs = Outcome(whole, whole, specs[0], whole, whole, of_each)  # type: ignore[arg-type]
        on_each = per_device(
            self._taught(ForwardBackward.differentiate, passes), self.mesh.abstract_mesh, in_specs, out_specs
        )
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        return on_each(state.parameters, state.buffers, state.reference, batch, key, ready or {})

    def _taught[T](self, method: Callable[..., T], passes: ForwardBackward) -> Callable[..., T]:
        """Binds a method of `passes`, whose objective first gets any teacher from the arrays of the `reference`."""

        def on_device(parameters: Arrays, buffers: Arrays, reference: Arrays, *rest: object) -> T:
            objective = self._teacher.teach(passes.objective, reference) if self._teacher else passes.objective
            return method(dataclasses.replace(passes, objective=objective), parameters, buffers, reference, *rest)

        return on_device

    def _on_batch[T](
        self, method: Callable[..., T], parameters: Arrays, buffers: Arrays, reference: Arrays, batch: Batch
    ) -> T:
        in_specs = *self._sharded.specs, self._specs_of(reference), self._batch_sharding.spec
        on_each = per_device(self._taught(method, self._passes), self.mesh.abstract_mesh, in_specs, jax.P())
        return on_each(parameters, buffers, reference, batch)


def _among(arrays: Arrays, paths: Sequence[tuple]) -> Arrays:
    flat = flatten_dict(arrays)
    return unflatten_dict({path: flat[path] for path in paths})


@jax.jit
def _are_positive(arrays: Arrays) -> jax.Array:
    return jnp.all(jnp.stack([jnp.all(each > 0) for each in jax.tree.leaves(arrays)]))


def _widened(gradients: Arrays, like: Arrays) -> Arrays:
    return jax.tree.map(lambda x, each: x.astype(each.dtype), gradients, like)


def _unchanged(squares: dict[tuple, jax.Array], before: Arrays, after: Arrays) -> dict[tuple, jax.Array]:
    """Returns the squares of the gradients that sparsity has left alone."""
    old, new = flatten_dict(before), flatten_dict(after)
    return {path: each for path, each in squares.items() if new[path] is old[path]}


def _shardings[T](state: T) -> T:
    return jax.tree.map(lambda leaf: leaf.sharding, state)
