"""Local files: listing them, and writing them so that a crash cannot leave one half done."""

import os
from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    """Give `path` this content, so that a reader finds the old or the new and never a part."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def files_below(folder: Path) -> list[str]:
    """Every file in the folder and its subfolders, by its relative path."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
