"""Inputs and measures that several test files share."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.pallas_kernels import first_use


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def hostile(rows, columns, seed=0, dtype=jnp.float32):
    """Heavy tails, a wide range across rows and columns, exact ties, zero blocks and negative zeros."""
    random = np.random.default_rng(seed)
    x = random.standard_t(3, (rows, columns))
    x *= 2.0 ** random.integers(-12, 12, (rows, 1)) * 2.0 ** random.integers(-4, 4, columns)
    x[::5] = random.integers(-48, 49, x[::5].shape) / 8
    x[rows // 2 : rows // 2 + 40, columns // 2 : columns // 2 + 70] = 0
    x[::7, ::3] *= -0.0
    return jnp.asarray(np.clip(x, -6e4, 6e4), dtype)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_trees_close(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    errors = jax.tree.leaves_with_path(jax.tree.map(relative_error, actual, expected))
    faults = [f"{jax.tree_util.keystr(path)} by {error:.2e}" for path, error in errors if not error <= tolerance]
    assert not faults, f"off: {', '.join(faults)}"


def assert_trees_close_and_unscaled(actual, expected, tolerance):
    """For results that rounding moves by more than a wrong factor might: each leaf's norm must also be right to 2%."""
    assert_trees_close(actual, expected, tolerance)
    assert_trees_close(*jax.tree.map(np.linalg.norm, (actual, expected)), 0.02)


def with_random_adapters(state):
    """At the start `b` is zero, and so is the gradient of `a`."""
    flat, random = flatten_dict(state.parameters), np.random.default_rng(0)
    drawn = {path: random.normal(0, 0.1, x.shape).astype(np.float32) for path, x in flat.items() if path[-1] == "b"}
    placed = {path: jax.device_put(x, flat[path].sharding) for path, x in drawn.items()}
    return state._replace(parameters=unflatten_dict(flat | placed))


def mean_of_trees(trees):
    return jax.tree.map(lambda *leaves: np.mean(leaves, 0), *trees)


def both_passes(function):
    """(cotangent, *arguments) to (output, *gradients), compiled."""

    @jax.jit
    def run(cotangent, *arguments):
        output, pull_back = jax.vjp(function, *arguments)
        return output, *pull_back(cotangent.astype(output.dtype))

    return run


def train(config, origin=None):
    """As `nybble train` does, on a config that has been loaded."""
    from nybble.train.loop.training import Experiment

    return Experiment(config, origin).train()


def variants_of(function, *arguments):
    """Returns what the check at first use is asked to verify when `function` is traced, without repeats."""
    found = {}

    def record(x, variant, device):
        found[variant] = None
        return x

    with mock.patch.object(first_use._VERIFIED, "bind", record):
        jax.eval_shape(lambda *given: function(*given), *arguments)
    return list(found)
