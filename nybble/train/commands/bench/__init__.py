"""`nybble bench`: our kernels and training step against their peers, on this machine's GPU."""

import dataclasses
import importlib.metadata
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import rich
from rich.table import Table

from nybble.pallas_kernels import devices
from nybble.train.commands.bench.attention import measure_attention
from nybble.train.commands.bench.delta_rule import measure_delta_rule
from nybble.train.commands.bench.grouped import measure_grouped
from nybble.train.commands.bench.isolation import in_new_process
from nybble.train.commands.bench.kernels import measure_kernels
from nybble.train.commands.bench.result import Result
from nybble.train.commands.bench.sparse import measure_sparse
from nybble.train.commands.bench.steps import FAMILY_SUITE, SUITE, Case, measure_steps
from nybble.train.distributed.output import refuse_to_replace
from nybble.train.errors import UserError

VARIANTS = [
    ("bench_dense", "mxfp8", "data.batch_size=4", "data.microbatches=4", "model.scan=true"),
    ("bench_llama3_1b", "mxfp8", "optimizer.name=muon"),
    ("bench_llama3_1b", "mxfp8", "precision.overrides.head=mxfp8"),
    ("bench_moe", "bf16"),
    ("bench_lora", "nvfp4", "model.remat=attention"),
]
"""The further steps of a report with the default recipes, each as a preset, a recipe and overrides."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """What the command's flags ask for."""

    kernels: bool
    attention: bool
    moe: bool
    sparse: bool
    lora: bool
    recipes: list[str] | None
    models: list[str] | None
    overrides: list[str]
    delta_rule: bool = True

    def cases(self, default_recipes: list[str]) -> list[Case]:
        recipes = default_recipes if self.recipes is None else self.recipes
        if self.models is not None:
            return [Case.of(model, recipe, self.overrides) for model in self.models for recipe in recipes]
        wanted = {"bench_moe": self.moe, "bench_sparse": self.sparse, "bench_lora": self.lora}
        wanted |= dict.fromkeys(FAMILY_SUITE, self.moe)
        models = [model for model in dict.fromkeys([*SUITE, *wanted]) if wanted.get(model, True)]
        cases = [Case.of(model, recipe, self.overrides) for model in models for recipe in recipes]
        variants = [each for each in VARIANTS if each[0] in models and recipes and self.recipes is None]
        return cases + [Case.of(model, recipe, [*more, *self.overrides]) for model, recipe, *more in variants]


def bench(out: Path, choice: Choice, rounds: int) -> None:
    """Prints the report. `out` is rewritten as JSON after each measurement, so a later failure loses nothing."""
    refuse_to_replace(out, "a report of `nybble bench`", lambda head: head.startswith(b'{\n  "device": '))
    device, gpu_bytes = in_new_process(_device_and_memory)
    if not device.has_bf16_cores:
        raise UserError(f"nybble bench needs a GPU from Ampere on, but JAX's default device is {device.kind}.")
    cases = choice.cases(["mxfp8", "nvfp4"] if device.has_block_scaled_cores else ["mxfp8"])
    results: list[Result] = []
    parts = {
        measure_kernels: choice.kernels,
        measure_attention: choice.attention,
        measure_delta_rule: choice.delta_rule and device.is_hopper,
        measure_grouped: choice.moe,
        measure_sparse: choice.sparse,
    }
    for measure, wanted in parts.items():
        if wanted and choice.models is None and device.has_kernels:
            results = in_new_process(add_measures, measure, results, out, device.kind)
    try:
        for result in measure_steps(cases, rounds, gpu_bytes):
            results.append(result)
            write_report(out, device.kind, results)
    finally:
        rich.print(tabulate(device.kind, results))


def _device_and_memory() -> tuple[devices.Device, int]:
    return devices.current(), (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)


def add_measures(
    measure: Callable[[], Iterator[Result]], results: list[Result], out: Path, device: str
) -> list[Result]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leaves memory for PyTorch.
    for result in measure():
        results = [*results, result]
        write_report(out, device, results)
    return results


def write_report(out: Path, device: str, results: list[Result]) -> None:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = {name: installed.get(name) for name in ("nybble", "jax", "torch")}
    rows = [dataclasses.asdict(result) | {"ratio": result.ratio} for result in results]
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({"device": device, "versions": versions, "results": rows}, indent=2) + "\n")


def tabulate(device: str, results: list[Result]) -> Table:
    columns = ("Measure", "Error", "ms", "Rate", "Of peak", "Fastest peer", "Its ms", "Speed-up", "Peak GiB")
    table = Table(*columns, title=device, caption="A step's rate is compared with the BF16 peak, which gives its MFU.")
    for result in results:
        peer, ratio = result.fastest_peer, result.ratio
        table.add_row(
            result.name,
            f"{result.error:.1e}",
            f"{result.milliseconds:.3f}",
            f"{result.rate:,.0f} {result.unit}",
            f"{result.rate / result.limit:.0%}" if result.limit else "",
            peer or "needs PyTorch",
            f"{result.peers[peer]:.3f}" if peer else "",
            f"{ratio:.2f}x" if ratio else "",
            " against ".join(f"{gib:.1f}" for gib in (result.peak_gib or {}).values()),
        )
    return table
