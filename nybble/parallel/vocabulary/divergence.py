"""The KL divergence of a student's next-token distribution from a teacher's, a chunk of tokens at a time.

With p the teacher's softmax and q the student's, both at temperature T, a token's loss is T² sum(p log(p / q)), and
its gradient with respect to the student's logits is T (q - p). The vocabulary may be split between devices.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework.types import PyTree
from nybble.pallas_kernels.linear.dense import unquantized_matmul
from nybble.parallel.axis import Axis
from nybble.parallel.vocabulary.head import Criterion, Error, Head, Logits, fused_head_loss, in_chunks


class Divergence(NamedTuple):
    """One device's share of sums over the tokens that count."""

    loss: jax.Array
    agreement: jax.Array
    """The tokens after which both models find the same token likeliest."""


@dataclasses.dataclass(frozen=True)
class Softmaxes:
    """How the two models' logits become distributions."""

    vocab_size: int
    teacher_vocab_size: int
    """Models with one tokenizer may pad their vocabularies differently. Only the student's ids are compared."""
    temperature: float
    axis: Axis
    """The axis that splits both vocabularies."""

    def aligned(self, of_teacher: jax.Array, columns: int) -> jax.Array:
        """Gives this device the teacher's entries, along the last axis, for the student's `columns` that it has."""
        if of_teacher.shape[-1] == columns:
            return of_teacher
        whole = self.axis.gather(of_teacher, of_teacher.ndim - 1)[..., : columns * self.axis.size]
        padding = [*[(0, 0)] * (whole.ndim - 1), (0, columns * self.axis.size - whole.shape[-1])]
        return self.axis.local_slice(jnp.pad(whole, padding), whole.ndim - 1)

    def compare(self, logits: jax.Array, of_teacher: jax.Array, counts: jax.Array) -> tuple[Divergence, jax.Array]:
        """Returns the sums over the rows where `counts` is true, and the whole loss's gradient for `logits`."""
        ids = self.axis.index() * logits.shape[-1] + jnp.arange(logits.shape[-1])
        is_known, is_taught = ids < self.vocab_size, ids < min(self.vocab_size, self.teacher_vocab_size)
        (log_q, best), (log_p, teachers_best) = (
            self._log_softmax(each, valid, ids) for each, valid in ((logits, is_known), (of_teacher, is_taught))
        )
        terms = jnp.exp(log_p) * jnp.where(is_taught, log_p - log_q, 0)
        loss = self.temperature**2 * jnp.sum(jnp.where(counts, jnp.sum(terms, -1), 0))
        agreement = jnp.sum(counts & (best == teachers_best), dtype=jnp.float32) / self.axis.size
        error = jnp.where(counts[..., None], self.temperature * (jnp.exp(log_q) - jnp.exp(log_p)), 0)
        return Divergence(loss, agreement), error.astype(logits.dtype)

    def _log_softmax(self, logits: jax.Array, is_valid: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Also returns the first id that has the largest logit."""
        wide = jnp.where(is_valid, logits.astype(jnp.float32) / self.temperature, -jnp.inf)
        top = jnp.max(self._of_all_devices(jnp.max(jax.lax.stop_gradient(wide), -1)), 0)[..., None]
        total = jnp.sum(self._of_all_devices(jnp.sum(jnp.exp(wide - top), -1)), 0)[..., None]
        best = jnp.min(self._of_all_devices(jnp.min(jnp.where(wide == top, ids, self.vocab_size), -1)), 0)
        return wide - top - jnp.log(total), best

    def _of_all_devices(self, x: jax.Array) -> jax.Array:
        return self.axis.gather(x[None], 0)


def fused_divergence(
    student: tuple[jax.Array, Head], teacher: tuple[jax.Array, Head], counts: jax.Array, how: Softmaxes, chunk: int
) -> Divergence:
    """Takes each model's head with its input, [batch, seq, K]. The teacher's gets no gradient.

    `counts` marks the tokens to sum over, in whole sequences where the heads' split gathers those of their inputs.
    """
    (x, head), (hidden, of_teacher) = student, jax.lax.stop_gradient((teacher[0], teacher[1].w))
    of_teacher = teacher[1].options.split.gather(of_teacher.astype(hidden.dtype))
    criterion = _FromTeacher(how.aligned(of_teacher, head.options.split.shape(head.w)[1]), how)
    return fused_head_loss(criterion, x, head, (how.axis.gather(hidden, 1), counts), chunk)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _FromTeacher(Criterion):
    head: jax.Array
    how: Softmaxes = dataclasses.field(metadata={"static": True})

    def __call__(self, logits: Logits, per_token: PyTree) -> tuple[Divergence, Error]:
        hidden, counts = per_token
        sums, error = self.how.compare(logits.value(), unquantized_matmul(hidden, self.head), counts)
        return sums, Error(error)


type _AnyHead = tuple[jax.Array, Callable[[jax.Array], jax.Array]]


def chunked_divergence(
    student: _AnyHead, teacher: _AnyHead, counts: jax.Array, how: Softmaxes, chunk: int
) -> Divergence:
    """Returns `fused_divergence` for heads that are any function. The backward pass computes their logits again."""

    @jax.checkpoint
    def of_chunk(tokens: tuple[jax.Array, ...]) -> Divergence:
        x, hidden, counts = (each[None] for each in tokens)
        logits, of_teacher = student[1](x), jax.lax.stop_gradient(teacher[1](hidden))
        return how.compare(logits, how.aligned(of_teacher, logits.shape[-1]), how.axis.gather(counts, 1))[0]

    most = max(chunk // how.axis.size, 1)  # A head gathers the tokens of all devices of that axis.
    chunks = tuple(in_chunks(each, most) for each in (student[0], teacher[0], how.axis.local_slice(counts, 1)))
    return jax.tree.map(jnp.sum, jax.lax.map(of_chunk, chunks))
