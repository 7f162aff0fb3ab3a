"""The online softmax of one consumer's rows, in base 2."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention.hopper_scores import LOG2_E

NOTHING_SEEN = -1e30
"""A finite maximum for a wholly masked row, so that it subtracts no infinity from another."""

_NEGLIGIBLE = 30.0  # A block this many binades below a row's largest weight is beneath float32's notice.


class Softmax(NamedTuple):
    weights: Any
    """The last step's. They, `total` and the output so far are all in multiples of 2^`unit`.

    Between `start_block` and `finish` these are their logarithms, and `total` lacks them.
    """
    unit: Any
    total: Any
    decay: Any
    """What brings the output so far to the new unit."""
    peak: Any
    """The running maximum, where that is not the unit itself."""

    @classmethod
    def start(cls, sink: jax.Array | None) -> "Softmax":
        unit = mosaic.filled(NOTHING_SEEN, (mosaic.WARPGROUP_ROWS,), mosaic.PER_ROW)
        if sink is None:
            return cls(None, unit, 0.0, None, None)
        unit = jnp.maximum(unit, sink * LOG2_E)
        return cls(None, unit, jnp.exp2(sink * LOG2_E - unit), None, None)

    def add(self, scores: jax.Array, scale: jax.Array | float) -> "Softmax":
        return self._in_unit(jnp.maximum(self.unit, _row_maxima(scores) * scale), scores, scale).finish()

    def start_block(self, scores: jax.Array, scale: jax.Array | float, reach: float) -> "Softmax":
        """The unit follows each block's own maximum, so that the largest weight is `reach`, ready for rounding."""
        largest = _row_maxima(scores) * scale
        peak = jnp.maximum(self.unit if self.peak is None else self.peak, largest)
        unit = jnp.maximum(largest, peak - _NEGLIGIBLE) - math.log2(reach)
        return self._in_unit(jnp.where(largest == -jnp.inf, self.unit, unit), scores, scale)._replace(peak=peak)

    def finish(self) -> "Softmax":
        weights = jnp.exp2(self.weights)
        return self._replace(weights=weights, total=self.total + jnp.sum(weights, 1))

    def pinned(self) -> "Softmax":
        """Stops LLVM from putting this work off until the product that it should overlap has been waited for."""
        return lax.optimization_barrier(self)

    @property
    def lse(self) -> jax.Array:
        return self.unit * math.log(2) + jnp.log(self.total)

    def _in_unit(self, unit: jax.Array, scores: jax.Array, scale: jax.Array | float) -> "Softmax":
        exponents = mosaic.scale_rows(scores, scale) - mosaic.along_rows(unit, scores.shape)
        decay = jnp.exp2(self.unit - unit)
        return Softmax(exponents, unit, self.total * decay, decay, None)


def _row_maxima(scores: jax.Array) -> jax.Array:
    """In several independent chains. A plain reduction is one, each link of which waits for the last."""
    return jnp.max(functools.reduce(jnp.maximum, mosaic.split_columns(scores, 8)), 1)
