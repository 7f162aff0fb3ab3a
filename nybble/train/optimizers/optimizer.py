"""What the training step asks of an optimizer."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nybble.layers.variables import Arrays


class Gradients(NamedTuple):
    values: Arrays
    keep_masks: Arrays
    """For each parameter, None or a mask outside which it and its moments are to be zero after the update."""
    loss: jax.Array
    norm: jax.Array
    is_finite: jax.Array
    """Whether the loss and the norm are finite. If not, the update must change nothing."""


class Optimizer(abc.ABC):
    clip_norm: float | None = None
    """The step scales larger gradients down to this norm, before the update."""

    @abc.abstractmethod
    def init(self, parameters: Arrays) -> optax.OptState:
        """Returns the first state. Any array in it that has a parameter's path and shape is sharded like that
        parameter."""

    @abc.abstractmethod
    def rate(self, state: optax.OptState) -> jax.Array | None:
        """The learning rate of the next update, if it is known."""

    @abc.abstractmethod
    def update(
        self, gradients: Gradients, parameters: Arrays, state: optax.OptState
    ) -> tuple[Arrays, optax.OptState]: ...


def clipped[T](gradients: T, norm: jax.Array, limit: float | None) -> T:
    """Clips gradients to a global norm by one scalar factor, which XLA fuses into AdamW's pass, unlike Optax's
    clipping."""
    return gradients if limit is None else optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)


def masked[T](tree: T, keep_masks: T) -> T:
    return jax.tree.map(lambda x, mask: x if mask is None else jnp.where(mask, x, 0), tree, keep_masks)
