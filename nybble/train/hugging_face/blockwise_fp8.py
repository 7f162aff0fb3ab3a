"""The FP8 in which DeepSeek, Qwen and others publish models: E4M3 codes, with a scale for each block of a matrix.

Its scales need not be powers of two, so no recipe keeps such weights as they are. They are read as plain weights.
"""

import numpy as np

from nybble.train.errors import UserError
from nybble.train.models.families.settings import Json, refuse_others

METHOD = "fp8"
"""The `quant_method` of its `quantization_config`."""
SCALES = "_scale_inv"
"""What follows a matrix's name in that of its scales. Despite the name, they multiply the codes."""


def block_size(settings: Json) -> tuple[int, int]:
    """Checks a `quantization_config`, and returns the rows and the columns of a block."""
    refuse_others(settings, {"fmt": "e4m3", "activation_scheme": "dynamic"})
    match settings.get("weight_block_size"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise UserError("a quantization_config with quant_method fp8 is implemented only with a weight_block_size")


def dequantize(codes: np.ndarray, scales: np.ndarray, block: tuple[int, int], name: str) -> np.ndarray:
    """Returns a matrix in float32. The blocks at its edges may be short. Errors call it `name`."""
    if codes.ndim != 2 or scales.shape != tuple(
        -(-size // side) for size, side in zip(codes.shape, block, strict=True)
    ):
        raise UserError(f"{name} is {list(codes.shape)}, which {list(scales.shape)} blocks of {list(block)} do not fit")
    rows, columns = (np.arange(size) // side for size, side in zip(codes.shape, block, strict=True))
    return codes.astype(np.float32) * scales.astype(np.float32)[rows][:, columns]
