"""A gated activation between two linear layers, in the form that lets their kernels apply it."""

import functools

import jax

from nybble.framework.activations import Activation, GatedActivation
from nybble.layers.linear import Linear
from nybble.layers.norm import Branch, Input
from nybble.pallas_kernels.quantize.deferred import Activated
from nybble.parallel.quantized_shards import as_matrix
from nybble.parallel.regions import is_on_one_device


def gated_input(layer: object, activation: GatedActivation, *parts: jax.Array, known: jax.Array | None = None) -> Input:
    """Returns the activation of the `parts`, as the input of `layer`. They are as in an `Activated`.

    A quantised `Linear` computes it as it quantises, unless it is `known` already, and its dgrad goes on through it.
    Either way, the backward pass keeps only the parts.
    """
    if known is None:
        value = jax.checkpoint(lambda *parts: Activated(parts, activation).value())(*parts)
    else:
        value = computed_by_gemm(activation, *parts, known)
    if type(layer) is not Linear or not value.size or not is_on_one_device(*parts):
        return value
    return Branch(value, Activated(tuple(map(as_matrix, parts)), activation, is_stored=known is not None))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def computed_by_gemm(activation: Activation, hidden: jax.Array, known: jax.Array) -> jax.Array:
    """Returns the activation of `hidden`, which an epilogue has made `known`, with the gradient of the function."""
    return known


computed_by_gemm.defvjp(
    lambda activation, hidden, known: (known, hidden),
    lambda activation, hidden, gradient: (*jax.vjp(activation, hidden)[1](gradient), None),
)
