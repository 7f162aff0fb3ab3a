"""A user's own model, under the config's recipes and its settings for memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from nybble.framework.recipes import covers
from nybble.layers import SelfAttention, Transformer
from nybble.layers.conversion import convert, recipes_of
from nybble.layers.layer import modules_of
from nybble.train.config import Config
from nybble.train.errors import UserError
from nybble.train.section import Section

_MEMORY_KEYS = "scan", "remat", "loss_chunk"


def build_user_model(make: Callable[[nnx.Rngs], nnx.Module], config: Config, seed: ArrayLike) -> nnx.Module:
    # The trainer shards the model itself, so partitioning metadata needs no mesh of the user's.
    with nnx.use_eager_sharding(False):
        model = make(nnx.Rngs(jax.random.key(seed)))
    if not isinstance(model, nnx.Module):
        raise UserError(f"`model` must map an nnx.Rngs to an nnx.Module, but it gave a {type(model).__name__}")
    model = _with_recipes(nnx.clone(model), config)
    model.train()
    for layer in modules_of(model, SelfAttention).values():
        _set_attention(layer, config)
    for key, value in _changed(config.model, *_MEMORY_KEYS).items():
        if not isinstance(model, Transformer):
            raise UserError(f"model.{key} applies to a layers.Transformer, and this model is a {type(model).__name__}")
        setattr(model, key, value)
    if config.model.init_from and not isinstance(model, Transformer):
        raise UserError("model.init_from loads into a layers.Transformer; load other weights in your `model` function")
    return model


def _with_recipes(model: nnx.Module, config: Config) -> nnx.Module:
    """`precision.recipe` goes to every linear layer that is not yet quantised, but a Transformer's head."""
    precision, scope = config.precision, "blocks" if isinstance(model, Transformer) else "*"
    present = dict(sorted(recipes_of(model).items()))  # A pattern covers what lies within it, and a later one wins.
    patterns = {
        path: own if own.matmuls else precision.build(precision.recipe)
        for path, own in present.items()
        if covers(scope, path)
    }
    if not precision.overrides and not any(recipe.matmuls for recipe in patterns.values()):
        if precision.build(precision.recipe).matmuls:
            raise UserError(
                f"the model has no linear layer that recipe {precision.recipe} can apply to; set precision.recipe=bf16"
            )
        return model
    for pattern, name in precision.overrides.items():
        patterns.pop(pattern, None)
        patterns[pattern] = precision.build(name)
    return convert(model, "bf16", only=(), overrides=patterns, backend=precision.backend, verbose=False)


def _set_attention(layer: SelfAttention, config: Config) -> None:
    changed = _changed(config.precision, "attention", "attention_backend", "deterministic_attention")
    layer.attention_backend = changed.get("attention_backend", layer.attention_backend)
    layer.options = dataclasses.replace(
        layer.options,
        precision=changed.get("attention", layer.options.precision),
        deterministic=changed.get("deterministic_attention", layer.options.deterministic),
    )


def _changed(section: Section, *keys: str) -> dict[str, Any]:
    """The keys that are not at their defaults, and so win over what the model was built with."""
    return {key: value for key in keys if (value := getattr(section, key)) != type(section).model_fields[key].default}
