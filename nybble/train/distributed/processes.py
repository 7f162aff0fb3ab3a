"""How the processes of a job wait for one another and agree. Every process must make the same calls, in order.

These go through the coordinator and not through collectives, which give up on a peer that is busy for minutes. With
a single process they return at once.
"""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from nybble.pallas_kernels.mosaic.private_jax import coordination_client

FOREVER_MS = 10 * 365 * 24 * 3600 * 1000
"""The time limit for waits that need none, since the coordinator ends them when a process dies."""

_calls = itertools.count()


def is_leader() -> bool:
    """Whether this is process 0, which prints and keeps the run's records."""
    return jax.process_index() == 0


def wait_for_all() -> None:
    if jax.process_count() > 1:
        coordination_client().wait_at_barrier(f"nybble/barrier/{next(_calls)}", FOREVER_MS)


def gather[T](value: T, name: str | None = None) -> list[T]:
    """Returns every process's JSON value, in order. A call from another thread than the main one needs a unique
    `name`."""
    if jax.process_count() == 1:
        return [value]
    client, folder = coordination_client(), name or f"nybble/gather/{next(_calls)}"
    client.key_value_set(f"{folder}/{jax.process_index():09}", json.dumps(value))
    client.wait_at_barrier(folder, FOREVER_MS)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]


@contextlib.contextmanager
def leader_first() -> Iterator[None]:
    """The leader runs the block, then the others do, and all leave it together."""
    if not is_leader():
        wait_for_all()
    yield
    if is_leader():
        wait_for_all()
    wait_for_all()


def all_share(folder: Path) -> bool:
    """Whether what the leader writes in this folder is there for every process."""
    if jax.process_count() == 1:
        return True
    with contextlib.ExitStack() as stack:
        probe = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".probe")) if is_leader() else None
        name = gather(Path(probe.name).name if probe else "")[0]
        return all(gather((folder / name).exists()))
