"""`nybble tune`: times the dense GEMM's choices of tiles on each shape that a config's step multiplies."""

import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp

from nybble.pallas_kernels import devices
from nybble.pallas_kernels.gemm import kernel, table
from nybble.pallas_kernels.gemm.table import Problem, Settings
from nybble.pallas_kernels.operand import Operand
from nybble.train import data
from nybble.train.commands.bench.measuring import compiled, normal, worst_error
from nybble.train.commands.bench.result import Contender, interleave, require
from nybble.train.config import Config
from nybble.train.errors import UserError
from nybble.train.step.program import Program

_LEAST_GAIN = 1.005
"""Anything less is within the timer's noise."""


def tune(config: Config, out: Path) -> None:
    """Adds to the table in `out`, after each shape."""
    if not (device := devices.current()).is_hopper:
        raise UserError(f"nybble tune needs a Hopper GPU, but JAX's default device is {device.kind}.")
    try:
        found = table.read(out) if out.exists() else {}
    except ValueError as error:
        raise UserError(str(error)) from error
    if not (problems := problems_of(config)):
        raise UserError(f"In recipe {config.precision.recipe} this model has no dense product on nybble's kernel.")
    out.parent.mkdir(parents=True, exist_ok=True)
    for problem in problems:
        found.setdefault(device.kind, {})[problem.name] = fastest(problem, *contenders(problem))
        out.write_text(json.dumps(found, indent=1, sort_keys=True) + "\n")
    print(f"To use these tiles, set {table.VARIABLE}={out.resolve()}")


def problems_of(config: Config) -> list[Problem]:
    source = data.load(config.data, seed=config.run.seed, vocab_size=config.model.vocab_size)
    jax.clear_caches()  # Or what has been traced before would not be heard.
    with table.listen() as problems:
        Program(config, source.vocab_size).trace()
    return list(dict.fromkeys(problems))


def contenders(problem: Problem) -> tuple[list[Settings], list[Contender]]:
    """The untuned tiles come first, and the others have given just their result."""
    choices = (dict(zip(table.CHOICES, each, strict=True)) for each in itertools.product(*table.CHOICES.values()))
    settings = [{}, *(each for each in choices if problem.allows(each) and problem.tiles(each) != problem.tiles({}))]
    a, b = _operand(problem, problem.rows, seed=0), _operand(problem, problem.columns, seed=1)
    runs = [
        compiled(functools.partial(kernel.gemm, dtype=jnp.bfloat16, tiles=problem.tiles(x)), a, b) for x in settings
    ]
    for each, run in zip(settings[1:], runs[1:], strict=True):
        require(f"{problem.name} with {each}", worst_error(run.run(), runs[0].run()), 0)
    return settings, runs


def fastest(problem: Problem, settings: list[Settings], runs: list[Contender]) -> Settings:
    times = list(interleave({str(each): run for each, run in zip(settings, runs, strict=True)}, bursts=11).values())
    best = times.index(min(times)) if times[0] / min(times) > _LEAST_GAIN else 0
    print(f"{problem.name}: {times[0]:.3f} ms untuned, {times[best]:.3f} with {settings[best] or 'no change'}")
    return settings[best]


def _operand(problem: Problem, rows: int, seed: int) -> Operand:
    scales = jnp.ones((-(-problem.depth // problem.span), rows)) if problem.span else None
    return Operand(normal(seed, rows, problem.depth).astype(problem.dtype), scales, span=problem.span)
