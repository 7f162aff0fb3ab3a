"""Token dispatchers, which bring tokens to their experts: on the same device, or on others by an all-to-all.

Both take tokens, and return a row for each of a token's experts, in the aligned layout of the tokens' device.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from nybble.framework.qtensor import QTensor, quantize
from nybble.framework.types import PyTree
from nybble.pallas_kernels.groups import take_rows
from nybble.pallas_kernels.linear.dense import Quantization, Role
from nybble.pallas_kernels.linear.grouped.experts import ExpertPasses, ExpertSeeds
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.job import Grouping, Shard
from nybble.parallel.axis import Axis
from nybble.parallel.experts.all_to_all import Exchange, Round
from nybble.parallel.quantized_shards import OperandShard

type _Gradients = tuple[jax.Array, jax.Array, list[jax.Array]]
"""The gradients of each row, of its routing weight, and of the up and the down projection."""


class ExpertInputs(NamedTuple):
    """The inputs that the forward and the backward pass both need."""

    x: jax.Array
    grouping: Grouping
    forward_kernels: tuple[OperandShard, ...]
    backward_kernels: tuple[OperandShard, ...]
    expert_seeds: ExpertSeeds


@dataclasses.dataclass(frozen=True)
class LocalDispatcher:
    passes: ExpertPasses

    def forward(self, inputs: ExpertInputs) -> tuple[jax.Array, jax.Array]:
        """Returns the rows' unweighted outputs, and the pre-activation."""
        x, grouping, kernels, _, expert_seeds = inputs
        rows = self.passes.inputs(x, grouping, expert_seeds)
        return self.passes.forward(rows, grouping.groups, [each.gather() for each in kernels], expert_seeds)

    def backward(
        self, inputs: ExpertInputs, dy: jax.Array, gates: jax.Array, hidden: jax.Array, dtype: DTypeLike
    ) -> _Gradients:
        """Returns the gradients of each row, of its routing weight, and of the two weights."""
        dy, x = (_decode(copy, dy.dtype) for copy in _copies(self.passes, dy, inputs.x))
        kernels = [each.gather_again() for each in inputs.backward_kernels]
        return self.passes.backward(dy, x, inputs.grouping, gates, hidden, kernels, inputs.expert_seeds, dtype)


@dataclasses.dataclass(frozen=True)
class AllToAllDispatcher:
    """Expert parallelism.

    Rows are quantised before they are sent, and only the last round's pre-activation is saved.
    """

    passes: ExpertPasses
    axis: Axis
    replicas: Axis
    """The axis whose devices have the same experts."""
    storage: Axis
    """The part of `replicas` whose devices each store a shard of those experts."""

    def forward(self, inputs: ExpertInputs) -> tuple[jax.Array, jax.Array]:
        exchange, sent = self._exchange(inputs), self._inputs(inputs)
        kernels = [each.gather() for each in inputs.forward_kernels]

        def serve(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            round = exchange.round(index)
            out, hidden = self.passes.forward(
                self._receive(round, sent), round.groups, kernels, _seeds_of_round(inputs, index)
            )
            return round.reply(out, carry[0]), hidden

        hidden = jnp.zeros((exchange.aligned_rows, self.passes.up_shape[1]), self.passes.dtype)
        return lax.fori_loop(0, exchange.rounds, serve, (self._blank_rows(inputs, self.passes.down_shape[1]), hidden))

    def backward(
        self, inputs: ExpertInputs, dy: jax.Array, gates: jax.Array, hidden: jax.Array, dtype: DTypeLike
    ) -> _Gradients:
        exchange, passes = self._exchange(inputs), self.passes
        copies = jax.tree.map(lambda each: take_rows(each, inputs.grouping.sources), _copies(passes, dy, inputs.x))
        kernels = [each.gather_again() for each in inputs.backward_kernels]

        def serve(index: jax.Array, carry: PyTree) -> PyTree:
            round, expert_seeds = exchange.round(index), _seeds_of_round(inputs, index)

            def recompute() -> jax.Array:
                rows = self._receive(round, self._inputs(inputs))
                return passes.expand(rows, round.groups, inputs.forward_kernels[0].gather_again())[0]

            own_hidden = lax.cond(index == exchange.rounds - 1, lambda: hidden, recompute)
            own_dy, x = (_decode(jax.tree.map(round.send, copy), dy.dtype) for copy in copies)
            *of_rows, of_kernels = passes.backward(
                own_dy, x, Grouping(round.groups), round.send(gates), own_hidden, kernels, expert_seeds, dtype
            )
            return *map(round.reply, of_rows, carry[:2]), jax.tree.map(jnp.add, carry[2], of_kernels)

        experts = exchange.counts.shape[2]
        sums = [jnp.zeros((experts, *shape), dtype) for shape in (passes.up_shape, passes.down_shape)]
        drows = self._blank_rows(inputs, passes.up_shape[0])
        return lax.fori_loop(0, exchange.rounds, serve, (drows, jnp.zeros_like(gates), sums))

    def _exchange(self, inputs: ExpertInputs) -> Exchange:
        """Plans the all-to-all.

        Devices that communicate within a round, to gather a weight again or to agree on scales, take equally many
        rounds.
        """
        quantizers = self.passes.up.recipe.quantizers + self.passes.down.recipe.quantizers
        must_agree = any(each.format.has_tensor_scale or each.stochastic for each in quantizers)
        return Exchange.of(inputs.grouping.groups, self.axis, self.replicas if must_agree else self.storage)

    def _inputs(self, inputs: ExpertInputs) -> Operand:
        up = self.passes.up.of(Shard((self.replicas + self.axis).names), for_transfer=True)
        return dataclasses.replace(self.passes, up=up).inputs(inputs.x, inputs.grouping, inputs.expert_seeds)

    def _receive(self, round: Round, sent: Operand) -> Operand:
        up, rows = self.passes.up, sent.map_rows(round.send)
        if rows.tensor_scale is not None:
            rows = dataclasses.replace(rows, tensor_scale=self.axis.local_slice(rows.tensor_scale, 0))
        if not up.recipe.matmuls:
            return rows
        return up.of(up.shard, for_transfer=True).storage(up.quantizers(Role.INPUT)[0]).unpack(rows)

    def _blank_rows(self, inputs: ExpertInputs, width: int) -> jax.Array:
        return jnp.zeros((inputs.grouping.groups.aligned_rows, width), self.passes.dtype)


def _copies(passes: ExpertPasses, dy: jax.Array, x: jax.Array) -> list[jax.Array | QTensor]:
    """Returns dy and x as they are sent in the backward pass. One device rounds them likewise, so that no mesh differs.

    Where a token's codes depend on nothing but that token, the row-wise quantised copy is sent, and wgrad's operands
    are requantised from it. Under a tensor scale that would round twice on different grids, so such recipes send the
    original.
    """

    def copy(x: jax.Array, quantization: Quantization, role: Role) -> jax.Array | QTensor:
        if not quantization.recipe.matmuls or x.dtype == jnp.float16:  # Rounding up could leave float16's range.
            return x
        quantizer = quantization.quantizers(role)[0]
        if (
            quantizer.format.has_tensor_scale
            or quantizer.stochastic
            or quantizer.rotation
            or quantization.recipe.requantize
        ):
            return x
        return quantize(x, quantizer.format)

    return [copy(dy, passes.down, Role.GRADIENT), copy(x, passes.up, Role.INPUT)]


def _decode(copy: jax.Array | QTensor, dtype: DTypeLike) -> jax.Array:
    return copy.dequantize().astype(dtype) if isinstance(copy, QTensor) else copy


def _seeds_of_round(inputs: ExpertInputs, round: jax.Array) -> ExpertSeeds:
    up, down = inputs.expert_seeds
    return up.part(round), down.part(round)
