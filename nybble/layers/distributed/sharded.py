"""A model on a mesh: where its arrays are stored, and how each device makes a module of its shards."""

import dataclasses
from typing import Self

import jax
from flax import nnx

from nybble.layers.distributed.sharding import placements, shard
from nybble.layers.transformer import Transformer
from nybble.layers.variables import Arrays, random_state
from nybble.parallel.mesh import Axes
from nybble.parallel.placement import Placement


@dataclasses.dataclass(frozen=True)
class ShardedModel:
    """A model with its layout on a mesh. Both modules are abstract: they have only the shapes and types of their
    arrays."""

    plain: nnx.Module
    """The model as it was built, for one device."""
    model: nnx.Module
    """What each device runs. A Transformer's layers compute with shards; any other model gets its arrays whole."""
    axes: Axes
    placements: tuple[Arrays, Arrays]
    """The placements of the trained parameters, and of the buffers."""

    @classmethod
    def of(cls, plain: nnx.Module, axes: Axes) -> Self:
        model = nnx.clone(plain)
        if isinstance(model, Transformer):
            shard(model, axes)
        return cls(plain, model, axes, placements(model, axes))

    @property
    def is_staged(self) -> bool:
        """Whether it has an embedding, blocks and a head, which all axes but `data` and `fsdp` need."""
        return isinstance(self.model, Transformer)

    @property
    def specs(self) -> tuple[Arrays, Arrays]:
        return jax.tree.map(lambda placement: placement.spec, self.placements)

    def in_evaluation(self) -> Self:
        plain, model = nnx.clone(self.plain), nnx.clone(self.model)
        plain.eval()
        model.eval()
        return dataclasses.replace(self, plain=plain, model=model)

    def take(self, stored: Arrays, which: int = 0) -> Arrays:
        """The parts that this device computes with, of the parameters or, with `which` = 1, of the buffers."""
        return jax.tree.map(Placement.take, self.placements[which], stored)

    def for_modules(self, parts: Arrays, which: int = 0) -> Arrays:
        """Gathers what FSDP has split unknown to its module."""
        return jax.tree.map(Placement.for_module, self.placements[which], parts)

    def build(self, parameters: Arrays, buffers: Arrays, key: jax.Array | None) -> nnx.Module:
        """This device's module, from what `take` gave. `key` seeds its random streams."""
        arrays = self.for_modules(parameters), self.for_modules(buffers, 1)
        return nnx.merge(nnx.graphdef(self.model), *arrays, random_state(self.model, key, self.axes.tokens), copy=True)
