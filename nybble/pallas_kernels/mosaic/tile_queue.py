"""The dynamic tile scheduler of our persistent kernels: each cluster takes its next tile from an atomic counter.

A thread block fills its multiprocessor. So while a collective holds some of those, as many blocks start late, and with
a fixed share of the tiles each they would double the kernel's time. Here the others do the work, and they find none.

A cluster's first producer draws a ticket when it has issued a tile's last load, and posts it in the shared memory of
each of the cluster's blocks. The consumers are a few steps behind, which hides the wait. Tickets below the count of
tiles are tiles, and every cluster stops at its first ticket that is not.

The counter needs no zeroing, which would be one more launch for each kernel. It is an uninitialised output with room
for a 64-bit tag. Whoever first finds the tag missing sets it and zeroes the count in one compare-and-swap, and the
holder of the last ticket removes it again. So no memory holds the tag between kernels, except by a chance of 2^-64.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.types import Index
from nybble.pallas_kernels.mosaic import Barrier, Ref
from nybble.pallas_kernels.mosaic.private_jax import run_ptx, shared_address
from nybble.pallas_kernels.mosaic.ring import Ring

COUNTER = jax.ShapeDtypeStruct((4,), jnp.int32)
"""The count of tickets drawn, an unused word, and the tag."""

_TAG = 0x7FF9_6D2B_FFC5_A1E3
_SLOTS = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tickets:
    """The slots that tickets are posted in, and the instructions that Pallas lacks for them.

    A buffer in shared memory takes at least 1 KiB, which our kernels cannot spare. So the slots are barriers, which are
    invalidated and then used as plain words.
    """

    words: Barrier

    @classmethod
    def allocate(cls, slots: int) -> "Tickets":
        return cls(plgpu.Barrier(num_barriers=slots))

    def prepare(self, slot: jax.Array) -> None:
        _in_one_thread("@one mbarrier.inval.shared::cta.b64 [$0];", shared_address(self.words, slot))

    def open_counter(self, counter: Ref) -> None:
        """Zeroes the count, unless another block has done so. A swap that comes second fails, as it should."""
        _in_one_thread(
            f"""
            .reg .b64 count, tag; .reg .b128 found, opened;
            @one ld.relaxed.gpu.v2.b64 {{count, tag}}, [$0];
            setp.ne.and.b64 one, tag, {_TAG}, one;
            mov.b128 found, {{count, tag}};
            mov.b64 count, 0; mov.b64 tag, {_TAG};
            mov.b128 opened, {{count, tag}};
            @one atom.relaxed.gpu.cas.b128 found, [$0], found, opened;
            """,
            counter,
        )

    def close_counter(self, counter: Ref) -> None:
        _in_one_thread("@one st.relaxed.gpu.b64 [$0 + 8], 0;", counter)

    def draw(self, counter: Ref, slot: jax.Array, full: Barrier) -> None:
        """Draws a ticket for the cluster. Each block's producer calls this, and then arrives at its `full` barrier."""
        draw = ".reg .b32 ticket; @one atom.relaxed.gpu.inc.u32 ticket, [$0], 0x7fffffff;"
        if (blocks := lax.axis_size("block")) == 1:
            code = f"{draw} @one st.shared.b32 [$1], ticket;"
        else:
            code = f"""
            .reg .b32 rank, word, barrier;
            @one mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$2], 4;
            mov.u32 rank, %cluster_ctarank;
            setp.eq.and.u32 one, rank, 0, one;
            {draw}
            """
            for block in range(blocks):
                code += f"""
                mapa.shared::cluster.u32 word, $1, {block};
                mapa.shared::cluster.u32 barrier, $2, {block};
                @one st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [word], ticket, [barrier];
                """
        _in_one_thread(code, counter, shared_address(self.words, slot), shared_address(full, slot))

    def read(self, slot: jax.Array) -> jax.Array:
        return run_ptx("ld.volatile.shared.b32 $0, [$1];", shared_address(self.words, slot), has_result=True)


def _in_one_thread(code: str, *operands: Ref | jax.Array) -> None:
    """Runs PTX in which the predicate `one` holds in the warpgroup's first thread."""
    choose = ".reg .pred one; .reg .b32 thread; mov.u32 thread, %tid.x; and.b32 thread, thread, 127;"
    run_ptx(f"{{ {choose} setp.eq.u32 one, thread, 0; {code} }}", *operands)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileQueue:
    """A ring of tickets from a block's producer to its consumers."""

    ring: Ring
    tickets: Tickets

    @classmethod
    def allocate(cls, consumers: int, cluster_size: int) -> "TileQueue":
        ring = Ring.allocate([], consumers, "block" if cluster_size > 1 else None, copies=1, slots=_SLOTS)
        return cls(ring, Tickets.allocate(_SLOTS))

    def prepare(self) -> None:
        """One consumer calls this before it opens the ring."""
        self.ring.for_each_slot(self.tickets.prepare)

    def produce[T](self, counter: Ref, count: Index, body: Callable[[jax.Array, T], T], carry: T) -> T:
        def take(slot: jax.Array) -> jax.Array:
            plgpu.barrier_wait(self.ring.empty.at[slot])
            self.tickets.draw(counter, slot, self.ring.full)
            plgpu.barrier_arrive(self.ring.full.at[slot])
            return self._receive(slot)

        self.tickets.open_counter(counter)
        ticket, _, carry = self._fold(take, count, lambda ticket, _, carry: body(ticket, carry), carry)
        is_last = (ticket == count + lax.axis_size("cluster") - 1) & (lax.axis_index("block") == 0)
        pl.when(is_last)(lambda: self.tickets.close_counter(counter))
        return carry

    def consume[T](self, count: Index, body: Callable[[jax.Array, T], T], carry: T) -> T:
        def visit(ticket: jax.Array, slot: jax.Array, carry: T) -> T:
            carry = body(ticket, carry)
            # In a cluster, the other block may refill the slot. The tile's loads show that our producer has read it.
            self.ring.release(slot)
            return carry

        _, slot, carry = self._fold(self._receive, count, visit, carry)
        self.ring.release(slot)
        return carry

    def follow[T](self, count: Index, body: Callable[[jax.Array, T], T], carry: T) -> T:
        """Reads the tickets without freeing them, for a warp that the consumers wait for in each tile."""
        return self._fold(self._receive, count, lambda ticket, _, carry: body(ticket, carry), carry)[2]

    def _receive(self, slot: jax.Array) -> jax.Array:
        plgpu.barrier_wait(self.ring.full.at[slot])
        return self.tickets.read(slot)

    def _fold[T](
        self,
        take: Callable[[jax.Array], jax.Array],
        count: Index,
        body: Callable[[jax.Array, jax.Array, T], T],
        carry: T,
    ) -> tuple[jax.Array, jax.Array, T]:
        """Folds `body(ticket, slot, carry)` over the tickets below `count`, and returns the last of all three."""

        def advance(state: tuple[jax.Array, jax.Array, T]) -> tuple[jax.Array, jax.Array, T]:
            carry, slot = body(*state), self.ring.after(state[1])
            return take(slot), slot, carry

        first = jnp.int32(0)
        return lax.while_loop(lambda state: state[0] < count, advance, (take(first), first, carry))
