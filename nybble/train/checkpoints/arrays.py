"""Reads and writes sharded arrays through TensorStore, in the layout that Orbax gives a tree.

Each array is in Zarr's second format, under its path with dots between the keys. On a disk Orbax packs them all into
an OCDBT database. In a bucket each chunk is an object.
"""

import functools
import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import tensorstore as ts

from nybble.train.checkpoints import staging
from nybble.train.distributed import processes

_THREADS = 16
"""How many arrays are read, or shards written, at once. This bounds the host memory that they take."""
_CHUNK_BYTES = 1 << 28
"""A chunk goes up in one request, which S3 limits to 5 GB."""
_INDEX_CACHE_BYTES = 100_000_000


def read_arrays(
    folder: ts.KvStore, wanted: Mapping[str, jax.ShapeDtypeStruct | None]
) -> dict[str, jax.Array | np.ndarray]:
    """Reads each array with the sharding given, touching only this process's shards, or for None as a whole NumPy
    array."""
    if folder.read("manifest.ocdbt").result().state == "value":
        cache = {"total_bytes_limit": _INDEX_CACHE_BYTES}
        folder = ts.KvStore.open({"driver": "ocdbt", "base": folder.spec(), "cache_pool": cache}).result()

    def read(name: str, like: jax.ShapeDtypeStruct | None) -> jax.Array | np.ndarray:
        spec = {"driver": "zarr", "fill_missing_data_reads": False}
        stored = ts.open(spec, kvstore=_folder_of(name, folder), read=True).result()
        if like is None:
            return stored.read().result()
        start_reading = functools.cache(lambda index: stored[index].read())
        for index in like.sharding.addressable_devices_indices_map(like.shape).values():
            start_reading(index)
        array = jax.make_array_from_callback(like.shape, like.sharding, lambda index: start_reading(index).result())
        return array.block_until_ready()

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(wanted, pool.map(read, wanted, wanted.values()), strict=True))


class HostShards:
    """Copies in pinned host memory of the shards that this process is to write. The arrays may then be donated."""

    def __init__(self, arrays: Mapping[str, jax.Array]) -> None:
        self._metadata = {name: _zarr_metadata(array) for name, array in arrays.items()}
        shards = []
        # The replicas of a shard take turns, largest arrays first, so that every process uploads about as much.
        for turn, (name, array) in enumerate(sorted(arrays.items(), key=lambda item: -item[1].nbytes)):
            indices = array.sharding.devices_indices_map(array.shape).values()
            replica = turn % (len(indices) // len(set(indices)))
            shards += [(name, shard) for shard in array.addressable_shards if shard.replica_id == replica]
        self._places = [(name, shard.index) for name, shard in shards]
        self._copies = dict(enumerate(staging.copy_to_host([shard.data for _, shard in shards])))

    def write(self, folder: ts.KvStore) -> None:
        """Write the shards, releasing each copy in turn. Process 0 also writes the arrays' metadata."""

        def open_array(name: str) -> ts.TensorStore:
            spec = {"driver": "zarr", "metadata": self._metadata[name], "store_data_equal_to_fill_value": True}
            return ts.open(spec, kvstore=_folder_of(name, folder), open=True, assume_metadata=True).result()

        def write_shard(number: int) -> None:
            name, index = self._places[number]
            content = np.asarray(self._copies.pop(number))
            open_array(name)[index].write(content, can_reference_source_data_indefinitely=True).result()

        def write_metadata(name: str) -> None:
            _folder_of(name, folder)[".zarray"] = json.dumps(open_array(name).spec().to_json()["metadata"])

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(write_shard, range(len(self._places))))
            if processes.is_leader():
                list(pool.map(write_metadata, self._metadata))


def _folder_of(name: str, folder: ts.KvStore) -> ts.KvStore:
    return folder / f"{name.replace('/', '.')}/"


def _zarr_metadata(array: jax.Array) -> dict[str, object]:
    """A chunk never spans two shards, so no two processes write to one object."""
    chunk = list(array.sharding.shard_shape(array.shape))
    for axis in range(array.ndim):
        while chunk[axis] % 2 == 0 and math.prod(chunk) * array.itemsize > _CHUNK_BYTES:
            chunk[axis] //= 2
    # NumPy has no type string for BF16 or the 8-bit floats, which TensorStore knows by name.
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype.name
    return {"shape": array.shape, "chunks": chunk, "dtype": dtype, "compressor": {"id": "zstd"}}
