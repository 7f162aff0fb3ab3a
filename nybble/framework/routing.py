"""The router of an MoE layer: from logits to the experts that each token takes, with its losses and statistics.

Everything is computed in float32, on arrays of [..., seq, experts]. Only token rounding looks beyond a token's own
sequence, so nothing else depends on how a batch is split.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework import floats
from nybble.framework.arguments import look_up

_SCORES = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}

type _Counts = tuple[jax.Array, jax.Array]


class Routing(NamedTuple):
    scores: jax.Array
    chosen: jax.Array
    """Marks each token's top k experts. Padding has none."""
    allowed: jax.Array
    """Marks the experts that each token could have taken."""


class RouterStatistics(NamedTuple):
    """Sums over the tokens that are not padding, so that those of microbatches add up."""

    tokens: jax.Array
    loss: jax.Array
    """The auxiliary losses, each times its coefficient. Divide by the number of tokens, and add to the mean loss."""
    balance_loss: jax.Array
    """The load-balancing loss, which is 1 for each token when the load is even."""
    z_loss: jax.Array
    entropy: jax.Array
    """The entropy of each token's normalised scores, in nats."""
    load: jax.Array
    """int32[experts]: how many tokens chose each expert, before any were dropped or added."""
    dropped: jax.Array
    """How many choices were dropped because the expert was full."""


@dataclasses.dataclass(frozen=True)
class Router:
    """The rules of routing. `nybble.layers.MoE` documents the fields."""

    experts: int
    top_k: int
    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int | None = None
    capacity_factor: float | None = None
    token_rounding: bool = False
    balance_loss: float = 0.01
    z_loss: float = 0.0
    group_best: int | None = None

    def __post_init__(self) -> None:
        look_up("score function", self.score, _SCORES)
        if not 0 < self.top_k <= self.experts:
            raise ValueError(f"top_k = {self.top_k} must be from 1 to experts = {self.experts}.")
        if self.groups < 1 or self.experts % self.groups:
            raise ValueError(f"groups = {self.groups} must divide experts = {self.experts}.")
        fewest = math.ceil(self.top_k * self.groups / self.experts)
        if self.groups > 1 and self.top_groups is None:
            raise ValueError(f"groups = {self.groups} limits nothing without top_groups.")
        if self.top_groups is not None and not fewest <= self.top_groups <= self.groups:
            raise ValueError(f"top_groups = {self.top_groups} must be from {fewest}, to hold top_k, to {self.groups}.")
        if self.group_best is not None and not 0 < self.group_best <= self.experts // self.groups:
            raise ValueError(f"group_best = {self.group_best} must be from 1 to the size of a group.")
        if self.capacity_factor is not None and not 0 < self.capacity_factor < math.inf:
            raise ValueError(f"capacity_factor must be None or a positive number, not {self.capacity_factor}.")
        if self.capacity_factor is not None and self.token_rounding:
            raise ValueError("capacity_factor and token_rounding both set an expert's load: choose one.")

    def choose(self, logits: jax.Array, bias: jax.Array | None, mask: jax.Array) -> Routing:
        """Picks each token's experts.

        `bias` affects the choice but not the weights, and `mask` is false for padding.
        """
        scores = _SCORES[self.score](logits)
        ranking, allowed = lax.stop_gradient(scores if bias is None else scores + bias), mask[..., None]
        if self.top_groups is not None:
            grouped = ranking.reshape(*ranking.shape[:-1], self.groups, -1)
            best = jnp.sum(lax.top_k(grouped, self.group_best or math.ceil(self.top_k / self.top_groups))[0], -1)
            allowed &= jnp.broadcast_to(_top(best, self.top_groups)[..., None], grouped.shape).reshape(ranking.shape)
            ranking = jnp.where(allowed, ranking, -jnp.inf)
        chosen = _top(ranking, self.top_k) & mask[..., None]
        return Routing(scores, chosen, chosen | allowed)

    def weights(self, scores: jax.Array, chosen: jax.Array) -> jax.Array:
        weights = jnp.where(chosen, scores, 0)
        return self.scale * (_normalized(weights) if self.normalize else weights)

    def within_capacity(self, chosen: jax.Array) -> jax.Array:
        """Drops the choices beyond an expert's capacity. Each sequence has its own quota, and early tokens go first."""
        if self.capacity_factor is None:
            return chosen
        choices = jnp.sum(chosen, (-2, -1), keepdims=True)
        return chosen & (jnp.cumsum(chosen, -2) <= jnp.ceil(choices * self.capacity_factor / self.experts))

    def statistics(
        self,
        logits: jax.Array,
        routing: Routing,
        kept: jax.Array,
        mask: jax.Array,
        sum_over_devices: Callable[[_Counts], _Counts] = lambda counts: counts,
    ) -> RouterStatistics:
        """Where devices split each sequence, `sum_over_devices` sums over them. The devices' results add up."""
        probabilities = jnp.where(mask[..., None], _normalized(routing.scores), 0)
        counts, tokens = jnp.sum(routing.chosen, -2), jnp.sum(mask, -1, keepdims=True)
        all_counts, all_tokens = sum_over_devices((counts, tokens))
        # Each sequence adds its token count times the sum over experts of (relative load x mean probability).
        balance = jnp.sum(all_counts * jnp.sum(probabilities, -2) / jnp.maximum(all_tokens, 1)) * (
            self.experts / self.top_k
        )
        z = jnp.sum(jnp.where(mask, jax.nn.logsumexp(logits, -1) ** 2, 0))
        return RouterStatistics(
            tokens=jnp.sum(tokens),
            loss=self.balance_loss * balance + self.z_loss * z,
            balance_loss=balance,
            z_loss=z,
            entropy=jnp.sum(jax.scipy.special.entr(lax.stop_gradient(probabilities))),
            load=jnp.sum(counts, range(counts.ndim - 1)),
            dropped=jnp.sum(routing.chosen & ~kept),
        )


def round_tokens(routing: Routing, tile: int) -> jax.Array:
    """Applies SonicMoE's token rounding to [tokens, experts]: each expert takes the nearest multiple of `tile` tokens.

    An expert ranks the tokens that chose it by their normalised weights, and after them the rest by their scores.
    """
    scores, chosen, allowed = routing
    counts = jnp.round(jnp.sum(chosen, 0) / tile).astype(jnp.int32) * tile
    # The bits of a float32 between 0 and 1 leave room for a flag above them.
    bits = jnp.clip(floats.to_bits(jnp.where(chosen, _normalized(jnp.where(chosen, scores, 0)), scores)), 0, 2**30 - 1)
    keys = jnp.where(allowed, bits + jnp.where(chosen, 2**30, 0), -1)
    last = jnp.take_along_axis(jnp.sort(keys, 0, descending=True), jnp.clip(counts - 1, 0, len(keys) - 1)[None], 0)
    above, tied = keys > last, keys == last
    return allowed & (above | (tied & (jnp.cumsum(tied, 0) <= counts - jnp.sum(above, 0))))


def _top(x: jax.Array, count: int) -> jax.Array:
    """Marks exactly the `count` largest entries of the last axis, even with ties and NaNs."""
    return jnp.any(lax.top_k(x, count)[1][..., None] == jnp.arange(x.shape[-1]), -2)


def _normalized(x: jax.Array) -> jax.Array:
    total = jnp.sum(x, -1, keepdims=True)
    return x / jnp.where(total == 0, 1, total)
