"""Reads a source's files, and tells when they have changed."""

import io
import logging
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import rich.console
import rich.markup
import rich.progress

from nybble.train.data.config import DataConfig
from nybble.train.data.reading.decoding import File
from nybble.train.data.reading.readers import read_records
from nybble.train.data.reading.records import BadRecord, Record
from nybble.train.errors import UserError
from nybble.train.storage.remote import Remote

_PROGRESS_FROM_BYTES = 1 << 20
_STAMPED_BYTES = 1 << 16

_log = logging.getLogger(__name__)


def read_files(
    files: list[File], config: DataConfig, name: str, reject: Callable[[BadRecord], None]
) -> Generator[Record]:
    """Reads the files of the source `name` in turn, with a progress bar if that may take a while."""
    sizes = [path.size() if isinstance(path, Remote) else path.stat().st_size for path in files]
    console = rich.console.Console(stderr=True)
    quiet = sum(sizes) < _PROGRESS_FROM_BYTES or not console.is_terminal
    done, blank = 0, dict.fromkeys(files)
    with rich.progress.Progress(console=console, transient=True, disable=quiet) as progress:
        task = progress.add_task(f"Tokenising {rich.markup.escape(name)}", total=sum(sizes))
        for path, size in zip(files, sizes, strict=True):
            with open_file(path) as file:
                for record in read_records(file, path, config, reject):
                    yield record
                    blank.pop(path, None)
                    if not quiet and not file.closed:
                        progress.update(task, completed=done + file.tell())
            done += size
    if 0 < len(blank) < len(files):
        _log.warning("%s: no text in %d of %d files, such as %s", name, len(blank), len(files), next(iter(blank)))


def stamp(path: File) -> list[object]:
    """Returns a value that changes when the file does, without the cost of reading a whole corpus at every start.

    The change time catches edits that restore the modification time, and the checksum of the head catches a small
    file rewritten within one tick of the clock.
    """
    if isinstance(path, Remote):
        return [str(path), *path.version()]
    with open_file(path) as file:
        status, head = path.stat(), zlib.crc32(file.read(_STAMPED_BYTES))
        return [str(path.parent.resolve() / path.name), status.st_size, status.st_mtime_ns, status.st_ctime_ns, head]


@contextmanager
def open_file(path: File) -> Iterator[io.BufferedReader]:
    try:
        with path.open() if isinstance(path, Remote) else path.open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from error
