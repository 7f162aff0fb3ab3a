"""The gradients of the queries and the keys, and the sums from which those of the gates follow.

Given each chunk's S, N, dV and dS_next, the chunks are independent:

    dP = scale lower(dO N' * D)                dG = -strictly_lower(dV N' * D)
    dQ = scale kept dO S' + dP K
    dK = (dG K - kept dV S') + (left N dS_next' + dP' Q + dG' K)

The first bracket is from the keys as they read the state, and the second as they write it.

The kernel is persistent. A tile is one chunk of one key head, and sums over that head's value heads in registers.
Warpgroup 2 loads. Warpgroup 0 computes dP and dQ, and warpgroup 1 dG and dK. Memory limits the speed, so each buffer is
freed as early as it can be.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.delta_rule.hopper import gates
from nybble.pallas_kernels.delta_rule.hopper.gates import CHUNK, KEPT, LEFT, SQUARE, Sums
from nybble.pallas_kernels.delta_rule.hopper.matmuls import add_products, multiply, multiply_during, transposed
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref, private_jax
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, Block, launch


class Inputs(NamedTuple):
    q: Ref
    k: Ref
    dout: Ref
    dv: Ref
    corrections: Ref
    """N, which like the states is transposed."""
    table: Ref
    states: Ref
    dstates: Ref


class _Rings(NamedTuple):
    keys: Ring
    """Q and K."""
    tokens: Ring
    """dO, dV, N and the table."""
    state: Ring
    dstate: Ring


class _Head(NamedTuple):
    """One value head's buffers, and where its sums go."""

    dout: Ref
    dv: Ref
    corrections: Ref
    table: Ref
    sums: Sums
    is_first: jax.Array


def gradients(inputs: Inputs, scale: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns dq, dk and the `Sums`."""
    (batch, heads, chunks, value_size, key_size), dtype = inputs.states.shape, inputs.k.dtype
    grid = batch, chunks, inputs.k.shape[2]
    keys, values = mosaic.swizzled((1, CHUNK, key_size), dtype), mosaic.swizzled((2, CHUNK, value_size), dtype)
    corrections, state = (
        mosaic.swizzled(shape, dtype) for shape in [(2, value_size, CHUNK), (1, value_size, key_size)]
    )
    table = plgpu.SMEM((2, gates.FINE + 1, CHUNK), jnp.float32)
    buffers = [keys, keys], [values, values, corrections, table], [state], [state]
    scratch = {
        "squares": mosaic.swizzled((CONSUMERS, *SQUARE), dtype),
        "dscores_written": plgpu.Barrier(),
        "dscores_read": plgpu.Barrier(),
        "staging": mosaic.swizzled((CONSUMERS, CHUNK, 32), dtype),
    }
    sums = jax.ShapeDtypeStruct((batch, heads, chunks, len(Sums._fields), CHUNK), jnp.float32)
    return launch(
        "delta_rule_backward_qk",
        lambda block: _Warpgroup(block, grid, scale).produce(),
        lambda block: _Warpgroup(block, grid, scale).consume(),
        inputs=inputs,
        out_types=(*[jax.ShapeDtypeStruct(inputs.k.shape, dtype)] * 2, sums),
        rings=_Rings(*(Ring.allocate(each, CONSUMERS) for each in buffers)),
        scratch=scratch,
        clusters=min(grid[0] * grid[1] * grid[2], devices.current().cores),
        approx_math=True,
    )


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    block: Block
    grid: tuple[int, int, int]
    """The sequences, the chunks and the key heads."""
    scale: float

    @property
    def group(self) -> int:
        return self.block.inputs.table.shape[1] // self.grid[2]

    def fold_tiles(self, body: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]) -> None:
        """Folds `body(sequence, chunk, key_head, slot)`, which returns the next slot of the ring of tokens."""
        count = self.grid[0] * self.grid[1] * self.grid[2]

        def with_tile(index: jax.Array, slot: jax.Array) -> jax.Array:
            sequence, chunk, key_head = mosaic.unravel(index, self.grid)
            return body(sequence, chunk, key_head, slot)

        self.block.fold_tiles(count, with_tile, jnp.int32(0))

    def produce(self) -> None:
        inputs, rings = self.block.inputs, self.block.rings

        def load_tile(sequence: jax.Array, chunk: jax.Array, key_head: jax.Array, slot: jax.Array) -> jax.Array:
            tokens = sequence, pl.ds(chunk * CHUNK, CHUNK)

            def load_head(index: jax.Array, slot: jax.Array) -> jax.Array:
                head = key_head * self.group + index
                corrections, table, state, dstate = (x.at[sequence, head, chunk] for x in inputs[4:])
                dout, dv = (x.at[*tokens, head] for x in (inputs.dout, inputs.dv))
                slot = rings.tokens.fill(slot, dout, dv, corrections, table.at[pl.ds(0, gates.FINE + 1)])
                rings.state.fill(0, state)
                rings.dstate.fill(0, dstate)

                @pl.when(index == 0)
                def _() -> None:
                    rings.keys.fill(0, *(x.at[*tokens, key_head] for x in inputs[:2]))

                return slot

            return lax.fori_loop(0, self.group, load_head, slot)

        self.fold_tiles(load_tile)

    def consume(self) -> None:
        dq, dk = self.block.outputs[:2]
        dscores_read = self.block.scratch["dscores_read"]

        @pl.when(self.block.warpgroup == 0)
        def _() -> None:
            self.sum_over_heads(self.of_queries, dq)
            plgpu.barrier_wait(dscores_read)

        @pl.when(self.block.warpgroup == 1)
        def _() -> None:
            plgpu.barrier_arrive(dscores_read)
            self.sum_over_heads(self.of_keys, dk)

    def sum_over_heads(self, add_head: Callable[[_Head, jax.Array], jax.Array], out: Ref) -> None:
        rings, staging = self.block.rings, self.block.scratch["staging"].at[self.block.warpgroup]

        def run_tile(sequence: jax.Array, chunk: jax.Array, key_head: jax.Array, slot: jax.Array) -> jax.Array:
            def step(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                (total, slot), place = carry, (sequence, key_head * self.group + index, chunk)
                sums = Sums(*(self.block.outputs[2].at[*place, row] for row in range(len(Sums._fields))))
                dout, dv, corrections, table = rings.tokens.read(slot)
                total = add_head(_Head(dout, dv, corrections, table, sums, index == 0), total)
                plgpu.commit_smem()  # Finish the loads from each buffer before it is refilled.
                rings.tokens.release(slot)
                return total, rings.tokens.after(slot)

            total, slot = lax.fori_loop(0, self.group, step, (mosaic.filled(0, (CHUNK, out.shape[3])), slot))
            rings.keys.release(0)
            mosaic.store_in_pieces(total, staging, out, (sequence, pl.ds(chunk * CHUNK, CHUNK), key_head))
            return slot

        self.fold_tiles(run_tile)

    def queries_and_keys(self, head: _Head) -> list[Ref]:
        ring = self.block.rings.keys
        pl.when(head.is_first)(lambda: plgpu.barrier_wait(ring.full.at[0]))
        return ring.read(_zero(), wait=False)

    def of_queries(self, head: _Head, total: jax.Array) -> jax.Array:
        rings, scratch, (row, column) = self.block.rings, self.block.scratch, gates.indices()
        (products,), decays = multiply_during(lambda: gates.decays(head.table), (head.dout, head.corrections))
        dscores = jnp.where(row >= column, products * decays * self.scale, 0).astype(head.dout.dtype)
        plgpu.barrier_wait(scratch["dscores_read"])
        scratch["squares"][0] = dscores
        plgpu.commit_smem()
        plgpu.barrier_arrive(scratch["dscores_written"])

        (state,), (dstate,) = rings.state.read(_zero()), rings.dstate.read(_zero())
        parts = [pl.ds(first, WARPGROUP_ROWS) for first in range(0, state.shape[0], WARPGROUP_ROWS)]
        of_state = functools.reduce(jnp.add, (_row_dots(_load(state.at[part]), dstate.at[part]) for part in parts))
        private_jax.store_unoptimized(of_state, head.sums.of_state)
        dq = multiply(head.dout, state)
        plgpu.commit_smem()
        rings.state.release(0)
        rings.dstate.release(0)

        q, k = self.queries_and_keys(head)
        dq = add_products(dq * (gates.by_row(head.table, KEPT, dq.shape[1]) * self.scale), (dscores, k))
        private_jax.store_unoptimized(_row_dots(dq, q), head.sums.of_queries)
        return total + dq

    def of_keys(self, head: _Head, total: jax.Array) -> jax.Array:
        rings, scratch, (row, column) = self.block.rings, self.block.scratch, gates.indices()
        (products,), decays = multiply_during(lambda: gates.decays(head.table), (head.dv, head.corrections))
        private_jax.store_unoptimized(jnp.where(row == column, products, 0).sum(1), head.sums.of_corrections)
        dscores, doverlaps = (scratch["squares"].at[_zero() + index] for index in range(CONSUMERS))
        doverlaps[...] = jnp.where(row > column, -products * decays, 0).astype(doverlaps.dtype)
        plgpu.commit_smem()

        reading = multiply(head.dv, *rings.state.read(_zero()))
        rings.state.release(0)
        (q, k), size = self.queries_and_keys(head), total.shape[1]
        reading = add_products(reading * -gates.by_row(head.table, KEPT, size), (doverlaps, k))
        of_reads = _row_dots(reading, k)
        total = mosaic.without_delay(lambda total: total + reading, total, self.block.warpgroup)  # Or both stay live.

        writing = multiply(transposed(head.corrections), *rings.dstate.read(_zero()))
        rings.dstate.release(0)
        writing *= gates.by_row(head.table, LEFT, size)
        private_jax.store_unoptimized(_row_dots(writing, k), head.sums.of_writes)
        plgpu.barrier_wait(scratch["dscores_written"])
        writing = add_products(writing, (transposed(dscores), q), (transposed(doverlaps), k))
        plgpu.barrier_arrive(scratch["dscores_read"])
        private_jax.store_unoptimized(of_reads - _row_dots(writing, k), head.sums.of_keys)
        return total + writing


def _zero() -> jax.Array:
    """An index that stops LLVM from keeping every address within a buffer in registers, which would spill."""
    return lax.optimization_barrier(jnp.int32(0))


def _load(tile: Ref) -> jax.Array:
    return mosaic.widened(mosaic.load_tile(tile, transposed=False))


def _row_dots(x: jax.Array, tile: Ref) -> jax.Array:
    return jnp.sum(x * _load(tile), 1)
