"""`nybble.grouped_matmul` and its gradients. The rows are one device's; sharded weights are gathered."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nybble.framework.arguments import as_int32, known_values
from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.groups import Groups
from nybble.pallas_kernels.linear import self_check
from nybble.pallas_kernels.linear.dense import Role
from nybble.pallas_kernels.linear.grouped.passes import GroupedPasses, choose_backend
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.matmul import check_dtypes
from nybble.parallel.quantized_shards import as_matrix
from nybble.parallel.regions import axes_in, gather, mesh_of, per_device, spec_of


def grouped_matmul(
    x: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    recipe: str | Recipe,
    key: jax.Array | None = None,
    *,
    backend: str = "auto",
) -> jax.Array:
    """x[M, K] by w[G, K, N]: the first group_sizes[0] rows times w[0], the next group_sizes[1] times w[1], and so on.

    Each group is quantised as `nybble.matmul` would quantise it alone. Rows beyond the last group give zeros, whatever
    they hold. Sizes must not be negative or add up to more than M: if they are traced, so that this cannot raise, the
    first rows of the result and of each gradient are NaN.
    """
    x, w, recipe = jnp.asarray(x), jnp.asarray(w), get_recipe(recipe)
    sizes = _checked_sizes(x, w, group_sizes)
    dtype = jnp.result_type(x, w)
    x, w = x.astype(dtype), w.astype(dtype)
    passes = GroupedPasses(recipe, choose_backend(recipe, x.dtype, devices.current(), backend).name)
    if not (x.size and w.size):
        return jnp.zeros((len(x), w.shape[2]), x.dtype)
    self_check.before_first_use(passes)
    x, w, sizes = (vary_like(each, x, w, sizes) for each in (x, gather(w), sizes))
    seeds = Seeds.of(key, recipe, jnp.where(jnp.arange(len(x))[:, None] < jnp.sum(sizes), x, 0), None)
    x, w = passes.prepare(x, Role.INPUT), passes.prepare(w, Role.WEIGHT)
    return _matmul(passes, w.shape[1], x, w, sizes, seeds).astype(dtype)


def _checked_sizes(x: jax.Array, w: jax.Array, group_sizes: ArrayLike) -> jax.Array:
    sizes = as_int32("group_sizes", group_sizes)
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[1] or sizes.shape != w.shape[:1]:
        shapes = f"{x.shape}, {w.shape} and {sizes.shape}"
        raise ValueError(f"grouped_matmul takes x[M, K], w[G, K, N] and group_sizes[G], not shapes {shapes}.")
    check_dtypes("grouped_matmul", x, w)
    if axes_in(*spec_of(x)):
        raise ValueError(f"Groups cannot span devices, but x is sharded as {spec_of(x)}. Call this inside shard_map.")
    if (known := known_values(group_sizes)) is not None and ((known < 0).any() or known.sum() > len(x)):
        raise ValueError(f"group_sizes must not be negative or add up to more than {len(x)} rows, as {known} do.")
    return gather(sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(passes: GroupedPasses, width: int, x: jax.Array, w: jax.Array, sizes: jax.Array, seeds: Seeds) -> jax.Array:
    return _forward(passes, width, x, w, sizes, seeds, for_backward=False)[0]


def _forward(
    passes: GroupedPasses,
    _: int,
    x: jax.Array,
    w: jax.Array,
    sizes: jax.Array,
    seeds: Seeds,
    for_backward: bool = True,
) -> tuple[jax.Array, PyTree]:
    def local(x: jax.Array, w: jax.Array, groups: Groups, seeds: Seeds) -> PyTree:
        w_backward, w_forward = passes.quantize(w, Role.WEIGHT, seeds, (for_backward, True))
        assert w_forward is not None
        return *passes.forward(x, w_forward, groups, seeds, w.shape[2], for_backward), w_backward

    are_valid = jnp.all((sizes >= 0) & (sizes <= len(x)) & (jnp.cumsum(sizes) <= len(x)))
    groups = Groups(jnp.where(are_valid, sizes, 0), len(x))
    y, *operands = per_device(local, mesh_of(x, w), jax.P(), jax.P())(x, w, groups, seeds)
    return _flagged(vary_like(y, x), are_valid), ((*operands, groups, seeds), are_valid)


def _backward(
    passes: GroupedPasses, width: int, saved: PyTree, dy: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    (arguments, are_valid), dy = saved, jnp.asarray(dy)  # A caller may pull back a NumPy array.
    dx, dw = per_device(functools.partial(passes.backward, width=width), mesh_of(dy), jax.P(), jax.P())(dy, *arguments)
    return _flagged(vary_like(dx, dy), are_valid), _flagged(vary_like(dw, dy), are_valid), None, None


def _flagged(x: jax.Array, are_valid: jax.Array) -> jax.Array:
    """Writes NaN over the first two rows of `x` unless the sizes are valid, in place and with no pass over the rest.

    XLA would turn a write of one row into a dynamic-update-slice. Where the sizes are constants, that of JAX 0.11.2
    fuses such a slice with the kernel before it, and then fails to compile the two.
    """
    matrix = as_matrix(x)
    rows = jnp.where(are_valid, len(matrix), 0) + jnp.arange(2)
    return matrix.at[rows].set(jnp.nan, mode="drop", unique_indices=True).reshape(x.shape)


_matmul.defvjp(_forward, _backward)
