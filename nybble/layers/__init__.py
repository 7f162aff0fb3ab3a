"""Flax NNX modules. They take keyword arguments and need no mesh."""

from nybble.layers.attention import Attention
from nybble.layers.latent_attention import LatentAttention
from nybble.layers.linear import Linear
from nybble.layers.mlp import MLP
from nybble.layers.moe import MoE
from nybble.layers.ngpt import NormalizedTransformer
from nybble.layers.norm import RMSNorm
from nybble.layers.sparse import BlockSparseLinear
from nybble.layers.transformer import Block, Transformer

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "BlockSparseLinear",
    "LatentAttention",
    "Linear",
    "MoE",
    "NormalizedTransformer",
    "RMSNorm",
    "Transformer",
]
