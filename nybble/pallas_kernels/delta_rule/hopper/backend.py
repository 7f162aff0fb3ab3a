"""The gated delta rule on Hopper: two kernels in each pass, over the chunks that `chunked.py` describes.

`mixing.py` and `backward_qk.py` treat all chunks at once, and `recurrence.py` loops over them. The backward pass keeps
q and k, and each chunk's M, P, N and state in 16 bits. It does not need v.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework.first_order import first_order_only
from nybble.pallas_kernels.delta_rule.hopper import backward_qk, gates, recurrence
from nybble.pallas_kernels.delta_rule.hopper.gates import CHUNK
from nybble.pallas_kernels.delta_rule.hopper.mixing import mixing_and_scores
from nybble.pallas_kernels.delta_rule.hopper.recurrence import COLUMNS, Chunks
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.sharing import shared

LARGEST_HEAD = 128
"""Shared memory holds no larger keys. Larger values are cut into several heads."""

_NAME = "The gated delta rule's hopper backend"

type _Pair = tuple[jax.Array, jax.Array]


class _Saved(NamedTuple):
    chunks: Chunks
    states: jax.Array
    corrections: jax.Array


def delta_rule(
    q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array, state: jax.Array, scale: float
) -> _Pair:
    """As `reference.delta_rule`. Lengths and head sizes are padded with zeros to what the kernels take."""
    (batch, length, heads, value_size), key_size = v.shape, k.shape[3]
    parts = -(-value_size // LARGEST_HEAD)
    q, k, v, g, beta = (_padded(x, 1, CHUNK) for x in (q, k, v, g, beta))
    q, k, state = _padded(q, 3, COLUMNS), _padded(k, 3, COLUMNS), _padded(state, 2, COLUMNS)
    v, state = (_padded(x, 3, parts * COLUMNS) for x in (v, state))
    g, beta = (jnp.repeat(x, parts, 2) for x in (g, beta))
    v, state = v.reshape(*g.shape, -1), state.mT.reshape(batch, heads * parts, -1, k.shape[3])
    out, last = _rule(q, k, v, g, beta, state, scale)
    out, last = out.reshape(batch, v.shape[1], heads, -1), last.reshape(batch, heads, -1, k.shape[3]).mT
    return out[:, :length, :, :value_size], last[:, :, :key_size, :value_size]


def _padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % multiple if each == axis else 0) for each, size in enumerate(x.shape)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(6,))
def _rule(
    q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array, state: jax.Array, scale: float
) -> _Pair:
    """The states are transposed."""
    return _varying(_forward(q, k, v, g, beta, state, scale, keeps=False)[0], v)


def _rule_forward(*arguments: Any) -> tuple[_Pair, _Saved | None]:
    q, k, v, g, beta, state = first_order_only(_NAME, arguments[:-1])
    return _varying(_forward(q, k, v, g, beta, state, arguments[-1], keeps=True), v)


def _rule_backward(scale: float, saved: _Saved, cotangents: _Pair) -> tuple[jax.Array, ...]:
    return _varying(_backward(*first_order_only(_NAME, (saved, cotangents)), scale), cotangents[0])


_rule.defvjp(_rule_forward, _rule_backward)


def _varying[T](results: T, like: jax.Array) -> T:
    return jax.tree.map(lambda x: vary_like(x, like), results)


@shared
def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array, state: jax.Array, scale: float, keeps: bool
) -> tuple[_Pair, _Saved | None]:
    table = gates.tabulate(g, beta)
    chunks = Chunks(q, k, v, *mixing_and_scores(q, k, table, scale), table)
    out, last, kept = recurrence.forward(chunks, state, scale, keeps)
    return (out, last), _Saved(chunks._replace(values=None), *kept) if keeps else None


@shared
def _backward(saved: _Saved, cotangents: _Pair, scale: float) -> tuple[jax.Array, ...]:
    (chunks, states, corrections), (dout, dlast) = saved, cotangents
    dv, dfirst, dstates = recurrence.backward(chunks._replace(values=dout), dlast, scale)
    inputs = backward_qk.Inputs(chunks.q, chunks.k, dout, dv, corrections, chunks.table, states, dstates)
    dq, dk, sums = backward_qk.gradients(inputs, scale)
    return dq, dk, dv, *gates.gradients(chunks.table, vary_like(sums, dout)), dfirst
