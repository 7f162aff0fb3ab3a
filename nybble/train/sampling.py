"""`nybble sample`: text from a run's checkpoint, or from a Hugging Face model."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
from flax import nnx

from nybble.layers import Transformer
from nybble.layers.linear.calibration import drop_uncalibrated, with_own_scales
from nybble.layers.transformer.generation import generate
from nybble.layers.variables import random_state
from nybble.train.config import Config
from nybble.train.data.tokenizer import Tokenizer
from nybble.train.distributed import gpus
from nybble.train.errors import UserError
from nybble.train.hugging_face.loading import load_model
from nybble.train.models.building import abstract_model, build_model
from nybble.train.run import trained


class Sampling(NamedTuple):
    """How many tokens to add at most, and how each is drawn."""

    tokens: int
    temperature: float = 0.8
    top_k: int = 40
    seed: int = 0


def sample(source: str, overrides: list[str], prompt: str, sampling: Sampling) -> str:
    """The prompt and its continuation."""
    gpus.refuse_cpu_fallback()
    return continue_text(*trained.open_model(source, overrides), prompt, sampling)


def chat(source: str, overrides: list[str], prompt: str, system: str | None, sampling: Sampling) -> str:
    """The assistant's answer to a user's message, which is laid out by the chat template."""
    if not prompt:
        raise UserError("--chat needs the user's message: add --prompt")
    gpus.refuse_cpu_fallback()
    config, tokenizer, weights = trained.open_model(source, overrides)
    messages = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": prompt}]
    ids = tokenizer.encode_chat(messages)
    return tokenizer.decode(_generate(config, tokenizer, weights, ids, tokenizer.stop_tokens, sampling))


def continue_text(config: Config, tokenizer: Tokenizer, weights: Any, prompt: str, sampling: Sampling) -> str:
    """`weights` are the parameters and the buffers, or None for those of `model.init_from`.

    An empty prompt starts a new document, and the text stops at the end of one.
    """
    ids, end = tokenizer.encode_prompt(prompt), tokenizer.end_token
    text = [*ids, *_generate(config, tokenizer, weights, ids or [end], [end], sampling)]
    return tokenizer.decode(text[1:] if text[:1] == [tokenizer.start_token] else text)


def restored_model(config: Config, tokenizer: Tokenizer, weights: Any) -> Transformer:
    """Returns the model on one device, in evaluation. `weights` are as for `continue_text`."""
    vocab_size = config.model.vocab_size or tokenizer.vocab_size
    if weights is None:
        model = load_model(str(config.model.init_from), lambda: build_model(config, vocab_size))
    else:
        model = abstract_model(config, vocab_size)
        arrays = jax.device_put((weights[0], with_own_scales(model, weights[1])))
        model = nnx.merge(nnx.graphdef(model), *arrays, random_state(model, None))
    drop_uncalibrated(model)
    model.eval()
    return model


def _generate(
    config: Config, tokenizer: Tokenizer, weights: Any, ids: list[int], stops: Collection[int], sampling: Sampling
) -> list[int]:
    model = restored_model(config, tokenizer, weights)
    key = jax.random.key(sampling.seed)
    tokenizer.check_within(vocab_size := min(tokenizer.vocab_size, model.vocab_size), max(ids))
    tokens = generate(model, ids, sampling.tokens, key, sampling.temperature, sampling.top_k, vocab_size)
    return list(itertools.takewhile(lambda token: token not in stops, tokens))
