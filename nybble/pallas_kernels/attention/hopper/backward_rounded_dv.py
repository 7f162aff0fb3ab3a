"""Computes dV = P.T @ dO on Hopper from exactly the rounded P of the forward pass, as Attn-QAT requires.

The kernel is persistent. 128 keys stay resident in shared memory, and steps of 128 queries stream past. P's scales run
along the keys, so each row of a tile of P is a query, as in the forward pass.

Warpgroup 2 loads. In each step, warpgroups 0 and 1 each compute and round P for 64 queries, and put their halves
together in a staging buffer. Each then multiplies the transpose of 64 keys' columns by dO.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.attention_modes import BLOCK
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention.call import Call, Operands
from nybble.pallas_kernels.attention.hopper.rounding import RoundedBlocks
from nybble.pallas_kernels.attention.rounding import round_weights
from nybble.pallas_kernels.attention.scheduler import Geometry, Item, plan
from nybble.pallas_kernels.attention.softmax import NOTHING_SEEN, Logits, RowMask, exponent_shift
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, Block, JointStaging, launch


class _Tensors(NamedTuple):
    """The inputs, or their rings. One slot each is enough, since q and dout are refilled while P is being rounded."""

    k: Ref
    q: Ref
    dout: Ref


def rounded_dv(call: Call, operands: Operands, lse: jax.Array, dout: jax.Array) -> jax.Array:
    q, k, v, _, segments, block_mask, _ = operands
    group, format = q.shape[2] // k.shape[2], call.mode.values
    assert format is not None
    logits = Logits(call)
    geometry = Geometry.of(call.band, q.shape[1], k.shape[1])
    by_keys = geometry.transposed(), segments and segments[::-1], None if block_mask is None else block_mask.mT
    worklist = plan(len(k), k.shape[2], *by_keys, BLOCK, keys_resident=True)

    def produce(block: Block) -> None:
        tensors, ids, _, _, worklist = block.inputs

        def load_item(item: Item, _: None) -> None:
            def load_step(head: jax.Array, iteration: jax.Array, _: None) -> None:
                for ring, x in zip(block.rings[1:], tensors[1:], strict=True):
                    ring.fill(0, x.at[item.batch, pl.ds(item.step(iteration) * BLOCK, BLOCK), head])

            keys = pl.ds(item.start, BLOCK)
            of_keys = None if ids is None else ids.keys.at[item.batch, keys]
            block.rings.k.fill(0, tensors.k.at[item.batch, keys, item.head], of_keys)
            item.fold_queries(group, load_step, None)

        worklist.fold(block, load_item, None)

    def weights(block: Block, item: Item, head: jax.Array, iteration: jax.Array) -> jax.Array:
        (_, ids, shifts, blocks, _), rings = block.inputs, block.rings
        first_row = item.step(iteration) * BLOCK + block.rows.start
        resident = rings.k.read(0, wait=False)

        def multiply(scores: Ref) -> jax.Array:
            plgpu.wgmma(scores, rings.q.read(0)[0].at[block.rows], resident[0].transpose((1, 0)))
            return scores[...]

        mask = RowMask.load(item, first_row, geometry, ids and ids.queries)
        shift = mosaic.load_rows(shifts.at[item.batch, head, pl.ds(first_row, WARPGROUP_ROWS)])
        scores = logits.squash(pl.run_scoped(multiply, plgpu.ACC((WARPGROUP_ROWS, BLOCK), jnp.float32)))
        rings.q.release(0)
        scores = mask.apply(scores, item.is_clear(iteration), item.unless_hidden(iteration, item.start), resident[-1])
        unit = jnp.maximum(jnp.max(scores, 1) * logits.scale, NOTHING_SEEN) - math.log2(format.reach)
        p = jnp.exp2(scores * logits.scale - mosaic.along_rows(unit, scores.shape))
        rounded = blocks.are_rounded(item.batch, first_row, item.start)
        p = lax.cond(rounded, lambda p: round_weights(p, format), lambda p: p, p)
        return mosaic.scale_rows(p, jnp.exp2(unit - shift)).astype(dout.dtype)

    def consume(block: Block) -> None:
        def differentiate(item: Item, slot: jax.Array) -> jax.Array:
            def sweep(total: Ref) -> tuple[jax.Array, jax.Array]:
                def add_step(head: jax.Array, iteration: jax.Array, slot: jax.Array) -> jax.Array:
                    joint = block.scratch["joint_staging"]
                    joint.put(slot, block.rows, weights(block, item, head, iteration))
                    joint.wait(slot)
                    keys = joint.tiles.at[slot].at[:, block.rows]
                    plgpu.wgmma(total, keys.transpose((1, 0)), *block.rings.dout.read(0))
                    plgpu.wgmma_wait(0)
                    block.rings.dout.release(0)
                    return 1 - slot

                following = item.fold_queries(group, add_step, slot)
                return total[...], following

            block.rings.k.read(0)
            dv, slot = pl.run_scoped(sweep, plgpu.ACC((WARPGROUP_ROWS, v.shape[3]), jnp.float32))
            block.rings.k.release(0)
            rows = (item.batch, pl.ds(item.start + block.rows.start, WARPGROUP_ROWS), item.head)
            mosaic.store_in_pieces(dv, block.scratch["staging"].at[block.warpgroup], block.outputs, rows)
            return slot

        block.inputs[-1].fold(block, differentiate, jnp.int32(0))

    tensors = _Tensors(k, q, dout)
    buffers = _Tensors(*([mosaic.swizzled((1, BLOCK, x.shape[3]), x.dtype)] for x in tensors))
    buffers.k.append(None if segments is None else plgpu.SMEM((1, BLOCK), jnp.int32))
    return launch(
        "attention_backward_rounded_v",
        produce,
        consume,
        inputs=(tensors, segments, exponent_shift(lse), RoundedBlocks.of(call, operands), worklist),
        out_types=jax.ShapeDtypeStruct(v.shape, v.dtype),
        rings=_Tensors(*(Ring.allocate(each, CONSUMERS) for each in buffers)),
        scratch={
            "joint_staging": JointStaging.allocate(BLOCK, dout.dtype),
            "staging": mosaic.swizzled((CONSUMERS, WARPGROUP_ROWS, mosaic.swizzle_width(v.dtype)), v.dtype),
        },
        clusters=worklist.clusters,
        approx_math=True,
        compute_seconds=group * worklist.seconds(k.shape[3], v.shape[3]),
    )
