"""The `hopper` attention backend: which calls its kernels can run, and which kernels each call takes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from nybble.framework.attention_modes import BLOCK
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels.attention import reference
from nybble.pallas_kernels.attention.call import Call, Operands, Statistics
from nybble.pallas_kernels.attention.hopper import backward_qkv, encode, tiles
from nybble.pallas_kernels.attention.hopper.backward_rounded_dv import rounded_dv
from nybble.pallas_kernels.attention.hopper.forward import forward as forward_kernel
from nybble.pallas_kernels.attention.rounding import rounded_tiles
from nybble.pallas_kernels.attention.scheduler import Geometry, classify_tiles
from nybble.pallas_kernels.devices import Device


def unsupported_reason(call: Call, device: Device) -> str | None:
    if not device.is_hopper:
        return "needs a Hopper GPU"
    if reason := call.kernels_unsupported_reason:
        return reason
    if call.mode.values is not None and (call.dtype != jnp.bfloat16 or tiles.FORWARD[_sizes(call)].step != BLOCK):
        return f"needs bfloat16 and head sizes up to 192, or 128 for v, in precision {call.mode.name!r}"
    return None


def prepare(call: Call, given: Operands) -> Operands:
    """Rounds the inputs of an emulated mode, or adds the codes of q and k in an 8-bit one."""
    if (dtype := call.mode.codes) is None:
        return reference.prepare(call, given)
    if not call.rounds_values(given.v.shape[1]):
        return given
    (q, k, *_) = widened = given.widened(*_sizes(call))
    of_queries, of_keys = _encoded_blocks(call, widened)
    codes = encode.encode_heads(q, dtype, True, of_queries), encode.encode_heads(k, dtype, False, of_keys)
    return given._replace(codes=codes)


def _encoded_blocks(call: Call, operands: Operands) -> tuple[jax.Array | None, jax.Array | None]:
    """Marks the blocks of queries and of keys whose codes the kernels read. Short documents have few."""
    if operands.segments is None:
        return None, None
    geometry = Geometry.of(call.band, operands.q.shape[1], operands.k.shape[1])
    read = jnp.asarray(classify_tiles(geometry, operands.segments, BLOCK)[0] & rounded_tiles(call, operands))
    return read.any(2), read.any(1)


def forward(
    call: Call, operands: Operands, sinks: jax.Array | None, round_weights: bool = True
) -> tuple[jax.Array, jax.Array]:
    operands = operands.widened(*_sizes(call))
    value_codes = operands.codes and encode.encode_values(operands.v, _encoded_blocks(call, operands)[1])
    chosen = tiles.forward_kernel(_sizes(call), value_codes is not None, operands.rounded_v is not None)
    if not round_weights:  # The operands have been rounded already.
        call = dataclasses.replace(call, options=dataclasses.replace(call.options, precision="bf16"))
    out, lse = forward_kernel(call, operands, value_codes, sinks, chosen)
    return out[..., : call.value_size], lse


def backward(
    call: Call, operands: Operands, statistics: Statistics, dout: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns dq, dk and dv."""
    sizes, rounds_dv = _sizes(call), call.mode.attn_qat and operands.rounded_v is not None
    operands, dout = operands.widened(*sizes), pad_to_multiple(dout, sizes[1])
    kernels = tiles.backward_kernels(
        sizes, separate=rounds_dv or call.options.deterministic, has_codes=operands.codes is not None
    )
    gradients: dict[str, jax.Array] = {}
    if rounds_dv:
        gradients["v"] = rounded_dv(call, operands, statistics.lse, dout)
        kernels = [dataclasses.replace(each, gradients=each.gradients.replace("v", "")) for each in kernels]
    for each in kernels:
        # A kernel that adds to an array in place has no batching rule.
        run = jax.custom_batching.sequential_vmap(functools.partial(backward_qkv.backward, call, tiles=each))
        gradients |= run(operands, statistics, dout)
    dq, dk, dv = (gradients[name] for name in "qkv")
    return dq[..., : call.head_size], dk[..., : call.head_size], dv[..., : call.value_size]


def _sizes(call: Call) -> tuple[int, int]:
    sizes = tiles.padded_sizes(call.head_size, call.value_size)
    assert sizes is not None
    return sizes
