"""RMSNorm over the last axis, in float32, with kernels that read each array once.

A thread block, one warpgroup, takes a whole row at a time. That is cut into equal pieces, of which the last may overlap
the one before it.

The backward kernel accumulates its part of the scale's gradient from row to row, where XLA would need one pass for the
rows' sums and another for the gradients. If the norm is on a branch of the residual stream, it adds the stream's own
gradient. The forward kernel is for a norm that follows a sublayer. The quantiser applies one that precedes it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.first_order import first_order_only
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.mosaic import Ref, vary_like
from nybble.pallas_kernels.mosaic.durations import timed_kernel
from nybble.pallas_kernels.sharing import shared

_NAME = "A block's fused RMSNorm"
_COMPILER_PARAMS = dataclasses.replace(mosaic.COMPILER_PARAMS, reduction_scratch_bytes=16)
_THREADS = 128
_WIDEST_HELD = 4096
"""A wider row would not stay in registers, so it is read a second time, from the cache."""
_WIDEST = 16384
"""The scale's gradient for a wider row would not stay in registers either."""


def suits(x: jax.Array) -> bool:
    fits = x.size > 0 and _THREADS <= x.shape[-1] <= _WIDEST
    return fits and x.dtype.itemsize == 2 and devices.current().has_kernels


@jax.custom_vjp
def branch(x: jax.Array, factors: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns x itself and its norm, given its `row_factors` as constants. The gradient of x includes their part."""
    return x, normalized(x, factors, scale)


def _forward(x: jax.Array, factors: jax.Array, scale: jax.Array) -> tuple[tuple, tuple]:
    return (x, normalized(x, factors, scale)), (x, factors, scale)


@jax.custom_vjp
def add_normalized(
    residual: jax.Array, x: jax.Array, factors: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the residual stream plus the norm that `branch` gives, and the sum's `row_squares` as constants."""
    total, squares = _add(*first_order_only(_NAME, (residual, x, factors, scale)))
    return vary_like(total, x), vary_like(squares, x)


@dataclasses.dataclass(frozen=True)
class _Row:
    """How a thread block holds a row of `width` elements."""

    width: int

    @property
    def size(self) -> int:
        """The elements in one piece."""
        return _THREADS * _vector_size(self.width)

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=self.size // _THREADS)

    @property
    def pieces(self) -> range:
        return range(pl.cdiv(self.width, self.size))

    def load(self, source: Ref, index: int) -> jax.Array:
        return plgpu.load(source.at[self._place(index)], layout=self.layout, optimized=False)

    def store(self, destination: Ref, index: int, values: jax.Array) -> None:
        if self.width % self.size and index == self.pieces[-1]:
            plgpu.commit_smem()  # This barrier decides which of two writes to one place is the later.
        destination[self._place(index)] = values.astype(destination.dtype)

    def sum(self, pieces: Sequence[jax.Array]) -> jax.Array:
        *others, last = pieces
        if overlap := -self.width % self.size:
            last = jnp.where(plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout) >= overlap, last, 0)
        return jnp.sum(functools.reduce(jnp.add, [*others, last]))

    def _place(self, index: int) -> pl.Slice:
        return pl.ds(min(index * self.size, self.width - self.size), self.size)


@shared
def _add(residual: jax.Array, x: jax.Array, factors: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    shape, rows, row = x.shape, factors.size, _Row(x.shape[-1])

    def kernel(residual: Ref, x: Ref, factors: Ref, scale: Ref, total: Ref, squares: Ref) -> None:
        own, found = lax.axis_index("row"), []
        factor = mosaic.load_scalar(factors, own)
        # No load may overtake a store, so each batch begins with all of its loads.
        for batch in itertools.batched(row.pieces, _WIDEST_HELD // row.size):
            loaded = [[row.load(each, index) for each in (residual.at[own], x.at[own], scale)] for index in batch]
            for index, (stream, values, gain) in zip(batch, loaded, strict=True):
                term = (values.astype(jnp.float32) * factor * gain.astype(jnp.float32)).astype(total.dtype)
                summed = stream + term
                row.store(total.at[own], index, summed)
                found.append(summed.astype(jnp.float32))
        squares[own] = row.sum([each * each for each in found])

    total, squares = timed_kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((rows, row.width), x.dtype), jax.ShapeDtypeStruct((rows,), jnp.float32)],
        grid=(rows,),
        grid_names=("row",),
        kernel_name="nybble_norm_residual",
        compiler_params=_COMPILER_PARAMS,
    )(residual.reshape(rows, -1), x.reshape(rows, -1), factors.ravel(), scale)
    return total.reshape(shape), squares.reshape(factors.shape)


def _blocks_per_core(width: int) -> int:
    """Narrow rows need more blocks at once to keep memory busy.

    Only three blocks fit on a multiprocessor beyond 2,048, and two beyond 3,072. The latter run in two waves, so that
    those which a collective displaces have less to do when they start. A tile queue would vary the order of the sums.
    """
    return 8 if width <= 1024 else 3 if 2048 < width <= 3072 else 4


def _vector_size(width: int) -> int:
    """Returns how many neighbouring elements a thread loads at once."""
    if width % _THREADS == 0:
        return math.gcd(width // _THREADS, 8)
    return next(size for size in (4, 2, 1) if width % size == 0 and size * _THREADS <= width)


def _backward(saved: tuple, cotangents: tuple) -> tuple[jax.Array, None, jax.Array]:
    (x, factors, scale), cotangents = first_order_only(_NAME, (saved, cotangents))
    dx, dscale = _gradients(x, factors, scale, *cotangents)
    return vary_like(dx, x), None, vary_like(dscale, scale)


@shared
def _gradients(
    x: jax.Array, factors: jax.Array, scale: jax.Array, of_stream: jax.Array | None, of_norm: jax.Array
) -> tuple[jax.Array, jax.Array]:
    width, rows = x.shape[-1], factors.size
    row, blocks = _Row(width), min(rows, _blocks_per_core(width) * devices.current().cores)

    def load(source: Ref, index: int) -> jax.Array:
        return row.load(source, index).astype(jnp.float32)

    def kernel(factors: Ref, scale: Ref, *refs: Ref) -> None:
        *matrices, dx, dscale = refs
        block, is_held = lax.axis_index("block"), width <= _WIDEST_HELD
        gains = [load(scale, index) for index in row.pieces] if is_held else []

        def add_row(count: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            own = block + count * blocks
            factor = mosaic.load_scalar(factors, own)

            def read(index: int) -> tuple[Any, ...]:
                values, *stream, dy = (load(each.at[own], index) for each in matrices)
                return values * factor, stream, dy, dy * (gains[index] if is_held else load(scale, index))

            first = [read(index) for index in row.pieces]
            along, totals = row.sum([unit * dunit for unit, _, _, dunit in first]) * (1 / width), list(totals)
            for batch in itertools.batched(row.pieces, len(row.pieces) if is_held else 2048 // row.size):
                for index, (unit, stream, dy, dunit) in zip(
                    batch, first if is_held else [*map(read, batch)], strict=True
                ):
                    of_norm = (dunit - unit * along) * factor
                    row.store(dx.at[own], index, stream[0] + of_norm if stream else of_norm)
                    totals[index] += unit * dy
            return totals

        count = lax.div(rows - block + blocks - 1, blocks)
        totals = lax.fori_loop(0, count, add_row, [mosaic.filled(0, (row.size,), row.layout)] * len(row.pieces))
        for index, total in enumerate(totals):
            row.store(dscale.at[block], index, total)

    dx, dscale = timed_kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((rows, width), x.dtype), jax.ShapeDtypeStruct((blocks, width), jnp.float32)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="nybble_norm_backward",
        compiler_params=_COMPILER_PARAMS,
    )(factors.ravel(), scale, *(each.reshape(rows, width) for each in (x, of_stream, of_norm) if each is not None))
    return dx.reshape(x.shape), jnp.sum(dscale, 0).astype(scale.dtype)


branch.defvjp(_forward, _backward)
add_normalized.defvjp(
    lambda residual, *given: (add_normalized.fun(residual, *given), given),
    lambda saved, cotangents: (cotangents[0], *_backward(saved, (None, cotangents[0]))),
)


def row_squares(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(x.astype(jnp.float32)), -1)


def row_factors(x: jax.Array, epsilon: float) -> jax.Array:
    return jax.lax.rsqrt(row_squares(x) / x.shape[-1] + epsilon)


def normalized(x: jax.Array, factors: jax.Array, scale: jax.Array) -> jax.Array:
    return (x.astype(jnp.float32) * factors[..., None] * scale).astype(x.dtype)
