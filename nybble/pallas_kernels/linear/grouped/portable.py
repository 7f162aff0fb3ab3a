"""The grouped GEMMs of the portable backends, as batched GEMMs for cuBLAS.

One batch has a matrix for every group, with a little more than the mean number of rows, and reads the weights in place.
A loop then takes what is left of the larger groups, several at a time. An even load needs no turn of that loop.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.framework.padding import round_up
from nybble.pallas_kernels.gemm import portable
from nybble.pallas_kernels.groups import NO_ROW, TILE, Groups, count_below, take_rows
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.operand import Operand

_HEADROOM = 1.125
"""The rows of each matrix in the first batch, relative to the mean."""
_SHARE_PER_TURN = 8
"""A turn of the loop takes one in this many groups."""
_TURN_LENGTH = 0.5
"""The rows that it takes of each, relative to the first batch."""


def by_rows(
    a: Operand, b: Operand, groups: Groups, packed: tuple[bool, bool], width: int, dtype: DTypeLike
) -> jax.Array:
    starts, places = (groups.packed_starts if each else groups.aligned_starts for each in packed)

    def multiply(chosen: jax.Array | slice, done: jax.Array, length: int) -> jax.Array:
        rows = _rows(groups, starts, chosen, done, length)
        left = dataclasses.replace(a, tensor_scale=None).map_rows(lambda x, _: take_rows(x, rows))
        right = jax.tree.map(lambda x: x[chosen], b)
        total = portable.product(left, right, portable.unscaled_dtype(a, b, dtype))
        total = _with_tensor_scales(portable.scaled(total, left.row_scales, right.row_scales), a, b, chosen)
        if left.low_rank is not None and right.low_rank is not None:
            total += portable.product(Operand(left.low_rank), Operand(right.low_rank), total.dtype)
        return total[..., :width].astype(dtype)

    def write(out: jax.Array, chosen: jax.Array, done: jax.Array, length: int) -> jax.Array:
        rows = _rows(groups, places, chosen, done, length)
        return out.at[rows].set(multiply(chosen, done, length), mode="drop", wrap_negative_indices=False)

    length, rows = _first_length(groups), jnp.arange(groups.rows if packed[1] else groups.aligned_rows)
    first = multiply(slice(None), jnp.zeros_like(groups.sizes), length)
    group = count_below(places[1:-1], rows + 1)
    within = rows - places[group]
    sources = jnp.where(within < jnp.minimum(groups.sizes[group], length), group * length + within, NO_ROW)
    return _over_the_rest(groups, write, take_rows(lax.collapse(first, 0, 2), sources))


def by_k(a: Operand, b: Operand, groups: Groups, packed: bool, dtype: DTypeLike) -> jax.Array:
    def multiply(chosen: jax.Array | slice, done: jax.Array, length: int) -> jax.Array:
        rows = _rows(groups, groups.packed_starts if packed else groups.aligned_starts, chosen, done, length)

        def part(x: Operand) -> Operand:
            if x.k_first:
                return Operand(take_rows(x.data, rows), k_first=True)
            # Such an operand is aligned, so it can be gathered in whole tiles.
            by_tile, tiles = x.data.reshape(x.rows, -1, TILE), rows[:, ::TILE] // TILE
            taken = by_tile.at[:, tiles].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            return Operand(lax.collapse(taken, 2).swapaxes(0, 1))

        return portable.product(part(a), part(b), jnp.float32)

    def add(sums: jax.Array, chosen: jax.Array, done: jax.Array, length: int) -> jax.Array:
        return sums.at[chosen].add(multiply(chosen, done, length), unique_indices=True)

    sums = _over_the_rest(groups, add, multiply(slice(None), jnp.zeros_like(groups.sizes), _first_length(groups)))
    return _with_tensor_scales(portable.scaled(sums, a.row_scales, b.row_scales), a, b, slice(None)).astype(dtype)


def _first_length(groups: Groups) -> int:
    return round_up(max(min(int(groups.rows / len(groups) * _HEADROOM), groups.rows), 1), TILE)


def _rows(groups: Groups, starts: jax.Array, chosen: jax.Array | slice, done: jax.Array, length: int) -> jax.Array:
    """Returns int32[chosen groups, length]: the rows that follow those `done`, and `NO_ROW` beyond a group's end."""
    within = done[chosen, None] + jnp.arange(length)
    return jnp.where(within < groups.sizes[chosen, None], starts[:-1][chosen, None] + within, NO_ROW)


def _over_the_rest(
    groups: Groups, visit: Callable[[jax.Array, jax.Array, jax.Array, int], jax.Array], result: jax.Array
) -> jax.Array:
    """Folds `visit(result, chosen, done, length)` over the rows that the first batch left. No group is chosen twice
    in a turn, so the sums have a fixed order."""
    if (first := _first_length(groups)) >= groups.rows:
        return result
    count, length = max(len(groups) // _SHARE_PER_TURN, 1), round_up(int(first * _TURN_LENGTH), TILE)

    def turn(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        result, done = carry
        chosen = lax.top_k(groups.sizes - done, count)[1]
        return visit(result, chosen, done, length), done.at[chosen].add(length)

    done = vary_like(jnp.full(len(groups), first), groups.sizes)
    return lax.while_loop(lambda carry: jnp.any(carry[1] < groups.sizes), turn, (result, done))[0]


def _with_tensor_scales(total: jax.Array, a: Operand, b: Operand, chosen: jax.Array | slice) -> jax.Array:
    factors = (x.tensor_scale[chosen, None, None] for x in (a, b) if x.tensor_scale is not None)
    return portable.with_tensor_scales(total, *factors)
