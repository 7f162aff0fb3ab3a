import threading
import time

import pytest

from nybble.train.step.dispatch import run_ahead


class Pending:
    """Stands for an array whose computation ends when `done` is set."""

    def __init__(self, value):
        self.value, self.done = value, threading.Event()

    def __array__(self):
        assert self.done.wait(10), "the host waited for a result instead of dispatching further"
        return self.value


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_host_runs_ahead_by_the_depth_and_no_further(depth):
    steps, seen = [Pending(n) for n in range(8)], []

    def dispatch():
        for n, step in enumerate(steps):
            assert n - len(seen) <= depth
            # A step ends only once `depth` later ones are queued, so a host that waits sooner waits for ever.
            for earlier in steps if n == len(steps) - 1 else steps[: max(n - depth + 1, 0)]:
                earlier.done.set()
            yield step

    for value, _ in run_ahead(dispatch(), depth):
        seen.append(value)
    assert seen == list(range(8))


def test_times_are_those_of_completion_though_the_host_is_held_up():
    def dispatch():
        step = Pending(0)
        threading.Timer(0.01, step.done.set).start()
        yield step
        time.sleep(0.5)
        yield 1

    (_, first), (_, second) = run_ahead(dispatch(), depth=2)
    assert second - first > 0.25
