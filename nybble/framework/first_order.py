"""Refuses higher derivatives of the operations that cannot give them.

An operation's `custom_vjp` passes first derivatives straight through its rounding. For a second derivative, JAX would
differentiate the two passes themselves, where the derivative of rounding is zero and a kernel has none.
"""

import functools
from typing import NoReturn

import jax


def first_order_only[T](operation: str, arrays: T) -> T:
    """Returns `arrays` unchanged, and raises if JAX differentiates them. Call it within a `custom_vjp`'s passes."""
    return jax.tree.map(functools.partial(_identity, operation), arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _identity(operation: str, x: jax.Array) -> jax.Array:
    return x


@_identity.defjvp
def _refuse(operation: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
    raise TypeError(
        f"{operation} has only first derivatives, in reverse mode. For higher ones, use 'bf16' with "
        "backend='reference'. To treat an inner gradient as a constant, apply jax.lax.stop_gradient to its inputs."
    )
