"""Gated DeltaNet's causal convolution, SiLU, and the scaling of queries and keys to unit length, in one kernel a pass.

The blocks are those of `token_runs.py`. A key head's parts are its query, its key, and pieces of its values. A thread
keeps the last few tokens in registers. The backward pass computes the activations again, and goes a few tokens
beyond its run, since a token's gradient comes from the tokens after it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from nybble.framework.first_order import first_order_only
from nybble.framework.padding import round_up
from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.delta_rule.hopper.token_runs import STEP, Columns, Runs, sigmoid
from nybble.pallas_kernels.mosaic import Ref, vary_like
from nybble.pallas_kernels.sharing import shared

MOST_TAPS = 5
"""Registers hold no more."""
_NAME = "Gated DeltaNet's fused convolution"


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def queries_keys_values(
    x: jax.Array, weights: jax.Array, is_seen: jax.Array, key_size: int, epsilon: float
) -> tuple[list[jax.Array], jax.Array]:
    """Returns q, k and v, as [batch, seq, key heads, columns], and x itself.

    `x` may have more columns than the convolution has channels. Use only those, and only of the x that is returned: the
    backward pass writes the channels' gradient over whatever its cotangent has there, which saves joining the two.

    Args:
        x: [batch, seq, key heads, columns].
        weights: float32[key heads, channels, taps].
        is_seen: bool[batch, seq, taps]. Whether each token reads each tap. It must be false before a sequence's start.
    """
    return _forward(x, weights, is_seen, key_size, epsilon)[0]


def _forward(x: jax.Array, weights: jax.Array, is_seen: jax.Array, key_size: int, epsilon: float) -> PyTree:
    x, weights = first_order_only(_NAME, (x, weights))
    bits = jnp.sum(is_seen.astype(jnp.int32) << jnp.arange(is_seen.shape[2]), 2).ravel()
    qkv = _activate(x, weights, bits, key_size, epsilon)
    return ([vary_like(each, x) for each in qkv], x), (x, weights, bits)


def _backward(key_size: int, epsilon: float, saved: PyTree, cotangents: PyTree) -> PyTree:
    (x, weights, bits), (dqkv, dx) = first_order_only(_NAME, (saved, cotangents))
    dx, dweights = _differentiate(
        x, weights, bits, dqkv, dx if x.shape[3] > weights.shape[1] else None, key_size, epsilon
    )
    return vary_like(dx, x), vary_like(dweights, weights), None


queries_keys_values.defvjp(_forward, _backward)


@dataclasses.dataclass(frozen=True)
class _Part:
    """One block's channels, as it reads them."""

    runs: Runs
    columns: Columns
    x: Ref
    bits: Ref
    weights: list[jax.Array]
    first: Index
    """Its first channel."""
    own_first: Index
    """The same, within its own array of q, k or v."""
    epsilon: float | None
    """None for values, which are not normalised."""

    def load(self, token: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.columns.load(self.x, token, self.first), mosaic.load_scalar(self.bits, token)

    def before_run(self) -> list[jax.Array]:
        tokens = (jnp.maximum(self.runs.start + offset, 0) for offset in range(1 - len(self.weights), 0))
        return [self.columns.load(self.x, token, self.first).astype(jnp.float32) for token in tokens]

    def convolve(self, window: Sequence[jax.Array], bits: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """Returns a token's sum, and the inputs that it sees."""
        seen = [_if_set(bits, tap, x) for tap, x in enumerate(window)]
        return functools.reduce(jnp.add, map(jnp.multiply, seen, self.weights)), seen

    def inverse_length(self, x: jax.Array) -> jax.Array:
        assert self.epsilon is not None
        return lax.rsqrt(self.columns.dots(x, x) + self.epsilon)


def _if_set(bits: jax.Array, tap: int, x: jax.Array) -> jax.Array:
    return jnp.where(bits & (1 << tap) != 0, x, 0)


def _launch(
    name: str,
    body: Callable[..., None],
    arrays: tuple[jax.Array, jax.Array, jax.Array],
    others: Sequence[PyTree],
    out_types: Callable[[Runs], list[jax.ShapeDtypeStruct]],
    key_size: int,
    epsilon: float,
) -> PyTree:
    """Calls `body(part, kind, *others, *outputs)` in each block. The kinds 0, 1 and 2 are q, k and v."""
    (x, weights, bits), (key_heads, channels, taps) = arrays, arrays[1].shape
    piece = math.gcd(channels - 2 * key_size, 128)
    runs = Runs(len(bits), key_heads, 2 + (channels - 2 * key_size) // piece)

    def kernel(x: Ref, weights: Ref, bits: Ref, *refs: Ref) -> None:
        index = lax.axis_index("part")

        def run(kind: int) -> None:
            columns, own_first = Columns(runs.heads, piece if kind == 2 else key_size), (index - kind) * piece
            first = kind * key_size + own_first
            held = [columns.load(weights, tap, first) for tap in range(taps)]
            body(_Part(runs, columns, x, bits, held, first, own_first, None if kind == 2 else epsilon), kind, *refs)

        for kind in range(3):
            pl.when(jnp.minimum(index, 2) == kind)(functools.partial(run, kind))

    return runs.launch(
        name, kernel, [lax.collapse(x, 0, 2), jnp.moveaxis(weights, 2, 0), bits, *others], out_types(runs)
    )


@shared
def _activate(x: jax.Array, weights: jax.Array, bits: jax.Array, key_size: int, epsilon: float) -> list[jax.Array]:
    (key_heads, channels, taps), tokens = weights.shape, len(bits)

    def body(part: _Part, kind: int, *outputs: Ref) -> None:
        def step(first: jax.Array, loaded: list[PyTree], earlier: list[jax.Array]) -> list[jax.Array]:
            inputs, results = [*earlier, *(x.astype(jnp.float32) for x, _ in loaded)], []
            for offset, (_, bits) in enumerate(loaded):
                total, _ = part.convolve(inputs[offset : offset + taps], bits)
                y = total * sigmoid(total)
                results.append(y if part.epsilon is None else y * part.columns.spread(part.inverse_length(y)))
            part.runs.store_step(
                first, lambda token, offset: part.columns.store(results[offset], outputs[kind], token, part.own_first)
            )
            return inputs[STEP:]

        part.runs.fold(part.load, step, part.before_run())

    sizes = key_size, key_size, channels - 2 * key_size
    types = [jax.ShapeDtypeStruct((tokens, key_heads, size), x.dtype) for size in sizes]
    qkv = _launch("convolution", body, (x, weights, bits), [], lambda _: types, key_size, epsilon)
    return [each.reshape(*x.shape[:3], -1) for each in qkv]


@shared
def _differentiate(
    x: jax.Array,
    weights: jax.Array,
    bits: jax.Array,
    dqkv: list[jax.Array],
    dx: jax.Array | None,
    key_size: int,
    epsilon: float,
) -> tuple[jax.Array, jax.Array]:
    (key_heads, channels, taps), tokens = weights.shape, len(bits)

    def body(part: _Part, kind: int, dqkv: list[Ref], dx: Ref, dweights: Ref) -> None:
        runs, columns, lag = part.runs, part.columns, round_up(taps - 1, STEP)

        def load(token: jax.Array) -> PyTree:
            return *part.load(token), columns.load(dqkv[kind], token, part.own_first)

        def step(first: jax.Array, loaded: list[PyTree], carry: PyTree) -> PyTree:
            """`sums` holds the gradients of the last `lag` tokens. The step adds its own, and completes the oldest."""
            earlier, sums, dheld = carry
            inputs, sums = [*earlier, *(x.astype(jnp.float32) for x, *_ in loaded)], list(sums)
            for offset, (_, bits, dy) in enumerate(loaded):
                bits = jnp.where(first + offset < tokens, bits, 0)
                total, seen = part.convolve(inputs[offset : offset + taps], bits)
                gate, dy = sigmoid(total), dy.astype(jnp.float32)
                y = total * gate
                if part.epsilon is not None:
                    factor = part.inverse_length(y)
                    dy = (dy - y * columns.spread(columns.dots(y, dy) * factor * factor)) * columns.spread(factor)
                dtotal = dy * (gate + y * (1 - gate))
                of_run = jnp.where(first < runs.start + runs.length, dtotal, 0)
                dheld = [dweight + of_run * x for dweight, x in zip(dheld, seen, strict=True)]
                *terms, own = (_if_set(bits, tap, dtotal) * weight for tap, weight in enumerate(part.weights))
                kept = len(sums) - len(terms)
                sums = [*sums[:kept], *map(jnp.add, sums[kept:], terms), own]

            @pl.when(first - lag >= runs.start)
            def store_oldest() -> None:
                runs.store_step(first - lag, lambda token, offset: columns.store(sums[offset], dx, token, part.first))

            return inputs[STEP:], sums[STEP:], dheld

        carry = part.before_run(), [columns.zeros()] * lag, [columns.zeros()] * taps
        for tap, dweight in enumerate(runs.fold(load, step, carry, more=lag // STEP)[2]):
            columns.store(dweight, dweights, lax.axis_index("run") * taps + tap, part.first)

    def out_types(runs: Runs) -> list[jax.ShapeDtypeStruct]:
        of_x = [jax.ShapeDtypeStruct((tokens, *x.shape[2:]), x.dtype)] * (dx is None)
        return [*of_x, jax.ShapeDtypeStruct((runs.count * taps, key_heads, channels), jnp.float32)]

    into = [] if dx is None else [jax.new_ref(lax.collapse(dx, 0, 2))]
    others = [[lax.collapse(each, 0, 2) for each in dqkv], *into]
    *written, dweights = _launch("convolution_backward", body, (x, weights, bits), others, out_types, key_size, epsilon)
    (dx,) = written or map(jax.freeze, into)
    return dx.reshape(x.shape), jnp.moveaxis(dweights.reshape(-1, taps, key_heads, channels).sum(0), 0, 2)
