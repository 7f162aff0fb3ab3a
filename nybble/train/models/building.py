"""The model that a config describes, and what there is to say about it."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from nybble.layers import MoE, NormalizedTransformer, Transformer
from nybble.layers.linear import layers_of, linear_layers
from nybble.pallas_kernels import attention, devices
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
    """With only the types of its arrays. The layers check their arguments, and run no forward pass."""
    try:
        model = nnx.eval_shape(lambda: build_model(config, vocab_size))
    except ValueError as error:
        raise UserError(str(error)) from error
    for layer in linear_layers(model).values():
        if config.model.architecture != "ngpt" and any(each.format.bound for each in layer.recipe.quantizers):
            raise UserError(
                f"Recipe {layer.recipe.name} clips all values beyond 1, so it needs model.architecture=ngpt."
            )
    return model


def describe_backends(model: Transformer) -> dict[str, str]:
    """What will run each operation. These are the choices that the layers make when traced, so a bad one raises."""
    device, layer = devices.current(), model.blocks[0].attention
    counts = collections.Counter(
        (each.kind, each.recipe.name, each.choose_backend(model.dtype, device))
        for each in linear_layers(model).values()
    )
    choices = {f"{kind} {recipe} x{count}": backend for (kind, recipe, backend), count in counts.items()}
    call = layer.call(model.dtype)
    choices[f"attention {call.mode.name}"] = attention.choose_backend(call, device, layer.attention_backend)
    return {operation: str(backend) for operation, backend in choices.items()}


def flops_per_token(model: Transformer, seq_len: int) -> int:
    """Forward and backward. Scores outside the causal window, idle experts and recomputation do not count.

    Removed blocks do, so that a sparse run's rate compares with a dense one's.
    """
    weights = sum(layer.kernel.size for layer in linear_layers(model).values())
    for moe in layers_of(model, MoE).values():
        idle = (moe.up.kernel.size + moe.down.kernel.size) // moe.rules.experts * (moe.rules.experts - moe.rules.top_k)
        weights += moe.router.size - idle
    tied_head = model.embedding.size if model.head is None else 0
    attention_width = sum(block.attention.heads * sum(block.attention.sizes) for block in model.blocks)
    window = min(model.blocks[0].attention.options.window or seq_len, seq_len)
    mean_keys = window - window**2 / (2 * seq_len)
    return 6 * (weights + tied_head + round(mean_keys * attention_width))
