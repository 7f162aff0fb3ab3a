"""The `hopper` attention backend: which calls its 16-bit kernels can run, and which kernels each call takes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from nybble.framework.attention_modes import BLOCK
from nybble.framework.masks import PADDING
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels.attention import reference
from nybble.pallas_kernels.attention.call import Call, Codes, Operands, Statistics
from nybble.pallas_kernels.attention.hopper import backward_qkv, forward_16bit, tiles
from nybble.pallas_kernels.attention.hopper.backward_rounded_dv import rounded_dv
from nybble.pallas_kernels.devices import Device


def unsupported_reason(call: Call, device: Device) -> str | None:
    if not device.is_hopper:
        return "needs a Hopper GPU"
    if call.dtype not in (jnp.bfloat16, jnp.float16):
        return "needs bfloat16 or float16"
    if call.mask_block == 1:
        return "has no mask of single tokens"
    if (sizes := tiles.padded_sizes(call.head_size, call.value_size)) is None:
        return "needs head sizes up to 256"
    if call.mode.values is not None and (call.dtype != jnp.bfloat16 or tiles.FORWARD[sizes].step != BLOCK):
        return f"needs bfloat16 and head sizes up to 192, or 128 for v, in precision {call.mode.name!r}"
    return None


prepare = reference.prepare


def forward(
    call: Call, operands: Operands, sinks: jax.Array | None, round_weights: bool = True
) -> tuple[jax.Array, jax.Array]:
    if not round_weights:  # The operands have been rounded already.
        call = dataclasses.replace(call, options=dataclasses.replace(call.options, precision="bf16"))
    out, lse = forward_16bit.forward(call, widen(call, operands), sinks, tiles.FORWARD[_sizes(call)])
    return out[..., : call.value_size], lse


def backward(
    call: Call, operands: Operands, statistics: Statistics, dout: jax.Array, codes: tuple[Codes, Codes] | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns dq, dk and dv. If the FP8 `codes` of q and k are given, the scores are recomputed from them."""
    sizes, rounds_dv = _sizes(call), call.mode.attn_qat and operands.rounded_v is not None
    operands, dout = widen(call, operands), pad_to_multiple(dout, sizes[1])
    kernels = tiles.backward_kernels(
        sizes, separate=rounds_dv or call.options.deterministic, has_codes=codes is not None
    )
    gradients: dict[str, jax.Array] = {}
    if rounds_dv:
        gradients["v"] = rounded_dv(call, operands, statistics.lse, dout)
        kernels = [dataclasses.replace(each, gradients=each.gradients.replace("v", "")) for each in kernels]
    for each in kernels:
        # A kernel that adds to an array in place has no batching rule.
        run = jax.custom_batching.sequential_vmap(functools.partial(backward_qkv.backward, call, tiles=each))
        gradients |= run(operands, codes, statistics, dout)
    dq, dk, dv = (gradients[name] for name in "qkv")
    return dq[..., : call.head_size], dk[..., : call.head_size], dv[..., : call.value_size]


def _sizes(call: Call) -> tuple[int, int]:
    sizes = tiles.padded_sizes(call.head_size, call.value_size)
    assert sizes is not None
    return sizes


def widen(call: Call, operands: Operands) -> Operands:
    """Pads the heads to the kernels' sizes, and gives all padding tokens the same segment id."""
    (q, k, v, rounded_v, segments, block_mask), (head_size, value_size) = operands, _sizes(call)
    q, k, v = pad_to_multiple(q, head_size), pad_to_multiple(k, head_size), pad_to_multiple(v, value_size)
    rounded_v = None if rounded_v is None else pad_to_multiple(rounded_v, value_size)
    return Operands(q, k, v, rounded_v, jax.tree.map(lambda ids: jnp.maximum(ids, PADDING), segments), block_mask)
