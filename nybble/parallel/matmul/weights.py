"""How a matmul is split over devices, and so how its weight is gathered and its gradient is reduced.

Under FSDP a device stores a shard of the weight. It quantises that, each pass all-gathers the operand that it needs,
and the gradient is reduce-scattered. Summing it over any other axis is left to the caller.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from nybble.framework.recipes import Recipe
from nybble.pallas_kernels.linear.dense import Quantization, Role
from nybble.pallas_kernels.quantize.deferred import Deferred
from nybble.pallas_kernels.quantize.job import Shard
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.loops.marks import once_a_step
from nybble.parallel.matmul.quantized_shards import OperandShard, QuantizedShards, quantize_shards
from nybble.parallel.mesh import Axes, ReduceDtype

MOST_TO_REDUCE_IN_BFLOAT16 = 64
"""A ring rounds its sum at every device. Over this many, that adds about 1% to a gradient that is quantised anyway."""


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that split x[tokens, K] @ w[K, N]. By default, one device does it all."""

    tokens: Axis = NO_AXIS
    """The data-parallel axis, whose devices have different tokens throughout."""
    inputs: Axis = NO_AXIS
    """The row-parallel axis, whose devices each multiply a part of K. The result is reduce-scattered along seq."""
    outputs: Axis = NO_AXIS
    """The column-parallel axis, whose devices each produce a part of N. They all-gather their tokens first."""
    storage: Axis = NO_AXIS
    """The FSDP axis, whose devices each store a shard of the weight."""
    storage_side: int = 0
    """0 if `storage` splits K, and 1 if it splits N."""
    experts: Axis = NO_AXIS
    """The expert-parallel axis, whose devices have different matrices of a stack."""
    sequence_parallel: bool = True
    """If not, the devices of `inputs` and `outputs` all hold the same tokens, and the caller adds up partial sums."""
    once_a_step: bool = False
    """Whether a device holds the gathered weight, and its unreduced gradient, through all of a step's microbatches."""
    reduce_dtype: ReduceDtype = "auto"

    @classmethod
    def by_columns(cls, axes: Axes) -> "Split":
        return cls(axes.batch + axes.context, outputs=axes.tensor, storage=axes.fsdp)

    @classmethod
    def by_rows(cls, axes: Axes) -> "Split":
        """Splits a row-parallel matmul, as in Megatron. FSDP splits the dimension that the tensor axis does not."""
        return cls(axes.batch + axes.context, inputs=axes.tensor, storage=axes.fsdp, storage_side=1)

    @classmethod
    def by_vocabulary(cls, axes: Axes) -> "Split":
        """Splits a model's head. Holding it whole adds little, since it is whole anyway when memory is fullest."""
        return dataclasses.replace(cls.by_columns(axes), once_a_step=True)

    @classmethod
    def by_tokens(cls, axes: Axes) -> "Split":
        """Splits only the tokens: each device multiplies its own by the whole weight."""
        return cls(axes.tokens, storage=axes.fsdp)

    @property
    def gathers_tokens(self) -> Axis:
        """The axis over which x is all-gathered along seq, and its gradient reduce-scattered."""
        return self.outputs if self.sequence_parallel else NO_AXIS

    @property
    def scatters_tokens(self) -> Axis:
        """The axis over which the result is reduce-scattered along seq, and its gradient all-gathered."""
        return self.inputs if self.sequence_parallel else NO_AXIS

    @property
    def sides(self) -> tuple[Axis, Axis]:
        """The axes that split the stored weight's K, and its N."""
        if self.storage_side == 0:
            return self.inputs + self.storage, self.outputs
        return self.inputs, self.outputs + self.storage

    def spec(self, ndim: int) -> PartitionSpec:
        return jax.P(*[None] * (ndim - 2), *(axis.names or None for axis in self.sides))

    def shape(self, w: jax.Array) -> tuple[int, int]:
        """Returns the K and N that a device multiplies, given the shard `w` that it stores."""
        k, n = w.shape[-2:]
        return (k * self.storage.size, n) if self.storage_side == 0 else (k, n * self.storage.size)

    def quantize_weight(
        self, passes: Quantization, w: jax.Array | Deferred, seeds: Seeds, for_backward: bool
    ) -> QuantizedShards:
        """Returns this device's quantised shards of the weight, for the backward pass and for the forward pass."""
        passes = passes.of(Shard(self.inputs.names, self.outputs.names))
        wanted = for_backward, True
        shards = quantize_shards(passes, w, Role.WEIGHT, seeds, wanted, self.storage, self.storage_side, w.shape)
        if not (self.once_a_step and self.storage):
            return shards
        backward, forward = (each and OperandShard(once_a_step(each.gather())) for each in shards)
        return backward, forward

    def gather(self, w: jax.Array) -> jax.Array:
        """All-gathers a weight that is not quantised."""
        return self._held(self.storage.gather(w, self.storage_side - 2))

    def partial_dtype(self, dtype: DTypeLike, recipe: Recipe) -> DTypeLike:
        """Returns the dtype in which wgrad writes, and in which its result is reduce-scattered. `dtype` is the
        weight's."""
        is_harmless = bool(recipe.matmuls) and self.storage.size <= MOST_TO_REDUCE_IN_BFLOAT16
        is_narrow = is_harmless if self.reduce_dtype == "auto" else self.reduce_dtype == "bfloat16"
        return dtype if not self.storage or (is_narrow and dtype == jnp.bfloat16) else jnp.float32

    def reduce(self, dw: jax.Array, dtype: DTypeLike) -> jax.Array:
        return self.storage.reduce_scatter(self._held(dw), self.storage_side - 2).astype(dtype)

    def _held(self, x: jax.Array) -> jax.Array:
        return once_a_step(x) if self.once_a_step and self.storage else x


UNSPLIT = Split()
