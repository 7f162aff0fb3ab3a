"""The SwiGLU activation and its derivatives. The activation lowers inside kernels too.

Under a recipe with `narrow_slopes`, SwiGLU saves its derivatives in 8 bits for the backward pass. They take half the
memory of the gates and values, and the gradient through them is one multiplication for each element.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from nybble.framework import floats
from nybble.framework.encoding import encode
from nybble.framework.formats import E4M3, Format, Scaling
from nybble.framework.padding import join_last_axes, split_last_axis


def gated(gate: jax.Array, value: jax.Array) -> jax.Array:
    """Returns silu(gate) * value, computed in float32."""
    return (jax.nn.silu(gate.astype(jnp.float32)) * value.astype(jnp.float32)).astype(gate.dtype)


def gated_with_derivatives(gate: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns silu(gate) * value, and its float32 derivatives with respect to the gate and to the value."""
    wide_gate, wide_value = gate.astype(jnp.float32), value.astype(jnp.float32)
    sigmoid = jax.nn.sigmoid(wide_gate)
    silu = wide_gate * sigmoid
    return (silu * wide_value).astype(gate.dtype), (sigmoid + silu * (1 - sigmoid)) * wide_value, silu


def swiglu(x: jax.Array) -> jax.Array:
    """Applies SwiGLU to an array whose last axis holds the gates and then the values."""
    return gated(*jnp.split(x, 2, -1))


DERIVATIVE_BLOCK = 128
DERIVATIVE_FORMAT = Format(E4M3, DERIVATIVE_BLOCK, Scaling.E8M0_UP)
"""Scales are powers of two, so block boundaries matter only to a derivative 2^14 times smaller than its neighbour."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SwigluDerivatives:
    """SwiGLU's derivatives in 8 bits. The fields are arrays outside a kernel, and Pallas references within."""

    codes: Any
    """[tokens, 2 * features]: the derivatives by the gates and then by the values, each padded to whole blocks."""
    scales: Any
    """float32[blocks, tokens]."""

    def chain(self, gradient: jax.Array) -> jax.Array:
        """Applies the chain rule: takes the activation's gradient, and returns that of the gates and values."""
        derivatives = join_last_axes(
            split_last_axis(self.codes.astype(jnp.float32), DERIVATIVE_BLOCK) * self.scales.T[..., None]
        )
        by_part = derivatives.reshape(len(gradient), 2, -1)[..., : gradient.shape[1]]
        return join_last_axes(by_part * gradient[:, None].astype(jnp.float32)).astype(gradient.dtype)


def swiglu_with_derivatives(x: jax.Array) -> tuple[jax.Array, SwigluDerivatives]:
    """Returns the SwiGLU of x[tokens, 2 * features], which holds gates and then values, and its 8-bit derivatives."""
    activation, *derivatives = gated_with_derivatives(*jnp.split(floats.as_stored(x), 2, 1))
    codes, scales, _ = encode(jnp.stack(derivatives, 1), DERIVATIVE_FORMAT)
    assert scales is not None
    return activation, SwigluDerivatives(
        join_last_axes(codes).astype(DERIVATIVE_FORMAT.element.dtype), join_last_axes(scales).T
    )
