"""Starts the real command, as jobs of processes on 127.0.0.1 that share four simulated devices."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

NYBBLE = [sys.executable, "-m", "nybble"]
DEVICES = 4
TIMEOUT = 180

# An epoch is 2.5 batches, so every leg crosses into a new one. Validation ends in a batch with one row, which leaves
# most processes nothing but padding.
CORPUS = {"train.jsonl": 20, "valid.jsonl": 9}
TINY = """
run: {dir: run}
model: {width: 32, layers: 2, heads: 2, ffn: 32, dtype: float32, tie_embeddings: true}
data: {train: train.jsonl, valid: valid.jsonl, seq_len: 16, batch_size: 8}
precision: {recipe: bf16}
optimizer: {lr: 1e-2, schedule: constant}
validation: {every: 3}
checkpoint: {every: 2, keep: 2}
log: {every: 1}
"""


def machine(folder):
    """Fills a working folder, which is also to hold the caches."""
    folder.mkdir(exist_ok=True)
    (folder / "tiny.yaml").write_text(TINY)
    for name, rows in CORPUS.items():
        # With its end token, each document is half a row.
        texts = (str((rows + number) ** 7)[:7] for number in range(2 * rows))
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder


@contextlib.contextmanager
def start(command, folder, processes, **variables):
    """The job is killed after TIMEOUT, so that a test which reads its output cannot wait for ever."""
    environment = dict(os.environ)
    if "launch" in command or "NYBBLE_PROCESS_COUNT" in variables:
        del environment["JAX_COMPILATION_CACHE_DIR"]  # CPU processes deadlock if one loads what another compiles.
    environment |= {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(DEVICES // processes),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",  # Compiling is most of what these runs do.
    } | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, process_group=0, **pipes) as process:
        (timer := threading.Timer(TIMEOUT, os.killpg, (process.pid, signal.SIGKILL))).start()
        try:
            yield process
        finally:
            timer.cancel()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def finish(command, folder, processes):
    """Gives the status and the output."""
    with start(command, folder, processes) as process:
        output, _ = process.communicate(timeout=TIMEOUT)
    return process.returncode, output


def finish_two(command, folders):
    """With no launcher. Gives the statuses and the outputs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"NYBBLE_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}", "NYBBLE_PROCESS_COUNT": "2"}
    with (
        start(command, folders[0], 2, NYBBLE_PROCESS_ID="0", **job) as first,
        start(command, folders[1], 2, NYBBLE_PROCESS_ID="1", **job) as second,
    ):
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in (first, second)]
    return [first.returncode, second.returncode], outputs


def rows_of(run):
    return [json.loads(line) | {"tokens_per_s": None} for line in (run / "metrics.jsonl").read_text().splitlines()]
