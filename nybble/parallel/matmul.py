"""`nybble.matmul`: a linear layer's product and its gradients, on one device or sharded as `weights.py` says."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from nybble.framework import noise
from nybble.framework.recipes import Recipe, get_recipe
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.linear import LinearPasses, Operands, choose_backend
from nybble.pallas_kernels.operand import Operand
from nybble.parallel.regions import axes_in, gather, per_device, reshard, spec_of, vary_like
from nybble.parallel.weights import Weight

OUTPUT_NAME = "linear_output"
"""What `jax.checkpoint` policies know a linear layer's output by."""

_WHOLE = jax.P()


def matmul(
    x: ArrayLike,
    w: ArrayLike,
    recipe: str | Recipe,
    key: jax.Array | None = None,
    *,
    backend: str = "auto",
) -> jax.Array:
    """x[..., K] @ w[K, N], with the operands of this product and of both gradients quantised as `recipe` says.

    `key` seeds stochastic rounding. Without one, the noise is seeded by the contents of the tensor being rounded.
    """
    return matmul_with_operands(jnp.asarray(x), jnp.asarray(w), None, get_recipe(recipe), key, backend)


def quantize_weight(w: jax.Array, recipe: Recipe, key: jax.Array | None, backend: str) -> Operands | None:
    """`w` quantised ahead of several products, and sharded over the same mesh axes; None for recipe `bf16`."""
    if not recipe.products:
        return None
    passes = LinearPasses(recipe, choose_backend(recipe, devices.current(), backend).name)
    return Weight.of(passes, w).quantize_ahead(w, noise.seed_from_key(key))


def matmul_with_operands(
    x: jax.Array, w: jax.Array, operands: Operands | None, recipe: Recipe, key: jax.Array | None, backend: str
) -> jax.Array:
    """As `matmul`, using the `operands` of `quantize_weight` if given. The gradient still goes to `w`."""
    _check(x, w)
    chosen = choose_backend(recipe, devices.current(), backend)
    if not recipe.products or not (x.size and w.size):
        # A GPU would otherwise multiply float32 as TF32.
        precision = lax.Precision.HIGHEST if jnp.result_type(x, w) == jnp.float32 else None
        return jnp.dot(x, gather(w), precision=precision)
    passes = LinearPasses(recipe, chosen.name, axes_in(*spec_of(x)))
    call = _Call(Weight.of(passes, w, x), spec_of(x), x.dtype)
    return _product(call, vary_like(x, w), vary_like(w, x), operands, noise.seed_from_key(key))


def _check(x: jax.Array, w: jax.Array) -> None:
    if x.ndim < 1 or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise ValueError(f"matmul takes x[..., K] and w[K, N], not shapes {x.shape} and {w.shape}.")
    check_dtypes("matmul", x, w)
    if spec_of(x)[-1] is not None:
        raise ValueError(f"matmul cannot contract a sharded axis, but x is sharded as {spec_of(x)}.")


def check_dtypes(operation: str, x: jax.Array, w: jax.Array) -> None:
    if any(array.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32) for array in (x, w)):
        raise TypeError(f"{operation} takes bfloat16, float16 or float32, not {x.dtype} and {w.dtype}.")


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that is static about one product."""

    weight: Weight[LinearPasses]
    x_spec: PartitionSpec
    x_dtype: DTypeLike

    @property
    def saved_spec(self) -> PartitionSpec:
        """Each device's quantised x is opaque, so the pieces are stacked along a new first axis."""
        return jax.P(self.weight.passes.token_axes or None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(call: _Call, x: jax.Array, w: jax.Array, operands: Operands | None, seed: jax.Array | None) -> jax.Array:
    return _forward(call, x, w, operands, seed, for_backward=False)[0]


def _forward(
    call: _Call,
    x: jax.Array,
    w: jax.Array,
    operands: Operands | None,
    seed: jax.Array | None,
    for_backward: bool = True,
) -> tuple[jax.Array, Any]:
    weight = call.weight

    def local(x: jax.Array, w: Operand, seed: jax.Array | None) -> tuple[jax.Array, Operand | None]:
        width, dtype = weight.shape[1], jnp.result_type(call.x_dtype, weight.dtype)
        y, saved = weight.passes.forward(as_matrix(x), w, seed, width, dtype, for_backward)
        return y.reshape(*x.shape[:-1], width), jax.tree.map(lambda leaf: leaf[None], saved)

    w_forward, w_backward = operands or weight.quantize(w, seed, for_backward)
    region = per_device(local, weight.mesh, (call.x_spec, _WHOLE, _WHOLE), (call.x_spec, call.saved_spec))
    y, x_backward = region(x, jax.tree.map(gather, w_forward), seed)
    return vary_like(y, x), (x_backward, w_backward, seed)


def _backward(call: _Call, saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array, None, None]:
    weight = call.weight

    def local(dy: jax.Array, x: Operand, w: Operand, seed: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        x, width = jax.tree.map(lambda leaf: leaf[0], x), weight.shape[0]
        dx, dw = weight.passes.backward(as_matrix(dy), x, w, seed, width, (call.x_dtype, weight.partial_dtype))
        return dx.reshape(*dy.shape[:-1], width), weight.reduce(dw)

    x, w, seed = saved
    in_specs = (call.x_spec, call.saved_spec, _WHOLE, _WHOLE)
    region = per_device(local, weight.mesh, in_specs, (call.x_spec, weight.reduced_spec))
    dx, dw = region(dy, x, jax.tree.map(gather, w), seed)
    return vary_like(dx, dy), vary_like(reshard(dw, weight.spec), dy), None, None


_product.defvjp(_forward, _backward)


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
