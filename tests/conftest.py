import gc
import os
from pathlib import Path

import pytest

# Set before JAX starts, and inherited by the processes that tests launch.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# An interpreted warpgroup blocks one of XLA's threads while it waits at a barrier, so a thread per core can deadlock.
os.environ.setdefault("PJRT_NPROC", "16")
# The interpreter's matmuls are small, and between them BLAS's idle threads would spin on the other worker's core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a GPU, timing the candidates for each of XLA's own products takes longer than the tests that run them.
if Path("/dev/nvidiactl").exists() and "xla_gpu_autotune_level" not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
# Tracing makes millions of small objects, and at its default pace the collector takes a tenth of the time.
gc.set_threshold(100_000)

pytest_plugins = ["compile_cache", "compiler", "interpreter", "rotation"]


def pytest_addoption(parser):
    parser.addoption("--reference-data", type=Path, help="A folder that holds golden/ and corpus/.")
    parser.addoption("--transformers-python", type=Path, help="An interpreter that has PyTorch and transformers.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Put the `long` tests at the heads of the workers' shares. No worker can steal the test that another has next."""
    workers, count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")), len(items)
    long = [item for item in items if item.get_closest_marker("long")]
    items[:] = [item for item in items if item not in long]
    for worker in range(workers):
        head = worker * count // workers
        items[head:head] = long[worker::workers]


def pytest_sessionfinish():
    """pytest ends with several full collections, which would each walk every program that JAX has cached."""
    gc.freeze()


@pytest.fixture(scope="session")
def reference_data(request):
    folder = request.config.getoption("--reference-data")
    if folder is None:
        pytest.skip("needs data from outside the repository: pass --reference-data=FOLDER")
    return folder


def pytest_runtest_setup(item):
    import jax

    from nybble.pallas_kernels import devices

    # Compiling is most of these tests' time, and LLVM's passes are half of that. XLA's own still run, and so do LLVM's
    # where a test is about the formats' last bits.
    is_of_bits = item.path.parent.name == "framework" or item.path.name == "test_quantize.py"
    is_for_cpu = jax.default_backend() == "cpu" and not item.get_closest_marker("compile")
    jax.config.update("jax_disable_most_optimizations", is_for_cpu and not is_of_bits)
    if item.get_closest_marker("gpu") and not devices.current().is_hopper:
        pytest.skip("needs a Hopper GPU")
