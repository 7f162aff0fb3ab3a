"""The signals that a job's processes and their launcher obey."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

STOPS = signal.SIGINT, signal.SIGTERM
PEER_IS_GONE = signal.SIGUSR2
"""Has a process say where it is, and exit."""


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Signals belong to the main thread, so in any other they keep the handlers that they have."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
