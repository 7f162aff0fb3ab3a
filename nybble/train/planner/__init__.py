"""`nybble plan`: which mesh to run a config on, worked out with no GPU."""

import contextlib
import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import rich
from rich.table import Table

from nybble.layers.cost import flops_per_token
from nybble.train.config import Config, load_config
from nybble.train.config.phases import phase_configs
from nybble.train.errors import UserError
from nybble.train.planner.compiled_plan import CompiledPlan
from nybble.train.planner.search import Layout, Search
from nybble.train.schedule.cluster import Cluster

WITHOUT_DATA = "data.train=builtin:random", "data.valid=null"
_MOST_MEMORY = 0.92
"""The share of a GPU's memory that JAX can be given. CUDA and NCCL need the rest."""
_USUAL_MEMORY = 0.72
"""JAX takes three quarters of a GPU's memory unless it is told otherwise. This allows for the estimate's error."""


class Compiling(NamedTuple):
    """The options that go with `--compile`."""

    whole: bool = False
    details: bool = False
    hlo: Path | None = None


def plan(
    name: str, overrides: Sequence[str], cluster: Cluster, search: bool, top: int, compile: Compiling | None = None
) -> None:
    config = load_config(name, [*WITHOUT_DATA, *overrides])
    options = Search(config, cluster, fixed={each.partition("=")[0] for each in overrides})
    first = show_layouts(config, options, cluster, search, top)
    chosen, needed = [*overrides, *(changes(config, first) if search else [])], first.estimate.bytes
    fits = options.fits(first)
    if compile:
        needed = _show_compiled(load_config(name, [*WITHOUT_DATA, *chosen]), cluster, compile)
        fits = needed <= _MOST_MEMORY * cluster.gpu.memory
    if not fits:
        remedy = "Fix model.remat, data.microbatches or the mesh to take less." if search else "Leave out --no-search."
        raise UserError(f"This layout needs {needed / 1e9:.1f} GB, which is too much for {cluster.gpu.kind}. {remedy}")
    more_memory = f"XLA_PYTHON_CLIENT_MEM_FRACTION={_MOST_MEMORY} " * (needed > _USUAL_MEMORY * cluster.gpu.memory)
    print(more_memory + shlex.join(["nybble", "train", name, *chosen]))


def _show_compiled(config: Config, cluster: Cluster, how: Compiling) -> float:
    """Compiles and replays each phase, and returns the most bytes that any takes."""
    peaks: list[float] = []
    for steps, phase in phase_configs(config).items():
        how_many = f", with batches of {phase.data.batch_size:,}" * bool(config.data.schedule)
        print(f"Compiling steps {steps[0]:,} to {steps[-1]:,}, in {phase.precision.recipe}{how_many}.", flush=True)
        compiled = CompiledPlan.of(phase, cluster, how.whole)
        print(*compiled.lines(how.details), sep="\n")
        if how.hlo and not peaks:
            try:
                how.hlo.write_text(compiled.hlo)
            except OSError as error:
                raise UserError(f"cannot write {how.hlo}: {error.strerror}") from error
        peaks.append(compiled.peak_bytes)
    return max(peaks)


def show_layouts(config: Config, options: Search, cluster: Cluster, search: bool, top: int) -> Layout:
    """Prints a table of the best layouts and of the config's own, and returns the first in it."""
    rows = {str(rank): each for rank, each in enumerate(itertools.islice(options.ranked() if search else [], top), 1)}
    # Without another layout, the reason why the config's own will not do is the best help there is.
    with contextlib.suppress(UserError) if rows else contextlib.nullcontext():
        rows["config"] = options.own()

    flops = flops_per_token(options.model, config.data.seq_len) * options.mean_batch_size * config.data.seq_len
    rich.print(_tabulate(rows, options, cluster, flops))
    if not cluster.gpu.is_measured:
        print(f"No {cluster.gpu.kind} was measured: these assume its published rates, at an H100's efficiency.")
    first = next(iter(rows.values()))
    if search and not options.fits(first):
        raise UserError(
            f"No layout fits {cluster.count} × {cluster.gpu.kind}. Try more GPUs, or mesh.offload_optimizer=true."
        )
    return first


def changes(config: Config, layout: Layout) -> list[str]:
    """The overrides that give the config this layout."""
    own = {f"{name}.{key}": value for name, section in config for key, value in section}
    changed = {key: value for key, value in layout.settings.items() if value != own[key]}
    return [f"{key}={'null' if value is None else value}" for key, value in changed.items()]


def _tabulate(rows: dict[str, Layout], options: Search, cluster: Cluster, flops: float) -> Table:
    title = f"Estimates for {cluster.count} × {cluster.gpu.kind}"
    table = Table("", "Mesh", "Microbatches", "Remat", "Step, s", "TFLOP/s", "GB", title=title, box=None)
    for label, layout in rows.items():
        (seconds, bytes), axes = layout.estimate, [f"{name} {size}" for name, size in layout.sizes.items() if size > 1]
        if layout.schedule.stages > 1:
            axes.append(layout.settings["mesh.schedule"])
        memory = f"{bytes / 1e9:.1f}" + ("" if options.fits(layout) else ", too much")
        numbers = f"{seconds:.3g}", f"{flops / seconds / cluster.count / 1e12:.0f}", memory
        table.add_row(label, ", ".join(axes) or "one GPU", str(layout.schedule.microbatches), layout.remat, *numbers)
    return table
