"""Asks a model's layers how they divide their work over a mesh. They then run inside `shard_map`, on their shards."""

import dataclasses
import math
from collections.abc import Iterator

import jax
from flax import nnx

from nybble.framework.folding import SHARED_SCALE_ROWS
from nybble.layers.layer import Division, Layer, Path, modules_of, name_of
from nybble.layers.linear import Linear, Projection
from nybble.layers.variables import Arrays, arrays_of
from nybble.parallel.matmul.weights import Split
from nybble.parallel.mesh import Axes
from nybble.parallel.placement import Placement


def shard(model: nnx.Module, axes: Axes) -> None:
    """Tells each layer its part. No array is touched."""
    for layer, split in splits(model, axes).values():
        layer.split = dataclasses.replace(split, reduce_dtype=axes.reduce_dtype)
    for each in modules_of(model, Layer).values():
        each.shard(axes)


def splits(model: nnx.Module, axes: Axes) -> dict[Path, tuple[Projection, Split]]:
    """Every linear layer, with the split that the layer around it asks for."""
    layers = modules_of(model, Layer)
    asked = {(*path, name): split for path, layer in layers.items() for name, split in layer.splits(axes).items()}
    default = Split.by_tokens(axes)
    projections = {path: each for path, each in layers.items() if isinstance(each, Projection)}
    return {path: (each, _stored_by_inputs(each, asked.get(path, default))) for path, each in projections.items()}


def _stored_by_inputs(layer: Projection, split: Split) -> Split:
    """Has FSDP split a weight's inputs where they divide well, since XLA transposes a gradient to reduce-scatter its
    outputs."""
    multiple = (split.inputs + split.storage).size * math.lcm(SHARED_SCALE_ROWS, layer.recipe.weight_tile)
    suits = type(layer) is Linear and layer.kernel.shape[0] % multiple == 0
    return dataclasses.replace(split, storage_side=0) if suits else split


def placements(model: nnx.Module, axes: Axes) -> tuple[Arrays, Arrays]:
    """A Placement for each trained parameter, and for each buffer.

    A layer that `shard` has seen computes with the shards that it names. FSDP splits any other matrix among the
    parameters too, but that one is gathered before its module sees it.
    """
    asked = {
        (*path, name): sides
        for path, layer in modules_of(model, Layer).items()
        if layer.axes == axes
        for name, sides in layer.sharded_variables().items()
    }
    parameters = {path for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))}

    def place(keys: tuple[jax.tree_util.DictKey, ...], array: jax.Array) -> Placement:
        if (path := tuple(each.key for each in keys[1:])) in asked:
            return Placement(array.shape, asked[path], axes)
        return Placement.gathered(array.shape, axes) if path in parameters else Placement.replicated(array.shape, axes)

    return jax.tree.map_with_path(place, tuple(arrays_of(model)))


def first_fault(model: nnx.Module, axes: Axes, seq_len: int) -> str | None:
    """Why the model cannot be sharded over these axes, if it cannot."""
    layers = modules_of(model, Layer)
    for path, layer in layers.items():
        if reason := layer.unsupported(axes) or _misnamed(layer, axes):
            return f"{name_of(path) or 'The model'}: {reason}"
    return next((str(each) for each in divisions(model, axes, seq_len) if not each.is_even), None)


def divisions(model: nnx.Module, axes: Axes, seq_len: int) -> Iterator[Division]:
    """All that a mesh asks of a model's sizes."""
    for layer in modules_of(model, Layer).values():
        yield from layer.divisions(axes, seq_len)
    block_of_tokens = 1
    for path, (projection, split) in splits(model, axes).items():
        yield from projection.divisions_under(split, name_of(path))
        block_of_tokens = max(block_of_tokens, projection.recipe.blocks[2])
    yield Division("a sequence", seq_len, axes.context, axes.pieces // axes.context.size * block_of_tokens)


def _misnamed(layer: Layer, axes: Axes) -> str | None:
    for name in layer.splits(axes) if axes.tensor else ():
        if not isinstance(child := getattr(layer, name), Projection | None):
            return f"tensor parallelism needs its `{name}` to be a layers.Linear, not a {type(child).__name__}."
    return None
