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
from nybble.train.config.keys import nest
from nybble.train.config.model import ModelConfig
from nybble.train.errors import UserError
from nybble.train.hugging_face.files import Tensors, read_config
from nybble.train.hugging_face.links import Link, links
from nybble.train.hugging_face.settings import settings_of
from nybble.train.model import build_transformer


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.bfloat16, **options: Any
) -> Transformer:
    """A Hugging Face model, from the Hub or a folder, with float32 parameters. It computes in `dtype`.

    `options` are further keywords of `Transformer`, such as `recipe`.
    """
    source = os.fspath(name_or_folder)
    settings = ModelConfig.model_validate(nest(settings_of(read_config(source)))["model"])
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
    expected: dict[str, tuple[int, ...]] = {}
    for path, link in list(table.items()):
        if path[-2:] == ("mlp", "bias") and link.names[0] not in tensors.shards:
            del table[path]  # A router that had no bias starts from none.
            continue
        shape = flat[path].shape
        for expert in range(shape[0] if link.is_stacked else 1):
            names = (name.format(expert) for name in link.names)
            expected |= dict(zip(names, link.shapes(shape[link.is_stacked :]), strict=True))
    _check_names(tensors, set(expected), config)

    def read(name: str) -> np.ndarray:
        if (tensor := tensors.read(name)).shape != expected[name]:
            raise UserError(f"{source}: {name} is {list(tensor.shape)}, and this model needs {list(expected[name])}")
        return tensor

    return unflatten_dict(flat | {path: _place(link, read, flat[path]) for path, link in table.items()})


def _check_names(tensors: Tensors, expected: set[str], config: dict[str, Any]) -> None:
    if missing := sorted(expected - tensors.shards.keys()):
        raise UserError(f"{tensors.model} lacks {len(missing)} of this model's tensors, such as {missing[0]}")
    # Old files hold RoPE's frequencies, and some a copy of a tied head.
    spare = ["inv_freq", *["lm_head.weight"] * bool(config.get("tie_word_embeddings"))]
    unused = sorted(name for name in tensors.shards.keys() - expected if not name.endswith(tuple(spare)))
    extra = range(config["num_hidden_layers"], config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0))
    if others := [name for name in unused if not name.startswith(tuple(f"model.layers.{n}." for n in extra))]:
        raise UserError(f"this model has no place for {len(others)} tensors of {tensors.model}, such as {others[0]}")
    if unused:
        warnings.warn("num_nextn_predict_layers: those layers are left out. They change no logit.", stacklevel=4)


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
