"""The cross-entropy of each next token."""

import jax
import jax.numpy as jnp
from flax import nnx

from nybble.layers import Transformer
from nybble.layers.distributed.pipelined import Microbatch
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.layer import call_with, collect
from nybble.layers.linear import subkey
from nybble.layers.transformer.stack import Found
from nybble.parallel.vocabulary.loss import summed_cross_entropy
from nybble.train.data import Batch
from nybble.train.errors import UserError
from nybble.train.objectives.objective import Objective, StepInputs, Sums


class NextToken(Objective):
    """The next token's cross-entropy for a Transformer, whose logits stay sharded over the vocabulary and the
    sequence."""

    def counts(self, step: StepInputs) -> jax.Array:
        return step.sharded.axes.batch.sum(jnp.stack([jnp.sum(step.batch.targets >= 0), jnp.sum(step.batch.is_token)]))

    def microbatches(self, step: StepInputs) -> Microbatch:
        axes, whole = step.sharded.axes, Microbatch(*step.batch, step.batch.is_token)  # type: ignore[call-arg]
        if axes.context and whole.positions is None:
            whole = whole._replace(positions=jax.lax.broadcasted_iota(jnp.int32, whole.inputs.shape, 2))
        return jax.tree.map(jax.vmap(axes.context_part), whole)

    def loss(
        self, sharded: ShardedModel, model: nnx.Module, microbatch: Microbatch, key: jax.Array | None
    ) -> tuple[Sums, Found]:
        def call(model: Transformer) -> Sums:
            x, _ = model.features(inputs, segment_ids, positions, key, mask=is_token)
            return self.head_loss(sharded, model, microbatch, x, key)

        assert isinstance(model, Transformer)
        inputs, _, segment_ids, positions, is_token = microbatch
        return collect(model, call)

    def head_loss(
        self, sharded: ShardedModel, model: Transformer, microbatch: Microbatch, x: jax.Array, key: jax.Array | None
    ) -> Sums:
        return Sums(model.summed_loss(x, microbatch.targets, subkey(key, len(model.blocks))))


def next_token_loss(model: nnx.Module, batch: Batch, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next token's cross-entropy, for any model that maps token ids to logits.

    The model also gets `segment_ids`, `positions` and `key`, if it has parameters of those names.
    """
    logits = call_with(model, batch.inputs, segment_ids=batch.segment_ids, positions=batch.positions, key=key)  # type: ignore[arg-type,var-annotated]
    if not isinstance(logits, jax.Array) or logits.shape[:-1] != batch.inputs.shape:
        raise UserError(
            f"under the default loss, the model must map token ids of {list(batch.inputs.shape)} to logits of "
            f"{[*batch.inputs.shape, 'vocabulary']}, but it gives {jax.tree.map(jnp.shape, logits)}"
        )
    loss = summed_cross_entropy(logits, batch.targets, logits.shape[-1])
    # A target that has no logit must not pass for one that was predicted.
    return jnp.where(jnp.any(batch.targets >= logits.shape[-1]), jnp.nan, loss), jnp.sum(batch.targets >= 0)
