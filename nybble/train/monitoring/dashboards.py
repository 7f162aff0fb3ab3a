"""Copies of a run's metrics for TensorBoard and for Weights & Biases."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import histogram, scalar

from nybble.train.config import Config
from nybble.train.errors import UserError
from nybble.train.run.run_folder import RunFolder

_BINS = 32

type Values = dict[str, float | list[Any]]


class Dashboard(Protocol):
    def rewind(self, step: int) -> None:
        """Prepares for the steps after this one to be written, perhaps for a second time."""

    def write(self, step: int, values: Values) -> None: ...

    def close(self, failed: bool) -> None: ...


@contextlib.contextmanager
def opened(config: Config, folder: RunFolder) -> Iterator[list[Dashboard]]:
    """Opens the dashboards that the config asks for."""
    dashboards: list[Dashboard] = []
    failed = True
    try:
        if config.log.tensorboard:
            dashboards.append(TensorBoard(folder.tensorboard))
        if config.log.wandb_project:
            dashboards.append(WeightsAndBiases(config, folder))
        yield dashboards
        failed = False
    finally:
        for dashboard in dashboards:
            dashboard.close(failed)


class TensorBoard:
    """Writes in the caller's thread. tensorboardX's own would die of a full disk, and leave the caller waiting."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        # The writer reads a name with a colon as a URL, unless the path is absolute.
        self._writer = EventsWriter(str(folder.resolve() / "events"))

    def rewind(self, step: int) -> None:
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: Values) -> None:
        summary = Summary()
        for name, value in values.items():
            summary.MergeFrom(
                histogram(name, np.ravel(value), _BINS) if isinstance(value, list) else scalar(name, value)
            )
        self._write(step, summary=summary)

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class WeightsAndBiases:
    """The library takes its account, its server and its mode from its own `WANDB_` variables."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("log.wandb_project needs wandb; install it, or nybble's `wandb` extra") from error
        self._histogram = wandb.Histogram
        try:
            self._run = wandb.init(
                project=config.log.wandb_project,
                id=folder.run_id,
                name=folder.location.name,
                config=config.model_dump(mode="json"),
                dir=folder.path if folder.location == folder.path else None,
                resume="allow",
                allow_val_change=True,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise UserError(f"Weights & Biases: {error}\nWANDB_MODE=offline logs without a connection.") from error
        # Its own step counter cannot go back, as ours does when a run resumes.
        self._run.define_metric("*", step_metric="step")

    def rewind(self, step: int) -> None:
        """Does nothing: Weights & Biases cannot delete rows, so a repeated step has two points."""

    def write(self, step: int, values: Values) -> None:
        def as_logged(value: float | list[Any]) -> Any:
            return self._histogram(np.ravel(value).tolist(), num_bins=_BINS) if isinstance(value, list) else value

        self._run.log({"step": step} | {name: as_logged(value) for name, value in values.items()})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
