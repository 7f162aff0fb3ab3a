"""The GEMM for Blackwell, dense, grouped or block-sparse: a @ b.T on `tcgen05`, which applies block scales itself.

No GPU has run this kernel. It is interpreted and compiled, and `check.py` tries each variant before its first use.

The kernel is persistent: one thread block per multiprocessor draws output tiles of 128 rows and up to 256 columns from
the tile queue. Two blocks with the same columns may form a pair. Each then loads half of B, and the first of them, the
leader, issues MMAs of 256 rows that read both blocks' shared memory and write both blocks' tensor memory.

In warpgroup 2, warp 0 streams A, B and their scales into shared memory, in stages of up to 128 bytes along K. Warp 1
moves each stage's scales on to tensor memory and issues its MMA, whose completion frees the stage. Warpgroups 0 and 1
each read 64 rows of a finished tile into registers, 128 columns at a time, and run the epilogue while the next tile is
multiplied. They hold those rows just as Hopper's consumers do, so the two main loops share their epilogues.

The operands' low-rank parts, if any, come first. They pass through the same stages, in bfloat16.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.padding import pad_to_multiple, round_up
from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm import hopper
from nybble.pallas_kernels.gemm.blackwell.accumulators import Accumulators, Read
from nybble.pallas_kernels.gemm.blackwell.activation import InPieces
from nybble.pallas_kernels.gemm.blackwell.tiles import scale_words, steps_per_stage
from nybble.pallas_kernels.gemm.epilogue import Epilogue, apply_vectors
from nybble.pallas_kernels.gemm.schedule import Dense, Inputs, Tile
from nybble.pallas_kernels.gemm.tiles import LOW_RANK_STEP, Tiles, allocate_stages
from nybble.pallas_kernels.mosaic import AnyRow, Barrier, Ref
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS, Block, launch
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize import scale_tiles

_LINE_BYTES = 256
"""TMA copies a line at a time, so it is given each tile of scales as two long lines and not as its 32 short ones."""
_LINES = scale_tiles.ROWS * scale_tiles.PER_WORD // _LINE_BYTES


def multiply(name: str, inputs: Inputs, epilogue: Epilogue, out: jax.ShapeDtypeStruct) -> list[jax.Array]:
    a, b, schedule = inputs.a, inputs.b, inputs.schedule
    tiles, is_pair = schedule.tiles, schedule.tiles.is_pair
    per_stage = steps_per_stage(a, schedule.is_sparse)
    stages, words = dataclasses.replace(tiles, step=per_stage * tiles.step), per_stage * scale_words(a)
    # A packed group can start at any row, and a stage of FP4 at any step, which needs buffers that are not tiled.
    kind = AnyRow.allocate if a.low_rank is None else hopper.in_two_widths
    buffers = [allocate_stages(x, n, stages, kind) for x, n in ((a, TILE_ROWS), (b, tiles.columns // tiles.cluster))]
    copies, scales = schedule.parts_of_a + (1 if is_pair else epilogue.parts), []
    if a.block_scales is not None:
        for rows in (TILE_ROWS, tiles.columns):
            shape, dtype = (tiles.stages, rows // scale_tiles.ROWS, words * _LINES, _LINE_BYTES), a.block_scales.dtype
            buffers.append(plgpu.SMEM(shape, dtype))
            blocks, layout = words * scale_tiles.PER_WORD, plgpu.TMEMLayout.SCALES_LAYOUT
            scales.append(plgpu.TMEM((rows, blocks), dtype, layout=layout, collective=is_pair))
        copies += (1 + tiles.columns // scale_tiles.ROWS) * (per_stage if schedule.cuts_k else 1)
        b = _with_values_in_own_tiles(b) if epilogue.parts > 1 else b
    # A tile of scales takes four columns of tensor memory, which is allocated in eights.
    scale_columns = sum(round_up(math.prod(scale_tiles.shape(*each.shape)[:2]) * 4, 8) for each in scales)
    accumulators = Accumulators.allocate(tiles.columns, is_pair, scale_columns)
    switched = plgpu.Barrier(num_barriers=accumulators.depth, orders_tensor_core=True)
    return launch(
        name,
        lambda block: _Loader(epilogue, out, block).run(),
        lambda block: _Consumer(epilogue, out, block).run(),
        issue=lambda block: _Issuer(epilogue, out, block).run(),
        inputs=inputs._replace(a=_with_long_lines(a), b=_with_long_lines(_under_tensor_scales(b, a))),
        out_types=[] if inputs.accumulator else epilogue.out_types(out),
        rings=None,
        scratch={
            "stages": Ring.allocate(buffers, 1, copies=copies, freed_by_tensor_core=True, slots=tiles.stages),
            "staging": epilogue.allocate(out.dtype, tiles.columns, CONSUMERS),
            "accumulators": accumulators,
            "scales": scales,
            "switched": None if a.low_rank is None else switched,
        },
        clusters=schedule.clusters,
        cluster_size=tiles.cluster,
        approx_math=epilogue.approx_math,
        compute_seconds=inputs.compute_seconds,
    )


def _with_long_lines(x: Operand) -> Operand:
    if x.block_scales is None:
        return x
    return dataclasses.replace(x, block_scales=x.block_scales.reshape(*x.block_scales.shape[:-3], -1, _LINE_BYTES))


def _with_values_in_own_tiles(b: Operand) -> Operand:
    """If B's gates end within a tile of scales, moves those of its values to the start of the next."""
    if b.block_scales is None or b.rows // 2 % scale_tiles.ROWS == 0:
        return b
    halves = jnp.split(scale_tiles.untile(b.block_scales.view(jnp.uint8)), 2, -2)
    apart = jnp.concatenate([pad_to_multiple(each, scale_tiles.ROWS, 1) for each in halves], -2)
    return dataclasses.replace(b, block_scales=scale_tiles.tile(apart).view(b.block_scales.dtype))


def _under_tensor_scales(b: Operand, a: Operand) -> Operand:
    """Divides B's low-rank part by the tensor scales, since the epilogue multiplies the whole sum by them."""
    scales = [x.tensor_scale for x in (a, b) if x.tensor_scale is not None]
    if b.low_rank is None or not scales:
        return b
    part = b.low_rank.astype(jnp.float32)
    for scale in scales:
        part /= scale[:, None, None] if part.ndim == 3 else scale[0]
    return dataclasses.replace(b, low_rank=part.astype(b.low_rank.dtype))


@dataclasses.dataclass(frozen=True)
class _Role:
    epilogue: Epilogue
    out: jax.ShapeDtypeStruct
    block: Block

    @property
    def schedule(self) -> Dense:
        return self.block.inputs.schedule

    @property
    def tiles(self) -> Tiles:
        return self.schedule.tiles

    @property
    def pair(self) -> str | None:
        """The axis along which two blocks form a pair, if they do."""
        return "block" if self.tiles.is_pair else None

    @property
    def accumulators(self) -> Accumulators:
        return self.block.scratch["accumulators"]

    @property
    def per_stage(self) -> int:
        return steps_per_stage(self.block.inputs.a, self.schedule.is_sparse)

    @property
    def low_rank_stages(self) -> int:
        a, b, *_ = self.block.inputs
        return 0 if a.low_rank is None else min(a.low_rank.shape[-1], b.low_rank.shape[-1]) // LOW_RANK_STEP

    def ring(self, low_rank: bool = False) -> Ring:
        """Returns the stages, as they hold either codes or the low-rank parts."""
        ring: Ring = self.block.scratch["stages"]
        if not self.low_rank_stages:
            return ring
        views = (list(buffer)[low_rank] for buffer in ring.buffers[:2])
        return dataclasses.replace(ring, buffers=(*views, *ring.buffers[2:]))

    def stages(self, steps: Index) -> Index:
        """Returns how many stages a tile's steps fill. An empty tile has one too, as the queue needs a load in each."""
        if self.schedule.is_sparse:
            return jnp.maximum(steps, 1)
        return (steps + self.per_stage - 1) >> (self.per_stage - 1)


class _Loader(_Role):
    def run(self) -> None:
        self.schedule.for_each_tile(self.block, self.load_tile, jnp.int32(0))
        self.ring().close()

    def load_tile(self, tile: Tile, slot: jax.Array) -> jax.Array:
        a, b, tails, *_ = self.block.inputs

        def load(data: list[Ref], first_k: Index, steps: Index, slot: jax.Array) -> jax.Array:
            def load_stage(stage: jax.Array, slot: jax.Array) -> jax.Array:
                step = stage * self.per_stage
                return self.load_stage(self.ring(), slot, tile, data, first_k + step * self.tiles.step, steps - step)

            return lax.fori_loop(0, self.stages(steps), load_stage, slot)

        for stage in range(self.low_rank_stages):  # The barrier counts on copies of scales, so these have unused ones.
            parts = [tile.own(x.low_rank, 2) for x in (a, b)]
            slot = self.load_stage(self.ring(low_rank=True), slot, tile, parts, stage * LOW_RANK_STEP, 1)
        first_k = jnp.where(tile.steps > 0, tile.first_k, 0) if self.schedule.is_sparse else tile.first_k
        slot = load([tile.own(x.data, 2) for x in (a, b)], first_k, tile.steps - tile.tail_steps, slot)
        return slot if tails is None else load([x.at[tile.group] for x in tails], 0, tile.tail_steps, slot)

    def load_stage(
        self, ring: Ring, slot: jax.Array, tile: Tile, data: list[Ref], k: Index, steps_left: Index
    ) -> jax.Array:
        (a, b, *_), place = self.block.inputs, self.schedule.locate(tile, k)
        whole = dataclasses.replace(self.tiles, panel=self.tiles.columns, panels=1)
        of_a, of_b = place.runs_of_a, self.epilogue.runs_of_b(place.column, whole, 0, b.rows)
        buffers = [each.for_tma if isinstance(each, AnyRow) else each for each in ring.buffers]
        plgpu.barrier_wait(ring.empty.at[slot])
        full, buffers = ring.full.at[slot], [buffer.at[slot] for buffer in buffers]
        self.load_codes(data[0], a.k_first, of_a, place.in_a, buffers[0], full)
        self.load_codes(data[1], b.k_first, self.own_half(of_b), place.in_b, buffers[1], full)
        if a.block_scales is not None:
            self.load_scales(tile, a, of_a, place.in_a, steps_left, buffers[2], full, is_shared=False)
            self.load_scales(tile, b, of_b, place.in_b, steps_left, buffers[3], full, is_shared=True)
        return ring.after(slot)

    def own_half(self, runs: list[pl.Slice]) -> list[pl.Slice]:
        if not self.pair:
            return runs
        size = self.tiles.columns // 2
        distance = size if len(runs) == 1 else runs[1].start - runs[0].start
        return [pl.ds(runs[0].start + lax.axis_index(self.pair) * distance, size)]

    def load_codes(self, data: Ref, k_first: bool, runs: list[pl.Slice], k: Index, stage: Ref, full: Barrier) -> None:
        if jax.dtypes.itemsize_bits(data.dtype) == 4:
            k &= -2  # It is even already, but Mosaic copies 4-bit codes only if it can see that.
        along = pl.ds(k, stage.shape[0 if k_first else 1])
        for index, rows in enumerate(runs):
            destination = stage if len(runs) == 1 else stage.at[pl.ds(index * rows.size, rows.size)]
            self.copy_own(data, [along, rows] if k_first else [rows, along], int(k_first), destination, full)

    def load_scales(
        self,
        tile: Tile,
        x: Operand,
        runs: list[pl.Slice],
        k: Index,
        steps_left: Index,
        stage: Ref,
        full: Barrier,
        is_shared: bool,
    ) -> None:
        """A stage may reach beyond the tile's K. Its scales there come from beyond the array, where TMA reads zeros."""
        scales, parts = tile.own(x.block_scales, 3), self.per_stage if self.schedule.cuts_k else 1
        first, size = lax.div(k, mosaic.ALIGNMENT) * (stage.shape[1] // self.per_stage), stage.shape[1] // parts
        starts = [run.start + offset for run in runs for offset in range(0, run.size, scale_tiles.ROWS)]
        for index, start in enumerate(starts):
            # Rounding up finds the scales that `_with_values_in_own_tiles` has moved.
            rows = pl.ds(lax.div(start + scale_tiles.ROWS - 1, scale_tiles.ROWS), 1)
            for part in range(parts):
                lines = pl.ds(jnp.where(part < steps_left, first + size, scales.shape[1]) if part else first, size)
                destination = stage.at[pl.ds(index, 1), pl.ds(part * size, size)]
                if is_shared and self.pair:
                    options = {"collective_axes": self.pair, "leader_tracked": plgpu.CopyPartition.REPLICATED}
                    plgpu.copy_gmem_to_smem(scales.at[rows, lines], destination, full, **options)  # type: ignore[arg-type]
                else:
                    self.copy_own(scales, [rows, lines], 0, destination, full)

    def copy_own(self, source: Ref, place: list[pl.Slice], axis: int, destination: Ref, full: Barrier) -> None:
        """Starts loading this block's own slice, whose arrival the leader's barrier counts.

        Pallas does that only for one half of a slice that is twice as long along `axis`. It adds this block's offset
        back before it divides by any tiling, so the longer slice must not start below zero.
        """
        if not self.pair:
            plgpu.copy_gmem_to_smem(source.at[*place], destination, full)
            return
        own = place[axis]
        place = [
            *place[:axis],
            pl.ds(own.start - lax.axis_index(self.pair) * own.size, 2 * own.size),
            *place[axis + 1 :],
        ]
        halves = plgpu.CopyPartition.PARTITIONED(axis)
        plgpu.copy_gmem_to_smem(source.at[*place], destination, full, collective_axes=self.pair, leader_tracked=halves)


class _Turn(NamedTuple):
    stage: jax.Array
    accumulator: jax.Array


class _Issuer(_Role):
    def run(self) -> None:
        self.ring().open()

        @pl.when(lax.axis_index("block") == 0)
        def _() -> None:
            self.schedule.for_each_tile(self.block, self.multiply_tile, _Turn(jnp.int32(0), jnp.int32(0)))
            self.accumulators.close()

    def multiply_tile(self, tile: Tile, turn: _Turn) -> _Turn:
        total, stage = self.accumulators.acquire(turn.accumulator), turn.stage
        for index in range(self.low_rank_stages):
            stage = self.multiply_stage(total, index > 0, stage, low_rank=True)
        if self.low_rank_stages:  # MMAs of different kinds are not sure to run in order.
            switched = self.accumulators.barrier_of(self.block.scratch["switched"], turn.accumulator)
            plgpu.tcgen05_commit_arrive(switched, self.pair)
            plgpu.barrier_wait(switched)

        def multiply_stage(index: jax.Array, stage: jax.Array) -> jax.Array:
            return self.multiply_stage(total, bool(self.low_rank_stages) or index > 0, stage)

        stage = lax.fori_loop(0, self.stages(tile.steps), multiply_stage, stage)
        self.accumulators.publish(turn.accumulator, self.pair)
        return _Turn(stage, 1 - turn.accumulator)

    def multiply_stage(
        self, total: Ref, accumulate: jax.Array | bool, stage: jax.Array, low_rank: bool = False
    ) -> jax.Array:
        (a, b, *_), ring = self.block.inputs, self.ring(low_rank)
        left, right, *staged = ring.read(stage)
        scales = {} if low_rank else dict(zip(("a_scale", "b_scale"), self.block.scratch["scales"], strict=False))
        # The tensor core runs copies and MMAs in order, so one place for the scales is enough.
        for lines, destination in zip(staged, scales.values(), strict=False):
            plgpu.async_copy_scales_to_tmem(
                lines.reshape(scale_tiles.shape(*destination.shape)), destination, collective_axis=self.pair
            )
        left, right = left.transpose((1, 0)) if a.k_first else left, right if b.k_first else right.transpose((1, 0))
        plgpu.tcgen05_mma(total, left, right, accumulate=accumulate, collective_axis=self.pair, **scales)
        plgpu.tcgen05_commit_arrive(ring.empty.at[stage], self.pair)
        return ring.after(stage)


class _Consumer(_Role):
    def run(self) -> None:
        self.accumulators.open()
        self.schedule.for_each_tile(self.block, self.finish_tile, jnp.int32(0))

    def finish_tile(self, tile: Tile, slot: jax.Array) -> jax.Array:
        panels = stored_panels(self.epilogue, self.tiles, self.out, tile)
        for own, columns, exists in panels:
            pl.when(exists)(functools.partial(self.epilogue.prefetch, self.block, own, columns.stop - columns.start))
        if self.low_rank_stages:  # A barrier of the pair's second block needs a thread to wait at it too.
            plgpu.barrier_wait(self.accumulators.barrier_of(self.block.scratch["switched"], slot))
        self.accumulators.drain(slot, functools.partial(store_tile, self.epilogue, self.block, self.out, tile))
        return 1 - slot


def stored_panels(
    epilogue: Epilogue, tiles: Tiles, out: jax.ShapeDtypeStruct, tile: Tile
) -> list[tuple[Tile, slice, jax.Array | bool]]:
    """Cuts a tile into what the epilogue stores at a time: each part as a tile, its columns, and whether it exists.

    A pair's second tile may have no rows, and a last tile's second panel may lie beyond the output.
    """
    (rows, columns), width = out.shape[-2:], tiles.columns if epilogue.needs_wide_tiles else tiles.panel
    has_rows: jax.Array | bool = rows % (tiles.cluster * TILE_ROWS) == 0 or tile.out_row < rows
    if not isinstance(tile.height, int):
        has_rows = tile.height > 0
    return [
        (
            tile._replace(out_column=tile.out_column + first),
            slice(first, first + width),
            has_rows & (not first or columns % tiles.columns == 0 or tile.out_column + first < columns),
        )
        for first in range(0, tiles.columns, width)
    ]


def store_tile(epilogue: Epilogue, block: Block, out: jax.ShapeDtypeStruct, tile: Tile, read: Read) -> None:
    """Hands the epilogue one warpgroup's rows of a tile."""
    schedule, tensor_scales = block.inputs.schedule, tile.tensor_scales(*block.inputs[:2])
    if epilogue.activation:
        epilogue = dataclasses.replace(epilogue, activation=InPieces(epilogue.activation, out.dtype))

    def finish(own: Tile, first: int) -> jax.Array:
        """Returns one panel with its scales and any bias."""
        part = read(first, first + schedule.tiles.panel)
        if schedule.is_sparse:
            part = jnp.where(tile.steps > 0, part, 0)
        part, scales = apply_vectors(epilogue, block, own, first // schedule.tiles.panel, part, tensor_scales)
        part = functools.reduce(jnp.multiply, scales, part)
        if epilogue.packed_groups is not None:  # Spare rows, which belong to no group, are zeros.
            part = jnp.where(tile.group < epilogue.packed_groups, part, 0)
        if epilogue.activation is None:
            return part
        # An activation begins by rounding. Doing that at once frees the registers that its arithmetic needs.
        return mosaic.without_delay(
            lambda x: x.astype(out.dtype), part, jnp.asarray(tile.out_row), lambda x: (-x).astype(out.dtype)
        )

    def store(own: Tile, columns: slice) -> None:
        parts = [finish(own, first) for first in range(columns.start, columns.stop, schedule.tiles.panel)]
        epilogue.store(block, own, jnp.concatenate(parts, 1), [])

    for own, columns, exists in stored_panels(epilogue, schedule.tiles, out, tile):
        pl.when(exists)(functools.partial(store, own, columns))
