"""The tensor scales that a linear layer keeps from call to call, as a server does, and the rule by which they move.

A scale is held as the largest magnitude that it is set for. It is calibrated once. After that it is only ever doubled
or halved, which changes how no value is rounded, except those that were clipped or were near underflow.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nybble.framework import floats
from nybble.layers.layer import Layer
from nybble.pallas_kernels.seeds import Amax
from nybble.parallel.axis import Axis
from nybble.parallel.regions import reshard, spec_of

_MOST_HEADROOM = 16
"""A scale shrinks while it is set for more than this many times the largest value."""
_BINADES = 2 * floats.BIAS + 2


class StaticScale(nnx.Variable):
    """The largest magnitude that a tensor scale is set for, or 0 until it has been calibrated."""


class InputRange(NamedTuple):
    """A layer's statistics. They must add up over devices and microbatches, so the maximum is kept as a histogram."""

    calls: jax.Array
    """For each float32 exponent, the calls in which that power of two was the least to cover the input."""


class StaticScales(Layer):
    """The scale of a linear layer's input, which all experts share, and that of its weight, or of each expert's."""

    def __init__(self, experts: tuple[int, ...]) -> None:
        self.input, self.weight = StaticScale(jnp.zeros(())), StaticScale(jnp.zeros(experts))
        self.sides: tuple[Axis, ...] = ()
        """The mesh axis that splits the experts, if there are any."""

    def sharded_variables(self) -> dict[str, tuple[Axis, ...]]:
        return {"weight": self.sides} if self.sides else {}

    def values(self) -> Amax:
        """A scale that has not been calibrated is NaN, so that it cannot pass for a result."""
        return Amax(*(jnp.where(each[...] > 0, each[...], jnp.nan) for each in (self.input, self.weight)))

    def range_of(self, largest: jax.Array) -> InputRange:
        """Returns the statistics of one call, whose input had this largest magnitude."""
        rounded_up = floats.to_bits(floats.divide(largest, _unit(self.input[...]))) + floats.FRACTION_MASK
        return InputRange((jnp.arange(_BINADES) == rounded_up >> floats.FRACTION_BITS).astype(jnp.float32))

    def follow_input(self, seen: InputRange) -> None:
        field = jnp.max(jnp.where(seen.calls > 0, jnp.arange(_BINADES), 0))
        moved = _moved(self.input[...], _unit(self.input[...]) * floats.from_exponent_field(field))
        self.input[...] = jnp.where(jnp.any(seen.calls > 0), moved, self.input[...])

    def follow_weight(self, largest: jax.Array) -> None:
        self.weight[...] = _moved(self.weight[...], reshard(largest, spec_of(self.weight[...])))


def _unit(amax: jax.Array) -> jax.Array:
    """The number in [1, 2) of which `amax` is a multiple by a power of two."""
    return floats.from_bits(floats.to_bits(amax) & floats.FRACTION_MASK | floats.BIAS << floats.FRACTION_BITS)


def _moved(amax: jax.Array, largest: jax.Array) -> jax.Array:
    """Returns the next value of a scale, given the largest magnitude seen. Zeros and faults do not move it."""
    is_known = (largest > 0) & (largest <= floats.LARGEST)
    doublings = (floats.to_bits(largest) - floats.to_bits(amax) + floats.FRACTION_MASK) >> floats.FRACTION_BITS
    steps = jnp.where(largest * _MOST_HEADROOM < amax, -1, jnp.maximum(doublings, 0))
    moved = floats.from_bits(floats.to_bits(amax) + (jnp.where(is_known, steps, 0) << floats.FRACTION_BITS))
    return jnp.where(amax > 0, moved, jnp.where(is_known, largest, 1))
