"""`nybble.matmul`: a linear layer's matmul, on one device, on sharded arrays, or split as `weights.py` says."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.linear import self_check
from nybble.pallas_kernels.linear.dense import LinearPasses, Quantization, Role
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.quantize.deferred import Activated, Deferred, Narrowed
from nybble.pallas_kernels.seeds import Amax, Seeds
from nybble.parallel.matmul.layout import Dimensions, LinearOperation, assign, split_of
from nybble.parallel.matmul.mlp_passes import UpProjection, multiply_mlp
from nybble.parallel.matmul.passes import Call, Sources, multiply
from nybble.parallel.matmul.quantized_shards import QuantizedShards
from nybble.parallel.matmul.structure import DENSE, Gated, Structure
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
from nybble.parallel.regions import Sides, mesh_of, spec_of
from nybble.parallel.xla_partitioner import Factors

BEFORE_BASIS_NAME = "weight_before_basis"
"""Tells `convert` that the next matmul with this weight is its change of basis, and no layer of the model."""

type Result = tuple[jax.Array, jax.Array | UpProjection | None]
"""The result of a matmul, and either its activation, if the GEMM's epilogue computed that, or its own source."""


class MatmulOptions(NamedTuple):
    """How one linear layer multiplies."""

    recipe: Recipe
    backend: str = "auto"
    split: Split = UNSPLIT
    structure: Structure = DENSE
    probe: jax.Array | int | None = None
    """If given, the quantisation errors of each operand are reported under this number."""
    out_sharding: OutSharding = None
    amax: Amax | None = None
    """The layer's static scales. Without them, each call measures its operands."""


class MatmulSources(NamedTuple):
    """What the forward pass may read in place of `x` and `w`, to save a pass over memory."""

    x: Deferred | UpProjection | None = None
    """The computation that gives `x`, for the quantiser to fuse."""
    master: jax.Array | Deferred | None = None
    """The float32 weight that `w` is a cast of, or the codes that it is decoded from."""
    prequantized: QuantizedShards | None = None
    """The weight's operands, if they have been quantised already."""


_NO_SOURCES = MatmulSources()


def matmul(
    x: ArrayLike,
    w: ArrayLike,
    recipe: str | Recipe,
    key: jax.Array | None = None,
    *,
    backend: str = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """x[..., K] @ w[K, N], with the operands of this matmul and of both gradients quantised as `recipe` says.

    `key` seeds stochastic rounding. Without one, the noise is seeded by the contents of the tensor being rounded.
    `out_sharding` shards the result over explicit axes. By default its tokens are sharded as in x, and N as in w.
    """
    options = MatmulOptions(get_recipe(recipe), backend, out_sharding=out_sharding)
    return split_matmul(jnp.asarray(x), jnp.asarray(w), options, key)[0]


def quantize_weight(
    passes: Quantization,
    master: jax.Array,
    dtype: DTypeLike,
    key: jax.Array,
    split: Split,
    probe: Index | None,
    amax: Amax | None = None,
) -> QuantizedShards:
    """Quantises a weight once for several matmuls, as in gradient accumulation. The recipe must have no fresh signs."""
    master = jax.lax.stop_gradient(master)
    w = passes.prepare(master.astype(dtype), Role.WEIGHT)
    source = Narrowed(master, w.dtype) if master.dtype != dtype and w.ndim == 2 and not passes.recipe.basis else w
    return split.quantize_weight(passes, source, Seeds.of(key, passes.recipe, w, probe, amax), for_backward=True)


def split_matmul(
    x: jax.Array,
    w: jax.Array,
    options: MatmulOptions,
    key: jax.Array | None = None,
    sources: MatmulSources = _NO_SOURCES,
) -> Result:
    """Computes `matmul` or, inside `shard_map`, one device's part of it.

    Returns the result and any activation that the structure fuses into the GEMM. No gradient passes through the latter.
    """
    check_operands("matmul", x, w, options.structure.shape(w, options.split))
    return general_matmul(x, w, Dimensions((), x.shape[:-1], w.shape[:1], w.shape[1:]), options, key, sources)


def general_matmul(
    x: jax.Array,
    w: jax.Array,
    dimensions: Dimensions,
    options: MatmulOptions,
    key: jax.Array | None = None,
    sources: MatmulSources = _NO_SOURCES,
) -> Result:
    """Computes `split_matmul` for operands that may have several dimensions of each kind.

    Those are flattened on each device, because a sharded array can be flattened only if its first one is the split one.
    """
    (recipe, backend, split, structure, probe, out_sharding, amax), (source, master, prequantized) = options, sources
    dtype, leading = jnp.result_type(x, w), len(dimensions.stack + dimensions.tokens)
    if not recipe.matmuls:
        x, w = x.astype(dtype), w.astype(dtype)
    passes = LinearPasses(recipe, structure.choose_backend(recipe, x.dtype, devices.current(), backend).name)
    operation = _Matmul(passes, dimensions, type(structure), dtype)
    of_weight = dict(zip(dimensions.names("stack", "inputs", "outputs"), spec_of(w), strict=True))
    outputs = [of_weight.get(name) for name in operation.factors()[1][leading:]]  # type: ignore[arg-type]
    spec = result_spec(out_sharding, [*spec_of(x)[:leading], *outputs])
    source = source if (recipe.matmuls or isinstance(source, Activated)) and not split.outputs else None
    if not (x.size and w.size) or (structure is DENSE and source is None and not (recipe.matmuls or any(split.sides))):
        return _unquantized(x, w, dimensions, spec), None
    self_check.before_first_use(passes, structure.sparse_block)

    is_quantised_as_given, seeds = recipe.matmuls and not recipe.basis, Seeds.of(key, recipe, x, probe, amax)
    is_cast = isinstance(master, jax.Array) and master.dtype != w.dtype
    reads_master = is_cast or (isinstance(master, Deferred) and not is_sharded(x, w))
    operands = x, w, jax.lax.stop_gradient(master) if is_quantised_as_given and reads_master else None, structure, seeds
    if is_sharded(x, w):
        return partitioned(operation, operands, spec)
    x, w, master, structure, seeds = unpartitioned(operation, operands)
    return operation.on_device(split, x, w, master, structure, seeds, source, prequantized)


def _unquantized(x: jax.Array, w: jax.Array, dimensions: Dimensions, spec: jax.P) -> jax.Array:
    """XLA multiplies, and partitions that by itself."""
    stack, count, mesh = tuple(range(len(dimensions.stack))), len(dimensions.inputs), mesh_of(x, w)
    contracted = tuple(range(x.ndim - count, x.ndim)), tuple(range(len(stack), len(stack) + count))
    return jax.lax.dot_general(
        x,
        w,
        (contracted, (stack, stack)),
        # A GPU would otherwise multiply float32 as TF32.
        precision=jax.lax.Precision.HIGHEST if (dtype := jnp.result_type(x, w)) == jnp.float32 else None,
        preferred_element_type=dtype,
        out_sharding=jax.NamedSharding(mesh, spec) if mesh.explicit_axes else None,
    )


@dataclasses.dataclass(frozen=True)
class _Matmul(LinearOperation[LinearPasses]):
    """Its operands are x, w, the master weight if any, the structure and the seeds."""

    kind: type[Structure]
    dtype: DTypeLike

    def factors(self) -> tuple[Sequence[Factors], Factors]:
        names = self.dimensions.names
        x, w = names("stack", "tokens", "inputs"), names("stack", "inputs", "outputs")
        if self.kind is Structure:
            return [x, w, w, (), ()], names("stack", "tokens", "outputs")
        # Gates and values can be split alike only if they are a dimension of their own.
        outputs = names("outputs")[1:] if self.kind is Gated else ()
        return [names("tokens"), w, w, (), ()], (*names("tokens"), *(outputs or [None]))

    def lay_out(self, operands: Sequence[Sides], result: Sides) -> Layout:
        (of_x, of_w, *_), of_result = self.factors()
        x, w, y = by_factor(of_x, operands[0]), by_factor(of_w, operands[1]), by_factor(of_result, result)
        splittable = {name: axis for name, axis in w.items() if name in of_x + of_result}
        assignment = assign(self.dimensions, self.passes.recipe, x, splittable, y)
        split, weight = split_of(self.dimensions, assignment, self.passes.recipe, w)
        sides = [assignment.sides(of_x), weight, weight, (), ()]

        def function(*operands: PyTree) -> Result:
            y, activation = self.on_device(split, *operands)
            return y, None if isinstance(activation, UpProjection) else activation

        return Layout(function, sides, assignment.sides(of_result), split.inputs)

    def on_device(
        self,
        split: Split,
        x: jax.Array,
        w: jax.Array,
        master: jax.Array | Deferred | None,
        structure: Structure,
        seeds: Seeds,
        source: Deferred | UpProjection | None = None,
        prequantized: QuantizedShards | None = None,
    ) -> Result:
        stacked, contracted = len(self.dimensions.stack), len(self.dimensions.inputs)

        def one_matrix(x: jax.Array, w: jax.Array, master: jax.Array | Deferred | None, seeds: Seeds) -> Result:
            outputs, x = w.shape[contracted:], jax.lax.collapse(x, x.ndim - contracted)
            w, master = jax.tree.map(lambda each: each.reshape(-1, math.prod(outputs)), (w, master))
            sources = MatmulSources(source, master, prequantized)
            y, activation = multiply_shards(self.passes, split, x, w, structure, seeds, sources)
            if self.kind is Structure:
                y = y.reshape(*y.shape[:-1], *_gathered(outputs, split))
            if y.dtype == self.dtype:
                return y, activation
            # A change of basis has widened the dtype.
            return jax.tree.map(lambda each: each.astype(self.dtype), (y, activation))

        if not stacked:
            return one_matrix(x, w, master, seeds)
        stack, count = x.shape[:stacked], math.prod(x.shape[:stacked])
        x, w, master = jax.tree.map(lambda each: jax.lax.collapse(each, 0, stacked), (x, w, master))
        places = split.experts.index() * count + jnp.arange(count)
        each_matrix = jax.vmap(lambda x, w, master, place: one_matrix(x, w, master, seeds.part(place)))
        y, _ = each_matrix(x, w, master, places)
        return y.reshape(*stack, *y.shape[1:]), None


def _gathered(outputs: tuple[int, ...], split: Split) -> tuple[int, ...]:
    """The outputs that a device computes, given those of the weight that it stores."""
    return (outputs[0] * split.storage.size, *outputs[1:]) if outputs and split.storage_side else outputs


def multiply_shards(
    passes: LinearPasses,
    split: Split,
    x: jax.Array,
    w: jax.Array,
    structure: Structure,
    seeds: Seeds,
    sources: MatmulSources = _NO_SOURCES,
) -> Result:
    """Multiplies one device's x[..., K] by its shard of the weight."""
    of_x = sources.x
    x, w = prepare(passes, x, w, of_x if isinstance(of_x, Deferred) else None)
    if isinstance(of_x, Activated) and passes.applies_chain_rule:
        x, structure = jax.lax.stop_gradient(x), dataclasses.replace(structure, activated=of_x)
    if passes.recipe.basis or (isinstance(of_x, Activated) and of_x.is_stored):
        of_x = None
    call = Call(passes, split, structure.shape(w, split), x.dtype, w.dtype)
    master = Narrowed(sources.master, w.dtype) if isinstance(sources.master, jax.Array) else sources.master
    given = x, w, structure, of_x, master
    x, w, structure, of_x, of_w = jax.tree.map(lambda each: vary_like(each, *jax.tree.leaves(given)), given)
    up, of_x = (of_x, None) if isinstance(of_x, UpProjection) else (None, of_x)
    arguments = x, w, structure, Sources(of_x, of_w, sources.prequantized), seeds
    if up and passes.bounds_gated_gradient(call.shape[0], jnp.result_type(x, w), seeds):
        return multiply_mlp((up.call, call), up.arguments, arguments[1:])
    y, activation = multiply(call, *arguments)
    is_source = structure.ends_in_activation and passes.bounds_gated_gradient(y.shape[-1], y.dtype, seeds)
    return y, UpProjection(call, arguments) if is_source else activation


def prepare(
    passes: Quantization, x: jax.Array, w: jax.Array, source: Deferred | None = None
) -> tuple[jax.Array, jax.Array]:
    """Applies any change of basis and gradient clipping. `source` is the computation that gives x."""
    w = checkpoint_name(w, BEFORE_BASIS_NAME) if passes.recipe.basis else w
    return passes.prepare(x, Role.INPUT, source), passes.prepare(w, Role.WEIGHT)


def check_operands(operation: str, x: jax.Array, w: jax.Array, shape: tuple[int, ...]) -> None:
    """Raises unless x can multiply w. `shape` is that of the matrix that `w` stands for."""
    if x.ndim < 1 or len(shape) != 2 or x.shape[-1] != shape[0]:
        raise ValueError(f"{operation} takes x[..., K] and w[K, N], not shapes {x.shape} and {shape}.")
    check_dtypes(operation, x, w)


def check_dtypes(operation: str, x: jax.Array, w: jax.Array) -> None:
    if any(array.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32) for array in (x, w)):
        raise TypeError(f"{operation} takes bfloat16, float16 or float32, not {x.dtype} and {w.dtype}.")
