import jax
import numpy as np

from nybble.parallel.experts.all_to_all import Runs, send_runs_by_gathering
from nybble.parallel.mesh import Axes


def test_the_cpus_stand_in_does_what_ragged_all_to_all_is_defined_to():
    """Each of four devices sends each two runs of up to three rows. Rows that no run covers keep their values."""
    axes, random = Axes.of(data=4), np.random.default_rng(0)
    sizes, starts = random.integers(0, 4, (4, 4, 2)), random.integers(0, 8, (4, 4, 2))  # [sender, receiver, run]
    destinations = 3 * np.stack([random.permutation(8).reshape(4, 2) for _ in range(4)], 1)
    rows, expected = np.arange(4 * 10 * 2).reshape(4, 10, 2), np.full((4, 24, 2), -1)
    for run in np.ndindex(sizes.shape):
        expected[run[1], destinations[run] :][: sizes[run]] = rows[run[0], starts[run] :][: sizes[run]]

    def on_each(rows, *runs):
        return send_runs_by_gathering(axes.data, rows, np.full((24, 2), -1), Runs(*(each.ravel() for each in runs)))

    actual = jax.jit(jax.vmap(on_each, axis_name="data"))(rows, starts, sizes, destinations, sizes.swapaxes(0, 1))
    np.testing.assert_array_equal(actual, expected)
