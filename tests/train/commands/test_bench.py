import dataclasses
import json
import subprocess
import time
from pathlib import Path

import pytest
from rich.console import Console

from nybble.train.commands import bench
from nybble.train.commands.bench import steps
from nybble.train.commands.bench.result import Contender, Result, interleave, require
from nybble.train.commands.bench.steps import JAX_PEER, Case, measure_steps
from nybble.train.errors import UserError


def test_the_report_compares_with_the_fastest_peer(tmp_path):
    results = [
        Result("first", 2.0, {"slow": 4.0, "fast": 2.5}, 500.0, "TFLOP/s", 1000.0, 1e-3, {"ours": 37.5, "fast": 46.9}),
        Result("second", 2.0, {}, 500.0, "TFLOP/s", None, 0.0),
    ]
    console = Console(width=200, record=True)
    console.print(bench.tabulate("GPU", results))
    first, second = (line for line in console.export_text().splitlines() if "TFLOP/s" in line)
    assert all(text in first for text in ("fast", "1.25x", "50%", "37.5 against 46.9"))
    assert "needs PyTorch" in second
    bench.write_report(tmp_path / "report.json", "GPU", results)
    assert [row["ratio"] for row in json.loads((tmp_path / "report.json").read_text())["results"]] == [1.25, None]


def test_a_later_failure_loses_no_row(tmp_path, monkeypatch):
    first = Result("first", 2.0, {}, 500.0, "TFLOP/s", None, 1e-3)

    def measure():
        yield first
        require("second", 1.0, 1e-3)

    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with pytest.raises(UserError, match="second is wrong"):
        bench.add_measures(measure, [], tmp_path / "report.json", "GPU")
    assert [row["name"] for row in json.loads((tmp_path / "report.json").read_text())["results"]] == ["first"]


def test_contenders_take_turns_and_are_waited_for():
    order = []
    contenders = {
        name: Contender(lambda name=name: order.append(name), lambda _, pause=pause: time.sleep(pause))
        for name, pause in (("a", 0.02), ("b", 0))
    }
    times = interleave(contenders, calls=1, bursts=5)
    assert times["a"] >= 20 > times["b"]
    assert all(set(order[start : start + 2]) == {"a", "b"} for start in range(6, 16, 2))


@pytest.mark.parametrize("error", [1.0, float("nan")])
def test_a_wrong_result_is_not_timed(error):
    with pytest.raises(UserError, match="GEMM is wrong"):
        require("GEMM", error, 1e-3)


def measured(monkeypatch, cases, times, rounds=1):
    """Each contender takes the milliseconds and the GiB that `times` gives its peer. Returns the jobs too."""

    def in_turn(jobs, _):
        for job in jobs:
            ran.append(peer := job.prepare.args[1])
            yield times[peer] if isinstance(times[peer], Exception) else steps._Turn(times[peer], 10.8, times[peer])

    ran = []
    monkeypatch.setattr(steps, "in_turn", in_turn)
    return measure_steps(cases, rounds, 80 << 30), ran


@pytest.fixture
def with_pytorch(monkeypatch):
    monkeypatch.setattr(steps.importlib.util, "find_spec", lambda name: True)


def test_without_pytorch_the_moe_step_is_timed_alone(monkeypatch):
    monkeypatch.setattr(steps.importlib.util, "find_spec", lambda name: None)
    (result,), _ = measured(monkeypatch, [Case.of("bench_moe", "bf16")], {None: 40.0})
    assert (result.ratio, result.peak_gib) == (None, {"ours": 40.0})


@pytest.mark.parametrize(("model", "peer"), [("sparse", steps.DENSE_PEER), ("lora", steps.TORCH_PEER)])
def test_sparse_steps_and_adapters_have_peers_of_their_own(with_pytorch, monkeypatch, model, peer):
    (result,), _ = measured(monkeypatch, [Case.of(f"bench_{model}", "mxfp8")], {None: 200.0, peer: 300.0})
    assert (result.name, result.ratio) == (f"Training step, {model}, mxfp8", 1.5)


def test_only_fp8_is_compared_with_fp8_and_like_shapes_share_their_peers(with_pytorch, monkeypatch):
    times = {None: 250.0, JAX_PEER: 400.0, steps.TORCH_PEER: 375.0, steps.FP8_PEER: 300.0}
    (bf16, mxfp8), ran = measured(monkeypatch, [Case.of("bench_dense", x) for x in ("bf16", "mxfp8")], times, 2)
    assert (bf16.ratio, mxfp8.ratio, len(ran)) == (1.5, 1.2, 2 * 5)
    assert mxfp8.peak_gib == {"ours": 250.0, steps.FP8_PEER: 300.0}


def test_a_step_is_not_reported_without_a_peer_that_failed_but_the_others_are(with_pytorch, monkeypatch):
    times = {None: 250.0, JAX_PEER: 400.0, steps.TORCH_PEER: 375.0, steps.FP8_PEER: MemoryError("no room")}
    results, _ = measured(monkeypatch, [Case.of("bench_dense", x) for x in ("mxfp8", "bf16")], times)
    assert next(results).name == "Training step, dense, bf16"
    with pytest.raises(UserError, match="torchao FP8 failed: no room"):
        next(results)


def test_the_default_report_has_the_whole_suite_and_refuses_what_the_peers_lack():
    choice = bench.Choice(True, True, True, True, True, None, None, [])
    names = [case.name for case in choice.cases(["mxfp8"])]
    assert {f"Training step, {x.removeprefix('bench_')}, mxfp8" for x in steps.SUITE + steps.FAMILY_SUITE} < set(names)
    assert len(set(names)) == len(steps.SUITE + steps.FAMILY_SUITE) + 2 + len(bench.VARIANTS)
    assert not dataclasses.replace(choice, recipes=[]).cases(["mxfp8"])
    with pytest.raises(UserError, match=r"no model\.window"):
        dataclasses.replace(choice, models=["bench_small"], overrides=["model.window=8"]).cases(["mxfp8"])


@pytest.mark.exhaustive
def test_a_step_alternates_with_its_peer(monkeypatch):
    monkeypatch.setattr(steps.importlib.util, "find_spec", lambda name: None)
    sizes = ["width=64", "layers=1", "heads=2", "kv_heads=1", "head_dim=32", "ffn=64", "vocab_size=256"]
    case = Case.of("bench_qwen3_0.6b", "bf16", [*(f"model.{size}" for size in sizes), "data.seq_len=32"])
    (result,) = measure_steps([case], 1, 0)
    assert 0 < result.error < 2e-2
    assert result.ratio == result.peers[JAX_PEER] / result.milliseconds


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next"])
def test_a_familys_peer_has_the_output_and_gradients_of_transformers(request, family):
    if (python := request.config.getoption("--transformers-python")) is None:
        pytest.skip("needs transformers: pass --transformers-python=INTERPRETER")
    command = [python, Path(__file__).with_name("torch_families_check.py"), family, "cpu"]
    errors = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len(errors) > 30 and all(error < 1e-4 for error in errors.values())
