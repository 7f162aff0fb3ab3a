"""`nybble.block_sparse_matmul`. On sharded arrays, a device multiplies the blocks in its own part of the matrix."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nybble.framework.padding import pad_to_multiple
from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.sparsity.block_sparse import NO_BLOCK, BlockSparse
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.linear import self_check, sparse
from nybble.pallas_kernels.linear.dense import LinearPasses
from nybble.pallas_kernels.linear.sparse.pattern import Pattern
from nybble.pallas_kernels.quantize.job import Shard
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.matmul import check_operands, multiply_shards
from nybble.parallel.matmul.layout import Dimensions, LinearOperation, assign
from nybble.parallel.matmul.structure import Compact
from nybble.parallel.matmul.weights import UNSPLIT, Split
from nybble.parallel.partitioning import (
    Layout,
    OutSharding,
    by_factor,
    is_sharded,
    partitioned,
    result_spec,
    unpartitioned,
)
from nybble.parallel.regions import Sides, gather, reshard, spec_of
from nybble.parallel.xla_partitioner import Factors


def block_sparse_matmul(
    x: ArrayLike,
    w: BlockSparse,
    recipe: str | Recipe,
    key: jax.Array | None = None,
    *,
    backend: str = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """x[..., K] @ w, quantised as `nybble.matmul` would quantise it with `w.to_dense()`.

    All three matmuls compute only the kept blocks, and the gradient of `w.blocks` is zero in spare slots.
    `out_sharding` shards the result over explicit axes. By default only its tokens are sharded, as in x.
    """
    if not isinstance(w, BlockSparse):
        raise TypeError(f"block_sparse_matmul takes a BlockSparse, not {type(w).__name__}. See BlockSparse.from_dense.")
    x, w, recipe = jnp.asarray(x), w.checked(), get_recipe(recipe)
    check_operands("block_sparse_matmul", x, w.blocks, w.shape)
    tokens, blocks, dtype = spec_of(x)[:-1], w.blocks, jnp.result_type(x, w.blocks)
    spec = result_spec(out_sharding, [*tokens, None])
    if not x.size:
        return jnp.zeros((*x.shape[:-1], w.shape[1]), dtype)
    if not recipe.matmuls:
        x, blocks = x.astype(dtype), blocks.astype(dtype)
    passes = LinearPasses(recipe, sparse.choose_backend(recipe, w.block, x.dtype, devices.current(), backend).name)
    self_check.before_first_use(passes, w.block)
    if w.order is not None or x.shape[-1] % w.block:
        x = reshard(x, jax.P(*tokens))
        x = pad_to_multiple(x if w.order is None else x[..., gather(w.order)], w.block)
    dimensions = Dimensions((), x.shape[:-1], x.shape[-1:], (w.grid[1] * w.block,))
    operation = _SparseMatmul(passes, dimensions, len(blocks), w.block)
    operands = x, blocks, (w.rows, w.columns), Seeds.of(key, recipe, x, None)
    if not is_sharded(x, blocks):
        return operation.on_device(UNSPLIT, NO_AXIS, *unpartitioned(operation, operands))[..., : w.shape[1]]
    if w.shape[1] % w.block == 0:
        return partitioned(operation, operands, spec)
    return reshard(partitioned(operation, operands, jax.P(*spec[:-1]))[..., : w.shape[1]], spec)


@dataclasses.dataclass(frozen=True)
class _SparseMatmul(LinearOperation[LinearPasses]):
    """Its operands are x, the blocks, their rows and columns, and the seeds. The dimensions include any padding."""

    capacity: int
    block: int

    def factors(self) -> tuple[Sequence[Factors], Factors]:
        names = self.dimensions.names
        return [names("tokens", "inputs"), ("slots",), ("slots",), ()], names("tokens", "outputs")

    def lay_out(self, operands: Sequence[Sides], result: Sides) -> Layout:
        """Blocks that are sharded over an axis of their own stay where they are. Over any other, they are gathered."""
        (of_x, of_blocks, *_), of_result = self.factors()
        x, y = by_factor(of_x, operands[0]), by_factor(of_result, result)
        assignment = assign(self.dimensions, self.passes.recipe, x, {}, y, self.block)
        assignment.add("slots", self.capacity, by_factor(of_blocks, operands[1]))
        groups = ("tokens", "inputs", "outputs")
        tokens, inputs, outputs = (assignment.joined(self.dimensions.names(each)) for each in groups)
        slots = assignment.axes["slots"]
        split = Split(tokens, inputs + slots, outputs, sequence_parallel=False)
        sides = [assignment.sides(of_x), (slots,), (slots,), ()]
        return Layout(functools.partial(self.on_device, split, slots), sides, assignment.sides(of_result), split.inputs)

    def on_device(
        self, split: Split, slots: Axis, x: jax.Array, blocks: jax.Array, places: Sequence[jax.Array], seeds: Seeds
    ) -> jax.Array:
        (rows, columns), inputs = places, split.inputs - slots
        grid = x.shape[-1] // self.block, self.dimensions.outputs[0] // self.block // split.outputs.size
        if inputs or split.outputs:  # Another device's blocks count as spare slots here.
            rows, columns = rows - inputs.index() * grid[0], columns - split.outputs.index() * grid[1]
            is_own = (rows >= 0) & (rows < grid[0]) & (columns >= 0) & (columns < grid[1])
            rows, columns = (jnp.where(is_own, each, NO_BLOCK) for each in (rows, columns))
        structure, dtype = Compact(Pattern(rows, columns, grid, self.block)), jnp.result_type(x, blocks)
        passes = self.passes.of(Shard(split.inputs.names, split.outputs.names))  # These axes split the blocks.
        return multiply_shards(passes, split, x, blocks, structure, seeds)[0].astype(dtype)
