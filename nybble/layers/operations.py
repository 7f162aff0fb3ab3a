"""The kinds of work that a layer can say it does. The planner knows what each costs on a mesh."""

import dataclasses

from nybble.framework.recipes import Recipe
from nybble.parallel.matmul.weights import Split


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A token by a weight of [inputs, outputs]."""

    inputs: int
    outputs: int
    recipe: Recipe
    split: Split
    saved_bytes_per_output: int | None = 0
    """What the backward pass keeps of the result, for an activation that follows. None is the activations' own size."""
    frozen_bits: int | None = None
    """The bits in which each element of the weight is stored if it is frozen, and so has no gradient."""
    adapter_rank: int = 0
    """The ranks of its adapters together. Their FLOPs are too few to count."""

    def flops(self, seq_len: int) -> float:
        return 2 * self.inputs * self.outputs


@dataclasses.dataclass(frozen=True)
class ExpertMatmul:
    """A token by the weights of `top_k` experts. It travels before the first matmul and after the last."""

    experts: int
    top_k: int
    inputs: int
    outputs: int
    recipe: Recipe
    split: Split
    is_first: bool
    frozen_bits: int | None = None
    adapter_rank: int = 0

    def flops(self, seq_len: int) -> float:
        return 2 * self.top_k * self.inputs * self.outputs


@dataclasses.dataclass(frozen=True)
class Routing:
    """Scoring a token for each expert."""

    width: int
    experts: int

    def flops(self, seq_len: int) -> float:
        return 2 * self.width * self.experts


@dataclasses.dataclass(frozen=True)
class SoftmaxAttention:
    """A query's attention to the earlier keys within its window."""

    heads: int
    kv_heads: int
    size: int
    """That of a key plus that of a value."""
    window: int | None = None
    has_qk_norm: bool = False

    def flops(self, seq_len: int) -> float:
        window = min(self.window or seq_len, seq_len)
        return 2 * (window - window**2 / (2 * seq_len)) * self.heads * self.size


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    """A token's step of the gated delta rule, with the convolution before it and the gated norm after."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int

    def flops(self, seq_len: int) -> float:
        """Each head's state is read for the key, updated, and read for the query. What chunking adds does not count."""
        return 6 * self.heads * self.key_size * self.value_size


@dataclasses.dataclass(frozen=True)
class Work:
    """Anything else that a layer does for a token, such as an activation function."""

    matmul_flops: float = 0
    """In the forward pass, on 16-bit tensor cores."""
    saved: float = 0
    """How many activations the backward pass keeps."""

    def flops(self, seq_len: int) -> float:
        return self.matmul_flops


type Operation = Matmul | ExpertMatmul | Routing | SoftmaxAttention | DeltaRule | Work
"""`flops` is of the forward pass, for one token of a sequence of that length."""
