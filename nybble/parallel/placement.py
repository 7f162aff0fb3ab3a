"""Where a parameter is stored between steps, and how a step comes by the part that a device computes with.

Storage knows nothing of a pipeline's stages. Each matrix is spread over all of them, as under FSDP, and once a step its
pieces go to the stage that runs it. So the state has one tree on every mesh, and its memory is even however the stages
are cut.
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
    """What splits each side when a layer uses it. A side that is no multiple, as a vocabulary may be, is padded."""
    axes: Axes
    is_gathered: bool = False
    """Whether its module knows nothing of that split, and must be given the whole array."""

    @classmethod
    def replicated(cls, shape: tuple[int, ...], axes: Axes) -> "Placement":
        return cls(shape, (NO_AXIS,) * len(shape), axes)

    @classmethod
    def gathered(cls, shape: tuple[int, ...], axes: Axes) -> "Placement":
        """FSDP splits the longest side that it divides. A vector is too small to be worth a collective."""
        sides = [side for side, length in enumerate(shape) if length % axes.fsdp.size == 0]
        if len(shape) < 2 or not sides or not axes.fsdp:
            return cls.replicated(shape, axes)
        longest = max(sides, key=shape.__getitem__)
        return cls(shape, tuple(axes.fsdp if side == longest else NO_AXIS for side in range(len(shape))), axes, True)

    @property
    def staged_side(self) -> int | None:
        """The side that the pipeline's axis splits. Vectors are too small to bother, and it may divide no side."""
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
        """Whose devices store the same piece, and so must sum their gradients."""
        return self.axes.all - sum(self.stored, NO_AXIS)

    def take(self, piece: jax.Array) -> jax.Array:
        """For a parameter that every stage is to have."""
        if self.staged_side is not None:
            piece = self.axes.pipeline.gather(piece, self.staged_side)
        for side, (axis, length) in enumerate(zip(self.used, self.shape, strict=True)):
            if length % axis.size:
                piece = axis.local_slice(pad_to_multiple(piece, axis.size, *[1] * (piece.ndim - side - 1)), side)
        return piece

    def whole(self, part: jax.Array) -> jax.Array:
        """The array itself, from the parts that `take` gives."""
        for side, (axis, length) in enumerate(zip(self.used, self.shape, strict=True)):
            part = jax.lax.slice_in_dim(axis.gather(part, side), 0, length, axis=side) if axis else part
        return part

    def for_module(self, part: jax.Array) -> jax.Array:
        """What its module computes with."""
        return self.whole(part) if self.is_gathered else part

    def keep(self, part: jax.Array) -> jax.Array:
        """The inverse of `take`, where that pads nothing."""
        return part if self.staged_side is None else self.axes.pipeline.local_slice(part, self.staged_side)

    def to_stages(self, pieces: list[list[jax.Array]]) -> jax.Array:
        """Given the pieces of each stage's layers, this stage's layers, stacked. Zeros fill any shorter stack."""
        pipeline, depth = self.axes.pipeline, max(map(len, pieces))
        blank = jnp.zeros_like(max(pieces, key=len)[0])
        stacks = jnp.stack([jnp.stack(own + [blank] * (depth - len(own))) for own in pieces])
        if self.staged_side is None:
            return pipeline.local_slice(stacks, 0)[0]
        return pipeline.all_to_all(stacks, 0, 2 + self.staged_side)[0]
