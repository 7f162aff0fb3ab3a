"""The GEMM for Blackwell, dense, grouped or block-sparse: a @ b.T on `tcgen05`, which applies block scales itself.

No GPU has run this kernel. It is interpreted and compiled, and `linear/self_check.py` tries it before its first use.

The kernel is persistent: one thread block per multiprocessor walks over output tiles of 128 rows and up to 256 columns,
as a tile schedule says. Warpgroup 2 streams A, B and their scales into shared memory, in steps of 128 codes or 64
16-bit values. Warpgroup 1 moves each step's scales on to tensor memory and issues its MMA, whose completion frees the
stage. Warpgroup 0 drains finished accumulators from tensor memory. Where that has room for two, the draining overlaps
the next tile's MMAs.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.formats import E2M1
from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.epilogue import BUFFERS, Epilogue, Writer
from nybble.pallas_kernels.gemm.schedule import Dense, Inputs, Tile
from nybble.pallas_kernels.gemm.tiles import Tiles, allocate_stages, stage_sources
from nybble.pallas_kernels.mosaic import Barrier, Ref
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS, Block, launch
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import scale_tiles

_RING_BYTES = 194 * 1024
_MOST_STAGES = 12
_TENSOR_MEMORY_COLUMNS = 512
_SWIGLU_COLUMNS = 64
"""How many columns of gates and values are in registers at a time. Twice as many would spill."""


def unsupported_reason(a: Storage, b: Storage) -> str | None:
    """Returns the reason why this kernel cannot multiply operands that are stored in this way, or None."""

    def kind(x: Storage) -> tuple[object, ...]:
        return jax.dtypes.itemsize_bits(x.dtype), x.is_tiled and (x.format.block, x.scale_dtype)

    if a.k_block or b.k_block:
        return "has no float32 scales for blocks"
    if kind(a) != kind(b):
        return "needs both operands of a matmul in as many bits, and scaled the same way"
    if a.is_tiled and a.format.block != (32 if a.format.is_microscaled else 16):
        return "has E8M0 scales for blocks of 32, and E4M3 scales for blocks of 16"
    if not a.has_short_blocks and E2M1 in (a.format.element, b.format.element):
        return "has FP4 under block scales only"
    return None


def fit(tiles: Tiles, a: Operand) -> Tiles:
    row_bytes = tiles.step * jax.dtypes.itemsize_bits(a.data.dtype) // 8 + _scales_per_step(a)
    count = min(_RING_BYTES // ((TILE_ROWS + tiles.columns) * row_bytes), _MOST_STAGES)
    return dataclasses.replace(tiles, panel=tiles.columns, panels=1, stages=count, cluster=1)


def multiply(name: str, inputs: Inputs, epilogue: Epilogue, out: jax.ShapeDtypeStruct) -> list[jax.Array]:
    a, b, schedule = inputs.a, inputs.b, inputs.schedule
    tiles, copies = schedule.tiles, schedule.parts_of_a + epilogue.parts
    # A packed group can start at any row, so A needs a buffer that TMA can fill from any row.
    buffers = [allocate_stages(a, TILE_ROWS, tiles, mosaic.AnyRow.allocate), allocate_stages(b, tiles.columns, tiles)]
    scales = []
    if a.block_scales is not None:
        copies, dtype, shapes = (
            2 * copies,
            a.block_scales.dtype,
            [(n, _scales_per_step(a)) for n in (TILE_ROWS, tiles.columns)],
        )
        buffers += [plgpu.SMEM((tiles.stages, *scale_tiles.shape(*shape)), dtype) for shape in shapes]
        scales = [plgpu.TMEM(shape, dtype, layout=plgpu.TMEMLayout.SCALES_LAYOUT) for shape in shapes]
    has_room_for_two = 2 * tiles.columns + bool(scales) <= _TENSOR_MEMORY_COLUMNS
    return launch(
        name,
        lambda block: _Warpgroup(epilogue, block).load(),
        lambda block: lax.cond(
            block.warpgroup == 0, _Warpgroup(epilogue, block).drain, _Warpgroup(epilogue, block).issue
        ),
        inputs=inputs,
        out_types=[] if inputs.accumulator else epilogue.out_types(out),
        rings=Ring.allocate(buffers, CONSUMERS, copies=copies, freed_by_tensor_core=True),
        scratch={
            "staging": epilogue.allocate(
                out.dtype, _SWIGLU_COLUMNS if epilogue.activation else tiles.columns, writers=1
            ),
            "scales": scales,
            "accumulators": _Accumulators.allocate(2 if has_room_for_two else 1, tiles.columns),
        },
        clusters=schedule.clusters,
        approx_math=epilogue.approx_math,
        compute_seconds=inputs.compute_seconds,
    )


def _scales_per_step(x: Operand) -> int:
    """Returns how many block scales each row has in one step."""
    if x.block_scales is None:
        return 0
    return x.block_scales.shape[-3] * scale_tiles.PER_WORD * mosaic.ALIGNMENT // x.k


def _arrive_when_done(barrier: Barrier) -> None:
    """Arrives twice at a barrier: for the warpgroup now, and for the tensor core once all its work so far is done.

    Only one thread issues the MMAs. Without the warpgroup's arrival, the other warps could fall a whole phase behind.
    """
    plgpu.barrier_arrive(barrier)
    plgpu.tcgen05_commit_arrive(barrier)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Accumulators:
    """Slots of tensor memory, side by side, which one warpgroup fills and another drains."""

    memory: Ref
    full: Barrier
    empty: Barrier
    slots: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def allocate(cls, slots: int, columns: int) -> "_Accumulators":
        full, empty = (plgpu.Barrier(num_arrivals=n, num_barriers=slots, orders_tensor_core=True) for n in (2, 1))
        return cls(plgpu.TMEM((TILE_ROWS, slots * columns), jnp.float32), full, empty, slots)

    def columns(self, slot: jax.Array, first: int, count: int) -> Ref:
        return self.memory.at[:, pl.ds(slot * (self.memory.shape[1] // self.slots) + first, count)]

    def after(self, slot: jax.Array) -> jax.Array:
        return self.slots - 1 - slot


class _Slots(NamedTuple):
    stage: jax.Array
    accumulator: jax.Array


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    epilogue: Epilogue
    block: Block

    @property
    def schedule(self) -> Dense:
        return self.block.inputs.schedule

    @property
    def accumulators(self) -> _Accumulators:
        return self.block.scratch["accumulators"]

    def load(self) -> None:
        (a, b, tails, schedule, *_), tiles = self.block.inputs, self.schedule.tiles

        def load_steps(tile: Tile, data: list[Ref], first_k: Index, steps: Index, slot: jax.Array) -> jax.Array:
            def load_step(step: jax.Array, slot: jax.Array) -> jax.Array:
                place = schedule.locate(tile, first_k + step * tiles.step)
                runs = place.runs_of_a, self.epilogue.runs_of_b(place.column, tiles, 0, b.rows)
                sides = list(zip(data, (a, b), runs, place[:2], strict=True))
                sources = [stage_sources(*side, tiles.step) for side in sides]
                sources += [_scales(tile, *side[1:]) for side in sides if a.block_scales is not None]
                return self.block.rings.fill(slot, *sources)

            return lax.fori_loop(0, steps, load_step, slot)

        def load_tile(tile: Tile, slot: jax.Array) -> jax.Array:
            data = [tile.own(x.data, 2) for x in (a, b)]
            # Scaled operands start at an even K, but Mosaic copies 4-bit codes only if it can see that.
            first_k = tile.first_k if a.block_scales is None else tile.first_k & -2
            slot = load_steps(tile, data, first_k, tile.steps - tile.tail_steps, slot)
            return (
                slot if tails is None else load_steps(tile, [x.at[tile.group] for x in tails], 0, tile.tail_steps, slot)
            )

        schedule.for_each_tile(self.block, load_tile, jnp.int32(0))

    def issue(self) -> None:
        (a, b, _, schedule, *_), ring, accumulators = self.block.inputs, self.block.rings, self.accumulators
        scales = dict(zip(("a_scale", "b_scale"), self.block.scratch["scales"], strict=False))

        def multiply_tile(tile: Tile, slots: _Slots) -> _Slots:
            def multiply_step(step: jax.Array, stage: jax.Array) -> jax.Array:
                left, right, *staged_scales = ring.read(stage)
                # The tensor core runs copies and MMAs in order, so one place for the scales is enough.
                for staged, destination in zip(staged_scales, scales.values(), strict=True):
                    plgpu.async_copy_scales_to_tmem(staged, destination)
                left = left.transpose((1, 0)) if a.k_first else left
                right = right if b.k_first else right.transpose((1, 0))
                total = accumulators.columns(slots.accumulator, 0, schedule.tiles.columns)
                plgpu.tcgen05_mma(total, left, right, accumulate=step > 0, **scales)
                _arrive_when_done(ring.empty.at[stage])
                return ring.after(stage)

            plgpu.barrier_wait(accumulators.empty.at[slots.accumulator])
            stage = lax.fori_loop(0, tile.steps, multiply_step, slots.stage)
            _arrive_when_done(accumulators.full.at[slots.accumulator])
            return _Slots(stage, accumulators.after(slots.accumulator))

        schedule.for_each_tile(self.block, multiply_tile, _Slots(jnp.int32(0), jnp.int32(0)))
        # The kernel must not exit with a barrier phase that nobody has waited for.
        for slot in range(accumulators.slots):
            plgpu.barrier_wait(accumulators.empty.at[slot])

    def drain(self) -> None:
        for slot in range(self.accumulators.slots):
            plgpu.barrier_arrive(self.accumulators.empty.at[slot])
        self.schedule.for_each_tile(self.block, self._drain_tile, jnp.int32(0))

    def _drain_tile(self, tile: Tile, slot: jax.Array) -> jax.Array:
        """Stores a tile, which is too large for registers, in as many pieces at a time as there are staging buffers."""
        accumulators, writer = self.accumulators, Writer(self.epilogue, self.block, tile, self.schedule.tiles.columns)
        count, tensor_scales = writer.columns // writer.width, tile.tensor_scales(*self.block.inputs[:2])

        def read(index: int) -> jax.Array:
            total = plgpu.async_load_tmem(accumulators.columns(slot, index * writer.width, writer.width))
            piece = writer.finish(total, tensor_scales)
            if self.epilogue.packed_groups is not None:  # Spare rows, which belong to no group, are zeros.
                return jnp.where(tile.group < self.epilogue.packed_groups, piece, 0)
            return jnp.where(tile.steps > 0, piece, 0) if self.schedule.is_sparse else piece

        rounds = pl.cdiv(count, BUFFERS)
        plgpu.barrier_wait(accumulators.full.at[slot])
        for first in range(rounds):
            # This stride keeps gates with their values.
            pieces = {index: read(index) for index in range(first, count, rounds)}
            if first == rounds - 1:
                plgpu.wait_load_tmem()
                plgpu.barrier_arrive(accumulators.empty.at[slot])
            writer.send(pieces)
        return accumulators.after(slot)


def _scales(tile: Tile, x: Operand, runs: list[pl.Slice], k: Index) -> list[Ref]:
    """Returns the tiles of scales that go with one step's `runs` of rows."""
    words = _scales_per_step(x) // scale_tiles.PER_WORD
    along = pl.ds(lax.div(k, mosaic.ALIGNMENT) * words, words)
    across = (pl.ds(lax.div(run.start, scale_tiles.ROWS), run.size // scale_tiles.ROWS) for run in runs)
    return [tile.own(x.block_scales, 4).at[rows, along] for rows in across]
