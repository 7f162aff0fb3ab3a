import jax
import numpy as np

from nybble.framework.sparsity.pruning import cubic_sparsity, prune_and_grow


def test_the_schedule_is_cubic():
    np.testing.assert_allclose(cubic_sparsity(np.array([0, 10, 20, 30, 99]), 10, 30, 0.8), [0, 0, 0.7, 0.8, 0.8], 1e-6)


def test_blocks_are_kept_by_weight_and_regrown_by_gradient():
    mask = np.array([[1, 1, 1, 1], [1, 0, 0, 0]], bool)
    weights, gradients = np.array([[5.0, 1, 4, 2], [3, 9, 0, 0]]), np.array([[9.0, 1, 1, 1], [1, 2, 8, 3]])
    expected = [[1, 0, 1, 0], [1, 0, 1, 0]]
    np.testing.assert_array_equal(prune_and_grow(mask, weights, gradients, sparsity=0.5, regrow=0.25), expected)


def test_the_count_is_exact_whatever_the_ties():
    random, choose = np.random.default_rng(0), jax.jit(prune_and_grow)
    for _ in range(50):
        mask, norms = random.random((5, 8)) < random.random(), random.choice([0, 1, np.nan, np.inf], (2, 5, 8))
        kept = random.integers(0, 41)
        assert choose(mask, *norms, 1 - kept / 40, random.random()).sum() == max(kept, 1)
