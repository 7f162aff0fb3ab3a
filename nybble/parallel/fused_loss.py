"""The head's product and the cross-entropy in one, so that only a chunk of the logits exists at a time.

The loss is a scalar, so its gradients are known up to a factor as soon as a chunk's logits are. The forward pass takes
them then, and nothing is computed twice.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nybble.pallas_kernels.linear.dense import unquantized_product
from nybble.parallel.loss import loss_and_error, summed_cross_entropy
from nybble.parallel.weights import Split


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def fused_cross_entropy(
    x: jax.Array, w: jax.Array, targets: jax.Array, vocab_size: int, split: Split, chunk: int
) -> jax.Array:
    """`summed_cross_entropy` of x[batch, seq, K] @ w[K, N] in x's dtype, at most `chunk` tokens at a time.

    `w` is this device's stored piece, in float32. It is gathered once, and its gradient is summed in float32.
    """
    return _forward(x, w, targets, vocab_size, split, chunk)[0]


def _forward(
    x: jax.Array, w: jax.Array, targets: jax.Array, vocab_size: int, split: Split, chunk: int
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    whole, pooled = split.storage.gather(w.astype(x.dtype), split.storage_side), split.outputs.gather(x, 1)

    def of_chunk(dw: jax.Array, tokens: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        x, targets = tokens
        loss, error = loss_and_error(unquantized_product(x, whole), targets, vocab_size, split.outputs)
        return dw + unquantized_product(x.T, error, jnp.float32), (loss, unquantized_product(error, whole.T))

    chunks = _in_chunks(pooled, chunk, fill=0), _in_chunks(targets, chunk, fill=-1)
    dw, (losses, dx) = jax.lax.scan(of_chunk, jnp.zeros(whole.shape, jnp.float32), chunks)
    dx = jax.lax.collapse(dx, 0, 2)[: targets.size].reshape(pooled.shape)
    return jnp.sum(losses), (split.outputs.reduce_scatter(dx, 1), split.reduce(dw, w.dtype))


def _backward(vocab_size: int, split: Split, chunk: int, gradients: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    return *((each * cotangent).astype(each.dtype) for each in gradients), None


fused_cross_entropy.defvjp(_forward, _backward)


def chunked_cross_entropy(
    head: Callable[[jax.Array], jax.Array], x: jax.Array, targets: jax.Array, vocab_size: int, split: Split, chunk: int
) -> jax.Array:
    """The same loss in as little memory for any `head`, whose logits the backward pass computes a second time."""

    @jax.checkpoint
    def of_chunk(tokens: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, targets = tokens
        logits = head(x[None])
        return summed_cross_entropy(logits, split.outputs.gather(targets[None], 1), vocab_size, split.outputs)

    most = max(chunk // split.outputs.size, 1)  # The head gathers the tokens of that many devices.
    chunks = _in_chunks(x, most, fill=0), _in_chunks(split.outputs.local_slice(targets, 1), most, fill=-1)
    return jnp.sum(jax.lax.map(of_chunk, chunks))


def _in_chunks(x: jax.Array, most: int, fill: int) -> jax.Array:
    """From [batch, seq, ...] to the fewest equal chunks of tokens, each of an even length."""
    tokens = jax.lax.collapse(x, 0, 2)
    count = -(-len(tokens) // most)
    padding = [(0, -len(tokens) % (2 * count)), *[(0, 0)] * (tokens.ndim - 1)]
    return jnp.pad(tokens, padding, constant_values=fill).reshape(count, -1, *tokens.shape[1:])
