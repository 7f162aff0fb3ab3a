"""Keep the devices busy while the host reads results."""

import collections
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax


def run_ahead[T](results: Iterable[T], depth: int) -> Iterator[tuple[T, float]]:
    """Yield each result's values on the host, in order, with the `time.perf_counter()` at which they were ready.

    Args:
        results: Pytrees of arrays; drawing one dispatches the computation behind it.
        depth: How many later computations are dispatched before the host waits for an earlier one.
    """
    pending: collections.deque[Future[tuple[T, float]]] = collections.deque()
    # A thread does the waiting, so the times are right even while this one is held up in a dispatch.
    with ThreadPoolExecutor(1, thread_name_prefix="results") as watcher:
        for result in results:
            pending.append(watcher.submit(_fetch, result))
            while pending and (len(pending) > depth or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _fetch[T](result: T) -> tuple[T, float]:
    return jax.device_get(result), time.perf_counter()
