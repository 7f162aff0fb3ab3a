import json
import sys

import pytest

from nybble.train.config import load_config
from nybble.train.errors import UserError
from nybble.train.monitoring import dashboards
from nybble.train.monitoring.metrics import MetricsLog
from nybble.train.run.run_folder import RunFolder

CONFIG = load_config("quickstart", ["log.wandb_project=mine", "log.tensorboard=false"])


def log_a_step(path, start):
    with RunFolder(path) as folder:
        folder.record_start(CONFIG, start, {})
        with dashboards.opened(CONFIG, folder) as opened:
            values = {"loss": 0.25, "grad_norm": float("nan"), "moe": {"load": [[1, 2], [3, 4]]}}
            log = MetricsLog(folder.metrics, start, opened)
            log.write(start + 1, values)
            log.close()
        return folder.run_id


@pytest.mark.slow
def test_weights_and_biases_gets_one_run_over_two_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    try:
        first, resumed, started_over = (log_a_step(tmp_path / "run", start) for start in (0, 41, 0))
    finally:
        wandb.teardown()
    assert first == resumed != started_over
    logged = b"".join(path.read_bytes() for path in (tmp_path / "run/wandb").glob(f"offline-run-*/run-{first}.wandb"))
    for expected in ("mine", "moe/load", "histogram", "0.25", "42", json.dumps(CONFIG.precision.recipe)):
        assert expected.encode() in logged
    assert b"grad_norm" not in logged


def test_without_the_package_it_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="`wandb` extra"):
        log_a_step(tmp_path, 0)
