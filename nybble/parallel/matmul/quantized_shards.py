"""Quantises a sharded matrix, so that all-gathering the shards gives exactly the operand that one device would make.

Scale blocks and K blocks run along an operand's contracted axis, so each device takes some of its rows, with all of K.
One of a matrix's two operands is split that way already. For the other, the devices first do an all-to-all, which moves
each element once, where an all-gather would move it to everyone. Shards of a weight that cut through square tiles
take two all-to-alls, after which each device has whole tiles.
"""

import dataclasses
import math
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from nybble.framework import folding
from nybble.framework.padding import as_matrix, pad_to_multiple
from nybble.framework.types import PyTree
from nybble.pallas_kernels.gemm.gathered import Gathered
from nybble.pallas_kernels.linear.dense import Quantization, Role
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize.deferred import computed
from nybble.pallas_kernels.quantize.job import Shard
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.axis import NO_AXIS, Axis


@dataclasses.dataclass(frozen=True)
class _Route:
    axis: Axis = NO_AXIS
    storage: Storage | None = None
    rows: int = 0
    """The number of rows in the whole operand, without padding."""
    runs: int = 1
    """The rows fall into this many runs, such as the sequences of a batch, and each run is split over the devices."""
    along: int = 0
    """The dimension along which unquantised data is all-gathered."""
    name: str = ""
    """XLA merges only all-gathers of one name, such as those of an operand's codes and scales. Others are needed at
    other times."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OperandShard:
    """One device's part of an operand."""

    operand: Operand
    route: _Route = dataclasses.field(default=_Route(), metadata={"static": True})

    def gather(self) -> Operand:
        route = self.route

        def join_runs(x: jax.Array, along: int) -> jax.Array:
            before, after = x.shape[:along], x.shape[along:][1:]
            with set_xla_metadata(combiner_key=route.name):
                whole = route.axis.gather(x.reshape(*before, route.runs, -1, *after), along)
            return whole.reshape(*before, -1, *after)

        if not route.axis:
            return self.operand
        if route.storage is None:
            return dataclasses.replace(self.operand, data=join_runs(self.operand.data, route.along))
        return route.storage.unpack(rows_of(self.operand.map_rows(join_runs), 0, route.rows))

    def gather_beside_own(self) -> Operand:
        """Gathers a GEMM's left operand, and keeps this device's rows at hand for the GEMM to begin with."""
        whole, route = self.gather(), self.route
        if route.axis.size == 1 or route.storage is None:
            return whole
        return Gathered(
            **vars(whole), own=route.storage.unpack(self.operand), index=route.axis.index(), runs=route.runs
        )

    def gather_again(self) -> Operand:
        """Gathers for the backward pass.

        A barrier stops XLA from keeping the forward pass's unquantised copy instead.
        """
        return (lax.optimization_barrier(self) if self.route.axis and not self.route.storage else self).gather()


type QuantizedShards = tuple[Any, Any]
"""The shards of a quantised matrix and of its transpose. Either is None if it was not asked for."""


def quantize_shards(
    passes: Quantization,
    x: Any,
    role: Role,
    seeds: Seeds,
    wanted: tuple[bool, bool],
    axis: Axis = NO_AXIS,
    along: int = 0,
    layer: tuple[int, ...] = (),
) -> QuantizedShards:
    """Quantises this device's shard of `x` and of its transpose, as far as they are `wanted`.

    `axis` splits the rows of `x` if `along` is 0, and otherwise its columns. `passes.shard` names the other axes that
    split it. A weight's leading axes stack matrices, and any other tensor's are flattened into its rows. `layer` is
    the shape of the layer's weight, which tells its tensors from other layers'.
    """

    def name(side: int) -> str:
        return "_".join(map(str, [role.name, side, *layer]))

    def quantize(passes: Quantization, x: jax.Array, wanted: tuple[bool, bool]) -> PyTree:
        return passes.quantize(x if role == Role.WEIGHT or len(x.shape) == 2 else as_matrix(x), role, seeds, wanted)

    runs = 1 if role == Role.WEIGHT else math.prod(x.shape[:-2])
    if not axis or not passes.recipe.matmuls:
        operands = quantize(passes, x, wanted)

        def route(side: int, operand: Operand) -> _Route:
            is_first = (side == along) != operand.k_first
            return _Route(axis, runs=runs, along=-2 if is_first else -1, name=name(side))

        return tuple(each and OperandShard(each, route(side, each)) for side, each in enumerate(operands))  # type: ignore[return-value]

    def quantize_side(side: int) -> OperandShard:
        quantizer, part, own_runs = passes.quantizers(role)[side], computed(x), runs if side == 0 else 1
        rows = own_runs * x.shape[side - 2] * (axis.size if side == along else 1)
        shared_rows = folding.SHARED_SCALE_ROWS if passes.storage(quantizer).is_folded else 1
        multiple = max(quantizer.format.tile_rows, passes.recipe.forward_run, shared_rows)
        if side != along:
            part = _split_along(side, part, axis, multiple)
        elif role == Role.WEIGHT and x.shape[side - 2] % quantizer.format.tile_rows:
            part = _split_along(side, _split_along(1 - side, part, axis, 1), axis, multiple)
            part = lax.slice_in_dim(part, 0, x.shape[-1 - side], axis=part.ndim - 1 - side)
        shard = Shard(*(names + axis.names if index == side else names for index, names in enumerate(passes.shard)))
        for_transfer = passes.of(shard, for_transfer=True)
        operand = rows_of(
            quantize(for_transfer, part, (side == 0, side == 1))[side], 0, own_runs * part.shape[side - 2]
        )
        return OperandShard(operand, _Route(axis, for_transfer.storage(quantizer), rows, own_runs, name=name(side)))

    return quantize_side(0) if wanted[0] else None, quantize_side(1) if wanted[1] else None


def _split_along(side: int, part: jax.Array, axis: Axis, multiple: int) -> jax.Array:
    """Turns a shard of a matrix's other side into one of this `side`, padded so that each device has a `multiple`."""
    padded = pad_to_multiple(part, *[(axis.size * multiple, 1), (axis.size * multiple,)][side])
    return axis.all_to_all(padded, side - 2, -1 - side)


def rows_of(operand: Operand, start: int, end: int) -> Operand:
    return operand.map_rows(lambda x, along: lax.slice_in_dim(x, start, end, axis=x.ndim + along))
