"""Attention's backward pass on Blackwell: one kernel for dk and dv, and one for dq. Both are deterministic.

The kernel is persistent, and serves both orientations of the scores. Either 128 keys and their values stay resident in
shared memory while the queries and output gradients of every head in their group stream past, or 128 queries and their
output gradients stay while keys and values stream past, in steps of 32 or 64 tokens.

Warpgroup 2 loads. Warpgroups 0 and 1 take alternate steps, with one resident token for each thread, and compute

    P = exp(resident factor @ streamed factor.T - lse)      dS = P * (resident second @ streamed second.T - delta)
    resident token's gradient += dS @ streamed first        gradient of the values += P @ streamed second

P and dS go through tensor memory. The warpgroups add to the same sums there, in turn, and each stores half of them.

Attn-QAT needs dv from exactly the rounded P of the forward pass, whose scales run along the keys. A third kernel
therefore gives each thread one of 128 streamed queries, and has the tensor core transpose P out of shared memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention import scheduler
from nybble.pallas_kernels.attention.blackwell import tensor_core
from nybble.pallas_kernels.attention.blackwell.factors import Factor
from nybble.pallas_kernels.attention.blackwell.forward import Phase
from nybble.pallas_kernels.attention.blackwell.scores import masked, squashed
from nybble.pallas_kernels.attention.blackwell.stages import Contents, Side, Stages, fit_slots
from nybble.pallas_kernels.attention.blackwell.tensor_core import TensorCore
from nybble.pallas_kernels.attention.call import Call, Operands, Statistics
from nybble.pallas_kernels.attention.registers import ROW_PER_THREAD
from nybble.pallas_kernels.attention.rounding import round_weights
from nybble.pallas_kernels.attention.scheduler import Geometry, Item, Worklist
from nybble.pallas_kernels.attention.softmax import NOTHING_SEEN, Logits, RowMask, exponent_shift, row_maxima
from nybble.pallas_kernels.mosaic import Barrier, Ref
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS, Block, PingPongBarrier, launch


class Kernel(NamedTuple):
    gradients: str
    """Which of "qkv" it computes. With "k" or "v" the keys are resident, and otherwise the queries."""
    step: int
    rounds_weights: bool = False


class _Sides[T](NamedTuple):
    resident: T
    streamed: T


class _Inputs(NamedTuple):
    phases: list[_Sides[Side]]
    row_ids: Ref | None
    worklist: Worklist


class _Scratch(NamedTuple):
    core: TensorCore
    turns_to_add: Barrier
    meeting: Barrier
    weights: Ref | None
    """Each consumer's rounded P."""


class _Progress(NamedTuple):
    slots: _Sides[jax.Array]
    owner: jax.Array
    """The consumer that takes the next step."""
    has_sums: jax.Array
    """1 once the item has had a step."""


def backward(
    call: Call,
    operands: Operands,
    phases: Sequence[Phase],
    rounded: jax.Array | np.ndarray | None,
    statistics: Statistics,
    dout: jax.Array,
    kernel: Kernel,
) -> dict[str, jax.Array]:
    """Returns the gradients that `kernel` names. The first of two `phases` runs the `rounded` tiles."""
    (q, k, v, _, segments, block_mask, _), (gradients, step, rounds_weights) = operands, kernel
    by_keys, (q_ids, k_ids) = gradients != "q", segments or (None, None)
    queries_are_rows, needs_ds = rounds_weights or not by_keys, gradients != "v"
    numbers = {"shift": exponent_shift(statistics.lse), "delta": statistics.delta if needs_ds else None}

    def side(factor: Factor, first: jax.Array, second: jax.Array, is_streamed: bool, **metadata: Ref) -> Side:
        loaded = Side.of(factor, step if is_streamed else TILE_ROWS, **metadata)
        if is_streamed and needs_ds:
            loaded = loaded._replace(factor=None if factor.is_plain else factor.data, first=first)
        return loaded._replace(second=second if is_streamed or needs_ds else None)

    def sides(phase: Phase) -> _Sides[Side]:
        queries = side(phase.q, q, dout, by_keys, ids=None if queries_are_rows else q_ids, **numbers)
        keys = side(phase.k, k, phase.v.data, not by_keys, ids=k_ids if queries_are_rows else None)
        return _Sides(keys, queries) if by_keys else _Sides(queries, keys)

    geometry, ids, heads = Geometry.of(call.band, q.shape[1], k.shape[1]), segments, (k if by_keys else q).shape[2]
    if by_keys:
        geometry, (block_mask, rounded) = geometry.transposed(), jax.tree.map(lambda x: x.mT, (block_mask, rounded))
    worklist = scheduler.plan(
        len(q), heads, geometry, ids and (ids[::-1] if by_keys else ids), block_mask, step, by_keys, rounded
    )
    loaded = list(map(sides, phases))
    resident, streamed = zip(*loaded, strict=True)
    contents = Contents.of(resident, TILE_ROWS), Contents.of(streamed, step)
    weights = (CONSUMERS, step, TILE_ROWS) if rounds_weights else None
    slots = fit_slots(contents, wishes=(1, 1, 1, 0, 1, 1), reserved=2 * math.prod(weights or [0]))
    out_types = {name: jax.ShapeDtypeStruct({"q": q, "k": k, "v": v}[name].shape, q.dtype) for name in gradients}
    sums = sum(each.shape[3] for each in out_types.values())
    core = TensorCore.allocate(
        (1 + needs_ds) * step, sums, min(step, 64), [] if rounds_weights else [q.dtype], resident
    )
    meeting = plgpu.Barrier(num_arrivals=CONSUMERS, orders_tensor_core=True)
    warpgroup = functools.partial(_Warpgroup, call, kernel, geometry, q.shape[2] // k.shape[2])
    return launch(
        f"attention_backward_{gradients}_{call.mode.name}",
        lambda block: warpgroup(block).produce(),
        lambda block: warpgroup(block).consume(),
        inputs=_Inputs(loaded, q_ids if queries_are_rows else k_ids, worklist),
        out_types=out_types,
        rings=_Sides(*(Stages.allocate(*each, k=step) for each in zip(contents, slots, strict=True))),
        scratch=_Scratch(core, tensor_core.allocate_turns(), meeting, weights and mosaic.swizzled(weights, q.dtype)),
        clusters=worklist.clusters,
        approx_math=True,
        compute_seconds=q.shape[2] // heads * worklist.seconds(q.shape[3], needs_ds * v.shape[3], sums),
    )


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    call: Call
    kernel: Kernel
    geometry: Geometry
    """Its rows are the resident tokens."""
    group: int
    block: Block

    @property
    def inputs(self) -> _Inputs:
        return self.block.inputs

    @property
    def rings(self) -> _Sides[Stages]:
        return self.block.rings

    @property
    def core(self) -> TensorCore:
        return self.block.scratch.core

    @property
    def turns_to_add(self) -> PingPongBarrier:
        return PingPongBarrier(self.block.scratch.turns_to_add, self.block.warpgroup)

    @property
    def by_keys(self) -> bool:
        return self.kernel.gradients != "q"

    def sums(self, name: str, part: jax.Array | int = 0, parts: int = 1) -> Ref:
        """Returns a gradient's columns of tensor memory, or one of their equal parts."""
        widths = {each: out.shape[3] for each, out in self.block.outputs.items()}
        first, width = sum(size for each, size in widths.items() if each < name), widths[name] // parts
        return self.core.sums.at[:, pl.ds(first + part * width, width)]

    def fold_steps[T](self, item: Item, body: Callable[[jax.Array, jax.Array, T], T], carry: T) -> T:
        """Folds `body(head, iteration, carry)` over the tiles that stream past an item."""
        if self.by_keys:
            return item.fold_queries(self.group, body, carry)
        head = lax.div(item.head, self.group)
        return lax.fori_loop(item.first, item.first + item.steps, functools.partial(body, head), carry)

    def produce(self) -> None:
        def load_phase(phase: int, item: Item, slots: _Sides[jax.Array]) -> _Sides[jax.Array]:
            resident, streamed = self.inputs.phases[phase]

            def load_step(head: jax.Array, iteration: jax.Array, slot: jax.Array) -> jax.Array:
                start = item.step(iteration) * self.kernel.step
                return self.rings.streamed.fill(phase, slot, streamed, item.batch, head, start)

            following = self.rings.resident.fill(phase, slots.resident, resident, item.batch, item.head, item.start)
            return _Sides(following, self.fold_steps(item, load_step, slots.streamed))

        def load_item(item: Item, slots: _Sides[jax.Array]) -> _Sides[jax.Array]:
            return item.fold_phases(len(self.inputs.phases), load_phase, slots)

        self.inputs.worklist.fold(self.block, load_item, _Sides(jnp.int32(0), jnp.int32(0)))

    def consume(self) -> None:
        zero, both = jnp.int32(0), (self.core.ping_pong, self.turns_to_add)
        for turns in both:
            pl.when(self.block.warpgroup == 1)(turns.pass_turn)
        last = self.inputs.worklist.fold(self.block, self.differentiate, _Progress(_Sides(zero, zero), zero, zero))
        for turns in both:  # The kernel must not exit with a barrier phase that nobody has waited for.
            pl.when(self.block.warpgroup == last.owner)(turns.wait_turn)

    def differentiate(self, item: Item, progress: _Progress) -> _Progress:
        rings, mask = self.rings, None
        if not self.kernel.rounds_weights:
            mask = RowMask.load(item, item.start, self.geometry, self.inputs.row_ids, ROW_PER_THREAD)

        def visit(phase: int, _: jax.Array, iteration: jax.Array, progress: _Progress) -> _Progress:
            slots, owner, has_sums = progress

            def run() -> None:
                sides = _Sides(*(ring.read(phase, slot) for ring, slot in zip(rings, slots, strict=True)))
                if mask is None:
                    factors = self.rounded_weights(item, iteration, sides, phase < len(self.inputs.phases) - 1)
                else:
                    factors = self.weights(item, iteration, sides, mask)
                self.add(factors, sides.streamed, has_sums == 1)
                rings.streamed.release(phase, slots.streamed, after_matmuls=True)

            rings.streamed.wait(slots.streamed)
            lax.cond(owner == self.block.warpgroup, run, lambda: rings.streamed.release(phase, slots.streamed))
            return _Progress(slots._replace(streamed=rings.streamed.after(slots.streamed)), 1 - owner, jnp.int32(1))

        def run_phase(phase: int, part: Item, progress: _Progress) -> _Progress:
            slot = progress.slots.resident
            rings.resident.wait(slot)
            progress = self.fold_steps(part, functools.partial(visit, phase), progress)
            rings.resident.release(phase, slot)
            return progress._replace(slots=progress.slots._replace(resident=rings.resident.after(slot)))

        progress = item.fold_phases(len(self.inputs.phases), run_phase, progress._replace(has_sums=jnp.int32(0)))
        self.store(item)
        return progress

    def weights(self, item: Item, iteration: jax.Array, sides: _Sides[Side], mask: RowMask) -> dict[str, Ref]:
        """Starts storing P for dv and dS, without the softmax's scale, for dq or dk. Returns where, by gradient."""
        gradients, (rows, columns) = self.kernel.gradients, (side.metadata for side in sides)
        products, *dp = self.core.multiply(*sides, with_seconds=gradients != "v")

        def of_queries(name: str) -> jax.Array:
            if self.by_keys:
                return ROW_PER_THREAD.along_columns(columns.read(name, ROW_PER_THREAD.load_columns), products.shape)
            return ROW_PER_THREAD.along_rows(rows.read(name, ROW_PER_THREAD.load_rows), products.shape)

        scores, slopes = squashed(self.call, products, rows, columns), [each - of_queries("delta") for each in dp]
        slopes = [each * (1 - scores * scores) for each in slopes] if self.call.soft_cap else slopes
        start = item.unless_hidden(iteration, item.step(iteration) * self.kernel.step)
        exponents = scores * Logits(self.call).scale - of_queries("shift")
        p = jnp.exp2(mask.apply(exponents, item.is_clear(iteration), start, columns.find("id")))
        places = {name: self.core.operand(self.call.dtype, p.shape[1], n) for n, name in enumerate(gradients)}
        for name, place in places.items():
            tensor_core.store(p if name == "v" else p * slopes[0], place)
        return places

    def rounded_weights(
        self, item: Item, iteration: jax.Array, sides: _Sides[Side], is_rounded: bool
    ) -> dict[str, Ref]:
        """Writes the forward pass's P to shared memory, and returns its transpose, for dv."""
        (keys, queries), logits, format = sides, Logits(self.call), self.call.mode.values
        first_row, start = item.step(iteration) * self.kernel.step, item.unless_hidden(iteration, item.start)
        mask = RowMask.load(item, first_row, self.geometry.transposed(), self.inputs.row_ids, ROW_PER_THREAD)
        (products,) = self.core.multiply(queries, keys)
        scores = masked(self.call, products, queries, keys, mask, item.is_clear(iteration), start)
        unit = shift = queries.metadata.read("shift", ROW_PER_THREAD.load_rows)
        if is_rounded and format is not None:
            unit = jnp.maximum(row_maxima(scores) * logits.scale, NOTHING_SEEN) - math.log2(format.reach)
        p = jnp.exp2(scores * logits.scale - ROW_PER_THREAD.along_rows(unit, scores.shape))
        if is_rounded and format is not None:
            p = ROW_PER_THREAD.scale_rows(round_weights(p, format, ROW_PER_THREAD), jnp.exp2(unit - shift))
        place = self.block.scratch.weights.at[self.block.warpgroup]
        tensor_core.store_rows(p, place)
        plgpu.commit_smem()
        return {"v": place.transpose((1, 0))}

    def add(self, factors: dict[str, Ref], streamed: Side, has_sums: jax.Array) -> None:
        """Starts adding a step's products to the sums, once the other consumer's are done."""
        self.turns_to_add.wait_turn()
        self.core.commit()
        for name, factor in factors.items():
            plgpu.tcgen05_mma(
                self.sums(name), factor, streamed.second if name == "v" else streamed.first, accumulate=has_sums
            )
        plgpu.tcgen05_commit_arrive(self.turns_to_add.barriers.at[1 - self.block.warpgroup])

    def store(self, item: Item) -> None:
        def meet() -> None:
            plgpu.barrier_arrive(self.block.scratch.meeting)
            plgpu.barrier_wait(self.block.scratch.meeting)

        self.core.wait()
        meet()
        halves = {
            name: tensor_core.load(self.sums(name, self.block.warpgroup, CONSUMERS)) for name in self.block.outputs
        }
        plgpu.wait_load_tmem()
        meet()
        for name, half in halves.items():
            columns = pl.ds(self.block.warpgroup * half.shape[1], half.shape[1])
            destination = self.block.outputs[name].at[item.batch, pl.ds(item.start, TILE_ROWS), item.head, columns]
            tensor_core.store_rows(half if name == "v" else half * self.call.scale, destination)
