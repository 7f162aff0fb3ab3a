"""The GEMM of two quantised operands."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.activations import GatedActivation, GatedDerivatives, activate_with_derivatives
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm import kernel, portable, reference
from nybble.pallas_kernels.gemm.gated import GradientEpilogue, run_of
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.bounded import BoundedGradient, row_norms
from nybble.pallas_kernels.quantize.deferred import Activated


def gemm(a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike, *, in_kernel: bool) -> jax.Array:
    """Returns a @ b.T, accumulated in float32, with the operands' padding cut off to leave `shape`."""
    if a.portable:
        return portable.gemm(a, b, shape, dtype)
    product = kernel.gemm(a, b, dtype, shape=shape) if in_kernel else reference.gemm(a, b, dtype)
    return product[: shape[0], : shape[1]]


def add_gemm(accumulator: Accumulator, a: Operand, b: Operand, *, in_kernel: bool) -> jax.Array:
    """Returns the accumulator's total with a @ b.T added, by the kernel's epilogue where that can be."""
    if in_kernel and kernel.can_accumulate(accumulator, a, b):
        return kernel.gemm(a, b, jnp.float32, accumulator, accumulator.total.shape[1:])
    rows, columns = accumulator.total.shape[1:]
    return accumulator.add(gemm(a, b, (rows, columns), jnp.float32, in_kernel=in_kernel))


def gemm_with_activation(
    a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike, activation: GatedActivation, *, in_kernel: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns a @ b.T, whose columns are gates and then values, and their activation."""
    if not (in_kernel and kernel.can_pair_columns(shape[1])):
        product = gemm(a, b, shape, dtype, in_kernel=in_kernel)
        return product, activation(floats.as_stored(product))
    product, active = kernel.gemm_with_activation(a, b, activation, dtype)
    return product[: shape[0]], active[: shape[0]]


def gemm_with_chain_rule(dy: Operand, w: Operand, activated: Activated, *, in_kernel: bool) -> Activated:
    """Returns the gradient of an activation's gates and values. That of its result is dy @ w.T."""
    (tokens, features), dtype = activated.shape, activated.dtype
    if not (in_kernel and kernel.can_fuse_derivatives(2 * features, dtype)):
        return activated.pull_back(gemm(dy, w, (tokens, features), dtype, in_kernel=in_kernel))
    parts = kernel.gemm_with_chain_rule(dy, w, activated)
    return dataclasses.replace(activated, parts=tuple(each[:tokens] for each in parts))


def gemm_with_derivatives(
    a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike, activation: GatedActivation, *, in_kernel: bool
) -> tuple[jax.Array, GatedDerivatives]:
    """Returns the activation of a @ b.T and its derivatives. If the epilogue computes them, a @ b.T is never stored."""
    if a.portable:
        return portable.gemm_with_derivatives(a, b, shape, dtype, activation)
    if not (in_kernel and kernel.can_fuse_derivatives(shape[1], dtype)):
        return activate_with_derivatives(gemm(a, b, shape, dtype, in_kernel=in_kernel), activation)
    active, codes, scales = kernel.gemm_with_derivatives(a, b, activation, dtype)
    return active[: shape[0]], GatedDerivatives(codes, scales).first(shape[0])


def gemm_through_activation(
    dy: Operand, w: Operand, derivatives: GatedDerivatives, features: int, *, in_kernel: bool
) -> tuple[Operand, Operand]:
    """Returns the gradient of the gates and values and its transpose, quantised. The activation's is dy @ w.T."""
    if dy.block_scales is not None:
        return kernel.gemm_through_activation_with_scales(dy, w, derivatives, features)
    gradient = BoundedGradient.of(derivatives, row_norms(dy), row_norms(w), features)
    if not in_kernel:
        return gradient.operands(*gradient.factors.codes(reference.gemm(dy, w, jnp.bfloat16)[:, :features]))
    epilogue, extra, shape = GradientEpilogue(run=run_of(features)), (gradient.factors, None), (-1, features)
    return gradient.operands(
        *kernel.dense("gemm_swiglu_gradient", dy, w, epilogue, jnp.bfloat16, extra=extra, shape=shape)
    )
