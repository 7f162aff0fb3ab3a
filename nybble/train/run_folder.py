"""A run's folder: its layout, its lock, and the record of what ran in it."""

import datetime
import importlib.metadata
import io
import itertools
import json
import platform
import secrets
from pathlib import Path
from typing import Any, Self

import filelock
from ruamel.yaml import YAML

from nybble.train.config import Config
from nybble.train.errors import UserError
from nybble.train.files import replace_text
from nybble.train.storage import Remote

FORMAT = 1
CHECKPOINTS, CONFIG, METRICS, RECORD = "checkpoints", "config.yaml", "metrics.jsonl", "run.json"
_PACKAGES = ("nybble", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


class RunFolder:
    """The folder of one run, which a `with` block creates and holds against other runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.location: Path | Remote = path
        """Where the user finds it."""
        self.checkpoints = path / CHECKPOINTS
        self.metrics = path / METRICS
        self.tensorboard = path / "tensorboard"
        self._config = path / CONFIG
        self._record = path / RECORD

    def __enter__(self) -> Self:
        try:
            self._starts = self._claim()
        except filelock.Timeout as error:
            raise UserError(f"another run is using {self.location}; stop it, or choose another run.dir") from error
        except OSError as error:
            raise UserError(f"cannot use {self.location} as run.dir: {error.strerror}") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def run_id(self) -> str:
        """Tells this run from all others. A start keeps it if it resumes, and not if it starts over."""
        return self._starts[-1]["id"]

    def record_start(self, config: Config, step: int, facts: dict[str, Any]) -> None:
        """Save the resolved config, and add this start to the earlier ones: each may have had other hardware."""
        yaml, text = YAML(), io.StringIO()
        yaml.dump(config.model_dump(mode="json"), text)
        replace_text(self._config, text.getvalue())
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        run_id = self.run_id if step and self._starts else secrets.token_hex(8)
        self._starts.append({"id": run_id, "time": now, "step": step, "versions": _versions(), **facts})
        self._write_record(self._starts)
        self.publish()

    def publish(self) -> None:
        """Bring `location` up to date with what is in `path`. On a disk they are one folder."""

    def set_aside_attempt(self) -> Path | Remote | None:
        """Move the results of an attempt that left no checkpoint out of a new one's way, and say where to."""
        if not self.metrics.exists() or self.metrics.stat().st_size == 0:
            return None
        candidates = (self.path / f"attempt-{number}" for number in itertools.count(1))
        attempt = next(candidate for candidate in candidates if not candidate.exists())
        attempt.mkdir()
        for path in (self._config, self.tensorboard, self.metrics):
            if path.exists():
                path.rename(attempt / path.name)
        return self.location / attempt.name

    def _claim(self) -> list[dict[str, Any]]:
        """Take the lock, and return the earlier starts."""
        ours = (self._config, self.metrics, self.checkpoints, self.tensorboard)
        if (taken := [path.name for path in ours if path.exists()]) and not self._record.exists():
            raise UserError(
                f"{self.location} is not a run's folder, and a run would write over its {', '.join(taken)}; "
                "choose another run.dir"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.path / ".lock")
        self._lock.acquire(blocking=False)
        try:
            if not self._record.exists():
                self._write_record([])
            return read_starts(self._record.read_bytes(), self.location)
        except BaseException:
            self._lock.release()
            raise

    def _write_record(self, starts: list[dict[str, Any]]) -> None:
        replace_text(self._record, json.dumps({"format": FORMAT, "starts": starts}, indent=2) + "\n")


def read_starts(content: bytes, location: Path | Remote) -> list[dict[str, Any]]:
    """From the content of a run's record."""
    try:
        record = json.loads(content)
        if record["format"] != FORMAT:
            raise UserError(
                f"{location} has run format {record['format']}, and this version of nybble reads format {FORMAT}"
            )
        return record["starts"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{location / RECORD} is not the record of a nybble run; choose another run.dir") from error


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:  # Imported from a folder, without being installed.
            versions[package] = None
    return versions
