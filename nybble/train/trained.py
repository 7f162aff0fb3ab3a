"""Reading a trained model: a run's folder, while the run may still be writing to it, or a Hugging Face model."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nybble.train.checkpoints import Checkpoints
from nybble.train.config import Config, load_config
from nybble.train.config.keys import ARCHITECTURE_DEFAULTS, KEYS, flatten
from nybble.train.errors import UserError
from nybble.train.run_folder import CHECKPOINTS, CONFIG, RECORD, read_starts

# No training text is read. A mesh that suited the run need not suit this machine.
_FOR_READING = [
    "data.train=builtin:random",
    *(f"{key}={json.dumps(field.default)}" for key, field in KEYS.items() if key.startswith("mesh.")),
]


def open_model(source: str, overrides: Sequence[str]) -> tuple[Config, list[Any] | None]:
    """Its config and, for a run, its parameters and buffers. A run has the precision that it ends in."""
    if not is_run(run := Path(source)):
        model = [f"model.init_from={json.dumps(source)}", "precision.recipe=bf16"]
        return load_config("finetune", [*model, *_FOR_READING, *overrides]), None
    saved = read_config(run)
    *_, last = saved.precision.phases(saved.run.steps).values()
    keys = "recipe", "overrides", "attention", "schedule"
    precision = [f"precision.{key}={json.dumps(getattr(last, key))}" for key in keys]
    config = read_config(run, [*_FOR_READING, *precision, *overrides])
    before, after = flatten(saved), flatten(config)
    fixed = *ARCHITECTURE_DEFAULTS, *(key for key in KEYS if key.startswith("sparsity."))
    if changed := [key for key in fixed if before[key] != after[key]]:
        raise UserError(f"the weights of {run} were trained with another {' and '.join(changed)}")
    return config, list(read_weights(run)[1:])


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def read_config(run: Path, overrides: Sequence[str] = ()) -> Config:
    if not (is_run(run) and (run / CONFIG).is_file()):
        raise UserError(f"{run} is not the folder of a run, on a disk, that has started")
    read_starts((run / RECORD).read_bytes(), run)
    # The saved keys are complete, so the model that the run started from need not still be there.
    return load_config(run / CONFIG, ["model.init_from=null", *overrides])


def read_weights(run: Path) -> tuple[int, dict[Any, Any], dict[Any, Any]]:
    """The newest checkpoint's step, parameters and buffers, in host memory."""
    if (run / CHECKPOINTS).is_dir():
        with contextlib.closing(Checkpoints(run / CHECKPOINTS, None, read_only=True)) as checkpoints:
            if steps := checkpoints.steps():
                return steps[-1], *checkpoints.weights(steps[-1])
    raise UserError(f"{run} has no checkpoint")
