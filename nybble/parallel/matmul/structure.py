"""What sparsity or a fused activation changes in a linear layer's three matmuls. `passes.py` does the rest."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import noise
from nybble.framework.activations import GatedActivation, GatedDerivatives, swiglu
from nybble.framework.first_order import first_order_only
from nybble.framework.recipes import Recipe
from nybble.framework.sparsity import two_four
from nybble.framework.sparsity.block_sparse import join_blocks
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.gemm import gemm_through_activation, gemm_with_derivatives
from nybble.pallas_kernels.linear import backends, sparse
from nybble.pallas_kernels.linear.dense import LinearPasses, Role
from nybble.pallas_kernels.linear.low_rank import LowRank
from nybble.pallas_kernels.linear.sparse import SparseGemm
from nybble.pallas_kernels.linear.sparse.compact import quantize_blocks
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.deferred import Activated, Deferred, computed
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.matmul.quantized_shards import OperandShard, QuantizedShards
from nybble.parallel.matmul.weights import Split

type Shape = tuple[int, int]


class Output(NamedTuple):
    y: jax.Array
    activation: jax.Array | None = None
    """The activation of y, if the GEMM's epilogue computed it."""
    derivatives: GatedDerivatives | None = None
    """The activation's derivatives, if y is itself the activation of the matmul's result."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Structure:
    """A dense weight, and the base of the others. Each matmul takes its operands, and its result's shape and dtype."""

    @property
    def ends_in_activation(self) -> bool:
        """Whether the result is an activation of the matmul's, whose derivatives are then saved in 8 bits."""
        return False

    adapter: LowRank | None = dataclasses.field(default=None, kw_only=True)
    """An adapter that is part of the matmuls, if `can_fuse_adapter` allows. Only a dense weight takes one."""
    bias: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    """float32[N], which the GEMM adds, if `adds_bias` allows and no 8-bit derivatives are saved."""
    activated: Activated | None = dataclasses.field(default=None, kw_only=True)
    """The activation that x is the result of, if dgrad gives the gradient of that and not of x. Only a dense weight
    takes one, and only if `applies_chain_rule`."""

    @property
    def input_is_kept(self) -> bool:
        """Whether another operation keeps x for its own backward pass."""
        return False

    def for_backward(self) -> "Structure":
        """Returns the structure without the arrays that only the forward pass reads."""
        return self

    def choose_backend(self, recipe: Recipe, dtype: DTypeLike, device: Device, requested: str) -> Backend:
        if self.sparse_block:
            return sparse.choose_backend(recipe, self.sparse_block, dtype, device, requested)
        return backends.choose_backend(recipe, device, requested)

    @property
    def sparse_block(self) -> int | None:
        return None

    def shape(self, w: jax.Array, split: Split) -> Shape:
        return split.shape(w) if w.ndim == 2 else w.shape  # type: ignore[return-value]

    def quantize_weight(
        self, passes: LinearPasses, w: jax.Array | Deferred, split: Split, seeds: Seeds, for_backward: bool
    ) -> QuantizedShards:
        return split.quantize_weight(passes, w, seeds, for_backward)

    def gradient_for_wgrad(self, dy: jax.Array, split: Split, seed: jax.Array | None) -> jax.Array:
        return dy

    def fprop(self, passes: LinearPasses, x: Operand, w: Any, shape: Shape, dtype: DTypeLike) -> Output:
        return Output(passes.multiply(x, w, shape, dtype))

    def dgrad(self, passes: LinearPasses, dy: Operand, w: Any, shape: Shape, dtype: DTypeLike) -> jax.Array:
        return passes.multiply(dy, w, shape, dtype)

    def dgrad_through_activation(
        self, passes: LinearPasses, dy: Operand, w: Any, derivatives: GatedDerivatives, features: int
    ) -> tuple[Operand, Operand]:
        """Returns the quantised gradient of the gates and values whose activation was this layer's input."""
        return gemm_through_activation(dy, w, derivatives, features, in_kernel=passes.in_kernel)

    def wgrad(self, passes: LinearPasses, x: Operand, dy: Operand, shape: Shape, dtype: DTypeLike) -> jax.Array:
        return passes.weight_gradient(x, dy, shape, dtype)


DENSE = Structure()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gated(Structure):
    """Returns the activation of the matmul, whose columns are gates and then values. K must not be split."""

    activation: GatedActivation = dataclasses.field(default=swiglu, metadata={"static": True})

    @property
    def ends_in_activation(self) -> bool:
        return True

    def fprop(self, passes: LinearPasses, x: Operand, w: Any, shape: Shape, dtype: DTypeLike) -> Output:
        activation, derivatives = gemm_with_derivatives(x, w, shape, dtype, self.activation, in_kernel=passes.in_kernel)
        return Output(activation, derivatives=derivatives)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Compact(Structure):
    """The weight is the `blocks` of a BlockSparse."""

    pattern: Pattern

    @property
    def sparse_block(self) -> int:
        return self.pattern.block

    def shape(self, w: jax.Array, split: Split) -> Shape:
        return self.pattern.grid[0] * self.pattern.block, self.pattern.grid[1] * self.pattern.block

    def quantize_weight(
        self, passes: LinearPasses, w: jax.Array | Deferred, split: Split, seeds: Seeds, for_backward: bool
    ) -> QuantizedShards:
        backward, forward = quantize_blocks(passes, computed(w), self.pattern, seeds, for_backward)
        return backward and OperandShard(backward), OperandShard(forward)  # type: ignore[arg-type]

    def fprop(self, passes: LinearPasses, x: Operand, w: Any, shape: Shape, dtype: DTypeLike) -> Output:
        return Output(SparseGemm.of(passes).by_weight(x, w, shape[0], dtype))

    def dgrad(self, passes: LinearPasses, dy: Operand, w: Any, shape: Shape, dtype: DTypeLike) -> jax.Array:
        return SparseGemm.of(passes).by_weight(dy, w, shape[0], dtype)

    def wgrad(self, passes: LinearPasses, x: Operand, dy: Operand, shape: Shape, dtype: DTypeLike) -> jax.Array:
        return SparseGemm.of(passes).kept_blocks(x, dy, self.pattern, dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masked(Structure):
    """The weight is a whole matrix, which is quantised and gathered as a dense one. Only its kept blocks are read."""

    mask: jax.Array
    """The block mask of the part of the weight that this device multiplies."""
    dense_gradient: jax.Array
    """Whether wgrad computes the pruned blocks too."""
    block: int = dataclasses.field(metadata={"static": True})
    swiglu: bool = dataclasses.field(metadata={"static": True})
    """Whether each block is a square of gates and then one of values."""
    narrow_slopes: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the result is their SwiGLU, as that of `Gated` is. The blocks must then be those of the derivatives."""

    @property
    def ends_in_activation(self) -> bool:
        return self.narrow_slopes

    @property
    def sparse_block(self) -> int:
        return self.block

    def fprop(self, passes: LinearPasses, x: Operand, w: Any, shape: Shape, dtype: DTypeLike) -> Output:
        gemm, weight = SparseGemm.of(passes), Weight.in_place(self._pattern(self.mask), w)
        if self.narrow_slopes:
            activation, derivatives = gemm.with_derivatives(x, weight, shape[0], dtype)
            return Output(activation, derivatives=derivatives)
        if self.swiglu:
            return Output(*gemm.with_activation(x, weight, shape[0], dtype))
        return Output(gemm.by_weight(x, weight, shape[0], dtype))

    def dgrad(self, passes: LinearPasses, dy: Operand, w: Any, shape: Shape, dtype: DTypeLike) -> jax.Array:
        weight = Weight.in_place(self._pattern(self.mask).transposed(), w)
        return SparseGemm.of(passes).by_weight(dy, weight, shape[0], dtype)

    def dgrad_through_activation(
        self, passes: LinearPasses, dy: Operand, w: Any, derivatives: GatedDerivatives, features: int
    ) -> tuple[Operand, Operand]:
        weight = Weight.in_place(self._pattern(self.mask).transposed(), w)
        return SparseGemm.of(passes).through_activation(dy, weight, derivatives)

    def wgrad(self, passes: LinearPasses, x: Operand, dy: Operand, shape: Shape, dtype: DTypeLike) -> jax.Array:
        blocks = SparseGemm.of(passes).kept_blocks(x, dy, self._pattern(self.mask | self.dense_gradient), dtype)
        return join_blocks(blocks.reshape(*self.mask.shape, *blocks.shape[1:]))

    def _pattern(self, mask: jax.Array) -> Pattern:
        return Pattern.of(mask, self.block, 2 if self.swiglu else 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TwoFour(Structure):
    """2:4 sparse training. The matmuls are dense, and wgrad takes a 2:4 sample of dy along the tokens."""

    is_sparse: jax.Array
    parts: int = dataclasses.field(metadata={"static": True})
    """The number of parts, such as gates and values, in the outputs. A device has a slice of each."""

    def gradient_for_wgrad(self, dy: jax.Array, split: Split, seed: jax.Array | None) -> jax.Array:
        by_feature = first_order_only("A 2:4 sparse layer", dy).reshape(-1, dy.shape[-1]).T
        seed = noise.seed_from_contents(dy) if seed is None else noise.substream(seed, len(Role))
        row_seeds = noise.row_seeds(seed, self._features(dy, split)[:, None])
        uniform = noise.uniform(row_seeds, self._tokens(dy, split)[:: two_four.GROUP]) + 0.5
        return jnp.where(self.is_sparse, two_four.sample(by_feature, uniform).T.reshape(dy.shape), dy)

    # These give positions in the whole of dy, so that the sample does not depend on how dy is sharded.
    def _features(self, dy: jax.Array, split: Split) -> jax.Array:
        per_part = dy.shape[-1] // self.parts
        part, feature = jnp.divmod(jnp.arange(dy.shape[-1]), per_part)
        return (split.outputs.index() * per_part + feature) * self.parts + part

    def _tokens(self, dy: jax.Array, split: Split) -> jax.Array:
        count = math.prod(dy.shape[:-1])
        length = dy.shape[-2] if split.inputs else count  # Sequence parallelism splits each sequence.
        sequence, token = jnp.divmod(jnp.arange(count), length)
        sequence += split.tokens.index() * (count // length)
        return (sequence * split.inputs.size + split.inputs.index()) * length + token
