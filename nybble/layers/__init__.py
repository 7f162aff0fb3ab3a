"""Flax NNX modules. They take keyword arguments and need no mesh."""

from nybble.layers.attention import Attention, SelfAttention
from nybble.layers.attention.latent import LatentAttention
from nybble.layers.delta_net import GatedDeltaNet
from nybble.layers.layer import Division, Layer
from nybble.layers.linear import Linear
from nybble.layers.linear.calibration import calibrate
from nybble.layers.linear.sparse import BlockSparseLinear
from nybble.layers.mlp import MLP
from nybble.layers.moe import MoE
from nybble.layers.norm import RMSNorm
from nybble.layers.operations import Work
from nybble.layers.transformer import Block, Transformer
from nybble.layers.transformer.ngpt import NormalizedTransformer

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "BlockSparseLinear",
    "Division",
    "GatedDeltaNet",
    "LatentAttention",
    "Layer",
    "Linear",
    "MoE",
    "NormalizedTransformer",
    "RMSNorm",
    "SelfAttention",
    "Transformer",
    "Work",
    "calibrate",
]
