"""Reads compressed files to their very end.

An archive may hold several streams, with zeros between them and after the last. Python's `lzma` and `bz2` readers and
the zstandard package's take a later stream that they cannot read, or a truncated one, for the end of the file.
"""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Buffer, Callable, Iterator
from typing import Protocol

SUFFIXES = (".gz", ".gzip", ".xz", ".zst", ".zstd", ".bz2")
ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)

_READ_BYTES = 1 << 13  # Small, since all that zstandard makes of one read is held in memory.
_OUTPUT_BYTES = 1 << 20
_MAX_WINDOW_BYTES = 1 << 31  # What `zstd --long=31` needs.


class _Decompressor(Protocol):
    """The interface that the standard library gives to the reading of one stream."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _Zstandard:
    needs_input, eof, unused_data = True, False, b""

    def __init__(self) -> None:
        import zstandard

        self._frame = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES).decompressobj()
        self._error = zstandard.ZstdError

    def decompress(self, data: bytes, max_length: int) -> bytes:
        try:
            output = self._frame.decompress(data)
        except self._error as error:
            raise OSError(error) from error  # gzip and bz2 raise OSError too.
        self.eof, self.unused_data = self._frame.eof, self._frame.unused_data
        return output


_DECOMPRESSORS: dict[bytes, Callable[[], _Decompressor]] = {
    b"\xfd7zXZ\x00": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
    b"\x28\xb5\x2f\xfd": _Zstandard,
    **{bytes([0x50 + kind]) + b"\x2a\x4d\x18": _Zstandard for kind in range(16)},  # A skippable frame, as in pzstd.
    **{b"BZh%d1AY&SY" % level: bz2.BZ2Decompressor for level in range(1, 10)},
    **{b"BZh%d\x17rE8P\x90" % level: bz2.BZ2Decompressor for level in range(1, 10)},  # An empty stream.
}


def decompressed(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    """Returns the content of an archive, or `file` itself if it is none. Reading may raise any of `ERRORS`."""
    head = file.peek(max(map(len, _DECOMPRESSORS)))
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file, mode="rb")
    for magic, start_stream in _DECOMPRESSORS.items():
        if head.startswith(magic):
            return io.BufferedReader(_Reader(_read_streams(file, start_stream)))
    return file


def _read_streams(file: io.BufferedReader, start_stream: Callable[[], _Decompressor]) -> Iterator[bytes]:
    data = b""
    while data := data or file.read(_READ_BYTES):
        if not (data := data.lstrip(b"\0")):
            continue
        stream = start_stream()
        yield stream.decompress(data, _OUTPUT_BYTES)
        while not stream.eof:
            data = file.read(_READ_BYTES) if stream.needs_input else b""
            if stream.needs_input and not data:
                raise EOFError("the file ends within a stream")
            yield stream.decompress(data, _OUTPUT_BYTES)
        data = stream.unused_data


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        if count := self._current.readinto(buffer):
            return count
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.readinto(buffer)
