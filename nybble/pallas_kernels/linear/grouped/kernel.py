"""The grouped GEMMs on a GPU: the main loop of `gemm/`, under tile schedules that are planned on the device.

Packed rows are multiplied where they lie. When they are the contracted axis, they are read in whole steps that start at
a multiple of 8. A group's few rows before and after those steps are first gathered into a small array, its tail.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework.activations import GatedActivation, GatedDerivatives
from nybble.framework.padding import pad_to_multiple
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm.blackwell import gradient
from nybble.pallas_kernels.gemm.chain_rule import ChainRuleEpilogue
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.gated import DerivativesEpilogue, GradientEpilogue, Routed, run_of
from nybble.pallas_kernels.gemm.kernel import Shape, multiply, stored_shape, tiles_for
from nybble.pallas_kernels.gemm.schedule import GroupedK, GroupedRows
from nybble.pallas_kernels.gemm.squares import SquaresEpilogue
from nybble.pallas_kernels.gemm.tiles import WIDE_COLUMNS
from nybble.pallas_kernels.groups import NO_ROW, TILE, Groups, take_rows
from nybble.pallas_kernels.mosaic import ALIGNMENT
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.bounded import Factors
from nybble.pallas_kernels.quantize.deferred import Activated

_OCTET = 8  # The rows of one tile of shared memory.
_PAIRED_ROWS = 512
"""Half of the groups leave a pair's second tile empty. For smaller groups, that costs more than pairs gain."""


def by_rows(
    a: Operand, b: Operand, groups: Groups, packed: tuple[bool, bool], dtype: DTypeLike, width: int
) -> jax.Array:
    epilogue = Epilogue(packed_groups=len(groups) if packed[1] else None)
    return _by_rows(a, b, groups, packed, epilogue, dtype, width=width)[0][: groups.rows if packed[1] else None]


def with_activation(
    a: Operand, b: Operand, groups: Groups, dtype: DTypeLike, activation: GatedActivation
) -> tuple[jax.Array, jax.Array]:
    product, active = _by_rows(a, b, groups, (False, False), Epilogue(activation), dtype)
    return product, active


def with_derivatives(
    a: Operand, b: Operand, groups: Groups, dtype: DTypeLike, activation: GatedActivation
) -> list[jax.Array]:
    return _by_rows(a, b, groups, (False, False), DerivativesEpilogue(activation, run=run_of(b.rows // 2)), dtype)


def with_chain_rule(
    dy: Operand, w: Operand, groups: Groups, activated: Activated, weights: jax.Array, weighs_activation: bool
) -> list[jax.Array]:
    epilogue, extra = ChainRuleEpilogue(is_routed=True, weighs_activation=weighs_activation), (activated, weights)
    return _by_rows(dy, w, groups, (False, False), epilogue, activated.dtype, extra, activated.shape[1])


def through_activation(dy: Operand, w: Operand, groups: Groups, factors: Factors, routed: Routed) -> list[jax.Array]:
    features = routed.activation.shape[1]
    epilogue = GradientEpilogue(is_routed=True, run=run_of(features))
    return _by_rows(dy, w, groups, (False, False), epilogue, jnp.bfloat16, (factors, routed), features)


def through_activation_with_scales(
    dy: Operand, w: Operand, groups: Groups, derivatives: GatedDerivatives, routed: Routed
) -> tuple[tuple[Operand, Operand], jax.Array]:
    epilogue, features = gradient.ScaledGradientEpilogue(is_routed=True), routed.activation.shape[1]
    *both, terms = _by_rows(dy, w, groups, (False, False), epilogue, jnp.bfloat16, (derivatives, routed), features)
    return gradient.operands(both), jnp.sum(terms, 0)


def by_k(
    a: Operand,
    b: Operand,
    groups: Groups,
    packed: bool,
    dtype: DTypeLike,
    shape: Shape,
    accumulator: Accumulator | None = None,
) -> jax.Array:
    return _by_k(a, b, groups, packed, Epilogue(), dtype, shape, accumulator)[0]


def by_k_with_squares(
    a: Operand, b: Operand, groups: Groups, packed: bool, dtype: DTypeLike, shape: Shape
) -> tuple[jax.Array, jax.Array]:
    product, squares = _by_k(a, b, groups, packed, SquaresEpilogue(), dtype, shape)
    return product, jnp.sum(squares)


def _by_k(
    a: Operand,
    b: Operand,
    groups: Groups,
    packed: bool,
    epilogue: Epilogue,
    dtype: DTypeLike,
    shape: Shape,
    accumulator: Accumulator | None = None,
) -> list[jax.Array]:
    a, b = _padded(a), _padded(b)
    tiles = tiles_for(a.rows, b.rows, a, epilogue, devices.current().cores // len(groups))
    step, tails = tiles.step, None
    if packed:
        *table, tail_rows = _with_tails(groups, step)
        tails = take_rows(a.data, tail_rows), take_rows(b.data, tail_rows)
    else:
        table = [groups.aligned_starts[:-1], groups.extents // step, groups.cut(a.k_block or TILE).first[:-1]]
    schedule = GroupedK.plan(tiles, tiles.grid(a.rows, b.rows), a.k, *table)
    out = jax.ShapeDtypeStruct((len(groups), *stored_shape(shape, a, b)), dtype)
    return multiply("grouped_depth", a, b, schedule, epilogue, out, tails, accumulator)


def _by_rows(
    a: Operand,
    b: Operand,
    groups: Groups,
    packed: tuple[bool, bool],
    epilogue: Epilogue,
    dtype: DTypeLike,
    extra: PyTree = None,
    width: int = -1,
) -> list[jax.Array]:
    a, b = _padded(a), _padded(b)
    # How many rows are in use is not known yet, so tiles are as wide as they can be.
    columns, can_pair = epilogue.tiled_columns(b.rows), groups.rows >= _PAIRED_ROWS * len(groups)
    tiles = tiles_for(WIDE_COLUMNS, columns, a, epilogue, cores=0, can_pair=can_pair)
    schedule = GroupedRows.plan(tiles, columns, a.k // tiles.step, groups, packed)
    rows = max(groups.rows, TILE) if packed[1] else groups.aligned_rows
    out = jax.ShapeDtypeStruct((rows, stored_shape((-1, width), a, b)[1]), dtype)
    return multiply("grouped_rows", a, b, schedule, epilogue, out, extra=extra)


def _padded(x: Operand) -> Operand:
    """Pads an unquantised operand; quantised ones are padded already. Beyond the last row, TMA reads zeros."""
    if x.data.ndim == 3:
        return x.padded(ALIGNMENT)
    rows = ALIGNMENT if len(x.data) < ALIGNMENT else _OCTET if x.k_first else 1
    return dataclasses.replace(x, data=pad_to_multiple(x.data, rows, ALIGNMENT))


def _with_tails(groups: Groups, step: int) -> list[Any]:
    """Returns the arguments of `GroupedK.plan`, and then the rows of each tail. A tail has at least one step."""
    starts, sizes = groups.packed_starts[:-1], groups.sizes
    head = jnp.minimum(-starts % _OCTET, sizes)
    whole = (sizes - head) // step
    left, offsets = sizes - whole * step, jnp.arange(step + _OCTET)
    rows = starts[:, None] + offsets + jnp.where(offsets < head[:, None], 0, whole[:, None] * step)
    tail_steps = jnp.where(left > step, 2, 1)
    return [starts + head, whole + tail_steps, 0, tail_steps, jnp.where(offsets < left[:, None], rows, NO_ROW)]
