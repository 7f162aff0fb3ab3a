"""The pinned host memory through which a checkpoint leaves the GPUs."""

import math

import jax
import numpy as np

from nybble.train.distributed.xla_flags import HOST_LIMIT
from nybble.train.errors import UserError, is_out_of_memory

_PINNED = "pinned_host"
_CHUNK_BYTES = 1 << 28


def reserve(devices: list[jax.Device], bytes_each: int) -> None:
    """Pins host memory for a checkpoint now. Pinning takes thirty times as long as the copy, and XLA keeps what it has
    pinned."""
    held = []
    try:
        for device in devices:
            chunk = jax.device_put(np.zeros(min(bytes_each, _CHUNK_BYTES), np.uint8), device)
            on_host = chunk.sharding.with_memory_kind(_PINNED)
            held += [jax.device_put(chunk, on_host) for _ in range(math.ceil(bytes_each / chunk.size))]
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
    return jax.block_until_ready([_pinned_copy(array) for array in arrays])


def detached[T](state: T) -> T:
    """Returns the state with a copy of each array that is in host memory.

    Orbax would otherwise write from those arrays while the next step, to which they are donated, overwrites them.
    """
    return jax.tree.map(lambda array: _pinned_copy(array) if array.sharding.memory_kind == _PINNED else array, state)


def _pinned_copy(array: jax.Array) -> jax.Array:
    on_host = array.sharding.with_memory_kind(_PINNED)
    if array.sharding.memory_kind == _PINNED and next(iter(array.devices())).platform == "cpu":
        # XLA's CPU client refuses to copy an array that a compiled step has placed in host memory.
        shards = {shard.index: shard.data for shard in array.addressable_shards}
        return jax.make_array_from_callback(array.shape, on_host, lambda index: np.array(shards[index]))
    return jax.device_put(array, on_host, may_alias=False)
