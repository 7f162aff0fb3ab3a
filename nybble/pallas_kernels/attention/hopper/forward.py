"""Attention's forward pass on Hopper.

The kernel is persistent. A work item is some queries of one head, and steps of 64 or 128 keys stream past them. One
warpgroup loads. Each of the others keeps 64 rows of the output in registers, with the running maximum and sum of an
online softmax. There are two schedules, and `tiles.py` says which is used where.

- Where the matmuls take longest, two consumers overlap their work as in FlashAttention-3. Each issues one step's scores
  together with the previous step's P @ V, and by ping-pong scheduling computes its softmax during the other's matmuls.
  Two query heads that share their keys and values go to a cluster of two thread blocks, which load those once.
- Where the softmax takes longest, up to three consumers run freely. Each does one thing at a time, in few registers,
  and skips the steps that its own rows do not need.

An item's rounded steps come first. In an 8-bit mode they run on 8-bit tensor cores. Those accumulate FP8 with fewer
bits than float32, so each step's P @ V starts from zero and is then promoted: added to the rescaled output. The 4-bit
modes are emulated exactly in 16 bits.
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

from nybble.framework.masks import Segments
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention import scheduler
from nybble.pallas_kernels.attention.call import Call, Codes, Operands
from nybble.pallas_kernels.attention.hopper.tiles import ForwardTiles
from nybble.pallas_kernels.attention.rounding import round_weights, rounded_tiles
from nybble.pallas_kernels.attention.scheduler import Geometry, Item, Worklist
from nybble.pallas_kernels.attention.softmax import Logits, RowMask, Softmax, row_maxima
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref, Scratch, private_jax, warpgroups
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import Block, NamedPingPongBarrier

_PROMOTED = 64  # The columns of P @ V that are promoted at a time. Three consumers have no registers for more.


class _Tensors[T](NamedTuple):
    q: T
    k: T
    v: T


class _Inputs(NamedTuple):
    plain: _Tensors[Ref]
    rounded_v: Ref | None
    """In an emulated mode, the values of the rounded steps."""
    codes: _Tensors[Codes] | None
    segments: Segments | None
    sinks: Ref | None
    worklist: Worklist


class _Rings(NamedTuple):
    """A slot of keys or values holds either a 16-bit tile or codes. Segment ids are loaded into the keys' ring."""

    q: Ring
    k: Ring
    v: Ring
    q_codes: Ring | None


type _Slots = _Tensors[jax.Array]
"""The next slot of each ring. Q's codes have only one."""


class _State(NamedTuple):
    out: jax.Array
    softmax: Softmax
    slots: _Slots


def forward(
    call: Call, operands: Operands, value_codes: Codes | None, sinks: jax.Array | None, tiles: ForwardTiles
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp. `value_codes` go with the operands' codes."""
    q, k, v, rounded_v, segments, block_mask, head_codes = operands
    (batch, length, heads, head_size), (_, keys, kv_heads, size) = q.shape, v.shape
    codes = None if head_codes is None or value_codes is None else _Tensors(*head_codes, value_codes)
    geometry, consumers, step = Geometry.of(call.band, length, keys), tiles.consumers, tiles.step
    if tiles.overlaps:
        cluster_size = 2 if heads // kv_heads % 2 == 0 else 1
        worklist = scheduler.plan(batch, heads, geometry, segments, block_mask, step, cluster_size=cluster_size)
    else:
        rounded = None if codes is None and rounded_v is None else rounded_tiles(call, operands)
        worklist = scheduler.plan_by_consumer(batch, heads, geometry, segments, block_mask, rounded, consumers)

    def of_queries(slots: int, x: jax.Array) -> Ring:
        buffer = mosaic.swizzled((slots, consumers * WARPGROUP_ROWS, head_size), x.dtype)
        return Ring.allocate([buffer], consumers, copies=consumers)

    def streamed(slots: int, columns: int, of_codes: Codes | None, shape: tuple[int, int], *rest: Scratch) -> Ring:
        """Codes of this `shape` take the first half of a slot."""
        buffer = mosaic.swizzled((slots, step, columns), q.dtype)
        if of_codes is not None:
            buffer = in_same_memory(buffer, mosaic.swizzled((slots, 2 * shape[0], shape[1]), of_codes.data.dtype))
        return Ring.allocate([buffer, *rest], consumers, "block" if worklist.cluster_size > 1 else None, slots=slots)

    query_slots, key_slots, value_slots = tiles.slots
    ids = None if segments is None else plgpu.SMEM((key_slots, step), jnp.int32)
    rings = _Rings(
        q=of_queries(query_slots, q),
        k=streamed(key_slots, head_size, None if codes is None else codes.k, (step, head_size), ids),
        v=streamed(value_slots, size, value_codes, (size, step)),
        q_codes=None if codes is None else of_queries(1, codes.q.data),
    )
    consumer = _Overlapping if tiles.overlaps else _FreeRunning
    return warpgroups.launch(
        "attention_forward" if codes is None else "attention_forward_8bit",
        lambda block: _Producer(call, tiles, geometry, heads // kv_heads, block).run(),
        lambda block: consumer(call, tiles, geometry, heads // kv_heads, block).run(),
        inputs=_Inputs(_Tensors(q, k, v), rounded_v, codes, segments, sinks, worklist),
        out_types=(
            jax.ShapeDtypeStruct((batch, length, heads, size), v.dtype),
            jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
        ),
        rings=rings,
        scratch={
            "staging": mosaic.swizzled((consumers, WARPGROUP_ROWS, tiles.staged_columns), v.dtype),
            "ping_pong": NamedPingPongBarrier.allocate() if tiles.overlaps else None,
        },
        clusters=worklist.clusters,
        cluster_size=worklist.cluster_size,
        consumers=consumers,
        approx_math=True,
        compute_seconds=worklist.seconds(head_size, size),
    )


def in_same_memory(tiles: Scratch, codes: Scratch) -> Scratch:
    return plgpu.RefUnion(tiles, codes)


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    call: Call
    tiles: ForwardTiles
    geometry: Geometry
    group: int
    """The number of query heads that share a key-value head."""
    block: Block

    @property
    def inputs(self) -> _Inputs:
        return self.block.inputs

    def rings(self, of_codes: bool = False) -> _Tensors[Ring]:
        q, k, v, q_codes = self.block.rings
        if q_codes is not None:
            k, v = (dataclasses.replace(x, buffers=(list(x.buffers[0])[of_codes], *x.buffers[1:])) for x in (k, v))
        return _Tensors(q_codes if of_codes else q, k, v)

    def fold_items(self, body: Callable[[Item, _Slots], _Slots]) -> None:
        self.inputs.worklist.fold(self.block, body, _Tensors(*[jnp.int32(0)] * 3))

    def first_row(self, item: Item, consumer: jax.Array | int) -> jax.Array:
        """A consumer whose rows would lie past the end of the sequence reads the last ones, and stores nothing."""
        return jnp.minimum(item.start + consumer * WARPGROUP_ROWS, self.geometry.rows - WARPGROUP_ROWS)


class _Producer(_Warpgroup):
    def run(self) -> None:
        self.fold_items(self.load_item)

    def load_item(self, item: Item, slots: _Slots) -> _Slots:
        (plain, rounded_v, codes, segments, *_), head = self.inputs, lax.div(item.head, self.group)

        def load_queries(ring: Ring, slot: jax.Array | int, q: Ref) -> jax.Array:
            rows = (pl.ds(self.first_row(item, each), WARPGROUP_ROWS) for each in range(self.tiles.consumers))
            return ring.fill(slot, [q.at[item.batch, each, item.head] for each in rows])

        def load_step(rounded: bool, iteration: jax.Array, slots: _Slots) -> _Slots:
            step, rings = item.step(iteration), self.rings(rounded and codes is not None)
            keys = item.batch, pl.ds(step * self.tiles.step, self.tiles.step)
            if rounded and codes is not None:
                size = plain.v.shape[3]
                k, v = codes.k.data.at[*keys, head], codes.v.data.at[item.batch, head, pl.ds(step * size, size)]
            else:
                values: Ref = rounded_v if rounded else plain.v
                k, v = plain.k.at[*keys, head], values.at[*keys, head]
            ids = None if segments is None else segments.keys.at[keys]
            return slots._replace(k=rings.k.fill(slots.k, k, ids), v=rings.v.fill(slots.v, v))

        def load_rounded(slots: _Slots) -> _Slots:
            return lax.fori_loop(0, item.rounded_steps, functools.partial(load_step, True), slots)

        if codes is not None:

            @pl.when(item.rounded_steps > 0)
            def _() -> None:
                load_queries(self.rings(True).q, 0, codes.q.data)

            slots = load_rounded(slots)
        slots = slots._replace(q=load_queries(self.rings().q, slots.q, plain.q))
        slots = slots if rounded_v is None else load_rounded(slots)
        first, end = item.first + item.rounded_steps, item.first + item.steps
        return lax.fori_loop(first, end, functools.partial(load_step, False), slots)


class _Consumer(_Warpgroup):
    def start(self, item: Item, slots: _Slots) -> tuple[RowMask, _State]:
        (plain, _, _, segments, sinks, _), first_row = self.inputs, self.first_row(item, self.block.warpgroup)
        mask = RowMask.load(item, first_row, self.geometry, segments and segments.queries)
        softmax = Softmax.start(None if sinks is None else sinks[item.head])
        return mask, _State(mosaic.filled(0, (WARPGROUP_ROWS, plain.v.shape[3])), softmax, slots)

    def with_scores[T](
        self,
        q: Ref | jax.Array,
        keys: Ring,
        slot: jax.Array,
        body: Callable[[Ref], T],
        before: Callable[[], None] = lambda: None,
    ) -> T:
        """Waits for the next keys, calls `before`, issues the scores, and gives `body` their accumulator."""
        k, _ = keys.read(slot)

        def scope(product: Ref) -> T:
            before()
            mosaic.first_wgmma(product, q, k.at[: self.tiles.step].transpose((1, 0)))
            return body(product)

        dtype = jnp.int32 if k.dtype == jnp.int8 else jnp.float32
        return pl.run_scoped(scope, plgpu.ACC((WARPGROUP_ROWS, self.tiles.step), dtype))

    def masked[T](
        self,
        scores: jax.Array,
        mask: RowMask,
        is_clear: jax.Array,
        key: jax.Array,
        slot: jax.Array,
        then: Callable[..., T],
    ) -> T:
        """Masks the scores of the keys from `key` on, frees their slot, and returns `then(scores)`."""
        ring = self.rings().k
        return mask.apply(scores, is_clear, key, ring.read(slot, wait=False)[1], then, lambda: ring.release(slot))

    def add_values(self, state: _State, of_codes: bool = False) -> _State:
        """Adds the last weights' P @ V to the output, which is first rescaled if the softmax still has a `decay`."""
        (out, softmax, slots), ring = state, self.rings(of_codes).v
        (values,) = ring.read(slots.v)

        def promote(first: int, partial: Ref) -> jax.Array:
            mosaic.first_wgmma(partial, softmax.weights, values.at[first : first + _PROMOTED].transpose((1, 0)))
            product = lax.optimization_barrier(partial[...])
            if first + _PROMOTED == out.shape[1]:
                ring.release(slots.v)
            return lax.optimization_barrier(
                mosaic.scale_rows(out[:, first : first + _PROMOTED], softmax.decay) + product
            )

        if of_codes:
            partial = plgpu.ACC((WARPGROUP_ROWS, _PROMOTED), jnp.float32)
            firsts = range(0, out.shape[1], _PROMOTED)
            added = jnp.concatenate([pl.run_scoped(functools.partial(promote, first), partial) for first in firsts], 1)
        else:
            multiply = pl.run_state(lambda total: plgpu.wgmma(total, softmax.weights, values))
            added = multiply(plgpu.ACC.init(out if softmax.decay is None else mosaic.scale_rows(out, softmax.decay)))
            ring.release(slots.v)
        return _State(added, softmax._replace(weights=None, decay=None), slots._replace(v=ring.after(slots.v)))

    def store(self, item: Item, state: _State) -> None:
        (outputs, lse), first_row = self.block.outputs, item.start + self.block.rows.start

        @pl.when(self.geometry.rows % self.inputs.worklist.rows == 0 or first_row < self.geometry.rows)
        def _() -> None:
            rows, total = pl.ds(first_row, WARPGROUP_ROWS), state.softmax.total
            out = mosaic.scale_rows(state.out, 1 / jnp.where(total == 0, 1, total))
            staging = self.block.scratch["staging"].at[self.block.warpgroup]
            mosaic.store_in_pieces(out, staging, outputs, (item.batch, rows, item.head))
            lse[item.batch, item.head, rows] = state.softmax.lse


class _Overlapping(_Consumer):
    @property
    def ping_pong(self) -> NamedPingPongBarrier:
        return NamedPingPongBarrier(self.block.scratch["ping_pong"], self.block.warpgroup)

    def run(self) -> None:
        with self.ping_pong:
            self.fold_items(self.attend)

    def attend(self, item: Item, slots: _Slots) -> _Slots:
        (mask, state), rings, logits = self.start(item, slots), self.rings(), Logits(self.call)
        q = rings.q.read(slots.q)[0].at[self.block.rows]
        q = plgpu.load(q, layout=mosaic.MATRIX) if self.tiles.holds_queries else q

        def with_maxima(product: Ref, wait_n: int, iteration: jax.Array, slots: _Slots) -> tuple[jax.Array, jax.Array]:
            """The maxima overlap P @ V. The exponentials come after it, so that they can be narrowed as they go."""
            self.ping_pong.pass_turn()
            is_clear, key = item.is_clear(iteration), item.step(iteration) * self.tiles.step
            scores = logits.squash(lax.optimization_barrier(plgpu.wgmma_accumulator_load(product, wait_n=wait_n)))
            key = item.unless_hidden(iteration, key)
            return self.masked(scores, mask, is_clear, key, slots.k, lambda scores: (scores, row_maxima(scores)))

        def weigh(state: _State, scores: jax.Array, maxima: jax.Array, is_first: bool = False) -> _State:
            """Rescales the output too, among the exponentials, so that nothing comes between the next two matmuls."""
            softmax = state.softmax.add(scores, maxima, logits.scale).narrowed(self.call.dtype)
            out = state.out if is_first else lax.optimization_barrier(mosaic.scale_rows(state.out, softmax.decay))
            return _State(out, softmax._replace(decay=None), state.slots._replace(k=rings.k.after(state.slots.k)))

        def next_step(iteration: jax.Array, state: _State) -> _State:
            out, softmax, slots = state

            def with_output(product: Ref) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
                def multiply(refs: tuple[Ref, tuple[Ref, Ref]]) -> None:
                    total, (scores, maxima) = refs
                    plgpu.wgmma(total, softmax.weights, *rings.v.read(slots.v))
                    scores[...], maxima[...] = with_maxima(product, 1, iteration, slots)

                blank = mosaic.filled(0, product.shape), softmax.unit
                return pl.run_state(multiply)((plgpu.ACC.init(out), blank))

            added, found = self.with_scores(q, rings.k, slots.k, with_output, self.ping_pong.wait_turn)
            rings.v.release(slots.v)
            return weigh(_State(added, softmax, slots._replace(v=rings.v.after(slots.v))), *found)

        first_step = functools.partial(with_maxima, wait_n=0, iteration=item.first, slots=slots)
        state = weigh(
            state, *self.with_scores(q, rings.k, slots.k, first_step, self.ping_pong.wait_turn), is_first=True
        )
        if self.tiles.holds_queries:
            rings.q.release_after_loads(slots.q)
        state = lax.fori_loop(item.first + 1, item.first + item.steps, next_step, state)
        if not self.tiles.holds_queries:
            rings.q.release(slots.q)
        state = self.add_values(state)
        self.store(item, state)
        return state.slots._replace(q=rings.q.after(slots.q))


class _FreeRunning(_Consumer):
    def run(self) -> None:
        self.fold_items(self.attend)

    def attend(self, item: Item, slots: _Slots) -> _Slots:
        (mask, state), (_, rounded_v, codes, *_), ring = self.start(item, slots), self.inputs, self.rings().q
        if codes is None:
            ring.read(slots.q)
        if codes is not None or rounded_v is not None:
            state = self.rounded_steps(item, mask, state)
        if codes is not None:
            ring.read(slots.q)

        def weigh(softmax: Softmax, scale: jax.Array | float, scores: jax.Array) -> Softmax:
            return softmax.add(scores, row_maxima(scores), scale).narrowed(self.call.dtype)

        state = self.steps(item, mask, item.rounded_steps, item.steps, state, lambda _: (Logits(self.call), weigh))
        ring.release(slots.q)
        self.store(item, state)
        return state.slots._replace(q=ring.after(slots.q))

    def rounded_steps(self, item: Item, mask: RowMask, state: _State) -> _State:
        codes, format = self.inputs.codes, self.call.mode.values

        def emulate(softmax: Softmax, scale: jax.Array | float, scores: jax.Array) -> Softmax:
            if format is None:  # Only V is rounded.
                return softmax.add_block(scores, scale, 1).narrowed(self.call.dtype)
            added = softmax.add_block(scores, scale, format.reach)
            return added._replace(weights=round_weights(added.weights, format)).narrowed(self.call.dtype)

        def with_scales(step: jax.Array) -> tuple[Logits, Callable[..., Softmax]]:
            if codes is None:
                return Logits(self.call), emulate
            place = item.batch, lax.div(item.head, self.group), step
            of_queries = codes.q.scales.at[item.batch, item.head, pl.ds(mask.first_row, WARPGROUP_ROWS)]
            scales, of_values = mosaic.load_rows(of_queries) * codes.k.scales[place], codes.v.scales[place]

            def weigh(softmax: Softmax, scale: jax.Array | float, scores: jax.Array) -> Softmax:
                added = softmax.add_block(scores, scale, float(jnp.finfo(codes.v.data.dtype).max), of_values)
                return added._replace(weights=private_jax.as_fp8_operand(added.weights, codes.v.data.dtype))

            return Logits(self.call, scales), weigh

        has_codes, ring = codes is not None and item.rounded_steps > 0, self.rings(codes is not None).q
        pl.when(has_codes)(lambda: plgpu.barrier_wait(ring.full.at[0]))
        state = state._replace(softmax=state.softmax.for_blocks(codes is not None))
        out, softmax, slots = self.steps(item, mask, 0, item.rounded_steps, state, with_scales, codes is not None)
        pl.when(has_codes)(lambda: ring.release(0))
        softmax = softmax.after_blocks()
        return _State(mosaic.scale_rows(out, softmax.decay), softmax._replace(decay=None), slots)

    def steps(
        self,
        item: Item,
        mask: RowMask,
        first: jax.Array | int,
        end: jax.Array,
        state: _State,
        weigher: Callable[[jax.Array], tuple[Logits, Callable[..., Softmax]]],
        of_codes: bool = False,
    ) -> _State:
        """`weigher(step)` returns a step's logits, and `weigh(softmax, scale, scores)`, which takes them in."""
        rings = self.rings(of_codes)

        def run(step: jax.Array, is_clear: jax.Array, state: _State) -> _State:
            def weigh_scores(product: Ref) -> Softmax:
                logits, weigh = weigher(step)  # It may read global memory, which the scores then overlap.
                scores = logits.squash(lax.optimization_barrier(product[...]))
                then = functools.partial(weigh, state.softmax, logits.scale)
                return self.masked(scores, mask, is_clear, step * self.tiles.step, state.slots.k, then)

            (q,) = rings.q.read(0 if of_codes else state.slots.q, wait=False)
            softmax = self.with_scores(q.at[self.block.rows], rings.k, state.slots.k, weigh_scores)
            slots = state.slots._replace(k=rings.k.after(state.slots.k))
            return self.add_values(_State(state.out, softmax, slots), of_codes)

        def skip(state: _State) -> _State:
            for ring, slot in zip(rings[1:], state.slots[1:], strict=True):
                ring.read(slot)
                ring.release(slot)
            return state._replace(
                slots=state.slots._replace(k=rings.k.after(state.slots.k), v=rings.v.after(state.slots.v))
            )

        def visit(iteration: jax.Array, carry: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
            (step, is_clear, is_hidden), following = (
                scheduler.unpack(carry[0], self.block.warpgroup),
                item.entry(iteration + 1),
            )
            return following, lax.cond(is_hidden, skip, functools.partial(run, step, is_clear), carry[1])

        return lax.fori_loop(first, end, visit, (item.entry(first), state))[1]
