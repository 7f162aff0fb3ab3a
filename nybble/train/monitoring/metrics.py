"""`metrics.jsonl`, and the dashboards that get a copy of it."""

import collections
import json
import math
import mmap
import operator
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from flax.traverse_util import flatten_dict

from nybble.train.errors import UserError
from nybble.train.monitoring.dashboards import Dashboard
from nybble.train.storage.files import flush_to_disk

_BACKLOG = 1000
"""Rows that may be unwritten before the run waits."""


class MetricsLog:
    """Appends one row a logged step, from the step after `start`. Close it.

    A thread does the writing, since a disk that is taking a checkpoint can hold up a row for longer than a step lasts.
    """

    def __init__(self, path: Path, start: int, dashboards: Sequence[Dashboard] = ()) -> None:
        self._path, self._dashboards = path, dashboards
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="metrics")
        self._pending: collections.deque[Future[None]] = collections.deque()
        path.touch()
        self.rewind(start)

    def rewind(self, step: int) -> None:
        """Forget the steps beyond this one, which the run will now repeat."""
        self._wait()
        with self._path.open("r+b") as file:
            file.truncate(_end_of_step(file, step))
        for dashboard in self._dashboards:
            dashboard.rewind(step)

    def write(self, step: int, values: dict[str, Any]) -> None:
        """Add a row of floats, lists of counts and such rows. JSON has no NaN or infinity, so those become null.

        Raises what an earlier row has met.
        """
        self._wait(may_remain=_BACKLOG)
        earlier = self._pending[-1] if self._pending else None
        self._pending.append(self._writer.submit(self._append, step, _without_non_finite(values), earlier))

    def sync(self) -> None:
        """Put the rows on disk, as they must be before a checkpoint makes their steps final."""
        self._wait()
        with self._path.open("a") as file:
            flush_to_disk(file)

    def close(self) -> None:
        self._writer.shutdown()
        self._wait()

    def _wait(self, may_remain: int = 0) -> None:
        while self._pending and (len(self._pending) > may_remain or self._pending[0].done()):
            self._pending.popleft().result()

    def _append(self, step: int, row: dict[str, Any], earlier: Future[None] | None) -> None:
        if earlier:
            earlier.result()  # A row that a full disk tore must stay the last.
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps({"step": step} | row), file=file)
        finite = {name: value for name, value in flatten_dict(row, sep="/").items() if value is not None}
        for dashboard in self._dashboards:
            dashboard.write(step, finite)


def read_rows(content: bytes, origin: object) -> list[dict[str, Any]]:
    # What follows the last newline is empty, or a row that a crash tore.
    *lines, _ = content.split(b"\n")
    rows = {number: _row(line) for number, line in enumerate(lines, start=1) if line.strip()}
    if broken := [number for number, row in rows.items() if row is None]:
        raise UserError(f"{origin}, line {broken[0]}: not a row of metrics; mend or delete the line")
    return list(filter(None, rows.values()))


def _end_of_step(file: BinaryIO, step: int) -> int:
    """Where the rows up to that step end. Damaged lines after them, such as a power cut leaves, are not counted.

    It reads backwards, so a long run resumes as quickly as a short one.
    """
    if not os.fstat(file.fileno()).st_size:
        return 0
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            if (row := _row(content[start:end])) is not None and row["step"] <= step:
                break
            end = start
    return end


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        operator.index((row := json.loads(line))["step"])
    except (ValueError, KeyError, TypeError):
        return None
    return row


def _without_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_non_finite(each) for name, each in value.items()}
    return value if isinstance(value, list) or math.isfinite(value) else None
