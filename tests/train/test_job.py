"""Jobs of real processes on 127.0.0.1, which share four simulated devices."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import buckets
import pytest

from nybble.train.run_folder import RunFolder

pytestmark = pytest.mark.slow

NYBBLE = [sys.executable, "-m", "nybble"]
DEVICES = 4
TIMEOUT = 180

# Each leg resumes from the one before, in this many processes, and takes STEPS_A_LEG more steps.
LEGS = [
    (2, ["mesh.data=4"]),
    (4, ["mesh.data=2", "mesh.fsdp=2", "data.microbatches=2"]),
    (1, ["mesh.data=1", "mesh.context=2"]),
    (2, ["mesh.pipeline=2", "mesh.tensor=2", "data.microbatches=2"]),
]
STEPS_A_LEG = 3
STEPS = len(LEGS) * STEPS_A_LEG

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


@pytest.fixture(scope="module")
def start(pytestconfig):
    @contextlib.contextmanager
    def start(command, folder, processes, **variables):
        environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
        environment |= variables | {
            "PYTHONPATH": str(pytestconfig.rootpath),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(DEVICES // processes),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",  # Compiling is most of what these runs do.
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, env=environment, process_group=0, **pipes) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    return start


@pytest.fixture(scope="module")
def launch(start):
    """Runs `nybble launch`, and gives its status and output."""

    def launch(folder, processes, *overrides):
        with start([*NYBBLE, "launch", "-n", str(processes), "tiny.yaml", *overrides], folder, processes) as process:
            output, _ = process.communicate(timeout=TIMEOUT)
        return process.returncode, output

    return launch


@pytest.fixture
def on_two_machines(start, tmp_path, tmp_path_factory):
    """Trains in two processes that share only the bucket, and gives the status and output of each."""
    address = tmp_path_factory.mktemp("bucket") / "socket"

    def train(*overrides):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            job = {"NYBBLE_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}", "NYBBLE_PROCESS_COUNT": "2"}
        command = [sys.executable, buckets.__file__, address, "train", "tiny.yaml", *overrides]
        with (
            start(command, tmp_path / "first", 2, NYBBLE_PROCESS_ID="0", **job) as first,
            start(command, tmp_path / "second", 2, NYBBLE_PROCESS_ID="1", **job) as second,
        ):
            outputs = [process.communicate(timeout=TIMEOUT)[0] for process in (first, second)]
        return [first.returncode, second.returncode], outputs

    machine(tmp_path / "first"), machine(tmp_path / "second")
    with buckets.serve(address):
        yield train


@pytest.fixture(scope="module")
def one_device(launch, tmp_path_factory):
    folder = machine(tmp_path_factory.mktemp("one_device"))
    status, output = launch(folder, 1, f"run.steps={STEPS}", "mesh.data=1")
    assert status == 0, output
    return (folder / "run" / "metrics.jsonl").read_text()


def assert_same_metrics(actual, expected, steps):
    actual, expected = (
        [json.loads(line) | {"tokens_per_s": 0} for line in text.splitlines()] for text in (actual, expected)
    )
    assert actual == [pytest.approx(row, rel=1e-5) for row in expected[:steps]]


def test_restarts_in_other_processes_and_meshes_train_as_one_device_does(launch, one_device, tmp_path):
    machine(tmp_path)
    for leg, (processes, overrides) in enumerate(LEGS):
        status, output = launch(tmp_path, processes, f"run.steps={(leg + 1) * STEPS_A_LEG}", *overrides)
        assert status == 0, output
        assert output.count("Finished") == 1
        assert leg == 0 or f"from step {leg * STEPS_A_LEG}" in output
    run = tmp_path / "run"
    assert_same_metrics((run / "metrics.jsonl").read_text(), one_device, STEPS)
    starts = json.loads((run / "run.json").read_text())["starts"]
    assert [start["processes"] for start in starts] == [processes for processes, _ in LEGS]
    assert len(list((run / "tensorboard").iterdir())) == len(LEGS)
    assert len(list((tmp_path / "cache" / "nybble" / "compiled").glob("jit__update*"))) >= len(LEGS)


def test_machines_that_share_only_a_bucket_train_and_resume(on_two_machines, one_device, bucket, tmp_path):
    bucket["b/data/train.jsonl"] = (tmp_path / "first" / "train.jsonl").read_bytes()
    for steps, mesh in ((3, "mesh.fsdp=2"), (6, "mesh.fsdp=4")):
        statuses, outputs = on_two_machines("run.dir=gs://b/run", "data.train=s3://b/data", f"run.steps={steps}", mesh)
        assert statuses == [0, 0], outputs
    assert "Resuming gs://b/run from step 3" in outputs[0]
    assert "The compile cache is off" in outputs[0]
    assert "step" not in outputs[1]
    assert_same_metrics(bucket["b/run/metrics.jsonl"].decode(), one_device, 6)
    assert {key.split("/")[3] for key in bucket if "/checkpoints/" in key} == {"4", "6"}


def test_a_mistake_on_one_machine_ends_both_with_its_message(on_two_machines, tmp_path):
    (tmp_path / "second" / "valid.jsonl").unlink()
    statuses, outputs = on_two_machines()
    assert statuses == [1, 1]
    assert outputs[0].endswith(f"valid.jsonl: no such file or folder (from {tmp_path / 'second'}) (in process 1)\n")


def test_machines_with_other_data_do_not_train(on_two_machines, tmp_path):
    (tmp_path / "second" / "train.jsonl").write_text('{"text": "other"}')
    statuses, outputs = on_two_machines()
    assert statuses == [1, 1]
    assert "error: process 1 differs from process 0 in its training data" in outputs[0]


def test_a_mistake_in_the_leader_ends_the_job_with_one_message(launch, tmp_path):
    with RunFolder(machine(tmp_path) / "run"):
        status, output = launch(tmp_path, 2)
    assert status == 1
    assert output.endswith("error: another run is using run; stop it, or choose another run.dir\n")
    assert output.count("error") == 1


def test_ctrl_c_ends_the_job_with_one_message(start, tmp_path):
    command = [*NYBBLE, "launch", "-n", "2", "tiny.yaml", "run.steps=100000", "model.layers=1", "data.valid=null"]
    with start(command, machine(tmp_path), 2) as process:
        assert any(" 3/100000" in line for line in process.stdout)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=25)
    assert process.returncode == 130
    assert output.count("Interrupted") == 1
    assert "Traceback" not in output
