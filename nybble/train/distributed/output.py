"""A command's output loses nothing: a closed pipe does not end a job, and `--out` replaces no file of the user's."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, cast

from nybble.train.errors import UserError

_HEAD_BYTES = 1 << 16


def survive_lost_output() -> None:
    """From now on, standard output or error is discarded once writing to it fails, and the writer sees no error.

    That happens when a terminal hangs up, a log's disk is full or a pipe is closed. Ctrl-C on `nybble train | tee log`
    ends `tee` first, while the run has yet to save.
    """
    sys.stdout, sys.stderr = (cast(TextIO, _Forgiving(stream)) for stream in (sys.stdout, sys.stderr))


def refuse_to_replace(out: Path, kind: str, is_of_kind: Callable[[bytes], bool]) -> None:
    """A command may replace its own earlier output, which `is_of_kind` tells by its first bytes, and no other file."""
    try:
        with out.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"cannot use {out} as --out: {error.strerror}") from error
    if head and not is_of_kind(head):
        raise UserError(f"{out} exists and is not {kind}, so it is not replaced; choose another --out")


def discard(stream: TextIO) -> None:
    """Points the stream's descriptor at the null device, which also silences libraries that write to it directly."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_on_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_on_failure():
            self._stream.flush()

    @contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            discard(self._stream)
