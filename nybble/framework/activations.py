"""The feed-forward layers' activation. It lowers inside kernels too."""

import jax
import jax.numpy as jnp


def gated(gate: jax.Array, value: jax.Array) -> jax.Array:
    """silu(gate) * value, computed in float32."""
    return (jax.nn.silu(gate.astype(jnp.float32)) * value.astype(jnp.float32)).astype(gate.dtype)


def swiglu(x: jax.Array) -> jax.Array:
    """The last axis holds the gates and then the values."""
    return gated(*jnp.split(x, 2, -1))
