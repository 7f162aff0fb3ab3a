import dataclasses
import inspect
import os
import subprocess
from pathlib import Path
from unittest import mock

import jax
import pytest

from nybble.train.distributed import cluster, job
from nybble.train.errors import UserError

EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
JOB = {"NYBBLE_COORDINATOR": "head:1234", "NYBBLE_PROCESS_COUNT": "4"}
EXPLICIT = JOB | {"NYBBLE_PROCESS_ID": "3"}


def slurm(tasks, layout, node, local_id):
    """Of the last task."""
    values = {"STEP_NUM_TASKS": tasks, "PROCID": tasks - 1, "STEP_TASKS_PER_NODE": layout, "NODEID": node}
    return {f"SLURM_{name}": str(value) for name, value in (values | {"LOCALID": local_id}).items()}


def open_mpi(local_size):
    values = {"SIZE": 16, "RANK": 9, "LOCAL_SIZE": local_size, "LOCAL_RANK": 9 % local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()} | {"OMPI_MCA_orte_hnp_uri": ""}


@pytest.fixture
def join(monkeypatch):
    """Gives the arguments with which an environment would call `jax.distributed.initialize`, or None."""

    class Called(Exception):
        pass

    signature = inspect.signature(jax.distributed.initialize)
    initialize = mock.Mock(side_effect=Called)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(job, "_silence", lambda: None)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)

    def join(environment):
        try:
            with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} | environment, clear=True), job.joined():
                return None
        except Called:
            arguments = signature.bind(**initialize.call_args.kwargs).arguments
            return dataclasses.astuple(cluster.Membership(**arguments))

    return join


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        slurm(1, "1", 0, 0),
        {"KUBERNETES_SERVICE_HOST": "api", "JOB_COMPLETION_INDEX": "2"},
    ],
    ids=["plain", "batch script", "one task", "sweep"],
)
def test_a_process_on_its_own_starts_nothing(join, environment):
    assert join(environment) is None


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (EXPLICIT | slurm(2, "2", 0, 1), ("deactivate", "head:1234", None, 4, 3, None)),
        (EXPLICIT | {"NYBBLE_COORDINATOR": "127.0.0.1:9"}, ("deactivate", "127.0.0.1:9", "127.0.0.1:9", 4, 3, None)),
        (JOB | {"JOB_COMPLETION_INDEX": "2"}, ("deactivate", "head:1234", None, 4, 2, None)),
        (slurm(16, "8(x2)", 1, 7), ("slurm", None, None, 16, 15, None)),
        (slurm(4, "4", 0, 3) | JOB, ("deactivate", "head:1234", None, 4, 3, None)),
        (slurm(2, "1(x2)", 1, 0) | open_mpi(8), ("ompi", None, None, 16, 9, None)),
    ],
    ids=["explicit", "loopback", "kubernetes", "slurm", "slurm with an address", "mpirun within slurm"],
)
def test_the_method_is_always_named(join, environment, expected):
    assert join(environment) == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (slurm(16, "8(x2)", 1, 7), [7]),
        (slurm(2, "1(x2)", 1, 0), list(range(8))),
        (slurm(18, "8(x2),2", 2, 1), [4, 5, 6, 7]),
        (slurm(16, "8(x2)", 1, 7) | {"CUDA_VISIBLE_DEVICES": "7"}, [0]),
        (slurm(2, "2", 0, 1) | {"SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1]),
        (slurm(16, "8(x2)", 1, 7) | {"SLURM_GPUS_PER_TASK": "1"}, [7]),
        (slurm(3, "3", 0, 2) | {"SLURM_GPUS_PER_TASK": "h100:2"}, [4, 5]),
        (open_mpi(8), [1]),
        (open_mpi(1), list(range(8))),
        (EXPLICIT, list(range(8))),
        (EXPLICIT | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, [2, 3]),
        (EXPLICIT | {"JAX_PLATFORMS": "cpu"}, None),
    ],
)
def test_a_node_divides_its_gpus_among_its_processes(join, environment, expected):
    assert join(EIGHT_GPUS | environment)[-1] == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (JOB, "nothing says which process this is"),
        ({"NYBBLE_PROCESS_ID": "0"}, "NYBBLE_PROCESS_COUNT is not set"),
        ({"NYBBLE_PROCESS_ID": "0", "NYBBLE_PROCESS_COUNT": "2"}, "needs NYBBLE_COORDINATOR"),
        (EXPLICIT | {"NYBBLE_PROCESS_ID": "4"}, "must be less than NYBBLE_PROCESS_COUNT=4"),
        (EXPLICIT | {"NYBBLE_PROCESS_ID": "-1"}, "must be a whole number"),
        (EXPLICIT | {"NYBBLE_COORDINATOR": "head"}, "must be host:port"),
        (EXPLICIT | {"JAX_LOCAL_DEVICE_IDS": "all"}, "numbers between commas"),
        (JOB | slurm(2, "2", 0, 1), "NYBBLE_PROCESS_COUNT=4 contradicts SLURM_STEP_NUM_TASKS=2"),
        (EIGHT_GPUS | slurm(3, "3", 0, 2), "3 processes on this machine cannot share its 8 visible GPUs"),
        (EIGHT_GPUS | slurm(8, "8", 0, 2) | {"SLURM_GPUS_PER_TASK": "2"}, "this task sees 8 GPUs"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}, "under Open MPI 5, set NYBBLE_COORDINATOR"),
    ],
)
def test_faulty_settings_are_named(join, environment, message):
    with pytest.raises(UserError, match=message):
        join(environment)


@pytest.mark.parametrize(
    ("task", "status", "calls"),
    [
        ("exit 0", 0, []),
        ("exit 1", 1, []),
        (
            "kill -USR1 $PPID; until [ -e calls ]; do sleep 0.01; done; sleep 0.1; echo saved >> calls; exit 143",
            143,
            ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"],
        ),
    ],
    ids=["finished", "refused", "out of time"],
)
def test_the_batch_script_saves_and_requeues_at_its_time_limit(tmp_path, task, status, calls):
    """With scripts in place of Slurm's commands."""
    recorder = 'echo "$(basename "$0") $*" >> calls'
    for name, body in {"srun": f"sleep 0.1; {task}", "scancel": recorder, "scontrol": recorder}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[3] / "examples/cluster/slurm.sbatch"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    assert subprocess.run(["bash", script], cwd=tmp_path, env=environment, timeout=30).returncode == status
    assert "#SBATCH --signal=B:USR1@" in script.read_text()
    assert [line for path in tmp_path.glob("calls") for line in path.read_text().splitlines()] == calls
