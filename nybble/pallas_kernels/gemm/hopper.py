"""The scaled GEMM for Hopper, dense, grouped or block-sparse: a @ b.T on FP8 or 16-bit tensor cores.

The kernel is persistent: one thread block per multiprocessor walks over output tiles of up to 128 x 256, as a tile
schedule says. Warpgroup 2 streams A, B and their scales into shared memory. Warpgroups 0 and 1 each multiply 64 rows of
the tile, in steps of 128 bytes along K. Two thread blocks with neighbouring rows may form a cluster, and multicast each
load of B.

FP8 tensor cores accumulate with fewer bits than float32, and the loss is biased. So the sum over each K block starts
from zero, and is then promoted: scaled, and added to a float32 total. Registers hold the total and half as much again,
so a tile is two panels of 128 columns, which are multiplied one after the other by a K block of A that stays in shared
memory. A ping-pong barrier keeps the consumers out of phase, so that one's `wgmma`s hide the other's promotion.
They hide its epilogue too, if that can store each panel as soon as it is finished.

The operands' low-rank parts, if any, come before the first K block. They pass through the same stages, in bfloat16.

16-bit operands need no promotion. They are one K block and one panel, unless the halves of B's tile lie apart.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.epilogue import Epilogue, apply_vectors
from nybble.pallas_kernels.gemm.promotion import add_scaled, promotion_interval
from nybble.pallas_kernels.gemm.schedule import Dense, Inputs, Place, Tile
from nybble.pallas_kernels.gemm.tiles import LOW_RANK_STEP, Tiles, allocate_stages, stage_sources
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref, Scratch
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS, Block, PingPongBarrier, launch
from nybble.pallas_kernels.operand import Operand, Storage

_PREFETCHING_STEPS = 32


class _Streams(NamedTuple):
    """One Ring, or one slot of it, for each thing that the producer loads."""

    a: Ref
    b: Ref
    scales: Ref


type _Sums = tuple[list[jax.Array], _Streams]
"""Each panel's total so far, and the next slots."""


def unsupported_reason(a: Storage, b: Storage) -> str | None:
    """Returns the reason why this kernel cannot multiply operands that are stored in this way, or None."""
    if (a.is_premultiplied, a.k_block) != (b.is_premultiplied, b.k_block):
        return "needs both operands of a matmul scaled the same way"
    return None


def multiply(name: str, inputs: Inputs, epilogue: Epilogue, out: jax.ShapeDtypeStruct) -> list[jax.Array]:
    a, b, schedule = inputs.a, inputs.b, inputs.schedule
    tiles, step = schedule.tiles, schedule.tiles.step
    scale_slots = tiles.stages if a.k_block == step or schedule.is_sparse else 2
    scales = [plgpu.SMEM((scale_slots, size), jnp.float32) for size in (TILE_ROWS, tiles.panel)]
    multicast, parts = "block" if tiles.cluster > 1 else None, schedule.parts_of_a
    # A packed group can start at any row, so A needs a buffer that TMA can fill from any row.
    kinds = (mosaic.AnyRow.allocate, mosaic.swizzled) if a.low_rank is None else (in_two_widths,) * 2
    of_a, of_b = allocate_stages(a, TILE_ROWS, tiles, kinds[0]), allocate_stages(b, tiles.panel, tiles, kinds[1])
    rings = _Streams(
        a=Ring.allocate([of_a], CONSUMERS, copies=parts, slots=tiles.stages),
        b=Ring.allocate([of_b], CONSUMERS, multicast, epilogue.parts // tiles.panels or 1, slots=tiles.stages),
        scales=Ring.allocate(scales, CONSUMERS, copies=parts + 1) if a.k_block else None,
    )
    inputs = inputs._replace(into=list(map(jax.new_ref, inputs.into)))
    outputs = launch(
        name,
        lambda block: _Producer(epilogue, block).run(),
        lambda block: _Consumer(epilogue, dataclasses.replace(block, outputs=block.inputs.into or block.outputs)).run(),
        inputs=inputs,
        out_types=[] if inputs.accumulator or inputs.into else epilogue.out_types(out),
        rings=rings,
        scratch={
            "staging": epilogue.allocate(out.dtype, tiles.columns, CONSUMERS),
            "warpgroup_barriers": PingPongBarrier.allocate(),
        },
        clusters=schedule.clusters,
        cluster_size=tiles.cluster,
        approx_math=epilogue.approx_math,
        compute_seconds=inputs.compute_seconds,
    )
    return outputs or list(map(jax.freeze, inputs.into))


def in_two_widths(shape: tuple[int, ...], dtype: DTypeLike) -> Scratch:
    """Returns stages that hold either 8-bit codes or half as many elements of an operand's low-rank part."""
    return plgpu.RefUnion(mosaic.swizzled(shape, dtype), mosaic.swizzled((*shape[:-1], LOW_RANK_STEP), jnp.bfloat16))


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    epilogue: Epilogue
    block: Block

    @property
    def rings(self) -> _Streams:
        return self.block.rings if self.block.inputs.a.low_rank is None else self._viewed(0)

    def _viewed(self, view: int) -> _Streams:
        a, b = (dataclasses.replace(ring, buffers=(list(ring.buffers[0])[view],)) for ring in self.block.rings[:2])
        return self.block.rings._replace(a=a, b=b)

    def fold_low_rank[T](self, body: Callable[[Self, Index, T], T], carry: T) -> T:
        """Folds `body(warpgroup, k, carry)` over the steps of the operands' low-rank parts, if they have any.

        That warpgroup is this one, but takes those parts for its operands.
        """
        a, b, *_ = inputs = self.block.inputs
        if a.low_rank is None:
            return carry
        schedule = dataclasses.replace(self.schedule, tiles=dataclasses.replace(self.tiles, step=LOW_RANK_STEP))
        inputs = inputs._replace(a=Operand(a.low_rank), b=Operand(b.low_rank), schedule=schedule)
        block = dataclasses.replace(self.block, inputs=inputs, rings=self._viewed(1)._replace(scales=None))
        warpgroup, steps = dataclasses.replace(self, block=block), min(inputs.a.k, inputs.b.k) // LOW_RANK_STEP
        return lax.fori_loop(0, steps, lambda step, carry: body(warpgroup, step * LOW_RANK_STEP, carry), carry)

    @property
    def schedule(self) -> Dense:
        return self.block.inputs.schedule

    @property
    def tiles(self) -> Tiles:
        return self.schedule.tiles

    @property
    def steps_per_k_block(self) -> int | None:
        """The number of steps between promotions, or None if nothing is promoted."""
        if k_block := promotion_interval(self.block.inputs.a):
            return k_block // self.tiles.step
        return self.tiles.stages // self.tiles.panels if self.tiles.panels > 1 else None

    def for_each_tile(self, body: Callable[[Tile, _Streams], _Streams]) -> None:
        # The barrier hides from LLVM that K blocks start at the same slots, or it would keep their addresses in
        # registers.
        self.schedule.for_each_tile(self.block, body, _Streams(*[lax.optimization_barrier(jnp.int32(0))] * 3))


class _Producer(_Warpgroup):
    def run(self) -> None:
        self.for_each_tile(self.load_tile)

    def load_tile(self, tile: Tile, slots: _Streams) -> _Streams:
        (a, b, tails, *_), per_k_block = self.block.inputs, self.steps_per_k_block
        data = [tile.own(x.data, 2) for x in (a, b)]
        if per_k_block is None:
            slots = self.load_panel(tile, 0, data, tile.first_k, tile.steps - tile.tail_steps, slots)
            if tails is None:
                return slots
            return self.load_panel(tile, 0, [x.at[tile.group] for x in tails], 0, tile.tail_steps, slots)

        def load_k_block(k_block: jax.Array, slots: _Streams) -> _Streams:
            first_k, steps = self.schedule.k_block(tile, k_block, per_k_block)
            for panel in range(self.tiles.panels):
                slots = self.load_panel(tile, panel, data, first_k, steps, slots)
                # Scales are loaded last, when the slot of an earlier panel is sure to be free.
                if scales := self.rings.scales:
                    place = self.schedule.locate_scales(tile, k_block, first_k, a.k_block)
                    of_a, of_b = (tile.own(x.k_block_scales, 2).at[at] for x, at in zip((a, b), place, strict=False))
                    sources = [of_a.at[rows] for rows in place.runs_of_a], of_b.at[self.columns(place, panel)[0]]
                    slots = slots._replace(scales=scales.fill(slots.scales, *sources))
            return slots

        def load_low_rank(producer: _Producer, k: Index, slots: _Streams) -> _Streams:
            for panel in range(self.tiles.panels):
                parts = [tile.own(x.data, 2) for x in producer.block.inputs[:2]]
                slots = producer.load_panel(tile, panel, parts, k, 1, slots)
            return slots

        slots = self.fold_low_rank(load_low_rank, slots)
        return lax.fori_loop(0, self.schedule.count_k_blocks(tile, per_k_block), load_k_block, slots)

    def load_panel(
        self, tile: Tile, panel: int, data: list[Ref], first_k: Index, steps: Index, slots: _Streams
    ) -> _Streams:
        (a, b, *_), k = self.block.inputs, self.tiles.step

        def load_step(step: jax.Array, slots: _Streams) -> _Streams:
            place = self.schedule.locate(tile, first_k + step * k)
            if panel == 0:
                parts = stage_sources(data[0], a, place.runs_of_a, place.in_a, k)
                slots = slots._replace(a=self.rings.a.fill(slots.a, parts))
                if self.block.inputs.accumulator:
                    self.prefetch_sum(tile, first_k + step * k)
            parts = stage_sources(data[1], b, self.columns(place, panel), place.in_b, k)
            return slots._replace(b=self.rings.b.fill(slots.b, parts, multicast=tile.multicasts_b))

        return lax.fori_loop(0, steps, load_step, slots)

    def prefetch_sum(self, tile: Tile, k: Index) -> None:
        """Brings the accumulator's tile into the L2 cache, a few rows in each of the tile's last steps.

        All blocks reach their epilogues together, and would otherwise wait there for memory.
        """
        (total, slot, is_first), rows = self.block.inputs.accumulator, TILE_ROWS // _PREFETCHING_STEPS
        steps_left = tile.steps - 1 - lax.div(k - tile.first_k, self.tiles.step)

        @pl.when((steps_left >= 0) & (steps_left < _PREFETCHING_STEPS) & (is_first[0] == 0))
        def _() -> None:
            place = pl.ds(tile.out_row + steps_left * rows, rows), pl.ds(tile.out_column, self.tiles.columns)
            plgpu.async_prefetch(tile.own(total.at[slot[0]], 2).at[place])

    def columns(self, place: Place, panel: int) -> list[pl.Slice]:
        if isinstance(place.column, list):
            return [pl.ds(place.column[panel], self.tiles.panel)]
        return self.epilogue.runs_of_b(place.column, self.tiles, panel, self.block.inputs.b.rows)


class _Consumer(_Warpgroup):
    @property
    def ping_pong(self) -> PingPongBarrier:
        return PingPongBarrier(self.block.scratch["warpgroup_barriers"], self.block.warpgroup)

    @property
    def shape(self) -> tuple[int, int]:
        return WARPGROUP_ROWS, self.tiles.panel

    def run(self) -> None:
        with self.ping_pong:
            self.for_each_tile(self.compute_tile)

    def compute_tile(self, tile: Tile, slots: _Streams) -> _Streams:
        tensor_scales, per_k_block = tile.tensor_scales(*self.block.inputs[:2]), self.steps_per_k_block
        zeros = mosaic.filled(0, self.shape)
        if per_k_block is None:
            multiply = functools.partial(self.multiply, 0, tile.steps, None, slots)
            total, slots = _if(not self.schedule.is_sparse or tile.steps > 0, multiply, (zeros, slots))
            self.store(tile, 0, total, tensor_scales)
            return slots

        def steps_of(index: Index) -> Index:
            return self.schedule.k_block(tile, index, per_k_block)[1] if per_k_block > 1 else 1

        def add_k_block(index: jax.Array, sums: _Sums) -> _Sums:
            # Unless the GEMM is sparse, all K blocks but the last are full, so their steps can be unrolled.
            return self.add_k_block(steps_of(index) if self.schedule.is_sparse else per_k_block, *sums)

        totals = [zeros] * self.tiles.panels
        if self.block.inputs.a.low_rank is not None:
            totals, slots = self.fold_low_rank(lambda low, _, sums: low.add_k_block(1, *sums), (totals, slots))
            for scale in tensor_scales:  # The epilogue will multiply by it.
                totals = [total * (1 / scale) for total in totals]
        last = self.schedule.count_k_blocks(tile, per_k_block) - 1
        if not isinstance(last, int) or last:
            totals, slots = lax.fori_loop(jnp.int32(0), last, add_k_block, (totals, slots))
        self.epilogue.prefetch(self.block, tile, self.tiles.columns)

        def finish_panel(panel: int, slots: _Streams) -> tuple[jax.Array, _Streams]:
            total = totals[panel]
            return _if(last >= 0, lambda: self.multiply(panel, steps_of(last), total, slots), (total, slots))

        for panel in range(self.tiles.panels):
            totals[panel], slots = finish_panel(panel, slots)
            if self.epilogue.stores_panels:
                self.store(tile, panel, totals[panel], tensor_scales)
        if not self.epilogue.stores_panels:
            self.store(tile, 0, jnp.concatenate(totals, 1), tensor_scales)
        return slots

    def store(self, tile: Tile, panel: int, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        """Hands the epilogue the totals of the tile's columns from `panel` on."""
        total, tensor_scales = apply_vectors(self.epilogue, self.block, tile, panel, total, tensor_scales)
        tile = tile._replace(out_column=tile.out_column + panel * self.tiles.panel)
        store = functools.partial(self.epilogue.store, self.block, tile)
        if (groups := self.epilogue.packed_groups) is None:
            store(total, tensor_scales)
        else:  # Spare rows are zeros.
            lax.cond(
                tile.group < groups,
                lambda: store(total, tensor_scales),
                lambda: store(mosaic.filled(0, total.shape), []),
            )

    def add_k_block(self, steps: Index, totals: list[jax.Array], slots: _Streams) -> _Sums:
        totals = list(totals)
        for panel in range(len(totals)):
            totals[panel], slots = self.multiply(panel, steps, totals[panel], slots)
        return totals, slots

    def multiply(
        self, panel: int, steps: Index, total: jax.Array | None, slots: _Streams
    ) -> tuple[jax.Array, _Streams]:
        """Multiplies one panel over one K block, and adds it to any total.

        The first panel waits for A, and the last frees it.
        """
        (a, b, *_), rings, is_last = self.block.inputs, self.rings, panel == self.tiles.panels - 1

        def after(slots: _Streams) -> _Streams:
            return slots._replace(a=rings.a.after(slots.a), b=rings.b.after(slots.b))

        def release(slots: _Streams) -> None:
            rings.b.release(slots.b)
            if is_last:
                rings.a.release(slots.a)

        def scope(accumulator: Ref) -> tuple[jax.Array, _Streams]:
            def issue(slots: _Streams, mma: Callable[..., None] = plgpu.wgmma) -> _Streams:
                (left,), (right,) = rings.a.read(slots.a, wait=panel == 0), rings.b.read(slots.b)
                left = left.at[:, self.block.rows].transpose((1, 0)) if a.k_first else left.at[self.block.rows]
                mma(accumulator, left, right if b.k_first else right.transpose((1, 0)))
                return slots

            def advance(_: Index, previous: _Streams) -> _Streams:
                """Issues the next step, and frees the previous step's slots once that has finished."""
                current = issue(after(previous))
                plgpu.wgmma_wait(1)
                release(previous)
                return current

            is_static = isinstance(steps, int)
            lead = min(self.tiles.lead, steps) if is_static else 1
            self.ping_pong.wait_turn()
            last = lax.fori_loop(1, lead, advance, issue(slots, mosaic.first_wgmma), unroll=True)
            self.ping_pong.pass_turn()
            last = lax.fori_loop(
                lead, steps, advance, last, unroll=(is_static and bool(self.steps_per_k_block)) or None
            )

            def finish() -> jax.Array:
                partial = accumulator[...]
                release(last)
                return partial

            if total is None:
                return finish(), after(last)
            if rings.scales is None:
                # If ptxas delayed this sum, it would hold registers that the next panel needs, and that would spill.
                return mosaic.without_delay(functools.partial(jnp.add, finish()), total, last.b), after(last)
            of_a, of_b = rings.scales.read(slots.scales)
            summed = add_scaled(total, of_a.at[self.block.rows], of_b, finish)
            rings.scales.release_after_loads(slots.scales)
            return summed, after(last)._replace(scales=rings.scales.after(slots.scales))

        result, following = pl.run_scoped(scope, plgpu.ACC(self.shape, jnp.float32))
        # The barrier stops LLVM from keeping this panel's addresses of A for the next, which would spill.
        return result, following if is_last else following._replace(a=lax.optimization_barrier(slots.a))


def _if[T](condition: jax.Array | bool, compute: Callable[[], T], otherwise: T) -> T:
    if isinstance(condition, bool):
        return compute() if condition else otherwise
    return lax.cond(condition, compute, lambda: otherwise)
