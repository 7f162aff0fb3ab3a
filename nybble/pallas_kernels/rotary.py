"""Splits attention's fused projection into q, k and v, with QK-norm and RoPE, in one pass over memory each way.

A thread block, one warpgroup, takes a few tokens of one key-value head: its query heads, its key and its value. A head
is cut into pieces of equal width, and a thread holds the same columns of every piece. So both elements of a rotated
pair are in one thread, and a head's mean square needs only a few shuffles.

A QK-norm over all heads needs sums that span thread blocks and devices. XLA finds those first, one for each token.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.first_order import first_order_only
from nybble.framework.padding import round_up
from nybble.framework.types import PyTree
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.mosaic import Ref, private_jax, vary_like
from nybble.pallas_kernels.mosaic.durations import timed_kernel
from nybble.pallas_kernels.sharing import shared

_LARGEST_HEAD = 256
_ELEMENTS_IN_FLIGHT = 128
"""A thread loads about this many elements before it stores any, since no load may overtake a store."""

type Pieces = list[jax.Array]
type Tables = tuple[jax.Array, jax.Array]
"""The cosines and the sines, as float32[batch or 1, seq, pairs]. They get no gradient."""
type Gains = tuple[jax.Array, ...] | None
"""The float32 gains of the queries' norm and of the keys' norm, or None without QK-norm."""
type Means = list[jax.Array] | None
"""For a norm over all heads, the means that the kernel cannot find, each as float32[2, tokens] for q and for k."""


@dataclasses.dataclass(frozen=True)
class Heads:
    """Describes a projection that holds, for each key-value head, its `group` query heads, its key and its value."""

    group: int
    size: int
    pairs: int
    """Element i of a head rotates with element i + pairs. Elements from 2 * pairs on do not rotate."""
    epsilon: float = 0.0
    mean_over_devices: Callable[[jax.Array], jax.Array] | None = None
    """If given, QK-norm spans all of a token's heads, of which each has its own gains, and this completes a mean."""
    has_gates: bool = False
    """Whether the queries are preceded by as many heads of output gates, which are handed on as they are."""

    @property
    def counts(self) -> tuple[int, ...]:
        """How many heads of each kind a key-value head has: queries, keys, values and any gates."""
        return self.group, 1, 1, *[self.group] * self.has_gates

    @property
    def piece(self) -> int:
        return math.gcd(self.pairs, self.size, 64)

    @property
    def lanes(self) -> int:
        """The number of threads that share a token."""
        return 8 if self.piece == 64 else 4

    @property
    def tokens(self) -> int:
        """The number of tokens in a thread block."""
        return 128 // self.lanes

    @property
    def on_device(self) -> "Heads":
        return dataclasses.replace(self, mean_over_devices=None)

    def suits(self, projected: jax.Array) -> bool:
        tokens = math.prod(projected.shape[:2])
        fits = self.piece >= 8 and self.size <= _LARGEST_HEAD and tokens > 0 and tokens % self.tokens == 0
        return fits and projected.dtype.itemsize == 2 and devices.current().has_kernels


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def split_heads(
    heads: Heads, projected: jax.Array, tables: Tables, gains: Gains, known: list[jax.Array] | None = None
) -> list[jax.Array]:
    """Returns q, k, v and any gates as [batch, seq, heads, size].

    If the result is `known` already, because the projection's GEMM wrote it, this only gives it its gradient.
    """
    return _forward(heads, projected, tables, gains, known)[0]


def _forward(
    heads: Heads, projected: jax.Array, tables: Tables, gains: Gains, known: list[jax.Array] | None
) -> tuple[list[jax.Array], PyTree]:
    projected, gains = first_order_only("Attention's fused RoPE", (projected, gains))
    squares = None
    if heads.mean_over_devices:
        by_head = projected.reshape(math.prod(projected.shape[:2]), -1, sum(heads.counts), heads.size)
        of_heads = jnp.mean(jnp.square(by_head.astype(jnp.float32)), -1)
        both = jnp.mean(of_heads[:, :, -2 - heads.group : -2], (1, 2)), jnp.mean(of_heads[:, :, -2], 1)
        squares = heads.mean_over_devices(jnp.stack(both))
    qkv = known or _split(heads.on_device, projected, tables, gains, None if squares is None else [squares])
    qkv = [vary_like(x.reshape(*projected.shape[:2], -1, heads.size), projected) for x in qkv]
    return qkv, (None if gains is None else projected, tables, gains, None if squares is None else (squares, qkv[:2]))


def _backward(heads: Heads, saved: PyTree, cotangents: list[jax.Array]) -> PyTree:
    cotangents, (projected, tables, gains, whole) = first_order_only("Attention's fused RoPE", (cotangents, saved))
    means = None
    if heads.mean_over_devices:
        # The norm's gradient needs the product of its output and that output's gradient, which RoPE leaves as it is.
        both = (
            jnp.mean(dy.astype(jnp.float32) * y, (2, 3)).ravel() for dy, y in zip(cotangents, whole[1], strict=False)
        )
        means = [whole[0], heads.mean_over_devices(jnp.stack(list(both)))]
    gradients = _join(heads.on_device, cotangents, projected, tables, gains, means)
    dprojected, dgains = jax.tree.map(lambda x: vary_like(x, tables[0]), gradients)
    return dprojected, None, dgains, None


split_heads.defvjp(_forward, _backward)


class _Head(NamedTuple):
    """Where one head lies."""

    kind: int
    """0 for a query, 1 for a key, 2 for a value and 3 for a gate."""
    own: jax.Array
    """Its index among the heads of its kind."""
    fused: jax.Array
    """Its index in the projection."""


@dataclasses.dataclass(frozen=True)
class _Block:
    """One thread block's view of the arrays, which are all [tokens, columns]."""

    heads: Heads

    @property
    def layout(self) -> Any:
        tokens, piece, lanes = self.heads.tokens, self.heads.piece, self.heads.lanes
        tiling = plgpu.Tiling(((tokens, piece), (tokens // 4, piece), (piece // lanes,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    def batches(self, arrays: int) -> Iterator[tuple[_Head, ...]]:
        """Yields the block's heads, in batches whose loads from so many arrays are in flight together."""
        counts, index = self.heads.counts, lax.axis_index("group")
        kinds = (3, 0, 1, 2) if self.heads.has_gates else (0, 1, 2)
        places = [(kind, index * counts[kind] + within) for kind in kinds for within in range(counts[kind])]
        found = [_Head(kind, own, index * len(places) + at) for at, (kind, own) in enumerate(places)]
        return itertools.batched(found, max(_ELEMENTS_IN_FLIGHT * self.heads.lanes // (arrays * self.heads.size), 1))

    def _places(self, array: Ref, head: jax.Array | int, size: int) -> list[Ref]:
        # A table that all sequences share has the tokens of only one.
        tokens, piece = self.heads.tokens, self.heads.piece
        rows = pl.ds(lax.rem(lax.axis_index("tokens") * tokens, array.shape[0]), tokens)
        return [array.at[rows, pl.ds(head * size + start, piece)] for start in range(0, size, piece)]

    def load(self, array: Ref, head: jax.Array | int = 0) -> Pieces:
        places = self._places(array, head, min(self.heads.size, array.shape[1]))
        return [plgpu.load(place, layout=self.layout, optimized=False) for place in places]

    def store(self, array: Ref, head: jax.Array, pieces: Pieces) -> None:
        for place, piece in zip(self._places(array, head, self.heads.size), pieces, strict=True):
            private_jax.store_unoptimized(piece.astype(array.dtype), place)

    def load_gain(self, gains: list[Ref], head: _Head) -> Pieces:
        gain, size, piece, layout = gains[head.kind], self.heads.size, self.heads.piece, self.layout.reduce(0)
        first = head.own * size if gain.shape[0] > size else 0
        parts = (gain.at[pl.ds(first + start, piece)] for start in range(0, size, piece))
        return [self._broadcast(plgpu.load(part, layout=layout, optimized=False), 1) for part in parts]

    def load_mean(self, means: Ref, head: _Head) -> jax.Array:
        rows = pl.ds(lax.axis_index("tokens") * self.heads.tokens, self.heads.tokens)
        return plgpu.load(means.at[head.kind, rows], layout=self.layout.reduce(1), optimized=False)

    def mean(self, pieces: Pieces) -> jax.Array:
        """Returns the mean over a head, for each token."""
        return jnp.sum(functools.reduce(jnp.add, pieces), 1) * (1 / self.heads.size)

    def normalize(self, pieces: Pieces, head: _Head, means: Means) -> tuple[Pieces, jax.Array]:
        """Returns a head divided by the root mean square, and the reciprocal of that."""
        square = self.load_mean(means[0], head) if means else self.mean(_times(pieces, pieces))
        factor = self.for_each_token(lax.rsqrt(square + self.heads.epsilon))
        return [x * factor for x in pieces], factor

    def sum_over_tokens(self, pieces: Pieces, out: Ref, head: _Head | None = None) -> None:
        """Writes the column sums of the pieces, side by side, to the start of this block's or head's row of `out`."""
        tokens, piece, columns = self.heads.tokens, self.heads.piece, out.shape[-1]
        layout = plgpu.Layout.WG_STRIDED((columns,), vec_size=math.gcd(columns // 128, 4))

        def through(buffer: Ref) -> None:
            for index, x in enumerate(pieces):
                private_jax.store_unoptimized(x, buffer.at[:, pl.ds(index * piece, piece)])
            plgpu.commit_smem()
            rows = [plgpu.load(buffer.at[token], layout=layout) for token in range(tokens)]
            out[lax.axis_index("tokens"), head.fused if head else lax.axis_index("group")] = functools.reduce(
                jnp.add, rows
            )

        pl.run_scoped(through, plgpu.SMEM((tokens, columns), jnp.float32))

    def for_each_token(self, vector: jax.Array) -> jax.Array:
        return self._broadcast(vector, 0)

    def _broadcast(self, vector: jax.Array, axis: int) -> jax.Array:
        shape = self.heads.tokens, self.heads.piece
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), self.layout)


def _wide(pieces: Pieces) -> Pieces:
    return [x.astype(jnp.float32) for x in pieces]


def _times(left: Pieces, right: Pieces) -> Pieces:
    return [x * y for x, y in zip(left, right, strict=True)]


def rotate(pieces: Pieces, cos: Pieces, sin: Pieces) -> Pieces:
    """Applies RoPE to a head. It and the tables are cut into pieces of one width."""
    quads = list(zip(pieces, pieces[len(cos) :], cos, sin, strict=False))
    first, second = [x * c - y * s for x, y, c, s in quads], [y * c + x * s for x, y, c, s in quads]
    return [*first, *second, *pieces[2 * len(cos) :]]


@shared
def _split(heads: Heads, projected: jax.Array, tables: Tables, gains: Gains, means: Means) -> list[jax.Array]:
    def kernel(block: _Block, cos: Pieces, sin: Pieces, inputs: PyTree, outputs: list[Ref]) -> None:
        projected, gains, means = inputs
        for batch in block.batches(1):
            for head, x in zip(batch, [block.load(projected, head.fused) for head in batch], strict=True):
                if head.kind < 2:
                    if gains is not None:
                        x = _times(block.normalize(_wide(x), head, means)[0], block.load_gain(gains, head))
                    x = rotate(_wide(x), cos, sin)
                block.store(outputs[head.kind], head.own, x)

    batch, seq, columns = projected.shape
    groups = columns // (sum(heads.counts) * heads.size)
    types = [jax.ShapeDtypeStruct((batch * seq, n * groups * heads.size), projected.dtype) for n in heads.counts]
    inputs = projected.reshape(batch * seq, columns), gains, means
    return _launch("nybble_rotary", kernel, heads, (batch, seq, groups), tables, inputs, types)


@shared
def _join(
    heads: Heads, cotangents: list[jax.Array], projected: jax.Array | None, tables: Tables, gains: Gains, means: Means
) -> tuple[jax.Array, Gains]:
    """Returns the gradients of the projection and of the gains. Only QK-norm needs the projection itself."""

    def kernel(block: _Block, cos: Pieces, sin: Pieces, inputs: PyTree, outputs: list[Ref]) -> None:
        (cotangents, projected, gains, means), backwards = inputs, [-x for x in sin]
        dgains: dict[int, Pieces] = {}

        def load(head: _Head) -> tuple[Pieces, Pieces | None]:
            is_normalized = gains is not None and head.kind < 2
            x = block.load(projected, head.fused) if is_normalized else None
            return block.load(cotangents[head.kind], head.own), x

        for batch in block.batches(1 if gains is None else 2):
            for head, (dy, x) in zip(batch, list(map(load, batch)), strict=True):
                if head.kind < 2:
                    dy = rotate(_wide(dy), cos, backwards)
                if x is not None:
                    unit, factor = block.normalize(_wide(x), head, means)
                    dunit, dgain = _times(dy, block.load_gain(gains, head)), _times(dy, unit)
                    along = block.load_mean(means[1], head) if means else block.mean(_times(dunit, unit))
                    along = block.for_each_token(along)
                    if means:
                        plgpu.commit_smem()  # The previous head's sums have then left shared memory.
                        block.sum_over_tokens(dgain, outputs[1], head)
                    else:
                        dgains[head.kind] = list(map(jnp.add, dgains.get(head.kind, ()), dgain)) or dgain
                    dy = [(d - u * along) * factor for d, u in zip(dunit, unit, strict=True)]
                block.store(outputs[0], head.fused, dy)
        if dgains:
            block.sum_over_tokens([*dgains[0], *dgains[1]], outputs[1])

    batch, seq, groups, _ = cotangents[1].shape
    types = [jax.ShapeDtypeStruct((batch * seq, groups * sum(heads.counts) * heads.size), cotangents[1].dtype)]
    if gains is not None:
        rows, columns = (groups * sum(heads.counts), heads.size) if means else (groups, 2 * heads.size)
        shape = batch * seq // heads.tokens, rows, round_up(columns, 128)
        types.append(jax.ShapeDtypeStruct(shape, jnp.float32))
    inputs = *jax.tree.map(lambda x: x.reshape(batch * seq, -1), (cotangents, projected)), gains, means
    dprojected, *sums = _launch("nybble_rotary_backward", kernel, heads, (batch, seq, groups), tables, inputs, types)
    if means:  # The rows of values and gates are unwritten.
        by_head = sums[0].reshape(len(sums[0]), groups, sum(heads.counts), -1)[
            :, :, -2 - heads.group : -1, : heads.size
        ]
        dgains: Gains = tuple(each.ravel() for each in jnp.split(jnp.sum(by_head, 0), [heads.group], 1))
    else:
        dgains = tuple(jnp.split(jnp.sum(sums[0], (0, 1))[: 2 * heads.size], 2)) if sums else None
    return dprojected.reshape(batch, seq, -1), dgains


def _launch(
    name: str,
    body: Callable[..., None],
    heads: Heads,
    shape: tuple[int, int, int],
    tables: Tables,
    inputs: PyTree,
    out_types: list[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """Calls `body(block, cos, sin, inputs, outputs)` in each thread block. `shape` is [batch, seq, key-value heads]."""
    (batch, seq, groups), (arrays, tree) = shape, jax.tree.flatten(inputs)
    if seq % heads.tokens:  # A block's tokens may then belong to two sequences.
        tables = jax.tree.map(lambda table: jnp.broadcast_to(table, (batch, seq, heads.pairs)), tables)

    def kernel(cos: Ref, sin: Ref, *refs: Ref) -> None:
        block, given = _Block(heads), jax.tree.unflatten(tree, refs[: len(arrays)])
        body(block, block.load(cos), block.load(sin), given, refs[len(arrays) :])

    return timed_kernel(
        kernel,
        out_type=out_types,
        grid=(batch * seq // heads.tokens, groups),
        grid_names=("tokens", "group"),
        kernel_name=name,
        compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, approx_math=True),
    )(*(table.reshape(-1, heads.pairs) for table in tables), *arrays)
