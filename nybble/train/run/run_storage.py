"""Opens a run's folder and its checkpoints, on a disk or in a bucket."""

from pathlib import Path

from nybble.train.checkpoints import Checkpoints
from nybble.train.config import Config
from nybble.train.distributed import processes
from nybble.train.errors import UserError
from nybble.train.run.remote_run_folder import RemoteRunFolder
from nybble.train.run.run_folder import CHECKPOINTS, RunFolder
from nybble.train.storage.remote import Remote


def open_folder(location: Path | Remote) -> RunFolder:
    return RemoteRunFolder(location) if isinstance(location, Remote) else RunFolder(location)


def open_checkpoints(location: Path | Remote, config: Config) -> Checkpoints:
    if isinstance(location, Path) and not processes.all_share(location):
        raise UserError(f"not every process sees {location}; put run.dir on a shared filesystem or on object storage")
    return Checkpoints(location / CHECKPOINTS, config.checkpoint.keep)


def read_checkpoints(location: Path | Remote) -> Checkpoints:
    """The checkpoints of a run that may be live, or may not exist yet. Nothing is written, moved or deleted."""
    return Checkpoints(location / CHECKPOINTS, None, read_only=True)
