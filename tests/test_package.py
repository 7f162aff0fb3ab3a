import subprocess
import sys

PROBE = """
import sys

import nybble

heavy = {"orbax", "grain", "yaml", "ruamel"} & {name.partition(".")[0] for name in sys.modules}
assert not heavy, heavy

import jax

# JAX refuses this setting once a backend has started.
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
"""


def test_importing_nybble_loads_no_trainer_library_and_starts_no_backend(pytestconfig):
    result = subprocess.run([sys.executable, "-c", PROBE], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


PATCHES = """
import importlib
import os
import pkgutil
import sys
import types

import flax.nnx, grain, jax, optax, orbax.checkpoint
from jax.experimental.mosaic import gpu
from jax.experimental.pallas import mosaic_gpu

# Without the CUDA plugin, Mosaic has no extension whose functions could be replaced.
library = gpu.fragmented_array.mgpu_lib = gpu.fragmented_array.mgpu_lib or types.ModuleType("library")
if getattr(library, "_mosaic_gpu_ext", None) is None:
    library._mosaic_gpu_ext = types.ModuleType("extension")
    library._mosaic_gpu_ext._get_ptxas_isa_version = lambda: 0


def functions():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(("jax", "flax"))]
    owners = [library._mosaic_gpu_ext, *modules]
    owners += [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items() if callable(value)}


before, settings, environment = functions(), dict(jax.config.values), dict(os.environ)

import nybble

for module in pkgutil.walk_packages(nybble.__path__, "nybble."):
    if not module.name.endswith(("__main__", "harness", "torch_families", "torch_peers", "torch_step")):
        importlib.import_module(module.name)
with nybble.pallas_kernels.mosaic.private_jax.remembering_ptxas_version():
    pass

after = functions()
assert not (replaced := [key for key, value in before.items() if after.get(key) is not value]), replaced
assert not (changed := [name for name, value in settings.items() if jax.config.values[name] != value]), changed
assert not (changed := [name for name, _ in os.environ.items() ^ environment.items() if "XLA" in name]), changed
"""


def test_importing_any_module_patches_nothing_in_jax_or_flax(pytestconfig):
    result = subprocess.run([sys.executable, "-c", PATCHES], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
