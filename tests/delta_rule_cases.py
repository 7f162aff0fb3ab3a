"""Inputs of the gated delta rule, for the tests of each of its backends."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal

import nybble


def inputs(length, batch=2, key_heads=2, heads=4, sizes=(8, 6), dtype=np.float32):
    """q, k, v, g, beta and a state. The decay is weak enough for a token to reach past the next chunk."""
    random = np.random.default_rng(0)
    q, k = random.normal(size=(2, batch, length, key_heads, sizes[0]))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v, (g, beta) = random.normal(size=(batch, length, heads, sizes[1])), random.random((2, batch, length, heads))
    state = random.normal(size=(batch, heads, *sizes))
    return [x.astype(dtype) for x in (q, k, v)] + [np.float32(x) for x in (-0.05 * g, beta**3, state)]


def packed(length):
    """Documents that end within a chunk and with one, an id that returns, and padding before, within and after them."""
    ids = np.zeros((2, length), np.int32)
    ids[0, 5:6], ids[0, 6:64], ids[0, 64:], ids[0, -3:] = 1, 0, 7, -1
    ids[1, :2], ids[1, 40:43] = -1, -1
    return ids


@jax.jit(static_argnums=0)
def both_passes(backend, arrays, ids=None):
    def run(*arrays):
        return nybble.gated_delta_rule(*arrays[:5], ids, initial_state=arrays[5], return_state=True, backend=backend)

    results, pull_back = jax.vjp(run, *arrays)
    return *results, *pull_back(jax.tree.map(lambda x: jnp.zeros_like(x) + normal(*x.shape).astype(x.dtype), results))


def with_strong_decay(q, k, v, g, beta, state):
    g[:, 3:30], g[:, 50::17], g[:, 100] = -900.3, -3e38, -np.inf
    return q, k, v, g, beta, state


def with_one_key(q, k, v, g, beta, state):
    """A power series for the inverse would have terms of 1e17."""
    return q, np.broadcast_to(k[:, :1], k.shape), v, g, np.full_like(beta, 0.97), state


def with_garbage_in_padding(*arrays):
    for x in arrays[:5]:
        x[packed(x.shape[1]) < 0] = np.nan
    return arrays
