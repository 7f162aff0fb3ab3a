"""A recipe's Hadamard change of basis (`framework/straight_through.py`) on Hopper, in one pass over memory each way.

A thread block, one warpgroup, loads one or two square tiles side by side, transforms each on the tensor cores along
its rows or its columns, and stores it from where it was. The transform is its own inverse, so the backward pass is the
same kernel, which first drops the gradient of whatever fprop clipped.

The kernel can compute a norm or an activation as it loads, and go on through that activation in the backward pass.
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
from nybble.framework.padding import as_matrix
from nybble.framework.recipes import Recipe
from nybble.framework.types import PyTree
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import ALIGNMENT, Barrier, Ref, vary_like
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS as SIDE
from nybble.pallas_kernels.mosaic.durations import timed_kernel
from nybble.pallas_kernels.quantize import rotation, rounding
from nybble.pallas_kernels.quantize.deferred import Activated, Deferred, gates_and_values
from nybble.pallas_kernels.sharing import shared


def prepare(x: jax.Array, recipe: Recipe, operand: int, backend: str, source: Deferred | None = None) -> jax.Array:
    """Transforms x[..., K] if `operand` is 0, or w[..., K, N] if it is 1. XLA takes shapes and dtypes that do not suit.

    `source` is the computation that gives x.
    """
    rows = x.shape[-2] if operand else x.size // x.shape[-1]
    suits = x.dtype == jnp.bfloat16 and rows % SIDE == 0 and x.shape[-1] % SIDE == 0
    if not (backend.startswith("hopper") and 0 < recipe.basis <= SIDE and suits):
        return straight_through.prepare(x, recipe, operand)
    x = jax.lax.stop_gradient(x) if isinstance(source, Activated) else x  # The source then takes the gradient.
    return _in_basis(x, source, recipe.basis, straight_through.clipping_format(recipe, operand), bool(operand))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _in_basis(x: jax.Array, source: Deferred | None, size: int, clipping: Format | None, transposed: bool) -> jax.Array:
    return _forward(x, source, size, clipping, transposed)[0]


def _forward(
    x: jax.Array, source: Deferred | None, size: int, clipping: Format | None, transposed: bool
) -> tuple[jax.Array, PyTree]:
    activated = source if isinstance(source, Activated) else None
    is_stored = source is None or (activated is not None and activated.is_stored)
    (rotated,) = _transform([as_matrix(x) if is_stored else source], None, size, None, transposed)
    rotated = vary_like(rotated.reshape(x.shape), x)
    return rotated, ([rotated] if clipping else [], activated)


def _backward(size: int, clipping: Format | None, transposed: bool, saved: PyTree, gradient: jax.Array) -> PyTree:
    rotated, activated = saved
    results = _transform([as_matrix(each) for each in (gradient, *rotated)], activated, size, clipping, transposed)
    results = [vary_like(each, gradient) for each in results]
    if activated is None:
        return results[0].reshape(gradient.shape), None
    return None, dataclasses.replace(activated, parts=tuple(results))


_in_basis.defvjp(_forward, _backward)


@shared
def _transform(
    matrices: list[PyTree], activated: Activated | None, size: int, clipping: Format | None, transposed: bool
) -> list[jax.Array]:
    """Transforms the first matrix. Under `clipping`, it first zeroes the elements where the second was clipped.

    If the result is the gradient of what is `activated`, this returns the gradients of that one's parts instead.
    """
    (rows, columns), deferred = matrices[0].shape, matrices[0] if isinstance(matrices[0], Deferred) else None
    count, (arrays, tree) = math.gcd(columns, ALIGNMENT) // SIDE, jax.tree.flatten((matrices, activated))
    grid, loads = (rows // SIDE, columns // (count * SIDE)), len(matrices) + (2 if activated else 0)

    def kernel(given_matrix: Ref, *refs: Ref, tiles: Ref, matrix: Ref, loaded: Barrier, buffers: list[Ref]) -> None:
        (sources, activated), outputs = jax.tree.unflatten(tree, refs[: len(arrays)]), refs[len(arrays) :]
        row, column = mosaic.unravel(lax.axis_index("block"), grid)
        places = [(pl.ds(row * SIDE, SIDE), pl.ds((column * count + index) * SIDE, SIDE)) for index in range(count)]

        def of_deferred(index: int) -> PyTree:
            return places[index], tiles.at[index, 0], [buffer.at[index] for buffer in buffers]

        def start(index: int) -> None:
            if deferred:
                sources[0].start(*of_deferred(index), loaded)
                return
            inputs = gates_and_values(activated.parts, places[index]) if activated else []
            for which, each in enumerate([*(source.at[places[index]] for source in sources), *inputs]):
                plgpu.copy_gmem_to_smem(each, tiles.at[index, which], loaded)

        def load(index: int) -> list[jax.Array]:
            if deferred:
                return [sources[0].compute(*of_deferred(index))]
            return [mosaic.load_tile(tiles.at[index, which], transposed) for which in range(loads)]

        plgpu.copy_gmem_to_smem(given_matrix, matrix, loaded)
        for index in range(count):
            start(index)
        plgpu.barrier_wait(loaded)
        for index, place in enumerate(places):
            x, *others = load(index)
            x = rotation.rotate(jnp.where(rounding.is_inside(clipping, others[0]), x, 0) if clipping else x, matrix)
            if activated:
                _, *derivatives = activated.activation.with_derivatives(
                    *map(mosaic.widened, others[-2:]), mosaic.logistic
                )
                results = [(mosaic.widened(x) * each).astype(x.dtype) for each in derivatives]
                destinations = gates_and_values(outputs, place)
            else:
                results, destinations = [x], [outputs[0].at[place]]
            mosaic.stage([(each, tiles.at[index, which]) for which, each in enumerate(results)], transposed)
            for which, destination in enumerate(destinations):
                plgpu.copy_smem_to_gmem(tiles.at[index, which], destination)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    shapes = [each.shape for each in activated.parts] if activated else [(rows, columns)]
    suffix = "_chained" if activated else f"_{type(deferred).__name__.lower()}" if deferred else ""
    return timed_kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes],
        scratch_types={
            "tiles": mosaic.swizzled((count, loads, SIDE, SIDE), jnp.bfloat16),
            "matrix": mosaic.swizzled((size, size), jnp.bfloat16),
            "loaded": plgpu.Barrier(num_arrivals=1 + count * (deferred.copies if deferred else loads)),
            "buffers": deferred.allocate(count) if deferred else [],
        },
        grid=(grid[0] * grid[1],),
        grid_names=("block",),
        kernel_name=f"nybble_basis{suffix}",
        compiler_params=dataclasses.replace(
            mosaic.COMPILER_PARAMS, approx_math=bool(activated or (deferred and deferred.approx_math))
        ),
    )(rotation.as_input(jnp.asarray(hadamard.unsigned(size))), *first_order_only("A quantised matmul", arrays))
