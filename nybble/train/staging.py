"""The pinned host memory through which a checkpoint leaves the GPUs."""

import math
from typing import Any

import jax
import numpy as np

from nybble.train.errors import UserError
from nybble.train.exhaustion import is_out_of_memory
from nybble.train.xla_flags import HOST_LIMIT

_PINNED = "pinned_host"
_PIECE_BYTES = 1 << 28


def reserve(devices: list[jax.Device], bytes_each: int) -> None:
    """Pinning takes thirty times as long as the copy does, but XLA keeps what it has once pinned."""
    held = []
    try:
        for device in devices:
            piece = jax.device_put(np.zeros(min(bytes_each, _PIECE_BYTES), np.uint8), device)
            on_host = piece.sharding.with_memory_kind(_PINNED)
            held += [jax.device_put(piece, on_host) for _ in range(math.ceil(bytes_each / piece.size))]
        jax.block_until_ready(held)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"cannot pin the {len(devices) * bytes_each / 1e9:.1f} GB of host memory that saving a checkpoint takes: "
            f"{str(error).splitlines()[0]}\nFree some, raise any {HOST_LIMIT} that you have set, or use more machines."
        ) from error


def copy_to_host(arrays: list[jax.Array]) -> list[jax.Array]:
    """Copies in pinned host memory, which are complete when this returns."""
    on_host = [array.sharding.with_memory_kind(_PINNED) for array in arrays]
    return jax.block_until_ready(jax.device_put(arrays, on_host, may_alias=False))


def detached(state: Any) -> Any:
    """With copies of the arrays that are in host memory already. Orbax would write from those that the step donates."""

    def detach(array: Any) -> Any:
        is_on_host = isinstance(array, jax.Array) and array.sharding.memory_kind == _PINNED
        return jax.device_put(array, array.sharding, may_alias=False) if is_on_host else array

    return jax.tree.map(detach, state)
