"""The two matrices by which a chunk's tokens mix with each other, neither of which depends on the state.

    M = (I + strictly_lower(beta K K' * D))^-1 beta          P = scale Q K' * D

A thread block is one warpgroup, and takes one chunk of one value head. Several blocks share a multiprocessor, and hide
each other's waits.

The inverse X starts from the diagonal blocks of size 2, and doubles their size five times. With L the strictly lower
part, each round is X -= corners(X L) X, where `corners` keeps the lower left quarter of each doubled block. X is summed
in float32, and multiplied in float16, which has the precision of TF32. What is inverted has the square root of beta on
both sides. That keeps its entries within 2 wherever the rule is stable, and a small beta's row above float16's floor.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.delta_rule.hopper import gates
from nybble.pallas_kernels.delta_rule.hopper.gates import CHUNK, ROOT, SIGNED_ROOT, SQUARE
from nybble.pallas_kernels.delta_rule.hopper.matmuls import add_products, multiply, multiply_during, transposed
from nybble.pallas_kernels.mosaic import Barrier, Ref
from nybble.pallas_kernels.mosaic.durations import timed_kernel

_SECONDS_PER_BLOCK = 2.5e-6
"""On one multiprocessor, which runs three at once."""


def mixing_and_scores(q: jax.Array, k: jax.Array, table: jax.Array, scale: float) -> tuple[jax.Array, jax.Array]:
    """Returns M and P, as [batch, heads, chunks, CHUNK, CHUNK]."""
    (batch, heads, chunks), (key_heads, size) = table.shape[:3], k.shape[2:]

    def kernel(*refs: Ref, buffers: list[Ref], lower: Ref, inverse: Ref, staging: Ref, loaded: Barrier) -> None:
        (*sources, all_tables, mixing, scores), (queries, keys, table) = refs, buffers
        sequence, chunk, head = mosaic.unravel(lax.axis_index("block"), (batch, chunks, heads))
        tokens = sequence, pl.ds(chunk * CHUNK, CHUNK), lax.div(head, heads // key_heads)
        place = sequence, head, chunk
        for source, buffer in zip([*(x.at[tokens] for x in sources), all_tables.at[place]], buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer, loaded)
        plgpu.barrier_wait(loaded)

        pairs = [(x, transposed(keys)) for x in (queries, keys)]
        (of_queries, of_keys), decays = multiply_during(lambda: gates.decays(table), *pairs)
        row, column = gates.indices()
        staging[...] = jnp.where(row >= column, of_queries * decays * scale, 0).astype(q.dtype)
        of_keys *= decays * gates.by_row(table, SIGNED_ROOT) * gates.by_column(table, ROOT)
        negated = jnp.where(row > column, -of_keys, 0)
        lower[...] = negated.astype(jnp.float16)
        x = jnp.where(row == column, 1, jnp.where(row ^ column == 1, negated, 0))
        for level in range(1, CHUNK.bit_length() - 1):
            rounded = x.astype(jnp.float16)
            inverse[level % 2] = rounded  # A slow warp may still be reading the last round's.
            plgpu.commit_smem()
            if level == 1:
                plgpu.copy_smem_to_gmem(staging, scores.at[place])
            corners = jnp.where((row ^ column) >> level == 1, multiply(rounded, lower), 0)
            x = add_products(x, (corners.astype(jnp.float16), inverse.at[level % 2]))
        x *= gates.by_row(table, ROOT) * gates.by_column(table, SIGNED_ROOT)
        mosaic.store(x.astype(q.dtype), staging, mixing.at[place])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    tile = mosaic.swizzled((CHUNK, size), k.dtype)
    return timed_kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((batch, heads, chunks, *SQUARE), q.dtype)] * 2,
        scratch_types={
            "buffers": [tile, tile, plgpu.SMEM(table.shape[3:], jnp.float32)],
            "lower": mosaic.swizzled(SQUARE, jnp.float16),
            "inverse": mosaic.swizzled((2, *SQUARE), jnp.float16),
            "staging": mosaic.swizzled(SQUARE, q.dtype),
            "loaded": plgpu.Barrier(num_arrivals=3),
        },
        compute_seconds=pl.cdiv(batch * chunks * heads, devices.current().cores) * _SECONDS_PER_BLOCK,
        grid=(batch * chunks * heads,),
        grid_names=("block",),
        kernel_name="nybble_delta_rule_mixing",
        compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, approx_math=True),
    )(q, k, table)
