"""Attention through cuDNN's fused kernels.

They support causal masks, causal windows and, from Hopper on, packed documents that are given by their offsets, as
`cudnn_documents.py` describes. Offsets can describe only unbroken documents, and only a limited number of them, which
cannot be checked until the segment ids are known. So each pass chooses on the device between offsets and an explicit
mask. The mask gives the same result, at a cost quadratic in length.

JAX aligns cuDNN's causal mask with the first key, and ours aligns with the last. So if the keys and the queries differ
in length, every mask is explicit.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from nybble.framework.masks import Segments, pad_segments, visible
from nybble.framework.padding import pad_to_multiple
from nybble.framework.types import PyTree
from nybble.pallas_kernels.attention import cudnn_documents
from nybble.pallas_kernels.attention.call import ATTENTION_OUTPUT_NAME, Call
from nybble.pallas_kernels.attention.cudnn_documents import Documents
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.mosaic.private_jax import cudnn_attention

type Arrays = Sequence[jax.Array]
"""A pass's inputs or results, as `cudnn_attention` has them."""

SWITCH_SCOPE = "by_documents"
"""Names the choice between offsets and a mask, whose first branch serves sequences of few documents."""
_LATENT_SIZES = 192, 128
"""On other cards, such as sm_120, cuDNN takes these sizes in the forward pass and refuses them in the backward."""
_MASK_ELEMENTS, _PACKED_ELEMENTS, _PACKED_SEQUENCES = 1 << 28, 1 << 26, 64
"""A larger batch is taken in chunks, which bounds the mask, cuDNN's workspace for documents, and its grid."""


def unsupported_reason(call: Call, device: Device) -> str | None:
    if device.compute_capability is None or device.compute_capability < (8, 0):
        return "needs an NVIDIA GPU, Ampere or later"
    if call.dtype not in (jnp.bfloat16, jnp.float16):
        return "needs bfloat16 or float16"
    is_latent = (call.head_size, call.value_size) == _LATENT_SIZES and (device.is_hopper or device.is_blackwell)
    if not is_latent and (call.head_size % 8 or call.head_size > 128 or call.value_size != call.head_size):
        return "needs one head size for q, k and v, a multiple of 8 up to 128; or, on sm_90 or sm_100, 192 and 128"
    wanted = {
        f"precision {call.mode.name!r}": call.mode.values,
        "soft_cap": call.soft_cap,
        "sinks": call.has_sinks,
        "mask" if call.mask_block == 1 else "block_mask": call.has_block_mask,
        "return_lse": call.options.return_lse,
        "deterministic": call.options.deterministic,
    }
    missing = [name for name, value in wanted.items() if value]
    return f"has no {' and no '.join(missing)}" if missing else None


def attend(call: Call, device: Device, q: jax.Array, k: jax.Array, v: jax.Array, given: Segments | None) -> jax.Array:
    lengths, band = (q.shape[1], k.shape[1]), call.band
    knows_band = not band.offset if band.causal else band.window is None
    # Offsets count elements in 32 bits, and those of a latent attention's sequence take up twice its length.
    has_offsets = (device.compute_capability or (0, 0)) >= (9, 0) and math.prod(q.shape[1:]) < 2**30
    may_pack = knows_band and has_offsets and not band.offset
    multiple = 2 * cudnn_documents.tiers(lengths[0])[-1].pieces if may_pack and given else 2  # Lengths must be even.
    q, k, v = (pad_to_multiple(x, multiple, 1, 1) for x in (q, k, v))
    segments = pad_segments(given, band, len(q), lengths, (q.shape[1], k.shape[1]))
    arguments = jax.tree.map(lambda x: vary_like(x, q, k, v, *segments or ()), (segments, (q, k, v)))
    passes = _Passes(call, needs_mask=not knows_band or segments is not None, may_pack=may_pack and bool(given))
    return _attend(passes, *arguments)[:, : lengths[0]]


@dataclasses.dataclass(frozen=True)
class _Passes:
    call: Call
    needs_mask: bool
    may_pack: bool

    def __call__(self, segments: Segments | None, arrays: Arrays) -> Arrays:
        if self.may_pack:  # The statistics are laid out by the documents of a whole chunk, so batches cannot be joined.
            return jax.custom_batching.sequential_vmap(self._by_offsets_or_mask)(segments, arrays)
        return _joining_batches(self._under_mask if self.needs_mask else lambda _, x: self._fused(x), segments, arrays)

    def _fused(self, arrays: Arrays, documents: Arrays | None = None) -> Arrays:
        call, band = self.call, self.call.band
        window = band.window and min(band.window, arrays[0].shape[1])  # cuDNN holds it in 32 bits.
        return cudnn_attention(arrays, scale=call.scale, causal=band.causal, window=window, documents=documents)

    def _under_mask(self, segments: Segments | None, arrays: Arrays) -> Arrays:
        band, (queries, keys) = self.call.band, (jnp.arange(x.shape[1]) for x in arrays[:2])

        def of_chunk(segments: Segments | None, arrays: Arrays) -> Arrays:
            mask = visible(band, len(keys), segments, queries)
            # cuDNN cannot mask all of a query's keys, so such a query sees the nearest key, and its output is cleared.
            sees_none = ~mask.any(-1, keepdims=True)
            mask |= sees_none & (jnp.clip(queries + band.offset, 0, len(keys) - 1)[:, None] == keys)
            scale, causal = self.call.scale, band.causal and not band.offset
            run = functools.partial(cudnn_attention, scale=scale, causal=causal, window=None, mask=mask[:, None])
            if len(arrays) > 3:
                return run((*arrays[:-1], jnp.where(sees_none[..., None], 0, arrays[-1])))
            out, statistics = run(arrays)
            return jnp.where(sees_none[..., None], 0, out), statistics

        chunks = _chunks(len(arrays[0]), _MASK_ELEMENTS // (len(queries) * len(keys))) if segments else 1
        return _joined(_map(of_chunk, *_split((segments, arrays), chunks)))

    def _by_offsets_or_mask(self, segments: Segments, arrays: Arrays) -> Arrays:
        """Every branch takes or gives statistics of one size, of which it uses what it needs."""
        q, _, v = arrays[:3]
        (batch, length, heads, size), tiers = q.shape, cudnn_documents.tiers(q.shape[1])
        chunks = _chunks(batch, min(_PACKED_ELEMENTS // (length * heads * size), _PACKED_SEQUENCES))
        documents = jax.vmap(Documents.of)(_split(segments.queries, chunks))
        room = cudnn_documents.statistics_size(batch // chunks, length, heads, size, v.shape[3])

        def by_offsets(calls: int, is_whole: bool, arrays: Arrays) -> Arrays:
            run = functools.partial(cudnn_documents.run, self._fused, calls, is_whole)
            return _joined(_map(run, documents, _split(arrays, chunks)))

        def by_mask(arrays: Arrays) -> Arrays:
            if len(arrays) > 3:
                statistics = arrays[3].ravel()[: batch * heads * length].reshape(batch, heads, length)
                return list(self._under_mask(segments, (*arrays[:3], statistics, *arrays[4:])))
            out, statistics = self._under_mask(segments, arrays)
            return [out, pad_to_multiple(statistics.ravel(), chunks * room)]

        # A single call that covers every token has no results to select among.
        branches = [functools.partial(by_offsets, max(calls, 1), calls == 0) for calls in range(len(tiers) + 1)]
        calls = jnp.max(documents.calls)
        index = jnp.where((calls == 1) & jnp.all(segments.queries >= 0), 0, calls)
        with jax.named_scope(SWITCH_SCOPE):
            return lax.switch(jnp.where(jnp.array_equal(*segments), index, len(branches)), [*branches, by_mask], arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(passes: _Passes, segments: Segments | None, qkv: Arrays) -> jax.Array:
    return passes(segments, qkv)[0]


def _forward(passes: _Passes, segments: Segments | None, qkv: Arrays) -> tuple[jax.Array, PyTree]:
    out, statistics = checkpoint_name(passes(segments, qkv), ATTENTION_OUTPUT_NAME)
    return out, (segments, (*qkv, statistics, out))


def _backward(passes: _Passes, saved: PyTree, dout: jax.Array) -> tuple[None, Arrays]:
    segments, arrays = saved
    return None, tuple(passes(segments, (*arrays, dout)))


_attend.defvjp(_forward, _backward)


def _joining_batches(function: Callable[..., Arrays], *arguments: PyTree) -> Arrays:
    """Calls a function that takes each sequence by itself. Under `vmap`, it is given one larger batch."""
    batchable = jax.custom_batching.custom_vmap(function)

    @batchable.def_vmap
    def _(size: int, are_mapped: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        whole = jax.tree.map(lambda x, has: x if has else lax.broadcast(x, (size,)), list(arguments), are_mapped)
        results = _split(_joining_batches(function, *_joined(whole)), size)
        return results, jax.tree.map(lambda _: True, results)

    return batchable(*arguments)


def _chunks(batch: int, most: int) -> int:
    """Returns the fewest equal chunks that have at most `most` sequences, or else one sequence, each."""
    return next(count for count in range(1, batch + 1) if batch % count == 0 and batch // count <= max(most, 1))


def _split(tree: PyTree, chunks: int) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(chunks, -1, *x.shape[1:]), tree)


def _joined(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), tree)


def _map(function: Callable[..., Arrays], *arguments: PyTree) -> Arrays:
    """As `lax.map`, without the copies that XLA makes in a loop of one turn."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return lax.map(lambda each: function(*each), arguments)
    return [x[None] for x in function(*jax.tree.map(lambda x: x[0], arguments))]
