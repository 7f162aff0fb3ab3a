"""Runs a command as a job of several processes on this machine."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from nybble.train.distributed import cluster, gpus
from nybble.train.distributed.signals import PEER_IS_GONE, STOPS, handling
from nybble.train.errors import REFUSED

_LIFELINE = "NYBBLE_LAUNCHER_PIPE"
"""Names the descriptor of a pipe that only the launcher can write to, so that it closes however the launcher ends."""
_POLL_SECONDS = 0.05
_SECONDS_TO_FOLLOW = 2
"""After a failure: time for the others to exit of their own accord, and then again to say where they were."""
_BAD_USAGE = 2
_FINAL = 0, REFUSED, _BAD_USAGE, *(128 + number for number in STOPS)
"""Statuses that a further start would not change, or that somebody asked for."""


def launch(command: Sequence[str], count: int, restarts: int = 0) -> int:
    """Returns the exit status: that of the first process to fail in the last start, or else 0."""
    children: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def forward(number: int) -> None:
        received.append(number)
        _send(children, number)

    lifeline, held_end = os.pipe()
    with handling(STOPS, forward), os.fdopen(lifeline), os.fdopen(held_end, "w"):
        for restart in range(restarts + 1):
            if restart:
                print(f"Restart {restart} of {restarts}", file=sys.stderr)
            try:
                children.clear()
                children.extend(
                    subprocess.Popen(command, env=environment | {_LIFELINE: str(lifeline)}, pass_fds=[lifeline])
                    for environment in _environments(count)
                )
                if received:  # It came before all were there to get it.
                    _send(children, received[0])
                status = _supervise(children)
            finally:
                _send(children, signal.SIGKILL)
                for child in children:
                    child.wait()
            if received or status in _FINAL:
                break
    return status


def stop_with_launcher() -> None:
    """If `launch` started this process, send it SIGTERM when the launcher dies, even of SIGKILL."""

    def watch(lifeline: int) -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if (descriptor := os.environ.pop(_LIFELINE, None)) is not None:
        threading.Thread(target=watch, args=[int(descriptor)], name="lifeline", daemon=True).start()


def _environments(count: int) -> list[dict[str, str]]:
    with socket.create_server((cluster.LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    common = {**os.environ, cluster.COORDINATOR: f"{cluster.LOOPBACK}:{port}", cluster.PROCESS_COUNT: str(count)}
    environments = [common | {cluster.PROCESS_ID: str(index)} for index in range(count)]
    for index, environment in enumerate(environments):
        if devices := gpus.share(index, count):
            environment[cluster.LOCAL_DEVICES] = ",".join(map(str, devices))
    return environments


def _supervise(children: list[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [child.poll() for child in children]
        if all(status == 0 for status in statuses):
            return 0
        if failed := [(status, index) for index, status in enumerate(statuses) if status]:
            status, index = min(failed)  # One that was killed comes before those that failed for lack of it.
            if status < 0:
                print(f"error: process {index} died: {signal.strsignal(-status)}", file=sys.stderr)
            _wait(children, _SECONDS_TO_FOLLOW)
            _send(children, PEER_IS_GONE)
            _wait(children, _SECONDS_TO_FOLLOW)
            return 128 - status if status < 0 else status
        time.sleep(_POLL_SECONDS)


def _send(children: list[subprocess.Popen[bytes]], number: int) -> None:
    for child in children:
        child.send_signal(number)


def _wait(children: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(child.poll() is None for child in children) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
