"""What a recipe does to x and w ahead of all three products, and so to their gradients after them."""

import functools

import jax
import jax.numpy as jnp

from nybble.framework import floats, hadamard
from nybble.framework.encoding import is_inside
from nybble.framework.formats import Format, Scaling
from nybble.framework.recipes import Recipe


def prepare_input(x: jax.Array, recipe: Recipe) -> jax.Array:
    """x[..., K], with K padded to a multiple of any basis."""
    return _prepare(x, recipe, 0, -1)


def prepare_weight(w: jax.Array, recipe: Recipe) -> jax.Array:
    """Likewise w[..., K, N]."""
    return _prepare(w, recipe, 1, -2)


def _prepare(x: jax.Array, recipe: Recipe, operand: int, axis: int) -> jax.Array:
    if recipe.basis:
        x = hadamard.change_basis(x, recipe.basis, axis)
    if recipe.fprop is None or (format := recipe.fprop[operand].format).scaling is not Scaling.E8M0_DEVIATION:
        return x
    return _without_gradient_where_clipped(floats.as_stored(x), format, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _without_gradient_where_clipped(x: jax.Array, format: Format, axis: int) -> jax.Array:
    return x


@_without_gradient_where_clipped.defjvp
def _(format: Format, axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    return x, jnp.where(is_inside(x.swapaxes(axis, -1), format).swapaxes(axis, -1), tangent, 0)
