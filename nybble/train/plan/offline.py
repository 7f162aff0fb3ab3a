"""GPUs that the compiler believes in, on a machine that has none."""

import importlib.util
from collections.abc import Sequence

import jax
from jax.experimental import topologies

from nybble.train.errors import UserError

_HOPPER = """
platform_name: "CUDA"
device_description_str: "{kind}"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.9  max_blocks_per_multiprocessor: 32
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  memory_bandwidth: 3000000000000  device_memory_size: {memory}
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"  dnn_version: "9.23.0"
}}
"""


def hopper_gpus(
    count: int, per_node: int = 8, kind: str = "NVIDIA H100 80GB HBM3", memory: int = 80 * 10**9
) -> Sequence[jax.Device]:
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        raise UserError("Compiling for GPUs needs JAX's CUDA plugin, though no GPU: pip install 'nybble[cuda]'")
    nodes, description = -(-count // per_node), _HOPPER.format(kind=kind, memory=memory)
    topology = f"{nodes}x1x{min(count, per_node)}"
    return topologies.get_topology_desc("offline", "cuda", target_config=description, topology=topology).devices[:count]
