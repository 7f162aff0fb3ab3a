"""Checksums of arrays, computed where the arrays lie. They do not depend on the mesh or on the kind of device."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def checksum(array: Any) -> str:
    """Changes whenever one element does. Of other damage, one case in 2^32 escapes it."""
    mesh = getattr(getattr(array, "sharding", None), "mesh", None)
    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
        return f"{int(_sum_of_hashes(array)):08x}"


@jax.jit
def _sum_of_hashes(array: jax.Array) -> jax.Array:
    """Stored checkpoints depend on this very formula. A sum modulo 2^32 is the same in any order."""
    array = jax.device_put(array, jax.memory.Space.Device)
    bits = array if array.dtype == bool else lax.bitcast_convert_type(array, f"uint{8 * array.itemsize}")
    place = jnp.uint32(1)
    for axis, size in enumerate(array.shape):
        along = jnp.arange(size, dtype=jnp.uint32) * jnp.uint32(math.prod(array.shape[axis + 1 :]) % 2**32)
        place += along.reshape(size, *[1] * (array.ndim - axis - 1))
    return jnp.sum(_scrambled(bits.astype(jnp.uint32) ^ _scrambled(place)), dtype=jnp.uint32)


def _scrambled(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, which is one to one."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
