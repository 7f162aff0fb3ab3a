"""What the training step asks of an objective. Every method runs on each device, inside the step's `shard_map`."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from nybble.layers import Transformer
from nybble.layers.distributed.pipelined import Microbatch
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.transformer.stack import Found

type Batch = Any
"""A tree of arrays. A step's are [microbatches, examples, ...], and one microbatch's are [examples, ...]."""


type Head = Callable[[Transformer, Microbatch, jax.Array, jax.Array | None], jax.Array]
"""Computes an array from a model, a microbatch, the last block's output and the microbatch's key."""

type RunFrozen = Callable[[Head, Microbatch], jax.Array]
"""Runs a frozen model's blocks and then the function on each of the stacked microbatches."""


class Sums(NamedTuple):
    """One device's share of the sums over a microbatch. The step divides them all by the objective's count."""

    loss: jax.Array
    metrics: dict[str, jax.Array] = {}
    """Further figures to log, by name."""


class StepInputs(NamedTuple):
    sharded: ShardedModel
    batch: Batch
    keys: jax.Array | None
    """One for each microbatch; None in evaluation."""
    build: Callable[[jax.Array | None], nnx.Module]
    """Makes this device's module for a microbatch's key. In a pipeline, its blocks have no arrays."""
    run_reference: RunFrozen


class Objective(abc.ABC):
    """A loss that is a sum over a batch, divided by a count over the same batch.

    Each device returns a share of the sum, so that the shares add up over the mesh, and so do their gradients.
    """

    has_reference = False
    """Whether it needs a frozen copy of the model as the run began."""

    @abc.abstractmethod
    def counts(self, step: StepInputs) -> jax.Array:
        """Two numbers for the whole batch: what the sum is divided by, and the tokens, for the layers' own losses."""

    @abc.abstractmethod
    def microbatches(self, step: StepInputs) -> Microbatch:
        """This device's part of each microbatch, stacked."""

    @abc.abstractmethod
    def loss(
        self, sharded: ShardedModel, model: nnx.Module, microbatch: Microbatch, key: jax.Array | None
    ) -> tuple[Sums, Found]:
        """This device's share of the sum, and of the statistics that the layers reported."""

    @abc.abstractmethod
    def head_loss(
        self, sharded: ShardedModel, model: Transformer, microbatch: Microbatch, x: jax.Array, key: jax.Array | None
    ) -> Sums:
        """Returns this device's share of the sum in a pipeline's last stage, given the last block's output."""
