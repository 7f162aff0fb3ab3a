"""Runs calibration text through one block at a time, and sees into the block's linear layers."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nybble.layers import Linear, MoE
from nybble.layers.layer import Path, modules_of
from nybble.layers.norm import Input, as_branch
from nybble.layers.transformer.stack import Tokens, run_block
from nybble.train import data as datasets
from nybble.train.config import Config
from nybble.train.data import Batch, Tokenizer
from nybble.train.section import with_keys

_TOKENS_AT_ONCE = 4096
_OUTPUT: Path = ()
"""Stands for a block's output, where a site stands for its input."""
UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
"""Compiler options that leave matmuls to cuBLAS. Tuning these many small programs would take longer than they run."""

type Hook = Callable[[jax.Array, jax.Array], jax.Array]
"""Takes a layer's input and its output, and returns what stands in for the output."""


def calibration_batches(config: Config, tokenizer: Tokenizer, windows: int) -> list[Batch]:
    """Draws so many sequences of `data.train`, or all if it has fewer, and divides them into equal batches."""
    settings = with_keys(config.data, {"batch_size": windows, "microbatches": 1, "valid": (), "schedule": ()})
    data = datasets.load(settings, seed=config.run.seed, vocab_size=config.model.vocab_size, tokenizer=tokenizer)
    with contextlib.closing(data.train_batches()) as batches:
        whole, count = next(batches), min(windows, data.epoch_size or windows)
    size = max(n for n in range(1, max(_TOKENS_AT_ONCE // settings.seq_len, 1) + 1) if count % n == 0)
    return [jax.tree.map(lambda array, at=at: array[at : at + size], whole) for at in range(0, count, size)]


def tokens_of(batch: Batch) -> Tokens:
    return Tokens(batch.segment_ids, batch.positions, batch.is_token)  # type: ignore[arg-type]


def sites(block: nnx.Module) -> dict[Path, Linear | MoE]:
    """The modules whose calls can be seen. An MoE layer stands for its experts, which run as one operation."""
    return modules_of(block, (Linear, MoE))


def intercept(layer: nnx.Module, *, before: nnx.Module | None = None, after: Hook | None = None) -> None:
    """Has `before` change the layer's input, or `after` its output. `after` is given the unchanged input.

    The layer becomes one of a subclass, which no fused operation bypasses.
    """
    if not hasattr(layer, "intercepts"):
        object.__setattr__(layer, "__class__", _intercepting(type(layer)))
    if before:
        layer.before = before  # type: ignore[attr-defined]
    if after:
        layer.after = after  # type: ignore[attr-defined]


@functools.cache
def _intercepting(kind: type) -> type:
    @functools.wraps(kind.__call__)
    def call(self: Any, x: Input, *arguments: object, **keywords: object) -> jax.Array:
        x = as_branch(x).value
        y = kind.__call__(self, self.before(x) if hasattr(self, "before") else x, *arguments, **keywords)
        return self.after(x, y) if hasattr(self, "after") else y

    return type(kind.__name__, (kind,), {"__call__": call, "intercepts": True})


def outputs(block: nnx.Module, stream: list[np.ndarray], batches: list[Batch]) -> list[np.ndarray]:
    """Returns the block's output for each batch, in host memory. `stream` has its input for each."""
    return _each_batch(block, stream, batches, _OUTPUT)


def inputs(block: nnx.Module, stream: list[np.ndarray], batches: list[Batch], site: Path) -> np.ndarray:
    """Returns the inputs of one of the block's `sites`, as [tokens, features]. Those of padding are zeros."""
    return np.concatenate(_each_batch(block, stream, batches, site))


def sites_in_order(block: nnx.Module, x: np.ndarray, batch: Batch) -> list[Path]:
    """Returns the block's `sites` in the order in which it calls them. Nothing is computed."""
    graph, state = nnx.split(block)
    return [site for site in _run.eval_shape(graph, None, state, x, tokens_of(batch)) if site != _OUTPUT]


def _each_batch(block: nnx.Module, stream: list[np.ndarray], batches: list[Batch], wanted: Path) -> list[np.ndarray]:
    # A GPU takes longer to compile a block than to run it, so one program gives everything. A CPU stops when it can.
    (graph, state), only = nnx.split(block), wanted if jax.default_backend() == "cpu" else None
    pairs = zip(stream, batches, strict=True)
    return [np.asarray(_run(graph, only, state, x, tokens_of(batch))[wanted]) for x, batch in pairs]


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=UNTUNED)
def _run(
    graph: nnx.GraphDef, only: Path | None, state: nnx.State, x: jax.Array, tokens: Tokens
) -> dict[Path, jax.Array]:
    """Returns the input of each site and then the block's output, or `only` one of those."""
    block, seen = nnx.merge(graph, state), collections.OrderedDict[Path, jax.Array]()  # JAX sorts a plain dict.

    def record(site: Path, x: jax.Array, y: jax.Array) -> jax.Array:
        if tokens.mask is not None and x.shape[:2] == tokens.mask.shape:
            x = jnp.where(jax.lax.expand_dims(tokens.mask, range(2, x.ndim)), x, 0)
        rows = x.reshape(-1, x.shape[-1])
        seen[site] = jnp.concatenate([seen[site], rows]) if site in seen else rows
        return y

    for site, layer in sites(block).items():
        intercept(layer, after=functools.partial(record, site))
    seen[_OUTPUT], _ = run_block(block, x, tokens, None)
    return seen if only is None else {only: seen[only]}
