"""How a Transformer's layers divide their work over a mesh. The layers then run inside `shard_map`, on their pieces."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from nybble.layers.latent_attention import LatentAttention
from nybble.layers.linear import Projection, layers_of, linear_layers
from nybble.layers.mlp import MLP
from nybble.layers.moe import MoE
from nybble.layers.sparse import TwoFourLinear
from nybble.layers.transformer import Block, Transformer
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.context import options_for
from nybble.parallel.mesh import Axes
from nybble.parallel.placement import Placement
from nybble.parallel.weights import Split


def shard(model: Transformer, axes: Axes) -> None:
    """Tells each layer its part. No parameter is touched."""
    model.axes = axes
    for layer, split in splits(model, axes):
        layer.split = split
    for block in model.blocks:
        block.attention.axes = axes
        block.attention.options = options_for(block.attention.options, axes)
        if isinstance(block.mlp, MoE):
            block.mlp.axes = axes


def splits(model: Transformer, axes: Axes) -> Iterator[tuple[Projection, Split]]:
    for block in model.blocks:
        yield from block_splits(block, axes)
    if model.head is not None:
        yield model.head, Split.by_columns(axes)


def block_splits(block: Block, axes: Axes) -> Iterator[tuple[Projection, Split]]:
    """Megatron's pairs: the first product is split by columns and the second by rows. FSDP splits the other side."""
    columns, attention, mlp = Split.by_columns(axes), block.attention, block.mlp
    rows = Split(columns.tokens, inputs=axes.tensor, storage=axes.fsdp, storage_side=1)
    if isinstance(attention, LatentAttention):
        narrow = Split(axes.tokens, storage=axes.fsdp)
        yield from ((layer, narrow) for layer in (attention.q_down, attention.kv_down) if layer is not None)
        yield from ((layer, columns) for layer in (attention.q_up, attention.kv_up))
    else:
        yield attention.qkv, columns
    yield attention.out, rows
    if isinstance(mlp, MoE):
        # What is left of the axes that hold the dense weights in pieces does so for the experts.
        storage = axes.fsdp + axes.tensor - axes.expert - axes.expert_tensor
        of_experts: dict[str, Any] = {"tokens": axes.tokens, "storage": storage, "experts": axes.expert}
        yield mlp.up, Split(outputs=axes.expert_tensor, **of_experts)
        yield mlp.down, Split(inputs=axes.expert_tensor, storage_side=1, **of_experts)
    if (dense := mlp if isinstance(mlp, MLP) else mlp.shared) is not None:
        yield from ((dense.up, columns), (dense.down, rows))


def placements(model: Transformer) -> tuple[Any, Any]:
    """For a model that `shard` has seen, nested dicts of a Placement for each parameter, and for each other array."""
    sides = {f"{path}/kernel": layer.sides(layer.split) for path, layer in linear_layers(model).items()}
    sides |= {f"{path}/mask": sides[f"{path}/kernel"] for path in layers_of(model, TwoFourLinear)}
    sides["embedding"] = model.axes.tensor, model.axes.fsdp

    def place(path: Any, array: jax.Array) -> Placement:
        name = jax.tree_util.keystr(path[1:], simple=True, separator="/")
        return Placement(array.shape, sides.get(name, (NO_AXIS,) * array.ndim), model.axes)

    return jax.tree.map_with_path(place, tuple(map(nnx.to_pure_dict, nnx.state(model, nnx.Param, ...))))


class Division(NamedTuple):
    """A size that an axis must divide, into multiples of `block`."""

    what: str
    size: int
    axis: Axis
    block: int = 1

    @property
    def is_even(self) -> bool:
        return not self.axis or self.size % (self.axis.size * self.block) == 0


def divisions(model: Transformer, axes: Axes, seq_len: int) -> Iterator[Division]:
    """All that a mesh asks of a model's sizes. A vocabulary is padded, unless the head has scale blocks."""
    attention, paths = model.blocks[0].attention, {id(layer): path for path, layer in linear_layers(model).items()}
    yield Division("the key-value heads", attention.kv_heads, axes.tensor)
    yield Division("the heads", attention.heads, axes.tensor if axes.ring else axes.sequence)
    yield Division("the width", model.embedding.shape[1], axes.fsdp)
    yield Division("a row", seq_len, axes.sequence)
    along_tokens = [attention.block_of_tokens if axes.ring else 1]
    for layer, split in splits(model, axes):
        path, (fprop, dgrad, wgrad) = paths[id(layer)], layer.recipe.blocks
        k, n = layer.kernel.shape[layer.is_stacked], layer.kernel.shape[-1]
        along_tokens.append(wgrad)
        if layer.is_stacked:
            yield Division("the experts", layer.kernel.shape[0], split.experts)
        yield Division(f"the inputs of {path}", k, split.inputs, max(fprop, layer.block))
        if layer is not model.head or dgrad > 1:
            yield Division(f"the outputs of {path}", n, split.outputs, max(dgrad, layer.block))
        side, size = [("inputs", k), ("outputs", n)][split.storage_side]
        yield Division(f"the {side} of {path}", size, split.storage, max(layer.recipe.weight_tile, layer.piece))
    yield Division("a row", seq_len, axes.context, axes.pieces // axes.context.size * max(along_tokens))
