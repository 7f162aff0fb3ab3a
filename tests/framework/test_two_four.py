import jax
import numpy as np
from helpers import hostile, normal
from scipy.optimize import linprog

from nybble.framework.sparsity.two_four import sample, transposable_mask


def test_each_tile_keeps_the_most_that_two_a_row_and_column_can():
    w = np.array(normal(8, 2, 8))
    mask, sums = (
        np.array(jax.jit(transposable_mask)(w)),
        np.vstack([np.kron(np.eye(4), np.ones(4)), np.tile(np.eye(4), 4)]),
    )
    for tile, kept in zip(*(x.reshape(2, 4, 4, 4).swapaxes(1, 2).reshape(8, 16) for x in (abs(w), mask)), strict=True):
        assert (sums @ kept == 2).all()
        np.testing.assert_allclose(tile @ kept, -linprog(-tile, A_eq=sums, b_eq=[2] * 8, bounds=(0, 1)).fun, 1e-6)


def test_the_sample_keeps_two_of_four_and_is_unbiased():
    x = np.array(hostile(12, 18)[:5])
    x[0, :16] = [0, 0, 0, 0, 0, 3, 0, 0, 1, 1, 1, 1, 9e37, -9e37, 9e37, 1]
    uniform = np.broadcast_to((np.arange(4000, dtype=np.float32)[:, None, None] + 0.5) / 4000, (4000, 5, 5))
    samples = np.float64(jax.jit(jax.vmap(sample, (None, 0)))(x, uniform))
    assert np.count_nonzero(samples[..., :16].reshape(-1, 4), 1).max() == 2
    largest = np.repeat(abs(np.pad(x, ((0, 0), (0, 2)))).reshape(5, 5, 4).max(2), 4, 1)[:, :18]
    assert (abs(samples.mean(0) - x) <= 1e-3 * largest).all()
    # The least variance there is: each stays with odds of a half, doubled. A lone value stays as it is.
    assert set(samples[:, 0, 8]) == {0, 2} and set(samples[:, 0, 5]) == {3}


def test_the_sample_hides_no_fault():
    x = np.array([1, 2, 3, np.nan, 1, np.inf, 3, 4], np.float32)
    np.testing.assert_array_equal(jax.jit(sample)(x, np.array([0.1, 0.9], np.float32)), x)
