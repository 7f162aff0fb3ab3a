"""Attention through cuDNN's fused kernels.

JAX's interface to them knows causal masks only. Any other mask is passed whole, at a cost quadratic in length.
"""

import jax
import jax.numpy as jnp

from nybble.framework.masks import Segments, pad_segments, visible
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels.attention.call import Call
from nybble.pallas_kernels.devices import Device


def obstacle(call: Call, device: Device) -> str | None:
    if device.compute_capability is None or device.compute_capability < (8, 0):
        return "needs an NVIDIA GPU, Ampere or later"
    if call.dtype not in (jnp.bfloat16, jnp.float16):
        return "needs bfloat16 or float16"
    if call.head_size % 8 or call.head_size > 128 or call.value_size != call.head_size:
        return "needs one head size for q, k and v, a multiple of 8 up to 128"
    wanted = {
        f"precision {call.mode.name!r}": call.mode.scores,
        "soft_cap": call.soft_cap,
        "sinks": call.has_sinks,
        "block_mask": call.has_block_mask,
        "return_lse": call.options.return_lse,
        "deterministic": call.options.deterministic,
    }
    missing = [name for name, value in wanted.items() if value]
    return f"has no {' and no '.join(missing)}" if missing else None


def attend(call: Call, q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    length, mask, band = q.shape[1], None, call.band
    padded_ids = pad_segments(Segments.of(segment_ids), band, q.shape[:2], 2)  # cuDNN takes even lengths.
    q, k, v = (pad_to_multiple(x, 2, 1, 1) for x in (q, k, v))
    if band.window is not None or padded_ids is not None:
        positions = jnp.arange(q.shape[1])
        # cuDNN has no empty rows, so padding sees itself, and is cleared below.
        mask = (visible(band, q.shape[1], padded_ids, positions) | (positions[:, None] == positions))[:, None]
    out = jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=call.scale, is_causal=band.causal, implementation="cudnn"
    )[:, :length]
    return out if segment_ids is None else jnp.where(segment_ids[..., None, None] >= 0, out, 0)
