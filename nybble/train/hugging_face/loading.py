"""Loads a pretrained model's weights into a Transformer's arrays, on whichever devices hold those."""

import functools
import os
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from nybble.layers import Transformer
from nybble.layers.attention.rope import Rope
from nybble.layers.layer import Path, modules_of
from nybble.layers.linear import Projection, add_static_scales, linear_layers
from nybble.layers.linear.packed import PackedKernel
from nybble.layers.variables import Arrays
from nybble.train.config.keys import nest
from nybble.train.config.model import ModelConfig
from nybble.train.errors import UserError
from nybble.train.hugging_face.files import read_config
from nybble.train.hugging_face.quantized import ServedTensors, check_quantization, has_served_precision
from nybble.train.hugging_face.schemes import OWN_RECIPES, Scheme, kernel_path
from nybble.train.hugging_face.settings import family_of, prediction_layers, settings_of
from nybble.train.models.building import abstract, build_transformer
from nybble.train.models.families.settings import Json, Settings
from nybble.train.models.fine_tuning import Flat, pack_like, place_like
from nybble.train.models.links import Link, Links, check_links


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, dtype: DTypeLike = jnp.bfloat16, **options: Any
) -> Transformer:
    """A Hugging Face model, from the Hub or a folder, with float32 parameters. It computes in `dtype`.

    `options` are further keywords of `Transformer`, such as `recipe`. Without that one, a quantised model computes as
    it does when it is served.
    """
    source = os.fspath(name_or_folder)
    settings, schemes = _model_config(read_config(source)), _schemes(source)
    if schemes and "recipe" not in options:
        served = {name: scheme.recipe for name, scheme in schemes.items() if scheme}
        given = options.get("overrides") or {}
        options["overrides"] = {name: recipe for name, recipe in served.items() if name not in given} | dict(given)

    def build() -> Transformer:
        model = build_transformer(settings, dtype=dtype, rngs=nnx.Rngs(0), **options)
        for name, layer in linear_layers(model).items():
            if (scheme := schemes.get(name)) and scheme.recipe.static_scales and scheme.recipe == layer.recipe:
                add_static_scales(layer)
        return model

    return load_model(source, build)


def pretrained_settings(source: str) -> Settings:
    """The config keys that a model's files set. Those of a quantised one include the precision that it is served in."""
    settings = settings_of(read_config(source))
    if not (schemes := _schemes(source)):
        return settings
    recipes = {name: scheme.recipe_name if scheme else "bf16" for name, scheme in schemes.items()}
    usual = statistics.mode([recipe for recipe in recipes.values() if recipe != "bf16"] or ["bf16"])
    head = recipes.pop("head", "bf16")
    overrides = {name: recipe for name, recipe in recipes.items() if recipe != usual}
    overrides |= {} if head == "bf16" else {"head": head}
    own = {name: recipe for name, recipe in OWN_RECIPES.items() if name in (usual, *overrides.values())}
    settings |= {"precision.recipe": usual, "precision.overrides": overrides}
    return settings | ({"precision.recipes": own} if own else {})


def load_model(source: str, build: Callable[[], Transformer]) -> Transformer:
    """The model that `build` makes, with the weights of `source`. Its own initial weights are never computed."""
    graph, state = nnx.split(model := nnx.eval_shape(build))
    arrays = flatten_dict(load_weights(source, model, nnx.to_pure_dict(state)))
    if absent := [path for path, array in arrays.items() if isinstance(array, jax.ShapeDtypeStruct)]:
        arrays |= _initial(build, absent)
    return nnx.merge(graph, unflatten_dict(arrays))


def load_weights(source: str, model: Transformer, state: Arrays) -> Arrays:
    """`state`, with the pretrained arrays in place of its own. Those may be abstract, and their sharding is kept.

    The host holds one array at a time, and of experts only those of its own devices.
    """
    flat, packed = flatten_dict(state), modules_of(model, PackedKernel)
    links, read, scales = _open(source, model, flat)
    flat |= {path: place_like(flat[path], array.__getitem__) for path, array in scales.items()}
    for path, link in links.items():
        if path in packed:
            amax = scales.get((*path[:-1], "amax", "weight"))
            flat |= pack_like(flat, path, packed[path], functools.partial(link.join, read), amax)
        else:
            flat[path] = _place(link, read, flat[path])
    return unflatten_dict(flat)


def array_reader(source: str, build: Callable[[], Transformer]) -> Callable[[Path], np.ndarray]:
    """Returns a function that reads any one array of `load_model`'s result into host memory, in the files' type."""
    flat = flatten_dict(nnx.to_pure_dict(nnx.state(model := abstract(build), nnx.Not(nnx.RngState))))
    links, read, others = _open(source, model, flat)
    if absent := [path for path in flat if path not in links and path not in others]:
        others |= jax.device_get(_initial(build, absent))

    def array(path: Path) -> np.ndarray:
        if (link := links.get(path)) is None:
            return others[path]
        shape = flat[path].shape
        return (
            np.stack([link.join(read, shape[1:], n) for n in range(shape[0])])
            if link.is_stacked
            else link.join(read, shape)
        )

    return array


def _schemes(source: str) -> dict[str, Scheme | None]:
    """Returns the scheme of each linear layer by its name, or nothing if the model is not quantised."""
    check_quantization(config := read_config(source))
    if not has_served_precision(config):
        return {}
    model = abstract(lambda: build_transformer(_model_config(config), rngs=nnx.Rngs(0)))
    schemes = ServedTensors(source, model).schemes
    return {name: schemes.get(kernel_path(name)) for name in linear_layers(model)}


def _open(
    source: str, model: Transformer, flat: Flat
) -> tuple[Links, Callable[[str], np.ndarray], dict[Path, np.ndarray]]:
    """Checks the files against the model, whose arrays are `flat`.

    Returns the links, a function that reads a tensor, and those of the model's static scales that the files give.
    """
    config, tensors = read_config(source), ServedTensors(source, model)
    family = family_of(config)
    table, head = dict(tensors.links), family.head_tensor
    check_links(table, model, source)
    packed = modules_of(model, PackedKernel)
    is_embedding_stored = table["embedding",].names[0] in tensors.names
    if family.with_defaults(config).get("tie_word_embeddings") and not is_embedding_stored and head in tensors.names:
        table["embedding",] = Link((head,), is_kernel=False)
    expected: dict[str, tuple[int, ...]] = {}
    for path, link in table.items():
        shape = (packed if path in packed else flat)[path].shape
        for expert in range(shape[0] if link.is_stacked else 1):
            names = (name.format(expert) for name in link.names)
            expected |= dict(zip(names, link.shapes(shape[link.is_stacked :]), strict=True))
    if missing := sorted(expected.keys() - tensors.names):
        raise UserError(f"{source} lacks {len(missing)} of this model's tensors, such as {missing[0]}")
    _check_unused(tensors, tensors.names - expected.keys(), table, model, config)

    def read(name: str) -> np.ndarray:
        if (tensor := tensors.read(name)).shape != expected[name]:
            raise UserError(f"{source}: {name} is {list(tensor.shape)}, and this model needs {list(expected[name])}")
        return tensor

    scales = {
        (*path, "amax", operand): amax
        for path, layer in modules_of(model, Projection).items()  # type: ignore[type-abstract]
        if layer.amax is not None
        for operand, amax in tensors.static_scales((*path, "kernel"), layer.recipe).items()
    }
    return table, read, scales


def _initial(build: Callable[[], Transformer], paths: list[Path]) -> dict[Path, jax.Array]:
    """State that the files do not hold starts as in a new model. Compiling leaves out all the other arrays."""
    return dict(zip(paths, jax.jit(lambda: _select(build(), paths))(), strict=True))


def _select(model: nnx.Module, paths: list[Path]) -> list[jax.Array]:
    arrays = flatten_dict(nnx.to_pure_dict(nnx.state(model)))
    return [arrays[path] for path in paths]


def _check_unused(tensors: ServedTensors, unused: set[str], table: Links, model: Transformer, config: Json) -> None:
    """Refuses each tensor that the model has no place for, unless leaving it out changes no logit."""
    family = family_of(config)
    head, embedding = family.head_tensor, table["embedding",].names[0]
    skipped = [prefix for prefix in family.skipped_tensors if any(name.startswith(prefix) for name in unused)]
    unused = {name for name in unused if not name.startswith(family.skipped_tensors)}
    if frequencies := {name for name in unused if name.endswith(".inv_freq")}:
        _check_frequencies(tensors, frequencies, config)
    if head in unused and not np.array_equal(tensors.read(head), tensors.read(embedding)):
        raise UserError(
            f"{tensors.source}: the embeddings are to be tied, but {head} differs from {embedding}; "
            "set model.tie_embeddings=false to load both, as transformers would"
        )
    zeros = {name for name in unused & family.placeholders(model, config).keys() if not tensors.read(name).any()}
    predicting = {name for name in unused if name.startswith(prediction_layers(config))}
    cache = {name for name in unused if config.get("quantization_config") and name.endswith((".k_scale", ".v_scale"))}
    if others := sorted(unused - frequencies - zeros - predicting - cache - {head}):
        raise UserError(f"this model has no place for {len(others)} tensors of {tensors.source}, such as {others[0]}")
    if skipped:
        listed = " and ".join(f"{prefix}*" for prefix in skipped)
        warnings.warn(f"The tensors {listed} are left out. They change no logit of a text.", stacklevel=4)
    if cache:
        warnings.warn("This model quantises its keys and values when served. Here they stay unquantised.", stacklevel=4)
    if predicting:
        warnings.warn("num_nextn_predict_layers: those layers are left out. They change no logit.", stacklevel=4)


def _check_frequencies(tensors: ServedTensors, names: set[str], config: Json) -> None:
    """Old files hold RoPE's frequencies, scaled or not, and often rounded to 16 bits."""
    settings = _model_config(config)
    size = (
        settings.latent.rope_dim if settings.latent.kv_rank else settings.head_dim or settings.width // settings.heads
    )
    size = int(size * settings.rotary_fraction)
    ropes = Rope(settings.rope_base), Rope(settings.rope_base, **settings.rope_scaling.model_dump())
    for name in sorted(names):
        stored = tensors.read(name).astype(np.float32)
        is_near = functools.partial(np.allclose, stored, rtol=2**-7, atol=2**-24)
        if stored.shape != (size // 2,) or not any(is_near(rope.frequencies(size // 2)) for rope in ropes):
            raise UserError(
                f"{tensors.source}: {name} holds other frequencies than config.json's rope_theta of "
                f"{settings.rope_base:g} gives; correct whichever of the two is wrong, or remove the tensor"
            )


def _model_config(config: Json) -> ModelConfig:
    return ModelConfig.model_validate(nest(settings_of(config))["model"])


def _place(link: Link, read: Callable[[str], np.ndarray], like: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    """The array that `link` describes, with the shape, the type and the sharding of `like`."""

    @functools.cache
    def joined(experts: range | None) -> np.ndarray:
        if experts is None:
            return link.join(read, like.shape)
        return np.stack([link.join(read, like.shape[1:], expert) for expert in experts])

    def piece(index: tuple[slice, ...]) -> np.ndarray:
        experts, within = (
            (range(like.shape[0])[index[0]], (slice(None), *index[1:])) if link.is_stacked else (None, index)
        )
        return joined(experts)[within]

    return place_like(like, piece)
