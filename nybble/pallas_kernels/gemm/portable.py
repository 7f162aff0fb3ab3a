"""The GEMM of the portable backends, which XLA hands to cuBLAS, or to cuDNN if the operands have block scales.

Row scales and tensor scales are applied to the result, and XLA fuses that into whatever reads it.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.framework import floats, scales
from nybble.framework.activations import DERIVATIVE_BLOCK, DERIVATIVE_FORMAT, GatedActivation, GatedDerivatives
from nybble.framework.padding import join_last_axes, pad_to_multiple, split_last_axis
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.portable import row_major, unstored
from nybble.pallas_kernels.quantize.scale_tiles import ROWS


def gemm(a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    return _finish(a, b, shape, dtype, _unscaled(a, b, dtype))


def _unscaled(a: Operand, b: Operand, dtype: DTypeLike) -> jax.Array:
    return (product if a.k_block is None else _block_scaled_product)(a, b, unscaled_dtype(a, b, dtype))


def _finish(a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike, total: jax.Array) -> jax.Array:
    of_a, of_b = (None if x.row_scales is None else x.row_scales[:size] for x, size in zip((a, b), shape, strict=True))
    total = with_tensor_scales(scaled(total[: shape[0], : shape[1]], of_a, of_b), a.tensor_scale, b.tensor_scale)
    if a.low_rank is not None and b.low_rank is not None:
        total += product(Operand(a.low_rank[: shape[0]]), Operand(b.low_rank[: shape[1]]), total.dtype)
    return total.astype(dtype)


def product(a: Operand, b: Operand, dtype: DTypeLike) -> jax.Array:
    """Returns a.data @ b.data.T, for each matrix of a stack. The two may be padded to different lengths along K."""
    axes = [x.data.ndim - 1 - x.k_first for x in (a, b)]
    left, right = (lax.slice_in_dim(x.data, 0, min(a.k, b.k), axis=axis) for x, axis in zip((a, b), axes, strict=True))
    if max(sizes := (left.dtype.itemsize, right.dtype.itemsize)) > 1:
        common = jnp.result_type(*(x for x, size in zip((left, right), sizes, strict=True) if size > 1))
        left, right = left.astype(common), right.astype(common)
    # This precision has cuBLAS promote its sums of FP8 to float32, and keeps it from multiplying float32 as TF32.
    precision = None if left.dtype.itemsize == 2 else lax.Precision.HIGHEST
    stack = tuple(range(left.ndim - 2))
    return lax.dot_general(left, right, ((axes[:1], axes[1:]), (stack, stack)), precision, dtype)


def unscaled_dtype(a: Operand, b: Operand, dtype: DTypeLike) -> DTypeLike:
    """The dtype of a product that is yet to be scaled. Only powers of two can be applied after rounding to bfloat16."""
    is_exact = dtype == jnp.bfloat16 and a.tensor_scale is None and b.tensor_scale is None
    return dtype if is_exact else jnp.float32


def scaled(total: jax.Array, of_rows: jax.Array | None, of_columns: jax.Array | None) -> jax.Array:
    total = total if of_rows is None else total * of_rows[..., :, None]
    return total if of_columns is None else total * of_columns[..., None, :]


def with_tensor_scales(total: jax.Array, *factors: jax.Array | None) -> jax.Array:
    """Two small scales must not be multiplied together first. Unlike a barrier, this prevents that inside a fusion."""
    for factor in factors:
        total = total if factor is None else lax.reduce_precision(total * factor, 8, floats.FRACTION_BITS)
    return total


def _block_scaled_product(a: Operand, b: Operand, dtype: DTypeLike) -> jax.Array:
    """Multiplies packed operands. XLA calls cuDNN from Blackwell on, and elsewhere dequantises them."""

    def in_whole_tiles(x: Operand) -> tuple[jax.Array, jax.Array]:
        assert x.k_block_scales is not None and x.k_block is not None
        is_fp4 = x.data.dtype == jnp.uint8
        codes = pad_to_multiple(x.data, ROWS, ROWS // 2 if is_fp4 else ROWS)
        # E8M0 has no zero to pad with.
        block_scales = pad_to_multiple(x.k_block_scales.T.view(jnp.uint8), ROWS, ROWS // x.k_block)
        return codes.view(jnp.float4_e2m1fn) if is_fp4 else codes, block_scales.view(x.k_block_scales.dtype)

    (left, of_left), (right, of_right) = map(in_whole_tiles, (a, b))
    return jax.nn.scaled_matmul(left[None], right[None], of_left[None], of_right[None], jnp.dtype(dtype))[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainDerivatives(GatedDerivatives):
    """An activation's derivatives in their own order, which XLA reads faster than that of the tensor cores' registers.

    `codes` is uint16[tokens, blocks, elements], with the gate's code in the low byte and the value's in the high one,
    so that one pass writes both.
    """

    def chain(self, gradient: jax.Array) -> jax.Array:
        codes = (self.codes[:, None] >> 8 * lax.iota(jnp.uint16, 2)[:, None, None]).astype(jnp.uint8)
        wide = codes.view(DERIVATIVE_FORMAT.element.dtype).astype(jnp.float32)
        derivatives = join_last_axes(wide * self.scales.T.reshape(len(wide), 2, -1, 1))
        return join_last_axes(derivatives[..., : gradient.shape[1]] * gradient[:, None]).astype(gradient.dtype)


def gemm_with_derivatives(
    a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike, activation: GatedActivation
) -> tuple[jax.Array, GatedDerivatives]:
    finish = functools.partial(_finish, a, b, shape, dtype)
    return activate_with_derivatives(_unscaled(a, b, dtype), activation, finish)


def activate_with_derivatives(
    source: jax.Array, activation: GatedActivation, finish: Callable[[jax.Array], jax.Array] = lambda x: x
) -> tuple[jax.Array, GatedDerivatives]:
    """Returns the values that `activations.activate_with_derivatives` does for `finish(source)`.

    It makes three passes. Barriers keep them apart, since XLA would store in float32 whatever they have in common.
    """

    def activate(source: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        halves = jnp.split(x := finish(source), 2, -1)
        gates, values = (unstored(split_last_axis(each, DERIVATIVE_BLOCK)).astype(jnp.float32) for each in halves)
        active, *derivatives = activation.with_derivatives(gates, values, jax.nn.sigmoid)
        return join_last_axes(active.astype(x.dtype))[:, : x.shape[1] // 2], derivatives

    # Integers keep NaN, and one reduction of both reads the source once.
    bits = [floats.to_bits(jnp.abs(each)) for each in activate(source)[1]]
    largest = lax.reduce(bits, [0, 0], lambda x, y: [*map(jnp.maximum, x, y)], [2])
    scale = scales.block_scale(DERIVATIVE_FORMAT, row_major(floats.from_bits(jnp.stack(largest, 1))), None)
    source, scale = lax.optimization_barrier((source, scale))
    parts = (each * scale.encode[:, part, :, None] for part, each in enumerate(activate(source)[1]))
    low, high = (each.astype(DERIVATIVE_FORMAT.element.dtype).view(jnp.uint8).astype(jnp.uint16) for each in parts)
    source, codes = lax.optimization_barrier((source, row_major(low | high << 8)))
    return activate(source)[0], PlainDerivatives(codes, join_last_axes(scale.decode).T)
