"""This process's place in a job of several, as the environment gives it.

JAX's own search for a cluster is never left to run, since it can ask a cloud's metadata server.
"""

import dataclasses
import importlib.util
import os
import re
from typing import Literal

from nybble.train.distributed import gpus
from nybble.train.errors import UserError

COORDINATOR = "NYBBLE_COORDINATOR"
PROCESS_COUNT = "NYBBLE_PROCESS_COUNT"
PROCESS_ID = "NYBBLE_PROCESS_ID"
LOCAL_DEVICES = "JAX_LOCAL_DEVICE_IDS"
LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class Membership:
    """The arguments of `jax.distributed.initialize`. Without an address, JAX derives one by the method named."""

    cluster_detection_method: Literal["deactivate", "slurm", "ompi"]
    coordinator_address: str | None
    coordinator_bind_address: str | None
    num_processes: int
    process_id: int
    local_device_ids: list[int] | None


def detect() -> Membership | None:
    """Returns this process's place in its job, or None if it is on its own."""
    if PROCESS_ID in os.environ:
        return _membership("deactivate", PROCESS_ID, PROCESS_COUNT)
    # Before Slurm, whose variables describe mpirun's daemons when it runs within an allocation.
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return _membership("ompi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    # Only srun sets this. A batch script has SLURM_NTASKS too, though it is one process.
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _membership("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if given := [name for name in (COORDINATOR, PROCESS_COUNT) if name in os.environ]:
        if "JOB_COMPLETION_INDEX" in os.environ:  # An indexed Job of Kubernetes.
            return _membership("deactivate", "JOB_COMPLETION_INDEX", PROCESS_COUNT)
        raise UserError(
            f"{given[0]} is set, but nothing says which process this is: set {PROCESS_ID}, "
            "or start it with srun, mpirun or an indexed Kubernetes Job"
        )
    return None


def _membership(method: Literal["deactivate", "slurm", "ompi"], id_name: str, count_name: str) -> Membership | None:
    process_id, count = _number(id_name), _number(count_name)
    if process_id >= count:
        raise UserError(f"{id_name}={process_id} must be less than {count_name}={count}; processes count from 0")
    if PROCESS_COUNT in os.environ and _number(PROCESS_COUNT) != count:
        raise UserError(f"{PROCESS_COUNT}={_number(PROCESS_COUNT)} contradicts {count_name}={count}")
    if count == 1:
        return None

    devices = _local_devices(method)
    if (address := _coordinator()) is not None:
        # The coordinator would otherwise listen on every interface.
        bind_address = address if address.startswith(f"{LOOPBACK}:") else None
        return Membership("deactivate", address, bind_address, count, process_id, devices)
    if method == "deactivate":
        raise UserError(f"a job of {count} processes needs {COORDINATOR}: process 0's host and a free port, host:port")
    # JAX finds the first host in that variable, which version 5 dropped, or else asks mpi4py.
    if method == "ompi" and "OMPI_MCA_orte_hnp_uri" not in os.environ and not importlib.util.find_spec("mpi4py"):
        raise UserError(f"under Open MPI 5, set {COORDINATOR} to rank 0's host:port, or install mpi4py")
    return Membership(method, None, None, count, process_id, devices)


def _coordinator() -> str | None:
    address = os.environ.get(COORDINATOR)
    if address is not None and not ((port := re.fullmatch(r"[^\s/]+:(\d+)", address)) and 0 < int(port[1]) < 1 << 16):
        raise UserError(f"{COORDINATOR} must be host:port, but is {address!r}")
    return address


def _local_devices(method: str) -> list[int] | None:
    """A node's GPUs are divided among its processes. JAX would give each a single one, even a node's only process."""
    if listed := os.environ.get(LOCAL_DEVICES):
        if not re.fullmatch(r"\d+(,\d+)*", listed):
            raise UserError(f"{LOCAL_DEVICES} must be numbers between commas, but is {listed!r}")
        return [int(number) for number in listed.split(",")]
    # A process that sees a single GPU among several on its node has been given that one.
    if gpus.visible_count() > 1:
        if method == "ompi":
            return gpus.share(_number("OMPI_COMM_WORLD_LOCAL_RANK"), _number("OMPI_COMM_WORLD_LOCAL_SIZE"))
        if method == "slurm":
            return _slurm_devices()
    return gpus.share(0, 1)


def _slurm_devices() -> list[int] | None:
    """Slurm hides the other tasks' GPUs under --gpus-per-task, unless --gpu-bind=none comes with it."""
    if not (request := os.environ.get("SLURM_GPUS_PER_TASK")):
        return gpus.share(_number("SLURM_LOCALID"), _slurm_tasks_on_node())
    # The request is a count, or a list of them by type, such as h100:2.
    own = sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", request)))
    if (visible := gpus.visible_count()) <= own:
        return gpus.share(0, 1)
    if not own or _slurm_tasks_on_node() * own > visible:
        raise UserError(
            f"this task sees {visible} GPUs, which are neither its own (SLURM_GPUS_PER_TASK={request}) nor those of "
            f"all the tasks on its node; add --gpu-bind=none, or choose its GPUs with {LOCAL_DEVICES}"
        )
    first = _number("SLURM_LOCALID") * own
    return list(range(first, first + own))


def _slurm_tasks_on_node() -> int:
    """Reads this node's task count from a list such as 8(x3),4, which is eight tasks on three nodes and four on the
    last."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", _variable("SLURM_STEP_TASKS_PER_NODE"))
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][_number("SLURM_NODEID")]


def _number(name: str) -> int:
    if not (text := _variable(name)).isdecimal():
        raise UserError(f"{name} must be a whole number, but is {text!r}")
    return int(text)


def _variable(name: str) -> str:
    if name not in os.environ:
        raise UserError(f"this process is part of a job of several, but {name} is not set")
    return os.environ[name]
