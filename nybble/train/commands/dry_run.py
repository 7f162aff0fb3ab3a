"""`nybble train --dry-run`: what a start would do. It fills the token cache, and neither compiles nor writes a run."""

import math
from collections.abc import Iterator

import jax

from nybble.parallel.mesh import ORDER
from nybble.train.config import Config
from nybble.train.config.loading import as_yaml, load_config_and_origin
from nybble.train.loop.start import Start
from nybble.train.loop.training import Experiment
from nybble.train.monitoring.announcement import announce
from nybble.train.planner.search import Search
from nybble.train.run.saved_run import SavedRun
from nybble.train.schedule.cluster import Cluster, nearest_gpu
from nybble.train.section import with_keys
from nybble.train.step.program import TrainState


def describe_start(name: str, overrides: list[str]) -> None:
    config, origin = load_config_and_origin(name, overrides)
    start = Experiment(config, origin).prepare(SavedRun.newest(config.run.dir))
    config, here = start.config, jax.device_count()
    print(as_yaml(config))
    count = math.prod(getattr(config.mesh, axis) or 1 for axis in ORDER)
    if count <= here:
        announce(config, start.phases.programs, start.tokens_per_example, start.summary())
        print(_describe_state((program := start.phases.at(1)).abstract_state))
        count = program.mesh.size
    else:
        print(*start.summary(), f"The mesh needs {count} devices, and this machine has {here}.", sep="\n")
    print(_describe_peak(config, count, start.data.vocab_size), *_describe_outcome(start), sep="\n")


def _describe_state(state: TrainState) -> str:
    def size(tree: object, on_host: bool = False) -> int:
        leaves = (x for x in jax.tree.leaves(tree) if (x.sharding.memory_kind == "pinned_host") == on_host)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    parts = {
        "of weights": size([state.parameters, state.buffers, state.reference]),
        "of the optimizer's state": size(state.optimizer),
        "in host memory": size(state, on_host=True),
    }
    return "State for each device: " + ", ".join(f"{_spell(count)} {name}" for name, count in parts.items() if count)


def _describe_peak(config: Config, count: int, vocab_size: int) -> str:
    """Gives the planner's estimate for the phase that needs most, on GPUs of this machine's kind, or else on H100s."""
    cluster = Cluster.of(nearest_gpu(jax.devices()[0].device_kind), count)
    peak = Search(with_keys(config, {"model.vocab_size": vocab_size}), cluster).own().estimate.bytes
    return f"Estimated peak on {count} × {cluster.gpu.kind}: {_spell(peak)} of {_spell(cluster.gpu.memory)} each"


def _describe_outcome(start: Start) -> Iterator[str]:
    run, saved = start.config.run, start.saved
    _ = start.description  # Making it checks that model.init_from still names the same weights.
    if saved and saved.step >= run.steps:
        yield f"{run.dir} has already finished, at step {saved.step}."
        return
    rows = start.data.order.after(run.steps).rows
    verb = f"resume {run.dir} from step {saved.step}" if saved else f"start {run.dir}"
    yield f"It would {verb}, and end at step {run.steps:,}, after {rows * start.tokens_per_example:,} tokens."
    yield from (f"  {change}" for change in start.changed_settings)


def _spell(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
