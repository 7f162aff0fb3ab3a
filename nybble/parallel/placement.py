"""How a parameter is sharded between steps, and how a step obtains the part that a device computes with.

Storage ignores a pipeline's stages. Each matrix is sharded over all of them, as under FSDP, and once a step its pieces
go to the stage that runs it. So the state has one tree on every mesh, and its memory is even however the stages are
cut.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from nybble.framework.padding import pad_to_multiple
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.mesh import Axes


@dataclasses.dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    used: tuple[Axis, ...]
    """The axis that splits each dimension when a layer uses it.

    One that it does not divide, as a vocabulary, is padded.
    """
    axes: Axes
    is_gathered: bool = False
    """Whether its module knows nothing of that split, and must be given the whole array."""

    @classmethod
    def replicated(cls, shape: tuple[int, ...], axes: Axes) -> "Placement":
        return cls(shape, (NO_AXIS,) * len(shape), axes)

    @classmethod
    def gathered(cls, shape: tuple[int, ...], axes: Axes) -> "Placement":
        """Shards the longest dimension that FSDP divides. A vector is too small to be worth a collective."""
        sides = [side for side, length in enumerate(shape) if length % axes.fsdp.size == 0]
        if len(shape) < 2 or not sides or not axes.fsdp:
            return cls.replicated(shape, axes)
        longest = max(sides, key=shape.__getitem__)
        return cls(shape, tuple(axes.fsdp if side == longest else NO_AXIS for side in range(len(shape))), axes, True)

    @property
    def staged_side(self) -> int | None:
        """The dimension that the pipeline axis splits in storage. It is None for a vector, or if that divides none."""
        if len(self.shape) < 2 or not self.axes.pipeline:
            return None
        parts = (axis.size * self.axes.pipeline.size for axis in self.used)
        return next((side for side, count in enumerate(parts) if self.shape[side] % count == 0), None)

    @property
    def stored(self) -> tuple[Axis, ...]:
        even = (
            axis if length % axis.size == 0 else NO_AXIS for axis, length in zip(self.used, self.shape, strict=True)
        )
        return tuple(axis + self.axes.pipeline if side == self.staged_side else axis for side, axis in enumerate(even))

    @property
    def spec(self) -> PartitionSpec:
        return jax.P(*(axis.names or None for axis in self.stored))

    @property
    def piece_shape(self) -> tuple[int, ...]:
        return tuple(length // axis.size for axis, length in zip(self.stored, self.shape, strict=True))

    @property
    def replicas(self) -> Axis:
        """The axis whose devices store the same piece, and so must sum their gradients."""
        return self.axes.all - sum(self.stored, NO_AXIS)

    def take(self, piece: jax.Array) -> jax.Array:
        """Turns the stored piece into the part that a layer uses, for a parameter that every stage needs."""
        if self.staged_side is not None:
            piece = self.axes.pipeline.gather(piece, self.staged_side)
        for side, (axis, length) in enumerate(zip(self.used, self.shape, strict=True)):
            if length % axis.size:
                piece = axis.local_slice(pad_to_multiple(piece, axis.size, *[1] * (piece.ndim - side - 1)), side)
        return piece

    def whole(self, part: jax.Array) -> jax.Array:
        """All-gathers the whole array from the parts that `take` returns."""
        for side, (axis, length) in enumerate(zip(self.used, self.shape, strict=True)):
            part = jax.lax.slice_in_dim(axis.gather(part, side), 0, length, axis=side) if axis else part
        return part

    def for_module(self, part: jax.Array) -> jax.Array:
        """Returns what the parameter's module computes with: the whole array if `is_gathered`, or else the part."""
        return self.whole(part) if self.is_gathered else part

    def keep(self, part: jax.Array) -> jax.Array:
        """Turns a part back into the stored piece. It is the inverse of `take`, where that pads nothing."""
        return part if self.staged_side is None else self.axes.pipeline.local_slice(part, self.staged_side)

    def to_stages(self, pieces: list[list[jax.Array]]) -> jax.Array:
        """Takes the stored pieces of every stage's layers, and returns this stage's layers, stacked and zero-padded."""
        pipeline, depth = self.axes.pipeline, max(map(len, pieces))
        blank = jnp.zeros_like(max(pieces, key=len)[0])
        stacks = jnp.stack([jnp.stack(own + [blank] * (depth - len(own))) for own in pieces])
        if self.staged_side is None:
            return pipeline.local_slice(stacks, 0)[0]
        return pipeline.all_to_all(stacks, 0, 2 + self.staged_side)[0]
