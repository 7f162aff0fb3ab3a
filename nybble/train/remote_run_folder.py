"""A run's folder on object storage, where nothing can be appended to, renamed or locked."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Self

from nybble.train.errors import UserError
from nybble.train.files import files_below
from nybble.train.run_folder import RunFolder
from nybble.train.storage import Remote

_RECORD_FOLDERS = re.compile(r"tensorboard|attempt-\d+")


class RemoteRunFolder(RunFolder):
    """Keeps the records in a temporary folder, and copies them up at each `publish`. Checkpoints go their own way."""

    def __init__(self, remote: Remote) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="nybble-run-")))
        self.location: Remote = remote
        self._remote_record = remote / self._record.name
        self._published: dict[str, tuple[int, int]] = {}
        self._published_record: bytes | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(shutil.rmtree, self.path)
            self._fetch()
            super().__enter__()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.publish()
        finally:
            super().__exit__()
            shutil.rmtree(self.path)

    def publish(self) -> None:
        # In place of a lock: a later start adds itself to the record, and this one gives way.
        if self._read_remote_record() != self._published_record:
            raise UserError(f"another run has started in {self.location}, so this one stops")
        stamps = self._stamps()
        self._published_record = self._record.read_bytes()
        self._remote_record.write_bytes(self._published_record)
        for name, stamp in stamps.items():
            if stamp != self._published.get(name):
                # Read whole first, since TensorBoard's writer may be appending.
                (self.location / name).write_bytes((self.path / name).read_bytes())
        self.location.delete([name for name in self._published if name not in stamps])
        self._published = stamps

    def _fetch(self) -> None:
        present = self.location.names()
        names = [path.name for path in (self._config, self._record, self.metrics) if path.name in present]
        for folder in filter(_RECORD_FOLDERS.fullmatch, present):
            names += [f"{folder}/{name}" for name in (self.location / folder).files()]
        self.location.download(self.path, names)
        if self.checkpoints.name in present:
            self.checkpoints.mkdir()  # For the check that this is a run's folder.
        self._published = self._stamps()
        self._published_record = self._record.read_bytes() if self._record.exists() else None

    def _read_remote_record(self) -> bytes | None:
        return self._remote_record.read_bytes() if self._record.name in self.location.names() else None

    def _stamps(self) -> dict[str, tuple[int, int]]:
        """Of each file but the lock and the record."""
        names = (name for name in files_below(self.path) if name not in (".lock", self._record.name))
        statuses = {name: (self.path / name).stat() for name in names}
        return {name: (status.st_size, status.st_mtime_ns) for name, status in statuses.items()}
