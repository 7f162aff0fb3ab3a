"""A lock on a folder in a bucket. Its holder keeps rewriting it, so that it lapses when the holder is killed."""

import contextlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from nybble.train.errors import UserError
from nybble.train.storage.remote import Remote, reporting_failures

LOCK = ".lock"
LAPSE_SECONDS = 30.0
"""A lock that stays unchanged for this long has lost its holder. No two machines' clocks are compared."""
_RENEWALS_PER_LAPSE = 6

_log = logging.getLogger(__name__)


class Lease:
    """One start's hold on a run's folder."""

    def __init__(self, folder: Remote) -> None:
        self._folder, self._objects = folder, folder.kvstore()
        self._token: str | None = None

    @classmethod
    def current(cls, folder: Remote) -> Self:
        """The lease that is held now, only to `check` it later."""
        lease = cls(folder)
        lease._token = lease._read()[0].get("token")
        return lease

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Take the lock for the length of a block. Raises, having written nothing, if a live run has it."""
        self._token = secrets.token_hex(8)
        # If another start comes between the read and the write, the second attempt waits for it in turn.
        if not any(self._write(self._await_lapse(), renewals=0) for _ in range(2)):
            # TensorStore takes a bucket that is not found for a condition that is not met.
            raise UserError(f"cannot write {self._folder / LOCK}; check that the bucket exists")
        released = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[released], name="lease", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()

    def check(self) -> None:
        """Raise if another start has taken the folder since."""
        if not self._is_ours(self._read()[0]):
            raise UserError(f"another run has started in {self._folder}, so this one stops")

    def _is_ours(self, lock: dict[str, Any]) -> bool:
        """A lock that someone has deleted or damaged is still ours, and the next renewal mends it."""
        return lock.get("token", self._token) == self._token

    def _await_lapse(self) -> bytes:
        """Returns the generation of a lock that nobody holds."""
        lock, generation = self._read()
        if holder := lock.get("holder"):
            _log.warning(
                "%s is locked by %s. Waiting up to %g s to see if it is alive.", self._folder, holder, lock["seconds"]
            )
            deadline = time.monotonic() + lock["seconds"]
            while time.monotonic() < deadline:
                time.sleep(lock["seconds"] / _RENEWALS_PER_LAPSE / 5)
                now, generation = self._read()
                if not now.get("holder"):
                    break
                if now != lock:
                    raise UserError(
                        f"another run is using {self._folder} ({now['holder']}); stop it, or choose another run.dir"
                    )
        return generation

    def _renew(self, released: threading.Event) -> None:
        renewals: int | None = 0
        while renewals is not None:
            renewals = None if released.wait(LAPSE_SECONDS / _RENEWALS_PER_LAPSE) else renewals + 1
            # If the bucket stays out of reach, the run's next checkpoint reports it.
            with contextlib.suppress(UserError):
                lock, generation = self._read()
                if not self._is_ours(lock):
                    return
                self._write(generation, renewals)

    def _read(self) -> tuple[dict[str, Any], bytes]:
        """The lock's fields, or none if it is absent or damaged, and the generation of its object."""
        with reporting_failures(self._folder):
            found = self._objects.read(LOCK).result(timeout=LAPSE_SECONDS)
        with contextlib.suppress(ValueError):
            match json.loads(found.value):
                case {"token": str(), "holder": str() | None, "seconds": int() | float()} as lock:
                    return lock, found.stamp.generation
        return {}, found.stamp.generation

    def _write(self, generation: bytes, renewals: int | None) -> bool:
        """Replace the lock if it is still of that generation, and say whether it was. No `renewals` releases it."""
        holder = None if renewals is None else f"process {os.getpid()} on {socket.gethostname()}"
        lock = {"token": self._token, "holder": holder, "seconds": LAPSE_SECONDS, "renewals": renewals}
        with reporting_failures(self._folder):
            written = self._objects.write(LOCK, json.dumps(lock), if_equal=generation).result(timeout=LAPSE_SECONDS)
        return bool(written.generation)
