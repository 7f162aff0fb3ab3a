"""Grouped GEMMs, in which either the rows or K fall into groups.

`groups.py` explains the packed and aligned layouts.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.activations import GatedActivation, GatedDerivatives, activate_with_derivatives
from nybble.pallas_kernels.accumulation import Accumulator, accumulable
from nybble.pallas_kernels.gemm import portable as portable_gemm
from nybble.pallas_kernels.gemm.gated import Routed
from nybble.pallas_kernels.gemm.kernel import can_accumulate, can_fuse_derivatives, can_pair_columns, can_sum_squares
from nybble.pallas_kernels.groups import Groups
from nybble.pallas_kernels.linear.grouped import kernel, portable, reference
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.bounded import BoundedGradient, row_norms
from nybble.pallas_kernels.quantize.deferred import Activated


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["groups"],
    meta_fields=["in_kernel", "packed_operands", "packed_output", "is_portable"],
)
@dataclasses.dataclass(frozen=True)
class GroupedGemm:
    groups: Groups
    in_kernel: bool
    packed_operands: bool = False
    """Whether the operands that have the groups' rows are packed. Only unquantised ones can be."""
    packed_output: bool = False
    is_portable: bool = False

    def by_rows(self, a: Operand, b: Operand, width: int, dtype: DTypeLike) -> jax.Array:
        """Multiplies each group's rows of `a` by b[group].T, giving [rows, width]. Spare rows come out as zeros."""
        by_rows = functools.partial(kernel.by_rows, width=width) if self.in_kernel else reference.by_rows
        packed = self.packed_operands, self.packed_output
        if self.is_portable:
            return portable.by_rows(a, b, self.groups, packed, width, dtype)
        return by_rows(a, b, self.groups, packed, dtype)[:, :width]

    def with_activation(
        self, a: Operand, b: Operand, width: int, dtype: DTypeLike, activation: GatedActivation
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the result of `by_rows` for aligned rows, and its activation."""
        if self.in_kernel and can_pair_columns(width):
            return kernel.with_activation(a, b, self.groups, dtype, activation)
        product = self.by_rows(a, b, width, dtype)
        return product, activation(floats.as_stored(product))

    def with_derivatives(
        self, a: Operand, b: Operand, width: int, dtype: DTypeLike, activation: GatedActivation
    ) -> tuple[jax.Array, GatedDerivatives]:
        """Returns the activation of the result of `by_rows` for aligned rows, and its derivatives."""
        if self.is_portable:
            return portable_gemm.activate_with_derivatives(self.by_rows(a, b, width, dtype), activation)
        if not (self.in_kernel and can_fuse_derivatives(width, dtype)):
            return activate_with_derivatives(self.by_rows(a, b, width, dtype), activation)
        active, codes, scales = kernel.with_derivatives(a, b, self.groups, dtype, activation)
        return active, GatedDerivatives(codes, scales)

    def with_chain_rule(
        self, dy: Operand, w: Operand, activated: Activated, weights: jax.Array, weighs_activation: bool
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns what `activation_gradient` does, from the gates and values themselves, and then their activation.

        Only the kernel does this.
        """
        dhidden, active, terms = kernel.with_chain_rule(dy, w, self.groups, activated, weights, weighs_activation)
        return dhidden, jnp.sum(terms, 0), active

    def activation_gradient(
        self, dy: Operand, w: Operand, derivatives: GatedDerivatives, routed: Routed
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the gradients of the gates and values and of the routing weights, where dy @ w.T is dgrad."""
        activation, weights = routed.activation, routed.weights[:, None]
        unweighted = floats.as_stored(self.by_rows(dy, w, activation.shape[1], activation.dtype)).astype(jnp.float32)
        weighted = floats.as_stored((unweighted * weights).astype(activation.dtype))
        return derivatives.chain(weighted), jnp.sum(unweighted * activation, 1)

    def through_activation(
        self, dy: Operand, w: Operand, derivatives: GatedDerivatives, routed: Routed, norms: jax.Array
    ) -> tuple[tuple[Operand, Operand], jax.Array]:
        """Returns what `activation_gradient` does, with the first quantised. `norms` bounds those of dy's rows."""
        norms, features = norms * jnp.abs(routed.weights), routed.activation.shape[1]
        if dy.block_scales is not None:
            return kernel.through_activation_with_scales(dy, w, self.groups, derivatives, routed)
        gradient = BoundedGradient.of(derivatives, norms, row_norms(w), features, self.groups)
        if not self.in_kernel:
            chained, of_weights = self.activation_gradient(dy, w, derivatives, routed)
            return gradient.operands(*gradient.factors.encode(chained)), of_weights
        *codes, terms = kernel.through_activation(dy, w, self.groups, gradient.factors, routed)
        return gradient.operands(*codes), jnp.sum(terms, 0)

    def by_k(self, a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
        """Returns a @ b.T over each group along K, as [groups, *shape].

        A loop over microbatches may instead have that added to its float32 sum.
        """

        def with_squares(gemm: GroupedGemm, a: Operand, b: Operand) -> tuple[jax.Array, jax.Array]:
            return kernel.by_k_with_squares(a, b, gemm.groups, gemm.packed_operands, dtype, shape)

        return accumulable(
            functools.partial(GroupedGemm._by_k, shape=shape, dtype=dtype),
            lambda total, gemm, a, b: gemm.add_by_k(total, a, b),
            *(self, a, b),
            with_squares=with_squares if self.in_kernel and can_sum_squares(shape, a, b) else None,
        )

    def add_by_k(self, accumulator: Accumulator, a: Operand, b: Operand) -> jax.Array:
        """Returns the accumulator's total with the result of `by_k` added."""
        shape = accumulator.total.shape[-2:]
        if self.in_kernel and can_accumulate(accumulator, a, b):
            return kernel.by_k(a, b, self.groups, self.packed_operands, jnp.float32, shape, accumulator)
        return accumulator.add(self._by_k(a, b, shape, jnp.float32))

    def _by_k(self, a: Operand, b: Operand, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        by_xla = portable.by_k if self.is_portable else reference.by_k
        by_k = functools.partial(kernel.by_k, shape=shape) if self.in_kernel else by_xla
        return by_k(a, b, self.groups, self.packed_operands, dtype)[:, : shape[0], : shape[1]]
