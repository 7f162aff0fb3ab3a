"""Attention's forward pass on Blackwell.

The kernel is persistent. A work item is 256 queries of one head, and steps of 128 keys stream past them. Warpgroup 2
loads. Warpgroups 0 and 1 each own 128 queries, one for each thread. In a step, each has the tensor core compute its
scores, takes them into an online softmax, stores P in tensor memory, and issues P @ V, which adds to its output there.
Tensor memory has no room for two outputs of 256 columns. So with such values an item is 128 queries, whose scores both
warpgroups compute, and each has half of the output's columns.

An item's rounded steps come first. Their weights are scaled block by block, so the output is rescaled in every one. In
the other steps it is rescaled only when some row's maximum has grown a lot.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.attention_modes import BLOCK
from nybble.framework.formats import Format
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention import scheduler
from nybble.pallas_kernels.attention.blackwell import tensor_core
from nybble.pallas_kernels.attention.blackwell.factors import Factor
from nybble.pallas_kernels.attention.blackwell.scores import masked
from nybble.pallas_kernels.attention.blackwell.stages import Contents, Side, Stages, fit_slots
from nybble.pallas_kernels.attention.blackwell.tensor_core import TensorCore
from nybble.pallas_kernels.attention.call import Call, Codes, Operands
from nybble.pallas_kernels.attention.registers import ROW_PER_THREAD
from nybble.pallas_kernels.attention.rounding import round_weights
from nybble.pallas_kernels.attention.scheduler import Geometry, Item, Worklist
from nybble.pallas_kernels.attention.softmax import Logits, RowMask, Softmax
from nybble.pallas_kernels.mosaic import Ref, private_jax
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS, Block, launch

_WIDEST_OUTPUT = 128


class Phase(NamedTuple):
    """The operands of an item's rounded steps, or of its others."""

    q: Factor
    k: Factor
    v: Codes
    """Its scales are None if it is in 16 bits."""


class _Tensors[T](NamedTuple):
    q: T
    k: T
    v: T


class _Inputs(NamedTuple):
    phases: list[_Tensors[Side]]
    value_scales: Ref | None
    query_ids: Ref | None
    sinks: Ref | None
    worklist: Worklist


type _Slots = _Tensors[jax.Array]


def forward(
    call: Call,
    operands: Operands,
    phases: Sequence[Phase],
    rounded: jax.Array | np.ndarray | None,
    weights: Format | None,
    sinks: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp.

    The first of two `phases` runs the `rounded` tiles, and rounds their P to the format `weights` if that is given.
    """
    q, _, v, _, segments, block_mask, _ = operands
    (batch, length, heads, head_size), (_, keys, kv_heads, size) = q.shape, v.shape
    tiles, geometry = CONSUMERS if size <= _WIDEST_OUTPUT else 1, Geometry.of(call.band, length, keys)
    worklist = scheduler.plan_by_consumer(batch, heads, geometry, segments, block_mask, rounded, tiles, TILE_ROWS)
    query_ids, key_ids = segments or (None, None)
    sides = [_Tensors(Side.of(x.q, TILE_ROWS), Side.of(x.k, BLOCK, key_ids), Side(second=x.v.data)) for x in phases]
    of_q, of_k, of_v = zip(*sides, strict=True)
    contents = Contents.of(of_q, TILE_ROWS, tiles), Contents.of(of_k, BLOCK), Contents.of(of_v, BLOCK)
    slots = fit_slots(contents, wishes=(1, 2, 0, 1, 2))
    warpgroup = functools.partial(_Warpgroup, call, geometry, heads // kv_heads, weights)
    return launch(
        f"attention_forward_{call.mode.name}",
        lambda block: warpgroup(block).produce(),
        lambda block: warpgroup(block).consume(),
        inputs=_Inputs(sides, phases[0].v.scales, query_ids, sinks, worklist),
        out_types=(
            jax.ShapeDtypeStruct((batch, length, heads, size), v.dtype),
            jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
        ),
        rings=_Tensors(*map(Stages.allocate, contents, slots)),
        scratch=TensorCore.allocate(BLOCK, tiles * size, BLOCK // 2, (x.v.data.dtype for x in phases), of_q),
        clusters=worklist.clusters,
        approx_math=True,
        compute_seconds=worklist.seconds(head_size, size),
    )


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    call: Call
    geometry: Geometry
    group: int
    """The number of query heads that share a key-value head."""
    weights: Format | None
    block: Block

    @property
    def inputs(self) -> _Inputs:
        return self.block.inputs

    @property
    def rings(self) -> _Tensors[Stages]:
        return self.block.rings

    @property
    def core(self) -> TensorCore:
        return self.block.scratch

    @property
    def tiles(self) -> int:
        """The number of tiles of queries in an item."""
        return self.rings.q.contents.parts

    @property
    def tile(self) -> jax.Array | int:
        return self.block.warpgroup if self.tiles > 1 else 0

    @property
    def out(self) -> Ref:
        width = self.core.sums.shape[1] // CONSUMERS
        return self.core.sums.at[:, pl.ds(self.block.warpgroup * width, width)]

    @property
    def columns(self) -> pl.Slice:
        """This consumer's columns of the values."""
        return pl.ds(0 if self.tiles > 1 else self.block.warpgroup * self.out.shape[1], self.out.shape[1])

    def first_row(self, item: Item, tile: jax.Array | int) -> jax.Array:
        """A consumer whose rows would lie past the end of the sequence reads the last ones, and stores nothing."""
        return jnp.minimum(item.start + tile * TILE_ROWS, self.geometry.rows - TILE_ROWS)

    def produce(self) -> None:
        def load_phase(phase: int, item: Item, slots: _Slots) -> _Slots:
            sides, head = self.inputs.phases[phase], lax.div(item.head, self.group)

            def load_step(iteration: jax.Array, slots: _Slots) -> _Slots:
                place = item.batch, head, item.step(iteration) * BLOCK
                k = self.rings.k.fill(phase, slots.k, sides.k, *place)
                return _Tensors(slots.q, k, self.rings.v.fill(phase, slots.v, sides.v, *place))

            starts = (self.first_row(item, tile) for tile in range(self.tiles))
            slots = slots._replace(q=self.rings.q.fill(phase, slots.q, sides.q, item.batch, item.head, *starts))
            return lax.fori_loop(item.first, item.first + item.steps, load_step, slots)

        def load_item(item: Item, slots: _Slots) -> _Slots:
            return item.fold_phases(len(self.inputs.phases), load_phase, slots)

        self.inputs.worklist.fold(self.block, load_item, _Tensors(*[jnp.int32(0)] * 3))

    def consume(self) -> None:
        with self.core.ping_pong:
            self.inputs.worklist.fold(self.block, self.attend, _Tensors(*[jnp.int32(0)] * 3))

    def attend(self, item: Item, slots: _Slots) -> _Slots:
        phases, value_scales, query_ids, sinks, _ = self.inputs
        mask = RowMask.load(item, self.first_row(item, self.tile), self.geometry, query_ids, ROW_PER_THREAD)
        plgpu.async_store_tmem(self.out, mosaic.filled(0, self.out.shape, ROW_PER_THREAD.layout))
        self.core.commit()

        def run_phase(phase: int, part: Item, carry: tuple[Softmax, _Slots]) -> tuple[Softmax, _Slots]:
            softmax, slots = carry
            format = self.weights if phase == 0 else None
            if format is None:
                return self.steps(phase, part, mask, None, softmax, slots)
            softmax, slots = self.steps(phase, part, mask, format, softmax.for_blocks(value_scales is not None), slots)
            softmax = softmax.after_blocks()
            self.core.wait()
            self.rescale(softmax.decay)
            self.core.commit()
            return softmax._replace(decay=None), slots

        softmax = Softmax.start(None if sinks is None else sinks[item.head], ROW_PER_THREAD)
        softmax, slots = item.fold_phases(len(phases), run_phase, (softmax, slots))
        self.store(item, softmax)
        return slots

    def steps(
        self, phase: int, item: Item, mask: RowMask, format: Format | None, softmax: Softmax, slots: _Slots
    ) -> tuple[Softmax, _Slots]:
        rings, end = self.rings, item.first + item.steps

        def visit(iteration: jax.Array, carry: tuple[jax.Array, Softmax, _Slots]) -> tuple[jax.Array, Softmax, _Slots]:
            entry, softmax, slots = carry
            (step, is_clear, is_hidden), following = scheduler.unpack(entry, self.tile), item.entry(iteration + 1)

            def release_factors() -> None:
                rings.k.release(phase, slots.k)
                pl.when(iteration == end - 1)(lambda: rings.q.release(phase, slots.q))

            def skip(softmax: Softmax) -> Softmax:
                self.core.ping_pong.wait_turn()
                self.core.ping_pong.pass_turn()
                release_factors()
                rings.v.wait(slots.v)
                rings.v.release(phase, slots.v)
                return softmax

            def run(softmax: Softmax) -> Softmax:
                queries, keys, value_scale = rings.q.read(phase, slots.q, self.tile), rings.k.read(phase, slots.k), None
                if format is not None and self.inputs.value_scales is not None:
                    value_scale = self.inputs.value_scales[item.batch, lax.div(item.head, self.group), step]
                (products,) = self.core.multiply(queries, keys)
                scores = masked(self.call, products, queries, keys, mask, is_clear, step * BLOCK)
                release_factors()
                values = rings.v.read(phase, slots.v).second.at[:, self.columns]
                weights = self.core.operand(values.dtype, BLOCK)

                def weigh(softmax: Softmax) -> Softmax:
                    softmax = self.add_scores(softmax, scores, format, value_scale)
                    tensor_core.store(softmax.weights, weights)
                    return softmax._replace(weights=None)

                # ptxas would otherwise keep the weights in registers, and add them up much later.
                softmax = mosaic.without_delay(weigh, softmax._replace(decay=softmax.unit), iteration)
                has_decay = format is not None or private_jax.any_row(softmax.decay != 1, ROW_PER_THREAD.per_row)
                pl.when(has_decay)(lambda: self.rescale(softmax.decay))
                rings.v.wait(slots.v)
                self.core.commit()
                plgpu.tcgen05_mma(self.out, weights, values, accumulate=True)
                rings.v.release(phase, slots.v, after_matmuls=True)
                return softmax._replace(decay=None)

            rings.k.wait(slots.k)
            softmax = lax.cond(is_hidden, skip, run, softmax)
            return following, softmax, _Tensors(slots.q, rings.k.after(slots.k), rings.v.after(slots.v))

        rings.q.wait(slots.q)
        _, softmax, slots = lax.fori_loop(item.first, end, visit, (item.entry(item.first), softmax, slots))
        return softmax, slots._replace(q=rings.q.after(slots.q))

    def add_scores(
        self, softmax: Softmax, scores: jax.Array, format: Format | None, value_scale: jax.Array | None
    ) -> Softmax:
        scale = Logits(self.call).scale
        if format is None:
            return softmax.add_lazily(scores, scale)
        softmax = softmax.add_block(scores, scale, format.reach, value_scale)
        if value_scale is not None:  # The cast to E4M3 will round the weights.
            return softmax
        return softmax._replace(weights=round_weights(softmax.weights, format, ROW_PER_THREAD))

    def rescale(self, decay: jax.Array) -> None:
        out = tensor_core.load(self.out)
        plgpu.wait_load_tmem()
        plgpu.async_store_tmem(self.out, ROW_PER_THREAD.scale_rows(out, decay))

    def store(self, item: Item, softmax: Softmax) -> None:
        (outputs, lse), first_row = self.block.outputs, item.start + self.tile * TILE_ROWS
        self.core.wait()

        @pl.when(self.geometry.rows % self.inputs.worklist.rows == 0 or first_row < self.geometry.rows)
        def _() -> None:
            rows, total, out = pl.ds(first_row, TILE_ROWS), softmax.total, tensor_core.load(self.out)
            plgpu.wait_load_tmem()
            out = ROW_PER_THREAD.scale_rows(out, 1 / jnp.where(total == 0, 1, total))
            tensor_core.store_rows(out, outputs.at[item.batch, rows, item.head, self.columns])

            @pl.when(self.tiles > 1 or self.block.warpgroup == 0)
            def _() -> None:
                private_jax.store_unoptimized(softmax.lse, lse.at[item.batch, item.head, rows])
