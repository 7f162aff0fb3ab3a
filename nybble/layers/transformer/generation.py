"""Continuing a prompt with a Transformer, on one device."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nybble.layers.layer import Layer, modules_of
from nybble.layers.transformer import Transformer


def generate(
    model: Transformer,
    prompt: list[int],
    count: int,
    key: jax.Array,
    temperature: float,
    top_k: int,
    vocab_size: int,
    many_prompts: bool = False,
) -> Iterator[int]:
    """The next `count` tokens, each drawn from the `top_k` likeliest of the first `vocab_size`.

    With `many_prompts`, the cache and the pieces in which the prompt is read have lengths that are powers of two, so
    that prompts of any length share a few compiled programs.
    """
    model, length = nnx.clone(model, variables=False), len(prompt) + count
    model.eval()
    for layer in modules_of(model, Layer).values():
        layer.start_cache(1, 1 << (length - 1).bit_length() if many_prompts else length, model.dtype)
    graph, (caches, rest) = nnx.graphdef(model), nnx.state(model, nnx.Cache, ...)

    unread, first = prompt, 0
    for _ in range(count):
        while unread:
            size = 1 << (len(unread).bit_length() - 1) if many_prompts else len(unread)
            tokens = np.array(unread[:size], np.int32)
            caches, drawn = _advance(graph, caches, rest, tokens, first, key, temperature, top_k, vocab_size)
            unread, first = unread[size:], first + size
        unread = [int(drawn)]
        yield unread[0]


@jax.jit(static_argnums=(0, 6, 7, 8), donate_argnums=1)
def _advance(
    graph: nnx.GraphDef[Transformer],
    caches: nnx.State,
    rest: nnx.State,
    tokens: jax.Array,
    first: jax.Array,
    key: jax.Array,
    temperature: float,
    top_k: int,
    vocab_size: int,
) -> tuple[nnx.State, jax.Array]:
    """Adds the tokens to the caches, from position `first` on, and draws the one after them."""
    model = nnx.merge(graph, caches, rest, copy=True)
    x = model.embed(tokens[None])
    for block in model.blocks:
        x = block(x, None, first + jnp.arange(len(tokens))[None], None)
    logits = model.logits(x[:, -1:])[0, 0, :vocab_size].astype(jnp.float32)
    best, choices = jax.lax.top_k(logits, min(top_k, vocab_size))
    rank = jax.random.categorical(jax.random.fold_in(key, first), best / temperature) if temperature else 0
    return nnx.state(model, nnx.Cache), choices[rank]
