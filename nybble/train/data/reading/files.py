"""Finds the files that a source names."""

import glob
import logging
import os
from collections.abc import Callable
from pathlib import Path

from nybble.train.data.config import HUB, RANDOM, Source
from nybble.train.data.reading import megatron, saved_datasets, stdlib
from nybble.train.data.reading.decoding import File
from nybble.train.data.reading.readers import format_of
from nybble.train.errors import UserError
from nybble.train.storage.remote import Remote, is_url

_NAMES_SHOWN = 5

_log = logging.getLogger(__name__)

type _Choose[T] = Callable[[T, list[T]], list[T]]
"""Given a folder and every file under it, returns those to read."""


def find_files(source: Source, split: str = "train", takes: Callable[[File], bool] | None = None) -> list[File]:
    """Lists each file once: in the order of the source's paths, and by name within a folder or glob.

    `split` chooses among the splits of a data set. `takes` replaces the rule for which of a folder's files are read.
    """

    def choose[T: (Path, Remote)](folder: T, everything: list[T]) -> list[T]:
        return list(filter(takes, everything)) if takes else _corpus_files(folder, everything, split)

    files: dict[str, File] = {}
    for pattern in source.path:
        if pattern.startswith(HUB) and not is_url(pattern):
            found: list[Path] | list[Remote] = saved_datasets.hub_files(pattern, split)
        else:
            found = _remote_files(pattern, choose) if is_url(pattern) else _local_files(pattern, choose)
        for file in found:
            file = megatron.index_of(file) or file
            # A link is kept rather than its target, since the name gives the format.
            files.setdefault(identity(file), file)
    return list(files.values())


def identity(file: File) -> str:
    """Returns a name that is the same for every path to one file."""
    return str(file.resolve() if isinstance(file, Path) else file)


def _remote_files(url: str, choose: _Choose[Remote]) -> list[Remote]:
    try:
        remote = Remote.parse(url)
    except ValueError as error:
        raise UserError(f"{url}: {error}; download or mount the data first") from error
    if remote.is_file():
        return [remote]
    if glob.escape(url) == url:
        if not (names := remote.files()):
            raise UserError(f"{url}: no such object or folder")
        return choose(remote, _visible([remote / name for name in names], url))
    if files := _visible(remote.matches(), url):
        return files
    raise UserError(f"{url}: matches no object")


def _visible(files: list[Remote], pattern: str) -> list[Remote]:
    """Lists objects as a disk would: folder by folder, and without hidden ones unless the pattern names them."""
    shown = [file for file in files if str(file).count("/.") <= pattern.count("/.")]
    return sorted(shown, key=lambda file: file.path.split("/"))


def _local_files(pattern: str, choose: _Choose[Path]) -> list[Path]:
    try:
        paths = _expand(pattern, choose)
        for path in paths:
            if not path.is_file():
                raise UserError(f"{path}: not a regular file; it may be a pipe or a broken link")
    except OSError as error:
        raise UserError(f"{pattern}: cannot be listed: {error}") from error
    return paths


def _expand(pattern: str, choose: _Choose[Path]) -> list[Path]:
    if pattern.startswith("builtin:"):
        return _builtin_files(pattern)
    expanded = os.path.expanduser(pattern)  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft.txt)
    path = Path(expanded)
    if path.is_dir():
        return choose(path, _glob_files(f"{glob.escape(str(path))}/**"))
    if path.exists(follow_symlinks=False):
        return [path]
    if index := megatron.index_of(path):
        return [index]
    looked_in = "" if path.is_absolute() else f" (from {Path.cwd()})"
    if glob.escape(expanded) == expanded:
        hint = f"; a data set on the Hub is {HUB}{pattern}" * (len(path.parts) == 2 and not path.parent.exists())
        raise UserError(f"{pattern}: no such file or folder{looked_in}{hint}")
    if files := _glob_files(expanded):
        return files
    raise UserError(f"{pattern}: matches no file{looked_in}")


def _builtin_files(name: str) -> list[Path]:
    if name not in (stdlib.TRAIN, stdlib.VALID):
        raise UserError(f"{name}: no such built-in source; choose {stdlib.TRAIN}, {stdlib.VALID} or {RANDOM}")
    if files := stdlib.stdlib_files(name):
        return files
    raise UserError(f"{name}: this Python was installed without the source of its standard library")


def _corpus_files[T: (Path, Remote)](folder: T, everything: list[T], split: str) -> list[T]:
    """Takes only corpus formats, so that a README or a download script beside the data is not trained on."""
    names = {path.name for path in everything if str(path) == str(folder / path.name)}
    if (saved := saved_datasets.saved_files(folder, names, split)) is not None:
        return saved
    files = [path for path in everything if format_of(path) in ("text", "json", "parquet") or megatron.index_of(path)]
    # Beside files of those formats, a CSV or Arrow table more often describes the corpus than belongs to it.
    if not (files := files or [path for path in everything if format_of(path)]):
        raise UserError(
            f"{folder}: holds no file ending in .txt, .jsonl, .json, .parquet, .arrow, .csv or .tsv; "
            f"name other text files with a glob, such as {folder / '**/*.md'}"
        )
    if skipped := sorted(set(map(str, everything)) - set(map(str, files))):
        more = f" and {len(skipped) - _NAMES_SHOWN:,} more" * (len(skipped) > _NAMES_SHOWN)
        _log.warning("%s: skipping %s%s; a glob reads any file", folder, ", ".join(skipped[:_NAMES_SHOWN]), more)
    return files


def _glob_files(pattern: str) -> list[Path]:
    # Unlike Path.glob, this takes absolute patterns and passes over hidden files, as a shell does.
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return sorted(path for path in matches if not path.is_dir())
