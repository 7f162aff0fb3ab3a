"""The quantiser of the portable backends, which XLA runs.

cuBLAS applies no scales along K, so FP8 codes are folded to one power of two for each whole row, and the GEMM's result
is scaled instead. Along the tokens of groups, each group has its own. Other operands equal the reference's.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from nybble.framework import floats, folding, scales
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels.groups import TILE, Groups, take_rows
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import reference
from nybble.pallas_kernels.quantize.deferred import Chained, Deferred, computed
from nybble.pallas_kernels.quantize.job import Grouping, Job

measure = reference.measure


def quantize(x: jax.Array, jobs: list[Job], grouping: Grouping | None) -> list[Operand]:
    return [dataclasses.replace(_quantize(x, job, grouping), portable=True) for job in jobs]


def is_one_cast(storage: Storage) -> bool:
    """Whether the codes are just the matrix, scaled and cast."""
    format, quantizer = storage.format, storage.quantizer
    has_plain_scales = storage.is_folded or (
        format.is_microscaled and TILE % (format.block or 1) == 0 and not format.square
    )
    return has_plain_scales and folding.can_round_once(format) and not (quantizer.stochastic or quantizer.rotation)


def unstored(x: jax.Array | Deferred) -> jax.Array:
    """Returns the values that `x` would have in memory, but leaves XLA free to compute them wherever they are read."""
    if x.dtype != jnp.bfloat16:
        return floats.as_stored(computed(x))
    x = x.derivatives.chain(unstored(x.gradient)).astype(x.dtype) if isinstance(x, Chained) else computed(x)
    # XLA would skip a cast to bfloat16 that is followed by a cast back.
    return floats.from_bits(row_major(x).view(jnp.uint16).astype(jnp.int32) << 16)


def row_major(x: jax.Array) -> jax.Array:
    """Without this, XLA carries a transposed operand's layout back to its source, and transposes that once more."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _quantize(x: jax.Array, job: Job, grouping: Grouping | None) -> Operand:
    storage, groups = job.storage, grouping.groups if grouping and job.transposed else None
    if not storage.is_folded and is_one_cast(storage):
        return _in_blocks(take_rows(x, grouping and grouping.sources), storage, job.transposed, groups is not None)
    if not storage.is_folded:
        return reference.quantize(x, [job], grouping)[0]
    if is_one_cast(storage):
        exact = Operand(take_rows(x, grouping and grouping.sources), k_first=job.transposed)
    else:
        unfolded = dataclasses.replace(storage, fold=False, for_transfer=False)
        (exact,) = reference.quantize(x, [job._replace(storage=unfolded)], grouping)
    k_axis = 0 if exact.k_first else 1
    if groups is None:
        base = folding.row_base(storage.format, floats.largest_magnitude(exact.data, k_axis))
        scaled = exact.data * jnp.expand_dims(base.encode, k_axis)
    else:
        by_tile = (exact.data if exact.k_first else exact.data.T).reshape(-1, TILE, exact.rows)
        base = folding.row_base(storage.format, _of_each_group(floats.largest_magnitude(by_tile, 1), groups))
        scaled = (by_tile * base.encode[groups.cut(TILE).group, None]).reshape(-1, exact.rows)
        scaled = scaled if exact.k_first else scaled.T
    codes = row_major(scaled.astype(storage.dtype))
    # Without the barrier, XLA would skip the cast wherever the codes are widened again.
    codes = lax.optimization_barrier(row_major(codes.T) if exact.k_first else codes)
    return Operand(codes, tensor_scale=exact.tensor_scale, row_scales=base.decode)


def _in_blocks(x: jax.Array, storage: Storage, transposed: bool, along_groups: bool) -> Operand:
    """Quantises to MXFP8 in fewer passes than the reference, by transposing only the result. No block spans groups."""
    format, k_axis = storage.format, 0 if transposed else 1
    assert format.block is not None
    x = pad_to_multiple(x, *(format.block, 1) if transposed else (format.block,))
    blocks = x.reshape(*x.shape[:k_axis], -1, format.block, *x.shape[k_axis + 1 :])
    # Left to itself, XLA stores these transposed before it reduces them.
    magnitudes = row_major(floats.to_bits(jnp.abs(blocks.astype(jnp.float32))))
    scale = scales.block_scale(format, floats.from_bits(row_major(jnp.max(magnitudes, k_axis + 1))), None)
    scaled = blocks * jnp.expand_dims(scale.encode, k_axis + 1)
    data = scaled if storage.is_packed else format.element.round(scaled) * jnp.expand_dims(scale.decode, k_axis + 1)
    data = row_major(data.astype(storage.dtype).reshape(x.shape))
    if not storage.is_packed:  # cuBLAS reads 16 bits in either layout.
        return Operand(data, k_first=True) if along_groups else Operand(data.T if transposed else data)
    fields = floats.exponent_field(scale.decode if transposed else scale.decode.T).astype(jnp.uint8)
    codes = lax.optimization_barrier(row_major(data.T) if transposed else data)
    return Operand(codes, fields.view(storage.scale_dtype), k_block=format.block)


def _of_each_group(magnitudes: jax.Array, groups: Groups) -> jax.Array:
    """Reduces float32[tiles, features] to the largest of each group. It compares integers, which keeps NaN."""
    tiles = groups.cut(TILE)
    owners = jnp.where(tiles.extent > 0, tiles.group, len(groups))
    bits = lax.optimization_barrier(floats.to_bits(magnitudes))  # Inside the scatter, the tiles' reduction is slow.
    return floats.from_bits(jax.ops.segment_max(bits, owners, len(groups)))
