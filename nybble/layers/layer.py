"""The base class through which a module tells the trainer, the planner and generation about itself.

None of those looks inside a module. Each walks the model, and asks every `Layer` that it finds. A plain `nnx.Module`
may stand anywhere among them: it gets its whole weights, and whichever tokens its device has.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from nybble.layers.operations import Operation
from nybble.parallel.axis import Axis
from nybble.parallel.matmul.weights import Split
from nybble.parallel.mesh import ONE_DEVICE, Axes

type Path = tuple[Hashable, ...]
"""The attributes and indices that lead from a model to a module or a variable."""

type Statistics = Any
"""A tree of arrays of a layer's own choosing. Each array is a sum over tokens, so that those of microbatches and
devices add up. If it has a `loss` and `tokens`, training adds that loss, divided by the batch's tokens, to its own."""


class Division(NamedTuple):
    """A size that a mesh axis must divide, leaving each device a multiple of `block`."""

    what: str
    size: int
    axis: Axis
    block: int = 1

    @property
    def is_even(self) -> bool:
        return not self.axis or self.size % (self.axis.size * self.block) == 0

    def __str__(self) -> str:
        blocks = f", each with whole blocks of {self.block}" if self.block > 1 else ""
        return f"The mesh cannot divide {self.what}, {self.size}, among {self.axis.size} devices{blocks}."


class Reported(nnx.Variable):
    """The statistics that a layer has reported. A layer has one only while a caller is collecting them."""


class TokenMask(nnx.Variable):
    """False for padding. It reaches a layer whose caller does not pass it on."""


class Layer(nnx.Module):
    """A module that describes its own sharding, cost, cache and after-update work. Every part has a default.

    On a mesh, a layer runs inside `shard_map`. Its input is one device's share of the batch and, under context or
    tensor parallelism, of each sequence. Each method speaks of the layer's own work, and not of that of the layers
    within it.
    """

    tensor_parallel: ClassVar[Mapping[str, Literal["column", "row"]]] = {}
    """Which of its attributes are linear layers that the tensor axis splits, as in Megatron. A `column` layer gathers
    the sequence and gives a share of the features, and a `row` layer undoes both. Others keep all their features."""

    splits_sequences: ClassVar[bool] = False
    """Whether a layer that mixes tokens, in the place of a block or of its attention, is right when its device has
    only a part of each sequence. Context and tensor parallelism are refused otherwise."""

    has_statistics: bool = False
    """Whether the forward pass calls `report`."""

    fused_when_served: ClassVar[tuple[str, ...]] = ()
    """Which of its attributes are linear layers that a server makes one of, and so must share their static scales."""

    forward_order: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Its attributes, in named groups and in the order in which they run, for naming the source of a NaN. By default
    the layer is named as a whole."""

    axes: Axes = ONE_DEVICE
    """The mesh that it runs on."""

    def splits(self, axes: Axes) -> dict[str, Split]:
        """How the mesh splits its linear layers, by attribute. Any that is left out is sharded by FSDP alone."""
        kinds = {"column": Split.by_columns(axes), "row": Split.by_rows(axes)}
        return {name: kinds[kind] for name, kind in self.tensor_parallel.items()}

    def shard(self, axes: Axes) -> None:
        """Prepares the layer to run on the mesh. It must not touch any array."""
        self.axes = axes

    def sharded_variables(self) -> dict[str, tuple[Axis, ...]]:
        """For each of its variables of which it computes with a shard, the axis that splits each dimension."""
        return {}

    def unsupported(self, axes: Axes) -> str | None:
        """Why it cannot run on the mesh, if it cannot for another reason than its sizes."""
        return None

    def divisions(self, axes: Axes, seq_len: int) -> Iterable[Division]:
        """The sizes that the mesh must divide, apart from those of its linear layers."""
        return ()

    def operations(self) -> Iterable[Operation]:
        """Its work for each token, from which the planner and the MFU are computed. It has been sharded."""
        return ()

    def start_cache(self, batch: int, length: int, dtype: DTypeLike) -> None:
        """Has later calls go on from the tokens of earlier ones, up to `length` in all, by keeping `nnx.Cache`s."""

    def after_update(self, statistics: Statistics | None) -> None:
        """Changes its own variables after the optimizer has. `statistics` are those that it reported in the step."""

    def report(self, statistics: Statistics) -> None:
        """Adds to this step's statistics. It does nothing unless a caller is collecting them."""
        if (reported := getattr(self, "reported", None)) is not None:
            earlier = reported.get_value()
            reported.set_value(statistics if earlier is None else jax.tree.map(jnp.add, earlier, statistics))


class HasMode(Layer):
    """A layer that follows Flax's `eval()`, `train()` and `nnx.view`. It starts in training.

    The two differ wherever training lets one token affect another.
    """

    def __init__(self) -> None:
        self.deterministic = False

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by `nnx.view`.

        Args:
            deterministic: Whether the module is in evaluation.
        """
        if deterministic is not None:
            self.deterministic = deterministic


def call_with[R](module: Callable[..., R], x: object, **optional: object) -> R:
    """Calls a module on `x`, and on those of the `optional` arguments that it has a parameter for.

    Parameters that it requires under other names take the arguments in order.
    """
    if isinstance(module, nnx.Sequential):  # It would pass every argument to its first layer.
        return module(x)
    parameters = list(inspect.signature(module).parameters.values())[1:]
    required = [
        each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    if not set(required) <= set(optional):
        return module(x, *list(optional.values())[: len(required)])
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    names = optional if takes_any else {each.name for each in parameters}
    return module(x, **{name: value for name, value in optional.items() if name in names})


def modules_of[T](model: nnx.Module, kind: type[T] | tuple[type[T], ...]) -> dict[Path, T]:
    """Every module of a kind in `model`, itself included, by its path."""
    return {path: module for path, module in nnx.iter_modules(model) if isinstance(module, kind)}


def layers_of[T](model: nnx.Module, kind: type[T] | tuple[type[T], ...]) -> dict[str, T]:
    """Every module of a kind in `model` by its name, such as `blocks/0/mlp/down`."""
    return {name_of(path): module for path, module in modules_of(model, kind).items()}


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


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
    """Returns the sum of the losses that the layers reported."""
    return sum(each.loss for each in found.values() if hasattr(each, "loss"))


def _reporters(module: nnx.Module) -> dict[Path, Layer]:
    return {path: layer for path, layer in modules_of(module, Layer).items() if layer.has_statistics}
