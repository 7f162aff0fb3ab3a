"""Copies of a run's metrics for TensorBoard and for Weights & Biases."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tensorboardX
from tensorboardX.proto.event_pb2 import Event, SessionLog

from nybble.train.config import Config
from nybble.train.errors import UserError
from nybble.train.run_folder import RunFolder

_BINS = 32

type Values = dict[str, float | list[Any]]


class Dashboard(Protocol):
    def rewind(self, step: int) -> None:
        """The steps after this one will be written, perhaps for a second time."""

    def write(self, step: int, values: Values) -> None: ...

    def flush(self) -> None: ...

    def close(self, failed: bool) -> None: ...


@contextlib.contextmanager
def opened(config: Config, folder: RunFolder) -> Iterator[list[Dashboard]]:
    """Those that the config asks for."""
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
    def __init__(self, folder: Path) -> None:
        # The writer reads a name with a colon as a URL, unless the path is absolute.
        self._events = tensorboardX.SummaryWriter(str(folder.resolve()))

    def rewind(self, step: int) -> None:
        self._events.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step + 1)

    def write(self, step: int, values: Values) -> None:
        for name, value in values.items():
            if isinstance(value, list):
                self._events.add_histogram(name, np.ravel(value), step, bins=_BINS)
            else:
                self._events.add_scalar(name, value, step)

    def flush(self) -> None:
        self._events.flush()

    def close(self, failed: bool) -> None:
        self._events.close()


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
        """It cannot forget, so a repeated step has two points."""

    def write(self, step: int, values: Values) -> None:
        def as_logged(value: float | list[Any]) -> Any:
            return self._histogram(np.ravel(value).tolist(), num_bins=_BINS) if isinstance(value, list) else value

        self._run.log({"step": step} | {name: as_logged(value) for name, value in values.items()})

    def flush(self) -> None:
        """A process of its own does the writing, and outlives a crash of this one."""

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
