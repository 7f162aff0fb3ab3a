"""What attention's backends are given."""

import dataclasses
import math
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework.attention_modes import BLOCK, Mode, get_mode
from nybble.framework.masks import PADDING, Band, Segments
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels.mosaic import Ref

ATTENTION_OUTPUT_NAME = "attention_output"
"""The checkpoint name of a forward kernel's results. A remat policy that saves it never runs that kernel again."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of `nybble.attention`."""

    causal: bool = True
    window: int | None = None
    precision: str = "bf16"
    scale: float | None = None
    soft_cap: float | None = None
    return_lse: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        get_mode(self.precision)
        if self.window is not None and not (isinstance(self.window, numbers.Integral) and self.window > 0):
            raise ValueError(f"A window is a number of keys, the query's own included, so it cannot be {self.window}.")
        for name, value in (("scale", self.scale), ("soft_cap", self.soft_cap)):
            if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                raise ValueError(f"{name} must be None or a positive Python number, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class Call:
    """All that decides which backends can run one use of attention."""

    options: Options
    dtype: DTypeLike
    head_size: int
    value_size: int
    has_sinks: bool = False
    off_diagonal: bool = False
    """Whether the keys are an earlier part of the sequence than the queries, as in ring attention."""
    has_block_mask: bool = False
    mask_block: int = BLOCK
    """The side of the block mask's blocks, which is 1 for a mask of single tokens."""
    offset: int = 0
    """The number of keys minus the number of queries. The last query has the position of the last key."""

    @property
    def band(self) -> Band:
        return Band(self.options.causal and not self.off_diagonal, self.options.window, self.offset)

    @property
    def kernels_unsupported_reason(self) -> str | None:
        """Why neither Hopper's kernels nor Blackwell's can run this call, or None."""
        if self.dtype not in (jnp.bfloat16, jnp.float16):
            return "needs bfloat16 or float16"
        if self.mask_block == 1:
            return "has no mask of single tokens"
        return "needs head sizes up to 256" if max(self.head_size, self.value_size) > 256 else None

    def rounds_values(self, length: int) -> bool:
        """Whether any P and V may be rounded. They never are on the diagonal, so one block alone has none."""
        return self.mode.values is not None and (self.off_diagonal or self.offset != 0 or length > BLOCK)

    @property
    def mode(self) -> Mode:
        return get_mode(self.options.precision)

    @property
    def scale(self) -> float:
        return float(self.options.scale or self.head_size**-0.5)

    @property
    def soft_cap(self) -> float | None:
        return self.options.soft_cap and float(self.options.soft_cap)


class Codes(NamedTuple):
    """A tensor as 8-bit tensor cores take it: its values are `data` times float32 `scales`."""

    data: Ref
    scales: Ref


class Operands(NamedTuple):
    """Arrays of [batch, seq, heads, size], padded to the backend's multiple and rounded as the mode says."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    rounded_v: jax.Array | None
    segments: Segments | None
    block_mask: jax.Array | None
    """bool[batch, key-value heads or 1, block of queries, block of keys]."""
    codes: tuple[Codes, Codes] | None = None
    """In an 8-bit mode, Q with a scale for each token, and K with one for each block."""

    def widened(self, head_size: int, value_size: int) -> "Operands":
        """Pads the heads to a kernel's sizes, and gives all padding tokens the same segment id."""
        q, k, v, rounded_v, segments, *_ = self
        q, k, v = pad_to_multiple(q, head_size), pad_to_multiple(k, head_size), pad_to_multiple(v, value_size)
        rounded_v = None if rounded_v is None else pad_to_multiple(rounded_v, value_size)
        segments = jax.tree.map(lambda ids: jnp.maximum(ids, PADDING), segments)
        return self._replace(q=q, k=k, v=v, rounded_v=rounded_v, segments=segments)


class Statistics(NamedTuple):
    """The softmax statistics of each query over all its keys, as float32[batch, heads, seq], for the backward pass."""

    lse: jax.Array
    """The log of the softmax's denominator; minus infinity for a query that sees nothing."""
    delta: jax.Array
    """The sum of dO * O over the head dimension, as in dS = P * (dP - delta)."""
