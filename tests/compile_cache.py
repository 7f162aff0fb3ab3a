"""One cache of compiled programs for a whole run of the tests: its workers, and the processes that they start.

The cache is a temporary folder, unless JAX_COMPILATION_CACHE_DIR names one that several runs are to share.
"""

import gc
import os
import tempfile
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_MAPPINGS, _MOST_MAPPINGS = Path("/proc/self/maps"), 50_000


def pytest_configure(config):
    if _FOLDER not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="nybble-compiled-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ[_FOLDER] = folder.name


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The cache is a setting of the whole process, which an earlier test's training run may have changed.

    Tests marked `compile` read what the compiler prints, so they must reach it.
    """
    is_used = not item.get_closest_marker("compile") and "without_compile_cache" not in item.fixturenames
    jax.config.update("jax_enable_compilation_cache", is_used)
    jax.config.update("jax_compilation_cache_dir", os.environ[_FOLDER])
    compilation_cache.reset_cache()


def pytest_runtest_makereport(call):
    """Each loaded program takes memory mappings, of which Linux allows a process 65,530. Beyond that, LLVM aborts."""
    if call.duration > 1 and _MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > _MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def without_compile_cache():
    """For tests that serialise an executable, which a CPU cannot do with one that it has loaded from the cache."""
