"""Cross-entropy over a vocabulary that may be split between devices, alone or fused with the head's matmul.

A `z_loss` adds to the gradients those of that coefficient times each position's squared log-sum-exp. The value stays
the cross-entropy alone, so that it compares between runs with and without one.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nybble.framework.first_order import first_order_only
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels import devices, softmax
from nybble.pallas_kernels.linear.backends import KERNELS, allows_kernels, choose_backend
from nybble.pallas_kernels.mosaic import vary_like
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.matmul import MatmulOptions
from nybble.parallel.matmul.weights import Split
from nybble.parallel.regions import is_on_one_device
from nybble.parallel.vocabulary.head import Criterion, Error, Head, Logits, fused_head_loss, in_chunks

MOST_LOGITS = 2**30
"""The most logits that a device holds by default: 2 GiB in 16 bits. Each further chunk reads the head's gradient."""
_LEAST_FACTOR = 2.0**-96
"""It applies only to a device whose share of the softmax is negligible, or where a z-loss cancels the softmax."""


def automatic_chunk(columns: int) -> int:
    """Returns how many tokens' logits a device holds by default, if it has so many columns of the vocabulary.

    It is a power of two, so that the usual batches need no padding.
    """
    return 1 << (max(MOST_LOGITS // columns, 1).bit_length() - 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def summed_cross_entropy(
    logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis = NO_AXIS, z_loss: float = 0.0
) -> jax.Array:
    """The float32 loss, summed over the positions whose target is not negative. Logits beyond `vocab_size` are padding.

    Each device of `axis` has a part of the vocabulary. It returns an equal share of the loss, and gets the whole
    loss's gradient for its own logits.
    """
    return _forward(logits, targets, vocab_size, axis, z_loss)[0]


# The gradient is written by hand so that the backward pass saves the logits as they are, and no float32 softmax.
def _forward(
    logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis, z_loss: float
) -> tuple[jax.Array, tuple]:
    losses, normalizer = _token_losses(logits, targets, vocab_size, axis)
    return jnp.sum(losses) / axis.size, (logits, targets, normalizer)


def _token_losses(logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis) -> tuple[jax.Array, jax.Array]:
    """Returns each position's cross-entropy, which is 0 where its target is negative, and its log-sum-exp."""
    wide, is_target = _widen(logits, targets, vocab_size, axis)
    normalizer = _over_devices(jax.nn.logsumexp(wide, -1), axis)
    chosen = axis.sum(jnp.sum(jnp.where(is_target, wide, 0), -1))
    return jnp.where(targets >= 0, normalizer - chosen, 0), normalizer


def _over_devices(lse: jax.Array, axis: Axis) -> jax.Array:
    """Returns the log-sum-exp over the whole vocabulary, given that of this device's part."""
    return jax.nn.logsumexp(axis.gather(lse[None], 0), 0) if axis else lse


def _backward(vocab_size: int, axis: Axis, z_loss: float, saved: tuple, cotangent: jax.Array) -> tuple[jax.Array, None]:
    logits, targets, normalizer = saved
    wide, is_target = _widen(logits, targets, vocab_size, axis)
    weights = jnp.exp(wide - normalizer[..., None])
    error = (weights * (1 + 2 * z_loss * normalizer[..., None]) if z_loss else weights) - is_target
    return jnp.where(targets[..., None] >= 0, error * cotangent, 0).astype(logits.dtype), None


summed_cross_entropy.defvjp(_forward, _backward)


def loss_and_error(
    logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis, z_loss: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """Returns `summed_cross_entropy` of an even number of rows, and its gradient, which overwrites the logits.

    It handles half of the rows at a time, since XLA overwrites what cuBLAS wrote only if a loop updates it.
    """
    loss, (_, *rest) = _forward(logits, targets, vocab_size, axis, z_loss)
    half = len(logits) // 2

    def overwrite(index: jax.Array, buffer: jax.Array) -> jax.Array:
        saved = tuple(jax.lax.dynamic_slice_in_dim(each, index * half, half) for each in (buffer, *rest))
        error, _ = _backward(vocab_size, axis, z_loss, saved, jnp.float32(1))
        return jax.lax.dynamic_update_slice_in_dim(buffer, error, index * half, 0)

    return loss, jax.lax.fori_loop(jnp.uint32(0), jnp.uint32(2), overwrite, logits)


def _widen(logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis) -> tuple[jax.Array, jax.Array]:
    """Returns the logits in float32, with padding at minus infinity, and a mask of the targets among them."""
    wide, ids = logits.astype(jnp.float32), axis.index() * logits.shape[-1] + jnp.arange(logits.shape[-1])
    if axis.size * logits.shape[-1] > vocab_size:
        wide = jnp.where(ids < vocab_size, wide, -jnp.inf)
    return wide, targets[..., None] == ids


def fused_cross_entropy(
    x: jax.Array, head: Head, targets: jax.Array, vocab_size: int, chunk: int, z_loss: float = 0.0
) -> jax.Array:
    """Returns `summed_cross_entropy` of the head's logits for x[batch, seq, K], at most `chunk` tokens at a time."""
    settings = vocab_size, head.options.split.outputs, z_loss
    if not has_softmax_kernel(x, head.options):
        return fused_head_loss(_CrossEntropy(*settings), x, head, targets, chunk)
    if (columns := head.w.shape[1]) % softmax.COLUMNS:
        head = head._replace(w=pad_to_multiple(head.w, softmax.COLUMNS), prequantized=None)
    return fused_head_loss(_CrossEntropyInEpilogue(*settings, columns), x, head, targets, chunk)


def has_softmax_kernel(x: jax.Array, options: MatmulOptions) -> bool:
    """Whether the head's GEMM can compute the softmax in its epilogue."""
    suits = x.size > 0 and x.dtype == jnp.bfloat16 and is_on_one_device(x)
    if not (suits and (device := devices.current()).has_kernels and allows_kernels(options.backend)):
        return False
    return not options.recipe.matmuls or choose_backend(options.recipe, device, options.backend).name in KERNELS


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _CrossEntropy(Criterion):
    vocab_size: int
    axis: Axis
    z_loss: float

    def __call__(self, logits: Logits, targets: jax.Array) -> tuple[jax.Array, Error]:
        loss, error = loss_and_error(logits.value(), targets, self.vocab_size, self.axis, self.z_loss)
        return loss, Error(error)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _CrossEntropyInEpilogue(_CrossEntropy):
    columns: int
    """Each device's part of the vocabulary, before it was padded for the kernel."""

    def __call__(self, logits: Logits, targets: jax.Array) -> tuple[jax.Array, Error]:
        axis, first = self.axis, self.axis.index() * self.columns
        is_even = axis.size * self.columns <= self.vocab_size
        real = self.columns if is_even else jnp.clip(self.vocab_size - first, 0, self.columns)
        own = jnp.where((targets >= first) & (targets < first + real), targets - first, -1)
        operands = first_order_only("The fused loss", (logits.x, logits.w))
        values, shift, lse, chosen = jax.tree.map(
            lambda each: vary_like(each, targets), softmax.exponentials(*operands, own, real)
        )
        normalizer = _over_devices(lse, axis)
        losses = jnp.where(targets >= 0, normalizer - axis.sum(chosen), 0)
        # The target's 1 goes into the matrix, divided by its row's factor, which a lower bound keeps from vanishing.
        weight = 1 + 2 * self.z_loss * normalizer
        factors = jnp.exp(shift - normalizer) * weight
        bounded = jnp.where((own >= 0) & (jnp.abs(factors) < _LEAST_FACTOR), _LEAST_FACTOR, factors)
        at_targets = (jnp.exp(chosen - normalizer) * weight - 1) / bounded
        values = values.at[jnp.arange(len(own)), own].set(
            at_targets.astype(values.dtype), mode="drop", wrap_negative_indices=False, unique_indices=True
        )
        return jnp.sum(losses) / axis.size, Error(values, jnp.where(targets >= 0, bounded, 0))


def chunked_cross_entropy(
    head: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    targets: jax.Array,
    vocab_size: int,
    split: Split,
    chunk: int,
    z_loss: float = 0.0,
) -> jax.Array:
    """Returns the loss of `fused_cross_entropy` for any `head`, whose logits the backward pass computes again."""

    @jax.checkpoint
    def of_chunk(tokens: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, targets = tokens
        logits = head(x[None])
        return summed_cross_entropy(logits, split.outputs.gather(targets[None], 1), vocab_size, split.outputs, z_loss)

    most = max(chunk // split.outputs.size, 1)  # The head gathers the tokens of all devices of that axis.
    chunks = in_chunks(x, most), in_chunks(split.outputs.local_slice(targets, 1), most)
    return jnp.sum(jax.lax.map(of_chunk, chunks))


def log_probabilities(
    head: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    targets: jax.Array,
    vocab_size: int,
    axis: Axis,
    chunk: int | None,
) -> jax.Array:
    """Returns the float32 log-probability of each target under the logits `head(x)`, or 0 where a target is negative.

    `axis` splits the vocabulary, and the sequences of x and of the result, but not those of `targets`. Given a `chunk`,
    it holds the logits of only so many tokens at a time, and the backward pass computes them again.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)  # The backward pass keeps the logits, and no float32 softmax.
    def of_logits(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return axis.local_slice(-_token_losses(logits, targets, vocab_size, axis)[0], 1)

    @jax.checkpoint
    def of_chunk(tokens: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, targets = tokens
        return of_logits(head(x[None]), axis.gather(targets[None], 1))

    if chunk is None:
        return of_logits(head(x), targets)
    own, most = axis.local_slice(targets, 1), max(chunk // axis.size, 1)
    found = jax.lax.map(of_chunk, (in_chunks(x, most), in_chunks(own, most)))
    return found.ravel()[: own.size].reshape(own.shape)
