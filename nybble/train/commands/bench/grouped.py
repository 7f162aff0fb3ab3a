"""The grouped GEMM against PyTorch's, over both passes: checked first, then timed in turns."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from nybble.parallel.matmul.grouped import grouped_matmul
from nybble.train.commands.bench import torch_peers
from nybble.train.commands.bench.measuring import both_passes, compare, normal, worst_error
from nybble.train.commands.bench.result import Result, require

ROWS, K, N, EXPERTS = 131072, 2048, 1536, 128
"""A batch of tokens through the up projection of Qwen3-30B-A3B's experts."""


def measure_grouped() -> Iterator[Result]:
    def sizes(rows: int, shares: np.ndarray) -> np.ndarray:
        return np.random.default_rng(0).multinomial(rows, shares / shares.sum())

    def nearly_even(experts: int) -> np.ndarray:
        return np.random.default_rng(1).dirichlet([8] * experts)

    for recipe in ("bf16", "mxfp8"):
        yield _measure(recipe, recipe, sizes(ROWS, nearly_even(EXPERTS)), K, N)
        yield _measure(f"{recipe}, Zipf", recipe, sizes(ROWS, 1 / np.arange(1, EXPERTS + 1)), K, N)
        yield _measure(f"{recipe}, 8 large experts", recipe, sizes(32768, nearly_even(8)), 4096, 14336)


def _measure(case: str, recipe: str, sizes: np.ndarray, k: int, n: int) -> Result:
    name, rows = f"Grouped GEMM, both passes, {case}", int(sizes.sum())
    arguments = normal(0, rows, n), (normal(1, rows, k), normal(2, len(sizes), k, n)), jnp.asarray(sizes)
    matmuls = (functools.partial(grouped_matmul, recipe=recipe, backend=each) for each in ("auto", "reference"))
    ours, reference = (both_passes(matmul, *arguments) for matmul in matmuls)
    error = require(name, worst_error(ours.run(), reference.run()), 3e-3)
    peers, bits = torch_peers.grouped(sizes, k, n), 16 if recipe == "bf16" else 8
    return compare(name, ours, peers, error, flops=6 * rows * k * n, bits=bits)
