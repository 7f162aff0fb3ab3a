"""From a config to a finished run: put the parts together, and start or resume."""

import contextlib
import hashlib
import json
import signal
import textwrap

import jax

from nybble.pallas_kernels.devices import peak_flops
from nybble.train import data as datasets
from nybble.train.config import Config
from nybble.train.config.keys import flatten
from nybble.train.config.loading import Origin
from nybble.train.distributed import gpus, processes, xla_flags
from nybble.train.distributed.watchdog import Watchdog
from nybble.train.errors import Stopped, UserError
from nybble.train.loop.loop import Loop, Records
from nybble.train.loop.snapshots import Snapshots
from nybble.train.monitoring import dashboards
from nybble.train.monitoring.metrics import MetricsLog
from nybble.train.monitoring.progress import Progress
from nybble.train.optimizers.update import updates_made
from nybble.train.run import resume, run_storage
from nybble.train.run.run_folder import RunFolder
from nybble.train.run.saved_run import SavedRun, describe, files_to_keep
from nybble.train.sampling import Sampling, continue_text
from nybble.train.step import exhaustion
from nybble.train.step.compile_cache import use_compile_cache
from nybble.train.step.program import Program

# Machines may keep these in places of their own; the tokens are compared instead.
_LOCAL_KEYS = "data.train", "data.valid", "data.tokenizer", "data.chat_template", "data.cache_dir", "run.compile_cache"


def train(config: Config, origin: Origin | None = None) -> None:
    """Train until `run.steps`, from the newest checkpoint in `run.dir` if there is one. Every process calls it.

    With the config's `origin`, a default `run.dir` is kept to the config that started the run in it.
    """
    with exhaustion.explained(config):
        _train(config, origin)


def _train(config: Config, origin: Origin | None) -> None:
    xla_flags.apply_defaults(config.mesh)
    gpus.refuse_cpu_fallback()
    cache, location = use_compile_cache(config.run.compile_cache), config.run.dir
    owner = origin and origin.seen_from(location)
    if saved := SavedRun.newest(location):
        resume.check_owner(saved.description["origin"], origin, location)
        config, owner = resume.continuing(config, saved), saved.description["origin"] or owner
    # The others then find the tokens in the cache or, where each node has its own, one of each node writes them.
    with processes.leader_first():
        data = datasets.load(config.data, seed=config.run.seed, vocab_size=config.model.vocab_size)
    _check_processes_agree(config, data)
    changes = resume.check_start(saved, config, data) if saved else []
    source = resume.source_of(config, saved)
    phases = config.precision.phases(config.run.steps)
    programs = {
        first: Program(config.model_copy(update={"precision": precision}), data.vocab_size, cache=cache)
        for first, precision in phases.items()
    }
    program = programs[1]  # They all have one mesh, and one kind of state.

    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(config.run))
        folder = stack.enter_context(run_storage.open_folder(location)) if processes.is_leader() else None
        if folder and folder.starts and not saved:
            resume.check_owner(folder.starts[-1].get("config"), origin, location)
        checkpoints = stack.enter_context(contextlib.closing(run_storage.open_checkpoints(location, config)))
        for first in programs:
            if first > (saved.step if saved else 0) + 1:
                watchdog.watch(f"trying the precision that begins at step {first}")
                exhaustion.rehearse(programs[first], config, data, first)
        if config.model.init_from is None or saved:
            watchdog.watch("its start")
        else:
            watchdog.wait_for("downloading the model")
        snapshots = Snapshots(checkpoints, program, describe(config, data, owner, source), files_to_keep(data, source))
        now = snapshots.resume()
        if now.step > (saved.step if saved else 0):
            raise UserError(f"another run has saved a checkpoint in {location} since this one began; start it again")
        if now.step >= config.run.steps:
            print(f"{location} has already finished, at step {now.step}. Raise run.steps to train it further.")
            return
        if saved:
            changes += resume.rise_of_learning_rate(saved, config, int(updates_made(now.state.optimizer)))
            print(f"Resuming {location} from step {now.step}", *changes, sep="\n  ")
        elif folder and (attempt := folder.set_aside_attempt()):
            print(f"{location} has no checkpoint, so the run starts over; its earlier metrics are in {attempt}")

        records = None
        if folder:
            _announce(config, programs, data, folder, now.step, owner)
            copies = stack.enter_context(dashboards.opened(config, folder))
            log = stack.enter_context(contextlib.closing(MetricsLog(folder.metrics, now.step, copies)))
            records = Records(folder, log)
        if config.checkpoint.enabled:
            checkpoints.prepare(now.state)
        with Progress(now.step, config.run.steps, _peak_tokens_per_s(program)) as progress:
            loop = Loop(config, programs, data, now, snapshots, progress, records, watchdog)
            loop.run()
    if number := loop.stops.signal_number:
        processes.wait_for_all()  # The first to raise ends the job, so all must have closed their files.
        then = f"resumes from step {snapshots.newest}" if snapshots.newest else "starts over"
        raise Stopped(
            f"Stopped by {signal.Signals(number).name} after step {loop.now.step}. The same command {then}.", number
        )
    if config.log.sample_tokens and jax.process_count() == 1:
        last = config.model_copy(update={"precision": phases[max(phases)]})
        weights = jax.device_get([loop.now.state.parameters, loop.now.state.buffers])
        text = continue_text(last, data.tokenizer, weights, "", Sampling(config.log.sample_tokens))
        print("A sample:", textwrap.indent(text, "  | "), sep="\n")
    print(f"Finished {config.run.steps} steps; the run is in {location}")


def _check_processes_agree(config: Config, data: datasets.Data) -> None:
    """Processes that differ would hang in a collective, or silently train on other batches."""
    facts = {key: value for key, value in flatten(config).items() if key not in _LOCAL_KEYS}
    facts |= {"training data": data.fingerprint, "validation data": data.valid_fingerprint}
    digests = {name: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8] for name, value in facts.items()}
    first, *others = processes.gather(digests)
    for index, other in enumerate(others, start=1):
        if differing := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UserError(f"process {index} differs from process 0 in its {', '.join(differing)}")


def _announce(
    config: Config, programs: dict[int, Program], data: datasets.Data, folder: RunFolder, start: int, owner: str | None
) -> None:
    """Print what will run where, and save the same with the run."""
    program, backends = programs[1], dict[str, str]()
    for first, each in programs.items():
        backends |= {name + f", from step {first}" * (first > 1): choice for name, choice in each.backends.items()}
    devices = f"{program.mesh.size} × {program.mesh.devices.flat[0].device_kind}"
    mesh, count = program.mesh_sizes, jax.process_count()
    facts = {
        "config": owner,
        "devices": devices,
        "processes": count,
        "mesh": mesh,
        "parameters": program.parameter_count,
    }
    folder.record_start(config, start, facts | {"backends": backends, "xla_flags": xla_flags.current()})

    if count > 1:
        devices += f" in {count} processes"
    lines = {
        "model": f"{program.parameter_count:,} parameters, recipe {config.precision.recipe}",
        "batch": f"{config.data.batch_size} × {config.data.seq_len} tokens",
        "devices": ", ".join([devices, *(f"{axis} {size}" for axis, size in mesh.items() if size > 1)]),
    }
    rows = [*lines.items(), *backends.items()]
    width = max(len(name) for name, _ in rows)
    table = (f"{name:<{width}}  {text}" for name, text in rows)
    print(*table, *data.summary(config.run.steps), *program.notes, sep="\n", flush=True)


def _peak_tokens_per_s(program: Program) -> float | None:
    peak = peak_flops(program.mesh.devices.flat[0])
    return None if peak is None else peak * program.mesh.size / program.flops_per_token
