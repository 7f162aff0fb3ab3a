"""Checks of the arguments that users give: names to look up, and integers that JAX would narrow without warning."""

import difflib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def look_up[T](kind: str, name: str, table: Mapping[str, T]) -> T:
    """Returns `table[name]`, or raises a ValueError that lists the choices and suggests the nearest."""
    if name in table:
        return table[name]
    nearest = difflib.get_close_matches(str(name).lower(), table, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"Unknown {kind} {name!r}.{hint} The choices are {', '.join(table)}.")


_INT32 = np.iinfo(np.int32)


def known_values(x: ArrayLike | Sequence[ArrayLike]) -> np.ndarray | None:
    """Returns `x` on the host, or None if it is traced or partly held by other processes."""
    for leaf in jax.tree.leaves(x):
        if isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable):
            return None
    return np.asarray(x)


def as_int32(name: str, x: ArrayLike | Sequence[ArrayLike]) -> jax.Array:
    """Converts integers without letting one wrap around.

    A known value beyond int32 raises. A traced one cannot, so it becomes the nearest int32, which is no valid size or
    index either.
    """
    if isinstance(x, jax.Array) and x.dtype == jnp.int32:
        return x
    known = known_values(x)
    values = jnp.asarray(x) if known is None else known
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, not {values.dtype}.")
    if known is not None and (beyond := known[(known < _INT32.min) | (known > _INT32.max)]).size:
        raise ValueError(f"{name} must fit in int32, and {beyond[0]} does not.")
    array = jnp.asarray(x)
    if not jnp.can_cast(array.dtype, jnp.int32):
        array = jnp.clip(array, max(jnp.iinfo(array.dtype).min, _INT32.min), _INT32.max)
    return array.astype(jnp.int32)
