"""Rotary position embeddings."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework.arguments import look_up


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position embedding. The fields after `base` are the keys of `model.rope_scaling`."""

    base: float
    kind: str = "none"
    factor: float = 1.0
    original_length: int = 8192
    slow_turns: float = 1.0
    fast_turns: float = 4.0
    magnitude: float = 1.0
    truncate: bool = True

    @classmethod
    def of(cls, base: float, scaling: Mapping[str, Any] | None) -> "Rope":
        rope = cls(base, **scaling or {})
        look_up("kind of RoPE scaling", rope.kind, dict.fromkeys(("none", "linear", "llama3", "yarn")))
        # YaRN's ramp may be a step, as Kimi K2's is.
        if rope.fast_turns < rope.slow_turns or (rope.fast_turns == rope.slow_turns and rope.kind != "yarn"):
            raise ValueError(f"RoPE's fast_turns = {rope.fast_turns} must exceed its slow_turns = {rope.slow_turns}.")
        if rope.kind == "none" and (rope.factor != 1 or rope.magnitude != 1):
            raise ValueError("RoPE's factor and magnitude need a kind of scaling.")
        return rope

    def tables(self, positions: jax.Array, pairs: int) -> tuple[jax.Array, jax.Array]:
        """Returns the cosine and the sine of each pair's angle at each position, as [*positions.shape, pairs]."""
        angles = positions[..., None] * self.frequencies(pairs).astype(np.float32)
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Turns x[batch, seq, heads, size] by positions[batch or 1, seq], pairing element i with i + size / 2."""
        # The barrier makes these a small table; XLA would otherwise compute them again for every head.
        cos, sin = jax.lax.optimization_barrier(self.tables(positions[..., None], x.shape[-1] // 2))
        # Slices and a flip, rather than a concatenation, let XLA write the projection's gradient in one fast pass.
        halves = x.reshape(*x.shape[:-1], 2, -1).astype(jnp.float32)
        turned = jnp.flip(halves, -2) * sin[..., None, :] * np.array([[-1], [1]], np.float32)
        return (halves * cos[..., None, :] + turned).astype(x.dtype).reshape(x.shape)

    def frequencies(self, pairs: int) -> np.ndarray:
        """Pairs that turn seldom within the original length are slowed by `factor`, and fast ones are left alone."""
        frequencies, slowed = self.base ** -(np.arange(pairs) / pairs), np.ones(pairs)
        turns = frequencies * self.original_length / (2 * math.pi)
        if self.kind == "llama3":
            slowed = np.interp(turns, (self.slow_turns, self.fast_turns), (1, 0))
        elif self.kind == "yarn":  # Its ramp is straight in a pair's number.
            fast, slow = (pairs * math.log(turns[0] / each, self.base) for each in (self.fast_turns, self.slow_turns))
            fast, slow = (math.floor(fast), math.ceil(slow)) if self.truncate else (fast, slow)
            first, last = max(fast, 0), min(slow, 2 * pairs - 1)
            slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return frequencies * (1 - slowed + slowed / self.factor)
