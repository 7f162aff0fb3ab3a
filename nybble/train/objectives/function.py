"""A loss that is an ordinary function of a model and a batch, written as if for one device.

The function is given each device's examples, and a model that behaves as an unsharded one: see `whole_model.py`. Every
device that has the same examples computes the same sum, and counts for an equal share of it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from nybble.layers import Transformer
from nybble.layers.distributed.pipelined import Microbatch
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.distributed.whole_model import whole_model
from nybble.layers.layer import Statistics, collect
from nybble.layers.transformer.stack import Found
from nybble.train import data
from nybble.train.errors import UserError
from nybble.train.objectives.objective import Batch, Objective, StepInputs, Sums

type Loss = Callable[[Any, Any, jax.Array], tuple[ArrayLike, ArrayLike]]
"""(model, microbatch, key) -> (sum, count)."""

_IN_A_PIPELINE = "in a pipeline, the blocks run apart from the loss, so it must call the model exactly once"


class _Called(BaseException):
    """Ends a loss at its call of the model. No `except Exception` in the loss can catch it."""

    def __init__(self, microbatch: Microbatch) -> None:
        self.microbatch = microbatch


@dataclasses.dataclass(frozen=True)
class FunctionObjective(Objective):
    function: Loss

    def counts(self, step: StepInputs) -> jax.Array:
        """Traces the function once more, for its counts. Whatever they do not depend on is never computed."""

        def of_microbatch(entry: tuple[Microbatch, jax.Array]) -> tuple[jax.Array, jax.Array]:
            microbatch, key = entry
            if axes.pipeline:
                mask = jnp.ones(microbatch.inputs.shape) if microbatch.is_token is None else microbatch.is_token
                return self._count_without_blocks(sharded, build(key), microbatch, key), axes.context.sum(jnp.sum(mask))
            (_, count), found = self._run(sharded, build(key), microbatch, key)
            tokens = [each.tokens for each in found.values() if hasattr(each, "loss")]
            return count, axes.sequence.sum(tokens[0]) if tokens else count

        sharded, build, axes = step.sharded, step.build, step.sharded.axes
        counts = jax.lax.map(of_microbatch, (self.microbatches(step), step.keys))
        return axes.batch.sum(jnp.stack([jnp.sum(each, dtype=jnp.float32) for each in counts]))

    def microbatches(self, step: StepInputs) -> Microbatch:
        """A pipeline's first stage needs the model's arguments, so the function is run as far as its call."""

        def record(microbatch: Microbatch, key: jax.Array | None) -> tuple[jax.Array, dict[int, Statistics]]:
            raise _Called(microbatch)

        def arguments(entry: tuple[Batch, jax.Array]) -> Microbatch:
            try:
                self._call(sharded, whole_model(sharded, step.build(entry[1]), record), *entry)
            except _Called as call:
                return call.microbatch
            raise UserError(_IN_A_PIPELINE)

        sharded, batch = step.sharded, step.batch
        if not sharded.axes.pipeline:
            return Microbatch(None, batch, None, None, None)  # type: ignore[arg-type]
        return jax.lax.map(arguments, (batch, step.keys))._replace(targets=batch)

    def loss(
        self, sharded: ShardedModel, model: nnx.Module, microbatch: Microbatch, key: jax.Array | None
    ) -> tuple[Sums, Found]:
        (total, _), found = self._run(sharded, model, microbatch, key)
        return Sums(total / sharded.axes.sequence.size), found

    def head_loss(
        self, sharded: ShardedModel, model: Transformer, microbatch: Microbatch, x: jax.Array, key: jax.Array | None
    ) -> Sums:
        return Sums(self._after_blocks(sharded, model, microbatch, x, key)[0] / sharded.axes.sequence.size)

    def _run(
        self, sharded: ShardedModel, model: nnx.Module, microbatch: Microbatch, key: jax.Array | None
    ) -> tuple[tuple[jax.Array, jax.Array], Found]:
        def call(model: nnx.Module) -> tuple[jax.Array, jax.Array]:
            return self._call(sharded, whole_model(sharded, model), batch, key)

        batch = microbatch.targets
        return collect(model, call, batch.is_token if isinstance(batch, data.Batch) and not sharded.is_staged else None)

    def _after_blocks(
        self, sharded: ShardedModel, model: nnx.Module, microbatch: Microbatch, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        def replay(*_: object) -> tuple[jax.Array, dict[int, Statistics]]:
            if not outputs:
                raise UserError(f"{_IN_A_PIPELINE}; concatenate the inputs of its calls")
            return outputs.pop(), {}

        outputs = [x]
        return self._call(sharded, whole_model(sharded, model, replay), microbatch.targets, key)

    def _count_without_blocks(
        self, sharded: ShardedModel, model: nnx.Module, microbatch: Microbatch, key: jax.Array
    ) -> jax.Array:
        def count(x: jax.Array) -> jax.Array:
            return self._after_blocks(sharded, model, microbatch, x, key)[1]

        assert isinstance(model, Transformer)
        x = model.embed(microbatch.inputs)
        if partial_eval.dce_jaxpr(jax.make_jaxpr(count)(x).jaxpr, [True])[1][-1]:
            raise UserError(
                "in a pipeline, the loss's count is needed first, so it cannot depend on the model's output"
            )
        return count(x)

    def _call(
        self, sharded: ShardedModel, model: nnx.Module, batch: Batch, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Calls the function, and checks its result. Devices with different examples get different keys."""
        own_key = jax.random.fold_in(jax.random.key(0) if key is None else key, sharded.axes.batch.index())
        result = self.function(model, batch, own_key)
        if not (isinstance(result, tuple | list) and list(map(jnp.shape, result)) == [(), ()]):
            raise UserError(
                "the loss must return two scalars, the sum over a microbatch and the count that it is a sum of, "
                f"but it returns {jax.tree.map(jnp.shape, result)} as shapes"
            )
        return jnp.asarray(result[0], jnp.float32), jnp.asarray(result[1], jnp.float32)
