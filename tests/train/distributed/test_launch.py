"""The launcher, with scripts in place of trainers."""

import json
import signal
import sys
import time

import pytest

from nybble.train.distributed.launch import launch
from nybble.train.errors import UserError

PRELUDE = """
import json, os, pathlib, signal, sys, time
me, folder = os.environ["NYBBLE_PROCESS_ID"], pathlib.Path(sys.argv[1])
"""


def run(script, folder, count=2, restarts=0):
    return launch([sys.executable, "-S", "-c", PRELUDE + script, folder], count, restarts)


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")


def test_each_process_gets_its_place_and_its_gpus(tmp_path):
    assert run("(folder / me).write_text(json.dumps(dict(os.environ)))", tmp_path) == 0
    first, second = (json.loads((tmp_path / name).read_text()) for name in "01")
    assert first["NYBBLE_COORDINATOR"] == second["NYBBLE_COORDINATOR"]
    assert first["NYBBLE_COORDINATOR"].startswith("127.0.0.1:")
    assert first["NYBBLE_PROCESS_COUNT"] == "2"
    assert [each["JAX_LOCAL_DEVICE_IDS"] for each in (first, second)] == ["0,1", "2,3"]


def test_gpus_that_do_not_divide_are_refused(tmp_path):
    with pytest.raises(UserError, match="3 processes on this machine cannot share its 4 visible GPUs"):
        run("", tmp_path, count=3)


@pytest.mark.parametrize(
    ("failure", "status", "said"),
    [("sys.exit(3)", 3, ""), ("os.kill(os.getpid(), 9)", 137, "error: process 1 died: Killed")],
)
def test_one_failure_ends_the_others(tmp_path, capsys, monkeypatch, failure, status, said):
    monkeypatch.setattr("nybble.train.distributed.launch._SECONDS_TO_FOLLOW", 0.1)
    started = time.monotonic()
    assert run(f"{failure} if me == '1' else time.sleep(60)", tmp_path) == status
    assert time.monotonic() - started < 30
    assert capsys.readouterr().err.startswith(said)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signals_are_forwarded(tmp_path, number):
    script = f"""
signal.signal({number}, lambda *_: ((folder / me).write_text("obeyed"), sys.exit(128 + {number})))
(folder / me).touch()
while me == "1" and not (folder / "0").exists():
    time.sleep(0.01)
if me == "1":
    os.kill(os.getppid(), {number})
time.sleep(60)
"""
    assert run(script, tmp_path, restarts=2) == 128 + number
    assert [(tmp_path / name).read_text() for name in "01"] == ["obeyed"] * 2


@pytest.mark.parametrize(
    ("statuses", "starts"), [([70, 75, 0], 3), ([70, 70, 70, 70], 3), ([1, 0], 1), ([70, 143, 0], 2)]
)
def test_only_crashes_and_hangs_are_restarted_and_only_so_often(tmp_path, statuses, starts):
    script = f"""
count = len(list(folder.iterdir()))
(folder / str(count)).touch()
sys.exit({statuses}[count])
"""
    assert run(script, tmp_path, count=1, restarts=2) == statuses[starts - 1]
    assert len(list(tmp_path.iterdir())) == starts
