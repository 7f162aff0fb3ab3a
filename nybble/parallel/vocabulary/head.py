"""A model's head fused with a loss, so that only one chunk of the logits exists at a time.

The loss is a scalar, so its gradients are known up to a factor as soon as a chunk's logits are. The forward pass
computes them then, and nothing is computed twice. A `Criterion` says what the loss of a chunk is.
"""

import abc
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm import add_gemm
from nybble.pallas_kernels.linear import self_check
from nybble.pallas_kernels.linear.backends import choose_backend
from nybble.pallas_kernels.linear.dense import LinearPasses, Operands, Role, requested
from nybble.pallas_kernels.mosaic import ALIGNMENT, vary_like
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.deferred import Normalized
from nybble.pallas_kernels.quantize.job import Shard
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.matmul import MatmulOptions, prepare
from nybble.parallel.matmul.quantized_shards import QuantizedShards
from nybble.parallel.matmul.weights import Split


class Head(NamedTuple):
    """A head's matrix, and how it multiplies."""

    w: jax.Array
    """This device's stored shard of [K, N]. It is gathered once."""
    options: MatmulOptions
    key: jax.Array | None = None
    """Seeds stochastic rounding."""
    prequantized: QuantizedShards | None = None
    is_transposed: bool = False
    """Whether `w` is the transpose of what is stored, as in a tied head. It changes only which copies are made."""


class Error(NamedTuple):
    """The gradient of a loss with respect to the logits, as a matrix whose rows are yet to be scaled by `factors`."""

    matrix: jax.Array
    """It may have more rows than there are tokens."""
    factors: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Logits:
    """A chunk's logits x @ w.T, which are yet to be computed."""

    passes: LinearPasses
    x: Operand
    w: Operand
    shape: tuple[int, int]
    dtype: DTypeLike

    def value(self) -> jax.Array:
        return self.passes.multiply(self.x, self.w, self.shape, self.dtype)


class Criterion(abc.ABC):
    """The loss of a chunk of tokens. A subclass is a pytree, whose arrays get no gradient."""

    @abc.abstractmethod
    def __call__(self, logits: Logits, per_token: PyTree) -> tuple[PyTree, Error]:
        """Returns sums over the chunk, of which the first is this device's share of the loss, and the whole loss's
        gradient for this device's logits."""


def fused_head_loss(criterion: Criterion, x: jax.Array, head: Head, per_token: PyTree, chunk: int) -> PyTree:
    """Returns the criterion's sums over the logits of x[batch, seq, K], for at most about `chunk` tokens at a time.

    The arrays of `per_token` are [batch, seq, ...], and have whole sequences where the head's split gathers those of x.
    Tokens that pad a chunk have -1 in those of integers, and zero in the others. Only the first sum has a gradient.
    """
    options, recipe, w, dtype = head.options, head.options.recipe, head.w, x.dtype
    passes = LinearPasses(recipe, choose_backend(recipe, devices.current(), options.backend).name)
    self_check.before_first_use(passes, None)
    seeds = Seeds.of(head.key, recipe, x, options.probe, options.amax)
    if recipe.matmuls:
        x, w = prepare(passes, x, w.astype(dtype) if recipe.basis else w)
    given = x, w, criterion, per_token
    given = jax.tree.map(lambda each: vary_like(jnp.asarray(each), *jax.tree.leaves(given)), given)
    shape = options.split.shape(w)
    call = _Call(passes, options.split, chunk, shape, head.is_transposed, dtype, x.dtype, w.dtype, x.shape)
    return _fused(call, *given, seeds, head.prequantized)


def in_chunks(x: jax.Array, most: int) -> jax.Array:
    """Cuts [batch, seq, ...] into the fewest equal chunks of at most `most` tokens, each of an even length.

    Where `most` allows, their length is a multiple of the kernels' tiles, which then need no padding of their own.
    """
    tokens = lax.collapse(x, 0, 2)
    count = max(-(-len(tokens) // most), 1)
    multiple = ALIGNMENT if count > 1 and most % ALIGNMENT == 0 else 2
    padding = [(0, -len(tokens) % (multiple * count)), *[(0, 0)] * (tokens.ndim - 1)]
    fill = -1 if jnp.issubdtype(x.dtype, jnp.signedinteger) else 0
    padded = jnp.pad(tokens, padding, constant_values=fill)
    return padded.reshape(count, len(padded) // count, *tokens.shape[1:])


class _Pending(NamedTuple):
    """What a chunk's two gradients are computed from."""

    error: Error
    x: Operand
    w: Operand
    seeds: Seeds


@dataclasses.dataclass(frozen=True)
class _Call:
    passes: LinearPasses
    split: Split
    chunk: int
    shape: tuple[int, int]
    is_stored_transposed: bool
    logits_dtype: DTypeLike
    x_dtype: DTypeLike
    w_dtype: DTypeLike
    x_shape: tuple[int, ...]

    @property
    def is_transposed(self) -> bool:
        """Whether w and its gradient are held as [N, K]. XLA would otherwise transpose them around the loop."""
        return self.is_stored_transposed and not self.passes.recipe.matmuls

    def quantize(self, x: jax.Array | Normalized, role: Role, seeds: Seeds, columns: Axis, both: bool) -> Operands:
        return self.passes.of(Shard(self.split.tokens.names, columns.names)).quantize(x, role, seeds, (True, both))

    def gradients(
        self, pending: _Pending, tokens: int, dtype: DTypeLike, total: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns a chunk's dx, and its dw in `dtype`, added to any float32 `total`."""
        ((matrix, factors), x, w, seeds), passes = pending, self.passes
        error: jax.Array | Normalized = matrix[:tokens]
        if factors is not None and passes.recipe.matmuls:
            error, factors = Normalized(matrix[:tokens], factors, jnp.ones(self.shape[1])), None
        elif factors is not None:
            x = dataclasses.replace(x, data=(x.data * factors[:, None]).astype(x.data.dtype))
        by_token, by_logit = map(requested, self.quantize(error, Role.GRADIENT, seeds, self.split.outputs, both=True))
        dx = passes.multiply(by_token, w, (tokens, self.shape[0]), self.x_dtype if factors is None else jnp.float32)
        dx = dx if factors is None else (dx * factors[:, None]).astype(self.x_dtype)
        of_dw = (by_logit, x, self.shape[::-1]) if self.is_transposed else (x, by_logit, self.shape)
        if total is None:
            return dx, passes.weight_gradient(*of_dw, dtype)
        if not passes.recipe.matmuls:
            return dx, total + passes.multiply(*of_dw, jnp.float32)
        into = Accumulator(total[None], jnp.int32(0), jnp.bool_(False))
        return dx, add_gemm(into, x, by_logit, in_kernel=passes.in_kernel)[0]

    def unchunked(self, dx: jax.Array) -> jax.Array:
        """Turns the gradient of the gathered and padded tokens into that of x."""
        batch, seq, width = self.x_shape
        seq *= self.split.outputs.size
        return self.split.outputs.reduce_scatter(dx.reshape(-1, width)[: batch * seq].reshape(batch, seq, width), 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(call: _Call, *arguments: PyTree) -> PyTree:
    return functools.partial(_forward, for_backward=False)(call, *arguments)[0]


def _forward(
    call: _Call,
    x: jax.Array,
    w: jax.Array,
    criterion: Criterion,
    per_token: PyTree,
    seeds: Seeds,
    prequantized: QuantizedShards | None,
    for_backward: bool = True,
) -> tuple[PyTree, PyTree]:
    passes, split = call.passes, call.split
    shards = prequantized or split.quantize_weight(passes, w.astype(x.dtype), seeds, for_backward)
    w_backward, w_forward = (each and each.gather() for each in shards)
    if call.is_transposed:
        w_backward, w_forward = (each and _stored_otherwise(each) for each in (w_backward, w_forward))
    chunks = jax.tree.map(lambda each: in_chunks(each, call.chunk), (split.outputs.gather(x, 1), per_token))
    count, tokens, _ = chunks[0].shape

    def typed(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda each: vary_like(each, x), tree)

    def forward(index: Index, chunks: PyTree) -> tuple[PyTree, _Pending]:
        own, per_token = jax.tree.map(lambda each: each[index], chunks)
        own_seeds = seeds if count == 1 else seeds.part(index + len(Role))
        by_token, by_feature = call.quantize(own, Role.INPUT, own_seeds, NO_AXIS, for_backward)
        logits = Logits(passes, requested(by_token), w_forward, (tokens, call.shape[1]), call.logits_dtype)
        sums, error = criterion(logits, per_token)
        return typed(sums), _Pending(error, by_feature, w_backward, own_seeds)  # type: ignore[arg-type]

    def both_passes(total: jax.Array, index: jax.Array) -> tuple[jax.Array, PyTree]:
        sums, pending = forward(index, chunks)
        dx, total = typed(call.gradients(pending, tokens, jnp.float32, total))
        return total, (sums, dx)

    if not for_backward:
        return jax.tree.map(jnp.sum, lax.map(lambda index: forward(index, chunks)[0], jnp.arange(count))), None
    sums, pending = forward(0, chunks)
    if count == 1 and pending.error.factors is not None:
        # The backward pass can then put its cotangent into the factors, and write dw straight to a running sum.
        return sums, pending
    # The first chunk stands outside the loop, so that the sum needs no zeroing. The barrier makes the next one wait.
    (dx, dw), chunks = lax.optimization_barrier((typed(call.gradients(pending, tokens, jnp.float32)), chunks))
    dw, (later_sums, later_dx) = lax.scan(both_passes, dw, jnp.arange(1, count))
    sums = jax.tree.map(lambda first, later: first + jnp.sum(later, 0), sums, later_sums)
    return sums, (call.unchunked(jnp.concatenate([dx[None], later_dx])), dw)


def _stored_otherwise(x: Operand) -> Operand:
    return Operand(x.data.T, k_first=not x.k_first)


def _backward(call: _Call, saved: PyTree, cotangents: PyTree) -> tuple[jax.Array | None, ...]:
    cotangent = jax.tree.leaves(cotangents)[0]
    if isinstance(saved, _Pending):
        matrix, factors = saved.error
        assert factors is not None
        dtype = call.split.partial_dtype(call.x_dtype, call.passes.recipe)
        dx, dw = call.gradients(saved._replace(error=Error(matrix, factors * cotangent)), len(factors), dtype)
        dx = call.unchunked(dx)
    else:
        dx, dw = (saved[0] * cotangent).astype(call.x_dtype), saved[1] * cotangent
    dw = call.split.reduce(dw.T if call.is_transposed else dw, call.w_dtype)
    if call.is_stored_transposed and not call.is_transposed and call.passes.in_kernel:
        # XLA would otherwise run the optimizer in the kernel's layout, and transpose the weight and both its moments.
        dw = with_layout_constraint(dw.T, Layout((0, 1))).T
    return vary_like(dx, cotangent), vary_like(dw, cotangent), None, None, None, None


_fused.defvjp(_forward, _backward)
