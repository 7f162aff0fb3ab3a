"""A sharded Transformer, presented inside `shard_map` as an unsharded one, for code that knows nothing of the mesh.

The presented model has every array whole, and XLA drops the gathers of those that nobody reads. Its `features`,
`logits` and `summed_loss` take and return whole sequences, and hand the work to the sharded model.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict

from nybble.framework.padding import pad_to_multiple
from nybble.layers.distributed.pipelined import Microbatch
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.distributed.sharding import divisions
from nybble.layers.layer import Layer, Statistics, modules_of
from nybble.layers.transformer import Transformer, is_token

type RunBlocks = Callable[[Microbatch, jax.Array | None], tuple[jax.Array, dict[int, Statistics]]]
"""As `Transformer.features`, on this device's part of the context."""


def whole_model(sharded: ShardedModel, model: nnx.Module, run_blocks: RunBlocks | None = None) -> nnx.Module:
    """`model` is this device's module. A pipeline gives `run_blocks`, since it runs the blocks itself."""
    if not isinstance(model, Transformer) or not sharded.axes.all:
        return model
    whole, parts = nnx.clone(sharded.plain), dict(nnx.to_flat_state(nnx.state(model)))
    placements = flatten_dict(sharded.placements[0]) | flatten_dict(sharded.placements[1])
    for path, variable in nnx.to_flat_state(nnx.state(whole, nnx.Variable)):
        part, placement = parts[path].get_value(), placements.get(path)
        is_shard = placement and not placement.is_gathered and isinstance(part, jax.Array)
        variable.set_value(placement.whole(part) if is_shard else part)  # type: ignore[union-attr]
    layers = modules_of(model, Layer)
    for layer_path, layer in modules_of(whole, Layer).items():
        if hasattr(layers[layer_path], "reported"):
            layer.reported = nnx.data(layers[layer_path].reported)  # type: ignore[attr-defined]
    methods = _Methods(model, run_blocks)
    vars(whole).update(features=methods.features, logits=methods.logits, summed_loss=methods.summed_loss)
    return whole


class _Methods:
    def __init__(self, model: Transformer, run_blocks: RunBlocks | None) -> None:
        self._model, self._axes, self._run_blocks = model, model.axes, run_blocks or self._own_blocks

    def features(
        self,
        token_ids: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, dict[int, Statistics]]:
        axes, shape = self._axes, jnp.shape(token_ids)
        if uneven := [each for each in divisions(self._model, axes, shape[1]) if not each.is_even]:
            raise ValueError(str(uneven[0]))
        if axes.context and positions is None:
            positions = jnp.arange(shape[1])
        given = Microbatch(token_ids, None, segment_ids, positions, is_token(segment_ids) if mask is None else mask)
        own = jax.tree.map(lambda each: axes.context_part(jnp.broadcast_to(each, shape)), given)
        x, statistics = self._run_blocks(own, self._shared(key))
        return axes.whole_sequences(x), statistics

    def logits(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        axes = self._axes
        if not axes.sequence:
            return self._model.logits(x, self._shared(key))
        # The caller may have chosen any of the tokens, so they are laid out as one sequence that the mesh divides.
        own = self._model.logits(axes.own_tokens(self._as_sequence(x, 1)), self._shared(key))
        logits = axes.whole_context(axes.tensor.gather(own, 2))[0, : x[..., 0].size, : self._model.vocab_size]
        return logits.reshape(*x.shape[:-1], -1)

    def summed_loss(self, x: jax.Array, targets: jax.Array, key: jax.Array | None = None) -> jax.Array:
        axes = self._axes
        if axes.sequence:
            x = axes.own_tokens(self._as_sequence(x, 1))
            targets = axes.context_part(self._as_sequence(jnp.asarray(targets) + 1, 0) - 1)
        return axes.sequence.sum(self._model.summed_loss(x, targets, self._shared(key)))

    def _own_blocks(self, microbatch: Microbatch, key: jax.Array | None) -> tuple[jax.Array, dict[int, Statistics]]:
        inputs, _, segment_ids, positions, mask = microbatch
        return self._model.features(inputs, segment_ids, positions, key, mask=mask)

    def _as_sequence(self, x: jax.Array, features: int) -> jax.Array:
        """From [..., *features] to [1, tokens, *features], padded with zeros."""
        flat = x.reshape(1, -1, *x.shape[x.ndim - features :])
        return pad_to_multiple(flat, self._axes.pieces * self._axes.tensor.size, *[1] * features)

    def _shared(self, key: jax.Array | None) -> jax.Array | None:
        """Returns one key for all devices. The caller's differ, but the shards of one weight must be rotated alike."""
        if key is None or not self._axes.batch:
            return key
        return jax.random.wrap_key_data(self._axes.batch.sum(jax.random.key_data(key)))
