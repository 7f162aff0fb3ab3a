import os
import subprocess
import sys

import jax
import pytest

from nybble.train.config.mesh import MeshConfig
from nybble.train.distributed import xla_flags

SCHEDULER = "--xla_gpu_enable_latency_hiding_scheduler"


def test_xla_accepts_them_in_its_variable():
    # An unknown flag or value aborts the process.
    environment = os.environ | {"XLA_FLAGS": xla_flags.with_defaults(""), "JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", "import jax; jax.devices()"], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr[:500]


def test_xla_accepts_them_as_compiler_options():
    assert jax.jit(lambda x: x + 1, compiler_options=xla_flags.OVERLAP)(1) == 2


def test_the_users_flags_win():
    flags = xla_flags.with_defaults(f"{SCHEDULER}=false --xla_dump_to=Dump").split()
    assert flags[-2:] == [f"{SCHEDULER}=false", "--xla_dump_to=Dump"]
    assert len(flags) == len(xla_flags.OVERLAP) + 1
    assert xla_flags.with_defaults("flags.txt") == "flags.txt"


@pytest.mark.parametrize(
    ("visible", "in_job", "mesh", "applied"),
    [
        ("0,1", False, {}, True),
        ("0,1", False, {"data": 1, "fsdp": 2}, True),
        ("0", True, {}, True),
        ("0", False, {}, False),
        ("0,1", False, {"data": 1}, False),
        ("-1", True, {}, False),
    ],
)
def test_only_a_run_on_several_gpus_gets_them(monkeypatch, visible, in_job, mesh, applied):
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: in_job)
    xla_flags.apply_defaults(MeshConfig(**mesh))
    assert (f"{SCHEDULER}=true" in os.environ["XLA_FLAGS"]) == applied


def test_all_of_the_hosts_memory_may_be_pinned_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setenv(xla_flags.HOST_LIMIT, "3")
    xla_flags.apply_defaults(MeshConfig(data=1))
    assert os.environ.pop(xla_flags.HOST_LIMIT) == "3"
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 500 << 18, "SC_PAGE_SIZE": 4096}.get)
    xla_flags.apply_defaults(MeshConfig(data=1))
    assert os.environ[xla_flags.HOST_LIMIT] == "500"


def test_the_docs_list_each(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "clusters.md").read_text()
    assert [name for name in xla_flags.OVERLAP if name not in page] == []


def test_the_step_uses_cublas_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    assert xla_flags.for_step() == {"xla_gpu_enable_triton_gemm": False}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert xla_flags.for_step() == {}
