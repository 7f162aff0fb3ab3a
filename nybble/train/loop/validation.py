"""The loss on the validation data."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from nybble.train.config import Config
from nybble.train.loop.examples import Inputs, valid_batches
from nybble.train.step.dispatch import run_ahead
from nybble.train.step.program import Program, TrainState


class Validation(NamedTuple):
    loss: float
    """The mean per target, so that a short last batch weighs what it holds."""
    targets: float


def validate(
    program: Program, state: TrainState, data: Inputs, config: Config, after_batch: Callable[[], None] = lambda: None
) -> Validation:
    total = targets = 0.0
    with contextlib.closing(valid_batches(data, program.local_rows, config.validation.batches)) as batches:
        results = ((*program.eval_step(state, batch), weight) for batch, weight in batches)
        for (loss_sum, count, weight), _ in run_ahead(results, program.steps_ahead):
            total += weight * float(loss_sum)
            targets += weight * float(count)
            after_batch()
    return Validation(total / targets if targets else math.nan, targets)
