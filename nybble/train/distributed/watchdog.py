"""Ends a process that makes no progress, and says where it was."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Hashable
from typing import NoReturn, Self

import jax

from nybble.train.config.schema import RunConfig
from nybble.train.distributed.signals import PEER_IS_GONE, handling
from nybble.train.errors import HUNG

_POLL_SECONDS = 0.25
_SECONDS_FOR_PEERS = 2

_activity = "its start"


class Watchdog:
    """Within a `with` block, each activity has a time limit. A process has one watchdog at a time."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self._is_alone = config, jax.process_count() == 1
        self._seen: set[Hashable] = set()
        self._key: str | None = None
        self._polls = 0
        self._closed = threading.Event()
        self._handler = handling([PEER_IS_GONE], lambda _: _give_up("another process of the job has ended"))

    def __enter__(self) -> Self:
        self._handler.__enter__()
        threading.Thread(target=self._patrol, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._closed.set()
        self._handler.__exit__(None, None, None)
        if error is not None:
            error.add_note(f"This was in {_activity}.")

    def watch(self, activity: str, program: Hashable | None = None) -> None:
        """Restarts the clock for an activity. The short time limit applies only if `program` has run before, and so is
        compiled."""
        global _activity
        self._polls, _activity = 0, activity
        self._key = "hang_timeout" if program is not None and program in self._seen else "compile_timeout"
        self._seen.add(program)

    def wait_for(self, activity: str) -> None:
        """Stop the clock, for something that may take any time."""
        global _activity
        self._key, _activity = None, activity

    def _patrol(self) -> None:
        # Counting polls, where a clock would go on, lets a job that was suspended as a whole wake unharmed.
        while not self._closed.wait(_POLL_SECONDS):
            self._polls += 1
            limit = self._key and getattr(self._config, self._key)
            if limit and self._polls * _POLL_SECONDS > limit:
                reason = f"no progress for {limit:g} seconds, which is run.{self._key}"
                _give_up(reason, linger=0 if self._is_alone else _SECONDS_FOR_PEERS)


def whereabouts() -> str:
    """What this process is doing, and its main thread's stack."""
    stack = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return f"Process {os.getpid()} was in {_activity}:\n{''.join(stack).rstrip()}"


def _give_up(reason: str, linger: float = 0) -> NoReturn:
    """Prints this process's stack and exits. It first waits `linger` seconds, so that the stuck peers can print
    theirs."""
    try:
        os.write(sys.stderr.fileno(), f"error: {reason}\n{whereabouts()}\n".encode())
        time.sleep(linger)
    finally:
        os._exit(HUNG)  # An orderly exit would wait for the stuck threads.
