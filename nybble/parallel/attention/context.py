"""Context parallelism: attention over sequences that are split between devices, by zigzag ring attention or Ulysses."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework.masks import Segments
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.attention.call import Call, Options
from nybble.pallas_kernels.attention.passes import AttentionPasses, Results
from nybble.parallel.axis import Axis
from nybble.parallel.mesh import Axes


def ulysses_attention[R](
    attend: Callable[..., R],
    axis: Axis,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
) -> R:
    """Runs DeepSpeed-Ulysses attention: an all-to-all gives each device whole sequences for some of the heads.

    Key-value heads are repeated if the devices do not divide them.
    """
    copies = axis.size // math.gcd(k.shape[2], axis.size)
    q, k, v = (axis.all_to_all(x, 2, 1) for x in (q, jnp.repeat(k, copies, 2), jnp.repeat(v, copies, 2)))
    segment_ids = None if segment_ids is None else axis.gather(segment_ids, 1)
    results = attend(q, k, v, segment_ids, None if sinks is None else axis.local_slice(sinks, 0))
    return jax.tree.map(lambda x: axis.all_to_all(x, 1, 2), results)


def options_for(options: Options, axes: Axes) -> Options:
    """Returns the options that each device gives its backend. Ring attention needs the log-sum-exp."""
    if not (axes.context and axes.ring):
        return options
    if options.window is not None or not options.causal:
        raise ValueError("Ring attention takes a causal mask with no window. Ulysses takes any mask.")
    return dataclasses.replace(options, return_lse=True)


class _Keys(NamedTuple):
    k: jax.Array
    v: jax.Array
    ids: jax.Array | None


@dataclasses.dataclass(frozen=True)
class ZigzagRing:
    """Zigzag ring attention. Keys and values go round the ring of devices, and so do their gradients.

    A sequence is cut into 2n pieces. Device i has piece i, its early half, and piece 2n - 1 - i, its late half, which
    balances the work under a causal mask. Its own keys take one causal call. With the keys of any other device it has
    two unmasked pairs of pieces to compute. The late queries see the early keys. Besides, the early queries see the
    early keys if that device comes first, and otherwise the late queries see the late keys. The two pairs are stacked
    along the batch.

    No device holds the keys of more than two others at a time.
    """

    own: AttentionPasses
    axes: Axes

    @property
    def call(self) -> Call:
        return self.own.call

    def forward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: Segments | None, _: None, sinks: jax.Array | None
    ) -> tuple[Results, PyTree]:
        """Returns the results, and what to save for the backward pass. A block mask is not supported."""
        ids = None if segments is None else segments.queries

        @jax.jit
        def visit(results: Results, keys: _Keys, keys_are_earlier: jax.Array) -> Results:
            pairs = _Pairs(keys_are_earlier)
            found = self._off_diagonal.forward(self._prepare(pairs, q, ids, keys), None, q.shape[1] // 2)
            return functools.reduce(_merge, pairs.each_at_its_queries(found), results)

        keys = _Keys(k, v, ids)
        results = self.own.forward(self.own.prepare(q, k, v, segments), sinks, q.shape[1])
        results = jax.tree.map(lambda x: x.astype(jnp.float32), results)
        for hops in range(1, self.axes.context.size):
            keys = self._shift(keys)
            results = visit(results, keys, self.axes.context.index() >= hops)
        return Results(results.out.astype(v.dtype), results.unrounded.astype(v.dtype), results.lse), (q, k, v, ids)

    def backward(self, saved: PyTree, lse: jax.Array, delta: jax.Array, dout: jax.Array) -> list[jax.Array]:
        @jax.jit
        def visit(keys: _Keys, keys_are_earlier: jax.Array) -> list[jax.Array]:
            pairs = _Pairs(keys_are_earlier)
            dq, dk, dv = self._off_diagonal.backward(
                self._prepare(pairs, q, ids, keys), *pairs.of_queries((lse, delta, dout))
            )
            return [pairs.sum_at_queries(dq), pairs.sum_at_keys(dk), pairs.sum_at_keys(dv)]

        # The barrier stops XLA from keeping every device's keys from the forward pass.
        (q, k, v, ids), dout = jax.lax.optimization_barrier((saved, dout))
        keys, own = _Keys(k, v, ids), self.own.backward(self.own.prepare(q, k, v, Segments.of(ids)), lse, delta, dout)
        dq, dk, dv = (x.astype(jnp.float32) for x in own)
        for hops in range(1, self.axes.context.size):
            keys, dk, dv = self._shift((keys, dk, dv))
            dq, dk, dv = jax.tree.map(jnp.add, [dq, dk, dv], visit(keys, self.axes.context.index() >= hops))
        return [dq.astype(q.dtype), *self._shift((dk.astype(k.dtype), dv.astype(v.dtype)))]

    @property
    def _off_diagonal(self) -> AttentionPasses:
        return dataclasses.replace(
            self.own, call=dataclasses.replace(self.own.call, off_diagonal=True, has_sinks=False)
        )

    def _prepare(self, pairs: "_Pairs", q: jax.Array, ids: jax.Array | None, keys: _Keys) -> PyTree:
        (q, ids), keys = pairs.of_queries((q, ids)), pairs.of_keys(keys)
        return self._off_diagonal.prepare(
            q, keys.k, keys.v, None if ids is None or keys.ids is None else Segments(ids, keys.ids)
        )

    def _shift[T](self, tree: T) -> T:
        is_staged_on_cpu = self.axes.pipeline and devices.current().compute_capability is None
        return (self.axes.context.ppermute_by_gathering if is_staged_on_cpu else self.axes.context.ppermute)(tree)


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """Converts between a device's [batch, seq, ...] and its two pairs of pieces, [2 * batch, seq / 2, ...]."""

    keys_are_earlier: jax.Array

    def of_queries[T](self, tree: T) -> T:
        return jax.tree.map(functools.partial(self._pick, first=1), tree)

    def of_keys[T](self, tree: T) -> T:
        return jax.tree.map(functools.partial(self._pick, first=0), tree)

    def sum_at_queries(self, x: jax.Array) -> jax.Array:
        return jnp.add(*self._place(x, first=1, fill=0))

    def sum_at_keys(self, x: jax.Array) -> jax.Array:
        return jnp.add(*self._place(x, first=0, fill=0))

    def each_at_its_queries(self, results: Results) -> list[Results]:
        placed = (self._place(x, 1, fill) for x, fill in zip(results, (0, 0, -jnp.inf), strict=True))
        return [Results(*each) for each in zip(*placed, strict=True)]

    def _pick(self, x: jax.Array, first: int) -> jax.Array:
        early, late = jnp.split(x, 2, 1)
        return jnp.concatenate([late if first else early, jnp.where(self.keys_are_earlier, early, late)])

    def _place(self, x: jax.Array, first: int, fill: float) -> list[jax.Array]:
        """Puts each pair's numbers, as float32, in its half of the sequence, with `fill` in the other half."""

        def place(part: jax.Array, is_early: jax.Array | bool) -> jax.Array:
            return jnp.concatenate([jnp.where(is_early, part, fill), jnp.where(is_early, fill, part)], 1)

        pairs = jnp.split(x.astype(jnp.float32), 2)
        return [place(pairs[0], first == 0), place(pairs[1], self.keys_are_earlier)]


def _merge(a: Results, b: Results) -> Results:
    """Combines the results over two sets of keys into the result over both."""
    lse = jnp.logaddexp(a.lse, b.lse)
    of_a, of_b = (jnp.where(lse == -jnp.inf, 0, jnp.exp(each.lse - lse))[..., None] for each in (a, b))
    return Results(of_a * a.out + of_b * b.out, of_a * a.unrounded + of_b * b.unrounded, lse)
