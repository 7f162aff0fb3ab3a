"""The signals that a job's processes and their launcher obey."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
"""The signals that make a run save a checkpoint and exit."""
PEER_IS_GONE = signal.SIGUSR2
"""The signal that makes a process print its stack and exit, once another process of the job has ended."""
ECHO_SECONDS = 2
"""A second SIGINT within this time is the same Ctrl-C, which arrives from the terminal and from the launcher."""


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Signals belong to the main thread, so in any other they keep the handlers that they have.

    Under `nohup`, SIGHUP stays ignored.
    """
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    numbers = [each for each in numbers if not (each == signal.SIGHUP and signal.getsignal(each) == signal.SIG_IGN)]
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class _Interrupts:
    """A handler for Ctrl-C that raises KeyboardInterrupt, and sends the signal again if that is dropped."""

    def __init__(self) -> None:
        self.is_over, self._raised_at = False, -math.inf

    def __call__(self, _: int) -> None:
        if time.monotonic() - self._raised_at > ECHO_SECONDS:
            self._raised_at = time.monotonic()
            raise self._watched(KeyboardInterrupt())

    def _watched(self, error: BaseException) -> BaseException:
        # A built-in exception takes no weak reference, but a set that it holds does.
        weakref.finalize(vars(error).setdefault("_witness", set()), self._dropped).atexit = False
        return error

    def _dropped(self) -> None:
        self._raised_at = -math.inf
        if not self.is_over:  # Sent at once, it would be dropped again, here.
            threading.Timer(0.05, self._send_again).start()

    def _send_again(self) -> None:
        if not self.is_over:
            os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Within this, one Ctrl-C raises one KeyboardInterrupt, unless the program ignores it or has its own handler.

    Python drops any exception from a finaliser or a garbage collector's callback, and so does C code that only asks
    whether an attribute exists. Tracing runs many of both.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupts, report = _Interrupts(), sys.unraisablehook
    sys.unraisablehook = lambda dropped: dropped.exc_type is KeyboardInterrupt or report(dropped)
    try:
        with handling([signal.SIGINT], interrupts):
            yield
    finally:
        interrupts.is_over, sys.unraisablehook = True, report
