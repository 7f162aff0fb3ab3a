"""The loss on `data.valid`, during a run and for `nybble eval`."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from nybble.train import data as datasets
from nybble.train.config import Config
from nybble.train.distributed import gpus
from nybble.train.errors import UserError
from nybble.train.run import trained
from nybble.train.step.dispatch import run_ahead
from nybble.train.step.program import Program, TrainState


class Validation(NamedTuple):
    loss: float
    """The mean per target, so that a short last batch weighs what it holds."""
    targets: int


def validate(
    program: Program,
    state: TrainState,
    data: datasets.Data,
    config: Config,
    after_batch: Callable[[], None] = lambda: None,
) -> Validation:
    total, targets = 0.0, 0
    with contextlib.closing(data.valid_batches(program.local_rows)) as batches:
        results = (program.eval_step(state, batch) for batch in itertools.islice(batches, config.validation.batches))
        for (loss_sum, target_count), _ in run_ahead(results, program.steps_ahead):
            total += float(loss_sum)
            targets += int(target_count)
            after_batch()
    return Validation(total / targets if targets else math.nan, targets)


def evaluate(source: str, overrides: list[str]) -> float:
    """`source` is a run's folder, or a Hugging Face model."""
    gpus.refuse_cpu_fallback()
    config, tokenizer, weights = trained.open_model(source, overrides)
    if not config.data.valid:
        raise UserError("there is no text to evaluate on: add data.valid=... to the command")
    config = _with_batch_for_devices(config)
    data = datasets.load(config.data, seed=config.run.seed, vocab_size=config.model.vocab_size, tokenizer=tokenizer)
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
    loss, targets = validate(program, state, data, config)
    print(f"loss {loss:.4f}  perplexity {math.exp(min(loss, 700)):,.2f}  over {targets:,} tokens")
    return loss


def _with_batch_for_devices(config: Config) -> Config:
    """Rounds the batch up, since this machine may have more devices than the run had."""
    multiple = config.data.microbatches * config.mesh.batch_shards(jax.device_count())
    data = config.data.model_copy(update={"batch_size": -(-config.data.batch_size // multiple) * multiple})
    return config.model_copy(update={"data": data})
