"""Matrices that the quantiser's kernel computes as it loads them, so that they never lie in global memory.

Each fills a strip's tiles with what `value` gives, to the last bit unless it has `approx_math`. The kernel goes on as
if it had loaded those.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework import floats
from nybble.framework.activations import DERIVATIVE_BLOCK, GatedActivation, GatedDerivatives
from nybble.framework.padding import pad_to_multiple, round_up
from nybble.pallas_kernels import mosaic, norm
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Barrier, Ref, Scratch

type Place = tuple[pl.Slice, pl.Slice]
"""A square tile's rows and columns."""


class Deferred(abc.ABC):
    """A matrix that is yet to be computed. Its fields are arrays outside the kernel, and references within."""

    shape: Any
    dtype: Any
    copies = 0
    """The number of TMA copies that `start` makes for each tile."""
    approx_math = False
    """Whether exponentials and reciprocals may use the hardware's approximations."""

    def __len__(self) -> int:
        return self.shape[0]

    @abc.abstractmethod
    def value(self) -> jax.Array: ...

    def padded(self) -> "Deferred":
        """Returns the matrix with the zeros that the kernel needs, if it is able to compute them."""
        return self

    def allocate(self, tiles: int) -> list[Scratch]:
        """Returns scratch buffers, which are free again once the tiles are filled."""
        return []

    def column_of(self, index: jax.Array, count: int) -> jax.Array:
        """Returns which of `count` columns of squares the kernel visits in place `index`."""
        return index

    def start(self, place: Place, tile: Ref, buffers: list[Ref], loaded: Barrier) -> None:  # noqa: B027
        """Starts the copies that one tile needs."""

    @abc.abstractmethod
    def compute(self, place: Place, tile: Ref, buffers: list[Ref]) -> jax.Array:
        """Computes one tile, once its copies have arrived."""


def computed(x: jax.Array | Deferred) -> jax.Array:
    return x.value() if isinstance(x, Deferred) else x


def padded(x: jax.Array | Deferred) -> jax.Array | Deferred:
    """Returns the matrix with the zeros that the kernel needs, if the kernel can add those as it loads."""
    return x.padded() if isinstance(x, Deferred) else Padded(x) if _lacks_half_a_tile(x.shape) else x


def _lacks_half_a_tile(shape: tuple[int, ...]) -> bool:
    return max(size % mosaic.ALIGNMENT for size in shape) > 0 and not any(size % WARPGROUP_ROWS for size in shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded(Deferred):
    """A matrix with the 64 rows or columns of zeros that it may lack. Their tiles are read from the last true ones."""

    matrix: Any
    """An array, or a Deferred that needs no buffers."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(round_up(size, mosaic.ALIGNMENT) for size in self.matrix.shape)

    @property
    def dtype(self) -> Any:
        return self.matrix.dtype

    @property
    def copies(self) -> int:  # type: ignore[override]
        return self.matrix.copies if isinstance(self.matrix, Deferred) else 1

    @property
    def approx_math(self) -> bool:  # type: ignore[override]
        return isinstance(self.matrix, Deferred) and self.matrix.approx_math

    def value(self) -> jax.Array:
        return pad_to_multiple(computed(self.matrix), mosaic.ALIGNMENT, mosaic.ALIGNMENT)

    def start(self, place: Place, tile: Ref, buffers: list[Ref], loaded: Barrier) -> None:
        if isinstance(self.matrix, Deferred):
            self.matrix.start(self._within(place), tile, buffers, loaded)
        else:
            plgpu.copy_gmem_to_smem(self.matrix.at[self._within(place)], tile, loaded)

    def compute(self, place: Place, tile: Ref, buffers: list[Ref]) -> jax.Array:
        if isinstance(self.matrix, Deferred):
            x = self.matrix.compute(self._within(place), tile, buffers)
        else:
            x = plgpu.load(tile, layout=mosaic.MATRIX)
        rows, columns = self.matrix.shape
        return jnp.where((place[0].start < rows) & (place[1].start < columns), x, 0)

    def _within(self, place: Place) -> Place:
        sides = zip(place, self.matrix.shape, strict=True)
        rows, columns = (
            pl.ds(jnp.minimum(side.start, size - side.size), side.size) if size % mosaic.ALIGNMENT else side
            for side, size in sides
        )
        return rows, columns


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Narrowed(Deferred):
    """A float32 weight, rounded to 16 bits."""

    wide: Ref
    dtype: Any = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.wide.shape

    def value(self) -> jax.Array:
        return self.wide.astype(self.dtype)

    def padded(self) -> Deferred:
        return Padded(self) if _lacks_half_a_tile(self.shape) else self

    def compute(self, place: Place, tile: Ref, buffers: list[Ref]) -> jax.Array:
        return plgpu.load(self.wide.at[place], layout=mosaic.MATRIX, optimized=False).astype(self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normalized(Deferred):
    """RMSNorm's output, given each row's factor and each column's scale in float32."""

    x: Ref
    factors: Ref
    scale: Ref

    copies = 3

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[0], self.scale.shape[0]

    @property
    def dtype(self) -> Any:
        return self.x.dtype

    def value(self) -> jax.Array:
        return norm.normalized(pad_to_multiple(self.x, len(self.scale)), self.factors, self.scale)

    def padded(self) -> "Normalized":
        """A tile beyond the last of x reads that one again, and has a scale of zero."""
        if len(self.scale) % WARPGROUP_ROWS:
            return self
        return dataclasses.replace(self, scale=pad_to_multiple(self.scale, mosaic.ALIGNMENT))

    def allocate(self, tiles: int) -> list[Scratch]:
        return [plgpu.SMEM((tiles, WARPGROUP_ROWS), jnp.float32)] * 2

    def start(self, place: Place, tile: Ref, buffers: list[Ref], loaded: Barrier) -> None:
        rows, columns = place
        if self.x.shape != self.shape:
            columns = pl.ds(jnp.minimum(columns.start, self.x.shape[1] - columns.size), columns.size)
        plgpu.copy_gmem_to_smem(self.x.at[rows, columns], tile, loaded)
        for vector, side, buffer in zip((self.factors, self.scale), place, buffers, strict=True):
            plgpu.copy_gmem_to_smem(vector.at[side], buffer, loaded)

    def compute(self, place: Place, tile: Ref, buffers: list[Ref]) -> jax.Array:
        x = mosaic.scale_rows(mosaic.widened(plgpu.load(tile, layout=mosaic.MATRIX)), mosaic.load_rows(buffers[0]))
        return (x * mosaic.along_columns(mosaic.load_columns(buffers[1]), x.shape)).astype(self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowScaled(Deferred):
    """A matrix times a power of two for each row."""

    matrix: Deferred
    factors: Ref
    """float32[rows]."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def dtype(self) -> Any:
        return self.matrix.dtype

    @property
    def copies(self) -> int:  # type: ignore[override]
        return self.matrix.copies

    @property
    def approx_math(self) -> bool:  # type: ignore[override]
        return self.matrix.approx_math

    def value(self) -> jax.Array:
        return (floats.as_stored(self.matrix.value()) * self.factors[:, None]).astype(self.dtype)

    def allocate(self, tiles: int) -> list[Scratch]:
        return self.matrix.allocate(tiles)

    def start(self, place: Place, tile: Ref, buffers: list[Ref], loaded: Barrier) -> None:
        self.matrix.start(place, tile, buffers, loaded)

    def compute(self, place: Place, tile: Ref, buffers: list[Ref]) -> jax.Array:
        factors = mosaic.load_rows(self.factors.at[place[0]])
        return mosaic.scale_rows(mosaic.widened(self.matrix.compute(place, tile, buffers)), factors).astype(self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activated(Deferred):
    """A gated activation's result, given its inputs. A gradient of this type holds the gradients of those."""

    parts: tuple[Ref, ...]
    """The gates and the values as two matrices, or one whose columns hold the former and then the latter."""
    activation: GatedActivation = dataclasses.field(metadata={"static": True})
    is_stored: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the result lies in memory too, and is quicker to read there."""

    copies = 1
    approx_math = True

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self.parts[0].shape
        return rows, columns * len(self.parts) // 2

    @property
    def dtype(self) -> Any:
        return self.parts[0].dtype

    def value(self) -> jax.Array:
        return self.activation(*self.parts) if len(self.parts) == 1 else self.activation.gated(*self.parts)

    def pull_back(self, gradient: jax.Array) -> "Activated":
        """Applies the chain rule to the gradient of `value`."""
        return jax.vjp(Activated.value, self)[1](floats.as_stored(gradient))[0]

    def padded(self) -> Deferred:
        return Padded(self) if _lacks_half_a_tile(self.shape) else self

    def start(self, place: Place, tile: Ref, buffers: list[Ref], loaded: Barrier) -> None:
        """A buffer for the values would leave room for too few thread blocks, so those only come to the L2 cache."""
        gates, values = gates_and_values(self.parts, place)
        plgpu.copy_gmem_to_smem(gates, tile, loaded)
        plgpu.async_prefetch(values)

    def compute(self, place: Place, tile: Ref, buffers: list[Ref]) -> jax.Array:
        values = plgpu.load(gates_and_values(self.parts, place)[1], layout=mosaic.MATRIX, optimized=False)
        gates, values = map(mosaic.widened, (plgpu.load(tile, layout=mosaic.MATRIX), values))
        return self.activation.with_derivatives(gates, values, mosaic.logistic)[0].astype(self.dtype)


def gates_and_values(parts: Sequence[Ref], place: Place) -> list[Ref]:
    """Returns a tile of gates and the tile of their values, from matrices like the parts of an `Activated`."""
    if len(parts) == 2:
        return [part.at[place] for part in parts]
    (whole,), (rows, columns) = parts, place
    return [whole.at[place], whole.at[rows, pl.ds(columns.start + whole.shape[1] // 2, columns.size)]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chained(Deferred):
    """The gradient of gates and values, by the chain rule from their activation's saved derivatives."""

    gradient: Ref
    """The gradient of the activation."""
    derivatives: GatedDerivatives

    copies = 3

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gradient.shape[0], 2 * self.gradient.shape[1]

    @property
    def dtype(self) -> Any:
        return self.gradient.dtype

    def value(self) -> jax.Array:
        return self.derivatives.chain(floats.as_stored(self.gradient))

    def allocate(self, tiles: int) -> list[Scratch]:
        codes = plgpu.SMEM((tiles, WARPGROUP_ROWS, WARPGROUP_ROWS), self.derivatives.codes.dtype)
        return [codes, plgpu.SMEM((tiles, WARPGROUP_ROWS), jnp.float32)]

    def column_of(self, index: jax.Array, count: int) -> jax.Array:
        """Alternates gates and values, so that the second to need a part of the gradient finds it in the L2 cache."""
        return index if self.derivatives.interleaved else (index >> 1) + (index & 1) * ((count + 1) // 2)

    def start(self, place: Place, tile: Ref, buffers: list[Ref], loaded: Barrier) -> None:
        (rows, columns), (codes, scales), derivatives = place, buffers, self.derivatives
        if derivatives.interleaved:
            first, run = columns.start, DERIVATIVE_BLOCK
            feature = lax.div(first, 2 * run) * run + lax.rem(first, run)
        else:  # The derivatives by the gates are padded to whole blocks, and their gradient is not.
            part, feature = mosaic.unravel(columns.start, (2, self.gradient.shape[1]))
            first = part * (derivatives.codes.shape[1] // 2) + feature
        plgpu.copy_gmem_to_smem(self.gradient.at[rows, pl.ds(feature, columns.size)], tile, loaded)
        plgpu.copy_gmem_to_smem(derivatives.codes.at[rows, pl.ds(first, columns.size)], codes, loaded)
        plgpu.copy_gmem_to_smem(derivatives.scales.at[lax.div(first, DERIVATIVE_BLOCK), rows], scales, loaded)

    def compute(self, place: Place, tile: Ref, buffers: list[Ref]) -> jax.Array:
        # A code times a power of two is exact in bfloat16, whose instructions take two values at a time.
        dtype = jnp.bfloat16 if self.dtype == jnp.bfloat16 else jnp.float32
        codes = mosaic.from_register_order(mosaic.load_in_register_order(buffers[0]), dtype)
        derivatives = mosaic.scale_rows(codes, mosaic.load_rows(buffers[1]).astype(dtype))
        return (derivatives * plgpu.load(tile, layout=mosaic.MATRIX).astype(dtype)).astype(self.dtype)
