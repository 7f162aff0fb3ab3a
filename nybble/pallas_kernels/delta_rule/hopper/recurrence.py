"""The loops over a sequence's chunks: the state's in the forward pass, and its gradient's in the backward pass.

    N = M (V - kept K S)                       dV = M' (P' dO + left K dS_next)
    S_next = kept[-1] S + (left K)' N          dS = kept[-1] dS_next + (scale kept Q)' dO - (kept K)' dV
    O = scale kept Q S + P N

The state's value columns are independent, so a tile is 64 of them, for one head over a whole sequence. Everything is
computed transposed. The state is then an accumulator of [64 values, key size], and each matmul's result is the next
one's left operand, so nothing that the loop waits for leaves the registers.

Warpgroup 2 loads. Warpgroup 0 runs the loop, and hands each chunk's state and its N or dV to warpgroup 1 in shared
memory. That one writes them out, and in the forward pass computes O.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.delta_rule.hopper import gates
from nybble.pallas_kernels.delta_rule.hopper.gates import CHUNK, KEPT, LEFT, SQUARE
from nybble.pallas_kernels.delta_rule.hopper.matmuls import add_products, multiply_during, transposed
from nybble.pallas_kernels.mosaic import MATRIX, WARPGROUP_ROWS, Ref, private_jax
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import Block, launch

COLUMNS = WARPGROUP_ROWS
_SLOTS = 3
_SECONDS_PER_CHUNK = 1.3e-6


class Chunks(NamedTuple):
    """What both loops read, as arrays or as one chunk's parts of them."""

    q: Ref
    k: Ref
    values: Ref
    """V, or dO in the backward pass."""
    mixing: Ref
    scores: Ref
    table: Ref


class _Tile(NamedTuple):
    sequence: jax.Array
    head: jax.Array
    key_head: jax.Array
    columns: pl.Slice

    def of_tokens(self, array: Ref, chunk: jax.Array) -> Ref:
        return array.at[self.sequence, pl.ds(chunk * CHUNK, CHUNK), self.head, self.columns]

    def of_chunk(self, array: Ref, chunk: jax.Array) -> Ref:
        return array.at[self.sequence, self.head, chunk, self.columns]

    def of_state(self, array: Ref) -> Ref:
        return array.at[self.sequence, self.head, self.columns]

    def sources(self, arrays: Chunks, chunk: jax.Array) -> Chunks:
        q, k = (x.at[self.sequence, pl.ds(chunk * CHUNK, CHUNK), self.key_head] for x in arrays[:2])
        mixing, scores, table = (x.at[self.sequence, self.head, chunk] for x in arrays[3:])
        return Chunks(q, k, self.of_tokens(arrays.values, chunk), mixing, scores, table.at[pl.ds(0, LEFT + 1)])


type _HandOver = Callable[[jax.Array], None]
"""Passes N or dV to warpgroup 1. Call it after the last load from shared memory, while the last matmul runs."""

type _Slots = tuple[jax.Array, jax.Array]
"""The next slots of a warpgroup's ring of loads, and of the handover."""


def forward(chunks: Chunks, state: jax.Array, scale: float, keeps: bool) -> tuple[jax.Array, jax.Array, PyTree]:
    """Returns O, the last state and, if it `keeps` them, each chunk's S and N. All but O are transposed."""
    like_states, dtype = _like_states(chunks), chunks.k.dtype
    kept = (like_states, jax.ShapeDtypeStruct((*like_states.shape[:4], CHUNK), dtype)) if keeps else None

    def advance(state: jax.Array, loaded: Chunks, old_state: Ref, hand_over: _HandOver) -> jax.Array:
        rounded = state.astype(dtype)

        def meanwhile() -> tuple[jax.Array, ...]:
            old_state[...] = rounded
            values = mosaic.widened(mosaic.load_tile(loaded.values, transposed=True))
            return values, gates.by_column(loaded.table, KEPT)

        (recalled,), (values, kept) = multiply_during(meanwhile, (rounded, transposed(loaded.k)))
        (n,), (decayed, left) = multiply_during(
            lambda: (_decayed(state, loaded.table), gates.by_column(loaded.table, LEFT)),
            ((values - kept * recalled).astype(dtype), transposed(loaded.mixing)),
        )
        return add_products(decayed, ((n * left).astype(dtype), loaded.k), meanwhile=lambda: hand_over(n))

    def finish(block: Block, tile: _Tile, chunk: jax.Array, handed: list[Ref], loaded: Chunks) -> None:
        (out, kept), _ = block.outputs
        if kept is not None:
            for buffer, array in zip(handed, kept, strict=True):
                plgpu.copy_smem_to_gmem(buffer, tile.of_chunk(array, chunk))
        pairs = (loaded.q, transposed(handed[0])), (loaded.scores, transposed(handed[1]))
        (of_state, of_chunk), factor = multiply_during(lambda: gates.by_row(loaded.table, KEPT) * scale, *pairs)
        # This also waits until the copies above have left the handover.
        rows = (pl.ds(0, CHUNK),)
        mosaic.store_in_pieces(factor * of_state + of_chunk, block.scratch["staging"], tile.of_tokens(out, chunk), rows)

    loads = ("k", "values", "mixing", "table"), ("q", "scores", "table")
    out_types = jax.ShapeDtypeStruct(chunks.values.shape, dtype), kept
    (out, kept), last = _Loop(chunks, advance, finish, loads, is_reversed=False).run(state, out_types)
    return out, last, kept


def backward(chunks: Chunks, dlast: jax.Array, scale: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns dV, and transposed, the first state's gradient and each chunk's dS_next."""
    dtype = chunks.k.dtype

    def advance(dstate: jax.Array, loaded: Chunks, old_state: Ref, hand_over: _HandOver) -> jax.Array:
        rounded = dstate.astype(dtype)

        def meanwhile() -> tuple[jax.Array, ...]:
            old_state[...] = rounded
            dout, kept = mosaic.load_tile(loaded.values, transposed=True), gates.by_column(loaded.table, KEPT)
            dread = (mosaic.widened(dout) * (kept * scale)).astype(dtype)
            return dread, _decayed(dstate, loaded.table), gates.by_column(loaded.table, LEFT)

        pairs = (transposed(loaded.values), loaded.scores), (rounded, transposed(loaded.k))
        (of_chunk, of_state), (dread, decayed, left) = multiply_during(meanwhile, *pairs)
        dn = (of_chunk + left * of_state).astype(dtype)

        def update(total: Ref) -> None:
            def with_dv(product: Ref) -> jax.Array:
                mosaic.first_wgmma(product, dn, loaded.mixing)
                plgpu.wgmma(total, dread, loaded.q)
                return lax.optimization_barrier(plgpu.wgmma_accumulator_load(product, wait_n=1))

            dv = pl.run_scoped(with_dv, plgpu.ACC(SQUARE, jnp.float32))
            plgpu.wgmma(total, (dv * -gates.by_column(loaded.table, KEPT)).astype(dtype), loaded.k)
            hand_over(dv)

        return pl.run_state(update)(plgpu.ACC.init(decayed))

    def finish(block: Block, tile: _Tile, chunk: jax.Array, handed: list[Ref], _: Chunks) -> None:
        (dv, dstates), _ = block.outputs
        plgpu.copy_smem_to_gmem(handed[0], tile.of_chunk(dstates, chunk))
        # This also waits until the copy above has left the handover.
        mosaic.store(mosaic.load_tile(handed[1], transposed=True), block.scratch["staging"], tile.of_tokens(dv, chunk))

    out_types = jax.ShapeDtypeStruct(chunks.values.shape, dtype), _like_states(chunks)
    (dv, dstates), dfirst = _Loop(chunks, advance, finish, (Chunks._fields,), is_reversed=True).run(dlast, out_types)
    return dv, dfirst, dstates


def _like_states(chunks: Chunks) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*chunks.table.shape[:3], chunks.values.shape[3], chunks.k.shape[3]), chunks.k.dtype)


def _decayed(state: jax.Array, table: Ref) -> jax.Array:
    return state * mosaic.load_scalar(table, KEPT, CHUNK - 1)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """What the two passes share. Each ring of loads has one consumer, so the rings are opened and closed here."""

    chunks: Chunks
    advance: Callable[[jax.Array, Chunks, Ref, _HandOver], jax.Array]
    """Warpgroup 0's step. It copies the state to the buffer, hands over N or dV, and returns the next state."""
    finish: Callable[[Block, _Tile, jax.Array, list[Ref], Chunks], None]
    """Warpgroup 1's step, which must be done with its buffers when it returns."""
    loads: tuple[tuple[str, ...], ...]
    """The fields of `Chunks` that warpgroup 0 reads, and then any that warpgroup 1 does."""
    is_reversed: bool

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, _, heads, size = self.chunks.values.shape
        return batch, heads, size // COLUMNS

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    def run(self, state: jax.Array, out_types: PyTree) -> PyTree:
        size, dtype, count = self.chunks.k.shape[3], self.chunks.k.dtype, self.chunks.table.shape[2]
        wide, square = (mosaic.swizzled((_SLOTS, CHUNK, columns), dtype) for columns in (size, CHUNK))
        buffers = Chunks(wide, wide, square, square, square, plgpu.SMEM((_SLOTS, LEFT + 1, CHUNK), jnp.float32))
        handed = [mosaic.swizzled((2, COLUMNS, columns), dtype) for columns in (size, CHUNK)]
        scratch = {
            "loads": [Ring.allocate([getattr(buffers, name) for name in names], 1) for names in self.loads],
            "handover": Ring.allocate(handed, 1, copies=1),
            # A second ring of loads leaves room for only half a chunk's results.
            "staging": mosaic.swizzled((CHUNK, COLUMNS // len(self.loads)), dtype),
        }
        blocks = min(self.tiles, devices.current().cores)
        return launch(
            f"delta_rule_{'backward' if self.is_reversed else 'forward'}",
            self.produce,
            lambda block: lax.cond(block.warpgroup == 0, lambda: self.recur(block), lambda: self.write(block)),
            inputs=(self.chunks, state),
            out_types=(out_types, jax.ShapeDtypeStruct(state.shape, jnp.float32)),
            rings=(),
            scratch=scratch,
            clusters=blocks,
            compute_seconds=pl.cdiv(self.tiles, blocks) * count * _SECONDS_PER_CHUNK,
        )

    def fold_tiles(self, block: Block, body: Callable[[_Tile, _Slots], _Slots]) -> None:
        def with_tile(index: jax.Array, slots: _Slots) -> _Slots:
            sequence, head, part = mosaic.unravel(index, self.grid)
            key_head = lax.div(head, self.grid[1] // self.chunks.k.shape[2])
            return body(_Tile(sequence, head, key_head, pl.ds(part * COLUMNS, COLUMNS)), slots)

        block.fold_tiles(self.tiles, with_tile, (jnp.int32(0), jnp.int32(0)))

    def fold_chunks[T](self, body: Callable[[jax.Array, T], T], carry: T) -> T:
        count = self.chunks.table.shape[2]
        return lax.fori_loop(0, count, lambda i, carry: body(count - 1 - i if self.is_reversed else i, carry), carry)

    def read(self, block: Block, warpgroup: int, slot: jax.Array) -> Chunks:
        found = {}
        if warpgroup < len(self.loads):
            found = dict(zip(self.loads[warpgroup], block.scratch["loads"][warpgroup].read(slot), strict=True))
        return Chunks(*map(found.get, Chunks._fields))

    def produce(self, block: Block) -> None:
        rings = block.scratch["loads"]

        def load(tile: _Tile, chunk: jax.Array, slots: _Slots) -> _Slots:
            sources = tile.sources(block.inputs[0], chunk)
            for ring, names in zip(rings, self.loads, strict=True):
                ring.fill(slots[0], *(getattr(sources, name) for name in names))
            return rings[0].after(slots[0]), slots[1]

        self.fold_tiles(block, lambda tile, slots: self.fold_chunks(lambda *given: load(tile, *given), slots))
        for ring in rings:
            ring.close()

    def recur(self, block: Block) -> None:
        ring, handover = block.scratch["loads"][0], block.scratch["handover"]

        def step(_: jax.Array, carry: tuple[jax.Array, _Slots]) -> tuple[jax.Array, _Slots]:
            state, (slot, handed) = carry
            plgpu.barrier_wait(handover.empty.at[handed])
            of_state, of_tokens = handover.read(handed, wait=False)

            def hand_over(x: jax.Array) -> None:
                of_tokens[...] = x.astype(of_tokens.dtype)
                plgpu.commit_smem()
                plgpu.barrier_arrive(handover.full.at[handed])

            state = self.advance(state, self.read(block, 0, slot), of_state, hand_over)
            ring.release(slot)
            return state, (ring.after(slot), handover.after(handed))

        def run_tile(tile: _Tile, slots: _Slots) -> _Slots:
            first = plgpu.load(tile.of_state(block.inputs[1]), layout=MATRIX, optimized=False)
            last, slots = self.fold_chunks(step, (first, slots))
            private_jax.store_unoptimized(last, tile.of_state(block.outputs[1]))
            return slots

        ring.open()
        self.fold_tiles(block, run_tile)
        handover.close()

    def write(self, block: Block) -> None:
        (first, *own), handover = block.scratch["loads"], block.scratch["handover"]

        def step(tile: _Tile, chunk: jax.Array, slots: _Slots) -> _Slots:
            slot, handed = slots
            self.finish(block, tile, chunk, handover.read(handed), self.read(block, 1, slot))
            handover.release(handed)
            for ring in own:
                ring.release(slot)
            return first.after(slot), handover.after(handed)

        for ring in (handover, *own):
            ring.open()
        self.fold_tiles(block, lambda tile, slots: self.fold_chunks(lambda *given: step(tile, *given), slots))
