"""`nybble sample`: text from a run's newest checkpoint, or from a Hugging Face model."""

import itertools
from typing import Any

import jax
from flax import nnx

from nybble.layers.generation import generate
from nybble.train import trained
from nybble.train.config import Config
from nybble.train.data.tokenizer import load_tokenizer
from nybble.train.hugging_face.loading import load_weights
from nybble.train.model import abstract_model


def sample(source: str, overrides: list[str], prompt: str, count: int, **how: Any) -> str:
    config, weights = trained.open_model(source, overrides)
    return continue_text(config, weights, prompt, count, **how)


def continue_text(
    config: Config, weights: Any, prompt: str, count: int, temperature: float = 0.8, top_k: int = 40, seed: int = 0
) -> str:
    """`weights` are the parameters and the buffers, or None for those of `model.init_from`.

    An empty prompt starts a new document, and the text stops at the end of one.
    """
    tokenizer = load_tokenizer(config.data.tokenizer, config.data.end_token)
    model = abstract_model(config, config.model.vocab_size or tokenizer.vocab_size)
    graph, state = nnx.split(model)
    if weights is None:
        weights = [load_weights(str(config.model.init_from), model, nnx.to_pure_dict(state))]
    ids = tokenizer.encode_batch([prompt])[0].tolist()
    model = nnx.merge(graph, *jax.device_put(weights))
    key, end = jax.random.key(seed), tokenizer.end_token
    tokens = generate(model, ids or [end], count, key, temperature, top_k, tokenizer.vocab_size)
    return tokenizer.decode([*ids, *itertools.takewhile(end.__ne__, tokens)])
