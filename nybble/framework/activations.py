"""The gated activations, as values that a GEMM's epilogue takes.

Under a recipe with `narrow_slopes`, they save their derivatives in 8 bits for the backward pass. Those take half the
memory of the gates and values, and the gradient through them is one multiplication for each element.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nybble.framework import floats
from nybble.framework.encoding import encode
from nybble.framework.formats import E4M3, Format, Scaling
from nybble.framework.padding import join_last_axes, pad_to_multiple, split_last_axis

type Activation = Callable[[jax.Array], jax.Array]
"""Takes an array whose last axis holds the gates and then the values, and returns one of half that width. It must be
hashable, and give zero for zeros. XLA applies it, unless it is a `GatedActivation`."""

type Logistic = Callable[[jax.Array], jax.Array]


class GatedActivation(abc.ABC):
    """An `Activation` whose arithmetic, which is in float32, lowers inside kernels too."""

    name: ClassVar[str]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.gated(*jnp.split(x, 2, -1))

    def gated(self, gate: jax.Array, value: jax.Array) -> jax.Array:
        wide = self.with_derivatives(gate.astype(jnp.float32), value.astype(jnp.float32), jax.nn.sigmoid)[0]
        return wide.astype(gate.dtype)

    @abc.abstractmethod
    def with_derivatives(
        self, gate: jax.Array, value: jax.Array, logistic: Logistic
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the activation of float32 arrays, and its derivatives with respect to the gate and to the value."""


@dataclasses.dataclass(frozen=True)
class Swiglu(GatedActivation):
    """silu(gate) * value."""

    name = "swiglu"

    def gated(self, gate: jax.Array, value: jax.Array) -> jax.Array:
        return (jax.nn.silu(gate.astype(jnp.float32)) * value.astype(jnp.float32)).astype(gate.dtype)

    def with_derivatives(
        self, gate: jax.Array, value: jax.Array, logistic: Logistic
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        sigmoid = logistic(gate)
        silu = gate * sigmoid
        return silu * value, (sigmoid + silu * (1 - sigmoid)) * value, silu


@dataclasses.dataclass(frozen=True)
class Geglu(GatedActivation):
    """gelu(gate) * value, with GELU's tanh approximation. That is a logistic, since 1 + tanh(x) = 2 sigmoid(2 x)."""

    name = "geglu"

    def with_derivatives(
        self, gate: jax.Array, value: jax.Array, logistic: Logistic
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        linear, square = 2 * math.sqrt(2 / math.pi), gate * gate
        cubic = 0.044715 * linear
        sigmoid = logistic(gate * (linear + cubic * square))
        gelu = gate * sigmoid
        return gelu * value, (sigmoid + gelu * (1 - sigmoid) * (linear + 3 * cubic * square)) * value, gelu


@dataclasses.dataclass(frozen=True)
class ClampedSwiglu(GatedActivation):
    """gpt-oss's activation: (value + 1) * gate * sigmoid(alpha * gate).

    The gate is first clamped from above by `limit`, and the value from both sides.
    """

    alpha: float = 1.702
    limit: float = 7.0

    name = "clamped_swiglu"

    def with_derivatives(
        self, gate: jax.Array, value: jax.Array, logistic: Logistic
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        # 16-bit inputs often equal the limit, where `jnp.clip` would halve their gradients.
        is_high, is_far = gate > self.limit, jnp.abs(value) > self.limit
        gate = jnp.where(is_high, self.limit, gate)
        shifted = jnp.where(is_far, jnp.clip(value, -self.limit, self.limit), value) + 1
        sigmoid = logistic(self.alpha * gate)
        swish = gate * sigmoid
        slope = sigmoid + self.alpha * swish * (1 - sigmoid)
        return swish * shifted, jnp.where(is_high, 0, slope * shifted), jnp.where(is_far, 0, swish)


@dataclasses.dataclass(frozen=True)
class Glu(GatedActivation):
    """sigmoid(gate) * value, as in attention's output gate."""

    name = "glu"

    def with_derivatives(
        self, gate: jax.Array, value: jax.Array, logistic: Logistic
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        sigmoid = logistic(gate)
        return sigmoid * value, sigmoid * (1 - sigmoid) * value, sigmoid


swiglu, geglu, glu = Swiglu(), Geglu(), Glu()

DERIVATIVE_BLOCK = 128
DERIVATIVE_FORMAT = Format(E4M3, DERIVATIVE_BLOCK, Scaling.E8M0_UP)
"""Scales are powers of two, so block boundaries matter only to a derivative 2^14 times smaller than its neighbour."""


def to_register_order(x: jax.Array) -> jax.Array:
    """Permutes each 64 columns, so that the 16 which one thread holds of a tensor core's result are neighbours."""
    return x.reshape(len(x), -1, 8, 4, 2).swapaxes(2, 3).reshape(x.shape)


def from_register_order(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1, 4, 8, 2).swapaxes(2, 3).reshape(x.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatedDerivatives:
    """An activation's derivatives in 8 bits. The fields are arrays outside a kernel, and Pallas references within."""

    codes: Any
    """[tokens, 2 * features] in register order: by the gates and then by the values, each padded to whole blocks."""
    scales: Any
    """float32[blocks, tokens]."""
    interleaved: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether each block of gates is followed by its own values instead."""

    def chain(self, gradient: jax.Array) -> jax.Array:
        """Applies the chain rule: takes the activation's gradient, and returns that of the gates and values."""
        codes = from_register_order(self.codes).astype(jnp.float32)
        derivatives = split_last_axis(codes, DERIVATIVE_BLOCK) * self.scales.T[..., None]
        run = DERIVATIVE_BLOCK if self.interleaved else gradient.shape[1]
        runs = split_last_axis(gradient.astype(jnp.float32), run)[:, :, None]
        by_part = derivatives.reshape(*runs.shape[:2], 2, -1)[..., :run]
        return (by_part * runs).reshape(len(gradient), -1).astype(gradient.dtype)

    def padded(self, multiple: int) -> "GatedDerivatives":
        """Pads the tokens with zeros."""
        codes, scales = pad_to_multiple(self.codes, multiple, 1), pad_to_multiple(self.scales, multiple)
        return GatedDerivatives(codes, scales, self.interleaved)

    def first(self, tokens: int) -> "GatedDerivatives":
        return GatedDerivatives(self.codes[:tokens], self.scales[:, :tokens], self.interleaved)


def activate_with_derivatives(
    x: jax.Array, activation: GatedActivation = swiglu, interleaved: bool = False
) -> tuple[jax.Array, GatedDerivatives]:
    """Returns the activation of x[tokens, 2 * features], which holds gates and values, and its 8-bit derivatives."""
    runs = split_last_axis(floats.as_stored(x), 2 * DERIVATIVE_BLOCK if interleaved else x.shape[1])
    gates, values = (each.astype(jnp.float32) for each in jnp.split(runs, 2, -1))
    active, *derivatives = activation.with_derivatives(gates, values, jax.nn.sigmoid)
    codes, scales, _ = encode(jnp.stack(derivatives, 2), DERIVATIVE_FORMAT)
    assert scales is not None
    codes = to_register_order(codes.reshape(len(x), -1).astype(DERIVATIVE_FORMAT.element.dtype))
    return join_last_axes(active.astype(x.dtype)), GatedDerivatives(codes, scales.reshape(len(x), -1).T, interleaved)
