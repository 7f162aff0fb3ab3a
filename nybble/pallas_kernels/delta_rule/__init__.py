"""The gated delta rule on one device.

A backend is a differentiable function with the signature of `reference.delta_rule`. It knows nothing of documents,
which reach it as a decay of zero, nor of padding, which reaches it as tokens that neither decay nor write.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.pallas_kernels import backends
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.delta_rule import chunked, reference
from nybble.pallas_kernels.delta_rule.hopper import backend as hopper
from nybble.pallas_kernels.devices import Device

IMPLEMENTATIONS: dict[str, Callable[..., tuple[jax.Array, jax.Array]]] = {
    "hopper": hopper.delta_rule,
    "chunked": chunked.delta_rule,
    "reference": reference.delta_rule,
}


def unsupported_reason(dtype: DTypeLike, key_size: int, device: Device, has_auto_axes: bool = False) -> str | None:
    """Why the Hopper kernels cannot run a call, if they cannot."""
    if not device.is_hopper:
        return f"it needs a Hopper GPU, not {device.kind}"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"it takes bfloat16, not {jnp.dtype(dtype)}"
    if key_size > hopper.LARGEST_HEAD:
        return f"it takes keys of at most {hopper.LARGEST_HEAD}, not {key_size}"
    return "XLA cannot divide it over a mesh's auto axes; use explicit axes or shard_map" if has_auto_axes else None


def choose_backend(
    dtype: DTypeLike, key_size: int, device: Device, requested: str = "auto", has_auto_axes: bool = False
) -> Backend:
    kernels = Backend("hopper", "native", unsupported_reason(dtype, key_size, device, has_auto_axes))
    candidates = [kernels, Backend("chunked", "XLA"), Backend("reference", "reference")]
    return backends.choose("the gated delta rule", requested, candidates, automatic=["hopper", "chunked"])
