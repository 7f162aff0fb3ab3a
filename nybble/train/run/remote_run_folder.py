"""A run's folder on object storage, where nothing can be appended to or renamed."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nybble.train.run.run_folder import CONFIG, METRICS, RECORD, RunFolder
from nybble.train.storage.files import files_below
from nybble.train.storage.lease import Lease
from nybble.train.storage.remote import Remote

_RECORD_FOLDERS = re.compile(r"tensorboard|(attempt|backup)-\d+")


class RemoteRunFolder(RunFolder):
    """Keeps the records in a temporary folder, and copies them up at each `publish`. Checkpoints go their own way."""

    def __init__(self, remote: Remote) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="nybble-run-")))
        self._exit_stack.callback(shutil.rmtree, self.path)
        self.location: Remote = remote
        self._published: dict[str, tuple[int, int]] = {}

    def publish(self) -> None:
        self._lease.check()
        stamps = self._stamps()
        # The record goes first, since it marks the folder as a run's.
        for name in sorted(stamps, key=lambda name: name != RECORD):
            if stamps[name] != self._published.get(name):
                # Read whole first, since TensorBoard's writer may be appending.
                (self.location / name).write_bytes((self.path / name).read_bytes())
        self.location.delete([name for name in self._published if name not in stamps])
        self._published = stamps

    def _holds(self, name: str) -> bool:
        # A bucket with real folders keeps them, empty, when a run's objects are deleted.
        return name in self.location.names() and (
            (self.location / name).is_file() or bool((self.location / name).files())
        )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._lease = Lease(self.location)
        with self._lease.held():
            self._fetch()
            try:
                yield
            finally:
                self.publish()

    def _fetch(self) -> None:
        present = self.location.names()
        names = [name for name in (CONFIG, RECORD, METRICS) if name in present]
        for folder in filter(_RECORD_FOLDERS.fullmatch, present):
            names += [f"{folder}/{name}" for name in (self.location / folder).files()]
        self.location.download(self.path, names)
        self._published = self._stamps()

    def _stamps(self) -> dict[str, tuple[int, int]]:
        statuses = {name: (self.path / name).stat() for name in files_below(self.path)}
        return {name: (status.st_size, status.st_mtime_ns) for name, status in statuses.items()}
