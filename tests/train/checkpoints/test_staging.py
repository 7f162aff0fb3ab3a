import contextlib
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from meshes import on_mesh

from nybble.train.checkpoints import Checkpoints, staging
from nybble.train.distributed.xla_flags import HOST_LIMIT
from nybble.train.storage.remote import Remote

RESERVE_2_GIB = """
import jax

from nybble.train.checkpoints import staging
from nybble.train.errors import UserError

try:
    staging.reserve(jax.devices()[:1], 2**31)
except UserError as error:
    print(error)
"""


def test_only_arrays_in_host_memory_are_copied():
    on_device = jax.numpy.arange(8.0)
    on_host = jax.device_put(on_device, on_device.sharding.with_memory_kind("pinned_host"))
    same, copy = staging.detached([on_device, on_host])
    assert same is on_device and copy.unsafe_buffer_pointer() != on_host.unsafe_buffer_pointer()
    np.testing.assert_array_equal(copy, on_host)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["default", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("remote", [False, True], ids=["disk", "bucket"])
def test_offloaded_moments_train_on_while_they_are_written(tmp_path, remote, device):
    """`device` only selects the marker, so that this runs both with the CPU tests and with the GPU tests."""
    program, state, batch = on_mesh("model.layers=1", "mesh.offload_optimizer=true")
    state, _ = program.train_step(state, batch)
    expected = jax.tree.map(np.array, staging.detached(state))
    with contextlib.closing(Checkpoints(Remote("gs", "b/run") if remote else tmp_path, keep=1)) as checkpoints:
        checkpoints.prepare(state)
        checkpoints.save(1, state, {})
        for _ in range(3):
            state, _ = program.train_step(state, batch)
        checkpoints.finish()
        restored = checkpoints.restore(1, program.abstract_state)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.array, staging.detached(restored)), expected)
    assert program.train_step(restored, batch)[0].step == 2


@pytest.mark.gpu
def test_too_little_host_memory_is_reported():
    environment = os.environ | {HOST_LIMIT: "1"}
    result = subprocess.run([sys.executable, "-c", RESERVE_2_GIB], env=environment, capture_output=True, text=True)
    assert "cannot pin the 2.1 GB of host memory" in result.stdout, result.stderr[-2000:]
