"""The model that a config describes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from nybble.layers import NormalizedTransformer, Transformer
from nybble.layers.conversion import recipes_of
from nybble.train.config import Config
from nybble.train.config.model import GROUPED_HEADS_KEYS, ModelConfig
from nybble.train.errors import UserError


class _Keys:
    """The keys of `nnx.Rngs(key).params()`, many at a time: a GPU takes half a second to compile each lone one."""

    _AT_ONCE = 256

    def __init__(self, key: jax.Array) -> None:
        self._key, self._count = key, 0

    def params(self) -> jax.Array:
        index = self._count % self._AT_ONCE
        if index == 0:
            counts = self._count + jnp.arange(self._AT_ONCE)
            self._keys = jax.lax.optimization_barrier(jax.vmap(jax.random.fold_in, (None, 0))(self._key, counts))
        self._count += 1
        return self._keys[index]


def build_transformer(model: ModelConfig, **options: Any) -> Transformer:
    """`options` are further keywords of `Transformer`, and win."""
    moe, latent = model.moe, model.latent
    settings = model.model_dump(exclude={"init_from", "architecture", "moe", "latent"}, exclude_none=True)
    if latent.kv_rank:
        settings = {key: value for key, value in settings.items() if key not in GROUPED_HEADS_KEYS}
        settings["latent"] = latent.model_dump()
    if moe.experts:
        settings["moe"] = moe.model_dump(exclude={"dense_layers", "every"}, exclude_none=True)
    kind = NormalizedTransformer if model.architecture == "ngpt" else Transformer
    return kind(dense_layers=moe.dense_layers, moe_every=moe.every, **settings | options)


def build_model(config: Config, vocab_size: int, seed: ArrayLike | None = None) -> Transformer:
    precision = config.precision
    return build_transformer(
        config.model,
        vocab_size=vocab_size,
        sparsity=config.sparsity.pattern,
        deterministic=precision.deterministic_attention,
        recipe=precision.build(precision.recipe),
        overrides={pattern: precision.build(name) for pattern, name in precision.overrides.items()},
        backend=precision.backend,
        precision=precision.attention,
        attention_backend=precision.attention_backend,
        rngs=_Keys(jax.random.key(config.run.seed if seed is None else seed)),
    )


def abstract_model(config: Config, vocab_size: int) -> Transformer:
    return abstract(lambda: build_model(config, vocab_size))


def abstract[M: nnx.Module](build: Callable[[], M]) -> M:
    """A model with only the types of its arrays. The layers check their arguments, and run no forward pass."""
    try:
        model = nnx.eval_shape(build)
    except ValueError as error:
        raise UserError(str(error)) from error
    for recipe in recipes_of(model).values():
        if not isinstance(model, NormalizedTransformer) and any(each.format.bound for each in recipe.quantizers):
            raise UserError(f"Recipe {recipe.name} clips all values beyond 1, so it needs model.architecture=ngpt.")
    return model
