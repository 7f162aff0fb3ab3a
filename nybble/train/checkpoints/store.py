"""What a place must do to hold checkpoints."""

import re
from collections.abc import Callable, Mapping
from typing import Protocol

import tensorstore as ts

from nybble.train.checkpoints.record import Record

STEP = re.compile(r"0|[1-9][0-9]*")
"""The name of a checkpoint's folder."""


class Store(Protocol):
    """A folder of checkpoints. A save or a deletion that is cut short leaves an unfinished one, which is never read.

    Only process 0 deletes and moves.
    """

    def steps(self) -> list[int]:
        """The steps of the whole checkpoints, oldest first."""

    def open(self, step: int) -> ts.KvStore:
        """The files of one checkpoint."""

    def claim(self) -> None:
        """Get ready to write. Every process calls this once, after process 0 has locked the run's folder."""

    def start_saving(self, step: int, state: object, record: Record, files: Mapping[str, bytes]) -> Callable[[], None]:
        """Copy the state off the devices, and return a function that completes the save, for another thread to call.

        When that function returns in process 0, the checkpoint is whole and would outlast the machine.
        """

    def delete(self, step: int) -> None: ...

    def delete_unfinished(self) -> None: ...

    def exists(self, name: str) -> bool: ...

    def move(self, step: int, name: str) -> None: ...

    def close(self) -> None: ...
