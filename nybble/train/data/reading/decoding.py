"""Turns a file's bytes into text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from nybble.train.data.reading import compression
from nybble.train.errors import UserError
from nybble.train.storage.remote import Remote

type File = Path | Remote

_ADVICE = "save the text as UTF-8, or name its encoding in data.encoding"


@contextmanager
def open_text(file: io.BufferedReader, path: File, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    """Decompresses and decodes `file`. Pass all that is read to `check_text`, which finds undecodable bytes."""
    stream = None
    try:
        stream = compression.decompressed(file)
        # Decoding runs ahead of the reader, so a bad byte is escaped here and reported when its line is known.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline=newline) as text:
            yield text
    except UnicodeError as error:
        raise UserError(f"{path}: not valid {encoding}: {error}; {_ADVICE}") from error
    except compression.ERRORS as error:
        cause = "cannot be read" if stream in (file, None) else "the archive is truncated or damaged"
        raise UserError(f"{path}: {cause}: {error}") from error


def check_text(text: str, path: File, first_line: int) -> None:
    """Refuses text from `open_text` that came from a binary file or another encoding."""
    if (index := text.find("\0")) >= 0:
        cause = "holds a zero byte, so the file is binary, or in an encoding such as utf-16"
    elif (index := find_surrogate(text)) >= 0:
        cause = f"byte {ord(text[index]) & 0xFF:#04x} is not valid here"
    else:
        return
    line = first_line + text.count("\n", 0, index)
    raise UserError(f"{path}, line {line}: {cause}; {_ADVICE}")


def find_surrogate(text: str) -> int:
    """The index of the first code point that UTF-8 cannot encode, or -1."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1
