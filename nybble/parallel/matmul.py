"""`nybble.matmul`: a linear layer's product and its gradients, whole or split as `weights.py` says.

Under tensor parallelism x is [batch, seq, K], and tokens are shared out along seq. They are gathered quantised: x for
the forward pass and again for the weight's gradient, and dy for both gradients.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from nybble.framework import noise
from nybble.framework.recipes import Recipe, get_recipe
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.linear import LinearPasses, Role, choose_backend, unquantized_product
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.job import Shard
from nybble.parallel.axis import Axis
from nybble.parallel.regions import gather, mesh_of, per_device, reshard, spec_of, vary_like
from nybble.parallel.shares import Shares, quantize_shares
from nybble.parallel.weights import UNSPLIT, Split

OUTPUT_NAME = "linear_output"
"""What `jax.checkpoint` policies know a linear layer's output by."""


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
    return split_matmul(jnp.asarray(x), jnp.asarray(w), get_recipe(recipe), key, backend)


def quantize_weight(w: jax.Array, recipe: Recipe, key: jax.Array | None, backend: str, split: Split) -> Shares:
    """Ahead of several products."""
    passes = LinearPasses(recipe, choose_backend(recipe, devices.current(), backend).name)
    return split.quantize_weight(passes, jax.lax.stop_gradient(w), noise.seed_from_key(key), for_backward=True)


def split_matmul(
    x: jax.Array,
    w: jax.Array,
    recipe: Recipe,
    key: jax.Array | None,
    backend: str,
    split: Split = UNSPLIT,
    ahead: Shares | None = None,
) -> jax.Array:
    """As `matmul`, or inside `shard_map` one device's part of it. With weights quantised `ahead`, `w` is not read."""
    _check(x, w, split)
    passes = LinearPasses(recipe, choose_backend(recipe, devices.current(), backend).name)
    if not (recipe.products or any(split.sides)) or not (x.size and w.size):
        return unquantized_product(x, gather(w))

    def local(x: jax.Array, w: jax.Array, seed: jax.Array | None) -> jax.Array:
        call = _Call(passes, split, split.shape(w), x.dtype, w.dtype)
        return _product(call, vary_like(x, w), vary_like(w, x), ahead, seed)

    if (mesh := mesh_of(x, w)).explicit_axes:
        split = Split.from_types(mesh, x, w, recipe)
        w = reshard(w, split.spec(2), mesh)
    region = per_device(local, mesh, (spec_of(x), split.spec(2), jax.P()), spec_of(x), is_typed=True)
    return region(x, w, noise.seed_from_key(key))


def _check(x: jax.Array, w: jax.Array, split: Split) -> None:
    if x.ndim < 1 or w.ndim != 2 or x.shape[-1] != split.shape(w)[0]:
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

    passes: LinearPasses
    split: Split
    shape: tuple[int, int]
    x_dtype: DTypeLike
    w_dtype: DTypeLike

    def quantize(self, x: jax.Array, role: Role, seed: Any, by_feature: bool, features: Axis, pooled: Axis) -> Shares:
        passes = self.passes.of(Shard(self.split.tokens.names, features.names))
        return quantize_shares(passes, x, role, seed, (True, by_feature), pooled)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(call: _Call, x: jax.Array, w: jax.Array, ahead: Shares | None, seed: jax.Array | None) -> jax.Array:
    return _forward(call, x, w, ahead, seed, for_backward=False)[0]


def _forward(
    call: _Call, x: jax.Array, w: jax.Array, ahead: Shares | None, seed: jax.Array | None, for_backward: bool = True
) -> tuple[jax.Array, Any]:
    split, dtype = call.split, jnp.result_type(call.x_dtype, call.w_dtype)
    w_backward, w_forward = ahead or split.quantize_weight(call.passes, w, seed, for_backward)
    by_token, by_feature = call.quantize(x, Role.INPUT, seed, for_backward, split.inputs, split.outputs)
    y = _by_tokens(call.passes, by_token.gather(), w_forward.gather(), _pooled(x, split.outputs), call.shape[1], dtype)
    return vary_like(split.inputs.scatter_sum(y, -2), x), (by_feature, w_backward, seed)


def _backward(call: _Call, saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array, None, None]:
    (x, w, seed), split, passes = saved, call.split, call.passes
    by_token, by_feature = call.quantize(dy, Role.GRADIENT, seed, True, split.outputs, split.inputs)
    dx = _by_tokens(passes, by_token.gather(), w.gather_again(), _pooled(dy, split.inputs), call.shape[0], call.x_dtype)
    dw = passes.multiply(x.gather_again(), by_feature.gather(), call.shape, split.partial_dtype(call.w_dtype))
    return vary_like(split.outputs.scatter_sum(dx, -2), dy), vary_like(split.reduce(dw, call.w_dtype), dy), None, None


_product.defvjp(_forward, _backward)


def _pooled(x: jax.Array, axis: Axis) -> tuple[int, ...]:
    """The leading axes of `x`, once the devices of `axis` have pooled their tokens."""
    return (*x.shape[:-2], x.shape[-2] * axis.size) if axis else x.shape[:-1]


def _by_tokens(
    passes: LinearPasses, a: Operand, b: Operand, tokens: tuple[int, ...], width: int, dtype: DTypeLike
) -> jax.Array:
    return passes.multiply(a, b, (math.prod(tokens), width), dtype).reshape(*tokens, width)
