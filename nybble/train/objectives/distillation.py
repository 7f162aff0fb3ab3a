"""Distillation: the KL divergence of the model's next-token distribution from a frozen teacher's, on every token."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nybble.layers import Transformer
from nybble.layers.distributed.pipelined import Microbatch
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.linear import subkey
from nybble.layers.transformer.stack import Found
from nybble.parallel.vocabulary.divergence import Softmaxes, chunked_divergence, fused_divergence
from nybble.train.objectives.next_token import NextToken
from nybble.train.objectives.objective import RunFrozen, StepInputs, Sums

_CHUNK = 2048
"""The tokens whose logits a device holds by default. Fewer would spend long adding to the head's gradient."""


class Teaching(NamedTuple):
    """The teacher, on one device."""

    model: Transformer
    """In a pipeline, its blocks have no arrays."""
    run: RunFrozen


@dataclasses.dataclass(frozen=True)
class Distillation(NextToken):
    """A microbatch's `targets` are the output of the teacher's last block."""

    temperature: float
    teacher: Teaching | None = None
    """The step supplies it, from the state's arrays."""

    def counts(self, step: StepInputs) -> jax.Array:
        return jnp.full(2, step.sharded.axes.batch.sum(jnp.sum(step.batch.is_token)))

    def microbatches(self, step: StepInputs) -> Microbatch:
        """A pipeline's stages all take part in running the teacher, so there it runs on all microbatches first."""
        assert self.teacher
        plain = super().microbatches(step)
        if not step.sharded.axes.pipeline:
            return plain
        return plain._replace(targets=self.teacher.run(lambda model, own, x, key: x, plain))

    def loss(
        self, sharded: ShardedModel, model: nnx.Module, microbatch: Microbatch, key: jax.Array | None
    ) -> tuple[Sums, Found]:
        assert self.teacher
        inputs, _, segment_ids, positions, is_token = microbatch
        hidden, _ = self.teacher.model.features(inputs, segment_ids, positions, mask=is_token)
        # The barrier has the teacher finish first, so that its activations never lie beside the student's.
        hidden, inputs = jax.lax.optimization_barrier((hidden, inputs))
        return super().loss(sharded, model, microbatch._replace(inputs=inputs, targets=hidden), key)

    def head_loss(
        self, sharded: ShardedModel, model: Transformer, microbatch: Microbatch, x: jax.Array, key: jax.Array | None
    ) -> Sums:
        assert self.teacher and microbatch.is_token is not None
        teacher, hidden, key = self.teacher.model, microbatch.targets, subkey(key, len(model.blocks))
        how = Softmaxes(model.vocab_size, teacher.vocab_size, self.temperature, sharded.axes.tensor)
        settings = microbatch.is_token, how, model.loss_chunk if isinstance(model.loss_chunk, int) else _CHUNK
        if (own := model.fused_head(x, key)) and (taught := teacher.fused_head(hidden)):
            loss, agreement = fused_divergence(own, taught, *settings)
        else:
            loss, agreement = chunked_divergence(
                (x, lambda x: model.logits(x, key)), (hidden, teacher.logits), *settings
            )
        return Sums(loss, {"teacher_agreement": agreement})
