"""An MLP's two matmuls under one gradient, so that the second one's dgrad can quantise the first one's gradient.

Between two separate matmuls that gradient would have to be stored in 16 bits, and read again by the quantiser.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from nybble.framework.types import PyTree
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.matmul.passes import (
    OUTPUT_NAME,
    Call,
    Result,
    Sources,
    backward,
    dgrad_operands,
    forward,
    gathered_shape,
    quantize_gradient,
    wgrad,
)
from nybble.parallel.matmul.quantized_shards import OperandShard
from nybble.parallel.matmul.structure import Structure


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UpProjection:
    """A matmul that ends in an activation, as the source of the next one's input.

    If the next one can, it runs both with `multiply_mlp`. Nothing then uses the first call's result, and it is dropped.
    """

    call: Call = dataclasses.field(metadata={"static": True})
    arguments: tuple[jax.Array, jax.Array, Structure, Sources, Seeds]

    dtype = jnp.bfloat16


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply_mlp(calls: tuple[Call, Call], up: PyTree, down: PyTree) -> Result:
    """`up` has the arguments of `multiply`, and `down` has all but its x."""
    return _forward(calls, up, down, for_backward=False)[0]


def _forward(calls: tuple[Call, Call], up: PyTree, down: PyTree, for_backward: bool = True) -> tuple[Result, PyTree]:
    run = functools.partial(forward, for_backward=for_backward)
    (activation, _), of_up = run(calls[0], *up)
    result, of_down = run(calls[1], checkpoint_name(activation, OUTPUT_NAME), *down)
    return result, (of_up, of_down)


def _backward(calls: tuple[Call, Call], saved: PyTree, cotangents: Result) -> tuple[PyTree, PyTree]:
    (up, down), (dy, _) = saved, cotangents
    by_token, by_feature = quantize_gradient(calls[1], down, dy)
    left, right = dgrad_operands(calls[1], down, by_token)
    hidden = down.structure.dgrad_through_activation(calls[1].passes, left, right, up.derivatives, calls[1].shape[0])
    of_down = wgrad(calls[1], down, by_feature, left.low_rank)
    tokens = gathered_shape(dy, calls[1].split.scatters_tokens)
    of_up = backward(calls[0], up, (OperandShard(hidden[0]), OperandShard(hidden[1])), tokens)
    return jax.tree.map(lambda each: vary_like(each, dy), ((*of_up, None, None), (*of_down, None, None)))


multiply_mlp.defvjp(_forward, _backward)
