"""RMSNorm over the last axis, in float32, with a backward kernel that reads each array once.

XLA needs one pass for the rows' sums and another for the gradients. Here a thread block, one warpgroup, takes a whole
row, and accumulates its part of the scale's gradient from row to row. If the norm is on a branch of the residual
stream, it adds the stream's own gradient. A row is cut into equal pieces, of which the last may overlap the one
before it.
"""

import dataclasses
import functools
import itertools
import math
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
def normalize(x: jax.Array, factors: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns just the norm, as `branch` does."""
    return normalized(x, factors, scale)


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
    (x, factors, scale), cotangents = first_order_only("A block's fused RMSNorm", (saved, cotangents))
    dx, dscale = _gradients(x, factors, scale, *cotangents)
    return vary_like(dx, x), None, vary_like(dscale, scale)


@shared
def _gradients(
    x: jax.Array, factors: jax.Array, scale: jax.Array, of_stream: jax.Array | None, of_norm: jax.Array
) -> tuple[jax.Array, jax.Array]:
    width, rows = x.shape[-1], factors.size
    size, blocks = _THREADS * _vector_size(width), min(rows, _blocks_per_core(width) * devices.current().cores)
    layout, overlap = plgpu.Layout.WG_STRIDED((size,), vec_size=size // _THREADS), -width % size
    pieces = [pl.ds(min(start, width - size), size) for start in range(0, width, size)]

    def load(source: Ref, piece: pl.Slice) -> jax.Array:
        return plgpu.load(source.at[piece], layout=layout, optimized=False).astype(jnp.float32)

    def store(destination: Ref, index: int, values: jax.Array) -> None:
        if overlap and index == len(pieces) - 1:
            plgpu.commit_smem()  # This barrier decides which of two writes to one place is the later.
        destination[pieces[index]] = values.astype(destination.dtype)

    def kernel(factors: Ref, scale: Ref, *refs: Ref) -> None:
        *matrices, dx, dscale = refs
        block, is_held = lax.axis_index("block"), width <= _WIDEST_HELD
        gains = [load(scale, piece) for piece in pieces] if is_held else []

        def add_row(count: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            row = block + count * blocks
            factor = mosaic.load_scalar(factors, row)

            def read(index: int) -> tuple[Any, ...]:
                values, *stream, dy = (load(each.at[row], pieces[index]) for each in matrices)
                return values * factor, stream, dy, dy * (gains[index] if is_held else load(scale, pieces[index]))

            first = [read(index) for index in range(len(pieces))]
            products = [unit * dunit for unit, _, _, dunit in first]
            if overlap:
                is_new = plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout) >= overlap
                products[-1] = jnp.where(is_new, products[-1], 0)
            along, totals = jnp.sum(functools.reduce(jnp.add, products)) * (1 / width), list(totals)
            for batch in itertools.batched(range(len(pieces)), len(pieces) if is_held else 2048 // size):
                for index, (unit, stream, dy, dunit) in zip(
                    batch, first if is_held else [*map(read, batch)], strict=True
                ):
                    own = (dunit - unit * along) * factor
                    store(dx.at[row], index, stream[0] + own if stream else own)
                    totals[index] += unit * dy
            return totals

        count = lax.div(rows - block + blocks - 1, blocks)
        totals = lax.fori_loop(0, count, add_row, [mosaic.filled(0, (size,), layout)] * len(pieces))
        for index, total in enumerate(totals):
            store(dscale.at[block], index, total)

    dx, dscale = timed_kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((rows, width), x.dtype), jax.ShapeDtypeStruct((blocks, width), jnp.float32)],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="nybble_norm_backward",
        compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, reduction_scratch_bytes=16),
    )(factors.ravel(), scale, *(each.reshape(rows, width) for each in (x, of_stream, of_norm) if each is not None))
    return dx.reshape(x.shape), jnp.sum(dscale, 0).astype(scale.dtype)


branch.defvjp(_forward, _backward)
normalize.defvjp(lambda *given: (normalized(*given), given), lambda saved, dy: _backward(saved, (None, dy)))


def row_squares(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(x.astype(jnp.float32)), -1)


def row_factors(x: jax.Array, epsilon: float) -> jax.Array:
    return jax.lax.rsqrt(row_squares(x) / x.shape[-1] + epsilon)


def normalized(x: jax.Array, factors: jax.Array, scale: jax.Array) -> jax.Array:
    return (x.astype(jnp.float32) * factors[..., None] * scale).astype(x.dtype)
