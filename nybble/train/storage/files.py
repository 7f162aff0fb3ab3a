"""Local files: listing them, and writing them so that a crash cannot leave one half done."""

import os
from pathlib import Path
from typing import IO, Any


def replace_bytes(path: Path, content: bytes) -> None:
    """Give `path` this content, so that a reader finds the old or the new and never a part."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        flush_to_disk(file)
    draft.replace(path)


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def flush_to_disk(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync(paths: list[Path]) -> None:
    """Wait until these files' contents, and these folders' entries, would outlast a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def files_below(folder: Path) -> list[str]:
    """Every file in the folder and its subfolders, by its relative path."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
