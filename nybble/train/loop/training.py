"""From a config to a finished run: put the parts together, start or resume, and train."""

import contextlib
import dataclasses
import hashlib
import json
import signal
import textwrap
from pathlib import Path

import jax
from flax import nnx

from nybble.pallas_kernels.devices import peak_flops
from nybble.train import data as datasets
from nybble.train.config import Config
from nybble.train.config.keys import flatten
from nybble.train.config.loading import Origin
from nybble.train.distributed import gpus, processes, xla_flags
from nybble.train.distributed.watchdog import Watchdog
from nybble.train.errors import Stopped, UserError
from nybble.train.loop.callbacks import Callbacks
from nybble.train.loop.examples import Dataset, Examples, Inputs
from nybble.train.loop.loop import Loop, Records
from nybble.train.loop.snapshots import Snapshots
from nybble.train.models.registry import is_built_in
from nybble.train.monitoring import dashboards
from nybble.train.monitoring.announcement import announce
from nybble.train.monitoring.metrics import MetricsLog
from nybble.train.monitoring.progress import Progress
from nybble.train.optimizers.schedule import updates_made
from nybble.train.run import resume, run_storage
from nybble.train.run.run_folder import versions
from nybble.train.run.saved_run import Code, SavedRun, describe, files_to_keep
from nybble.train.sampling import Sampling, continue_text
from nybble.train.step import exhaustion
from nybble.train.step.compile_cache import use_compile_cache
from nybble.train.step.program import Program
from nybble.train.step.user_code import FROM_CONFIG, UserCode

# Machines may keep these in places of their own; the tokens are compared instead.
_LOCAL_KEYS = "data.train", "data.valid", "data.tokenizer", "data.chat_template", "data.cache_dir", "run.compile_cache"


@dataclasses.dataclass(frozen=True)
class Experiment:
    """All that defines a run."""

    config: Config
    origin: Origin | None = None
    """Where the config was read from. It keeps a default `run.dir` to the config that started the run in it."""
    user: UserCode = FROM_CONFIG
    data: Dataset | None = None
    valid_data: Dataset | None = None
    callbacks: Callbacks = dataclasses.field(default_factory=Callbacks)

    def with_data(self) -> tuple["Experiment", Inputs]:
        """Opens the data, and notes the shape of a user's own examples."""
        config = self.config
        if self.data is None:
            # The others then find the tokens in the cache or, where each node has its own, one of each writes them.
            with processes.leader_first():
                return self, datasets.load(config.data, seed=config.run.seed, vocab_size=config.model.vocab_size)
        examples = Examples(config, self.data, self.valid_data, as_tokens=self.user.loss is None)
        if isinstance(example := examples.example, datasets.Batch):
            config = config.model_copy(update={"data": config.data.model_copy(update={"seq_len": example.inputs.size})})
        return dataclasses.replace(self, config=config, user=dataclasses.replace(self.user, example=example)), examples

    def programs(self, vocab_size: int, cache: Path | None = None) -> dict[int, Program]:
        """Returns a program for each phase of precision, by its first step. They share one mesh and one kind of
        state."""
        return {
            first: Program(self.config.model_copy(update={"precision": phase}), vocab_size, cache=cache, user=self.user)
            for first, phase in self.config.precision.phases(self.config.run.steps).items()
        }

    def train(self) -> nnx.Module:
        """Trains until `run.steps`, from the newest checkpoint in `run.dir` if there is one. Every process calls
        this."""
        with exhaustion.explained(self.config):
            return _train(self)


def _train(experiment: Experiment) -> nnx.Module:
    config, origin = experiment.config, experiment.origin
    xla_flags.apply_defaults(config.mesh)
    gpus.refuse_cpu_fallback()
    cache, location = use_compile_cache(config.run.compile_cache), config.run.dir
    owner = origin and origin.seen_from(location)
    if saved := SavedRun.newest(location):
        resume.check_owner(saved.description["origin"], origin, location)
        config, owner = resume.continuing(config, saved), saved.description["origin"] or owner
    experiment, data = dataclasses.replace(experiment, config=config).with_data()
    config, user, start = experiment.config, experiment.user, saved.step if saved else 0
    _check_processes_agree(config, data)
    changes = resume.check_start(saved, config, data, user.parts) if saved else []
    source, programs = resume.source_of(config, saved), experiment.programs(data.vocab_size, cache)
    program, last = programs[1], programs[max(programs)]
    code = _describe_code(user, program)
    changes += resume.check_code(saved, config, code) if saved else []

    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(config.run))
        folder = stack.enter_context(run_storage.open_folder(location)) if processes.is_leader() else None
        if folder and folder.starts and not saved:
            resume.check_owner(folder.starts[-1].get("config"), origin, location)
        checkpoints = stack.enter_context(contextlib.closing(run_storage.open_checkpoints(location, config)))
        for first in (first for first in programs if first > start + 1):
            watchdog.watch(f"trying the precision that begins at step {first}")
            with contextlib.closing(data.train_batches(0, program.local_rows)) as batches:
                exhaustion.rehearse(programs[first], config, next(batches), first)
        if config.model.init_from is None or saved:
            watchdog.watch("its start")
        else:
            watchdog.wait_for("downloading the model")
        description = describe(config, data, owner, source, code)
        snapshots = Snapshots(checkpoints, program, description, files_to_keep(data, source))
        now = snapshots.resume()
        if now.step > start:
            raise UserError(f"another run has saved a checkpoint in {location} since this one began; start it again")
        if now.step >= config.run.steps:
            print(f"{location} has already finished, at step {now.step}. Raise run.steps to train it further.")
            return last.module(now.state)
        if saved:
            if user.optimizer is None:
                changes += resume.rise_of_learning_rate(saved, config, int(updates_made(now.state.optimizer)))
            print(f"Resuming {location} from step {now.step}", *changes, sep="\n  ")
        elif folder and (attempt := folder.set_aside_attempt()):
            print(f"{location} has no checkpoint, so the run starts over; its earlier metrics are in {attempt}")

        records, length = None, data.tokens_per_example if isinstance(data, Examples) else config.data.seq_len
        if folder:
            facts = announce(config, programs, length, data.summary(config.run.steps))
            folder.record_start(config, now.step, {"config": owner, **facts})
            copies = stack.enter_context(dashboards.opened(config, folder))
            records = Records(
                folder, stack.enter_context(contextlib.closing(MetricsLog(folder.metrics, now.step, copies)))
            )
        if config.checkpoint.enabled:
            checkpoints.prepare(now.state)
        validates = bool(data.valid_fingerprint if isinstance(data, Examples) else config.data.valid)
        with Progress(now.step, config.run.steps, _peak_tokens_per_s(program, user)) as progress:
            loop = Loop(
                config,
                programs,
                data,
                validates,
                config.data.batch_size * length,
                now,
                snapshots,
                progress,
                records,
                watchdog,
                experiment.callbacks,
            )
            loop.run()
    if number := loop.stops.signal_number:
        processes.wait_for_all()  # The first to raise ends the job, so all must have closed their files.
        then = f"resumes from step {snapshots.newest}" if snapshots.newest else "starts over"
        raise Stopped(
            f"Stopped by {signal.Signals(number).name} after step {loop.now.step}. The same command {then}.", number
        )
    if config.log.sample_tokens and jax.process_count() == 1 and not {"model", "data"} & set(user.parts):
        weights = jax.device_get([loop.now.state.parameters, loop.now.state.buffers])
        text = continue_text(last.config, data.tokenizer, weights, "", Sampling(config.log.sample_tokens))
        print("A sample:", textwrap.indent(text, "  | "), sep="\n")
    print(f"Finished {config.run.steps} steps; the run is in {location}")
    return last.module(loop.now.state)


def _check_processes_agree(config: Config, data: Inputs) -> None:
    """Processes that differ would hang in a collective, or silently train on other batches."""
    facts = {key: value for key, value in flatten(config).items() if key not in _LOCAL_KEYS}
    facts |= {"training data": data.fingerprint, "validation data": data.valid_fingerprint}
    digests = {name: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8] for name, value in facts.items()}
    first, *others = processes.gather(digests)
    for index, other in enumerate(others, start=1):
        if differing := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UserError(f"process {index} differs from process 0 in its {', '.join(differing)}")


def _describe_code(user: UserCode, program: Program) -> Code:
    if not user.parts and is_built_in(program.config.model.architecture):
        return Code([])
    setting = json.dumps([versions(), program.mesh_sizes, program.mesh.devices.flat[0].device_kind])
    return Code(user.parts, hashlib.sha256(setting.encode()).hexdigest(), program.digest())


def _peak_tokens_per_s(program: Program, user: UserCode) -> float | None:
    """Returns the rate at an MFU of 100%, or None if the device's peak or the model's FLOPs are unknown."""
    peak = peak_flops(program.mesh.devices.flat[0])
    if peak is None or program.flops_per_token is None or not isinstance(user.example, datasets.Batch | None):
        return None
    return peak * program.mesh.size / program.flops_per_token
