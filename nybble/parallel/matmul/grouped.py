"""`nybble.grouped_matmul` and its gradients, on one device or on sharded arrays.

A device that holds some of the rows multiplies the part of each group that lies among them. A device that holds some of
the matrices picks out their groups' rows, and leaves zeros in the others for the sum over devices to fill.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nybble.framework.arguments import as_int32, known_values
from nybble.framework.padding import as_matrix
from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.groups import Groups
from nybble.pallas_kernels.linear import self_check
from nybble.pallas_kernels.linear.grouped.passes import GroupedPasses, choose_backend
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.quantize.job import Shard
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.axis import NO_AXIS
from nybble.parallel.matmul import check_dtypes, prepare
from nybble.parallel.matmul.layout import Dimensions, LinearOperation, assign, split_of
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
from nybble.parallel.regions import Sides, gather, spec_of
from nybble.parallel.xla_partitioner import Factors


def grouped_matmul(
    x: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    recipe: str | Recipe,
    key: jax.Array | None = None,
    *,
    backend: str = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """x[M, K] by w[G, K, N]: the first group_sizes[0] rows times w[0], the next group_sizes[1] times w[1], and so on.

    Each group is quantised as `nybble.matmul` would quantise it alone. Rows beyond the last group give zeros, whatever
    they hold. Sizes must not be negative or add up to more than M: if they are traced, so that this cannot raise, the
    first rows of the result and of each gradient are NaN.

    `out_sharding` shards the result over explicit axes. By default its rows are sharded as in x, and N as in w.
    """
    x, w, recipe = jnp.asarray(x), jnp.asarray(w), get_recipe(recipe)
    sizes = _checked_sizes(x, w, group_sizes)
    dtype, spec = jnp.result_type(x, w), result_spec(out_sharding, [spec_of(x)[0], spec_of(w)[2]])
    x, w = x.astype(dtype), w.astype(dtype)
    passes = GroupedPasses(recipe, choose_backend(recipe, x.dtype, devices.current(), backend).name)
    if not (x.size and w.size):
        return jnp.zeros((len(x), w.shape[2]), x.dtype)
    self_check.before_first_use(passes)
    seeds = Seeds.of(key, recipe, jnp.where(jnp.arange(len(x))[:, None] < jnp.sum(sizes), x, 0), None)
    operation = _GroupedMatmul(passes, Dimensions(w.shape[:1], x.shape[:1], x.shape[1:], w.shape[2:]))
    if is_sharded(x, w):
        return partitioned(operation, (x, w, sizes, seeds), spec)
    return operation.on_device(UNSPLIT, *unpartitioned(operation, (x, w, sizes, seeds)))


def _checked_sizes(x: jax.Array, w: jax.Array, group_sizes: ArrayLike) -> jax.Array:
    sizes = as_int32("group_sizes", group_sizes)
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[1] or sizes.shape != w.shape[:1]:
        shapes = f"{x.shape}, {w.shape} and {sizes.shape}"
        raise ValueError(f"grouped_matmul takes x[M, K], w[G, K, N] and group_sizes[G], not shapes {shapes}.")
    check_dtypes("grouped_matmul", x, w)
    if (known := known_values(group_sizes)) is not None and ((known < 0).any() or known.sum() > len(x)):
        raise ValueError(f"group_sizes must not be negative or add up to more than {len(x)} rows, as {known} do.")
    return gather(sizes)


@dataclasses.dataclass(frozen=True)
class _GroupedMatmul(LinearOperation[GroupedPasses]):
    """Its operands are x, w, the groups' sizes and the seeds."""

    def factors(self) -> tuple[Sequence[Factors], Factors]:
        names = self.dimensions.names
        return [names("tokens", "inputs"), names("stack", "inputs", "outputs"), (), ()], names("tokens", "outputs")

    def lay_out(self, operands: Sequence[Sides], result: Sides) -> Layout:
        """Where one axis shards both the rows and the matrices, whichever of them are smaller are gathered."""
        ((of_x, of_w, *_), of_result), dimensions, recipe = self.factors(), self.dimensions, self.passes.recipe
        x, w, y = by_factor(of_x, operands[0]), by_factor(of_w, operands[1]), by_factor(of_result, result)
        groups, rows, inputs, outputs = dimensions.sizes.values()
        if rows * (inputs + outputs) < groups * inputs * outputs:
            experts = w.get(dimensions.names("stack")[0], NO_AXIS)
            x, y = ({name: axis - experts for name, axis in each.items()} for each in (x, y))
        assignment = assign(dimensions, recipe, x, w, y)
        split, weight = split_of(dimensions, assignment, recipe, w)
        sides, summed = [assignment.sides(of_x), weight, (), ()], split.experts + split.inputs
        return Layout(functools.partial(self.on_device, split), sides, assignment.sides(of_result), summed)

    def on_device(self, split: Split, x: jax.Array, w: jax.Array, sizes: jax.Array, seeds: Seeds) -> jax.Array:
        (rows,), dtype = self.dimensions.tokens, x.dtype
        are_valid = jnp.all((sizes >= 0) & (sizes <= rows) & (jnp.cumsum(sizes) <= rows))
        sizes = jnp.where(are_valid, sizes, 0)
        if split.tokens:
            starts = jnp.cumulative_sum(sizes, include_initial=True) - split.tokens.index() * len(x)
            sizes = jnp.diff(jnp.clip(starts, 0, len(x)))
        if split.experts:
            first = jnp.sum(jnp.where(jnp.arange(len(sizes)) < split.experts.index() * len(w), sizes, 0))
            x, sizes = jnp.roll(x, -first, 0), split.experts.local_slice(sizes, 0)
            seeds = seeds.part(split.experts.index())
        arrays = *prepare(self.passes, x, w), sizes
        x, w, sizes = (vary_like(each, *arrays) for each in arrays)
        y = _matmul(self.passes, split, split.shape(w), x, w, Groups(sizes, len(x)), are_valid, seeds).astype(dtype)
        return jnp.roll(y, first, 0) if split.experts else y


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _matmul(passes: GroupedPasses, split: Split, shape: tuple[int, int], *operands: PyTree) -> jax.Array:
    return _forward(passes, split, shape, *operands, for_backward=False)[0]


def _forward(
    passes: GroupedPasses, split: Split, shape: tuple[int, int], *operands: PyTree, for_backward: bool = True
) -> tuple[jax.Array, PyTree]:
    x, w, groups, are_valid, seeds = operands
    w_backward, w_forward = split.quantize_weight(passes, w, seeds, for_backward)
    passes = passes.of(Shard(split.tokens.names, split.inputs.names))
    y, by_feature = passes.forward(x, w_forward.gather(), groups, seeds, shape[1], for_backward)
    return _flagged(vary_like(y, x), are_valid), (by_feature, w_backward, groups, are_valid, seeds)


def _backward(
    passes: GroupedPasses, split: Split, shape: tuple[int, int], saved: PyTree, dy: jax.Array
) -> tuple[jax.Array | None, ...]:
    (x, w, groups, are_valid, seeds), dy = saved, jnp.asarray(dy)  # A caller may pull back a NumPy array.
    passes = passes.of(Shard(split.tokens.names, split.outputs.names))
    dx, dw = (vary_like(each, dy) for each in passes.backward(dy, x, w.gather_again(), groups, seeds, shape[0]))
    return _flagged(dx, are_valid), _flagged(split.reduce(dw, dy.dtype), are_valid), None, None, None


def _flagged(x: jax.Array, are_valid: jax.Array) -> jax.Array:
    """Writes NaN over the first two rows of `x` unless the sizes are valid, in place and with no pass over the rest.

    XLA would turn a write of one row into a dynamic-update-slice. Where the sizes are constants, that of JAX 0.11.2
    fuses such a slice with the kernel before it, and then fails to compile the two.
    """
    matrix = as_matrix(x)
    rows = jnp.where(are_valid, len(matrix), 0) + jnp.arange(2)
    return matrix.at[rows].set(jnp.nan, mode="drop", unique_indices=True).reshape(x.shape)


_matmul.defvjp(_forward, _backward)
