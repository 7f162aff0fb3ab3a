"""The training loop."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from nybble.train.checkpoints import Checkpoints
from nybble.train.config import Config
from nybble.train.data import Batch, Data
from nybble.train.dispatch import run_ahead
from nybble.train.errors import Diverged
from nybble.train.evaluation import validation_loss
from nybble.train.metrics import MetricsLog
from nybble.train.numerics import Numerics
from nybble.train.profile import Profile
from nybble.train.progress import Progress
from nybble.train.run_folder import RunFolder
from nybble.train.step import Program, TrainState
from nybble.train.throughput import Throughput


class Records(NamedTuple):
    folder: RunFolder
    log: MetricsLog


@dataclasses.dataclass
class Loop:
    """Trains `state` to the run's last step.

    It works in stretches, from one validation, checkpoint, measurement or change of precision to the next. Within a
    stretch the host dispatches ahead of the step whose metrics it is reading, so the devices never wait; at the end of
    one they have caught up, and `state` is the state after that very step.
    """

    config: Config
    programs: dict[int, Program]
    """By the first step of each."""
    data: Data
    state: TrainState
    description: dict[str, Any]
    checkpoints: Checkpoints
    progress: Progress
    profile: Profile
    records: Records | None
    """Only the leader has them."""
    _skipped_in_a_row: int = 0

    def run(self, start: int) -> None:
        """Take every step after the first `start`."""
        with (
            contextlib.closing(self.data.train_batches(start, self._program(start + 1).local_rows)) as batches,
            Throughput(self.config.data.batch_size * self.config.data.seq_len) as throughput,
            self.profile,
        ):
            for stop in filter(self._ends_stretch, range(start + 1, self.config.run.steps + 1)):
                self.profile.prepare(start + 1)
                self._run_stretch(range(start + 1, stop + 1), batches, throughput)
                if self._saves(stop):
                    self._save(stop)
                start = stop
        self.checkpoints.finish()

    def _run_stretch(self, steps: range, batches: Iterator[Batch], throughput: Throughput) -> None:
        throughput.resume()
        program, first, measured = self._program(steps[0]), next(batches), {}
        if self._measures(steps[0]):
            measured[steps[0]] = program.numerics(self.state, first)
            throughput.resume()
        own = itertools.chain([first], itertools.islice(batches, len(steps) - 1))
        results = run_ahead(self._dispatch(program, own), program.steps_ahead)
        for step, (metrics, finished_at) in zip(steps, results, strict=True):
            throughput.count_step(finished_at)
            self._finish_step(step, metrics, measured.get(step), throughput)

    def _program(self, step: int) -> Program:
        return self.programs[max(first for first in self.programs if first <= step)]

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.config.run.steps

    def _validates(self, step: int) -> bool:
        return bool(self.config.data.valid) and self._is_due(step, self.config.validation.every)

    def _saves(self, step: int) -> bool:
        return self.config.checkpoint.enabled and self._is_due(step, self.config.checkpoint.every)

    def _measures(self, step: int) -> bool:
        return (every := self.config.log.numerics_every) is not None and self._is_due(step, every)

    def _ends_stretch(self, step: int) -> bool:
        is_next_special = step + 1 in self.programs or self._measures(step + 1) or self.profile.changes_after(step)
        return self._validates(step) or self._saves(step) or is_next_special or step == self.config.run.steps

    def _dispatch(self, program: Program, batches: Iterator[Batch]) -> Iterator[dict[str, jax.Array]]:
        for batch in batches:
            with jax.profiler.TraceAnnotation("train"):
                self.state, metrics = program.train_step(self.state, batch)
            yield metrics

    def _finish_step(
        self, step: int, metrics: dict[str, Any], numerics: Numerics | None, throughput: Throughput
    ) -> None:
        self.progress.advance(step)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if metrics["skipped"] else 0
        if metrics["skipped"]:
            self.progress.say(f"step {step} skipped: loss {metrics['loss']:g}, gradient norm {metrics['grad_norm']:g}")
        diverged = self._skipped_in_a_row >= self.config.run.max_skipped_steps

        if self._is_due(step, self.config.log.every) or self._validates(step) or numerics or diverged:
            values = {name: float(metrics[name]) for name in ("loss", "grad_norm", "lr")}
            values["tokens_per_s"] = throughput.read()
            if self._validates(step):
                values["valid_loss"] = validation_loss(self._program(step), self.state, self.data, self.config)
            others = {name: value.tolist() for name, value in metrics.items() if name not in (*values, "skipped")}
            if self.records:
                self.records.log.write(step, values | others | ({"numerics": numerics} if numerics else {}))
            self.progress.report(step, values)
            self.checkpoints.check()
        if diverged:
            raise Diverged(
                f"stopped at step {step}: the loss or the gradient was not finite in {self._skipped_in_a_row} steps "
                "in a row. Try a lower optimizer.lr, a longer optimizer.warmup_steps or a wider precision.recipe."
            )

    def _save(self, step: int) -> None:
        if self._skipped_in_a_row and step < self.config.run.steps:
            # The weights may have diverged, and saving them would push a good checkpoint out.
            self.progress.say(f"step {step} is not saved, since it was skipped")
            return
        if self.records:
            self.records.log.sync()
            self.records.folder.publish()
        self.checkpoints.save(step, self.state, self.description)
