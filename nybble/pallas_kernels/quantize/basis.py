"""A recipe's Hadamard change of basis (`framework/straight_through.py`) on Hopper, in one pass over memory each way.

A thread block, one warpgroup, loads one or two square tiles side by side, transforms each on the tensor cores along
its rows or its columns, and stores it from where it was. The transform is its own inverse, so the backward pass is the
same kernel, which first drops the gradient of whatever fprop clipped.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework import hadamard, straight_through
from nybble.framework.first_order import first_order_only
from nybble.framework.formats import Format
from nybble.framework.recipes import Recipe
from nybble.framework.types import PyTree
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import ALIGNMENT, Barrier, Ref, vary_like
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS as SIDE
from nybble.pallas_kernels.mosaic.durations import timed_kernel
from nybble.pallas_kernels.quantize import rotation, rounding
from nybble.pallas_kernels.quantize.deferred import Deferred
from nybble.pallas_kernels.sharing import shared


def prepare(x: jax.Array, recipe: Recipe, operand: int, backend: str, source: Deferred | None = None) -> jax.Array:
    """Transforms x[..., K] if `operand` is 0, or w[..., K, N] if it is 1. XLA takes shapes and dtypes that do not suit.

    Given the `source` of x, the kernel computes x from that as it loads it.
    """
    rows = x.shape[-2] if operand else x.size // x.shape[-1]
    suits = x.dtype == jnp.bfloat16 and rows % SIDE == 0 and x.shape[-1] % SIDE == 0
    if not (backend.startswith("hopper") and 0 < recipe.basis <= SIDE and suits):
        return straight_through.prepare(x, recipe, operand)
    return _in_basis(x, source, recipe.basis, straight_through.clipping_format(recipe, operand), bool(operand))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _in_basis(x: jax.Array, source: Deferred | None, size: int, clipping: Format | None, transposed: bool) -> jax.Array:
    return _forward(x, source, size, clipping, transposed)[0]


def _forward(
    x: jax.Array, source: Deferred | None, size: int, clipping: Format | None, transposed: bool
) -> tuple[jax.Array, list[jax.Array]]:
    rotated = _transform([_matrix(x) if source is None else source], size, None, transposed)
    rotated = vary_like(rotated.reshape(x.shape), x)
    return rotated, [rotated] if clipping else []


def _backward(
    size: int, clipping: Format | None, transposed: bool, saved: list[jax.Array], gradient: jax.Array
) -> tuple[jax.Array, None]:
    result = _transform([_matrix(each) for each in (gradient, *saved)], size, clipping, transposed)
    return vary_like(result.reshape(gradient.shape), gradient), None


_in_basis.defvjp(_forward, _backward)


def _matrix(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


@shared
def _transform(matrices: list[PyTree], size: int, clipping: Format | None, transposed: bool) -> jax.Array:
    """Transforms the first matrix. Under `clipping`, it first zeroes the elements where the second was clipped."""
    (rows, columns), deferred = matrices[0].shape, matrices[0] if isinstance(matrices[0], Deferred) else None
    count, (arrays, tree) = math.gcd(columns, ALIGNMENT) // SIDE, jax.tree.flatten(matrices)
    grid = rows // SIDE, columns // (count * SIDE)

    def kernel(given_matrix: Ref, *refs: Ref, tiles: Ref, matrix: Ref, loaded: Barrier, buffers: list[Ref]) -> None:
        sources, (row, column) = jax.tree.unflatten(tree, refs[:-1]), mosaic.unravel(lax.axis_index("block"), grid)
        places = [(pl.ds(row * SIDE, SIDE), pl.ds((column * count + index) * SIDE, SIDE)) for index in range(count)]

        def of_deferred(index: int) -> PyTree:
            return places[index], tiles.at[index, 0], [buffer.at[index] for buffer in buffers]

        plgpu.copy_gmem_to_smem(given_matrix, matrix, loaded)
        for index, place in enumerate(places):
            for which, source in enumerate(sources):
                if deferred:
                    source.start(*of_deferred(index), loaded)
                else:
                    plgpu.copy_gmem_to_smem(source.at[place], tiles.at[index, which], loaded)
        plgpu.barrier_wait(loaded)
        for index, place in enumerate(places):
            if deferred:
                x, rounded = sources[0].compute(*of_deferred(index)), []
            else:
                x, *rounded = (mosaic.load_tile(tiles.at[index, which], transposed) for which in range(len(sources)))
            if clipping:
                x = jnp.where(rounding.is_inside(clipping, *rounded), x, 0)
            mosaic.stage([(rotation.rotate(x, matrix), tiles.at[index, 0])], transposed)
            plgpu.copy_smem_to_gmem(tiles.at[index, 0], refs[-1].at[place])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return timed_kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((rows, columns), jnp.bfloat16),
        scratch_types={
            "tiles": mosaic.swizzled((count, len(matrices), SIDE, SIDE), jnp.bfloat16),
            "matrix": mosaic.swizzled((size, size), jnp.bfloat16),
            "loaded": plgpu.Barrier(num_arrivals=1 + count * (deferred.copies if deferred else len(matrices))),
            "buffers": deferred.allocate(count) if deferred else [],
        },
        grid=(grid[0] * grid[1],),
        grid_names=("block",),
        kernel_name=f"nybble_basis_{type(deferred).__name__.lower()}" if deferred else "nybble_basis",
        compiler_params=dataclasses.replace(
            mosaic.COMPILER_PARAMS, approx_math=bool(deferred and deferred.approx_math)
        ),
    )(rotation.as_input(jnp.asarray(hadamard.unsigned(size))), *first_order_only("A quantised matmul", arrays))
