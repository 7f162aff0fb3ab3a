"""Train language models in MXFP8 and NVFP4 with JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from nybble.framework.block_sparse import BlockSparse
from nybble.framework.qtensor import QTensor, quantize
from nybble.framework.recipes import Quantizer, Recipe
from nybble.parallel.attention import attention
from nybble.parallel.block_sparse_matmul import block_sparse_matmul
from nybble.parallel.grouped_matmul import grouped_matmul
from nybble.parallel.matmul import matmul

if TYPE_CHECKING:
    from nybble import layers

__all__ = [
    "BlockSparse",
    "QTensor",
    "Quantizer",
    "Recipe",
    "attention",
    "block_sparse_matmul",
    "grouped_matmul",
    "layers",
    "matmul",
    "quantize",
]


def __getattr__(name: str) -> ModuleType:
    """`nybble.layers` loads on first use, so that the operations alone do not pay for Flax."""
    if name == "layers":
        return importlib.import_module("nybble.layers")
    raise AttributeError(f"module 'nybble' has no attribute {name!r}")
