import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from nybble.train.checkpoints.checksums import checksums


def by_hand(words):
    def scramble(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    return f"{sum(scramble(int(word) ^ scramble(place)) for place, word in enumerate(words, 1)) % 2**32:08x}"


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32, jnp.bool])
def test_it_is_the_stored_formula_on_any_mesh(dtype):
    words = np.random.default_rng(0).integers(
        0, 2 if dtype is jnp.bool else 256, 96 * np.dtype(dtype).itemsize, np.uint8
    )
    array = words.view(dtype).reshape(4, 3, 8)
    mesh, specs = jax.make_mesh((2, 2), ("x", "y")), [jax.P("y", None, "x"), jax.P(("y", "x")), jax.P("x")]
    placed = [jax.device_put(array, NamedSharding(mesh, spec)) for spec in specs]
    assert checksums([array, *placed]) == [by_hand(words.view(f"u{array.itemsize}"))] * 4


def test_any_flipped_bit_changes_it():
    zeros = np.zeros(3, np.uint32)
    flipped = [zeros + (np.arange(3) == place) * np.uint32(1 << bit) for place in range(3) for bit in range(32)]
    assert len(set(checksums([each.view(np.float32) for each in (zeros, *flipped)]))) == 97
