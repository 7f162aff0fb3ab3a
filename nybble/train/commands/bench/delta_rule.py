"""The gated delta rule against flash-linear-attention's: both checked against float32, then timed in turns."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nybble.parallel.delta_rule import gated_delta_rule
from nybble.train.commands.bench.measuring import both_passes, compare, compiled, normal, worst_error
from nybble.train.commands.bench.result import Contender, Result, require

TOKENS, KEY_HEADS, HEADS, SIZE = 8192, 16, 32, 128
"""One sequence of Qwen3-Next."""
_CHECKED_KEY_HEADS = 2
"""The reference keeps every token's state, so it is given only the first heads."""
_RESULTS = "out", "dq", "dk", "dv", "dg", "dbeta"
_PEER = "flash-linear-attention"


def measure_delta_rule() -> Iterator[Result]:
    dout, arrays = inputs()
    rule = functools.partial(gated_delta_rule, backend="hopper")
    reference = functools.partial(gated_delta_rule, backend="reference")
    of_dout, *of_arrays = _checked_heads([dout, *arrays])
    expected: Any = both_passes(reference, of_dout, of_arrays).run()

    def errors(name: str, results: Any) -> list[float]:
        found = list(map(worst_error, _checked_heads(results), expected))
        print(f"{name}: errors of", ", ".join(map("{} {:.2e}".format, _RESULTS, found)), flush=True)
        return found

    for passes, ours in (
        ("forward", compiled(lambda *x: [rule(*x)], *arrays)),
        ("both passes", both_passes(rule, dout, arrays)),
    ):
        name, peers = f"Gated delta rule, {passes}", _peers(arrays, None if passes == "forward" else dout)
        error = require(name, max(errors(name, ours.run())), 1e-2)
        for peer, contender in peers.items():
            errors(peer, [x.float().cpu().numpy() for x in contender.run()])  # type: ignore[attr-defined]
        yield compare(name, ours, peers, error, flops=(6 if passes == "forward" else 18) * TOKENS * HEADS * SIZE**2)


@jax.jit
def inputs() -> tuple[jax.Array, list[jax.Array]]:
    """The output's cotangent, and q, k, v, g and beta. Each group of heads remembers about 10 and 1,000 tokens."""
    q, k = (jax.nn.silu(normal(seed, 1, TOKENS, KEY_HEADS, SIZE).astype(jnp.float32)) for seed in (0, 1))
    q, k = ((x / jnp.linalg.norm(x, axis=-1, keepdims=True)).astype(jnp.bfloat16) for x in (q, k))
    v, dout = (normal(seed, 1, TOKENS, HEADS, SIZE) for seed in (2, 3))
    a, b = normal(4, 2, 1, TOKENS, HEADS).astype(jnp.float32)
    return dout, [q, k, v, -jnp.resize(jnp.array([0.1, 1e-3]), (HEADS,)) * jax.nn.softplus(a), jax.nn.sigmoid(b)]


def _checked_heads(arrays: Sequence[Any]) -> list[jax.Array]:
    return [jnp.asarray(x[:, :, : x.shape[2] * _CHECKED_KEY_HEADS // KEY_HEADS], jnp.float32) for x in arrays]


def _peers(arrays: Sequence[jax.Array], dout: jax.Array | None) -> dict[str, Contender]:
    """flash-linear-attention tunes itself on its first call. With `dout` it runs both passes, in two ways."""
    if not all(map(importlib.util.find_spec, ("torch", "fla"))):
        print(f"{_PEER} is not timed: it needs PyTorch and fla-core.")
        return {}
    torch, rule = importlib.import_module("torch"), importlib.import_module("fla.ops.gated_delta_rule")

    def tensor(x: jax.Array) -> Any:
        return torch.tensor(np.asarray(x, np.float32), device="cuda").to(getattr(torch, x.dtype.name))

    constants = list(map(tensor, arrays))
    cotangent = None if dout is None else tensor(dout)

    def run(**options: bool) -> list[Any]:
        tensors = [x.detach().requires_grad_(dout is not None) for x in constants]
        out, _ = rule.chunk_gated_delta_rule(*tensors, **options)
        return [out] if dout is None else [out.detach(), *torch.autograd.grad(out, tensors, cotangent)]

    ways = {_PEER: run}
    if dout is not None:
        ways[f"{_PEER}, keeping its states"] = functools.partial(run, disable_recompute=True)
    try:
        run()
    except RuntimeError as error:  # On Hopper, its backward pass refuses versions of Triton that miscompile it.
        print(f"{_PEER} is not timed: {error}")
        return {}
    return {name: _as_cuda_graph(torch, way) for name, way in ways.items()}


def _as_cuda_graph(torch: Any, run: Callable[[], list[Any]]) -> Contender:
    """Launching the peer's kernels from Python takes longer than running them, and a training step would hide that."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()

    def replay(keeps_inputs_alive: object = run) -> list[Any]:
        graph.replay()
        return results

    return Contender(replay, lambda _: torch.cuda.synchronize())
