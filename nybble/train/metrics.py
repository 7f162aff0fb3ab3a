"""`metrics.jsonl`, and the dashboards that get a copy of it."""

import json
import math
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from nybble.train.dashboards import Dashboard
from nybble.train.errors import UserError
from nybble.train.files import replace_text


class MetricsLog:
    """Appends one row a logged step, from the step after `start`."""

    def __init__(self, path: Path, start: int, dashboards: Sequence[Dashboard] = ()) -> None:
        self._path, self._dashboards = path, dashboards
        path.touch()
        self.rewind(start)

    def rewind(self, step: int) -> None:
        """Forget the steps beyond this one, which the run will now repeat."""
        rows = read_rows(self._path.read_bytes(), self._path)
        replace_text(self._path, "".join(f"{json.dumps(row)}\n" for row in rows if row["step"] <= step))
        for dashboard in self._dashboards:
            dashboard.rewind(step)

    def write(self, step: int, values: dict[str, Any]) -> None:
        """Add a row of floats, lists of counts and such rows. JSON has no NaN or infinity, so those become null."""
        row = _without_non_finite(values)
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps({"step": step} | row), file=file)
        finite = {name: value for name, value in flatten_dict(row, sep="/").items() if value is not None}
        for dashboard in self._dashboards:
            dashboard.write(step, finite)

    def sync(self) -> None:
        """Put the rows on disk, as they must be before a checkpoint makes their steps final."""
        with self._path.open("a") as file:
            os.fsync(file.fileno())
        for dashboard in self._dashboards:
            dashboard.flush()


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
