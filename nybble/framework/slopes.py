"""What SwiGLU keeps for the backward pass under a recipe with `narrow_slopes`: its derivatives, in 8 bits.

They take half the memory of the gates and values, and the gradient through them is one product for each element.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from nybble.framework import floats
from nybble.framework.activations import gated_with_slopes
from nybble.framework.elements import E4M3
from nybble.framework.encoding import encode
from nybble.framework.formats import Format, Scaling
from nybble.framework.padding import join_last_axes, split_last_axis

BLOCK = 128
FORMAT = Format(E4M3, BLOCK, Scaling.E8M0_UP)
"""Scales are powers of two, so where a block begins matters only to a slope 2^14 times smaller than its neighbour."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slopes:
    codes: Any
    """[tokens, 2 * features]: by the gates and then by the values, each padded to whole blocks."""
    scales: Any
    """float32[blocks, tokens]."""

    def chain(self, gradient: jax.Array) -> jax.Array:
        """From the activation's gradient to that of the gates and values."""
        slopes = join_last_axes(split_last_axis(self.codes.astype(jnp.float32), BLOCK) * self.scales.T[..., None])
        by_part = slopes.reshape(len(gradient), 2, -1)[..., : gradient.shape[1]]
        return join_last_axes(by_part * gradient[:, None].astype(jnp.float32)).astype(gradient.dtype)


def swiglu_with_slopes(x: jax.Array) -> tuple[jax.Array, Slopes]:
    """Of x[tokens, 2 * features], which holds the gates and then the values."""
    activation, *slopes = gated_with_slopes(*jnp.split(floats.as_stored(x), 2, 1))
    codes, scales, _ = encode(jnp.stack(slopes, 1), FORMAT)
    assert scales is not None
    return activation, Slopes(join_last_axes(codes).astype(FORMAT.element.dtype), join_last_axes(scales).T)
