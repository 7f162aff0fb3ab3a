"""The experts of a mixture on one device, from tokens to tokens: gather, SwiGLU feed-forward, and weighted sum.

As in SonicMoE, the backward pass is left only the input x, the pre-activation H and the routing. With A = SwiGLU(H),
a row's weight g and U = dy @ down.T:

    dg = <U, A>        dH = SwiGLU'(H) (g U)        d down = (g A).T @ dy        d up = x.T @ dH
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import noise
from nybble.framework.activations import swiglu
from nybble.pallas_kernels.grouped.dispatch import Dispatch
from nybble.pallas_kernels.grouped.passes import GroupedPasses
from nybble.pallas_kernels.linear import Role
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.job import Grouping

_BY_TOKEN, _BY_FEATURE, _BOTH = (True, False), (False, True), (True, True)


def seeds(seed: jax.Array | None) -> list[jax.Array | None]:
    """For the up and the down projection."""
    return [None if seed is None else noise.substream(seed, index) for index in range(2)]


@dataclasses.dataclass(frozen=True)
class ExpertPasses:
    """x and dy are [tokens, width], `weights` float32[tokens, experts], and `kernels` the up and down operands."""

    up: GroupedPasses
    down: GroupedPasses
    ffn: int

    def forward(
        self, x: jax.Array, dispatch: Dispatch, weights: jax.Array, kernels: list[Operand], seed: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """The output, and what `backward` needs besides the arguments."""
        groups, sources, (up_seed, down_seed) = dispatch.groups, dispatch.sources(), seeds(seed)
        tokens: Any = self.up.operands(x, Role.INPUT, Grouping(groups, sources), up_seed, _BY_TOKEN)[0]
        hidden, active = self.up.gemm(groups).with_swiglu(tokens, kernels[0], 2 * self.ffn, x.dtype)
        rows: Any = self.down.operands(active, Role.INPUT, Grouping(groups), down_seed, _BY_TOKEN)[0]
        out = self.down.gemm(groups).by_rows(rows, kernels[1], x.shape[1], x.dtype)
        return dispatch.combine(out, weights), (hidden, sources)

    def backward(
        self,
        dy: jax.Array,
        x: jax.Array,
        dispatch: Dispatch,
        weights: jax.Array,
        kernels: list[Operand],
        seed: jax.Array | None,
        saved: Any,
        dtype: DTypeLike,
    ) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        """The gradients of x and of the weights, and in `dtype` those of the kernels."""
        (hidden, sources), groups, (up_seed, down_seed), width = saved, dispatch.groups, seeds(seed), x.shape[1]
        gathered, aligned = Grouping(groups, sources), Grouping(groups)
        up, down = self.up.gemm(groups), self.down.gemm(groups)

        of_dy: Any = self.down.operands(dy, Role.GRADIENT, gathered, down_seed, _BOTH)
        unweighted = down.by_rows(of_dy[0], kernels[1], self.ffn, x.dtype).astype(jnp.float32)
        gates = dispatch.to_rows(weights, sources)[:, None]
        active, pull_back = jax.vjp(swiglu, hidden.astype(jnp.float32))
        dweights = dispatch.from_rows(jnp.sum(unweighted * active, 1))
        dhidden, weighted = (each.astype(x.dtype) for each in (*pull_back(unweighted * gates), active * gates))
        of_active: Any = self.down.operands(weighted, Role.INPUT, aligned, down_seed, _BY_FEATURE)[1]
        ddown = down.by_depth(of_active, of_dy[1], (self.ffn, width), dtype)

        of_dhidden: Any = self.up.operands(dhidden, Role.GRADIENT, aligned, up_seed, _BOTH)
        dx = dispatch.combine(up.by_rows(of_dhidden[0], kernels[0], width, x.dtype))
        # The barrier stops XLA from keeping the forward pass's gathered rows for this.
        x, _ = jax.lax.optimization_barrier((x, dhidden))
        of_x: Any = self.up.operands(x, Role.INPUT, gathered, up_seed, _BY_FEATURE)[1]
        return dx, dweights, [up.by_depth(of_x, of_dhidden[1], (width, 2 * self.ffn), dtype), ddown]
