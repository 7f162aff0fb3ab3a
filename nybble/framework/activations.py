"""The feed-forward layers' activation. It lowers inside kernels too."""

import jax
import jax.numpy as jnp


def gated(gate: jax.Array, value: jax.Array) -> jax.Array:
    """silu(gate) * value, computed in float32."""
    return (jax.nn.silu(gate.astype(jnp.float32)) * value.astype(jnp.float32)).astype(gate.dtype)


def gated_with_slopes(gate: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The same, and its derivatives by the gate and by the value, in float32."""
    wide_gate, wide_value = gate.astype(jnp.float32), value.astype(jnp.float32)
    sigmoid = jax.nn.sigmoid(wide_gate)
    silu = wide_gate * sigmoid
    return (silu * wide_value).astype(gate.dtype), (sigmoid + silu * (1 - sigmoid)) * wide_value, silu


def swiglu(x: jax.Array) -> jax.Array:
    """The last axis holds the gates and then the values."""
    return gated(*jnp.split(x, 2, -1))
