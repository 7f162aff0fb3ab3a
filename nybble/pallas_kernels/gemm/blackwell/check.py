"""The check at first use of Blackwell's GEMM, in whatever variant it is launched.

The reference follows the same tile schedule, but XLA computes each tile's sum. A plain kernel, with no tensor cores and
no clusters, then hands the sums to the same epilogue. So a new epilogue needs no reference of its own here.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.types import Index
from nybble.pallas_kernels import first_use, mosaic
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm import reference
from nybble.pallas_kernels.gemm.blackwell.kernel import store_tile
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.schedule import Inputs, Tile
from nybble.pallas_kernels.gemm.tiles import WIDE_COLUMNS
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS, Block
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize import scale_tiles


def example(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    name, inputs, epilogue, out = arguments
    a, b = (_operand(x, seed) for seed, x in enumerate(inputs[:2]))
    tails, extra = first_use.made_up((inputs.tails, inputs.extra), 2)

    def spread(x: jax.Array) -> jax.Array:
        """An epilogue's integers are columns, such as the targets of a softmax."""
        return (-1 - 37 * jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)) % out.shape[-1]

    if accumulator := inputs.accumulator:  # A stack of all layers' sums would take too much memory.
        total = jax.ShapeDtypeStruct((min(accumulator.total.shape[0], 2), *accumulator.total.shape[1:]), jnp.float32)
        slot = jnp.full(1, total.shape[0] - 1, jnp.int32)
        accumulator = Accumulator(64 * first_use.made_up(total, 3), slot, jnp.zeros(1, jnp.int32))
    schedule = inputs.schedule.example(a, b, has_tails=tails is not None)
    extra = jax.tree.map(lambda x: spread(x) if jnp.issubdtype(x.dtype, jnp.integer) else x, extra)
    return name, Inputs(a, b, tails, schedule, accumulator, extra), epilogue, out


def _operand(types: Operand, seed: int) -> Operand:
    x, (codes, scales) = first_use.made_up(types, seed), jax.random.split(jax.random.key(seed))
    if x.data.dtype.itemsize == 1:
        x = dataclasses.replace(x, data=jax.random.normal(codes, x.data.shape).astype(x.data.dtype))
    if x.block_scales is not None:
        powers = jnp.exp2(jax.random.randint(scales, x.block_scales.shape, -4, 0).astype(jnp.float32))
        x = dataclasses.replace(x, block_scales=powers.astype(x.block_scales.dtype))
    if x.low_rank is not None:
        x = dataclasses.replace(x, low_rank=8 * x.low_rank)
    if x.tensor_scale is not None:
        x = dataclasses.replace(x, tensor_scale=jax.random.uniform(scales, x.tensor_scale.shape, float, 0.125, 0.5))
    return x


def multiply(name: str, inputs: Inputs, epilogue: Epilogue, out: jax.ShapeDtypeStruct) -> list[jax.Array]:
    """Returns what the main loop should. What it leaves unwritten is `first_use.unwritten`."""
    schedule, tiles = inputs.schedule, inputs.schedule.tiles
    total: Ref = inputs.accumulator and jax.new_ref(inputs.accumulator.total)
    accumulator = inputs.accumulator and inputs.accumulator._replace(total=total)
    outputs = [] if accumulator else [jax.new_ref(first_use.unwritten(x)) for x in epilogue.out_types(out)]
    given, structure = jax.tree.flatten((_sums(inputs, epilogue), inputs._replace(accumulator=accumulator), outputs))

    def kernel(*refs: Ref, staging: Ref) -> None:
        (sums, inputs, outputs), visit = jax.tree.unflatten(structure, refs), lax.axis_index("visit")
        nothing: Any = None
        block = Block(inputs, outputs, None, {"staging": staging}, lax.axis_index("warpgroup"), nothing, None)

        def read(first: int, end: int) -> jax.Array:
            own = sums.at[visit, lax.axis_index("block"), block.rows, pl.ds(first, end - first)]
            return plgpu.load(own, layout=mosaic.MATRIX, optimized=False)

        @pl.when(visit < inputs.schedule.visits())
        def _() -> None:
            store_tile(epilogue, block, out, inputs.schedule.tile(visit), read)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    plgpu.kernel(
        kernel,
        out_type=[],
        scratch_types={"staging": epilogue.allocate(out.dtype, tiles.columns, CONSUMERS)},
        grid=(schedule.most_visits, tiles.cluster),
        grid_names=("visit", "block"),
        num_threads=CONSUMERS,
        thread_name="warpgroup",
        kernel_name=f"nybble_{name}_check",
        compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, approx_math=epilogue.approx_math),
    )(*given)
    return [jax.freeze(each) for each in outputs or [total]]


def _sums(inputs: Inputs, epilogue: Epilogue) -> jax.Array:
    """Returns float32[visits, blocks of a cluster, rows, columns]: each tile's sum, before its tensor scales."""
    a, b, tails, schedule, *_ = inputs
    tiles = dataclasses.replace(schedule.tiles, panel=schedule.tiles.columns, panels=1)

    def padded(x: jax.Array) -> jax.Array:
        """A tile may reach beyond an operand."""
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, WIDE_COLUMNS), (0, tiles.step)])

    values = [padded(_values(x)) for x in (a, b)]

    def product(tile: Tile, matrices: list[jax.Array], k: Index, size: int) -> jax.Array:
        def take(x: jax.Array, rows: pl.Slice, k: Index) -> jax.Array:
            x = x.reshape(-1, *x.shape[-2:])
            return lax.dynamic_slice(x, (jnp.minimum(tile.group, len(x) - 1), rows.start, k), (1, rows.size, size))[0]

        place = schedule.locate(tile, k)
        sides = zip(
            matrices, (place.runs_of_a, epilogue.runs_of_b(place.column, tiles, 0, b.rows)), place[:2], strict=True
        )
        return reference.product(*(jnp.concatenate([take(x, rows, k) for rows in runs]) for x, runs, k in sides))

    def of_tile(visit: jax.Array) -> jax.Array:
        tile, total = schedule.tile(visit), jnp.zeros((TILE_ROWS, tiles.columns))

        def add_steps(matrices: list[jax.Array], first_k: Index, steps: Index, total: jax.Array) -> jax.Array:
            return lax.fori_loop(
                0,
                steps,
                lambda step, sum: sum + product(tile, matrices, first_k + step * tiles.step, tiles.step),
                total,
            )

        if a.low_rank is not None and b.low_rank is not None:
            total = product(tile, [padded(a.low_rank), padded(b.low_rank)], 0, a.low_rank.shape[-1])
            for scale in tile.tensor_scales(a, b):
                total /= scale
        if tails is not None:
            total = add_steps([padded(x.mT) for x in tails], 0, tile.tail_steps, total)
        return add_steps(values, tile.first_k, tile.steps - tile.tail_steps, total)

    of_cluster = jax.vmap(of_tile, None, axis_name="block", axis_size=tiles.cluster)  # type: ignore[call-overload]
    return jax.vmap(of_cluster)(jnp.arange(schedule.most_visits))


def _values(x: Operand) -> jax.Array:
    if x.block_scales is not None:
        return scale_tiles.apply(x.data, x.block_scales)
    return (x.data.mT if x.k_first else x.data).astype(jnp.bfloat16 if x.data.dtype.itemsize == 1 else x.data.dtype)
