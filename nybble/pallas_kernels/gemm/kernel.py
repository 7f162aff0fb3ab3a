"""Launches the GEMM kernel for the GPU at hand. Dense, grouped and block-sparse matmuls differ only in schedule."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.activations import GatedActivation, GatedDerivatives
from nybble.framework.padding import pad_to_multiple, round_up
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices, first_use, mosaic
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm import hopper
from nybble.pallas_kernels.gemm.blackwell import check, gradient
from nybble.pallas_kernels.gemm.blackwell import kernel as blackwell
from nybble.pallas_kernels.gemm.blackwell import tiles as blackwell_tiles
from nybble.pallas_kernels.gemm.chain_rule import ChainRuleEpilogue
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.gated import DerivativesEpilogue, run_of
from nybble.pallas_kernels.gemm.gathered import launches, without_own_rows
from nybble.pallas_kernels.gemm.heuristics import fastest_schedule
from nybble.pallas_kernels.gemm.schedule import Dense, Inputs, SplitK
from nybble.pallas_kernels.gemm.squares import SquaresEpilogue
from nybble.pallas_kernels.gemm.tiles import LOW_RANK_STEP, WIDE_COLUMNS, Tiles, choose_tiles
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.deferred import Activated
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
    if a.low_rank is not None or b.bias is not None:
        return None
    a, b = a.padded(mosaic.ALIGNMENT), b.padded(mosaic.ALIGNMENT)
    if device.is_blackwell:
        schedule = blackwell_tiles.schedule_dense(a, b, Epilogue(), may_split=True)
    else:
        schedule = fastest_schedule(a, b, device.cores, part_dtype)
    if not isinstance(schedule, SplitK):
        return None
    out = jax.ShapeDtypeStruct((schedule.parts, a.rows, b.rows), part_dtype)
    (parts,) = multiply("gemm_split", a, b, schedule, Epilogue(), out)
    return functools.reduce(jnp.add, parts.astype(jnp.float32)).astype(dtype)


def can_accumulate(accumulator: Accumulator, a: Operand, b: Operand) -> bool:
    return _is_final(accumulator.total.shape[-2:], a, b)


def can_sum_squares(shape: tuple[int, ...], a: Operand, b: Operand) -> bool:
    return _is_final(shape, a, b)


def _is_final(shape: tuple[int, ...], a: Operand, b: Operand) -> bool:
    """Whether the kernel's result needs no further work, such as cutting off padding, to be a product of `shape`."""
    return shape == stored_shape(shape, a, b)


def stored_shape(wanted: Shape | None, a: Operand, b: Operand) -> tuple[int, int]:
    """Returns the shape in which the kernel stores a @ b.T: the `wanted` one on each side where its epilogue can."""

    def side(size: int, x: Operand) -> int:
        padded = round_up(x.rows, mosaic.ALIGNMENT)
        return size if size == padded - mosaic.HALF_TILE else padded

    rows, columns = wanted or (-1, -1)
    return side(rows, a), side(columns, b)


def can_pair_columns(columns: int) -> bool:
    """Whether a tile can take both gates and their values, of which there are `columns` together."""
    return columns % mosaic.ALIGNMENT == 0


def can_fuse_derivatives(columns: int, dtype: DTypeLike) -> bool:
    """Whether epilogues can write the derivatives of the activation of such gates and values, or apply them."""
    return can_pair_columns(columns) and jnp.dtype(dtype).itemsize == 2


def gemm_with_activation(a: Operand, b: Operand, activation: GatedActivation, dtype: DTypeLike) -> list[jax.Array]:
    b = Operand(b.data.T) if b.k_first else b  # Gates and values can be loaded one below the other only if K is last.
    return dense(f"gemm_{activation.name}", a, b, Epilogue(activation), dtype)


def gemm_with_derivatives(a: Operand, b: Operand, activation: GatedActivation, dtype: DTypeLike) -> list[jax.Array]:
    return dense(f"gemm_{activation.name}", a, b, DerivativesEpilogue(activation, run=run_of(b.rows // 2)), dtype)


def gemm_with_chain_rule(dy: Operand, w: Operand, activated: Activated) -> list[jax.Array]:
    """Returns the gradients of the activation's inputs, with padded rows. That of its result is dy @ w.T."""
    name, shape = f"gemm_{activated.activation.name}_backward", (-1, activated.shape[1])
    extra = jax.tree.map(lambda each: pad_to_multiple(each, mosaic.ALIGNMENT, 1), activated), None
    return dense(name, dy, w, ChainRuleEpilogue(outputs=len(activated.parts)), activated.dtype, None, extra, shape)


def gemm_through_activation_with_scales(
    dy: Operand, w: Operand, derivatives: GatedDerivatives, features: int
) -> tuple[Operand, Operand]:
    epilogue, extra = gradient.ScaledGradientEpilogue(), (derivatives.padded(mosaic.ALIGNMENT), None)
    return gradient.operands(dense("gemm_swiglu_gradient", dy, w, epilogue, jnp.bfloat16, None, extra, (-1, features)))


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
    if (device := devices.current()).is_blackwell:
        schedule = blackwell_tiles.schedule_dense(a, b, epilogue, may_split=False)
    elif not epilogue.needs_wide_tiles:
        schedule = fastest_schedule(a, b, device.cores, split_dtype=None)
    else:
        columns = epilogue.tiled_columns(b.rows)
        tiles = choose_tiles(a.rows, columns, a.data.dtype, a.k_block, cores=0)
        schedule = Dense(tiles, tiles.grid(a.rows, columns), a.k // tiles.step)
    out = jax.ShapeDtypeStruct(stored_shape(shape, a, b), dtype)
    outputs: list[jax.Array] = []
    for rows, part in launches(a, schedule, device.cores) if device.is_hopper else [(a, schedule)]:
        outputs = multiply(name, rows, b, part, epilogue, out, accumulator=accumulator, extra=extra, into=outputs)
    return outputs


def tiles_for(rows: int, columns: int, a: Operand, epilogue: Epilogue, cores: int, can_pair: bool = True) -> Tiles:
    """Chooses tiles for an output of this shape, which are narrow if wide ones would leave most `cores` idle."""
    if devices.current().is_blackwell:
        return blackwell_tiles.choose_tiles(rows, columns, a, epilogue, cores, can_pair)
    return choose_tiles(rows, columns, a.data.dtype, a.k_block, cores)


def fit(tiles: Tiles, a: Operand, can_pair: bool, is_sparse: bool) -> Tiles:
    """Adapts tiles that were chosen for Hopper to the current GPU. Blackwell keeps their width and their step."""
    return blackwell_tiles.fit(tiles, a, can_pair, is_sparse) if devices.current().is_blackwell else tiles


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
    if accumulator is not None:
        scalars = (jnp.full(1, each, jnp.int32) for each in (accumulator.slot, accumulator.is_first))
        name, inputs = f"{name}_accumulate", inputs._replace(accumulator=Accumulator(accumulator.total, *scalars))
    if devices.current().is_blackwell:
        return first_use.checked(_CHECK, name, inputs, epilogue, out)
    return _launch(hopper.multiply, name, inputs, epilogue, out)


def _launch(
    run: Callable[..., list[jax.Array]], name: str, inputs: Inputs, epilogue: Epilogue, out: jax.ShapeDtypeStruct
) -> list[jax.Array]:
    if inputs.accumulator is None:
        return shared(run)(name, inputs, epilogue, out)
    total: mosaic.Ref = jax.new_ref(inputs.accumulator.total)
    run(name, inputs._replace(accumulator=inputs.accumulator._replace(total=total)), epilogue, out)
    return [jax.freeze(total)]


_CHECK = first_use.Check(
    "Blackwell's GEMM",
    functools.partial(_launch, blackwell.multiply),
    check.multiply,
    check.example,
    first_use.errors_where_written,
)


def _as_input(x: Operand) -> Operand:
    if x.low_rank is not None:
        assert jax.dtypes.itemsize_bits(x.data.dtype) == 8, "Only 8-bit operands have a low-rank part."
        low_rank = pad_to_multiple(x.low_rank.astype(jnp.bfloat16), mosaic.ALIGNMENT, LOW_RANK_STEP)
        x = dataclasses.replace(x, low_rank=low_rank)
    # The last tile of values may reach beyond the operand.
    bias, row_scales = jax.tree.map(lambda each: pad_to_multiple(each, WIDE_COLUMNS), (x.bias, x.row_scales))
    x = dataclasses.replace(x, bias=bias, row_scales=row_scales)
    return jax.tree.map(jnp.atleast_1d, without_own_rows(x))
