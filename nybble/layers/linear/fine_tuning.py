"""Changes a built model for fine-tuning: gives it adapters, freezes parameters, and narrows what is frozen."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nybble.framework.recipes import Recipe, covers, matching
from nybble.layers.delta_net import GatedDeltaNet
from nybble.layers.layer import layers_of, name_of
from nybble.layers.linear import Linear, Projection, linear_layers
from nybble.layers.linear.adapter import Adapter
from nybble.layers.linear.packed import PackedKernel, storage_format
from nybble.layers.moe import ExpertProjection
from nybble.layers.transformer import Transformer
from nybble.layers.variables import is_trained

_PEFT_TARGETS = {
    "all-linear": "*",
    **{f"{part}_proj": f"*/qkv/{part}" for part in "qkv"},
    "o_proj": "*/attention/out",
    "in_proj_qkvz": "*/qkvz",
    "in_proj_qkv": "*/qkvz/qkv",
    "in_proj_z": "*/qkvz/z",
    "out_proj": "*/attention/out",
    "gate_proj": "*/up/gate",
    "up_proj": "*/up/value",
    "down_proj": "*/down",
}


def add_adapters(model: nnx.Module, targets: Sequence[str], rank: int, alpha: float, key: jax.Array) -> None:
    """Freezes every parameter, and gives an adapter to each linear layer, or part of one, that `targets` match.

    Of a Transformer, only the blocks' layers are candidates.
    """
    scope = "blocks" if isinstance(model, Transformer) else "*"
    layers = {name: layer for name, layer in linear_layers(model).items() if covers(scope, name)}
    if not layers:
        raise ValueError("Adapters need a model with a layers.Linear or a layers.MoE, and this one has none.")
    parts = {name: [f"{name}/{part}" for part in layer.part_names] or [name] for name, layer in layers.items()}
    every = [part for names in parts.values() for part in names]
    # Attention and Gated DeltaNet both end in an `out`, for which PEFT has two names.
    out_proj = [f"{name}/out" for name in layers_of(model, GatedDeltaNet)]
    candidates = {"o_proj": [part for part in every if part not in out_proj], "out_proj": out_proj}
    chosen = set[str]()
    for target in targets:
        if target == "out_proj" and not out_proj:
            raise ValueError("In lora.targets, out_proj names a layer of Gated DeltaNet, and this model has none.")
        chosen |= _matching("lora.targets", [_PEFT_TARGETS.get(target, target)], candidates.get(target, every), "layer")
    freeze(model, ["*"])
    for (name, layer), own_key in zip(layers.items(), jax.random.split(key, len(layers)), strict=True):
        if indices := [index for index, part in enumerate(parts[name]) if part in chosen]:
            widths = layer.fused if layer.part_names else (1,)
            adapter = Adapter(
                layer.kernel.shape, widths, indices, rank=rank, alpha=alpha, is_stacked=layer.is_stacked, key=own_key
            )
            layer.adapter = nnx.data(adapter)


def freeze(model: nnx.Module, patterns: Sequence[str]) -> None:
    """Freezes the parameters whose paths, such as `blocks/0/mlp/down/kernel`, match a pattern or lie below a match."""
    parameters = {name_of(path): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}
    for name in _matching("model.freeze", patterns, list(parameters), "parameter"):
        parameters[name].set_metadata(frozen=True)


def narrow_frozen(model: nnx.Module, recipes: Mapping[str, Recipe], dtype: DTypeLike) -> None:
    """Stores each frozen kernel in the weight format of its entry in `recipes`, or else in `dtype`.

    A Transformer's embedding and head are never quantised. A subclass of a linear layer keeps its float32 kernel.
    """
    for name, layer in linear_layers(model).items():
        if not layer.is_frozen:
            continue
        if layer.kind not in (Linear.kind, ExpertProjection.kind):
            raise ValueError(f"{name} is sparse, and pruning would change its kernel, so that cannot be frozen.")
        if type(layer) in (Linear, ExpertProjection):
            _narrow(layer, None if layer.pads_outputs else recipes.get(name), getattr(layer, "dtype", None) or dtype)
    if isinstance(model, Transformer) and not is_trained((), model.embedding):
        model.embedding.set_value(model.embedding[...].astype(dtype))


def merged_kernel(layer: Projection) -> jax.Array:
    """Returns, in float32, the whole kernel that an unsharded layer stands for, with its adapter added."""
    kernel = layer.kernel.values() if isinstance(layer.kernel, PackedKernel) else layer.kernel[...].astype(jnp.float32)
    if layer.adapter is None:
        return kernel
    return kernel + jnp.matmul(*layer.adapter.factors(jnp.float32), precision="highest").reshape(kernel.shape)


def _narrow(layer: Projection, recipe: Recipe | None, dtype: DTypeLike) -> None:
    if recipe and (format := storage_format(recipe)):
        layer.kernel = PackedKernel(layer.kernel[...], format, dtype, layer.is_stacked)  # type: ignore[assignment]
    else:
        layer.kernel.set_value(layer.kernel[...].astype(dtype))


def _matching(key: str, patterns: Sequence[str], names: list[str], kind: str) -> set[str]:
    try:
        return {name for pattern in patterns for name in matching(pattern, names, kind)}
    except ValueError as error:
        raise ValueError(str(error).replace("The override", f"In {key}, the pattern")) from error
