"""Choosing a recipe for each layer by its path, such as `blocks/3/mlp/down`."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from nybble.framework.recipes import Recipe, get_recipe


def match_overrides(paths: Sequence[str], overrides: Mapping[str, str | Recipe]) -> dict[str, Recipe]:
    """The recipe of each path that some pattern matches; a later pattern wins.

    A pattern is a shell glob that also covers everything below what it matches. A negative index counts from the end,
    as in `blocks/-1`. A pattern that matches nothing is an error.
    """
    chosen: dict[str, Recipe] = {}
    for pattern, recipe in overrides.items():
        glob = _resolve_negative_index(pattern.strip("/"), paths)
        matches = [path for path in paths if covers(glob, path)]
        if not matches:
            examples = ", ".join(paths if len(paths) <= 5 else [*paths[:4], "...", paths[-1]])
            raise ValueError(f"The override {pattern!r} matches no layer. The paths are {examples}.")
        chosen |= dict.fromkeys(matches, get_recipe(recipe))
    return chosen


def covers(glob: str, path: str) -> bool:
    return fnmatch.fnmatchcase(path, glob) or fnmatch.fnmatchcase(path, f"{glob}/*")


def _resolve_negative_index(pattern: str, paths: Sequence[str]) -> str:
    parts = pattern.split("/")
    for depth, part in enumerate(parts):
        if re.fullmatch(r"-\d+", part):
            parent = "/".join(parts[:depth]) or "*"
            siblings = [path.split("/")[depth : depth + 1] for path in paths if covers(parent, path)]
            count = max((int(name) + 1 for names in siblings for name in names if name.isdigit()), default=0)
            parts[depth] = str(count + int(part))
    return "/".join(parts)
