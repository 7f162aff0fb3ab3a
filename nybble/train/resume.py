"""What may change between a checkpoint and the run that resumes from it."""

import json
from pathlib import Path
from typing import Any

from nybble.train.config import Config
from nybble.train.config.keys import FREE_MODEL_KEYS, flatten
from nybble.train.errors import UserError
from nybble.train.storage import Remote


def describe(config: Config, fingerprint: Any) -> dict[str, Any]:
    """The run as a checkpoint records it."""
    return json.loads(json.dumps({"config": flatten(config), "data": fingerprint}))


def check_changes(saved: dict[str, Any], current: dict[str, Any], folder: Path | Remote) -> list[str]:
    """Return the changes that a run can go on with, and raise for those that would make it another run."""
    allowed: list[str] = []
    refused: list[str] = []
    for key, value in current["config"].items():
        # A key that the checkpoint lacks came with a later version, whose default keeps the old behaviour.
        if (before := saved["config"].get(key, value)) != value:
            # The `data` keys are free, since a corpus may move: the fingerprint compares what batch n holds.
            fixed = (key.startswith("model.") and key not in FREE_MODEL_KEYS) or key == "optimizer.name"
            (refused if fixed else allowed).append(_change(key, before, value))
    refused += _differences("the data's", saved["data"], current["data"])
    if refused:
        raise UserError(
            f"{folder} holds a run with another model, another optimizer or other data:\n"
            + "".join(f"- {change}\n" for change in refused)
            + "Undo that to resume it, or choose another run.dir to start afresh."
        )
    return allowed


def _differences(name: str, before: Any, after: Any) -> list[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        parts = [(f"{name} {key}", before.get(key), after.get(key)) for key in before | after]
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        parts = [(f"{name}[{index}]", *pair) for index, pair in enumerate(zip(before, after, strict=True))]
    else:
        return [] if before == after else [_change(name, before, after)]
    return [difference for part in parts for difference in _differences(*part)]


def _change(name: str, before: Any, after: Any) -> str:
    return f"{name} was {json.dumps(before, ensure_ascii=False)} and is now {json.dumps(after, ensure_ascii=False)}"
