"""Real text that needs no download: the top-level modules of the interpreter's standard library."""

import sys
import sysconfig
import zlib
from pathlib import Path

TRAIN = "builtin:stdlib-train"
VALID = "builtin:stdlib-valid"

_ONE_VALID_IN = 32


def stdlib_files(source: str) -> list[Path]:
    """Lists the files of `TRAIN` or `VALID`, by name."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    # The list of names leaves out what an installation adds, such as sitecustomize and the build's settings.
    return [path for path in modules if path.stem in sys.stdlib_module_names and _source_of(path) == source]


def _source_of(path: Path) -> str:
    # A hash of the name keeps a module on its side of the split when Python adds or removes others.
    return VALID if zlib.crc32(path.name.encode()) % _ONE_VALID_IN == 0 else TRAIN
