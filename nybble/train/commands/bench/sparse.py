"""Block-sparse matmuls and attention against dense ones and PyTorch's BSR: checked first, then timed in turns."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework.sparsity.block_sparse import BlockSparse
from nybble.pallas_kernels import devices
from nybble.parallel.attention import attention
from nybble.parallel.matmul import matmul
from nybble.parallel.matmul.block_sparse import block_sparse_matmul
from nybble.train.commands.bench import torch_peers
from nybble.train.commands.bench.attention import LLAMA
from nybble.train.commands.bench.kernels import K, M, N
from nybble.train.commands.bench.measuring import both_passes, compare, compiled, normal, worst_error
from nybble.train.commands.bench.result import Result, require

BLOCK = 128


def measure_sparse() -> Iterator[Result]:
    for empty in (0.5, 0.75, 0.9):
        yield from _matmuls(empty)
    if devices.current().is_hopper:
        yield _attention(0.75)


def _random_mask(shape: tuple[int, ...], empty: float) -> np.ndarray:
    ranks = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
    return ranks >= round(empty * ranks.size)


def _matmuls(empty: float) -> Iterator[Result]:
    """The sparsity pattern is a traced argument, so the times include scheduling its tiles in every call."""
    mask, case = _random_mask((K // BLOCK, N // BLOCK), empty), f"{empty:.0%} empty"
    dy, x, sparse = normal(0, M, N), normal(1, M, K), BlockSparse.from_dense(normal(2, K, N), mask)
    w, flops = sparse.to_dense(), 2 * M * int(mask.sum()) * BLOCK**2

    def multiply(recipe: str, x: jax.Array, blocks: jax.Array, sparse: BlockSparse) -> jax.Array:
        return block_sparse_matmul(x, sparse.with_blocks(blocks), recipe)

    dense = {"XLA BF16, dense": both_passes(jnp.dot, dy, (x, w)), **torch_peers.linear(M, K, N)}
    for recipe in ("bf16", "mxfp8"):
        name = f"Block-sparse, both passes, {recipe}, {case}"
        ours = both_passes(functools.partial(multiply, recipe), dy, (x, sparse.blocks), sparse)
        exact: Any = both_passes(functools.partial(matmul, recipe=recipe, backend="reference"), dy, (x, w)).run()
        error = require(
            name, worst_error(ours.run(), (*exact[:2], BlockSparse.from_dense(exact[2], mask).blocks)), 3e-3
        )
        bits = 16 if recipe == "bf16" else 8
        yield compare(name, ours, dense, error, flops=3 * flops, bits=bits)

    name = f"Block-sparse, forward, {case}"
    ours = compiled(functools.partial(multiply, "bf16"), x, sparse.blocks, sparse)
    error = require(name, worst_error(ours.run(), x @ w), 3e-3)
    yield compare(name, ours, torch_peers.block_sparse(M, mask, BLOCK), error, flops=flops)


def _attention(empty: float) -> Result:
    name, (batch, length, heads, kv_heads, size) = f"Attention, both passes, {empty:.0%} of blocks masked", LLAMA
    *qkv, dout = (normal(seed, batch, length, n, size) for seed, n in enumerate((heads, kv_heads, kv_heads, heads)))
    mask = jnp.asarray(_random_mask((length // BLOCK,) * 2, empty))

    def attend(backend: str, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> jax.Array:
        return attention(q, k, v, causal=False, block_mask=mask, backend=backend)

    ours, reference, full = (
        both_passes(functools.partial(attend, backend), dout, qkv, given)
        for backend, given in (("hopper", mask), ("reference", mask), ("hopper", None))
    )
    error = require(name, worst_error(ours.run(), reference.run()), 5e-3)
    flops = 14 * batch * heads * size * int(mask.sum()) * BLOCK**2
    return compare(name, ours, {"our full attention": full}, error, flops=flops)
