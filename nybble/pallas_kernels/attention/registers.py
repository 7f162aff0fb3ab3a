"""How a warpgroup holds a tile of scores in its registers, which differs between `wgmma` and `tcgen05`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import Ref


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Registers:
    layout: Any
    rows: int
    thread_bits: int
    """The bits of a column's index that depend on the thread. The others are constants at compile time."""

    @property
    def per_row(self) -> Any:
        return self.layout.reduce(1)

    def along_rows(self, per_row: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_row, shape, (0,)), self.layout)

    def along_columns(self, per_column: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_column, shape, (1,)), self.layout)

    def scale_rows(self, x: jax.Array, factor: jax.Array | float) -> jax.Array:
        """Multiplies `x` by one number, or by one number for each row."""
        return x * (self.along_rows(jnp.asarray(factor), x.shape) if jnp.ndim(factor) else factor)

    def load_rows(self, source: Ref) -> jax.Array:
        return plgpu.load(source, layout=self.per_row, optimized=False)

    def load_columns(self, source: Ref) -> jax.Array:
        return plgpu.load(source, layout=self.layout.reduce(0), optimized=False)


WGMMA = Registers(mosaic.MATRIX, mosaic.WARPGROUP_ROWS, 0b110)
"""Hopper's accumulators. Four threads share a row, and each holds two of every eight columns."""

ROW_PER_THREAD = Registers(plgpu.Layout.TCGEN05_TMEM_NATIVE, 128, 0)
"""Blackwell's tensor memory, of which each thread loads one lane. A row's maximum and sum then need no shuffles."""
