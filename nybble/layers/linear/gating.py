"""A gated activation between two linear layers, in the form that lets their kernels apply it."""

import functools

import jax

from nybble.framework.activations import Activation, GatedActivation
from nybble.framework.padding import as_matrix
from nybble.layers.linear import Linear
from nybble.layers.linear.epilogues import can_replace_cublas
from nybble.layers.norm import Branch, Input
from nybble.pallas_kernels.quantize.deferred import Activated
from nybble.parallel.regions import is_on_one_device


def gated_input(layer: object, activation: GatedActivation, *parts: jax.Array, known: jax.Array | None = None) -> Input:
    """Returns the activation of the `parts`, as the input of `layer`. They are as in an `Activated`.

    The backward pass keeps only the parts, and the dgrad of a plain `Linear` goes on through the activation. A GEMM may
    have made that `known` already. If not, the layer's quantiser computes it from two parts. From one, XLA does,
    since it can add an adapter in the same pass.
    """
    if known is None:
        value = jax.checkpoint(lambda *parts: Activated(parts, activation).value())(*parts)
    else:
        value = computed_by_gemm(activation, *parts, known)
    is_alike = value.size > 0 and parts[0].dtype == parts[-1].dtype
    if not (type(layer) is Linear and is_alike and is_on_one_device(*parts, layer.kernel[...])):
        return value
    if not (layer.active_recipe.matmuls or (known is not None and can_replace_cublas(layer, value))):
        return value
    return Branch(value, Activated(tuple(map(as_matrix, parts)), activation, is_stored=len(parts) == 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def computed_by_gemm(activation: Activation, hidden: jax.Array, known: jax.Array) -> jax.Array:
    """Returns the activation of `hidden`, which an epilogue has made `known`, with the gradient of the function."""
    return known


computed_by_gemm.defvjp(
    lambda activation, hidden, known: (known, hidden),
    lambda activation, hidden, gradient: (*jax.vjp(activation, hidden)[1](gradient), None),
)
