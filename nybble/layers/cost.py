"""Asks a model's layers what work they do."""

import math
from collections.abc import Iterator

from flax import nnx

from nybble.layers.conversion import stock_matmuls
from nybble.layers.layer import Layer, modules_of
from nybble.layers.moe import MoE
from nybble.layers.operations import ExpertMatmul, Matmul, Operation
from nybble.parallel.matmul.weights import Split
from nybble.parallel.mesh import Axes


def operations(module: nnx.Module, axes: Axes) -> Iterator[Operation]:
    """The work for one token of a module that has been sharded over `axes`, with that of Flax's own linear layers."""
    for layer in modules_of(module, Layer).values():
        yield from layer.operations()
    for inputs, outputs, recipe, _ in stock_matmuls(module):
        yield Matmul(inputs, outputs, recipe, Split.by_tokens(axes))


def flops_per_token(model: Layer, seq_len: int) -> int:
    """Forward and backward. Scores outside the causal window, idle experts and recomputation do not count, and nor
    does the gradient of a frozen weight.

    Removed blocks do, so that a sparse run's rate compares with a dense one's.
    """
    work = list(operations(model, model.axes))
    frozen = [each for each in work if isinstance(each, Matmul | ExpertMatmul) and each.frozen_bits]
    forward, wgrads = (2 * round(math.fsum(each.flops(seq_len) for each in some) / 2) for some in (work, frozen))
    return 3 * forward - wgrads


def expert_rows(model: nnx.Module, axes: Axes, tokens: int) -> int:
    """The most rows that a device's experts take in one layer from a microbatch of `tokens`, under an even load."""
    top_k = max((layer.rules.top_k for layer in modules_of(model, MoE).values()), default=0)
    return tokens // axes.tokens.size * top_k * axes.expert_tensor.size
