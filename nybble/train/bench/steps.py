"""A whole training step against the peer's. Two trainers do not fit on one card, so each turn is a process."""

import importlib.util
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax

from nybble.pallas_kernels import devices
from nybble.train import data
from nybble.train.bench import plain_jax, torch_step
from nybble.train.bench.isolation import in_new_process
from nybble.train.bench.result import Contender, Result, interleave, require
from nybble.train.compile_cache import use_compile_cache
from nybble.train.config import Config
from nybble.train.config.sparsity import SparsityConfig
from nybble.train.step import Program

JAX_PEER, TORCH_PEER, DENSE_PEER = "plain JAX BF16", "compiled PyTorch BF16", "our dense step"
_TARGETS = {(JAX_PEER, "mxfp8"): 1.15, (TORCH_PEER, "bf16"): 1.0, (DENSE_PEER, "mxfp8"): 1.3}


class _Turn(NamedTuple):
    milliseconds: float
    loss: float
    peak_gib: float
    flops: int = 0
    peak_flops: float | None = None


def measure_steps(configs: list[Config], rounds: int) -> list[Result]:
    """`configs` differ in precision only, so that one peer serves them all: the fastest there is for such a model.

    A sparse config comes alone, and its peer is itself with no block removed.
    """
    kind, peer_name = ("MoE", TORCH_PEER) if configs[0].model.moe.experts else ("dense", JAX_PEER)
    if removed := configs[0].sparsity.target:
        kind, peer_name = f"{removed:.0%} sparse", DENSE_PEER
    peer, ours = [], []
    for _ in range(rounds):
        if peer_name == JAX_PEER:
            peer.append(in_new_process(_take_turn, configs[0], True))
        elif peer_name == DENSE_PEER:
            peer.append(in_new_process(_take_turn, configs[0].model_copy(update={"sparsity": SparsityConfig()}), False))
        elif importlib.util.find_spec("torch"):
            peer.append(in_new_process(_take_torch_turn, configs[0]))
        ours.append([in_new_process(_take_turn, config, False) for config in configs])
    peers = {peer_name: statistics.median(turn.milliseconds for turn in peer)} if peer else {}
    results = []
    for config, turns in zip(configs, zip(*ours, strict=True), strict=True):
        name, last = f"Training step, {kind}, {config.precision.recipe}", turns[-1]
        # Nothing can be learnt from random tokens, so both models stay near their first loss.
        error = require(name, abs(last.loss / (peer or turns)[-1].loss - 1), 2e-2)
        milliseconds = statistics.median(turn.milliseconds for turn in turns)
        rate, limit = last.flops / milliseconds / 1e9, last.peak_flops and last.peak_flops / 1e12
        memory = {"ours": last.peak_gib} | ({peer_name: peer[-1].peak_gib} if peer else {})
        target = _TARGETS.get((peer_name, config.precision.recipe))
        results.append(Result(name, milliseconds, peers, target, rate, "TFLOP/s", limit, error, peak_gib=memory))
    return results


def _take_turn(config: Config, as_peer: bool) -> _Turn:
    use_compile_cache(config.run.compile_cache)
    source = data.load(config.data, seed=config.run.seed, vocab_size=config.model.vocab_size)
    program, device = Program(config, source.vocab_size), jax.devices()[0]
    step = plain_jax.build_step(config, source.vocab_size) if as_peer else our_step(program, source)
    name = JAX_PEER if as_peer else config.precision.recipe
    turn = _time(name, Contender(step), lambda: (device.memory_stats() or {}).get("peak_bytes_in_use", 0))
    flops = program.flops_per_token * config.data.batch_size * config.data.seq_len
    return turn._replace(flops=flops, peak_flops=devices.peak_flops(device))


def _take_torch_turn(config: Config) -> _Turn:
    step, peak_bytes = torch_step.build_step(config)
    return _time(TORCH_PEER, Contender(step, float), peak_bytes)  # type: ignore[arg-type]


def _time(name: str, step: Contender, peak_bytes: Callable[[], int]) -> _Turn:
    milliseconds = interleave({name: step}, calls=3, bursts=5)[name]
    turn = _Turn(milliseconds, float(step.run()), peak_bytes() / 2**30)  # type: ignore[arg-type]
    print(f"Training step, {name}: {milliseconds:.1f} ms, {turn.peak_gib:.1f} GiB, loss {turn.loss:.3f}", flush=True)
    return turn


def our_step(program: Program, source: data.Data) -> Callable[[], jax.Array]:
    state, batches = program.initial_state(), source.train_batches(0)

    def step() -> jax.Array:
        nonlocal state
        state, metrics = program.train_step(state, next(batches))
        return metrics["loss"]

    return step
