"""Runs an epilogue's activation a few columns at a time.

Given a whole tile's arithmetic at once, ptxas for Blackwell interleaves so much of it that registers spill. It moves
nothing out of a branch, so each piece gets one.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.framework.activations import GatedActivation, Logistic
from nybble.pallas_kernels import mosaic

_COLUMNS = 32


@dataclasses.dataclass(frozen=True)
class InPieces(GatedActivation):
    whole: GatedActivation
    dtype: DTypeLike
    """That to which the epilogue rounds the activation."""

    def gated(self, gate: jax.Array, value: jax.Array) -> jax.Array:
        return _in_pieces(lambda *both: [self.whole.gated(*both)], gate, value, [gate.dtype])[0]

    def with_derivatives(
        self, gate: jax.Array, value: jax.Array, logistic: Logistic
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        def compute(gate: jax.Array, value: jax.Array) -> list[jax.Array]:
            active, *derivatives = self.whole.with_derivatives(gate, value, logistic)
            return [active.astype(self.dtype), *derivatives]

        active, by_gate, by_value = _in_pieces(compute, gate, value, [self.dtype, jnp.float32, jnp.float32])
        return active, by_gate, by_value


def _in_pieces(
    compute: Callable[[jax.Array, jax.Array], list[jax.Array]],
    gate: jax.Array,
    value: jax.Array,
    dtypes: list[DTypeLike],
) -> list[jax.Array]:
    def never(both: list[jax.Array]) -> list[jax.Array]:
        return [mosaic.filled(0, both[0].shape).astype(dtype) for dtype in dtypes]

    pieces = zip(*(mosaic.split_columns(x, _COLUMNS) for x in (gate, value)), strict=True)
    results = [
        mosaic.without_delay(lambda x: compute(*x), list(each), lax.axis_index("warpgroup"), never) for each in pieces
    ]
    return [jnp.concatenate(each, 1) for each in zip(*results, strict=True)]
