"""Where our kernels round P and V, and how they round P to values that bfloat16 holds exactly."""

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework.attention_modes import BLOCK, is_off_diagonal, whole_blocks
from nybble.framework.formats import Format
from nybble.framework.scales import TensorScale
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention.call import Call, Operands
from nybble.pallas_kernels.attention.registers import WGMMA, Registers
from nybble.pallas_kernels.quantize.rounding import block_scale, round_magnitude


def rounded_tiles(call: Call, operands: Operands) -> jax.Array | np.ndarray:
    """Marks the tiles in which the mode rounds, as bool[batch or 1, block of queries, block of keys]."""
    queries, keys = (np.arange(x.shape[1] // BLOCK) for x in operands[:2])
    tiles = (is_off_diagonal(keys - queries[:, None], call.offset) | call.off_diagonal)[None]
    return (
        tiles if operands.segments is None else whole_blocks(operands.v.shape[:2], operands.segments)[:, None] & tiles
    )


def round_weights(weights: jax.Array, format: Format, registers: Registers = WGMMA) -> jax.Array:
    """Rounds one block of P. Each row's largest weight must be `format.reach`."""
    unscaled = TensorScale(*np.array([1, 1, 1, 1 / format.element.largest], np.float32))

    def round_run(run: jax.Array) -> jax.Array:
        scale = block_scale(format, jnp.max(run, 1), unscaled)
        codes = round_magnitude(registers.scale_rows(run, scale.encode), format.element)
        return registers.scale_rows(codes, scale.decode)

    if format.block is None:
        return round_magnitude(weights, format.element)
    return jnp.concatenate([round_run(run) for run in mosaic.split_columns(weights, format.block)], 1)
