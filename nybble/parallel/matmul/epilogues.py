"""Dense matmuls whose forward GEMM also does the elementwise work that follows them in a block.

Their backward passes are those of a plain matmul. The arrays that these structures hold must carry no gradient.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework.activations import GatedActivation
from nybble.framework.first_order import first_order_only
from nybble.pallas_kernels.gemm import gemm_with_activation
from nybble.pallas_kernels.gemm.residual import gemm_with_residual, gemm_with_row_squares
from nybble.pallas_kernels.gemm.rope import gemm_with_rope
from nybble.pallas_kernels.linear.dense import LinearPasses
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.rotary import Heads, Tables
from nybble.parallel.matmul.structure import Output, Shape, Structure


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithResidual(Structure):
    """The result is the matmul's plus any `residual`. The activation has the sum of its squares for each token."""

    residual: jax.Array | None
    follows_attention: bool = dataclasses.field(metadata={"static": True})

    @property
    def input_is_kept(self) -> bool:
        return self.follows_attention

    def for_backward(self) -> Structure:
        return dataclasses.replace(self, residual=None)

    def fprop(self, passes: LinearPasses, x: Operand, w: Operand, shape: Shape, dtype: DTypeLike) -> Output:
        if self.residual is None:
            total, squares = gemm_with_row_squares(x, w, shape, dtype)
        else:
            total, squares = gemm_with_residual(x, w, self.residual.reshape(shape))
        return Output(total, squares[:, None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithActivation(Structure):
    """The result is gates and then values, and the activation is theirs."""

    activation: GatedActivation = dataclasses.field(metadata={"static": True})

    def fprop(self, passes: LinearPasses, x: Operand, w: Operand, shape: Shape, dtype: DTypeLike) -> Output:
        x, w = first_order_only("An MLP's fused activation", (x, w))
        return Output(*gemm_with_activation(x, w, shape, dtype, self.activation, in_kernel=passes.in_kernel))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithRope(Structure):
    """The activation is q, k and v after RoPE. The result is zeros, and is there only to take the matmul's gradient."""

    tables: Tables | None
    heads: Heads = dataclasses.field(metadata={"static": True})

    def for_backward(self) -> Structure:
        return dataclasses.replace(self, tables=None)

    def fprop(self, passes: LinearPasses, x: Operand, w: Operand, shape: Shape, dtype: DTypeLike) -> Output:
        assert self.tables is not None
        qkv = gemm_with_rope(x, w, self.heads, self.tables, dtype)
        return Output(jnp.zeros(shape, dtype), qkv)  # type: ignore[arg-type]
