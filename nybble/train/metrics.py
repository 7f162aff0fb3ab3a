"""`metrics.jsonl` and its copy for TensorBoard."""

import json
import math
import operator
import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorboardX
from flax.traverse_util import flatten_dict

from nybble.train.errors import UserError
from nybble.train.files import replace_text


class MetricsLog:
    """Appends one row a logged step, after forgetting the steps beyond `start`, which the run will now repeat."""

    def __init__(self, path: Path, tensorboard_folder: Path | None, start: int) -> None:
        if path.exists():
            rows = read_rows(path.read_bytes(), path)
            replace_text(path, "".join(f"{json.dumps(row)}\n" for row in rows if row["step"] <= start))
        self._file = path.open("a", encoding="utf-8")
        self._events = None
        if tensorboard_folder is not None:
            # The writer reads a name with a colon as a URL, unless the path is absolute.
            self._events = tensorboardX.SummaryWriter(str(tensorboard_folder.resolve()), purge_step=start + 1)

    def write(self, step: int, values: dict[str, Any]) -> None:
        """Add a row of floats, lists of counts and such rows. JSON has no NaN or infinity, so those become null."""
        row = _without_non_finite(values)
        print(json.dumps({"step": step} | row), file=self._file, flush=True)
        if self._events is not None:
            for name, value in flatten_dict(row, sep="/").items():
                if isinstance(value, list):
                    self._events.add_histogram(name, np.ravel(value), step, bins=32)
                elif value is not None:
                    self._events.add_scalar(name, value, step)

    def sync(self) -> None:
        """Put the rows on disk, as they must be before a checkpoint makes their steps final."""
        os.fsync(self._file.fileno())
        if self._events is not None:
            self._events.flush()

    def close(self) -> None:
        self._file.close()
        if self._events is not None:
            self._events.close()


def read_rows(content: bytes, origin: object) -> list[dict[str, Any]]:
    # What follows the last newline is empty, or a row that a crash tore.
    *lines, _ = content.decode(errors="replace").split("\n")
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                rows.append(row := json.loads(line))
                operator.index(row["step"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{origin}, line {number}: not a row of metrics; mend or delete the line") from error
    return rows


def _without_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_non_finite(each) for name, each in value.items()}
    return value if isinstance(value, list) or math.isfinite(value) else None
