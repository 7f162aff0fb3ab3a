"""A sharded weight's way into a product, and its gradient's way out.

Forward: gather the weight and quantise it, and then each device multiplies its own tokens.
Backward: gather the quantised weight, multiply, then reduce-scatter its gradient over the axes that shard it and sum
that over the rest.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import DTypeLike

from nybble.pallas_kernels.linear import Operands, Quantization
from nybble.pallas_kernels.operand import Operand
from nybble.parallel.regions import axes_in, gather, mesh_of, per_device, reshard, shard_count, spec_of


@dataclasses.dataclass(frozen=True)
class Weight[Passes: Quantization]:
    """All that is static about one."""

    passes: Passes
    mesh: AbstractMesh
    spec: PartitionSpec
    shape: tuple[int, ...]
    dtype: DTypeLike

    @classmethod
    def of(cls, passes: Passes, w: jax.Array, *others: jax.Array) -> "Weight[Passes]":
        """The `others` are what it meets, and may be on a mesh where it is not."""
        return cls(passes, mesh_of(*others, w), spec_of(w), w.shape, w.dtype)

    def quantize(self, w: jax.Array, seed: jax.Array | None, for_backward: bool) -> Operands:
        """Gathers first, so that blocks and spans do not depend on the mesh. The backward operand is split again."""
        local = functools.partial(self.passes.quantize_weight, for_backward=for_backward)
        forward, backward = per_device(local, mesh_of(w), jax.P(), jax.P())(gather(w), seed)
        return forward, backward and self._keep_share(backward)

    def quantize_ahead(self, w: jax.Array, seed: jax.Array | None) -> Operands:
        """For several products to share."""
        forward, backward = self.quantize(lax.stop_gradient(w), seed, for_backward=True)
        return self._keep_share(forward), backward

    @property
    def partial_dtype(self) -> DTypeLike:
        """Partial sums travel in float32; a lone device writes the final dtype directly."""
        return jnp.float32 if shard_count(self.mesh, self.passes.token_axes) > 1 else self.dtype

    @property
    def reduced_spec(self) -> PartitionSpec:
        """How `reduce` leaves the gradient."""
        token_axes = set(self.passes.token_axes)
        return jax.P(*(entry if set(axes_in(entry)) <= token_axes else None for entry in self.spec))

    def reduce(self, dw: jax.Array) -> jax.Array:
        """Inside `shard_map`, sums each device's gradient over all tokens."""
        for axis, entry in enumerate(self.reduced_spec):
            if entry is not None:
                dw = lax.psum_scatter(dw, entry, scatter_dimension=axis, tiled=True)
        scattered = axes_in(*self.reduced_spec)
        return lax.psum(dw, tuple(axis for axis in self.passes.token_axes if axis not in scattered)).astype(self.dtype)

    def _keep_share(self, operand: Operand) -> Operand:
        """Splits its first axis over the axes that shard the weight, so that no device holds it until it is used."""
        axes = axes_in(*self.spec)
        if not axes or len(operand.data) % shard_count(mesh_of(operand.data), axes):
            return operand
        return dataclasses.replace(operand, data=reshard(operand.data, jax.P(axes)))
