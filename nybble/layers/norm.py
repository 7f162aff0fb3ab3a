"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from nybble.layers.remat import keeps_only_inputs


class RMSNorm(nnx.Module):
    """Normalises the last axis in float32, and returns the input's dtype."""

    def __init__(self, features: int, *, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(features))

    def __call__(self, x: jax.Array) -> jax.Array:
        return _normalize(x, self.scale[...], self.epsilon)


@keeps_only_inputs
def _normalize(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon) * scale).astype(x.dtype)
