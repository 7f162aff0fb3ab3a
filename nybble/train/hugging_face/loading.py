"""A pretrained model's weights, into a Transformer's arrays wherever those lie."""

import functools
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from nybble.layers import Transformer
from nybble.layers.rope import Rope
from nybble.train.config.keys import nest
from nybble.train.config.model import ModelConfig
from nybble.train.errors import UserError
from nybble.train.hugging_face.files import Tensors, read_config
from nybble.train.hugging_face.links import Link, is_router_bias, links, placeholders
from nybble.train.hugging_face.settings import Json, prediction_layers, settings_of, with_defaults
from nybble.train.models.building import build_transformer

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.bfloat16, **options: Any
) -> Transformer:
    """A Hugging Face model, from the Hub or a folder, with float32 parameters. It computes in `dtype`.

    `options` are further keywords of `Transformer`, such as `recipe`.
    """
    source = os.fspath(name_or_folder)
    settings = _model_config(read_config(source))
    model = nnx.eval_shape(lambda: build_transformer(settings, dtype=dtype, rngs=nnx.Rngs(0), **options))
    graph, state = nnx.split(model)
    return nnx.merge(graph, load_weights(source, model, nnx.to_pure_dict(state)))


def load_weights(source: str, model: Transformer, state: dict[str, Any]) -> dict[str, Any]:
    """`state`, with the pretrained arrays in place of those that it has. They may be types, and keep any sharding.

    The host holds one array at a time, and of experts only those of its own devices.
    """
    config, tensors, flat = read_config(source), Tensors(source), flatten_dict(state)
    table = links(model, config)
    if unknown := [path for path in flatten_dict(nnx.to_pure_dict(nnx.state(model, nnx.Param))) if path not in table]:
        raise UserError(f"{source} has nothing for the parameter {'/'.join(map(str, unknown[0]))}")
    if config["model_type"] != "deepseek_v3":  # A router that is given a bias only now starts from zeros.
        table = {path: link for path, link in table.items() if not is_router_bias(path)}
    if with_defaults(config)["tie_word_embeddings"] and _EMBEDDING not in tensors.shards and _HEAD in tensors.shards:
        table["embedding",] = Link((_HEAD,), is_kernel=False)
    expected: dict[str, tuple[int, ...]] = {}
    for path, link in table.items():
        shape = flat[path].shape
        for expert in range(shape[0] if link.is_stacked else 1):
            names = (name.format(expert) for name in link.names)
            expected |= dict(zip(names, link.shapes(shape[link.is_stacked :]), strict=True))
    if missing := sorted(expected.keys() - tensors.shards.keys()):
        raise UserError(f"{source} lacks {len(missing)} of this model's tensors, such as {missing[0]}")
    _check_unused(tensors, tensors.shards.keys() - expected.keys(), model, config)

    def read(name: str) -> np.ndarray:
        if (tensor := tensors.read(name)).shape != expected[name]:
            raise UserError(f"{source}: {name} is {list(tensor.shape)}, and this model needs {list(expected[name])}")
        return tensor

    return unflatten_dict(flat | {path: _place(link, read, flat[path]) for path, link in table.items()})


def _check_unused(tensors: Tensors, unused: set[str], model: Transformer, config: Json) -> None:
    """Refuses each tensor that the model has no place for, unless leaving it out changes no logit."""
    if frequencies := {name for name in unused if name.endswith(".inv_freq")}:
        _check_frequencies(tensors, frequencies, config)
    if _HEAD in unused and not np.array_equal(tensors.read(_HEAD), tensors.read(_EMBEDDING)):
        raise UserError(
            f"{tensors.model}: the embeddings are to be tied, but {_HEAD} differs from {_EMBEDDING}; "
            "set model.tie_embeddings=false to load both, as transformers would"
        )
    zeros = {name for name in unused & placeholders(model, config).keys() if not tensors.read(name).any()}
    predicting = {name for name in unused if name.startswith(prediction_layers(config))}
    if others := sorted(unused - frequencies - zeros - predicting - {_HEAD}):
        raise UserError(f"this model has no place for {len(others)} tensors of {tensors.model}, such as {others[0]}")
    if predicting:
        warnings.warn("num_nextn_predict_layers: those layers are left out. They change no logit.", stacklevel=4)


def _check_frequencies(tensors: Tensors, names: set[str], config: Json) -> None:
    """Old files hold RoPE's frequencies, scaled or not, and often rounded to 16 bits."""
    settings = _model_config(config)
    size = (
        settings.latent.rope_dim if settings.latent.kv_rank else settings.head_dim or settings.width // settings.heads
    )
    ropes = Rope(settings.rope_base), Rope(settings.rope_base, **settings.rope_scaling.model_dump())
    for name in sorted(names):
        stored = tensors.read(name).astype(np.float32)
        is_near = functools.partial(np.allclose, stored, rtol=2**-7, atol=2**-24)
        if stored.shape != (size // 2,) or not any(is_near(rope.frequencies(size // 2)) for rope in ropes):
            raise UserError(
                f"{tensors.model}: {name} holds other frequencies than config.json's rope_theta of "
                f"{settings.rope_base:g} gives; correct whichever of the two is wrong, or remove the tensor"
            )


def _model_config(config: Json) -> ModelConfig:
    return ModelConfig.model_validate(nest(settings_of(config))["model"])


def _place(link: Link, read: Any, like: Any) -> jax.Array:
    @functools.cache
    def joined(experts: range | None) -> np.ndarray:
        if experts is None:
            return link.join(read, like.shape)
        return np.stack([link.join(read, like.shape[1:], expert) for expert in experts])

    def piece(index: Any) -> np.ndarray:
        experts, within = (
            (range(like.shape[0])[index[0]], (slice(None), *index[1:])) if link.is_stacked else (None, index)
        )
        return joined(experts)[within].astype(like.dtype)

    if not isinstance(like.sharding, jax.NamedSharding) or not isinstance(like.sharding.mesh, jax.sharding.Mesh):
        return jnp.asarray(piece((slice(None),) * like.ndim))
    return jax.make_array_from_callback(like.shape, like.sharding, piece)
