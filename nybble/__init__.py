"""Train language models in MXFP8 and NVFP4 with JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from nybble.framework.qtensor import QTensor, quantize
from nybble.framework.recipes import Quantizer, Recipe
from nybble.framework.sparsity.block_sparse import BlockSparse
from nybble.parallel.attention import attention
from nybble.parallel.attention.flax_attention import attention_fn
from nybble.parallel.delta_rule import gated_delta_rule
from nybble.parallel.matmul import matmul
from nybble.parallel.matmul.block_sparse import block_sparse_matmul
from nybble.parallel.matmul.einsum import dot_general, einsum
from nybble.parallel.matmul.grouped import grouped_matmul

if TYPE_CHECKING:
    from nybble import families, layers
    from nybble.layers.conversion import convert
    from nybble.train.hugging_face.loading import from_pretrained
    from nybble.train.loop.callbacks import Callback
    from nybble.train.trainer import Trainer

__all__ = [
    "BlockSparse",
    "Callback",
    "QTensor",
    "Quantizer",
    "Recipe",
    "Trainer",
    "attention",
    "attention_fn",
    "block_sparse_matmul",
    "convert",
    "dot_general",
    "einsum",
    "families",
    "from_pretrained",
    "gated_delta_rule",
    "grouped_matmul",
    "layers",
    "matmul",
    "quantize",
]


_ON_FIRST_USE = {
    "Callback": "nybble.train.loop.callbacks",
    "Trainer": "nybble.train.trainer",
    "convert": "nybble.layers.conversion",
    "from_pretrained": "nybble.train.hugging_face.loading",
}


def __getattr__(name: str) -> Any:
    """What needs Flax loads on first use, so that the operations alone do not pay for it."""
    if name in ("families", "layers"):
        return importlib.import_module(f"nybble.{name}")
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
    raise AttributeError(f"module 'nybble' has no attribute {name!r}")
