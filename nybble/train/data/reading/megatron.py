"""Megatron-LM's indexed data sets: token ids in a `.bin`, which stays where it is, and their lengths in an `.idx`.

An index is a header and three little-endian arrays: each sequence's length, its offset in bytes, and the sequence with
which each document starts.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nybble.train.data.cache import Chunk, TokenFile
from nybble.train.data.reading.decoding import File
from nybble.train.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type's code, and the lengths of the arrays.
_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK_TOKENS = 1 << 22


def index_of(path: File) -> Path | None:
    """The `.idx` of the data set that `path` is either file of, or the common start of both names."""
    if not isinstance(path, Path):
        return None
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    tokens, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    return index if (path != prefix or not path.exists()) and tokens.is_file() and index.is_file() else None


def token_file(index: Path) -> TokenFile:
    return TokenFile(str(index.with_suffix(".bin").absolute()), _read_header(index)[0])


def read_chunks(index: Path, vocab_size: int) -> Iterator[Chunk]:
    """Yields the data set's tokens in chunks, and checks them as it goes."""
    path, dtype = token_file(index)
    ends = _document_ends(index)
    if (size := Path(path).stat().st_size) != (described := ends[-1] * np.dtype(dtype).itemsize):
        raise UserError(f"{path}: holds {size:,} bytes, where {index.name} describes {described:,}")
    for start in range(0, ends[-1], _CHUNK_TOKENS):
        tokens = np.fromfile(path, dtype, _CHUNK_TOKENS, offset=start * np.dtype(dtype).itemsize)
        if tokens.min() < 0 or tokens.max() >= vocab_size:
            place = np.argmax((tokens < 0) | (tokens >= vocab_size))
            raise UserError(
                f"{path}, token {start + place + 1:,}: the id {tokens[place]:,} is not among the tokenizer's "
                f"{vocab_size:,}; data.tokenizer must be the one that made this file"
            )
        if not tokens.any() and (start == 0 or len(tokens) == _CHUNK_TOKENS):
            raise UserError(
                f"{path}: holds only zeros from token {start + 1:,} to {start + len(tokens):,}; it is damaged"
            )
        first, last = np.searchsorted(ends, [start, start + len(tokens)], side="right")
        yield Chunk(tokens, int(last - first), ends[first:last] - start)


def _read_header(index: Path) -> tuple[str, int, int]:
    try:
        with index.open("rb") as file:
            header = file.read(_HEADER.size)
    except OSError as error:
        raise UserError(f"{index}: cannot be read: {error.strerror}") from error
    if not header.startswith(_MAGIC):
        raise UserError(f"{index}: not an index in Megatron's `mmap` format")
    _, version, code, sequences, documents = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
    if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * documents:
        raise UserError(f"{index}: the index is truncated")
    if version != 1 or code not in _TYPES:
        raise UserError(f"{index}: has version {version} and type {code}; only integers in version 1 are read")
    return _TYPES[code], sequences, documents


def _document_ends(index: Path) -> np.ndarray:
    """How many tokens there are up to the end of each document that has any."""
    dtype, sequences, documents = _read_header(index)
    with index.open("rb") as file:
        file.seek(_HEADER.size)
        lengths, offsets = np.fromfile(file, "<i4", sequences), np.fromfile(file, "<i8", sequences)
        firsts = np.fromfile(file, "<i8", documents)
    if not lengths.any():
        raise UserError(f"{index}: holds no tokens")
    bounds = np.append(0, np.cumsum(lengths, dtype=np.int64))
    is_ordered = lengths.min() >= 0 and np.array_equal(offsets, bounds[:-1] * np.dtype(dtype).itemsize)
    if not is_ordered or np.any((firsts < 0) | (firsts > sequences)):
        raise UserError(f"{index}: the index is damaged: its lengths, offsets and documents disagree")
    return np.union1d(bounds[firsts], bounds[[0, -1]])[1:]
