"""Compiling a step for GPUs, on a machine that has none."""

import collections
import dataclasses
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import topologies

from nybble.train.errors import UserError
from nybble.train.schedule.cluster import Cluster
from nybble.train.schedule.hlo import parse

_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "{kind}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: {cores}  fpus_per_core: 128  clock_rate_ghz: 1.9  max_blocks_per_multiprocessor: 32
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  memory_bandwidth: 3000000000000  device_memory_size: {memory}
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"  dnn_version: "9.23.0"
}}
"""


def imaginary_gpus(cluster: Cluster) -> Sequence[jax.Device]:
    """Returns GPUs that exist only for the compiler. Mosaic compiles for just one architecture in a process."""
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UserError("Compiling for GPUs needs JAX's CUDA plugin, though no GPU: install nybble's cuda extra.")
    features = "feature_extension: ACCELERATED_FEATURES" * (cluster.gpu.major >= 9)
    description = _DESCRIPTION.format(**vars(cluster.gpu), features=features)
    shape = f"{-(-cluster.count // cluster.per_node)}x1x{min(cluster.count, cluster.per_node)}"
    topology = topologies.get_topology_desc("offline", "cuda", target_config=description, topology=shape)
    return topology.devices[: cluster.count]


@dataclasses.dataclass(frozen=True)
class Compiled:
    peak_bytes: int
    """The peak memory on each device."""
    hlo: str

    @classmethod
    def of(cls, compiled: Any) -> "Compiled":
        """Sums the arguments, temporaries and outputs, since XLA's own figure for the peak counts host memory too."""
        memory = compiled.memory_analysis()
        new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return cls(memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs, compiled.as_text())

    @property
    def kernels(self) -> int:
        return self.hlo.count('custom_call_target="mosaic_gpu')

    @property
    def collectives(self) -> dict[str, int]:
        """How many arrays go into collectives, by kind and dtype, as in `all-gather u8`. One in a loop counts once."""
        counts: collections.Counter[str] = collections.Counter()
        for each in parse(self.hlo).walk():
            if kind := each.collective:
                arrays = each.inputs[:1] if kind == "ragged-all-to-all" else each.inputs
                counts.update(f"{kind} {array.dtype}" for array in arrays)
        return dict(sorted(counts.items()))
