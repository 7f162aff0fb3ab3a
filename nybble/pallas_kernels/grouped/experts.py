"""The experts of a mixture on one device, on aligned rows: a SwiGLU feed-forward layer for each group.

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
from nybble.pallas_kernels.grouped.passes import GroupedPasses
from nybble.pallas_kernels.groups import Groups
from nybble.pallas_kernels.linear import Role
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.job import Grouping

_BY_TOKEN, _BY_FEATURE, _BOTH = (True, False), (False, True), (True, True)


def seeds(seed: jax.Array | None) -> list[jax.Array | None]:
    """For the up and the down projection."""
    return [None if seed is None else noise.substream(seed, index) for index in range(2)]


@dataclasses.dataclass(frozen=True)
class ExpertPasses:
    """`kernels` are the operands of the up and the down projection. A `grouping` may gather x and dy from tokens."""

    up: GroupedPasses
    down: GroupedPasses
    width: int
    ffn: int
    dtype: DTypeLike

    @property
    def kernel_shapes(self) -> list[tuple[int, int]]:
        return [(self.width, 2 * self.ffn), (self.ffn, self.width)]

    def inputs(self, x: jax.Array, grouping: Grouping, seed: jax.Array | None) -> Operand:
        rows: Any = self.up.quantize(x, Role.INPUT, seeds(seed)[0], _BY_TOKEN, grouping)[0]
        return rows

    def expand(self, rows: Operand, groups: Groups, kernel: Operand) -> tuple[jax.Array, jax.Array]:
        """H and A."""
        return self.up.gemm(groups).with_swiglu(rows, kernel, 2 * self.ffn, self.dtype)

    def forward(
        self, rows: Operand, groups: Groups, kernels: list[Operand], seed: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Each row's unweighted output, and H."""
        hidden, active = self.expand(rows, groups, kernels[0])
        of_active: Any = self.down.quantize(active, Role.INPUT, seeds(seed)[1], _BY_TOKEN, Grouping(groups))[0]
        return self.down.gemm(groups).by_rows(of_active, kernels[1], self.width, self.dtype), hidden

    def backward(
        self,
        dy: jax.Array,
        x: jax.Array,
        grouping: Grouping,
        gates: jax.Array,
        hidden: jax.Array,
        kernels: list[Operand],
        seed: jax.Array | None,
        dtype: DTypeLike,
    ) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        """The gradients of each row and of its weight in `gates`, and in `dtype` those of the kernels."""
        groups, (up_seed, down_seed), width = grouping.groups, seeds(seed), self.width
        up, down, aligned, gates = self.up.gemm(groups), self.down.gemm(groups), Grouping(groups), gates[:, None]

        of_dy: Any = self.down.quantize(dy, Role.GRADIENT, down_seed, _BOTH, grouping)
        unweighted = down.by_rows(of_dy[0], kernels[1], self.ffn, x.dtype).astype(jnp.float32)
        active, pull_back = jax.vjp(swiglu, hidden.astype(jnp.float32))
        dgates = jnp.sum(unweighted * active, 1)
        dhidden, weighted = (each.astype(x.dtype) for each in (*pull_back(unweighted * gates), active * gates))
        of_active: Any = self.down.quantize(weighted, Role.INPUT, down_seed, _BY_FEATURE, aligned)[1]
        ddown = down.by_depth(of_active, of_dy[1], self.kernel_shapes[1], dtype)

        of_dhidden: Any = self.up.quantize(dhidden, Role.GRADIENT, up_seed, _BOTH, aligned)
        drows = up.by_rows(of_dhidden[0], kernels[0], width, x.dtype)
        # The barrier stops XLA from keeping the forward pass's gathered rows for this.
        x, _ = jax.lax.optimization_barrier((x, dhidden))
        of_x: Any = self.up.quantize(x, Role.INPUT, up_seed, _BY_FEATURE, grouping)[1]
        return drows, dgates, [up.by_depth(of_x, of_dhidden[1], self.kernel_shapes[0], dtype), ddown]
