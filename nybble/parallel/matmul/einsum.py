"""`nybble.dot_general` and `nybble.einsum`: any product of an input and a weight, as a quantised matmul."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import opt_einsum
from jax.typing import ArrayLike, DTypeLike

from nybble.framework.recipes import Recipe, get_recipe
from nybble.parallel.matmul import MatmulOptions, MatmulSources, check_dtypes, general_matmul
from nybble.parallel.matmul.layout import Dimensions
from nybble.parallel.partitioning import OutSharding, result_spec

type Labels = tuple[str, str, str]
"""A letter for each dimension of two operands and of their product, as in an einsum."""


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: str | Recipe,
    key: jax.Array | None = None,
    backend: str = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """`jax.lax.dot_general` of an input and a weight `rhs`, quantised as `nybble.matmul` would quantise them.

    Bind the recipe with `functools.partial` to give this to a library. The recipe decides the precision, so `precision`
    is ignored, and the result is cast to any `preferred_element_type`.
    """
    x, w = jnp.asarray(lhs), jnp.asarray(rhs)
    options = MatmulOptions(get_recipe(recipe), backend, out_sharding=out_sharding)
    y = contract(x, w, dot_labels(x, w, dimension_numbers), options, key)
    return y.astype(preferred_element_type or y.dtype)


def einsum(
    subscripts: str,
    x: ArrayLike,
    w: ArrayLike,
    recipe: str | Recipe,
    key: jax.Array | None = None,
    *,
    backend: str = "auto",
    out_sharding: OutSharding = None,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`jnp.einsum` of an input `x` and a weight `w`, quantised as `nybble.matmul` would quantise them.

    The last two arguments are as in `nybble.dot_general`.
    """
    x, w = jnp.asarray(x), jnp.asarray(w)
    options = MatmulOptions(get_recipe(recipe), backend, out_sharding=out_sharding)
    y = contract(x, w, einsum_labels(subscripts, x, w), options, key)
    return y.astype(preferred_element_type or y.dtype)


def einsum_labels(subscripts: str, x: jax.Array, w: jax.Array) -> Labels:
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (x, w)]
    operands, of_result, _ = opt_einsum.parser.parse_einsum_input([subscripts, *shapes])
    of_x, of_w = operands.split(",")
    if (len(of_x), len(of_w)) != (x.ndim, w.ndim):
        raise ValueError(f"The subscripts {subscripts!r} do not fit the shapes {x.shape} and {w.shape}.")
    return of_x, of_w, of_result


def dot_labels(lhs: jax.Array, rhs: jax.Array, numbers: jax.lax.DotDimensionNumbers) -> Labels:
    letters = [opt_einsum.get_symbol(index) for index in range(lhs.ndim + rhs.ndim)]
    left, right, (contracted, batch) = letters[: lhs.ndim], letters[lhs.ndim :], numbers
    for of_left, of_right in zip((*contracted[0], *batch[0]), (*contracted[1], *batch[1]), strict=True):
        if lhs.shape[of_left] != rhs.shape[of_right]:
            raise ValueError(f"The dimension numbers {numbers} do not fit the shapes {lhs.shape} and {rhs.shape}.")
        right[of_right] = left[of_left]
    free = [each for each in left + right if (each in left) != (each in right)]
    return "".join(left), "".join(right), "".join([left[index] for index in batch[0]] + free)


def contract(
    x: jax.Array,
    w: jax.Array,
    labels: Labels,
    options: MatmulOptions,
    key: jax.Array | None = None,
    master: jax.Array | None = None,
) -> jax.Array:
    """Computes the einsum with these labels. `master` is the float32 weight that `w` is a cast of, if that is known."""
    check_dtypes("A quantised product", x, w)
    of_x, of_w, of_result = labels
    sizes = dict(zip(of_x + of_w, x.shape + w.shape, strict=True))
    sizes |= {label: size for label, size in zip(of_x, x.shape, strict=True) if size != 1}
    if any(size not in (1, sizes[label]) for label, size in zip(of_x + of_w, x.shape + w.shape, strict=True)):
        raise ValueError(f"The subscripts '{of_x},{of_w}' do not fit the shapes {x.shape} and {w.shape}.")
    (x, of_x), (w, of_w) = _unbroadcast(x, of_x, sizes), _unbroadcast(w, of_w, sizes)
    in_x, in_w = dict.fromkeys(of_x), dict.fromkeys(of_w)
    stack = [each for each in in_x if each in in_w and each in of_result]
    tokens = [each for each in in_x if each not in in_w and each in of_result]
    inputs = [each for each in in_x if each in in_w and each not in of_result]
    outputs = [each for each in in_w if each not in in_x and each in of_result]
    x, w = _arranged(x, of_x, stack + tokens + inputs), _arranged(w, of_w, stack + inputs + outputs)
    # A weight that XLA must transpose anyway is cast on the way for nothing.
    sources = MatmulSources(master=master if labels[1] == "".join(stack + inputs + outputs) else None)
    of_product = stack + tokens + outputs
    if (sharding := options.out_sharding) is not None:
        spec = result_spec(sharding, [None] * len(of_result))
        spec = jax.P(*(spec[of_result.index(label)] for label in of_product))
        options = options._replace(out_sharding=spec if isinstance(sharding, jax.P) else sharding.update(spec=spec))
    dimensions = Dimensions(*(tuple(sizes[label] for label in group) for group in (stack, tokens, inputs, outputs)))
    y, _ = general_matmul(x, w, dimensions, options, key, sources)
    return y.transpose([of_product.index(label) for label in of_result])


def _unbroadcast(x: jax.Array, labels: str, sizes: dict[str, int]) -> tuple[jax.Array, str]:
    """Drops the dimensions of length one that stand for a longer one of the other operand."""
    dropped = tuple(index for index, label in enumerate(labels) if x.shape[index] != sizes[label])
    return x.squeeze(dropped), "".join(label for index, label in enumerate(labels) if index not in dropped)


def _arranged(x: jax.Array, labels: str, wanted: Sequence[str]) -> jax.Array:
    """Transposes `x`, after taking any diagonals and sums that concern it alone."""
    if len(labels) == len(wanted):
        return x.transpose([labels.index(label) for label in wanted])
    return jnp.einsum(f"{labels}->{''.join(wanted)}", x)
