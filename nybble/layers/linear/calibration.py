"""Sets a model's static scales from what its linear layers see: once before training, and again after each update."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from nybble.framework import floats
from nybble.framework.recipes import Recipe
from nybble.layers.layer import Layer, Path, collect, modules_of, name_of
from nybble.layers.linear import Projection, add_static_scales, linear_layers
from nybble.layers.linear.static_scales import StaticScale
from nybble.layers.transformer.stack import Found
from nybble.layers.variables import Arrays
from nybble.pallas_kernels.seeds import Amax

_MEASURING = Recipe("calibration", static_scales=True)


def calibrate[M: nnx.Module](model: M, call: Callable[[M], object]) -> None:
    """Gives static scales to the layers whose recipe has them, and fits those to the weights and to `call(model)`.

    That call runs with nothing quantised. Calibrating again, on other data or after some training, moves the scales by
    powers of two, and only where they no longer suit.
    """
    add_static_scales(model)
    _, found = collect(for_calibration(model), call)
    if unseen := [path for path, layer in _tracking(model).items() if path not in found]:
        raise ValueError(
            f"Calibration measured no input of {name_of(unseen[0])}. The call must run every layer that has static "
            "scales, and must run experts on arrays that are not sharded."
        )
    update_static_scales(model, found)


def for_calibration[M: nnx.Module](model: M) -> M:
    """Returns a copy in evaluation, whose layers with static scales report their inputs and quantise nothing."""
    copy = nnx.clone(model, variables=False)
    copy.eval()
    for layer in linear_layers(copy).values():
        if layer.has_static_scales:
            layer.recipe, layer.backend = _MEASURING, "auto"
    return copy


def update_static_scales(model: nnx.Module, found: Found) -> None:
    """Moves each scale as far as the weights, and the inputs that the layers reported in `found`, require."""
    for path, layer in _tracking(model).items():
        assert layer.amax is not None
        if path in found:
            layer.amax.follow_input(found[path])
        kernel = layer.kernel[...]
        layer.amax.follow_weight(floats.largest_magnitude(kernel, tuple(range(layer.is_stacked, kernel.ndim))))
    for parent in modules_of(model, Layer).values():
        fused = [getattr(parent, name) for name in parent.fused_when_served]
        weights = [each.amax.weight for each in fused if getattr(each, "amax", None) and each.stored_bits != 4]
        for weight in weights:
            weight[...] = functools.reduce(jnp.maximum, (each[...] for each in weights))


def scale_paths(model: nnx.Module) -> list[Path]:
    """Returns the paths of the static scales that the model's present recipes use."""
    return [(*path, "amax", name) for path in _tracking(model) for name in Amax._fields]


def with_own_scales(model: nnx.Module, buffers: Arrays) -> Arrays:
    """Fits buffers that were stored under other recipes to the model. Scales that they lack are not calibrated."""
    own, stored = flatten_dict(nnx.to_pure_dict(nnx.state(model, StaticScale))), flatten_dict(buffers)
    kept = {path: array for path, array in stored.items() if path in own or not is_scale(path)}
    return unflatten_dict({path: np.zeros(like.shape, like.dtype) for path, like in own.items()} | kept)


def is_scale(path: Path) -> bool:
    return path[-2:-1] == ("amax",) and path[-1] in Amax._fields


def drop_uncalibrated(model: nnx.Module) -> None:
    """Has the layers whose static scales were never calibrated measure their operands instead."""
    for layer in linear_layers(model).values():
        if layer.amax is not None and not np.all(np.isfinite(np.hstack(layer.amax.values()))):
            layer.amax = nnx.data(None)


def _tracking(model: nnx.Module) -> dict[Path, Projection]:
    layers = modules_of(model, Projection)  # type: ignore[type-abstract]
    return {path: layer for path, layer in layers.items() if layer.has_static_scales}
