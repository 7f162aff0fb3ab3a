"""The grouped GEMMs in pure JAX: the dense reference, applied to one tile of aligned rows after another."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.pallas_kernels.gemm.reference import gemm, with_tensor_scales
from nybble.pallas_kernels.groups import TILE, Groups, take_rows
from nybble.pallas_kernels.operand import Operand


def by_rows(a: Operand, b: Operand, groups: Groups, packed: tuple[bool, bool], dtype: DTypeLike) -> jax.Array:
    a = _aligned(a, groups) if packed[0] else a

    def multiply(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        first, group = tile
        left = a.map_rows(lambda x, axis: _tile(x, first, x.ndim + axis))
        return gemm(dataclasses.replace(left, tensor_scale=_entry(a.tensor_scale, group)), _entry(b, group), dtype)

    products = lax.map(multiply, (jnp.arange(0, groups.aligned_rows, TILE), groups.cut(TILE).group))
    return take_rows(products.reshape(groups.aligned_rows, -1), groups.places() if packed[1] else None)


def by_k(a: Operand, b: Operand, groups: Groups, packed: bool, dtype: DTypeLike) -> jax.Array:
    a, b = (_aligned(x, groups) if packed else x for x in (a, b))
    tiles = groups.cut(TILE)

    def part(x: Operand, index: jax.Array) -> Operand:
        data = _tile(x.data, index * TILE, 0 if x.k_first else 1)
        if x.k_block is None or x.k_block_scales is None:
            return Operand(data, k_first=x.k_first)
        k_block = groups.cut(x.k_block).first[tiles.group[index]] + tiles.offset[index] // x.k_block
        return Operand(data, lax.dynamic_slice_in_dim(x.k_block_scales, k_block, 1), k_block=x.k_block)

    def add(sums: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        group, product = tiles.group[index], gemm(part(a, index), part(b, index), jnp.float32)
        total = _entry(sums, group) + jnp.where(tiles.extent[index] > 0, product, 0)
        return lax.dynamic_update_index_in_dim(sums, total, group, 0), None

    zeros = jnp.zeros_like(a.data, jnp.float32, shape=(len(groups), a.rows, b.rows))
    sums, _ = lax.scan(add, zeros, jnp.arange(len(tiles.group)))
    return jax.vmap(with_tensor_scales)(sums, a.tensor_scale, b.tensor_scale).astype(dtype)


def _aligned(x: Operand, groups: Groups) -> Operand:
    return dataclasses.replace(x, data=take_rows(x.data, groups.sources()))


def _tile(x: jax.Array, first: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, first, TILE, axis)


def _entry[T](tree: T, index: jax.Array) -> T:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), tree)
