"""Collecting what a model's layers report in a forward pass, however deep they lie and whoever calls them."""

from collections.abc import Callable

import jax
from flax import nnx
from jax.typing import ArrayLike

from nybble.layers.layer import Layer, Path, Reported, Statistics, modules_of


class TokenMask(nnx.Variable):
    """False for padding. It reaches a layer whose caller does not pass it on."""


def collect[M: nnx.Module, R](
    module: M, call: Callable[[M], R], mask: ArrayLike | None = None
) -> tuple[R, dict[Path, Statistics]]:
    """Returns `call(module)`, and the statistics that the layers within it reported, by their paths.

    The call is made on a copy that shares the module's variables. A caller further out that is collecting too gets the
    same statistics. `mask` is false for the padding among the tokens that those layers will be given.
    """
    if not _reporters(module):
        return call(module), {}
    copy = nnx.clone(module, variables=False)
    reported = {path: Reported(None) for path in _reporters(copy)}
    for path, layer in _reporters(copy).items():
        layer.reported = nnx.data(reported[path])  # type: ignore[attr-defined]
        if mask is not None:
            layer.token_mask = nnx.data(TokenMask(mask))  # type: ignore[attr-defined]
    result = call(copy)
    found = {path: value for path, each in reported.items() if (value := each.get_value()) is not None}
    pass_on(module, found)
    return result, found


def pass_on(module: nnx.Module, found: dict[Path, Statistics]) -> None:
    """Reports to the module's own layers what was collected from a copy of it."""
    layers = _reporters(module) if found else {}
    for path, statistics in found.items():
        layers[path].report(statistics)


def token_mask(layer: Layer) -> jax.Array | None:
    """The mask that was given to `collect`, if any, for the tokens that this device has between linear layers."""
    given: TokenMask | None = getattr(layer, "token_mask", None)
    return None if given is None else layer.axes.tensor.local_slice(given[...], 1)


def lacks_token_mask(module: nnx.Module) -> bool:
    """Whether it has a layer that reports statistics and has not been given a mask."""
    return not all(hasattr(layer, "token_mask") for layer in _reporters(module).values())


def auxiliary_loss(found: dict[Path, Statistics]) -> jax.Array | int:
    """Summed over tokens and layers."""
    return sum(each.loss for each in found.values() if hasattr(each, "loss"))


def _reporters(module: nnx.Module) -> dict[Path, Layer]:
    return {path: layer for path, layer in modules_of(module, Layer).items() if layer.has_statistics}
