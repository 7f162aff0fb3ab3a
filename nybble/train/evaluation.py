"""The loss on `data.valid`, during a run and for `nybble eval`."""

import contextlib
import itertools
import math
from collections.abc import Callable

import jax

from nybble.train import data as datasets
from nybble.train import trained
from nybble.train.config import Config
from nybble.train.dispatch import run_ahead
from nybble.train.errors import UserError
from nybble.train.step import Program, TrainState


def validation_loss(
    program: Program,
    state: TrainState,
    data: datasets.Data,
    config: Config,
    after_batch: Callable[[], None] = lambda: None,
) -> float:
    """The mean loss per target, so that a short last batch weighs what it holds."""
    total = targets = 0.0
    with contextlib.closing(data.valid_batches(program.local_rows)) as batches:
        results = (program.eval_step(state, batch) for batch in itertools.islice(batches, config.validation.batches))
        for (loss_sum, target_count), _ in run_ahead(results, program.steps_ahead):
            total += float(loss_sum)
            targets += float(target_count)
            after_batch()
    return total / targets if targets else math.nan


def evaluate(source: str, overrides: list[str]) -> float:
    """`source` is a run's folder, or a Hugging Face model."""
    config, weights = trained.open_model(source, overrides)
    if not config.data.valid:
        raise UserError("there is no text to evaluate on: add data.valid=... to the command")
    data = datasets.load(config.data, seed=config.run.seed, vocab_size=config.model.vocab_size)
    program = Program(config, data.vocab_size)
    print(*(f"{operation}: {backend}" for operation, backend in program.backends.items()), sep="\n", flush=True)
    if weights is not None:
        wanted = program.abstract_state
        shardings = jax.tree.map(lambda like: like.sharding, [wanted.parameters, wanted.buffers])
        parameters, buffers = jax.device_put(weights, shardings)
        state = wanted._replace(parameters=parameters, buffers=buffers)
    elif program.abstract_state.buffers:
        state = program.initial_state()
    else:  # No optimizer takes room.
        state = program.with_pretrained_weights(program.abstract_state)
    loss = validation_loss(program, state, data, config)
    print(f"loss {loss:.4f}  perplexity {math.exp(min(loss, 700)):,.2f}")
    return loss
