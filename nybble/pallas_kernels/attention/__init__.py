"""Softmax attention on one device."""

import jax.numpy as jnp

from nybble.pallas_kernels import backends
from nybble.pallas_kernels.attention import cudnn
from nybble.pallas_kernels.attention.blackwell import backend as blackwell_backend
from nybble.pallas_kernels.attention.call import Call
from nybble.pallas_kernels.attention.hopper import backend as hopper_backend
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device


def choose_backend(call: Call, device: Device, requested: str = "auto") -> Backend:
    reason = hopper_backend.unsupported_reason(call, device)
    candidates = [
        Backend("hopper", "native" if call.mode.heads is None else "exact emulation", reason),
        Backend("hopper_fp8", "native", "needs precision 'mxfp8' or 'int8'" if call.mode.codes is None else reason),
        Backend("cudnn", "cuDNN", cudnn.unsupported_reason(call, device)),
        Backend("blackwell", blackwell_backend.label(call.mode), blackwell_backend.unsupported_reason(call, device)),
        Backend("reference", "reference"),
    ]
    operation = f"{jnp.dtype(call.dtype)} attention with heads of size {call.head_size} on {device.kind}"
    automatic = ["hopper_fp8", "hopper", "cudnn", "blackwell", "reference"]
    return backends.choose(operation, requested, candidates, automatic)
