"""A Linen model in NVFP4, with nybble's attention in a stock layer and one of nybble's own layers beside it."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import nybble
from nybble.layers import linen


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        attention = nn.MultiHeadAttention(2, attention_fn=nybble.attention_fn(causal=True), name="attention")
        x += attention(linen.RMSNorm(32, name="norm")(x))
        return nn.Dense(32, name="head")(x)


model, optimizer = nybble.convert(Model(), "nvfp4", only=["attention/out", "head"]), optax.adam(2e-2)
batches = jax.random.normal(jax.random.key(0), (100, 8, 16, 32))
variables = jax.jit(model.init)(jax.random.key(1), batches[0])


def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    variables, moments = state
    loss, gradients = jax.value_and_grad(lambda each: jnp.mean((model.apply(each, x) - x[..., ::-1]) ** 2))(variables)
    updates, moments = optimizer.update(gradients, moments)
    return (optax.apply_updates(variables, updates), moments), loss


_, losses = jax.lax.scan(step, (variables, optimizer.init(variables)), batches)
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
