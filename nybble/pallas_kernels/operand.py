"""Quantised matrices in the form that the quantiser hands to a GEMM."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import folding
from nybble.framework.formats import Format
from nybble.framework.padding import pad_to_multiple
from nybble.framework.qtensor import QTensor
from nybble.framework.recipes import Quantizer
from nybble.pallas_kernels.quantize import scale_tiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A matrix as its data times each of its scales, with the contracted axis K last. Any padding is zero.

    If each group has its own matrix, they are stacked along a first axis. A matrix whose rows or K fall into groups has
    a tensor scale for each group, and its K blocks start afresh with each group along K.
    """

    data: jax.Array
    """[rows, K], in FP4, FP8 or bfloat16, or unquantised."""
    k_block_scales: jax.Array | None = None
    """float32[ceil(K / k_block), rows]."""
    tensor_scale: jax.Array | None = None
    row_scales: jax.Array | None = None
    """float32[unpadded rows], all powers of two. If K falls into groups, [groups, rows]."""
    block_scales: jax.Array | None = None
    """Replaces `k_block_scales` for tensor cores that apply scales, laid out and padded as `scale_tiles.py` says."""
    low_rank: jax.Array | None = None
    """[rows, rank]: a few more elements along K, unquantised and under no scale. Only 8-bit operands have them."""
    bias: jax.Array | None = None
    """float32[rows], under no scale. The right operand's is added to each row of the product, times that row's entry of
    the left operand's, if it has one."""
    k_block: int | None = dataclasses.field(default=None, metadata={"static": True})
    k_first: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether `data` is [K, rows] instead, which tensor cores can read in 16 bits but not in 8."""
    portable: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether it is for `gemm/portable.py`."""

    @property
    def rows(self) -> int:
        return self.data.shape[-1 if self.k_first else -2]

    @property
    def k(self) -> int:
        return self.data.shape[-2 if self.k_first else -1]

    def map_rows(self, function: Callable[[jax.Array, int], jax.Array]) -> "Operand":
        """Applies `function(array, axis)` to each array that has an axis of rows. The axis counts from the end."""
        return dataclasses.replace(
            self,
            data=function(self.data, -1 if self.k_first else -2),
            k_block_scales=None if self.k_block_scales is None else function(self.k_block_scales, -1),
            row_scales=None if self.row_scales is None else function(self.row_scales, -1),
            low_rank=None if self.low_rank is None else function(self.low_rank, -2),
            bias=None if self.bias is None else function(self.bias, -1),
        )

    def with_low_rank(self, part: jax.Array) -> "Operand":
        return dataclasses.replace(self, low_rank=pad_to_multiple(part, self.rows, 1))

    def with_bias(self, bias: jax.Array) -> "Operand":
        return dataclasses.replace(self, bias=pad_to_multiple(bias.astype(jnp.float32), self.rows))

    def padded(self, multiple: int) -> "Operand":
        k_block_scales = None if self.k_block_scales is None else pad_to_multiple(self.k_block_scales, multiple)
        return dataclasses.replace(
            self, data=pad_to_multiple(self.data, multiple, multiple), k_block_scales=k_block_scales
        )


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a quantiser's result is held in an Operand.

    Short blocks, of 16 or 32 elements, are too short to scale on the accumulator. Unless the tensor cores apply their
    scales, those either multiply the codes beforehand, which is exact in bfloat16, or, if they are powers of two, are
    folded to one per K block. Other formats keep their codes, unless the matmul's other operand has 16 bits.
    """

    quantizer: Quantizer
    fold: bool = False
    for_transfer: bool = False
    """Whether the operand is bound for other devices, and so must be small."""
    native: bool = False
    """Whether the tensor cores apply block scales."""
    shared_scales: bool = False
    """Whether neighbouring rows share their scales when they are folded."""
    portable: bool = False
    """Whether cuBLAS multiplies or, if `native`, cuDNN. Folding is then over whole rows, and unless it is asked for,
    there is taken to be no FP8 for cuBLAS."""

    @property
    def format(self) -> Format:
        return self.quantizer.format

    @property
    def is_folded(self) -> bool:
        return self.fold and (folding.can_fold_rows(self.format) if self.portable else self.format.is_microscaled)

    @property
    def rounds_once(self) -> bool:
        return self.is_folded and folding.can_round_once(self.format)

    @property
    def has_short_blocks(self) -> bool:
        return not self.is_folded and (self.format.is_microscaled or self.format.is_two_level)

    @property
    def is_premultiplied(self) -> bool:
        lacks_fp8 = self.portable and not (self.fold or self.native)
        return self.quantizer.widened or lacks_fp8 or (self.has_short_blocks and not self.native)

    @property
    def is_tiled(self) -> bool:
        return self.has_short_blocks and self.native and not self.portable

    @property
    def is_packed(self) -> bool:
        """Whether codes and block scales are as in a QTensor, until `unpack` multiplies or tiles them."""
        return (self.for_transfer or self._stays_packed) and self.has_short_blocks

    @property
    def _stays_packed(self) -> bool:
        return self.portable and self.native

    @property
    def is_written_by_xla(self) -> bool:
        """Whether the quantiser's kernel has no part in it."""
        return self.is_packed or (self.quantizer.widened and not self.has_short_blocks)

    @property
    def dtype(self) -> DTypeLike:
        if self.is_packed and self.format.element.bits == 4:
            return jnp.uint8
        if self.is_packed or self.is_tiled:
            return self.format.element.dtype
        return jnp.bfloat16 if self.is_premultiplied else folding.folded_element(self.format).dtype

    @property
    def scale_dtype(self) -> DTypeLike:
        """The dtype of a short block's scale."""
        return jnp.float8_e8m0fnu if self.format.is_microscaled else jnp.float8_e4m3fn

    @property
    def k_block(self) -> int | None:
        if (self.has_short_blocks or self.is_premultiplied or self.portable) and not self.is_packed:
            return None
        return folding.K_BLOCK if self.is_folded else self.format.block

    def unpack(self, operand: Operand) -> Operand:
        """Converts an operand from the packed form that is sent between devices to the form that the GEMM takes."""
        if not self.is_packed or self._stays_packed:
            return operand
        assert operand.k_block_scales is not None and operand.k_block is not None
        codes, scales, block = operand.data, operand.k_block_scales.mT, operand.k_block
        operand = dataclasses.replace(operand, k_block_scales=None, k_block=None)
        if not self.is_tiled:
            values = QTensor(codes, scales, None, self.format, -1, scales.shape[-1] * block).dequantize()
            return dataclasses.replace(operand, data=values.astype(jnp.bfloat16))
        side = scale_tiles.ROWS
        codes = pad_to_multiple(codes, side, side * self.format.element.bits // 8)
        scales = pad_to_multiple(scales.view(jnp.uint8), side, side // block)  # E8M0 has no zero to pad with.
        tiled = scale_tiles.tile(scales).view(self.scale_dtype)
        return dataclasses.replace(operand, data=codes.view(self.format.element.dtype), block_scales=tiled)
