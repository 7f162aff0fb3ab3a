"""The softmax in our attention kernels: from raw scores to masked logits, and the online softmax, in base 2."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.masks import PADDING
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention.call import Call
from nybble.pallas_kernels.attention.registers import WGMMA, Registers
from nybble.pallas_kernels.attention.scheduler import Geometry, Item
from nybble.pallas_kernels.mosaic import Ref

LOG2_E = math.log2(math.e)


@dataclasses.dataclass(frozen=True)
class Logits:
    """The logits in base 2 are `times(squash(scores), scale)`. Scores from 8-bit codes may be integers."""

    call: Call
    code_scales: jax.Array | None = None
    """For scores from codes, each query's scale times that of the block of keys."""
    by_keys: bool = False
    """Whether the queries are the columns."""

    def squash(self, scores: jax.Array) -> jax.Array:
        if not self.call.soft_cap:
            return scores
        return jnp.tanh(self.times(scores, self._per_query(self.call.scale / self.call.soft_cap)))

    def times(self, scores: jax.Array, factor: jax.Array | float) -> jax.Array:
        along = mosaic.along_columns if self.by_keys else mosaic.along_rows
        return scores.astype(jnp.float32) * (along(jnp.asarray(factor), scores.shape) if jnp.ndim(factor) else factor)

    @property
    def scale(self) -> jax.Array | float:
        """The factor that is left for the multiply-add before each exponential, where it costs nothing."""
        return self.call.soft_cap * LOG2_E if self.call.soft_cap else self._per_query(self.call.scale * LOG2_E)

    def _per_query(self, factor: float) -> jax.Array | float:
        # The factor is never zero, which would turn a masked score into NaN.
        return factor if self.code_scales is None else jnp.maximum(self.code_scales * factor, floats.SMALLEST_NORMAL)


def exponent_shift(lse: jax.Array) -> jax.Array:
    """What the backward pass subtracts from a row's logits in base 2. A row that saw nothing gets weights of zero."""
    return jnp.where(lse == -jnp.inf, jnp.inf, lse * LOG2_E)


@dataclasses.dataclass(frozen=True)
class RowMask:
    """The mask of one consumer's rows."""

    first_row: jax.Array
    geometry: Geometry
    ids: jax.Array | None
    has_hidden_steps: bool
    registers: Registers

    @classmethod
    def load(
        cls, item: Item, first_row: jax.Array, geometry: Geometry, ids: Ref, registers: Registers = WGMMA
    ) -> "RowMask":
        if ids is not None:
            ids = registers.load_rows(ids.at[item.batch, pl.ds(first_row, registers.rows)])
            ids = jnp.where(ids == PADDING, PADDING - 1, ids)  # This keeps padding from seeing padding.
        return cls(first_row, geometry, ids, item.listed is not None, registers)

    def apply(
        self,
        scores: jax.Array,
        is_clear: jax.Array,
        first_column: jax.Array,
        column_ids: Ref,
        then: Callable[[jax.Array], Any] = lambda scores: scores,
        release: Callable[[], None] = lambda: None,
    ) -> Any:
        """Sets scores to minus infinity wherever a row may not see a column. Most steps need no mask, and skip that.

        `then` is applied to the result inside each branch, where ptxas cannot move a later wait ahead of it.
        `release` is called as soon as `column_ids` may be overwritten.
        """
        (height, width, least, greatest, _), shape, registers = self.geometry, scores.shape, self.registers
        bounded_below, bounded_above = least > 1 - width or self.has_hidden_steps, greatest < height - 1

        def show(scores: jax.Array) -> Any:
            release()
            return then(scores)

        if not (bounded_below or bounded_above or self.ids is not None):
            return show(scores)

        def hide(scores: jax.Array) -> Any:
            rows = plgpu.broadcasted_iota(jnp.int32, (registers.rows,), 0, layout=registers.per_row)
            diagonal = rows + (self.first_row - first_column)
            columns = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=registers.layout)
            # The part of a column that is a compile-time constant takes no register.
            constant, of_thread, tests = columns & ~registers.thread_bits, columns & registers.thread_bits, []
            if bounded_below:
                tests.append(constant <= registers.along_rows(diagonal - least, shape) - of_thread)
            if bounded_above:
                tests.append(constant >= registers.along_rows(diagonal - greatest, shape) - of_thread)
            if self.ids is not None:
                theirs = registers.load_columns(column_ids)
                tests.append(registers.along_columns(theirs, shape) == registers.along_rows(self.ids, shape))
            # Without the barrier, LLVM would convert integers before the branch, and hold two tiles.
            scores = lax.optimization_barrier(scores).astype(jnp.float32)
            scores = jnp.where(functools.reduce(jnp.logical_and, tests), scores, -jnp.inf)
            if self.ids is not None:
                plgpu.commit_smem()  # Read the ids before the TMA write that refills the slot.
            return show(scores)

        return lax.cond(is_clear, show, hide, scores)


NOTHING_SEEN = -1e30
"""A finite maximum for a wholly masked row, so that it subtracts no infinity from another."""

_NEGLIGIBLE = 30.0  # A block this many binades below a row's largest weight is beneath float32's notice.
_NEGLIGIBLE_VALUES = 50.0  # So is one whose values are this far below the largest that the row has seen.
_MOST_LAG = 8.0  # In binades. Float16 holds weights of this size too.
_CHAINS = 8  # Each row is reduced in this many independent chains, of which a thread of `WGMMA` holds two.


class Softmax(NamedTuple):
    """The state of the online softmax of one consumer's rows. Fields that are not in use are None."""

    unit: jax.Array
    """The weights, `sums` and the output so far are all in multiples of 2^`unit`."""
    sums: jax.Array
    """Each thread's share of the rows' totals. Threads put them together only at the end."""
    weights: Any = None
    """The last step's weights."""
    decay: Any = None
    """The factor that rescales the output so far to the last step's units."""
    peak: Any = None
    """The running maximum, where that is not the unit itself."""
    value_units: tuple[jax.Array, jax.Array] | None = None
    """The binary logarithms of the last scale of V's codes, in which the output is held too, and of the largest."""
    registers: Registers = WGMMA

    @classmethod
    def start(cls, sink: jax.Array | None, registers: Registers = WGMMA) -> "Softmax":
        unit, shape = mosaic.filled(NOTHING_SEEN, (registers.rows,), registers.per_row), (registers.rows, _CHAINS)
        if sink is None:
            return cls(unit, mosaic.filled(0, shape, registers.layout), registers=registers)
        unit = jnp.maximum(unit, sink * LOG2_E)
        return cls(unit, registers.along_rows(jnp.exp2(sink * LOG2_E - unit) / _CHAINS, shape), registers=registers)

    def add(self, scores: jax.Array, maxima: jax.Array, scale: jax.Array | float) -> "Softmax":
        """Takes in a step whose weights are not rounded."""
        return self._in_unit(jnp.maximum(self.unit, maxima * scale), scores, scale)

    def add_lazily(self, scores: jax.Array, scale: jax.Array | float) -> "Softmax":
        """The same, but a row keeps its unit until a weight would exceed 2^8, so that `decay` is usually 1.

        That is FlashAttention-4's conditional rescaling. Each row decides alone, so no other token changes its bits.
        """
        top = row_maxima(scores) * scale
        return self._in_unit(jnp.where(top > self.unit + _MOST_LAG, top, self.unit), scores, scale)

    def narrowed(self, dtype: DTypeLike) -> "Softmax":
        """The barrier keeps the casts and the sums among the exponentials, which leave issue slots free."""
        return lax.optimization_barrier(self._replace(weights=self.weights.astype(dtype)))

    def for_blocks(self, of_codes: bool) -> "Softmax":
        """Returns the state that `add_block` takes."""
        least = mosaic.filled(-floats.BIAS, self.unit.shape, self.registers.per_row)
        return self._replace(peak=self.unit, value_units=(least, least) if of_codes else None)

    def add_block(
        self, scores: jax.Array, scale: jax.Array | float, reach: float, value_scale: jax.Array | None = None
    ) -> "Softmax":
        """Takes in a step whose weights will be rounded. The unit is chosen so that the block's largest is `reach`.

        Given the scale of V's codes, a power of two, `decay` also brings the output to multiples of that. Promoting
        the step's P @ V then takes one multiply-add.
        """
        maxima = row_maxima(scores)
        sees_none = maxima == -jnp.inf
        scale = jnp.where(sees_none, 1, scale) if jnp.ndim(scale) else scale  # The mask hides a scale of NaN too.
        peak = jnp.maximum(self.peak, maxima * scale)
        unit = jnp.where(sees_none, self.unit, jnp.maximum(maxima * scale, peak - _NEGLIGIBLE) - math.log2(reach))
        added = self._in_unit(unit, scores, scale)._replace(peak=peak)
        if self.value_units is None or value_scale is None:
            return added
        (last, largest), own = self.value_units, (floats.exponent_field(value_scale) - floats.BIAS).astype(jnp.float32)
        units = jnp.where(sees_none, last, jnp.maximum(own, largest - _NEGLIGIBLE_VALUES))
        decay = jnp.exp2(self.unit - unit + (last - units))
        return added._replace(decay=decay, value_units=(units, jnp.maximum(largest, units)))

    def after_blocks(self) -> "Softmax":
        """Returns the state that `add` takes, with the `decay` that brings the output to it."""
        change = self.unit - self.peak
        decay = jnp.exp2(change if self.value_units is None else change + self.value_units[0])
        sums = self.registers.scale_rows(self.sums, jnp.exp2(change))
        return Softmax(self.peak, sums, decay=decay, registers=self.registers)

    @property
    def total(self) -> jax.Array:
        return jnp.sum(self.sums, 1)

    @property
    def lse(self) -> jax.Array:
        return self.unit * math.log(2) + jnp.log(self.total)

    def _in_unit(self, unit: jax.Array, scores: jax.Array, scale: jax.Array | float) -> "Softmax":
        scale_rows, along_rows = self.registers.scale_rows, self.registers.along_rows
        weights = jnp.exp2(scale_rows(scores.astype(jnp.float32), scale) - along_rows(unit, scores.shape))
        decay = jnp.exp2(self.unit - unit)
        sums = functools.reduce(jnp.add, mosaic.split_columns(weights, _CHAINS), scale_rows(self.sums, decay))
        return Softmax(unit, sums, weights, decay, registers=self.registers)


def row_maxima(scores: jax.Array) -> jax.Array:
    return jnp.max(functools.reduce(jnp.maximum, mosaic.split_columns(scores, _CHAINS)).astype(jnp.float32), 1)
