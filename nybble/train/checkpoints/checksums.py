"""Checksums of arrays, computed where the arrays lie. They do not depend on the mesh or on the kind of device.

The hosts add up the devices' sums, so that no array costs a collective.
"""

import functools
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from nybble.train.distributed import processes


def checksums(arrays: Sequence[jax.Array | np.ndarray]) -> list[str]:
    """Returns a checksum of each array. Every process must call this.

    A change to any one element changes its checksum. Of other damage, one case in 2^32 goes unnoticed.
    """
    parts = jax.device_get([_sums_here(array) for array in arrays])
    by_process = processes.gather([sum(each.item() for each in part) for part in parts])
    return [f"{sum(sums) % 2**32:08x}" for sums in zip(*by_process, strict=True)]


def _sums_here(array: jax.Array | np.ndarray) -> list[jax.Array]:
    if not isinstance(sharding := getattr(array, "sharding", None), NamedSharding):
        return [_sum_of_hashes(array, array.shape, ())] if processes.is_leader() else []
    with jax.set_mesh(cast(Mesh, sharding.mesh)):
        sums = _sum_of_each_shard(array, sharding.spec)
    return [shard.data for shard in sums.addressable_shards if shard.replica_id == 0]


@functools.partial(jax.jit, static_argnums=1)
def _sum_of_each_shard(array: jax.Array, spec: jax.P) -> jax.Array:
    def of_shard(shard: jax.Array) -> jax.Array:
        return _sum_of_hashes(shard, array.shape, tuple(spec)).reshape([1] * array.ndim)

    return jax.shard_map(of_shard, in_specs=spec, out_specs=spec)(jax.device_put(array, jax.memory.Space.Device))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sum_of_hashes(
    shard: jax.Array, shape: tuple[int, ...], split_over: tuple[str | tuple[str, ...] | None, ...]
) -> jax.Array:
    """Stored checkpoints depend on this very formula. A sum modulo 2^32 is the same in any order."""
    bits = shard if shard.dtype == bool else lax.bitcast_convert_type(shard, f"uint{8 * shard.itemsize}")
    place = jnp.uint32(1)
    for axis, size in enumerate(shard.shape):
        along = jnp.arange(size, dtype=jnp.uint32)
        if axis < len(split_over) and split_over[axis]:
            along += size * lax.axis_index(split_over[axis]).astype(jnp.uint32)
        stride = jnp.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        place += (along * stride).reshape(size, *[1] * (shard.ndim - axis - 1))
    return jnp.sum(_scrambled(bits.astype(jnp.uint32) ^ _scrambled(place)), dtype=jnp.uint32)


def _scrambled(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, which is one to one."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
