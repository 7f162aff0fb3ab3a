"""Joins this process to its job, and ends the whole job when any process fails."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

import jax

from nybble.pallas_kernels.mosaic.private_jax import bind_cpu_collectives, coordination_client
from nybble.train.distributed import cluster, launch, output, processes
from nybble.train.distributed.signals import keeping_interrupts
from nybble.train.distributed.watchdog import whereabouts
from nybble.train.errors import CRASHED, REFUSED, outcome

_GRACE_SECONDS = 3

_serials = itertools.count()
_within = threading.Lock()
"""Held while a block of `joined` runs."""


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Run the block as one process of the job that the environment describes, if it describes one.

    In a job only process 0 prints. An exception in the block is printed there, and every process exits. A
    process may run several such blocks in turn, and one within another is part of the outer one.
    """
    launch.stop_with_launcher()
    if _within.locked() or (membership := cluster.detect()) is None:
        yield
        return
    if membership.process_id:
        _silence()
    if not jax.distributed.is_initialized():
        _connect(membership)
    ending = _Ending(membership.process_id)
    # A launcher that was started in the background hands down an ignored SIGINT, and yet passes the signal on.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with keeping_interrupts():
        try:
            with _within:
                yield
            processes.wait_for_all()
        except BaseException as error:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            ending.fail(error)
    ending.succeed()


def _connect(membership: cluster.Membership) -> None:
    # The service would swallow SIGTERM, which the training loop obeys.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(**dataclasses.asdict(membership))
    if membership.coordinator_bind_address:
        bind_cpu_collectives(cluster.LOOPBACK)


def _silence() -> None:
    """Silences nybble's output, which would repeat process 0's. Other libraries may still warn about this machine."""
    logging.getLogger("nybble").setLevel(logging.ERROR)
    output.discard(sys.stdout)


class _Ending:
    """The first process to fail leaves its message with the coordinator, where a thread of each process awaits it.

    That thread ends its process, whose main thread may be stuck in a collective that will never finish.
    """

    def __init__(self, process_id: int) -> None:
        self._process_id, self._key = process_id, f"nybble/outcome/{next(_serials)}"
        self._client = coordination_client()
        self._unwound = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="outcome", daemon=True)
        self._watcher.start()

    def succeed(self) -> None:
        """Call it once every process has finished."""
        self._report(0, "")
        self._watcher.join()

    def fail(self, error: BaseException) -> None:
        """Reports the error to the job, and waits for the watcher thread to end this process."""
        self._unwound.set()
        status, message = outcome(error)
        is_fault = status in (REFUSED, CRASHED)
        self._report(status, message + (f" (in process {self._process_id})" if self._process_id and is_fault else ""))
        self._watcher.join()

    def _report(self, status: int, message: str) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another was first, or the coordinator has gone.
            self._client.key_value_set(self._key, json.dumps([status, message]))

    def _watch(self) -> None:
        try:
            status, message = json.loads(self._client.blocking_key_value_get(self._key, processes.FOREVER_MS))
        except jax.errors.JaxRuntimeError as error:
            message = f"error: process {self._process_id} lost the coordinator: {error}\n{whereabouts()}"
            print(message, file=sys.stderr, flush=True)
            os._exit(CRASHED)
        if status == 0:
            return
        # A fault that all processes meet should let each close its files, though another got there sooner.
        self._unwound.wait(_GRACE_SECONDS)
        try:
            if self._process_id == 0:
                print(message, file=sys.stderr, flush=True)
                sys.stdout.flush()
            # A launcher ends the rest once one exits, so none may before the message is out.
            self._client.wait_at_barrier(self._key, 2 * _GRACE_SECONDS * 1000)
            if self._process_id == 0:
                time.sleep(0.5)  # The coordinator goes last, or the others would abort on losing it.
        finally:
            os._exit(status)  # An orderly exit would wait for the stuck threads.
