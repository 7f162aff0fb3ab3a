"""Runs a command as a job of several processes on this machine."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from nybble.train import cluster, gpus

_FORWARDED = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.05
_SECONDS_TO_OBEY = 30
"""After a forwarded signal: time to finish writing a checkpoint."""
_SECONDS_TO_FOLLOW = 2
"""After a failure: time for the others to exit of their own accord."""


def launch(command: Sequence[str], count: int) -> int:
    """Returns the exit status: that of the first process to fail, or else 0."""
    environments = _environments(count)
    children: list[subprocess.Popen[bytes]] = []
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in _FORWARDED}
    try:
        children.extend(subprocess.Popen(command, env=environment) for environment in environments)
        return _supervise(children, received)
    finally:
        for child in children:
            child.kill()
            child.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _environments(count: int) -> list[dict[str, str]]:
    with socket.create_server((cluster.LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    common = {**os.environ, cluster.COORDINATOR: f"{cluster.LOOPBACK}:{port}", cluster.PROCESS_COUNT: str(count)}
    environments = [common | {cluster.PROCESS_ID: str(index)} for index in range(count)]
    for index, environment in enumerate(environments):
        if devices := gpus.share(index, count):
            environment[cluster.LOCAL_DEVICES] = ",".join(map(str, devices))
    return environments


def _supervise(children: list[subprocess.Popen[bytes]], signals: list[int]) -> int:
    while not signals:
        statuses = [child.poll() for child in children]
        if all(status == 0 for status in statuses):
            return 0
        if failed := [(status, index) for index, status in enumerate(statuses) if status]:
            status, index = min(failed)  # One that was killed comes before those that failed for lack of it.
            if status < 0:
                print(f"error: process {index} died: {signal.strsignal(-status)}", file=sys.stderr)
                return 128 - status
            _wait(children, _SECONDS_TO_FOLLOW)
            return status
        time.sleep(_POLL_SECONDS)
    for child in children:
        child.send_signal(signals[0])
    _wait(children, _SECONDS_TO_OBEY)
    return 128 + signals[0]


def _wait(children: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(child.poll() is None for child in children) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
