"""Zero padding, which changes neither a block's scale nor the result of a matmul, and the reshapes around it."""

import math

import jax
import jax.numpy as jnp


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to_multiple(x: jax.Array, *multiples: int) -> jax.Array:
    """Pads the last `len(multiples)` axes at their ends."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    widths = [(0, round_up(size, multiple) - size) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


def as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def split_last_axis(x: jax.Array, size: int) -> jax.Array:
    """Pads and reshapes [..., n] to [..., ceil(n / size), size]."""
    x = pad_to_multiple(x, size)
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def join_last_axes(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
