"""The folder that an export goes to, which ends up with a whole model or with none."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import safetensors

from nybble.train.errors import UserError
from nybble.train.hugging_face.files import CONFIG
from nybble.train.storage.files import sync

_DRAFT = ".nybble-export-"


@contextlib.contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """Gives a hidden folder to write to, whose files become those of `out` if the block ends without an error.

    The draft lies on the same file system as `out`, so a place that cannot be written is refused before the block.
    """
    try:
        target = Path(os.path.realpath(out))
        home = next(folder for folder in (target, *target.parents) if os.path.lexists(folder))
        if home == target and not _is_empty_folder(target):
            raise UserError(f"{out} exists and is not an empty folder")
        with tempfile.TemporaryDirectory(dir=home, prefix=_DRAFT) as private:
            (draft := Path(private, "model")).mkdir()  # Unlike the temporary folder, this one follows the umask.
            yield draft
            sync([*draft.iterdir(), draft])
            if home == target:
                _move_files(draft, target)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(target)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from error
    except safetensors.SafetensorError as error:
        raise UserError(f"cannot write {out}: {error}") from error


def _is_empty_folder(folder: Path) -> bool:
    """A new file system has `lost+found`, and an export that was killed leaves its draft."""
    return folder.is_dir() and all(each.name.startswith((_DRAFT, "lost+found")) for each in folder.iterdir())


def _move_files(draft: Path, target: Path) -> None:
    """An existing folder is kept, since it may be a mount point or a working directory."""
    if not _is_empty_folder(target):
        raise UserError(f"something else wrote to {target} during the export")
    with contextlib.ExitStack() as undo:
        # Nothing loads a model that has no config.json, so that file comes last.
        for file in sorted(draft.iterdir(), key=lambda file: file.name == CONFIG):
            undo.callback(file.rename(target / file.name).rename, file)
        undo.pop_all()
