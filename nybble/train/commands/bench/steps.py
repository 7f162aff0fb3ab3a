"""Whole training steps against their peers'. Two trainers do not fit on one card, so each turn is a process."""

import dataclasses
import functools
import gc
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import jax

from nybble.pallas_kernels import devices
from nybble.train import data
from nybble.train.commands.bench import plain_jax, torch_step
from nybble.train.commands.bench.isolation import Job, in_turn
from nybble.train.commands.bench.result import Result, require
from nybble.train.config import Config, load_config
from nybble.train.config.keys import flatten
from nybble.train.config.model import ModelConfig
from nybble.train.config.sparsity import SparsityConfig
from nybble.train.errors import UserError
from nybble.train.section import with_keys
from nybble.train.step.compile_cache import use_compile_cache
from nybble.train.step.program import Program, TrainState

SUITE = ["bench_dense", "bench_wide", "bench_llama3_1b", "bench_qwen3_0.6b", "bench_small", "bench_moe"]
FAMILY_SUITE = ["bench_qwen3_next", "bench_gpt_oss"]
JAX_PEER, TORCH_PEER, FP8_PEER = "plain JAX BF16", "compiled PyTorch BF16", "compiled PyTorch, torchao FP8"
DENSE_PEER = "our dense step"
_PACKAGES = {TORCH_PEER: ["torch"], FP8_PEER: ["torch", "torchao"]}
_SHAPE = (
    *(f"model.{key}" for key in ("vocab_size", "width", "layers", "heads", "kv_heads", "head_dim", "ffn", "rope_base")),
    *("model.tie_embeddings", "model.qk_norm", "model.moe.experts", "model.moe.top_k", "lora.rank"),
    *("data.seq_len", "data.batch_size", "data.microbatches"),
)
"""The keys that the peers follow."""
_FAMILY_KEYS = {"gpt_oss": ("model.window",), "qwen3_next": ("model.rotary_fraction",)}
"""The architectures that `torch_families.py` has, and the further keys that it follows, besides `model.options`."""
_MEANS = "model.scan", "model.remat", "model.loss_chunk", "model.norm_epsilon"
"""The model's keys that leave the work that a peer has to do as it is."""
_WARM_UP_BYTES = 22 << 30
"""The GPU memory to allow for PyTorch while it compiles a model of one block."""
_BURSTS, _BURST_SECONDS = 3, 0.6


@dataclasses.dataclass(frozen=True)
class Case:
    """One of our steps, and the peers that it is compared with."""

    name: str
    config: Config
    peers: tuple[str, ...]

    @classmethod
    def of(cls, model: str, recipe: str, overrides: Sequence[str] = ()) -> Self:
        """`model` is a preset or a file. Any peer that is not installed is left out."""
        fixed = [f"precision.recipe={recipe}", "mesh.data=1", "data.train=builtin:random", "data.mask_documents=false"]
        config = load_config(model, [*fixed, *overrides])
        values, plain = flatten(config), flatten(with_keys(config, {"model": ModelConfig()}))
        is_family = config.model.architecture in _FAMILY_KEYS
        if others := [key for key in values if values[key] != plain[key] and key not in (*_followed(config), *_MEANS)]:
            raise UserError(f"The peers cannot train {model}, since they have no {' and no '.join(others)}.")
        if is_family and (config.lora.rank or not config.model.moe.experts):
            raise UserError(f"The peers train {config.model.architecture} only with experts, and without adapters.")
        if config.model.vocab_size is None:
            raise UserError(f"A step is timed on random tokens, so {model} needs a model.vocab_size.")
        if config.sparsity.target:
            peers = [DENSE_PEER]
        elif config.lora.rank or config.model.moe.experts:
            peers = [TORCH_PEER]
        else:
            peers = [*[JAX_PEER] * (config.data.microbatches == 1), TORCH_PEER, *[FP8_PEER] * ("fp8" in recipe)]
        name = ", ".join([Path(model).name.removeprefix("bench_"), recipe, *overrides])
        more = ["fla"] if config.model.architecture == "qwen3_next" else []
        installed = (peer for peer in peers if all(map(importlib.util.find_spec, _PACKAGES.get(peer, []) + more)))
        return cls(f"Training step, {name}", config, tuple(installed))

    def identity(self, peer: str | None) -> Hashable:
        """Cases of one shape share their peers' turns. A `peer` of None is the case itself."""
        values = flatten(self.config)
        shape = (repr(values[key]) for key in _followed(self.config))
        return (peer, self.name) if peer in (None, DENSE_PEER) else (peer, *shape)


def _followed(config: Config) -> tuple[str, ...]:
    own = _FAMILY_KEYS.get(config.model.architecture)
    return (*_SHAPE, "model.architecture", "model.options", *own) if own else _SHAPE


class _Turn(NamedTuple):
    milliseconds: float
    loss: float
    peak_gib: float
    flops: int = 0
    peak_flops: float | None = None


def measure_steps(cases: Sequence[Case], rounds: int, gpu_bytes: int) -> Iterator[Result]:
    """Times every case and peer `rounds` times. If some fail, it raises once the others have their results."""
    contenders = {case.identity(peer): (case, peer) for case in cases for peer in (*case.peers, None)}
    jobs = [
        Job(functools.partial(_prepare, case.config, peer), peer in _PACKAGES) for case, peer in contenders.values()
    ]
    turns: dict[Hashable, list[_Turn]] = {identity: [] for identity in contenders}
    failures = []
    for _ in range(rounds):
        outcomes = in_turn(jobs, max(gpu_bytes // _WARM_UP_BYTES, 1))
        for (identity, (case, peer)), turn in zip(contenders.items(), outcomes, strict=True):
            name = f"{case.name}'s peer, {peer}" if peer else case.name
            if isinstance(turn, Exception):
                failures.append(f"{name} failed: {turn}")
                print(failures[-1], flush=True)
                continue
            print(f"{name}: {turn.milliseconds:.1f} ms, {turn.peak_gib:.1f} GiB, loss {turn.loss:.3f}", flush=True)
            turns[identity].append(turn)
            if peer is None and all(len(turns[case.identity(each)]) == rounds for each in (None, *case.peers)):
                try:
                    yield _result(case.name, turns[identity], {x: turns[case.identity(x)] for x in case.peers})
                except UserError as error:
                    failures.append(str(error))
    if failures:
        raise UserError("\n".join(dict.fromkeys(failures)))


def _result(name: str, turns: Sequence[_Turn], theirs: dict[str, list[_Turn]]) -> Result:
    last = turns[-1]
    # Nothing can be learnt from random tokens, so all models stay near their first loss.
    error = require(name, max((abs(last.loss / each[-1].loss - 1) for each in theirs.values()), default=0), 2e-2)
    milliseconds, peers = _median(turns), {peer: _median(each) for peer, each in theirs.items()}
    rate, limit = last.flops / milliseconds / 1e9, last.peak_flops and last.peak_flops / 1e12
    memory = {"ours": last.peak_gib} | {
        peer: theirs[peer][-1].peak_gib for peer in sorted(peers, key=peers.__getitem__)[:1]
    }
    return Result(name, milliseconds, peers, rate, "TFLOP/s", limit, error, peak_gib=memory)


def _median(turns: Sequence[_Turn]) -> float:
    return statistics.median(turn.milliseconds for turn in turns)


def _prepare(config: Config, peer: str | None) -> Callable[[], _Turn]:
    """Compiles a step, and returns what times it. Until then, the process holds next to none of the GPU's memory."""
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.95")
    gc.set_threshold(100_000)
    if peer in _PACKAGES:
        start, peak_bytes = torch_step.prepare(config, fp8=peer == FP8_PEER)
        return lambda: _time(start(), peak_bytes)
    cache, device = use_compile_cache(config.run.compile_cache), jax.devices()[0]

    def peak_of_jax() -> int:
        return (device.memory_stats() or {}).get("peak_bytes_in_use", 0)

    if peer == JAX_PEER:
        start = plain_jax.prepare(config)
        return lambda: _time(start(), peak_of_jax)
    if peer == DENSE_PEER:
        config = with_keys(config, {"sparsity": SparsityConfig()})
    source = data.load(config.data, seed=config.run.seed, vocab_size=config.model.vocab_size)
    program = Program(config, source.vocab_size, cache=cache)
    new_state, flops = program.prepare(), (program.flops_per_token or 0) * config.data.batch_size * config.data.seq_len
    return lambda: _time(our_step(program, source, new_state()), peak_of_jax)._replace(
        flops=flops, peak_flops=devices.peak_flops(device)
    )


def _time(step: Callable[[], jax.Array], peak_bytes: Callable[[], int]) -> _Turn:
    """Gives the median of several bursts of steps. A first burst warms the GPU, and sets the length of the others."""

    def burst(steps: int) -> tuple[float, float]:
        start = time.perf_counter()
        loss = float([step() for _ in range(steps)][-1])
        return (time.perf_counter() - start) / steps, loss

    burst(1)
    steps = max(round(_BURST_SECONDS / burst(2)[0]), 2)
    seconds, loss = sorted(burst(min(steps, 20)) for _ in range(_BURSTS))[_BURSTS // 2]
    return _Turn(1e3 * seconds, loss, peak_bytes() / 2**30)


def our_step(program: Program, source: data.Data, state: TrainState) -> Callable[[], jax.Array]:
    """As in the training loop, the next batch is fetched while the device works."""
    batches = source.train_batches(0)
    batch = next(batches)

    def step() -> jax.Array:
        nonlocal state, batch
        state, metrics = program.train_step(state, batch)
        batch = next(batches)
        return metrics["loss"]

    return step
