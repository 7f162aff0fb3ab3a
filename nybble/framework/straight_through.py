"""The change of basis and the clipped straight-through estimator that some recipes apply around all three matmuls."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import floats, hadamard
from nybble.framework.encoding import is_inside
from nybble.framework.formats import Format, Scaling
from nybble.framework.recipes import Recipe


def prepare(x: jax.Array, recipe: Recipe, operand: int) -> jax.Array:
    """Applies both to x[..., K] if `operand` is 0, or to w[..., K, N] if it is 1. K is padded to suit any basis."""
    axis = -1 - operand
    if recipe.basis:
        x = hadamard.change_basis(x.astype(working_dtype(x.dtype, recipe)), recipe.basis, axis)
    format = clipping_format(recipe, operand)
    return x if format is None else _without_gradient_where_clipped(floats.as_stored(x), format, axis)


def working_dtype(dtype: DTypeLike, *recipes: Recipe) -> DTypeLike:
    """Returns the dtype to compute in. A basis of size n can scale a value by sqrt(n), which may overflow float16."""
    return jnp.float32 if dtype == jnp.float16 and any(recipe.basis for recipe in recipes) else dtype


def clipping_format(recipe: Recipe, operand: int) -> Format | None:
    """Returns the operand's format if the elements that it clips get no gradient, and otherwise None."""
    format = recipe.fprop and recipe.fprop[operand].format
    return format if format and format.scaling is Scaling.E8M0_DEVIATION else None


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _without_gradient_where_clipped(x: jax.Array, format: Format, axis: int) -> jax.Array:
    return x


@_without_gradient_where_clipped.defjvp
def _(format: Format, axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    return x, jnp.where(is_inside(x.swapaxes(axis, -1), format).swapaxes(axis, -1), tangent, 0)
