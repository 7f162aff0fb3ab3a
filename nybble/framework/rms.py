"""Root-mean-square normalisation of the last axis, in float32."""

import jax
import jax.numpy as jnp


def row_factors(x: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    return jax.lax.rsqrt(jnp.mean(wide * wide, -1) + epsilon)


def normalized(x: jax.Array, factors: jax.Array, scale: jax.Array) -> jax.Array:
    return (x.astype(jnp.float32) * factors[..., None] * scale).astype(x.dtype)
