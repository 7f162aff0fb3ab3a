"""Finds the Arrow files of Hugging Face data sets: those on the Hub, and those that `save_to_disk` wrote."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from nybble.train.data.config import HUB
from nybble.train.data.reading.corpus import open_file
from nybble.train.errors import UserError
from nybble.train.storage.remote import Remote

_SPLIT_NAMES = {"train": ("train",), "valid": ("validation", "valid", "val", "dev", "test")}
_HUB_NAME = re.compile(rf"{HUB}(?P<name>[^:]+?)(?::(?P<subset>[^:@]+))?(?:@(?P<split>[^:@/]+))?")


def hub_files(source: str, split: str) -> list[Path]:
    """Has the `datasets` library fetch `hf:NAME[:SUBSET][@SPLIT]` into its own cache."""
    if not (parts := _HUB_NAME.fullmatch(source)):
        raise UserError(f"{source}: a data set on the Hub is named as {HUB}NAME[:SUBSET][@SPLIT]")
    try:
        import datasets
    except ModuleNotFoundError as error:
        raise UserError(f"{source}: needs the datasets library; install it, or nybble's `datasets` extra") from error
    try:
        splits = datasets.load_dataset(parts["name"], parts["subset"])
    except Exception as error:  # The library's errors have no common base.
        raise UserError(f"{source}: the data set cannot be loaded: {error.__cause__ or error}") from error
    wanted = [parts["split"]] if parts["split"] else _SPLIT_NAMES[split]
    chosen = splits[_choose_split(list(map(str, splits)), wanted, source, "name one after an @")]
    if not chosen.cache_files:
        raise UserError(f"{source}: the datasets library kept this in memory; unset HF_DATASETS_IN_MEMORY_MAX_SIZE")
    return [Path(file["filename"]) for file in chosen.cache_files]


def saved_files[T: (Path, Remote)](folder: T, names: Collection[str], split: str) -> list[T] | None:
    """Returns the data files if `folder`, which holds the files `names`, is a saved data set."""
    if "dataset_dict.json" in names:
        splits = _read_list(folder / "dataset_dict.json", "splits")
        folder = folder / _choose_split(splits, _SPLIT_NAMES[split], str(folder), "name one's own folder")
    elif not {"state.json", "dataset_info.json"} <= set(names):
        return None
    return [folder / name for name in _read_list(folder / "state.json", "_data_files")]


def _choose_split(present: list[str], wanted: Collection[str], source: str, advice: str) -> str:
    if chosen := next((name for name in wanted if name in present), None):
        return chosen
    raise UserError(f"{source}: has no split {' or '.join(wanted)}, but {', '.join(present)}; {advice}")


def _read_list(path: Path | Remote, key: str) -> list[str]:
    """Reads the names of files or folders, which must lie beside `path`."""
    try:
        with open_file(path) as file:
            names = [each["filename"] if isinstance(each, dict) else each for each in json.load(file)[key]]
        if all(Path(name).name == name != ".." for name in names):
            return names
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: not as `save_to_disk` writes it: {error!r}") from error
    raise UserError(f"{path}: names a file outside its folder")
