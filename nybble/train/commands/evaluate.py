"""`nybble eval`: the loss of a run or of a Hugging Face model on `data.valid`."""

import math

import jax

from nybble.train import data as datasets
from nybble.train.config import Config
from nybble.train.distributed import gpus
from nybble.train.errors import UserError
from nybble.train.loop.validation import validate
from nybble.train.run import trained
from nybble.train.step.program import Program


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
    print(f"loss {loss:.4f}  perplexity {math.exp(min(loss, 700)):,.2f}  over {targets:,.0f} tokens")
    return loss


def _with_batch_for_devices(config: Config) -> Config:
    """Rounds the batch up, since this machine may have more devices than the run had."""
    multiple = config.data.microbatches * config.mesh.batch_shards(jax.device_count())
    data = config.data.model_copy(update={"batch_size": -(-config.data.batch_size // multiple) * multiple})
    return config.model_copy(update={"data": data})
