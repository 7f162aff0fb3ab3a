"""Next-token cross-entropy, over a vocabulary that may be split between devices."""

import functools

import jax
import jax.numpy as jnp

from nybble.parallel.axis import NO_AXIS, Axis


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def summed_cross_entropy(logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis = NO_AXIS) -> jax.Array:
    """The float32 loss, summed over the positions whose target is not negative. Logits beyond `vocab_size` are padding.

    Each device of `axis` has a part of the vocabulary. It returns an equal share of the loss, and gets the whole
    loss's gradient for its own logits.
    """
    return _forward(logits, targets, vocab_size, axis)[0]


# Written out so that the backward pass keeps the logits as they are, and no float32 copy of their softmax.
def _forward(logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis) -> tuple[jax.Array, tuple]:
    wide, is_target = _widen(logits, targets, vocab_size, axis)
    normalizer = jax.nn.logsumexp(wide, -1)
    if axis:
        normalizer = jax.nn.logsumexp(axis.gather(normalizer[None], 0), 0)
    chosen = axis.sum(jnp.sum(jnp.where(is_target, wide, 0), -1))
    return jnp.sum(jnp.where(targets >= 0, normalizer - chosen, 0)) / axis.size, (logits, targets, normalizer)


def _backward(vocab_size: int, axis: Axis, saved: tuple, cotangent: jax.Array) -> tuple[jax.Array, None]:
    logits, targets, normalizer = saved
    wide, is_target = _widen(logits, targets, vocab_size, axis)
    error = jnp.exp(wide - normalizer[..., None]) - is_target
    return jnp.where(targets[..., None] >= 0, error * cotangent, 0).astype(logits.dtype), None


summed_cross_entropy.defvjp(_forward, _backward)


def loss_and_error(logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis) -> tuple[jax.Array, jax.Array]:
    """`summed_cross_entropy` of an even number of rows, and its gradient, which takes the place of the logits.

    It goes half at a time, since XLA overwrites what cuBLAS wrote only if a loop updates it.
    """
    loss, (_, *rest) = _forward(logits, targets, vocab_size, axis)
    half = len(logits) // 2

    def overwrite(index: jax.Array, buffer: jax.Array) -> jax.Array:
        saved = tuple(jax.lax.dynamic_slice_in_dim(each, index * half, half) for each in (buffer, *rest))
        error, _ = _backward(vocab_size, axis, saved, jnp.float32(1))
        return jax.lax.dynamic_update_slice_in_dim(buffer, error, index * half, 0)

    return loss, jax.lax.fori_loop(jnp.uint32(0), jnp.uint32(2), overwrite, logits)


def _widen(logits: jax.Array, targets: jax.Array, vocab_size: int, axis: Axis) -> tuple[jax.Array, jax.Array]:
    """The logits in float32, and which of them are the targets'."""
    wide, ids = logits.astype(jnp.float32), axis.index() * logits.shape[-1] + jnp.arange(logits.shape[-1])
    if axis.size * logits.shape[-1] > vocab_size:
        wide = jnp.where(ids < vocab_size, wide, -jnp.inf)
    return wide, targets[..., None] == ids
