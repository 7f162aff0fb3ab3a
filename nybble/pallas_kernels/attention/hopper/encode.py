"""Quantises Q, K and V to 8-bit codes and scales, in one pass each, for attention on 8-bit tensor cores.

A thread block, one warpgroup, quantises 128 tokens of two heads, so that the second's load overlaps the first's
arithmetic. The values are those of `framework.attention_modes`.

Each function takes `used`, a bool[batch, blocks] or None for all. The other blocks are neither read nor written.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework import floats, hadamard
from nybble.framework.attention_modes import BLOCK, ROTATION, code_scale
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention.call import Codes
from nybble.pallas_kernels.mosaic import Ref, private_jax
from nybble.pallas_kernels.mosaic.durations import timed_kernel
from nybble.pallas_kernels.quantize.rounding import row_maxima

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits of a float32.

type _Place = list[jax.Array]
"""The indices of a sequence, a block and a head."""


def encode_heads(x: jax.Array, dtype: DTypeLike, per_token: bool, used: jax.Array | None) -> Codes:
    """Quantises Q or K, [batch, seq, heads, size], to codes of that shape.

    The scales are [batch, heads, seq] if they are `per_token`, and otherwise [batch, heads, blocks].
    """
    (batch, length, heads, size), are_integers = x.shape, dtype == jnp.int8

    def encode(tile: Ref, rotation: Ref, staging: Ref, out: Codes, place: _Place) -> None:
        (batch, block, head), tokens = place, pl.ds(place[1] * BLOCK, BLOCK)
        values = _rotated(tile, rotation) if are_integers else plgpu.load(tile, layout=mosaic.MATRIX)
        scale = code_scale(dtype, row_maxima(values) if per_token else jnp.max(row_maxima(values)))
        codes = mosaic.scale_rows(mosaic.widened(values), scale.encode)
        codes = floats.to_bits(codes + _ROUNDER) if are_integers else codes
        mosaic.store(codes.astype(dtype), staging, out.data.at[batch, tokens, head])
        out.scales[batch, head, tokens if per_token else block] = scale.decode

    scales = jax.ShapeDtypeStruct((batch, heads, length if per_token else length // BLOCK), jnp.float32)
    rotation = hadamard.matrix(ROTATION).astype(x.dtype) if are_integers else None
    out_types = Codes(jax.ShapeDtypeStruct(x.shape, dtype), scales)
    return _for_each_tile("queries" if per_token else "keys", encode, x, rotation, used, out_types, (BLOCK, size))


def encode_values(v: jax.Array, used: jax.Array | None) -> Codes:
    """Quantises V to E4M3 codes of [batch, heads, blocks * size, 128] and scales of [batch, heads, blocks].

    8-bit tensor cores need the keys last, and in the order that `as_fp8_operand` leaves the weights in. A NaN lives in
    the codes and not in the scale, which would carry it over to the blocks that follow.
    """
    (batch, length, heads, size), dtype = v.shape, jnp.float8_e4m3fn

    def encode(tile: Ref, _: None, staging: Ref, out: Codes, place: _Place) -> None:
        (batch, block, head), values = place, plgpu.load(tile.transpose((1, 0)), layout=mosaic.MATRIX)
        largest = jnp.max(row_maxima(values))
        scale, finite = code_scale(dtype, largest), largest <= floats.LARGEST
        codes = mosaic.widened(values) * jnp.where(finite, scale.encode, jnp.nan)
        destination = out.data.at[batch, head, pl.ds(block * size, size)]
        mosaic.store(private_jax.as_fp8_operand(codes, dtype), staging, destination)
        out.scales[batch, head, block] = jnp.where(finite & (largest > 0), scale.decode, floats.SMALLEST_NORMAL)

    out_types = Codes(
        jax.ShapeDtypeStruct((batch, heads, length // BLOCK * size, BLOCK), dtype),
        jax.ShapeDtypeStruct((batch, heads, length // BLOCK), jnp.float32),
    )
    return _for_each_tile("values", encode, v, None, used, out_types, (size, BLOCK))


def _rotated(tile: Ref, rotation: Ref) -> jax.Array:
    def rotate(start: int) -> jax.Array:
        def multiply(product: Ref) -> jax.Array:
            plgpu.wgmma(product, tile.at[:, pl.ds(start, ROTATION)], rotation)
            return lax.optimization_barrier(product[...]).astype(tile.dtype)  # The barrier lets it cast pairs.

        return pl.run_scoped(multiply, plgpu.ACC((BLOCK, ROTATION), jnp.float32))

    return jnp.concatenate([rotate(start) for start in range(0, tile.shape[1], ROTATION)], 1)


def _for_each_tile(
    name: str,
    encode: Callable[[Ref, Ref, Ref, Codes, _Place], None],
    x: jax.Array,
    rotation: jax.Array | None,
    used: jax.Array | None,
    out_types: Codes,
    staged: tuple[int, int],
) -> Codes:
    batch, length, heads, size = x.shape
    own_heads = math.gcd(heads, 2)
    blocks = batch, length // BLOCK, heads // own_heads
    inputs, tree = jax.tree.flatten((x, rotation, None if used is None else used.astype(jnp.int32)))

    def kernel(*refs: Ref, tiles: Ref, matrix: Ref, staging: Ref, loaded: Ref) -> None:
        source, rotation, used = jax.tree.unflatten(tree, refs[:-2])
        sequence, block, group = mosaic.unravel(lax.axis_index("tile"), blocks)

        def encode_head(slot: jax.Array) -> None:
            plgpu.barrier_wait(loaded.at[slot])
            encode(tiles.at[slot], matrix, staging, Codes(*refs[-2:]), [sequence, block, group * own_heads + slot])

        @pl.when(used is None or used[sequence, block] == 1)
        def _() -> None:
            for slot in range(own_heads):
                tile = source.at[sequence, pl.ds(block * BLOCK, BLOCK), group * own_heads + slot]
                plgpu.copy_gmem_to_smem(tile, tiles.at[slot], loaded.at[slot])
            if rotation is not None:
                plgpu.copy_gmem_to_smem(rotation, matrix, loaded.at[own_heads])
                plgpu.barrier_wait(loaded.at[own_heads])
            pl.loop(0, own_heads)(encode_head)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    outputs = timed_kernel(
        kernel,
        out_type=list(out_types),
        scratch_types={
            "tiles": mosaic.swizzled((own_heads, BLOCK, size), x.dtype),
            "matrix": None if rotation is None else mosaic.swizzled(rotation.shape, x.dtype),
            "staging": mosaic.swizzled(staged, out_types.data.dtype),
            "loaded": plgpu.Barrier(num_barriers=own_heads + 1),
        },
        grid=(math.prod(blocks),),
        grid_names=("tile",),
        kernel_name=f"nybble_attention_encode_{name}",
        # A block's largest value is reduced across warps, which needs scratch memory.
        compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, reduction_scratch_bytes=2048),
    )(*inputs)
    return Codes(*outputs)
