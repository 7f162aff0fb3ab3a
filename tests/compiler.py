"""Fixtures that compile for GPUs, down to machine code, on a machine that has none."""

import functools
import os
import re

import jax
import numpy as np
import pytest

_ARCHITECTURES = []


def pytest_addoption(parser):
    parser.addoption("--sm-103", action="store_true", help="Compile the tests marked sm_100 for a B300 instead.")


@functools.cache
def _imaginary(gpu, count):
    from nybble.train.errors import UserError
    from nybble.train.planner.offline import imaginary_gpus
    from nybble.train.schedule.cluster import Cluster

    report = pytest.fail if os.environ.get("NYBBLE_REQUIRE_COMPILER") else pytest.skip
    _ARCHITECTURES.append(gpu.major)
    if gpu.major != _ARCHITECTURES[0]:
        report("Mosaic compiles for one architecture in a process: run the tests marked sm_100 by themselves")
    try:
        return imaginary_gpus(Cluster(gpu, count))
    except UserError:
        report("needs jax-cuda13-plugin, jax-cuda13-pjrt, nvidia-cuda-nvcc and nvidia-nvvm")


@pytest.fixture
def gpus(request):
    """Four H100s that only the compiler believes in, or for a test marked sm_100 eight B200s."""
    from nybble.train.schedule.cluster import GPUS, Gpu

    if request.node.get_closest_marker("sm_100"):
        kind, minor = ("NVIDIA B300", 3) if request.config.getoption("--sm-103") else ("NVIDIA B200", 0)
        return _imaginary(Gpu(kind, 180 * 10**9, 8e12, major=10, minor=minor, cores=148), 8)
    return _imaginary(GPUS["h100"], 4)


@pytest.fixture
def compile_for(gpus, capfd, monkeypatch):
    """Gives the optimised HLO and the kernels' PTX and log, once sure that none spills or serialises products."""
    for kind in ("PTX", "PTXAS"):  # A dump to a folder adds every MLIR pass, which takes longer than compiling.
        monkeypatch.setenv(f"MOSAIC_GPU_DUMP_{kind}", "1")

    def run(function, shapes, dtype, specs=None, parked_bytes=32):
        mesh = jax.sharding.Mesh(np.array(gpus if specs else gpus[:1]), ("fsdp",), (jax.sharding.AxisType.Explicit,))
        arguments = [
            jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))
            for shape, spec in zip(shapes, specs or [jax.P()] * len(shapes), strict=True)
        ]
        with jax.default_device(gpus[0]):
            lowered = function.trace(*arguments).lower()
        hlo = lowered.compile().as_text()
        ptx = capfd.readouterr().out
        assert set(re.findall(r"\.entry (\w+)", ptx)) <= set(re.findall(r"Function properties for (\w+)", ptx))
        # At the register limit ptxas parks a few addresses outside the loops. A spilled tile is hundreds of bytes.
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", ptx))) <= parked_bytes
        assert "serialized" not in ptx
        assert set(re.findall(r"\.target (\w+)", ptx)) == {
            f"sm_{gpus[0].compute_capability.replace('.', '').rstrip('a')}a"
        }
        return hlo, ptx

    return run
