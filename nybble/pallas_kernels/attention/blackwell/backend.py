"""The `blackwell` attention backend: which calls its kernels can run, and the operands and kernels of each."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework.attention_modes import BLOCK, Mode
from nybble.framework.padding import pad_to_multiple
from nybble.pallas_kernels.attention import reference
from nybble.pallas_kernels.attention.blackwell import backward as backward_kernel
from nybble.pallas_kernels.attention.blackwell import forward as forward_kernel
from nybble.pallas_kernels.attention.blackwell.backward import Kernel
from nybble.pallas_kernels.attention.blackwell.factors import Factor, encode_values
from nybble.pallas_kernels.attention.blackwell.forward import Phase
from nybble.pallas_kernels.attention.call import Call, Codes, Operands, Statistics
from nybble.pallas_kernels.attention.rounding import rounded_tiles
from nybble.pallas_kernels.devices import Device

# By the head sizes of q and of v. Tensor memory holds the gradients, and four columns for each token of a step.
_BACKWARD = {
    (64, 64): [Kernel("kv", 64), Kernel("q", 64)],
    (128, 128): [Kernel("kv", 64), Kernel("q", 64)],
    (192, 128): [Kernel("kv", 32), Kernel("q", 64)],
    (256, 256): [Kernel(gradient, 32) for gradient in "kvq"],
}


class Prepared(NamedTuple):
    factors: tuple[Factor, Factor] | None
    """Q and K as the mode quantises them. `checked` marks the first array, so the kernels must read that."""
    operands: Operands


def unsupported_reason(call: Call, device: Device) -> str | None:
    if not device.is_blackwell:
        return "needs a data-centre Blackwell GPU"
    if reason := call.kernels_unsupported_reason:
        return reason
    if call.mode.values is not None and call.dtype != jnp.bfloat16:
        return f"needs bfloat16 in precision {call.mode.name!r}"
    return None


def label(mode: Mode) -> str:
    if mode.codes == jnp.int8:
        return "exact emulation of the scores, native P V"
    return "native scores, exact emulation of P V" if mode.values and mode.values.block else "native"


def prepare(call: Call, given: Operands) -> Prepared:
    """Pads the heads to the kernels' sizes, and quantises Q and K."""
    operands, mode = given.widened(*_sizes(call)), call.mode
    if mode.heads is not None:
        factors = Factor.in_nvfp4(operands.q, mode.heads), Factor.in_nvfp4(operands.k, mode.heads)
        return Prepared(factors, reference.prepare(call, operands))
    if mode.codes is None or not call.rounds_values(given.v.shape[1]):
        return Prepared(None, operands)
    return Prepared(
        (Factor.in_8_bits(operands.q, mode.codes, 1), Factor.in_8_bits(operands.k, mode.codes, BLOCK)), operands
    )


def forward(
    call: Call, prepared: Prepared, sinks: jax.Array | None, round_weights: bool = True
) -> tuple[jax.Array, jax.Array]:
    (phases, rounded), operands = _phases(call, prepared), prepared.operands
    weights = call.mode.values if round_weights and rounded is not None else None
    if weights is not None and weights.block is None:
        phases[0] = phases[0]._replace(v=encode_values(operands.v))
    out, lse = forward_kernel.forward(call, operands, phases, rounded, weights, sinks)
    return out[..., : call.value_size], lse


def backward(
    call: Call, prepared: Prepared, statistics: Statistics, dout: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns dq, dk and dv."""
    (phases, rounded), sizes = _phases(call, prepared), _sizes(call)
    kernels, dout = _BACKWARD[sizes], pad_to_multiple(dout, sizes[1])
    if call.mode.attn_qat and rounded is not None:
        kernels = [each._replace(gradients=each.gradients[0]) for each in kernels if each.gradients != "v"]
        kernels.append(Kernel("v", BLOCK, rounds_weights=True))
    gradients: dict[str, jax.Array] = {}
    for each in kernels:
        gradients |= backward_kernel.backward(call, prepared.operands, phases, rounded, statistics, dout, each)
    dq, dk, dv = (gradients[name] for name in "qkv")
    return dq[..., : call.head_size], dk[..., : call.head_size], dv[..., : call.value_size]


def _phases(call: Call, prepared: Prepared) -> tuple[list[Phase], jax.Array | np.ndarray | None]:
    """Returns the operands of the rounded tiles if there can be any, then those of the others, and which are which."""
    factors, (q, k, v, rounded_v, *_) = prepared
    plain = Phase(*(factors if factors and call.mode.heads else (Factor(q), Factor(k))), v=Codes(v, None))
    if factors is None or not call.rounds_values(v.shape[1]):
        return [plain], None
    rounded = Phase(*factors, v=Codes(rounded_v if call.mode.attn_qat else v, None))
    return [rounded, plain], rounded_tiles(call, prepared.operands)


def _sizes(call: Call) -> tuple[int, int]:
    return next((q, v) for q, v in _BACKWARD if q >= call.head_size and v >= call.value_size)
