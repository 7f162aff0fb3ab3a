"""Token dispatchers, which bring tokens to their experts: on the same device, or on others by an all-to-all.

Both take tokens, and return a row for each of a token's experts, in the aligned layout of the tokens' device.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nybble.framework.folding import can_round_once
from nybble.framework.padding import pad_to_multiple
from nybble.framework.qtensor import QTensor, quantize
from nybble.framework.types import PyTree
from nybble.pallas_kernels.accumulation import Accumulator, accumulable
from nybble.pallas_kernels.groups import TILE, take_rows
from nybble.pallas_kernels.linear.dense import Quantization, Role
from nybble.pallas_kernels.linear.grouped.experts import Addends, ExpertPasses, ExpertSeeds, Hidden, Rows
from nybble.pallas_kernels.linear.grouped.wgrad import Wgrad
from nybble.pallas_kernels.quantize.job import Grouping, Shard
from nybble.parallel.axis import Axis
from nybble.parallel.experts.all_to_all import HALF_ROUND_SCOPE, Exchange, Round
from nybble.parallel.experts.buffers import uninitialized
from nybble.parallel.matmul.quantized_shards import OperandShard

_ROW_BYTES = 16
"""XLA copies rows in its widest vectors only if their length is a multiple of this."""

type _Served = tuple[jax.Array, Hidden, jax.Array | None]
"""The buffer of replies, and the other results of `ExpertPasses.forward`."""
type _Gradients = tuple[jax.Array, jax.Array, list[jax.Array]]
"""The gradients of each row, of its routing weight, and of the weights, as `ExpertPasses.backward` lists them."""


class ExpertInputs(NamedTuple):
    """The inputs that the forward and the backward pass both need."""

    x: jax.Array
    grouping: Grouping
    forward_kernels: tuple[OperandShard, ...]
    backward_kernels: tuple[OperandShard, ...]
    expert_seeds: ExpertSeeds
    addends: Addends

    def rows(self, passes: ExpertPasses) -> Rows:
        is_needed = self.addends.up and not passes.fuses_adapters
        original = take_rows(self.x, self.grouping.sources) if is_needed else None
        return Rows(passes.inputs(self.x, self.grouping, self.expert_seeds), original)


@dataclasses.dataclass(frozen=True)
class LocalDispatcher:
    passes: ExpertPasses

    def forward(self, inputs: ExpertInputs) -> tuple[jax.Array, Hidden, jax.Array | None]:
        """Returns the results of `ExpertPasses.forward`."""
        rows, kernels = inputs.rows(self.passes), [each.gather() for each in inputs.forward_kernels]
        return self.passes.forward(rows, inputs.grouping.groups, kernels, inputs.addends, inputs.expert_seeds)

    def backward(
        self, inputs: ExpertInputs, dy: jax.Array, gates: jax.Array, hidden: Hidden, dtype: DTypeLike
    ) -> _Gradients:
        """Returns the gradients of each row, of its routing weight, and of the weights."""
        dy, x = (_decode(copy, dy.dtype) for copy in _copies(self.passes, dy, inputs, is_sent=False))
        kernels = [each.gather_again() for each in inputs.backward_kernels]
        finish = functools.partial(Wgrad.value, dtype=dtype)
        return self.passes.backward(
            dy, x, inputs.grouping, gates, hidden, kernels, inputs.addends, inputs.expert_seeds, finish
        )


@dataclasses.dataclass(frozen=True)
class AllToAllDispatcher:
    """Expert parallelism. Rows are quantised before they are sent.

    What is inside a loop cannot overlap the rest of the block. So the first round, which is the only one that an even
    load needs, stands before the loop over the others, and only its pre-activation is saved.
    """

    passes: ExpertPasses
    axis: Axis
    replicas: Axis
    """The axis whose devices have the same experts."""
    storage: Axis
    """The part of `replicas` whose devices each store a shard of those experts."""

    def forward(self, inputs: ExpertInputs) -> tuple[jax.Array, tuple[Exchange, Hidden], jax.Array | None]:
        exchange, sent = self._exchange(inputs), self._inputs(inputs)
        kernels = [each.gather() for each in inputs.forward_kernels]

        @_traced_once
        def serve_part(part: Round, seeds: ExpertSeeds, replies: jax.Array) -> _Served:
            rows = self._receive(part, sent)
            out, hidden, largest = self.passes.forward(rows, part.groups, kernels, inputs.addends, seeds)
            return part.reply(out, replies), hidden, largest

        def serve(index: jax.Array, replies: jax.Array) -> _Served:
            seeds = _seeds_of_round(inputs, index)
            if not (exchange.is_worth_halving and self._rows_are_independent):
                return serve_part(exchange.round(index), seeds, replies)
            early, late, tiles = exchange.halves(index)
            with jax.named_scope(HALF_ROUND_SCOPE):
                replies, *of_early = serve_part(early, seeds, replies)
                replies, *of_late = serve_part(late, seeds, replies)
            return replies, _joined(of_early[0], of_late[0], tiles), jax.tree.map(jnp.maximum, of_early[1], of_late[1])

        def serve_another(index: jax.Array, earlier: PyTree) -> PyTree:
            rows, _, largest = serve(index, earlier[0])
            return rows, jax.tree.map(jnp.maximum, earlier[1], largest)

        rows, hidden, largest = serve(jnp.int32(0), self._room_for_replies(inputs, self.passes.down_shape[1]))
        rows, largest = exchange.later_rounds(serve_another, (rows, largest))
        return rows, (exchange, hidden), largest

    def backward(
        self, inputs: ExpertInputs, dy: jax.Array, gates: jax.Array, saved: tuple[Exchange, Hidden], dtype: DTypeLike
    ) -> _Gradients:
        (exchange, hidden), passes, copies = saved, self.passes, _copies(self.passes, dy, inputs, is_sent=True)
        sent = [take_rows(_pack(copy), inputs.grouping.sources) for copy in copies]
        kernels = [each.gather_again() for each in inputs.backward_kernels]

        @_traced_once
        def serve(index: jax.Array, hidden: Hidden, replies: list[jax.Array]) -> tuple[list[jax.Array], list[Wgrad]]:
            round, expert_seeds = exchange.round(index), _seeds_of_round(inputs, index)
            own_dy, x = (
                _decode(_unpack(round.send(rows), copy), dy.dtype) for rows, copy in zip(sent, copies, strict=True)
            )
            grouping, own_gates = Grouping(round.groups), round.send(gates)
            *of_rows, wgrads = passes.backward(
                own_dy, x, grouping, own_gates, hidden, kernels, inputs.addends, expert_seeds, lambda each: each
            )
            return list(map(round.reply, of_rows, replies)), wgrads

        def serve_another(index: jax.Array, earlier: PyTree) -> PyTree:
            round, kernel = exchange.round(index), inputs.forward_kernels[0].gather_again()
            hidden, _ = passes.expand(self._receive(round, self._inputs(inputs)), round.groups, kernel, inputs.addends)
            replies, wgrads = serve(index, hidden, earlier[0])
            sums = earlier[1] if self.storage else [jnp.where(index == 1, 0, each) for each in earlier[1]]
            return replies, [total + each.value(dtype) for total, each in zip(sums, wgrads, strict=True)]

        room = [self._room_for_replies(inputs, passes.up_shape[0]), uninitialized(gates.shape, gates.dtype, dy)]
        replies, first = serve(jnp.int32(0), hidden, room)
        if self.storage:
            replies, sums = exchange.later_rounds(serve_another, (replies, [each.value(dtype) for each in first]))
            return replies[0], replies[1], sums
        # With no reduce-scatter to follow, the first round's wgrads can add to a step's sums in place.
        sums = [uninitialized((len(each.gemm.groups), *each.shape), dtype, dy) for each in first]
        replies, sums = exchange.later_rounds(serve_another, (replies, sums))
        return replies[0], replies[1], [_of_all_rounds(exchange, *each) for each in zip(first, sums, strict=True)]

    def _exchange(self, inputs: ExpertInputs) -> Exchange:
        """Plans the all-to-all.

        Devices that communicate within a round, to gather a weight again or to agree on scales, take equally many
        rounds.
        """
        quantizers = self.passes.up.recipe.quantizers + self.passes.down.recipe.quantizers
        must_agree = any(each.format.has_tensor_scale or each.stochastic for each in quantizers)
        return Exchange.of(inputs.grouping.groups, self.axis, self.replicas if must_agree else self.storage)

    @property
    def _rows_are_independent(self) -> bool:
        """Whether a row's result in the forward pass is the same whichever others are quantised with it."""
        down = self.passes.down
        quantizers = down.quantizers(Role.INPUT)[:1] if down.recipe.matmuls else ()
        return not any(each.format.has_tensor_scale or each.stochastic for each in quantizers)

    def _inputs(self, inputs: ExpertInputs) -> Rows:
        up = self.passes.up.of(Shard((self.replicas + self.axis).names), for_transfer=True)
        return inputs.rows(dataclasses.replace(self.passes, up=up))

    def _receive(self, round: Round, sent: Rows) -> Rows:
        up, rows = self.passes.up, sent.quantized.map_rows(round.send)
        if rows.tensor_scale is not None:
            rows = dataclasses.replace(rows, tensor_scale=self.axis.local_slice(rows.tensor_scale, 0))
        if not up.recipe.matmuls:
            return Rows(rows, None if sent.original is None else rows.data)
        storage = up.of(up.shard, for_transfer=True).storage(up.quantizers(Role.INPUT)[0])
        return Rows(storage.unpack(rows), None if sent.original is None else round.send(sent.original))

    def _room_for_replies(self, inputs: ExpertInputs, width: int) -> jax.Array:
        """Every row that holds a token gets a reply, and the padding is never read, so nothing is zeroed."""
        return uninitialized((inputs.grouping.groups.aligned_rows, width), self.passes.dtype, inputs.x)


_traced_once = functools.partial(jax.jit, inline=True)


def _joined(early: Hidden, late: Hidden, tiles: jax.Array) -> Hidden:
    """Lays out what two halves have saved as their whole round would have, which is how the backward pass takes it."""

    def join(early: jax.Array, late: jax.Array, axis: int = 0) -> jax.Array:
        both = jnp.concatenate([early, late], axis)
        by_tile = both.reshape(*both.shape[:axis], -1, TILE, *both.shape[axis + 1 :])
        return jax.lax.collapse(jnp.take(by_tile, tiles, axis, mode="clip"), axis, axis + 2)

    if not (isinstance(early, tuple) and isinstance(late, tuple)):
        return jax.tree.map(join, early, late)
    codes, scales = join(early[1].codes, late[1].codes), join(early[1].scales, late[1].scales, 1)
    return join(early[0], late[0]), dataclasses.replace(early[1], codes=codes, scales=scales)


def _of_all_rounds(exchange: Exchange, first: Wgrad, later: jax.Array) -> jax.Array:
    """Returns a weight's gradient. `later` is the sum over the later rounds, and is unwritten if there are none."""

    def compute(exchange: Exchange, first: Wgrad, later: jax.Array) -> jax.Array:
        return exchange.if_uneven(lambda total: total + later, first.value(later.dtype))

    def add(into: Accumulator, exchange: Exchange, first: Wgrad, later: jax.Array) -> jax.Array:
        return exchange.if_uneven(lambda total: total.at[into.slot].add(later), first.add_to(into))

    return accumulable(compute, add, exchange, first, later)


def _copies(passes: ExpertPasses, dy: jax.Array, inputs: ExpertInputs, is_sent: bool) -> list[jax.Array | QTensor]:
    """Returns dy and x as they are sent in the backward pass. One device rounds them likewise, so that no mesh differs.

    Where a token's codes depend on nothing but that token, the row-wise quantised copy is sent, and wgrad's operands
    are requantised from it. Under a tensor scale that would round twice on different grids, so such recipes send the
    original. One device need not round to MXFP8, whose grid is the same under any scale, but for underflow.
    A probe is given the original too, since it would find no error in what has been rounded already.
    """

    def copy(x: jax.Array, quantization: Quantization, role: Role, probe: object) -> jax.Array | QTensor:
        if not quantization.recipe.matmuls or x.dtype == jnp.float16:  # Rounding up could leave float16's range.
            return x
        quantizer, for_wgrad = quantization.quantizers(role)
        if not is_sent and quantizer == for_wgrad and can_round_once(quantizer.format):
            return x
        if (
            quantizer.format.has_tensor_scale
            or quantizer.stochastic
            or quantizer.rotation
            or quantization.recipe.requantize
            or probe is not None
        ):
            return x
        return quantize(x, quantizer.format)

    up, down = inputs.expert_seeds
    return [copy(dy, passes.down, Role.GRADIENT, down.probe), copy(inputs.x, passes.up, Role.INPUT, up.probe)]


def _pack(copy: jax.Array | QTensor) -> jax.Array:
    """Joins each token's codes and scales into one row of bytes, so that they travel in one exchange."""
    if not isinstance(copy, QTensor):
        return copy
    return pad_to_multiple(jnp.concatenate([each.view(jnp.uint8) for each in jax.tree.leaves(copy)], 1), _ROW_BYTES)


def _unpack(rows: jax.Array, like: jax.Array | QTensor) -> jax.Array | QTensor:
    if not isinstance(like, QTensor):
        return rows
    arrays, structure = jax.tree.flatten(like)
    parts = jnp.split(rows, np.cumsum([each.shape[1] * each.itemsize for each in arrays]), 1)[:-1]
    return jax.tree.unflatten(structure, [part.view(each.dtype) for part, each in zip(parts, arrays, strict=True)])


def _decode(copy: jax.Array | QTensor, dtype: DTypeLike) -> jax.Array:
    return copy.dequantize().astype(dtype) if isinstance(copy, QTensor) else copy


def _seeds_of_round(inputs: ExpertInputs, round: jax.Array) -> ExpertSeeds:
    up, down = inputs.expert_seeds
    return up.part(round), down.part(round)
