"""A config's adapters and frozen weights, and the conversions between such a model's arrays and a plain model's."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import unflatten_dict

from nybble.framework.recipes import match_overrides
from nybble.layers import Transformer
from nybble.layers.conversion import recipes_of
from nybble.layers.layer import Path, modules_of, name_of
from nybble.layers.linear import Projection, add_static_scales
from nybble.layers.linear.adapter import Adapter
from nybble.layers.linear.fine_tuning import add_adapters, freeze, merged_kernel, narrow_frozen
from nybble.layers.linear.packed import PackedKernel, encode_matrix
from nybble.layers.variables import roles
from nybble.train.config import Config
from nybble.train.config.lora import LoraConfig
from nybble.train.errors import UserError
from nybble.train.section import with_keys

type Flat = dict[Path, Any]
"""A model's arrays by their paths."""


def for_fine_tuning[M: nnx.Module](model: M, config: Config, key: jax.Array) -> M:
    """Gives a model that has just been built its static scales, and applies `lora` and `model.freeze` to it."""
    lora, precision = config.lora, config.precision
    add_static_scales(model, everywhere=precision.hold_static_scales)
    if not lora.rank and not config.model.freeze:
        return model
    if lora.rank:
        # The model's own keys are folded from small numbers.
        add_adapters(model, lora.targets, lora.rank, lora.effective_alpha, jax.random.fold_in(key, 2**31 - 1))
    freeze(model, config.model.freeze)
    layers = recipes_of(model)  # A tied head is not among them, though a pattern may name it.
    recipes = {key: precision.build(name) for key, name in precision.frozen.items() if key != "head" or key in layers}
    dtype = model.dtype if isinstance(model, Transformer) else jnp.float32
    narrow_frozen(model, match_overrides(list(layers), recipes) if layers else {}, dtype)
    return model


def plain_config(config: Config) -> Config:
    """Returns the config of the same model with no adapters and nothing frozen."""
    return with_keys(config, {"lora": LoraConfig(), "model.freeze": []})


def plain_arrays(model: nnx.Module, arrays: Flat) -> Flat:
    """Turns the host arrays of `model`, which may be abstract, into those of its `plain_config`.

    Packed kernels become float32 values, and adapters are added to them.
    """
    arrays = dict(arrays)
    for path, layer in modules_of(model, Projection).items():  # type: ignore[type-abstract]
        if layer.adapter is not None or isinstance(layer.kernel, PackedKernel):
            own = {each[len(path) :]: array for each, array in arrays.items() if each[: len(path)] == path}
            arrays[*path, "kernel"] = np.asarray(_merged_kernel(nnx.merge(nnx.graphdef(layer), unflatten_dict(own))))
            for each in own:
                if each[0] == "adapter" or each[:-1] == ("kernel",):
                    del arrays[*path, *each]
    return arrays


def convert(
    read: Callable[[Path], Flat], source: nnx.Module | None, model: nnx.Module, like: Flat, keeps: bool, origin: str
) -> Flat:
    """Fills the abstract arrays `like` of `model` from the same model under other settings for fine-tuning.

    `source` is that one, abstract, or None if it is plain, and `read` gives its arrays at or below a path. Its adapters
    are taken over if the model `keeps` them, and are otherwise merged. The host holds one layer at a time.
    """
    ours, packed = modules_of(model, Projection), modules_of(model, PackedKernel)  # type: ignore[type-abstract]
    theirs = modules_of(source, Projection) if source else {}  # type: ignore[type-abstract]
    adapters, parameters, arrays = modules_of(model, Adapter), roles(model), dict(like)

    def plain(path: Path) -> np.ndarray | None:
        if path[-1] != "kernel" or (layer := theirs.get(path[:-1])) is None:
            return read(path).get(path)
        own, layer = {each[len(path) - 1 :]: array for each, array in read(path[:-1]).items()}, nnx.clone(layer)
        if keeps:
            own, layer.adapter = {each: array for each, array in own.items() if each[0] != "adapter"}, nnx.data(None)
        elif (
            layer.adapter
            and isinstance(layer.kernel, PackedKernel)
            and (ours[path[:-1]].recipe.matmuls or path in packed)
        ):
            raise UserError(
                f"the adapters of {origin} are far smaller than the steps between its quantised weights, so merging "
                "and quantising them would round them away; keep its lora settings, or set precision.recipe=bf16 and "
                "precision.frozen=bf16"
            )
        return plain_arrays(layer, own)["kernel",]

    for path in dict.fromkeys(path[:-1] if path[:-1] in packed else path for path in like):
        if path[:-1] in adapters and not keeps:
            continue
        shape, values = (packed if path in packed else like)[path].shape, plain(path)
        if values is None and path not in parameters and path not in packed:
            continue
        if values is None or values.shape != shape:
            raise UserError(f"{origin} has no {name_of(path)} of this model's shape, {list(shape)}")
        if path in packed:
            stack = values if packed[path].is_stacked else values[None]
            amax = read(held).get(held) if (held := (*path[:-1], "amax", "weight")) in like else None
            arrays |= pack_like(like, path, packed[path], lambda _, expert, stack=stack: stack[expert], amax)
        else:
            arrays[path] = place_like(like[path], values.__getitem__)
    return arrays


def pack_like(
    like: Flat, path: Path, kernel: PackedKernel, read: Callable[..., np.ndarray], amax: np.ndarray | None = None
) -> Flat:
    """Returns the arrays of the packed kernel at `path`, placed as those in `like` are.

    `read(shape, expert)` gives the values of one expert's kernel, or of a dense one for expert 0. Each is quantised
    whole on a local device, so the codes do not depend on the mesh. `amax` is the layer's static scale for its weight.
    """
    stacked = kernel.is_stacked
    matrices = (read(kernel.shape[stacked:], expert) for expert in range(kernel.shape[0] if stacked else 1))
    held = np.ravel(amax) if amax is not None and np.all(amax > 0) else itertools.repeat(None)
    encoded = [
        jax.device_get(encode_matrix(each, kernel.format, kernel.dtype, largest))
        for each, largest in zip(matrices, held, strict=False)
    ]
    whole = jax.tree.map(lambda *each: np.stack(each), *encoded) if stacked else encoded[0]
    return {(*path, name): place_like(like[*path, name], array.__getitem__) for name, array in whole.items()}


def place_like(like: jax.Array | jax.ShapeDtypeStruct, piece: Callable[[tuple[slice, ...]], np.ndarray]) -> jax.Array:
    """Returns an array with the shape, the type and the sharding of `like`. `piece` gives the values at an index."""

    def shard(index: Any) -> np.ndarray:
        return np.asarray(piece(index)).astype(like.dtype)

    if not isinstance(like.sharding, jax.NamedSharding) or not isinstance(like.sharding.mesh, jax.sharding.Mesh):
        return jnp.asarray(shard((slice(None),) * like.ndim))
    return jax.make_array_from_callback(like.shape, like.sharding, shard)


_merged_kernel = jax.jit(merged_kernel)
