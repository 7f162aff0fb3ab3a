"""Turns SIGTERM, SIGHUP or Ctrl-C, sent to any process of a job, into one step after which they all stop.

Steps cost no communication for this. Each process counts the steps that it has begun. After a signal, a thread in each
freezes that count and publishes it, and all go on to the largest.
"""

import contextlib
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Iterator

import jax

from nybble.pallas_kernels.mosaic.private_jax import coordination_client
from nybble.train.distributed import processes
from nybble.train.distributed.signals import ECHO_SECONDS, STOPS, handling

_serials = itertools.count()


class Stops:
    def __init__(self) -> None:
        self.signal_number = 0
        """The signal that stopped the run, or 0. After `listening` has ended, it is the same in every process."""
        self.has_refused = False
        self._begun, self._limit = 0, math.inf
        self._lock = threading.Lock()
        self._first_heard: float | None = None
        self._key = f"nybble/stop/{next(_serials)}"
        self._client = coordination_client() if jax.process_count() > 1 else None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        listener = threading.Thread(target=self._agree, name="stops", daemon=True)
        listener.start()
        try:
            with handling(STOPS, self._hear):
                yield
        finally:
            self._announce(0)
        listener.join()

    def allows_a_step(self) -> bool:
        """Whether another step may begin. If so, the caller must take it, since other processes may be waiting in
        it."""
        with self._lock:
            self.has_refused = self._begun >= self._limit
            self._begun += not self.has_refused
        return not self.has_refused

    def _hear(self, number: int) -> None:
        if self._first_heard is None:
            self._first_heard = time.monotonic()
            self._announce(number)
            if number == signal.SIGINT and processes.is_leader():
                # A handler cannot use a buffered file. The same Ctrl-C may have ended the reader of a pipe.
                with contextlib.suppress(OSError):
                    os.write(2, b"Stopping after this step. Ctrl-C again ends the run without saving it.\n")
        elif number == signal.SIGINT and time.monotonic() - self._first_heard > ECHO_SECONDS:
            raise KeyboardInterrupt

    def _announce(self, number: int) -> None:
        """Only the first announcement counts. Zero says that the run has ended by itself."""
        if self._client is not None:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._client.key_value_set(self._key, str(number))
        elif number:
            self.signal_number, self._limit = number, 0

    def _agree(self) -> None:
        if (client := self._client) is None:
            return
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The job itself reports a lost coordinator.
            self.signal_number = int(client.blocking_key_value_get(self._key, processes.FOREVER_MS))
            if self.signal_number:
                with self._lock:
                    self._limit = max(processes.gather(self._begun, f"{self._key}-begun"))
