"""Attention's backward pass for Hopper, which computes any of dq, dk and dv.

The kernel is persistent, and serves both orientations of the scores. Either 128 keys and their values stay resident in
shared memory while the queries and output gradients of every head in their group stream past, or 128 queries and their
output gradients stay while keys and values stream past. `tiles.py` gives the tokens in each streamed step.

Warpgroup 2 loads. Warpgroups 0 and 1 each own 64 resident rows, and in every step compute

    P = exp(resident[0] @ streamed[0].T - lse)          dS = P * (resident[1] @ streamed[1].T - delta)
    gradient of resident[0] += dS @ streamed[0]         gradient of the values += P @ streamed[1]

With the keys resident, the same kernel can find dq too, in five matmuls rather than seven. The two consumers put their
dS together in a staging buffer. One step later, so that neither has to wait for the other, each multiplies it by the
keys for half of that step's dq, and TMA adds the result to global memory.

An 8-bit mode's rounded steps compute the scores from codes, as in the forward pass. All else is in 16 bits.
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

from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention.call import Call, Codes, Operands, Statistics
from nybble.pallas_kernels.attention.hopper.dq_sums import DqSums
from nybble.pallas_kernels.attention.hopper.rounding import RoundedBlocks, Values
from nybble.pallas_kernels.attention.hopper.tiles import BackwardTiles
from nybble.pallas_kernels.attention.rounding import rounded_tiles
from nybble.pallas_kernels.attention.scheduler import Geometry, Item, Worklist, plan
from nybble.pallas_kernels.attention.softmax import Logits, RowMask, exponent_shift
from nybble.pallas_kernels.attention.token_metadata import TokenMetadata
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS, Block, JointStaging, launch

_HALF = (WARPGROUP_ROWS, WARPGROUP_ROWS)  # The shape of one consumer's half of a step's dq.


type _Slots = tuple[jax.Array, jax.Array]
"""The next slots of the two streamed rings."""


class _Progress(NamedTuple):
    """What a consumer carries from step to step."""

    slots: _Slots
    joint_slot: jax.Array
    """The next slot of the staging buffer for dS."""
    head: jax.Array
    step: jax.Array
    """These two say whose dS is in the other slot, still to be added to dq. The head is negative if there is none."""


class _Side(NamedTuple):
    """The tensors of the queries or of the keys, as arrays or as one step's buffers. Unused ones are None."""

    first: Ref
    """q or k."""
    second: Ref
    """dO or the values."""
    metadata: Ref
    codes: Ref


class _Inputs(NamedTuple):
    resident: _Side
    streamed: _Side
    blocks: RoundedBlocks
    resident_ids: Ref
    key_scales: Ref
    worklist: Worklist


class _Rings(NamedTuple):
    first: Ring
    """The resident q or k, and its codes."""
    second: Ring
    streamed_first: Ring
    """The streamed q or k, with its metadata and its codes. It is a step's first operand and its last."""
    streamed_second: Ring


def backward(
    call: Call,
    operands: Operands,
    statistics: Statistics,
    dout: jax.Array,
    tiles: BackwardTiles,
) -> dict[str, jax.Array]:
    """Returns the gradients that `tiles` names."""
    q, k, v, _, segments, block_mask, codes = operands
    q_ids, k_ids = segments or (None, None)
    by_keys, adds_dq = tiles.gradients != "q", tiles.gradients == "qkv"
    q_codes, k_codes = codes or (Codes(None, None),) * 2
    shift, delta = exponent_shift(statistics.lse), statistics.delta
    queries = _Side(q, dout, TokenMetadata.of(q, q_ids, shift=shift, delta=delta, scale=q_codes.scales), q_codes.data)
    keys = _Side(k, Values.of(operands), TokenMetadata.of(k, k_ids), k_codes.data)
    resident, streamed = (keys, queries) if by_keys else (queries, keys)
    geometry, blocks = Geometry.of(call.band, q.shape[1], k.shape[1]), RoundedBlocks.of(call, operands)
    rounded = None if codes is None else rounded_tiles(call, operands)
    if by_keys:
        geometry, (block_mask, rounded) = geometry.transposed(), jax.tree.map(lambda x: x.mT, (block_mask, rounded))
    ids, heads = segments and (segments[::-1] if by_keys else segments), resident.first.shape[2]
    worklist = plan(len(q), heads, geometry, ids, block_mask, tiles.step, by_keys, rounded)

    def buffers(side: _Side, slots: int, rows: int) -> _Side:
        first, second = (mosaic.swizzled((slots, rows, x.shape[3]), q.dtype, k=tiles.step) for x in (q, v))
        of_codes = codes and mosaic.swizzled((slots, rows, q.shape[3]), side.codes.dtype)
        return _Side(first, second, side.metadata.allocate(slots, rows), of_codes)

    held = buffers(resident, 1, TILE_ROWS)
    (first, _, *beside), (_, second, *_) = (buffers(streamed, stages, tiles.step) for stages in tiles.stages)
    rings = _Rings(
        first=Ring.allocate([held.first, held.codes], CONSUMERS),
        second=Ring.allocate([held.second], CONSUMERS),
        streamed_first=Ring.allocate([first, *beside], CONSUMERS),
        streamed_second=Ring.allocate([second], CONSUMERS),
    )
    inputs = _Inputs(resident, streamed, blocks, ids and ids[0], k_codes.scales, worklist)
    scratch, states = {}, None
    if tiles.staged_columns is not None:
        scratch["staging"] = mosaic.swizzled((CONSUMERS, WARPGROUP_ROWS, tiles.staged_columns), q.dtype)
    if adds_dq:
        states = jax.new_ref(jnp.zeros((len(q), q.shape[2], q.shape[1] // tiles.step), jnp.int32))
        scratch["joint_staging"] = JointStaging.allocate(tiles.step, q.dtype)
        scratch["dq_staging"] = mosaic.swizzled((CONSUMERS, *_HALF), jnp.float32)
    shapes = {"k": k.shape, "v": v.shape} if by_keys else {"q": q.shape}
    # The scores, dP unless only dv is wanted, and then each gradient take one matmul.
    matmuls = ("q" if tiles.gradients == "v" else "qv") + tiles.gradients
    seconds = q.shape[2] // heads * worklist.seconds(*((v if name == "v" else q).shape[3] for name in matmuls))
    out_types = {name: jax.ShapeDtypeStruct(shapes[name], q.dtype) for name in tiles.gradients if name in shapes}
    gradients, dq = launch(
        f"attention_backward_{tiles.gradients}",
        lambda block: _Warpgroup(call, tiles, geometry, states, block).produce(),
        lambda block: _Warpgroup(call, tiles, geometry, states, block).consume(),
        inputs=inputs,
        out_types=(out_types, jax.ShapeDtypeStruct(q.shape, jnp.float32) if adds_dq else None),
        aside=lambda block: None if states is None else DqSums(block.outputs[1], states).sweep(),
        rings=rings,
        scratch=scratch,
        clusters=worklist.clusters,
        approx_math=True,
        compute_seconds=seconds,
    )
    return gradients if dq is None else gradients | {"q": (dq * call.scale).astype(q.dtype)}


@dataclasses.dataclass(frozen=True)
class _Warpgroup:
    call: Call
    tiles: BackwardTiles
    geometry: Geometry
    dq_states: Ref | None
    block: Block

    @property
    def dq(self) -> DqSums | None:
        return None if self.dq_states is None else DqSums(self.block.outputs[1], self.dq_states)

    @property
    def by_keys(self) -> bool:
        return self.tiles.gradients != "q"

    def for_each_part[T](self, item: Item, body: Callable[[Item, T], T], carry: T) -> T:
        """Folds `body` over the parts of an item that need the same copy of the resident V, rounded or unrounded."""
        if self.by_keys and self.block.inputs.blocks.whole is not None:
            return item.fold_around_diagonal(body, carry)
        return body(item, carry)

    def for_each_step[T](self, item: Item, body: Callable[[bool, jax.Array, jax.Array, T], T], carry: T) -> T:
        """Folds `body(of_codes, head, iteration, carry)` over the tiles that stream past an item."""
        resident, streamed = (side.first.shape[2] for side in self.block.inputs[:2])

        def fold(part: Item, of_codes: bool, carry: T) -> T:
            step = functools.partial(body, of_codes)
            if self.by_keys:
                return part.fold_queries(streamed // resident, step, carry)
            head = lax.div(part.head, resident // streamed)
            return lax.fori_loop(part.first, part.first + part.steps, functools.partial(step, head), carry)

        if self.block.inputs.key_scales is not None:
            carry = fold(item._replace(steps=item.rounded_steps), True, carry)
            item = item._replace(first=item.rounded_steps, steps=item.steps - item.rounded_steps)
        return fold(item, False, carry)

    def produce(self) -> None:
        (resident, streamed, blocks, *_, worklist), rings = self.block.inputs, self.block.rings

        def source(side: _Side, place: tuple[jax.Array, pl.Slice, jax.Array], facing: jax.Array) -> _Side:
            """Returns the tiles to load. `facing`, a position on the other side, decides whether V is rounded."""
            batch, tokens, head = place
            if isinstance(side.second, Values):
                copy = side.second.copy(blocks.are_rounded(batch, facing, jnp.int32(tokens.start)), batch)
                second = side.second.copies.at[copy, tokens, head]
            else:
                second = side.second.at[place]
            codes = None if side.codes is None else side.codes.at[place]
            return _Side(side.first.at[place], second, side.metadata.at(batch, head, tokens).table, codes)

        def load_item(item: Item, slots: _Slots) -> _Slots:
            place = item.batch, pl.ds(item.start, TILE_ROWS), item.head

            def load_step(of_codes: bool, head: jax.Array, iteration: jax.Array, slots: _Slots) -> _Slots:
                tokens = pl.ds(item.step(iteration) * self.tiles.step, self.tiles.step)
                if self.dq is not None:
                    self.dq.await_tile(item.batch, head, item.step(iteration))
                first, second, metadata, codes = source(streamed, (item.batch, tokens, head), item.start)
                ring = rings.streamed_first
                if of_codes or codes is None:
                    following = ring.fill(slots[0], first, metadata, codes)
                else:
                    following = dataclasses.replace(ring, buffers=ring.buffers[:-1]).fill(slots[0], first, metadata)
                    plgpu.barrier_arrive(ring.full.at[slots[0]])  # This stands for the copy of the codes.
                return following, rings.streamed_second.fill(slots[1], second)

            def load_part(part: Item, slots: _Slots) -> _Slots:
                rings.second.fill(0, source(resident, place, item.step(part.first) * self.tiles.step).second)
                return self.for_each_step(part, load_step, slots)

            first, _, _, codes = source(resident, place, item.start)
            rings.first.fill(0, first, codes)
            return self.for_each_part(item, load_part, slots)

        worklist.fold(self.block, load_item, (jnp.int32(0), jnp.int32(0)))

    def consume(self) -> None:
        zero = jnp.int32(0)
        self.block.inputs.worklist.fold(
            self.block, self.differentiate, _Progress((zero, zero), zero, jnp.int32(-1), zero)
        )

    def differentiate(self, item: Item, progress: _Progress) -> _Progress:
        inputs, outputs, rings = self.block.inputs, self.block.outputs[0], self.block.rings
        first_row = item.start + self.block.rows.start
        rows = pl.ds(first_row, WARPGROUP_ROWS)
        mask = RowMask.load(item, first_row, self.geometry, inputs.resident_ids)
        metadata = inputs.resident.metadata.at(item.batch, item.head, rows)
        of_rows = {name: metadata.read(name, mosaic.load_rows) for name in ("shift", "delta", "scale")}
        rings.first.read(0)

        def sweep(**sums: Ref) -> tuple[dict[str, jax.Array], _Progress]:
            def add_step(of_codes: bool, head: jax.Array, iteration: jax.Array, progress: _Progress) -> _Progress:
                # The barrier stops LLVM from keeping every address within the resident tiles, which would spill.
                zero, step = lax.optimization_barrier(jnp.int32(0)), item.step(iteration)
                (first, codes), (second,) = rings.first.read(zero, wait=False), rings.second.read(zero, wait=False)
                (slot, second_slot), key_scale = progress.slots, None
                streamed_first, *beside = rings.streamed_first.read(slot)
                streamed = _Side(streamed_first, *rings.streamed_second.read(second_slot, wait=False), *beside)
                first_column = item.unless_hidden(iteration, step * self.tiles.step)
                hide = functools.partial(mask.apply, is_clear=item.is_clear(iteration), first_column=first_column)
                if of_codes:
                    key_head, key = (item.head, item.start) if self.by_keys else (head, step * self.tiles.step)
                    key_scale = inputs.key_scales[item.batch, key_head, lax.div(key, TILE_ROWS)]
                resident = codes if of_codes else first, second
                ds = self.score_gradient(resident, streamed, of_rows, key_scale, hide, sums.get("v"), second_slot)

                def issue_last_wgmma() -> None:
                    if ds is not None:
                        plgpu.wgmma(sums["k" if self.by_keys else "q"], ds, streamed.first)

                if self.dq is None:
                    issue_last_wgmma()
                    if self.by_keys:
                        plgpu.commit_smem()  # Read the metadata before the slot is refilled.
                else:
                    dq = self.last_dq(progress, first, issue_last_wgmma)
                    rings.streamed_second.release(second_slot)
                    self.add_dq(item, progress, dq, ds)
                plgpu.wgmma_wait(0)
                rings.streamed_first.release(slot)
                if self.dq is None:
                    rings.streamed_second.release(second_slot)
                slots = rings.streamed_first.after(slot), rings.streamed_second.after(second_slot)
                return _Progress(slots, 1 - progress.joint_slot, head, step)

            def add_part(part: Item, progress: _Progress) -> _Progress:
                rings.second.read(0)
                progress = self.for_each_step(part, add_step, progress)
                rings.second.release(0)
                return progress

            following = self.for_each_part(item, add_part, progress)
            return {name: total[...] for name, total in sums.items()}, following

        types = {name: plgpu.ACC((WARPGROUP_ROWS, out.shape[3]), jnp.float32) for name, out in outputs.items()}
        sums, last = pl.run_scoped(sweep, **types)
        if self.dq is not None:
            self.add_dq(item, last, self.last_dq(last, rings.first.read(0, wait=False)[0], None), None)
        rings.first.release(0)
        self.store(sums, (item.batch, rows, item.head), last.joint_slot)
        return last._replace(head=jnp.int32(-1))

    def store(self, sums: dict[str, jax.Array], place: tuple[Index | pl.Slice, ...], joint_slot: jax.Array) -> None:
        scratch = self.block.scratch
        if borrows := self.tiles.staged_columns is None:
            staging = scratch["joint_staging"].spare(joint_slot, self.block.rows)
        else:
            staging = scratch["staging"].at[self.block.warpgroup]
        for name, out in self.block.outputs[0].items():
            mosaic.store_in_pieces(sums[name] if name == "v" else sums[name] * self.call.scale, staging, out, place)
        if borrows:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def score_gradient(
        self,
        resident: tuple[Ref, Ref],
        streamed: _Side,
        of_rows: dict[str, jax.Array],
        key_scale: jax.Array | None,
        hide: Callable[..., jax.Array],
        dv: Ref | None,
        second_slot: jax.Array,
    ) -> jax.Array | None:
        """Starts adding to `dv`, and returns dS without the softmax scale, in the operands' dtype, if it is needed.

        Given the keys' scale, the scores are computed from codes. `streamed.second` may still be loading.
        """
        shape, dtype = (WARPGROUP_ROWS, self.tiles.step), streamed.first.dtype
        factor = streamed.first if key_scale is None else streamed.codes
        metadata = TokenMetadata(streamed.metadata, self.block.inputs.streamed.metadata.names)

        def of_queries(name: str) -> jax.Array:
            return metadata.read(name, mosaic.load_columns) if self.by_keys else of_rows[name]

        def statistic(name: str) -> jax.Array:
            return (mosaic.along_columns if self.by_keys else mosaic.along_rows)(of_queries(name), shape)

        def scope(*products: Ref) -> jax.Array | None:
            mosaic.first_wgmma(products[0], resident[0].at[self.block.rows], factor.transpose((1, 0)))
            self.block.rings.streamed_second.read(second_slot)
            if len(products) > 1:
                mosaic.first_wgmma(products[1], resident[1].at[self.block.rows], streamed.second.transpose((1, 0)))
            logits = Logits(self.call, None if key_scale is None else of_queries("scale") * key_scale, self.by_keys)
            scores = lax.optimization_barrier(plgpu.wgmma_accumulator_load(products[0], wait_n=len(products) - 1))
            squashed = logits.squash(scores)
            exponents = logits.times(squashed, logits.scale) - statistic("shift")
            p = hide(exponents, column_ids=metadata.find("id"), then=jnp.exp2)
            if dv is not None:
                plgpu.wgmma(dv, p.astype(dtype), streamed.second)
            if len(products) == 1:
                return None
            derivative = p * (1 - squashed * squashed) if self.call.soft_cap else p
            dp = lax.optimization_barrier(plgpu.wgmma_accumulator_load(products[1], wait_n=int(dv is not None)))
            return (derivative * (dp - statistic("delta"))).astype(dtype)

        types = plgpu.ACC(shape, jnp.int32 if factor.dtype == jnp.int8 else jnp.float32), plgpu.ACC(shape, jnp.float32)
        return pl.run_scoped(scope, *types[: 1 if self.tiles.gradients == "v" else 2])

    @property
    def own_dq(self) -> tuple[pl.Slice, pl.Slice]:
        """The consumers split a step's queries if there are 128 of them, and otherwise the head's 128 columns."""
        half, whole = self.block.rows, pl.ds(0, WARPGROUP_ROWS)
        return (half, whole) if self.tiles.step == TILE_ROWS else (whole, half)

    def last_dq(self, progress: _Progress, keys: Ref, meanwhile: Callable[[], None] | None) -> jax.Array:
        """Returns this consumer's half of the last step's dS @ K. `meanwhile` issues a matmul that is left running.

        An item's first step multiplies whatever the buffer holds, and `add_dq` drops the result. A branch around the
        matmul would have to wait for those in flight.
        """
        joint, slot, (queries, columns) = self.block.scratch["joint_staging"], 1 - progress.joint_slot, self.own_dq
        pl.when(progress.head >= 0)(lambda: joint.wait(slot))

        def multiply(product: Ref) -> jax.Array:
            mosaic.first_wgmma(product, joint.tiles.at[slot].at[:, queries].transpose((1, 0)), keys.at[:, columns])
            if meanwhile is not None:
                meanwhile()
            return lax.optimization_barrier(plgpu.wgmma_accumulator_load(product, wait_n=int(meanwhile is not None)))

        return pl.run_scoped(multiply, plgpu.ACC(_HALF, jnp.float32))

    def add_dq(self, item: Item, progress: _Progress, dq: jax.Array, ds: jax.Array | None) -> None:
        """Adds the last step's `dq` to the sums, and shares this step's `ds` if there is one. One fence serves both."""
        scratch, (queries, columns) = self.block.scratch, self.own_dq
        staging = scratch["dq_staging"].at[self.block.warpgroup]
        if ds is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            staging[...] = dq
            scratch["joint_staging"].put(progress.joint_slot, self.block.rows, ds)

        @pl.when(progress.head >= 0)
        def _() -> None:
            assert self.dq is not None
            if ds is None:
                mosaic.stage([(dq, staging)])
            tokens = pl.ds(progress.step * self.tiles.step + queries.start, WARPGROUP_ROWS)
            destination = self.dq.sums.at[item.batch, tokens, progress.head, columns]
            plgpu.copy_smem_to_gmem(staging, destination, reduction_op="add")
