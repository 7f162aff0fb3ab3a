"""`nybble.matmul`: a linear layer's matmul and its gradients, on one device or split as `weights.py` says.

Tensor parallelism always comes with sequence parallelism: x is [batch, seq, K], and between the matmuls each device
holds a slice of seq. Tokens are all-gathered once quantised: x for the forward pass and again for the weight's
gradient, and dy for both gradients.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.linear import self_check
from nybble.pallas_kernels.linear.dense import LinearPasses, Quantization, Role, unquantized_matmul
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.quantize.deferred import Chained, Deferred, Narrowed
from nybble.pallas_kernels.quantize.job import Shard
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.axis import Axis
from nybble.parallel.quantized_shards import QuantizedShards, as_matrix, quantize_shards
from nybble.parallel.regions import gather, mesh_of, per_device, reshard, spec_of
from nybble.parallel.structure import DENSE, Structure
from nybble.parallel.weights import UNSPLIT, Split

OUTPUT_NAME = "linear_output"
"""The name by which `jax.checkpoint` policies know a linear layer's output."""


type _Result = tuple[jax.Array, jax.Array | None]
"""The result of a matmul, and its activation if the GEMM's epilogue computed one."""


class MatmulOptions(NamedTuple):
    """How one linear layer multiplies."""

    recipe: Recipe
    backend: str = "auto"
    split: Split = UNSPLIT
    structure: Structure = DENSE
    probe: jax.Array | int | None = None
    """If given, the quantisation errors of each operand are reported under this number."""


class MatmulSources(NamedTuple):
    """What the forward pass may read in place of `x` and `w`, to save a pass over memory."""

    x: Deferred | None = None
    """The computation that gives `x`, for the quantiser to fuse."""
    master: jax.Array | None = None
    """The float32 weight that `w` is a cast of."""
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
) -> jax.Array:
    """x[..., K] @ w[K, N], with the operands of this matmul and of both gradients quantised as `recipe` says.

    `key` seeds stochastic rounding. Without one, the noise is seeded by the contents of the tensor being rounded.
    """
    return split_matmul(jnp.asarray(x), jnp.asarray(w), MatmulOptions(get_recipe(recipe), backend), key)[0]


def quantize_weight(
    passes: Quantization, w: jax.Array, key: jax.Array, split: Split, probe: Index | None
) -> QuantizedShards:
    """Quantises a weight once for several matmuls, as in gradient accumulation. The recipe must have no fresh signs."""
    w = passes.prepare(jax.lax.stop_gradient(w), Role.WEIGHT)
    return split.quantize_weight(passes, w, Seeds.of(key, passes.recipe, w, probe), for_backward=True)


def split_matmul(
    x: jax.Array,
    w: jax.Array,
    options: MatmulOptions,
    key: jax.Array | None = None,
    sources: MatmulSources = _NO_SOURCES,
) -> _Result:
    """Computes `matmul` or, inside `shard_map`, one device's part of it.

    Returns the result and any activation that the structure fuses into the GEMM. No gradient passes through the latter.
    """
    (recipe, backend, split, structure, probe), (source, master, prequantized) = options, sources
    check_operands("matmul", x, w, structure.shape(w, split))
    if not recipe.matmuls:
        x, w = (each.astype(jnp.result_type(x, w)) for each in (x, w))
    passes = LinearPasses(recipe, structure.choose_backend(recipe, x.dtype, devices.current(), backend).name)
    if not (x.size and w.size) or (structure is DENSE and not (recipe.matmuls or any(split.sides))):
        return unquantized_matmul(x, gather(w)), None
    self_check.before_first_use(passes, structure.sparse_block)

    mesh, is_quantised_as_given = mesh_of(x, w), recipe.matmuls and not recipe.basis
    master = master if is_quantised_as_given and master is not None and master.dtype != w.dtype else None
    source = source if is_quantised_as_given and not (split.outputs or mesh.explicit_axes) else None

    def local(x: jax.Array, w: jax.Array, master: jax.Array | None, structure: Structure, seeds: Seeds) -> _Result:
        x, w = passes.prepare(x, Role.INPUT), passes.prepare(w, Role.WEIGHT)
        call, narrowed = _Call(passes, split, structure.shape(w, split), x.dtype, w.dtype), None
        if master is not None:
            narrowed = Narrowed(master, w.dtype)
        given = x, w, structure, source, narrowed
        x, w, structure, of_x, of_w = jax.tree.map(lambda each: vary_like(each, *jax.tree.leaves(given)), given)
        return _matmul(call, x, w, structure, _Sources(of_x, of_w, prequantized), seeds)

    if mesh.explicit_axes:
        split = Split.from_types(mesh, x, w, recipe)
        w, master = jax.tree.map(lambda each: reshard(each, split.spec(each.ndim), mesh), (w, master))
    specs = spec_of(x), *[split.spec(w.ndim)] * 2, jax.P(), jax.P()
    region = per_device(local, mesh, specs, spec_of(x), is_typed=True)
    results = region(x, w, jax.lax.stop_gradient(master), structure, Seeds.of(key, recipe, x, probe))
    # A change of basis may have widened the dtype.
    return jax.tree.map(lambda each: each.astype(jnp.result_type(x, w)), results)


def check_operands(operation: str, x: jax.Array, w: jax.Array, shape: tuple[int, ...]) -> None:
    """Raises unless x can multiply w. `shape` is that of the matrix that `w` stands for."""
    if x.ndim < 1 or len(shape) != 2 or x.shape[-1] != shape[0]:
        raise ValueError(f"{operation} takes x[..., K] and w[K, N], not shapes {x.shape} and {shape}.")
    check_dtypes(operation, x, w)
    if spec_of(x)[-1] is not None:
        raise ValueError(f"{operation} cannot contract a sharded axis, but x is sharded as {spec_of(x)}.")


def check_dtypes(operation: str, x: jax.Array, w: jax.Array) -> None:
    if any(array.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32) for array in (x, w)):
        raise TypeError(f"{operation} takes bfloat16, float16 or float32, not {x.dtype} and {w.dtype}.")


class _Sources(NamedTuple):
    """What the forward pass may read in place of its arguments."""

    x: Deferred | None
    w: Deferred | None
    prequantized: QuantizedShards | None


@dataclasses.dataclass(frozen=True)
class _Call:
    """The static description of one matmul."""

    passes: LinearPasses
    split: Split
    shape: tuple[int, int]
    x_dtype: DTypeLike
    w_dtype: DTypeLike

    def quantize(
        self,
        x: jax.Array | Deferred,
        role: Role,
        seeds: Seeds,
        wanted: tuple[bool, bool],
        features: Axis,
        gather_axis: Axis,
    ) -> QuantizedShards:
        passes = self.passes.of(Shard(self.split.tokens.names, features.names))
        return quantize_shards(passes, x, role, seeds, wanted, gather_axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(call: _Call, x: jax.Array, w: jax.Array, structure: Structure, sources: _Sources, seeds: Seeds) -> _Result:
    return _forward(call, x, w, structure, sources, seeds, for_backward=False)[0]


def _forward(
    call: _Call,
    x: jax.Array,
    w: jax.Array,
    structure: Structure,
    sources: _Sources,
    seeds: Seeds,
    for_backward: bool = True,
) -> tuple[_Result, PyTree]:
    split, dtype, tokens = (
        call.split,
        jnp.result_type(call.x_dtype, call.w_dtype),
        _gathered_shape(x, call.split.outputs),
    )
    weight = sources.w or w
    w_backward, w_forward = sources.prequantized or structure.quantize_weight(
        call.passes, weight, split, seeds, for_backward
    )
    wanted = True, for_backward
    by_token, by_feature = call.quantize(sources.x or x, Role.INPUT, seeds, wanted, split.inputs, split.outputs)
    *found, derivatives = structure.fprop(
        call.passes, by_token.gather(), w_forward.gather(), (math.prod(tokens), call.shape[1]), dtype
    )
    y, activation = jax.tree.map(lambda each: vary_like(each.reshape(*tokens, each.shape[1]), x), found)
    saved = by_feature, w_backward, checkpoint_name(derivatives, OUTPUT_NAME), structure, seeds
    return (split.inputs.reduce_scatter(y, -2), activation), saved


def _backward(call: _Call, saved: PyTree, cotangents: _Result) -> tuple[jax.Array, jax.Array, None, None, None]:
    (x, w, derivatives, structure, seeds), split, passes, (dy, _) = saved, call.split, call.passes, cotangents

    def quantize(dy: jax.Array | Chained, wanted: tuple[bool, bool]) -> QuantizedShards:
        return call.quantize(dy, Role.GRADIENT, seeds, wanted, split.outputs, split.inputs)

    if derivatives is not None:
        by_token, by_feature = quantize(Chained(as_matrix(dy), derivatives), (True, True))
    elif (for_wgrad := structure.gradient_for_wgrad(dy, split, seeds.seed)) is dy:
        by_token, by_feature = quantize(dy, (True, True))
    else:
        by_token, by_feature = quantize(dy, (True, False))[0], quantize(for_wgrad, (False, True))[1]
    tokens = _gathered_shape(dy, split.inputs)
    dx = structure.dgrad(passes, by_token.gather(), w.gather_again(), (math.prod(tokens), call.shape[0]), call.x_dtype)
    dw = structure.wgrad(passes, x.gather_again(), by_feature.gather(), call.shape, split.partial_dtype(call.w_dtype))
    dx, dw = split.outputs.reduce_scatter(dx.reshape(*tokens, call.shape[0]), -2), split.reduce(dw, call.w_dtype)
    return vary_like(dx, dy), vary_like(dw, dy), None, None, None


_matmul.defvjp(_forward, _backward)


def _gathered_shape(x: jax.Array, axis: Axis) -> tuple[int, ...]:
    """Returns the leading axes of `x` once its tokens have been all-gathered over `axis`."""
    return (*x.shape[:-2], x.shape[-2] * axis.size) if axis else x.shape[:-1]
