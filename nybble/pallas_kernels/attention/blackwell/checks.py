"""The `blackwell` backend as its callers see it: each variant of either pass is checked before its first use.

A check gives the kernels and the reference made-up tensors, documents and block masks of the call's own shapes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nybble.framework.masks import PADDING, Segments
from nybble.framework.padding import pad_to_multiple
from nybble.framework.types import PyTree
from nybble.pallas_kernels.attention import reference
from nybble.pallas_kernels.attention.blackwell import backend
from nybble.pallas_kernels.attention.blackwell.backend import Prepared
from nybble.pallas_kernels.attention.call import Call, Operands, Statistics
from nybble.pallas_kernels.first_use import Check, checked, made_up

prepare = backend.prepare


def forward(call: Call, prepared: Prepared, sinks: jax.Array | None, round_weights: bool = True) -> PyTree:
    return checked(_FORWARD, call, prepared, sinks, round_weights)


def backward(call: Call, prepared: Prepared, statistics: Statistics, dout: jax.Array) -> PyTree:
    return checked(_BACKWARD, call, prepared, statistics, dout)


def _by_sequence(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Runs the reference on one sequence at a time, to bound its memory."""
    results = jax.lax.map(lambda each: function(*jax.tree.map(lambda x: x[None], each)), arguments)
    return jax.tree.map(lambda x: x[:, 0], results)


def _reference_forward(call: Call, prepared: Prepared, sinks: jax.Array | None, round_weights: bool) -> PyTree:
    out, lse = _by_sequence(lambda each: reference.forward(call, each, sinks, round_weights), prepared.operands)
    return out[..., : call.value_size], lse


def _reference_backward(call: Call, prepared: Prepared, statistics: Statistics, dout: jax.Array) -> PyTree:
    arguments = prepared.operands, statistics, pad_to_multiple(dout, prepared.operands.v.shape[3])
    dq, dk, dv = _by_sequence(functools.partial(reference.backward, call), *arguments)
    return dq[..., : call.head_size], dk[..., : call.head_size], dv[..., : call.value_size]


def _tensor(like: Any, size: int, seed: int, deviation: float = 1.0) -> jax.Array:
    """Returns heads of this `size`, in which tokens and elements differ in scale."""
    batch, length, heads, _ = like.shape
    x = made_up(jax.ShapeDtypeStruct((batch, length, heads * size), jnp.float32), seed)
    return (x * (deviation / jnp.std(x))).astype(like.dtype).reshape(batch, length, heads, size)


def _documents(batch: int, length: int, keys: int) -> jax.Array:
    """Returns the ids of the last `length` positions: a long document, a short one, and some padding."""
    positions = jnp.arange(keys - length, keys)
    ids = (positions >= keys * 3 // 4 + jnp.arange(batch)[:, None]).astype(jnp.int32)
    return jnp.where(positions < keys - 5, ids, PADDING)


def _made_up_operands(call: Call, types: Operands) -> Prepared:
    """Returns operands that hold what both the kernels and the reference read. Logits have a deviation of about 1."""
    q = _tensor(types.q, call.head_size, 0, call.head_size**-0.5 / call.scale)
    k, v = _tensor(types.k, call.head_size, 1), _tensor(types.v, call.value_size, 2)
    segments = types.segments and Segments(*(_documents(len(x), x.shape[1], k.shape[1]) for x in (q, k)))
    mask = None if types.block_mask is None else jax.random.bernoulli(jax.random.key(3), 0.8, types.block_mask.shape)
    given = Operands(q, k, v, None, segments, mask)
    widened = given.widened(types.q.shape[3], types.v.shape[3])
    return backend.prepare(call, given)._replace(operands=reference.prepare(call, widened))


def _forward_example(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    call, types, sinks, round_weights = arguments
    sinks = sinks and jnp.linspace(4.0, -1.0, sinks.shape[0])
    return call, _made_up_operands(call, types.operands), sinks, round_weights


def _backward_example(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    call, types, _, dout = arguments
    prepared, dout = _made_up_operands(call, types.operands), _tensor(dout, call.value_size, 4)
    out, lse = _reference_forward(call, prepared, None, False)
    # The 1 stands for a gradient of the log-sum-exp. Without it, a query with one key would leave only rounding errors.
    return call, prepared, Statistics(lse, jnp.sum(out.astype(jnp.float32) * dout, 3).mT - 1), dout


_FORWARD = Check("Blackwell's attention", backend.forward, _reference_forward, _forward_example)
_BACKWARD = Check(
    "The backward pass of Blackwell's attention", backend.backward, _reference_backward, _backward_example
)
