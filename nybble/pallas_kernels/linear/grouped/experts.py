"""The experts of an MoE layer on one device, on aligned rows: a gated feed-forward layer for each group.

As in SonicMoE, the backward pass is left only the input x, the pre-activation H and the routing. With the activation
A = f(H), a row's weight g and U = dy @ down.T:

    dg = <U, A>        dH = f'(H) (g U)        d down = (g A).T @ dy        d up = x.T @ dH

The GEMM that computes H adds any bias and applies f in its epilogue, and the one that computes U does the rest in its
own. Under a recipe with `narrow_slopes`, A and f's derivatives in 8 bits take the place of H, in as many bytes, and dH
can be written quantised.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.activations import Activation, GatedActivation, GatedDerivatives, swiglu
from nybble.pallas_kernels.gemm.gated import Routed
from nybble.pallas_kernels.gemm.kernel import can_fuse_derivatives
from nybble.pallas_kernels.groups import TILE, Groups, take_rows
from nybble.pallas_kernels.linear.dense import Role, requested
from nybble.pallas_kernels.linear.grouped import GroupedGemm
from nybble.pallas_kernels.linear.grouped.adapters import Fused, Separate
from nybble.pallas_kernels.linear.grouped.passes import GroupedPasses
from nybble.pallas_kernels.linear.grouped.wgrad import Wgrad
from nybble.pallas_kernels.linear.low_rank import LowRank, can_fuse_adapter
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.bounded import row_norm_bounds
from nybble.pallas_kernels.quantize.deferred import Activated
from nybble.pallas_kernels.quantize.job import Grouping
from nybble.pallas_kernels.seeds import Seeds

_BY_TOKEN, _BY_FEATURE = (True, False), (False, True)


type ExpertSeeds = tuple[Seeds, Seeds]
"""The seeds of the up and of the down projection."""


class Rows(NamedTuple):
    """The experts' aligned input rows."""

    quantized: Operand
    original: jax.Array | None
    """The same rows unquantised, if the up projection has a separate adapter."""


class Addends(NamedTuple):
    """What is added to the projections' products: the adapter of each, and the up projection's bias."""

    up: LowRank | None
    down: LowRank | None
    bias: jax.Array | None
    """[experts, 1, outputs]."""


type Hidden = jax.Array | tuple[jax.Array, GatedDerivatives]
"""The pre-activation H, or else the activation A and its derivatives."""


@dataclasses.dataclass(frozen=True)
class ExpertPasses:
    """The experts' forward and backward passes.

    `kernels` are the quantised weights of the up and the down projection. A `grouping` may gather x and dy from tokens.
    """

    up: GroupedPasses
    down: GroupedPasses
    up_shape: tuple[int, int]
    down_shape: tuple[int, int]
    """The shapes of one expert's weights. Their inputs may be padded, and their outputs are not."""
    dtype: DTypeLike
    trained: tuple[bool, bool] = (True, True)
    """Whether the up and the down projection's weights have gradients."""
    activation: Activation = swiglu

    @property
    def fuses_adapters(self) -> bool:
        return can_fuse_adapter(self.up) and can_fuse_adapter(self.down)

    def inputs(self, x: jax.Array, grouping: Grouping, expert_seeds: ExpertSeeds) -> Operand:
        return requested(self.up.quantize(x, Role.INPUT, expert_seeds[0], _BY_TOKEN, grouping)[0])

    def expand(self, rows: Rows, groups: Groups, kernel: Operand, addends: Addends) -> tuple[Hidden, jax.Array]:
        """Returns what the backward pass needs of the activation function, and the activation A."""
        gemm, width, (fused, separate) = self.up.gemm(groups), self.up_shape[1], self._adapters(addends, groups)
        fprop, adapter = fused[0].in_fprop(rows.quantized, kernel), separate[0]
        activation, bias = self.activation, addends.bias
        if bias is not None and self.up.adds_bias:  # The padding stays zero, so that it has no part in any scale.
            fprop, bias = (fprop[0].with_bias(groups.sources() >= 0), fprop[1].with_bias(bias[:, 0])), None
        if isinstance(activation, GatedActivation) and bias is None and adapter is None:
            if not self.up.recipe.narrow_slopes or separate[1] or self.down.recipe.basis:
                return gemm.with_activation(*fprop, width, self.dtype, activation)
            active, derivatives = gemm.with_derivatives(*fprop, width, self.dtype, activation)
            return (active, derivatives), active
        hidden = gemm.by_rows(*fprop, width, self.dtype)
        if adapter is not None:
            assert rows.original is not None
            hidden += adapter.forward(rows.original)
        if bias is not None:
            hidden = _with_bias(hidden, bias, groups)
        return hidden, activation(floats.as_stored(hidden))

    def forward(
        self, rows: Rows, groups: Groups, kernels: list[Operand], addends: Addends, expert_seeds: ExpertSeeds
    ) -> tuple[jax.Array, Hidden, jax.Array | None]:
        """Returns each row's unweighted output, the `Hidden` and, for a static scale, the largest of |A|."""
        hidden, active = self.expand(rows, groups, kernels[0], addends)
        active = self.down.prepare(active, Role.INPUT)
        of_active = requested(self.down.quantize(active, Role.INPUT, expert_seeds[1], _BY_TOKEN, Grouping(groups))[0])
        fused, separate = self._adapters(addends, groups)
        out = self.down.gemm(groups).by_rows(*fused[1].in_fprop(of_active, kernels[1]), self.down_shape[1], self.dtype)
        largest = floats.largest_magnitude(Grouping(groups).in_use(active)) if expert_seeds[1].amax else None
        return out + separate[1].forward(active) if separate[1] else out, hidden, largest

    def backward[T](
        self,
        dy: jax.Array,
        x: jax.Array,
        grouping: Grouping,
        gates: jax.Array,
        hidden: Hidden,
        kernels: list[Operand],
        addends: Addends,
        expert_seeds: ExpertSeeds,
        finish: Callable[[Wgrad], T],
    ) -> tuple[jax.Array, jax.Array, list[T]]:
        """Returns the gradients of each row and of its routing weight in `gates`, and what `finish` makes of the other
        gradients: those of the weights that are trained, and then those of the `addends`, in their order."""
        groups, (up_seeds, down_seeds) = grouping.groups, expert_seeds
        up, down, of_weights, of_adapters = self.up.gemm(groups), self.down.gemm(groups), list[T](), list[Wgrad]()
        fused, separate = self._adapters(addends, groups)
        wanted = [(True, self.trained[index] or bool(fused[index].factors)) for index in range(2)]
        by_token, by_feature = self.down.quantize(dy, Role.GRADIENT, down_seeds, wanted[1], grouping)
        dgrad, of_dhidden = fused[1].in_dgrad(requested(by_token), kernels[1]), None

        weights: jax.Array | None = gates  # What A has yet to be multiplied by.
        if not isinstance(hidden, tuple) and (activated := self._for_chain_rule(hidden)) and not separate[1]:
            weights = gates if self.down.requantizes(Role.INPUT) else None
            dhidden, dgates, active = down.with_chain_rule(*dgrad, activated, gates, weighs_activation=weights is None)
        elif not isinstance(hidden, tuple):
            unweighted = down.by_rows(*dgrad, self.down_shape[0], x.dtype).astype(jnp.float32)
            active, pull_back = self._input_of_down(hidden)
            if separate[1]:
                weighted = (active * gates[:, None]).astype(x.dtype)
                more, of_adapters = separate[1].backward(weighted, take_rows(dy, grouping.sources))
                unweighted += more
            dgates, dactive = jnp.sum(unweighted * active, 1), (unweighted * gates[:, None]).astype(active.dtype)
            dhidden = pull_back(dactive)[0].astype(x.dtype)
        elif self._bounds_gradient(expert_seeds):
            (active, derivatives), norms = hidden, take_rows(row_norm_bounds(dy), grouping.sources)
            if dgrad[0].low_rank is not None:
                norms += row_norm_bounds(dgrad[0].low_rank)
            of_dhidden, dgates = down.through_activation(*dgrad, derivatives, Routed(gates, active), norms)
            dhidden = of_dhidden[0].data
        else:
            active, derivatives = hidden
            dhidden, dgates = down.activation_gradient(*dgrad, derivatives, Routed(gates, active))
        if fused[1].factors:
            weighted = active if weights is None else (active * weights[:, None]).astype(x.dtype)
            of_adapters = fused[1].wgrads(weighted, Grouping(groups), down_seeds, dgrad[0], by_feature)
        if self.trained[1]:
            of_active = self.down.weighted_input(active, weights, x.dtype, down_seeds, groups)
            of_weights.append(finish(Wgrad(down, of_active, requested(by_feature), self.down_shape)))

        by_token, by_feature = of_dhidden or self.up.quantize(
            dhidden, Role.GRADIENT, up_seeds, wanted[0], Grouping(groups)
        )
        dgrad = fused[0].in_dgrad(requested(by_token), kernels[0])
        drows = up.by_rows(*dgrad, self.up_shape[0], x.dtype)
        # The barrier stops XLA from keeping the forward pass's gathered rows for this.
        x, _ = jax.lax.optimization_barrier((x, dhidden))
        of_adapters = [*fused[0].wgrads(x, grouping, up_seeds, dgrad[0], by_feature), *of_adapters]
        if separate[0]:
            more, of_up = separate[0].backward(take_rows(x, grouping.sources), dhidden)
            drows, of_adapters = drows + more, [*of_up, *of_adapters]
        if self.trained[0]:
            of_x = requested(self.up.quantize(x, Role.INPUT, up_seeds, _BY_FEATURE, grouping)[1])
            of_weights.insert(0, finish(Wgrad(up, of_x, requested(by_feature), self.up_shape)))
        of_bias = [] if addends.bias is None else [_bias_gradient(of_dhidden[1] if of_dhidden else dhidden, up)]
        return drows, dgates, [*of_weights, *map(finish, of_adapters + of_bias)]

    def _adapters(self, addends: Addends, groups: Groups) -> tuple[list[Fused], list[Separate | None]]:
        """Returns both projections' adapters in each form. Those of the form that is not used are empty."""
        both, fuses = list(zip(addends[:2], (self.up, self.down), strict=True)), self.fuses_adapters
        fused = [Fused(factors if fuses else None, passes, groups, self.dtype) for factors, passes in both]
        return fused, [Separate(each, passes.gemm(groups)) if each and not fuses else None for each, passes in both]

    def _input_of_down(self, hidden: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], tuple[jax.Array]]]:
        """Returns A in the down projection's basis, and its pull-back. A kernel computes in 16 bits, and XLA in 32."""

        def compute(hidden: jax.Array) -> jax.Array:
            return self.down.prepare(self.activation(hidden), Role.INPUT, self._activated(hidden))

        return jax.vjp(
            compute, hidden if self.down.in_kernel and self.down.recipe.basis else hidden.astype(jnp.float32)
        )

    def _for_chain_rule(self, hidden: jax.Array) -> Activated | None:
        """Returns the activation of H, if the epilogue of the down projection's dgrad can go on through it."""
        fits = self.down.in_kernel and can_fuse_derivatives(hidden.shape[1], hidden.dtype)
        return self._activated(hidden) if fits and self.down.applies_chain_rule else None

    def _activated(self, hidden: jax.Array) -> Activated | None:
        return Activated((hidden,), self.activation) if isinstance(self.activation, GatedActivation) else None

    def _bounds_gradient(self, expert_seeds: ExpertSeeds) -> bool:
        both = zip((self.up, self.down), expert_seeds, strict=True)
        return all(passes.bounds_gated_gradient(self.down_shape[0], self.dtype, seeds) for passes, seeds in both)


def _with_bias(hidden: jax.Array, bias: jax.Array, groups: Groups) -> jax.Array:
    """Adds each expert's bias to its tokens' rows. The padding stays zero, so that it has no part in any scale."""
    by_tile, is_token = hidden.reshape(-1, TILE, hidden.shape[1]), (groups.sources() >= 0).reshape(-1, TILE, 1)
    return jnp.where(is_token, by_tile + bias[groups.cut(TILE).group], 0).reshape(hidden.shape)


def _bias_gradient(dhidden: jax.Array | Operand, gemm: GroupedGemm) -> Wgrad:
    """Sums each expert's rows, as the wgrad of a weight whose only input is 1.

    If dH was never stored in 16 bits, this reads the codes that the weight's gradient does.
    """
    if isinstance(dhidden, Operand):
        ones = jax.tree.map(jnp.ones_like, dhidden.map_rows(lambda x, axis: jax.lax.slice_in_dim(x, 0, TILE, 1, axis)))
        return Wgrad(gemm, ones, dhidden, (1, dhidden.rows))
    gemm = dataclasses.replace(gemm, in_kernel=gemm.in_kernel and dhidden.dtype.itemsize == 2)
    ones = jnp.ones_like(dhidden[:, :1])
    return Wgrad(gemm, Operand(ones, k_first=True), Operand(dhidden, k_first=True), (1, dhidden.shape[1]))
