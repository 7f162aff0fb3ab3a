"""Random bits for stochastic rounding: a hash of a seed and an element's position in the whole tensor.

There is no state, so the noise depends neither on tiling nor on sharding. The hash lowers inside kernels too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def seed_from_key(key: jax.Array | None) -> jax.Array | None:
    return None if key is None else jax.random.bits(key, (), jnp.uint32)


def seed_from_contents(x: jax.Array) -> jax.Array:
    """Returns a seed that changes whenever `x` does. The sum wraps around, so shards can add theirs in any order."""
    return jnp.sum(_mix(lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)), dtype=jnp.uint32)


def substream(seed: jax.Array, index: jax.Array | int) -> jax.Array:
    """Returns an unrelated seed for each `index`. The seed is inverted first, because the hash maps 0 to 0."""
    return _mix(_mix(~seed) + _as_bits(index))


def row_seeds(seed: jax.Array, rows: jax.Array) -> list[jax.Array]:
    return [substream(seed, 2 * rows), substream(seed, 2 * rows + 1)]


def uniform(row_seeds: list[jax.Array], columns: jax.Array) -> jax.Array:
    """Float32 noise at the midpoints of 2^16 equal steps across (-1/2, 1/2).

    A random line through a row's columns makes any two of its draws independent, which is all that the mean and
    variance of a matmul depend on. A quadratic bijection then hides the line. That is three instructions an element.
    """
    slope, intercept = row_seeds
    bits = slope * _as_bits(columns) + intercept
    bits *= 2 * bits + 1
    one_to_two = ((bits >> 9) & np.uint32(0x7FFF80)) | np.uint32(0x3F800040)
    return lax.bitcast_convert_type(one_to_two, jnp.float32) - 1.5


def _as_bits(index: jax.Array | int) -> jax.Array:
    return lax.convert_element_type(index, jnp.uint32)


def _mix(bits: jax.Array) -> jax.Array:
    """Hashes 32 bits, with the constants of Chris Wellons's public-domain lowbias32."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)
