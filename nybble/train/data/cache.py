"""The token cache on disk.

An entry is a folder, which appears by a rename once all of it is on disk. Integers are little-endian.

- `tokens.bin`: every document's ids, as unsigned integers. Absent if the manifest names files to read in place.
- `ends.bin`: how many tokens there are up to each document's end, as int64. Without it, end tokens end documents.
- `answers.bin`: a byte for each token, 1 if it is to be learnt. Without it, all are.
- `manifest.json`: the format version, the integer type, the counts, and a SHA-256 of all the above.
- `verified.json`: in a large entry, the files' sizes and change times when they last matched that SHA-256.
"""

import bisect
import contextlib
import hashlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Literal, NamedTuple

import filelock
import numpy as np
import pydantic

from nybble.train.errors import UserError
from nybble.train.storage.files import flush_to_disk, replace_text

FORMAT = 1
ALWAYS_VERIFIED_TOKENS = 1 << 26
_VERIFIED = "verified.json"
_VERIFIED_AT_ONCE = 1 << 22

_log = logging.getLogger(__name__)


class TokenFile(NamedTuple):
    path: str
    dtype: str


class Manifest(pydantic.BaseModel):
    format: int
    dtype: Literal["|u1", "<u2", "<u4"]
    documents: pydantic.PositiveInt
    tokens: pydantic.PositiveInt
    sha256: str
    in_place: list[TokenFile] = []
    has_ends: bool = False
    has_answers: bool = False
    has_chats: bool = False
    skipped: pydantic.NonNegativeInt = 0


class Chunk(NamedTuple):
    """A stretch of the token stream, and the number of documents that end in it."""

    tokens: np.ndarray
    documents: int
    ends: np.ndarray | None = None
    """Where each document ends, counted from the chunk's start."""
    answers: np.ndarray | None = None
    skipped: int = 0
    """The number of bad records that were skipped."""
    has_chats: bool = False


class Joined:
    """Arrays that are sliced as one."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        touched = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        return np.concatenate(
            [self._parts[n][max(start - self._starts[n], 0) : stop - self._starts[n]] for n in touched]
        )


class Entry(NamedTuple):
    manifest: Manifest
    tokens: np.ndarray | Joined
    ends: np.ndarray | None
    answers: np.ndarray | None


def entry_folder(cache_dir: Path | None, key: object) -> Path:
    """Names the entry for `key`, a JSON-able account of everything that its tokens depend on."""
    if cache_dir is None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME", ""))
        cache_dir = (cache_home if cache_home.is_absolute() else Path("~/.cache")) / "nybble" / "tokens"
    return cache_dir.expanduser() / f"v{FORMAT}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"


def ensure_entry(
    folder: Path, vocab_size: int, make_chunks: Callable[[], Iterable[Chunk]], in_place: Sequence[TokenFile] = ()
) -> bool:
    """Writes the entry unless it exists or another process writes it first. Returns whether it was reused.

    If the files `in_place` hold the chunks' tokens, these are not copied.
    """
    try:
        if folder.exists():  # Checked before locking too, so that a read-only cache serves.
            return True
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if folder.exists():
                return True
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)  # A writer that was killed leaves one, whose files are overwritten.
            try:
                _write(partial, vocab_size, make_chunks(), in_place)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"{folder.parent}: cannot write the token cache: {error.strerror}; data.cache_dir chooses another place"
        ) from error
    return False


def open_entry(folder: Path) -> Entry:
    """Maps an entry's tokens into memory, and makes sure that they are the ones that were written."""
    try:
        manifest = Manifest.model_validate_json((folder / "manifest.json").read_bytes())
        if manifest.format != FORMAT:
            raise _unusable(folder, f"it has format {manifest.format}, and this version reads format {FORMAT}")
        parts = [_map(*file) for file in manifest.in_place or [TokenFile(str(folder / "tokens.bin"), manifest.dtype)]]
        tokens = parts[0] if len(parts) == 1 else Joined(parts)
        ends = _map(folder / "ends.bin", "<i8") if manifest.has_ends else None
        answers = _map(folder / "answers.bin", "?") if manifest.has_answers else None
    except pydantic.ValidationError as error:
        raise _unusable(folder, "manifest.json is damaged") from error
    except (OSError, ValueError, TypeError) as error:
        raise _unusable(folder, str(error)) from error
    sizes = (
        ("tokens", tokens, manifest.tokens),
        ("ends", ends, manifest.documents),
        ("answers", answers, manifest.tokens),
    )
    for name, array, size in sizes:
        if array is not None and len(array) != size:
            raise _unusable(folder, f"{name}.bin holds {len(array):,} {name} of {size:,}")
    _verify(folder, entry := Entry(manifest, tokens, ends, answers))
    return entry


def _map(path: Path | str, dtype: str) -> np.ndarray:
    if np.dtype(dtype).kind not in "biu":
        raise ValueError(f"{dtype} is not a type of integer")
    return np.asarray(np.memmap(path, dtype, mode="r"))  # A plain view is several times quicker to slice.


class _Digest:
    """The SHA-256 of the tokens, followed by the SHA-256 of each other array."""

    def __init__(self) -> None:
        self._parts = {"tokens": hashlib.sha256()}

    def update(self, name: str, array: np.ndarray) -> None:
        self._parts.setdefault(name, hashlib.sha256()).update(np.ascontiguousarray(array).data)

    def hexdigest(self) -> str:
        whole, *others = (part.copy() for part in self._parts.values())
        for other in others:
            whole.update(other.digest())
        return whole.hexdigest()


def digest(vocab_size: int, chunks: Iterable[Chunk]) -> str:
    """Returns the SHA-256 that an entry of these chunks would have."""
    total = _Digest()
    for _, arrays in _as_stored(vocab_size, chunks):
        for name, array in arrays.items():
            total.update(name, array)
    return total.hexdigest()


def _token_dtype(vocab_size: int) -> np.dtype:
    return np.min_scalar_type(vocab_size - 1).newbyteorder("<")


def _as_stored(vocab_size: int, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, dict[str, np.ndarray]]]:
    """Yields each chunk with what it adds to each of an entry's files."""
    tokens = 0
    for chunk in chunks:
        arrays = {"tokens": chunk.tokens.astype(_token_dtype(vocab_size))}
        if chunk.ends is not None:
            arrays["ends"] = chunk.ends.astype("<i8") + tokens
        if chunk.answers is not None:
            arrays["answers"] = chunk.answers
        tokens += len(chunk.tokens)
        yield chunk, arrays


def _write(folder: Path, vocab_size: int, chunks: Iterable[Chunk], in_place: Sequence[TokenFile]) -> None:
    documents = tokens = skipped = 0
    total, has_chats = _Digest(), False
    with contextlib.ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        for chunk, arrays in _as_stored(vocab_size, chunks):
            for name, array in arrays.items():
                total.update(name, array)
                if name != "tokens" or not in_place:
                    if name not in files:
                        files[name] = stack.enter_context((folder / f"{name}.bin").open("wb"))
                    files[name].write(array.tobytes())
            documents += chunk.documents
            tokens += len(chunk.tokens)
            skipped += chunk.skipped
            has_chats |= chunk.has_chats
        for each in files.values():
            flush_to_disk(each)
    manifest = {"format": FORMAT, "dtype": _token_dtype(vocab_size).str, "documents": documents, "tokens": tokens}
    extras = {"in_place": in_place, "has_ends": "ends" in files, "has_answers": "answers" in files}
    extras |= {"has_chats": has_chats, "skipped": skipped}
    with (folder / "manifest.json").open("w") as file:
        json.dump(manifest | {"sha256": total.hexdigest()} | {k: v for k, v in extras.items() if v}, file, indent=2)
        flush_to_disk(file)
    if tokens > ALWAYS_VERIFIED_TOKENS:
        replace_text(folder / _VERIFIED, _stamps(folder, in_place))


def _verify(folder: Path, entry: Entry) -> None:
    """Compares the content with its SHA-256, unless it is large and no file has been touched since it last matched."""
    is_large, stamps = entry.manifest.tokens > ALWAYS_VERIFIED_TOKENS, _stamps(folder, entry.manifest.in_place)
    if is_large:
        with contextlib.suppress(OSError):
            if (folder / _VERIFIED).read_bytes() == stamps.encode():
                return
        _log.warning("%s: verifying the token cache, whose files are new to this version or have been touched", folder)
    total = _Digest()
    for name, array in (("tokens", entry.tokens), ("ends", entry.ends), ("answers", entry.answers)):
        if array is None:
            continue
        for start in range(0, len(array), _VERIFIED_AT_ONCE):
            part = array[start : start + _VERIFIED_AT_ONCE]
            total.update(name, part.astype(entry.manifest.dtype, copy=False) if name == "tokens" else part)
    if total.hexdigest() != entry.manifest.sha256:
        others = "".join(f", or {file.path} is" for file in entry.manifest.in_place[:1])
        raise _unusable(folder, f"it is damaged{others}: the content does not match the SHA-256 in manifest.json")
    if is_large:
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            replace_text(folder / _VERIFIED, stamps)


def _stamps(folder: Path, in_place: Sequence[TokenFile]) -> str:
    """Returns the files' sizes and change times. Any write moves a file's change time, which a program cannot set."""
    paths = [*sorted(folder.glob("*.bin")), folder / "manifest.json", *(Path(file.path) for file in in_place)]
    return json.dumps([[path.name, (status := path.stat()).st_size, status.st_ctime_ns] for path in paths])


def _unusable(folder: Path, cause: str) -> UserError:
    return UserError(f"{folder}: the token cache cannot be used: {cause}; delete this folder to have it rebuilt")
