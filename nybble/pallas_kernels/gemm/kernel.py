"""Launches the GEMM kernel for the GPU at hand. Dense, grouped and block-sparse matmuls differ only in schedule."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.activations import GatedActivation
from nybble.framework.padding import pad_to_multiple, round_up
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm import blackwell, hopper
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.gated import DerivativesEpilogue, run_of
from nybble.pallas_kernels.gemm.gathered import launches, without_own_rows
from nybble.pallas_kernels.gemm.heuristics import fastest_schedule
from nybble.pallas_kernels.gemm.schedule import Dense, Inputs, SplitK
from nybble.pallas_kernels.gemm.squares import SquaresEpilogue
from nybble.pallas_kernels.gemm.tiles import LOW_RANK_STEP, WIDE_COLUMNS, Tiles, choose_tiles
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.sharing import shared

type Shape = tuple[int, ...]


def gemm(
    a: Operand, b: Operand, dtype: DTypeLike, accumulator: Accumulator | None = None, shape: Shape | None = None
) -> jax.Array:
    """Returns a @ b.T or, given an accumulator that `can_accumulate` allows, its total with that added.

    The product has at least the given `shape`, and any more is padding.
    """
    if (product := _split_gemm(a, b, dtype)) is None:
        return dense("gemm", a, b, Epilogue(), dtype, accumulator, shape=shape)[0]
    if accumulator is None:
        return product
    return accumulator.add(product[: accumulator.total.shape[-2], : accumulator.total.shape[-1]])


def gemm_with_squares(a: Operand, b: Operand, dtype: DTypeLike, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Returns a @ b.T and the sum of its squares, where `can_sum_squares` allows."""
    if (product := _split_gemm(a, b, dtype)) is not None:
        product = product[: shape[0], : shape[1]]
        return product, jnp.sum(jnp.square(floats.as_stored(product).astype(jnp.float32)))
    product, squares = dense("gemm_squares", a, b, SquaresEpilogue(), dtype, shape=shape)
    return product, jnp.sum(squares)


def _split_gemm(a: Operand, b: Operand, dtype: DTypeLike) -> jax.Array | None:
    """Returns a @ b.T as a sum over parts of K, or None if that would be no faster. The sum has a fixed order.

    If the result is in bfloat16, so are the parts, which makes its rounding error about 1.5 times as large.
    """
    device, part_dtype = devices.current(), jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    if not device.is_hopper or a.low_rank is not None or b.bias is not None:
        return None
    a, b = a.padded(mosaic.ALIGNMENT), b.padded(mosaic.ALIGNMENT)
    if not isinstance(schedule := fastest_schedule(a, b, device.cores, part_dtype), SplitK):
        return None
    out = jax.ShapeDtypeStruct((schedule.parts, a.rows, b.rows), part_dtype)
    (parts,) = multiply("gemm_split", a, b, schedule, Epilogue(), out)
    return functools.reduce(jnp.add, parts.astype(jnp.float32)).astype(dtype)


def can_accumulate(accumulator: Accumulator, a: Operand, b: Operand) -> bool:
    return _is_final(accumulator.total.shape[-2:], a, b)


def can_sum_squares(shape: tuple[int, ...], a: Operand, b: Operand) -> bool:
    return devices.current().is_hopper and _is_final(shape, a, b)


def _is_final(shape: tuple[int, ...], a: Operand, b: Operand) -> bool:
    """Whether the kernel's result needs no further work, such as cutting off padding, to be a product of `shape`."""
    return shape == stored_shape(shape, a, b) and a.row_scales is None and b.row_scales is None


def stored_shape(wanted: Shape | None, a: Operand, b: Operand) -> tuple[int, int]:
    """Returns the shape in which the kernel stores a @ b.T: the `wanted` one on each side where its epilogue can."""

    def side(size: int, x: Operand) -> int:
        padded = round_up(x.rows, mosaic.ALIGNMENT)
        return size if size == padded - mosaic.HALF_TILE else padded

    rows, columns = wanted or (-1, -1)
    return side(rows, a), side(columns, b)


def can_pair_columns(a: Operand, b: Operand, columns: int) -> bool:
    """Whether a tile can take both gates and their values. Block scales come in tiles, at which values must begin."""
    multiple = mosaic.ALIGNMENT if b.block_scales is None and devices.current().is_hopper else WIDE_COLUMNS
    return columns % multiple == 0 and a.row_scales is None and b.row_scales is None


def can_fuse_activation(a: Operand, b: Operand, columns: int, dtype: DTypeLike) -> bool:
    return can_pair_columns(a, b, columns) and jnp.dtype(dtype).itemsize == 2 and devices.current().is_hopper


def gemm_with_activation(a: Operand, b: Operand, activation: GatedActivation, dtype: DTypeLike) -> list[jax.Array]:
    return dense(f"gemm_{activation.name}", a, b, DerivativesEpilogue(activation, run=run_of(b.rows // 2)), dtype)


def dense(
    name: str,
    a: Operand,
    b: Operand,
    epilogue: Epilogue,
    dtype: DTypeLike,
    accumulator: Accumulator | None = None,
    extra: PyTree = None,
    shape: Shape | None = None,
) -> list[jax.Array]:
    """Chooses the tiles for a @ b.T, and returns what `multiply` does. `shape` is as in `stored_shape`."""
    # Operands from the quantiser's kernel are padded already.
    a, b = a.padded(mosaic.ALIGNMENT), b.padded(mosaic.ALIGNMENT)
    if (device := devices.current()).is_hopper and not epilogue.needs_wide_tiles:
        schedule = fastest_schedule(a, b, device.cores, split_dtype=None)
    else:
        cores = 0 if epilogue.needs_wide_tiles else device.cores
        columns = epilogue.tiled_columns(b.rows)
        tiles = fit(choose_tiles(a.rows, columns, a.data.dtype, a.k_block, cores), a)
        schedule = Dense(tiles, tiles.grid(a.rows, columns), a.k // tiles.step)
    out = jax.ShapeDtypeStruct(stored_shape(shape, a, b), dtype)
    outputs: list[jax.Array] = []
    for rows, part in launches(a, schedule, device.cores) if device.is_hopper else [(a, schedule)]:
        outputs = multiply(name, rows, b, part, epilogue, out, accumulator=accumulator, extra=extra, into=outputs)
    return outputs


def fit(tiles: Tiles, a: Operand) -> Tiles:
    """Adapts tiles that were chosen for Hopper to the current GPU. Blackwell keeps their shape."""
    return blackwell.fit(tiles, a) if devices.current().is_blackwell else tiles


def multiply(
    name: str,
    a: Operand,
    b: Operand,
    schedule: Dense,
    epilogue: Epilogue,
    out: jax.ShapeDtypeStruct,
    tails: tuple[jax.Array, jax.Array] | None = None,
    accumulator: Accumulator | None = None,
    extra: PyTree = None,
    into: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """Runs the kernel, and returns the epilogue's outputs, or else the total of an `accumulator`, updated in place.

    `tails` has an array of [groups, K, rows] for each operand, which continues each group along K.
    """
    inputs = Inputs(_as_input(a), _as_input(b), tails, schedule, extra=extra, into=into)
    run = (blackwell if devices.current().is_blackwell else hopper).multiply
    if accumulator is None:
        return shared(run)(name, inputs, epilogue, out)
    total: mosaic.Ref = jax.new_ref(accumulator.total)
    scalars = (jnp.full(1, each, jnp.int32) for each in (accumulator.slot, accumulator.is_first))
    run(f"{name}_accumulate", inputs._replace(accumulator=Accumulator(total, *scalars)), epilogue, out)
    return [jax.freeze(total)]


def _as_input(x: Operand) -> Operand:
    if x.low_rank is not None:
        assert devices.current().is_hopper and x.data.dtype.itemsize == 1, "No other main loop adds a low-rank part."
        low_rank = pad_to_multiple(x.low_rank.astype(jnp.bfloat16), mosaic.ALIGNMENT, LOW_RANK_STEP)
        x = dataclasses.replace(x, low_rank=low_rank)
    if x.bias is not None:  # The last tile of values may reach beyond the operand.
        x = dataclasses.replace(x, bias=pad_to_multiple(x.bias, WIDE_COLUMNS))
    return jax.tree.map(jnp.atleast_1d, without_own_rows(x))
