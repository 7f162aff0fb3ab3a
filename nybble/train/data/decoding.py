"""Turns a file's bytes into text, whatever its compression, Unicode encoding and line endings."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from nybble.train.data.zstd import open_zstd
from nybble.train.errors import UserError
from nybble.train.storage import Remote

type File = Path | Remote

_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": open_zstd,
    b"\x50\x2a\x4d\x18": open_zstd,  # pzstd starts with a skippable frame.
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
COMPRESSION_SUFFIXES = (".gz", ".xz", ".zst", ".zstd", ".bz2")

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(file: io.BufferedReader, path: File) -> Iterator[TextIO]:
    """Decodes `file` by its first bytes. Pass all that is read to `check_text`, which finds undecodable bytes."""
    decompress = _by_prefix(file, _DECOMPRESSORS)
    try:
        stream = decompress(file) if decompress else file
        encoding = _by_prefix(stream, _ENCODINGS) or "utf-8-sig"
        # Decoding runs ahead of the reader, so a bad byte is escaped here and reported when its line is known.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            yield text
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not valid {error.encoding}: {error.reason}") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = "the archive is truncated or damaged" if decompress else "cannot be read"
        raise UserError(f"{path}: {cause}: {error}") from error


def check_text(text: str, path: File, first_line: int) -> None:
    """Refuses text from `open_text` that came from a binary file or another encoding."""
    if (index := text.find("\0")) >= 0:
        cause = "holds a zero byte, so the file is binary, or UTF-16 with no byte-order mark"
    elif (index := find_surrogate(text)) >= 0:
        cause = f"byte {ord(text[index]) & 0xFF:#04x} is not valid here"
    else:
        return
    line = first_line + text.count("\n", 0, index)
    raise UserError(f"{path}, line {line}: {cause}; save the text as UTF-8")


def find_surrogate(text: str) -> int:
    """The index of the first code point that UTF-8 cannot encode, or -1."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1


def _by_prefix[T](stream: io.BufferedReader, table: dict[bytes, T]) -> T | None:
    head = stream.peek(max(map(len, table)))
    return next((value for prefix, value in table.items() if head.startswith(prefix)), None)
