"""The matmuls of a layer whose weight is block-sparse."""

import dataclasses
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework.activations import GatedDerivatives, activate_with_derivatives, swiglu
from nybble.framework.padding import join_last_axes, split_last_axis
from nybble.framework.recipes import Recipe
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.gemm.kernel import can_fuse_derivatives
from nybble.pallas_kernels.linear import backends
from nybble.pallas_kernels.linear.dense import Quantization
from nybble.pallas_kernels.linear.sparse import kernel, portable, reference
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.bounded import BoundedGradient, row_norms


def choose_backend(recipe: Recipe, block: int, dtype: DTypeLike, device: Device, requested: str = "auto") -> Backend:
    if run := next((run for run in recipe.blocks[:2] if block % run), None):
        raise ValueError(
            f"Recipe {recipe.name!r} scales {run} elements together, which sparse blocks of {block} split."
        )
    return backends.choose_own_backend("block-sparse", recipe, dtype, device, requested, block)


@dataclasses.dataclass(frozen=True)
class SparseGemm:
    in_kernel: bool
    is_portable: bool = False

    @classmethod
    def of(cls, passes: Quantization) -> Self:
        return cls(passes.in_kernel, passes.is_portable)

    def by_weight(self, a: Operand, b: Weight, rows: int, dtype: DTypeLike) -> jax.Array:
        """Returns the first `rows` rows of a @ w, for a block-sparse w."""
        if self.is_portable and portable.suits(b.pattern):
            return portable.by_weight(a, b, rows, dtype)
        return self._implementation.by_weight(a, b, dtype)[:rows]

    def with_activation(self, a: Operand, b: Weight, rows: int, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
        """Returns a @ w, whose blocks are gates and then values, and its SwiGLU if the epilogue can compute that."""
        if not self.in_kernel:
            return self.by_weight(a, b, rows, dtype), None
        product, activation = kernel.with_activation(a, b, dtype)
        return product[:rows], activation[:rows]

    def with_derivatives(
        self, a: Operand, b: Weight, rows: int, dtype: DTypeLike
    ) -> tuple[jax.Array, GatedDerivatives]:
        """Returns the SwiGLU of a @ w and its derivatives, whose blocks must be those of w."""
        if not (self.in_kernel and can_fuse_derivatives(b.pattern.width, dtype)):
            return activate_with_derivatives(self.by_weight(a, b, rows, dtype), interleaved=True)
        activation, codes, scales = kernel.with_derivatives(a, b, dtype)
        return activation[:rows], GatedDerivatives(codes, scales, interleaved=True).first(rows)

    def through_activation(self, dy: Operand, w: Weight, derivatives: GatedDerivatives) -> tuple[Operand, Operand]:
        """As `gemm_through_activation`, for a `w` that is held in place, in the blocks of the derivatives."""
        if dy.block_scales is not None:
            return kernel.through_activation_with_scales(dy, w, derivatives)
        gradient = BoundedGradient.of(derivatives, row_norms(dy), row_norms(w.operand), w.operand.rows)
        if self.in_kernel:
            return gradient.operands(*kernel.through_activation(dy, w, gradient.factors))
        return gradient.operands(*gradient.factors.codes(self.by_weight(dy, w, dy.rows, jnp.bfloat16)))

    def kept_blocks(self, a: Operand, b: Operand, pattern: Pattern, dtype: DTypeLike) -> jax.Array:
        """Returns the blocks of a @ b.T that `pattern` keeps, as [slots, block, width], with zeros in spare slots."""
        if self.is_portable:
            return portable.kept_blocks(a, b, pattern, dtype)
        return self._implementation.kept_blocks(a, b, pattern, dtype)

    @property
    def _implementation(self) -> ModuleType:
        return kernel if self.in_kernel else reference


def swiglu_by_blocks(x: jax.Array, block: int) -> jax.Array:
    """Applies SwiGLU along a last axis in which each `block` of gates is followed by its values."""
    return join_last_axes(swiglu(split_last_axis(x, 2 * block)))
