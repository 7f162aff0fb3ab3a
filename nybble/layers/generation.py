"""Continuing a prompt with a Transformer, on one device."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from nybble.layers.layer import Layer, modules_of
from nybble.layers.transformer import Transformer


def generate(
    model: Transformer, prompt: list[int], count: int, key: jax.Array, temperature: float, top_k: int, vocab_size: int
) -> Iterator[int]:
    """The next `count` tokens, each drawn from the `top_k` likeliest of the first `vocab_size`."""
    model = nnx.clone(model, variables=False)
    model.eval()
    for layer in modules_of(model, Layer).values():
        layer.start_cache(1, len(prompt) + count, model.dtype)
    graph, (caches, rest) = nnx.graphdef(model), nnx.state(model, nnx.Cache, ...)

    @jax.jit(donate_argnums=0)
    def advance(caches: nnx.State, rest: nnx.State, tokens: jax.Array, first: jax.Array) -> tuple[nnx.State, jax.Array]:
        model = nnx.merge(graph, caches, rest, copy=True)
        x = model.embed(tokens[None])
        for block in model.blocks:
            x = block(x, None, first + jnp.arange(len(tokens))[None], None)
        logits = model.logits(x[:, -1:])[0, 0, :vocab_size].astype(jnp.float32)
        best, choices = jax.lax.top_k(logits, min(top_k, vocab_size))
        rank = jax.random.categorical(jax.random.fold_in(key, first), best / temperature) if temperature else 0
        return nnx.state(model, nnx.Cache), choices[rank][None]

    tokens, first = jnp.array(prompt, jnp.int32), 0
    for _ in range(count):
        first, (caches, tokens) = first + len(tokens), advance(caches, rest, tokens, first)
        yield int(tokens[0])
