"""The GEMM for Blackwell: its main loop, its tiles, and its check at first use."""

import jax

from nybble.framework.formats import E2M1
from nybble.pallas_kernels.operand import Storage


def unsupported_reason(a: Storage, b: Storage) -> str | None:
    """Returns the reason why this kernel cannot multiply operands that are stored in this way, or None."""

    def kind(x: Storage) -> tuple[object, ...]:
        return jax.dtypes.itemsize_bits(x.dtype), x.is_tiled and (x.format.block, x.scale_dtype)

    if a.k_block or b.k_block:
        return "has no float32 scales for blocks"
    if kind(a) != kind(b):
        return "needs both operands of a matmul in as many bits, and scaled the same way"
    if a.is_tiled and a.format.block != (32 if a.format.is_microscaled else 16):
        return "has E8M0 scales for blocks of 32, and E4M3 scales for blocks of 16"
    if not a.has_short_blocks and E2M1 in (a.format.element, b.format.element):
        return "has FP4 under block scales only"
    return None
