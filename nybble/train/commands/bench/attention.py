"""Our attention kernels against cuDNN and FlexAttention: checked first, then timed in turns."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nybble.pallas_kernels import devices
from nybble.parallel.attention import attention
from nybble.train.commands.bench import torch_peers
from nybble.train.commands.bench.measuring import compare, compiled, normal, worst_error
from nybble.train.commands.bench.result import Contender, Result, require

LLAMA = (2, 8192, 32, 8, 128)
"""Batch, length, heads, key-value heads and head size."""
DOCUMENTS = (3000, 200, 1500, 92, 700, 2100, 600)
_ERROR_OVER_CUDNN = 1.5
_QUANTISED_ERROR = 5e-3  # Against the reference in the same precision.

CASES: dict[str, tuple[tuple[int, ...], tuple[int, ...] | None, str]] = {
    "causal": (LLAMA, None, "bf16"),
    "packed": (LLAMA, DOCUMENTS, "bf16"),
    "causal, int8": (LLAMA, None, "int8"),
    "packed, int8": (LLAMA, DOCUMENTS, "int8"),
    "causal, mxfp8": (LLAMA, None, "mxfp8"),
    "packed, mxfp8": (LLAMA, DOCUMENTS, "mxfp8"),
    "causal, length 2k": ((8, 2048, 32, 8, 128), None, "bf16"),
    "causal, length 32k": ((1, 32768, 32, 8, 128), None, "bf16"),
    "causal, head size 64": ((4, 4096, 32, 8, 64), None, "bf16"),
}
"""Each case's shape, the lengths of its documents, and its precision."""


def measure_attention(cases: Iterable[str] = tuple(CASES)) -> Iterator[Result]:
    for case in cases:
        yield from _measure(case, *CASES[case])


def _measure(case: str, shape: tuple[int, ...], documents: tuple[int, ...] | None, precision: str) -> list[Result]:
    """Returns one result for the forward pass, and one for the forward and backward passes together.

    The peers are in BF16. That of packed documents in a low precision is our own kernel.
    """
    batch, length, heads, kv_heads, size = shape
    arrays = [normal(seed, batch, length, n, size) for seed, n in enumerate((heads, kv_heads, kv_heads, heads))]
    ids = documents and jnp.asarray(np.tile(np.repeat(range(len(documents)), documents), (batch, 1)) + 1)

    def contender(backend: str, both_passes: bool, mode: str = precision, dtype: DTypeLike = jnp.bfloat16) -> Contender:
        def run(ids: jax.Array | None, *arrays: jax.Array) -> jax.Array | tuple[jax.Array, ...]:
            *qkv, dout = (x.astype(dtype) for x in arrays)
            out, pull_back = jax.vjp(
                functools.partial(attention, segment_ids=ids, precision=mode, backend=backend), *qkv
            )
            return (out, *pull_back(dout)) if both_passes else out

        return compiled(run, ids, *arrays)

    kernels = "blackwell" if devices.current().is_blackwell else "hopper"
    ours = [contender(kernels, both) for both in (False, True)]
    cudnn = [contender("cudnn", both, "bf16") for both in (False, True)]
    exact: Any = contender("reference", True, dtype=jnp.float32).run()
    errors, limits = jax.tree.map(worst_error, ours[1].run(), exact), [_QUANTISED_ERROR] * 4
    if precision == "bf16":
        theirs = jax.tree.map(worst_error, cudnn[1].run(), exact)
        print(f"Attention, {case}, errors of out, dq, dk and dv: {np.round(errors, 5)}; cuDNN {np.round(theirs, 5)}")
        limits = [_ERROR_OVER_CUDNN * error for error in theirs]
    for error, limit in zip(errors, limits, strict=True):
        require(f"Attention, {case}", error, limit)

    results = []
    forward_flops = 2 * batch * heads * size * sum(each**2 for each in documents or [length])
    for both in (False, True):
        name = f"Attention, {case}, {'both passes' if both else 'forward'}"
        if documents and precision != "bf16":
            peers = {"nybble in BF16": contender(kernels, both, "bf16")}
        else:
            peers = torch_peers.attention(shape, documents, both)
            peers |= {"cuDNN from JAX": cudnn[both]}
        error, flops = (max(errors), forward_flops * 7 // 2) if both else (errors[0], forward_flops)
        results.append(compare(name, ours[both], peers, error, flops=flops, calls=10 if length < 2**15 else 2))
    return results
