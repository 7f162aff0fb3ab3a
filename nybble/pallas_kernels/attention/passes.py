"""Attention's two passes on one device: the padding and statistics that our backends share."""

import dataclasses
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework.attention_modes import BLOCK
from nybble.framework.first_order import first_order_only
from nybble.framework.masks import Segments, pad_segments
from nybble.framework.padding import pad_to_multiple, round_up
from nybble.framework.types import PyTree
from nybble.pallas_kernels.attention import reference
from nybble.pallas_kernels.attention.blackwell import checks as checked_blackwell
from nybble.pallas_kernels.attention.call import Call, Operands, Statistics
from nybble.pallas_kernels.attention.hopper import backend as hopper_backend


class Results(NamedTuple):
    out: jax.Array
    unrounded: jax.Array
    """The output that the backward pass uses. Under Attn-QAT it is computed from the unrounded weights."""
    lse: jax.Array
    """float32[batch, seq, heads]."""


@dataclasses.dataclass(frozen=True)
class AttentionPasses:
    call: Call
    backend: str

    def prepare(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: Segments | None, block_mask: jax.Array | None = None
    ) -> PyTree:
        """Returns the inputs as both of the backend's passes take them: padded, and rounded as the mode says."""
        (q, k, v), lengths = self._guarded((q, k, v)), (q.shape[1], k.shape[1])
        q, k, v = (pad_to_multiple(x, self._padded(x.shape[1]), 1, 1) for x in (q, k, v))
        padded = q.shape[1], k.shape[1]
        segments = pad_segments(segments, self.call.band, len(q), lengths, padded)
        if block_mask is not None and self.call.mask_block == 1:
            block_mask = pad_to_multiple(block_mask, *padded)
        return self._implementation.prepare(self.call, Operands(q, k, v, None, segments, block_mask))

    def forward(self, operands: PyTree, sinks: jax.Array | None, length: int) -> Results:
        out, lse = self._implementation.forward(self.call, operands, self._guarded(sinks))
        unrounded = out
        if self.call.mode.attn_qat and self.call.rounds_values(length):  # XLA drops this if nothing is differentiated.
            unrounded = self._implementation.forward(self.call, operands, sinks, round_weights=False)[0]
        return Results(*(x[:, :length] for x in (out, unrounded, lse.mT)))

    def backward(self, operands: PyTree, lse: jax.Array, delta: jax.Array, dout: jax.Array) -> list[jax.Array]:
        """Returns the gradients of q, k and v.

        `lse` and `delta` are [batch, seq, heads], over all of a query's keys.
        """
        (delta, dout), length = self._guarded((delta, dout)), dout.shape[1]
        padded = self._padded(length)
        # Infinity gives the padding's queries weights of zero.
        lse = jnp.pad(lse.mT, ((0, 0), (0, 0), (0, padded - length)), constant_values=jnp.inf)
        statistics, dout = Statistics(lse, pad_to_multiple(delta.mT, padded)), pad_to_multiple(dout, padded, 1, 1)
        gradients = self._implementation.backward(self.call, operands, statistics, dout)
        lengths = length, *[length + self.call.offset] * 2
        return [x[:, :real].astype(self.call.dtype) for x, real in zip(gradients, lengths, strict=True)]

    def _guarded[T](self, arrays: T) -> T:
        """Makes higher derivatives raise, except through the unrounded reference, which supports them."""
        if self.backend == "reference" and self.call.mode.values is None:
            return arrays
        return first_order_only(f"Attention in {self.call.mode.name!r} on backend {self.backend!r}", arrays)

    def _padded(self, length: int) -> int:
        is_one_short_block = self.backend == "reference" and length < BLOCK and not self.call.rounds_values(length)
        return length if is_one_short_block else round_up(length, BLOCK)

    @property
    def _implementation(self) -> ModuleType:
        return {"reference": reference, "blackwell": checked_blackwell}.get(self.backend, hopper_backend)


def delta_of(out: jax.Array, dout: jax.Array, dlse: jax.Array) -> jax.Array:
    """Returns delta in dS = P * (dP - delta), as [batch, seq, heads]."""
    products = dout.astype(jnp.float32) * out.astype(jnp.float32)
    # The array is flattened so that XLA cannot move a later transpose ahead of this sum, which is several times slower.
    return jax.lax.optimization_barrier(jnp.sum(products.reshape(-1, dout.shape[3]), 1)).reshape(dlse.shape) - dlse
