"""The `hopper_fp8` attention backend, which runs `mxfp8` attention on Hopper's FP8 tensor cores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework import attention_modes
from nybble.framework.formats import FORMATS
from nybble.framework.masks import Segments
from nybble.pallas_kernels.attention.call import Call, Codes, Operands, Statistics
from nybble.pallas_kernels.attention.hopper import backend_16bit, encode_fp8, forward_fp8
from nybble.pallas_kernels.devices import Device

_FORMAT = FORMATS["fp8_per_token"]


class Encoded(NamedTuple):
    """The inputs as both passes take them. Q and K are saved only as FP8 codes, in half the memory."""

    q: Codes
    k: Codes
    v: jax.Array
    segments: Segments | None
    block_mask: jax.Array | None


def unsupported_reason(call: Call, device: Device) -> str | None:
    if not call.mode.scores == call.mode.values == _FORMAT:
        return "needs precision 'mxfp8'"
    return backend_16bit.unsupported_reason(call, device)


def prepare(call: Call, given: Operands) -> Encoded:
    q, k, v, _, segments, block_mask = backend_16bit.widen(call, given)
    return Encoded(encode_fp8.encode_heads(q, _FORMAT), encode_fp8.encode_heads(k, _FORMAT), v, segments, block_mask)


def forward(call: Call, operands: Encoded, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    q, k, v, segments, block_mask = operands
    out, lse = forward_fp8.forward(call, q, k, v, encode_fp8.encode_values(v, _FORMAT), segments, block_mask, sinks)
    return out[..., : call.value_size], lse


def backward(
    call: Call, operands: Encoded, statistics: Statistics, dout: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v, segments, block_mask = operands
    decoded = Operands(_decode(q), _decode(k), v, attention_modes.round_values(v, _FORMAT), segments, block_mask)
    return backend_16bit.backward(call, decoded, statistics, dout, codes=(q, k))


def _decode(x: Codes) -> jax.Array:
    return (x.data.astype(jnp.float32) * x.scales.mT[..., None]).astype(jnp.bfloat16)
