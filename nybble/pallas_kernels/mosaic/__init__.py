"""What all of our Mosaic GPU kernels share."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.types import Index
from nybble.pallas_kernels.mosaic import private_jax

SWIZZLE_BYTES = 128
WARPGROUP_ROWS = 64
"""The rows of one `wgmma`, and so of every array that a warpgroup holds."""

ALIGNMENT = 128
"""Kernels take matrices whose sides are padded to multiples of this."""

HALF_TILE = ALIGNMENT // 2
"""Some kernels also take sides that end half-way through a tile, such as gpt-oss's 2,880, with no padded copy."""

type Ref = Any
"""A Pallas reference to memory, or a view of one. JAX exports no type that covers both."""

type Barrier = Ref
"""A reference to one barrier in shared memory, or to an array of them."""

type Scratch = Any
"""A description of scratch memory or barriers, for which `plgpu.kernel` passes references to the kernel."""


MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)

# This has the registers of `MATRIX`, but does not require neighbours in a row to be neighbours in memory.
_UNPAIRED = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)

# Layouts are stated rather than inferred, and each kernel places its own barriers. Reductions along a row stay within a
# warp, and need none of the shared memory.
COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
)


def swizzle_width(dtype: DTypeLike) -> int:
    return 8 * SWIZZLE_BYTES // jax.dtypes.itemsize_bits(dtype)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, k: int | None = None) -> Scratch:
    """Returns shared memory in the layout that TMA, `wgmma` and `ldmatrix` all read without bank conflicts.

    A matmul's contracted size `k` must be a multiple of the swizzle's width, so a small one narrows the swizzle.
    """
    width = math.gcd(shape[-1], swizzle_width(dtype), k or shape[-1])
    tiling = plgpu.TilingTransform((8, width))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(width * jax.dtypes.itemsize_bits(dtype) // 8)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AnyRow:
    """A `swizzled` buffer with rows of 128 bytes, which TMA can move to or from any row of an array.

    Through the tiled view it reaches only every eighth row, and rounds others down in silence. But at this width the
    tiles lie just where plain rows would, so it is given a second view. A narrower buffer has only the first.
    """

    views: Scratch
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> "AnyRow":
        if shape[-1] < swizzle_width(dtype):
            return AnyRow([swizzled(shape, dtype)], shape)
        swizzle = plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]
        return AnyRow(plgpu.RefUnion(swizzled(shape, dtype), plgpu.SMEM(shape, dtype, transforms=(swizzle,))), shape)

    @property
    def at(self) -> Ref:
        return next(iter(self.views)).at

    @property
    def for_tma(self) -> Ref:
        return list(self.views)[-1]


def along_rows(per_row: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, shape, (0,)), MATRIX)


def along_columns(per_column: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, shape, (1,)), MATRIX)


def scale_rows(x: jax.Array, factor: jax.Array | float) -> jax.Array:
    """Multiplies `x` by one number, or by one number for each row."""
    return x * (along_rows(jnp.asarray(factor), x.shape) if jnp.ndim(factor) else factor)


def load_scalar(source: Ref, *index: jax.Array | int) -> jax.Array:
    """Loads one number, typed so that a loop can carry it.

    Inside a caller's `shard_map`, JAX 0.11 types a bare load as varying and any sum as not, so this adds zero.
    """
    return source[index] + 0


def load_rows(source: Ref) -> jax.Array:
    """Loads a vector with an entry for each row of a matrix in registers."""
    return plgpu.load(source, layout=PER_ROW, optimized=False)


def load_columns(source: Ref) -> jax.Array:
    return plgpu.load(source, layout=PER_COLUMN, optimized=False)


def load_tile(tile: Ref, transposed: bool) -> jax.Array:
    """Loads a tile into registers. `ldmatrix` transposes 16-bit elements for free; wider ones are read one by one."""
    source = tile.transpose((1, 0)) if transposed else tile
    if transposed and tile.dtype.itemsize > 2:
        return plgpu.layout_cast(plgpu.load(source, layout=_UNPAIRED, optimized=False), MATRIX)
    return plgpu.load(source, layout=MATRIX)


def store_in_register_order(x: jax.Array, destination: Ref) -> None:
    """Rounds a matrix to 8 bits, and stores it with its columns permuted so that a thread writes 16 bytes at once."""
    destination[...] = private_jax.to_register_order(x).astype(destination.dtype)


def load_in_register_order(source: Ref) -> jax.Array:
    """Loads what `store_in_register_order` wrote. It stays packed until `from_register_order`."""
    return plgpu.load(source, layout=private_jax.REGISTER_ORDER, optimized=False)


def from_register_order(codes: jax.Array, dtype: DTypeLike) -> jax.Array:
    return private_jax.from_register_order(codes.astype(jnp.float32)).astype(dtype)


def widened(x: jax.Array, layout: Any = MATRIX) -> jax.Array:
    """Casts a matrix to float32."""
    return private_jax.widen_pairs(x, layout) if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)


def logistic(x: jax.Array) -> jax.Array:
    """Mosaic's reciprocal spends four more instructions on subnormals than its inverse square root does."""
    root = lax.rsqrt(1 + jnp.exp(-x))
    return root * root


def split_columns(x: jax.Array, width: int) -> list[jax.Array]:
    return [x[:, start : start + width] for start in range(0, x.shape[1], width)]


def filled(value: float, shape: tuple[int, ...], layout: Any = MATRIX) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def first_wgmma(accumulator: Ref, left: Ref | jax.Array, right: Ref) -> None:
    """Issues a `plgpu.wgmma` that overwrites a new accumulator, which therefore needs no zeroing."""
    plgpu.wgmma(accumulator, left, right)
    private_jax.overwrite_with_last_wgmma()


def without_delay[T](function: Callable[[T], T], x: T, counter: jax.Array, never: Callable[[T], T] = lambda x: x) -> T:
    """Computes function(x) before what follows. ptxas moves arithmetic down past barriers, but not out of a branch.

    `counter` is any number that is never negative, though ptxas cannot know that. `never` is the branch that is not
    taken, and only has to return the same type.
    """
    return lax.cond(lax.optimization_barrier(counter) >= 0, function, never, x)


def stage(arrays_and_buffers: Iterable[tuple[jax.Array, Ref]], transposed: bool = False) -> None:
    """Makes arrays ready for TMA to read, once earlier writes to global memory have left shared memory."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for x, staging in arrays_and_buffers:
        if transposed:
            staging.transpose((1, 0))[...] = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)
        else:
            staging[...] = x
    plgpu.commit_smem()


def store(x: jax.Array, staging: Ref, destination: Ref, add: bool = False) -> None:
    """Starts a write to global memory through `staging`."""
    stage([(x, staging)])
    plgpu.copy_smem_to_gmem(staging, destination, reduction_op="add" if add else None)


def store_in_pieces(x: jax.Array, staging: Ref, out: Ref, rows: tuple[Index | pl.Slice, ...]) -> None:
    """Stores a float32 `x` that may be wider than `staging`, piece by piece. `rows` indexes all but the last axis."""
    width = staging.shape[-1]
    for index, piece in enumerate(split_columns(x, width)):
        store(piece.astype(staging.dtype), staging, out.at[*rows, pl.ds(index * width, width)])


def unravel(index: Index, shape: tuple[int, ...]) -> list[jax.Array]:
    coordinates = []
    for size in reversed(shape):
        index, coordinate = lax.div(index, size), lax.rem(index, size)
        coordinates.append(coordinate)
    return coordinates[::-1]


def vary_like(x: jax.Array, *others: jax.Array) -> jax.Array:
    """Declares that `x` differs along every mesh axis that the `others` do.

    A kernel's results do not say which axes of a caller's `shard_map` they vary over, so its caller must.
    """
    wanted = frozenset().union(*(jax.typeof(other).manual_axis_type.varying for other in others))
    return jax.lax.pcast(x, tuple(sorted(wanted - jax.typeof(x).manual_axis_type.varying)), to="varying")
