"""`nybble plan`, and the large presets in the GPU compiler."""

import contextlib
import itertools
import json
import re
import shlex

import jax
import pytest
from flax import nnx
from rotation import variations
from typer.testing import CliRunner

from nybble.framework.recipes import RECIPES
from nybble.layers.cost import expert_rows
from nybble.parallel.mesh import Axes
from nybble.train import planner
from nybble.train.commands.cli import app
from nybble.train.config import load_config
from nybble.train.distributed.xla_flags import OVERLAP
from nybble.train.errors import UserError
from nybble.train.planner import WITHOUT_DATA
from nybble.train.planner.compiled_plan import CompiledPlan
from nybble.train.planner.offline import Compiled, imaginary_gpus
from nybble.train.planner.replay import Timeline, replay
from nybble.train.planner.search import Search
from nybble.train.schedule.cluster import GPUS, Cluster, nearest_gpu
from nybble.train.schedule.durations import Durations
from nybble.train.schedule.hlo import parse
from nybble.train.step.program import Program

SMALL = "model.layers=4", "data.batch_size=64", "data.microbatches=1"


def search(preset, gpus, *overrides, **network):
    return Search(load_config(preset, [*WITHOUT_DATA, *overrides]), Cluster(GPUS["h100"], gpus, **network))


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *arguments], catch_exceptions=False).output


@pytest.mark.parametrize(
    ("preset", "kind", "recipe"),
    [
        *(("bench_dense", "dense", recipe) for recipe in RECIPES if recipe != "nvfp4_ngpt" and "_w4" not in recipe),
        *(("bench_moe", "moe", recipe) for recipe in ("bf16", "mxfp8")),
    ],
)
def test_estimates_are_near_the_steps_measured_on_an_h100(preset, kind, recipe, pytestconfig):
    report = json.loads((pytestconfig.rootpath / "benchmarks/results/h100.json").read_text())
    (measured,) = (row for row in report["results"] if row["name"] == f"Training step, {kind}, {recipe}")
    estimate = search(preset, 1, f"precision.recipe={recipe}", "optimizer.keep_quantized=false").own().estimate
    assert estimate.seconds == pytest.approx(measured["milliseconds"] / 1e3, rel=0.05)
    assert estimate.bytes == pytest.approx(measured["peak_gib"]["ours"] * 2**30, rel=0.04)


def test_estimates_are_near_the_steps_measured_on_an_h200(pytestconfig):
    report = json.loads((pytestconfig.rootpath / "benchmarks/results/h200.json").read_text())
    steps = [row for row in report["results"] if row["name"].startswith("Training step")]
    assert len(steps) == 17
    for measured in steps:
        _, model, recipe, *overrides = measured["name"].split(", ")
        config = load_config(f"bench_{model}", [f"precision.recipe={recipe}", *overrides])
        estimate = Search(config, Cluster(GPUS["h200"], 1)).own().estimate
        assert estimate.seconds == pytest.approx(measured["milliseconds"] / 1e3, rel=0.09), measured["name"]
        assert 0.96 < estimate.bytes / 2**30 / measured["peak_gib"]["ours"] < 1.2, measured["name"]


def test_other_gpus_are_planned_from_their_published_rates():
    def seconds(gpu, recipe):
        config = load_config("bench_dense", [*WITHOUT_DATA, "model.layers=1", f"precision.recipe={recipe}"])
        return Search(config, Cluster.of(gpu, 1)).own().estimate.seconds

    assert seconds("h100", "bf16") / seconds("b200", "bf16") == pytest.approx(2250 / 989, rel=0.03)
    assert seconds("b200", "nvfp4") < 0.93 * seconds("b200", "mxfp8")
    assert seconds("a100", "mxfp8") > seconds("a100", "bf16")
    output = plan("quickstart", "model.vocab_size=256", "--gpus", "1", "--gpu", "gb200", "--no-search")
    assert "NVIDIA GB200" in output and "published rates" in output


def test_a_job_takes_equal_parts_of_its_racks():
    assert [Cluster.of("gb200", count).per_node for count in (64, 72, 144, 256)] == [64, 72, 72, 64]
    assert Cluster.of("gb200", 256, 4).per_node == 4 and Cluster.of("b200", 12).per_node == 8
    assert Cluster.of("a100", 8, between=1e9) == Cluster(GPUS["a100"], 8, 8, 300e9, 1e9)
    kinds = "NVIDIA GB200", "NVIDIA B200", "NVIDIA GB300", "NVIDIA A100-SXM4-40GB", "NVIDIA H200 NVL", "cpu"
    assert list(map(nearest_gpu, kinds)) == ["gb200", "b200", "gb200", "a100", "h200", "h100"]


def test_a_teacher_adds_its_weights_and_a_forward_pass():
    alone, taught = (
        search("bench_dense", 1, "model.layers=2", "precision.recipe=bf16", f"objective.name={name}")
        for name in ("next_token", "distill")
    )
    parameters = sum(x.size for x in jax.tree.leaves(nnx.state(alone.model, nnx.Param)))
    assert taught.own().estimate.bytes - alone.own().estimate.bytes == pytest.approx(2 * parameters, rel=0.01)
    assert 1.25 < taught.own().estimate.seconds / alone.own().estimate.seconds < 1.34


def test_the_fused_loss_saves_the_logits():
    whole, fused = (
        search("bench_dense", 1, "model.vocab_size=128256", f"model.loss_chunk={chunk}").own().estimate.bytes
        for chunk in ("null", 2048)
    )
    assert 1 < (whole - fused) / (2 * 128256 * (16384 - 2048)) < 2.01


def test_an_axis_is_as_fast_as_its_slowest_link():
    axes, cluster = Axes.of(data=2, fsdp=8, tensor=4), Cluster(GPUS["h100"], 64)
    links = [cluster.link(axes, axis) for axis in (axes.tensor, axes.fsdp, axes.data)]
    assert [link.in_node for link in links] == [4, 2, 1]
    assert [link.gather(1e9) for link in links] == pytest.approx([3 / 4 / 360, 7 / 8 / 80, 1 / 2 / 40])


def test_the_network_changes_the_ranking():
    def best(**network):
        layouts = list(itertools.islice(search("llama3_8b", 32, *SMALL, **network).ranked(), 5))
        assert [each.estimate for each in layouts] == sorted(each.estimate for each in layouts)
        return layouts[0]

    fast, slow = best(), best(between=1e9)
    assert slow.estimate.seconds > 2 * fast.estimate.seconds and slow.sizes != fast.sizes


@pytest.mark.parametrize(
    ("fixed", "kept"),
    [
        ("mesh.pipeline=2 mesh.expert=4", {"mesh.pipeline": 2, "mesh.expert": 4}),
        (
            "mesh.pipeline=2 mesh.chunk_layers=[3,1] data.microbatches=4",
            {"mesh.schedule": "1f1b", "data.microbatches": 4},
        ),
        ("mesh.pipeline=2 mesh.schedule=interleaved mesh.tensor=2", {"mesh.interleave": 2, "mesh.tensor": 2}),
        ("model.remat=offload mesh.data=3", {"model.remat": "offload", "mesh.data": 3}),
    ],
)
def test_the_printed_command_is_a_config_that_fits_and_keeps_what_was_fixed(fixed, kept):
    output = plan("qwen3_30b_a3b", "model.layers=4", "data.batch_size=96", *fixed.split(), "--gpus", "24")
    preset, *overrides = shlex.split(output.partition("nybble train")[2])
    chosen = search(preset, 24, *overrides)
    assert chosen.fits(chosen.own()) and kept.items() <= chosen.own().settings.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama3_8b --gpus 1", "No layout fits 1 × NVIDIA H100"),
        ("llama3_8b --gpus 8 --gpu h10", "Did you mean 'h100'"),
        ("llama3_8b --gpus 16 mesh.pipeline=2 mesh.chunk_layers=[3,1]", "adds up to 4"),
        ("llama3_8b --gpus 12 --no-search", "mesh.fsdp = 8 does not divide the 12 devices"),
        ("llama3_8b --gpus 8 mesh.tensor=3 mesh.fsdp=1", "mesh.tensor = 3 does not divide the 8 devices"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(UserError, match=message):
        plan(*arguments.split())


def test_a_layout_that_does_not_fit_gets_no_command(capsys):
    with pytest.raises(UserError, match=r"needs \d+\.\d GB, which is too much"):
        planner.plan("llama3_8b", ["model.layers=4", "data.microbatches=1"], Cluster(GPUS["h100"], 8), False, 1)
    assert "nybble train" not in capsys.readouterr().out


@pytest.mark.parametrize(("peaks", "command"), [([30, 70], "FRACTION=0.92 nybble train"), ([30, 75], None)])
def test_the_compilers_memory_in_every_phase_decides_the_command(monkeypatch, capsys, peaks, command):
    def compiled(config, *_):
        return CompiledPlan("", None, 1e9 * peaks[config.precision.recipe == "bf16"], Timeline(seconds=1), 1)

    monkeypatch.setattr(CompiledPlan, "of", compiled)
    keys = ["model.layers=2", "precision.schedule=[{start: -10, recipe: bf16}]"]
    with contextlib.nullcontext() if command else pytest.raises(UserError, match=r"needs 75\.0 GB"):
        planner.plan("llama3_8b", keys, Cluster(GPUS["h100"], 8), False, 1, planner.Compiling())
    output = capsys.readouterr().out
    assert "steps 9,991 to 10,000, in bf16" in output and (
        command in output if command else "nybble train" not in output
    )


def test_time_is_the_mean_over_the_phases_and_memory_their_most():
    keys = "precision.recipe=mxfp8", "precision.recipe=bf16", "precision.schedule=[{start: -2500, recipe: bf16}]"
    first, last, both = (search("llama3_8b", 8, "model.layers=4", each).own().estimate for each in keys)
    assert both == pytest.approx((0.75 * first.seconds + 0.25 * last.seconds, last.bytes)) and last.bytes > first.bytes


def test_a_schedule_of_batch_sizes_counts_too_and_must_fit_the_mesh():
    keys = "model.layers=4", "data.batch_size=8", "data.microbatches=1"
    first, last = (search("llama3_8b", 8, *keys, f"data.batch_size={size}").own().estimate for size in (8, 32))
    both = search("llama3_8b", 8, *keys, "data.schedule=[{start: 5001, batch_size: 32, microbatches: 1}]")
    assert both.own().estimate == pytest.approx(((first.seconds + last.seconds) / 2, last.bytes))
    uneven = search("llama3_8b", 8, *keys, "data.schedule=[{start: 9, batch_size: 12, microbatches: 1}]")
    best = next(uneven.ranked()).sizes
    assert 12 % (best["data"] * best["fsdp"]) == 0
    with pytest.raises(UserError, match="batch_size = 12 must be a multiple of 8"):
        uneven.own()


def test_muon_costs_its_iterations_on_each_whole_matrix():
    keys = "model.layers=2", "model.kv_heads=32", "model.ffn=4096"
    adamw, muon = (
        search("bench_dense", 1, *keys, f"optimizer.name={name}").own().estimate for name in ("adamw", "muon")
    )
    # Each layer has seven square matrices. Each of five steps multiplies three times, twice for 17/32 of the result.
    assert muon.seconds - adamw.seconds == pytest.approx(2 * 7 * 5 * (1 + 17 / 16) * 2 * 4096**3 / 720e12, rel=0.1)


def test_16_bit_moments_and_the_update_s_quantised_weights_count_in_memory():
    keys = "optimizer.keep_quantized=false", "optimizer.keep_quantized=true", "optimizer.moment_dtype=bfloat16"
    plain, kept, narrow = (search("bench_dense", 1, keys[0], each).own().estimate.bytes for each in keys)
    of_blocks = 8 * 4096 * (6144 + 4096 + 3 * 14336)
    assert kept - plain == pytest.approx(of_blocks, rel=0.05)
    assert plain - narrow == pytest.approx(4 * (of_blocks + 2 * 4096 * 32768), rel=0.01)


def test_each_remat_policy_trades_time_for_memory_and_the_search_tries_them():
    names = "none", "operands", "attention", "full"
    seconds, bytes = zip(
        *(search("llama3_8b", 8, "model.layers=4", f"model.remat={name}").own().estimate for name in names), strict=True
    )
    assert list(seconds) == sorted(set(seconds)) and list(bytes) == sorted(set(bytes), reverse=True)
    assert "model.remat=attention" in plan("llama3_8b", "--gpus", "8", "data.microbatches=16", "mesh.fsdp=8")


FSDP = {"all-gather u8", "reduce-scatter bf16"}
TENSOR_4 = "mesh.fsdp=32 mesh.tensor=4 data.microbatches=8 model.remat=none"
EXPERT_8 = "mesh.fsdp=32 mesh.expert=8 data.microbatches=8 model.remat=none"
LAYOUTS = [
    ("llama3_8b", 8, "", 0.03, FSDP),
    ("llama3_70b", 256, TENSOR_4, 0.19, FSDP),
    ("qwen3_30b_a3b", 64, "", 0.11, FSDP),
    *variations(
        ("llama3_70b", 256, "", 0.11, FSDP),
        ("qwen3_30b_a3b", 64, EXPERT_8, 0.16, FSDP | {"ragged-all-to-all u8", "ragged-all-to-all bf16"}),
        ("mixtral_8x22b", 256, "", 0.32, FSDP),
    ),
]


@pytest.mark.compile
@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "count", "keys", "most_exposed", "traffic"),
    LAYOUTS,
    ids=["8b", "70b-tensor", "qwen", "70b", "qwen-expert", "mixtral"],
)
def test_a_large_preset_hides_its_traffic_and_replays_as_planned(gpus, preset, count, keys, most_exposed, traffic):
    compiled = CompiledPlan.of(load_config(preset, [*WITHOUT_DATA, *keys.split()]), Cluster(GPUS["h100"], count))
    line, estimate = compiled.timeline, search(preset, count, *keys.split()).own().estimate
    assert compiled.depth and line.total("exposed") / line.total("traffic") < most_exposed
    assert estimate == pytest.approx((line.seconds, compiled.peak_bytes), rel=0.1)
    assert compiled.peak_bytes < 60e9, "it must fit in JAX's usual share of the memory"
    large = [name for name, seconds in line.by_name("traffic").items() if seconds > 0.09 * line.total("traffic")]
    assert {name.partition(" on ")[0] for name in large} == traffic
    assert {"gemm", "quantize", "attention_forward"} <= set(line.by_name("compute"))


@pytest.mark.compile
@pytest.mark.exhaustive
@pytest.mark.long
@pytest.mark.parametrize(
    ("preset", "count", "keys"), [("llama3_70b", 256, TENSOR_4), ("qwen3_30b_a3b", 64, EXPERT_8)], ids=["70b", "qwen"]
)
def test_five_layers_without_kernel_bodies_stand_for_a_real_compile_of_twelve(gpus, preset, count, keys):
    config, cluster = (
        load_config(preset, [*WITHOUT_DATA, *keys.split(), "model.layers=12"]),
        Cluster(GPUS["h100"], count),
    )
    devices, scaled = imaginary_gpus(cluster), CompiledPlan.of(config, cluster)
    with jax.default_device(devices[0]):
        program = Program(config, config.model.vocab_size, devices)
        real = Compiled.of(program.compile(OVERLAP | {"xla_backend_optimization_level": 0}))
    rows = expert_rows(program.model, Axes.of(**program.mesh_sizes), 2**22 // config.data.microbatches)
    assert scaled.timeline.seconds == pytest.approx(replay(parse(real.hlo), Durations(cluster, rows)).seconds, rel=0.03)
    assert scaled.peak_bytes == pytest.approx(real.peak_bytes, rel=0.06)


@pytest.mark.compile
@pytest.mark.exhaustive
def test_the_command_replays_a_pipeline_with_muon(gpus, tmp_path):
    keys = ["model.layers=8", "mesh.pipeline=2", "mesh.schedule=interleaved", "optimizer.name=muon"]
    keys += ["data.batch_size=64", "data.microbatches=8"]
    output = plan("llama3_8b", *keys, "--gpus", "16", "--no-search", "--details", "--hlo", str(tmp_path / "step.hlo"))
    seconds = float(re.search(r"schedule: (\S+) s", output)[1])
    assert search("llama3_8b", 16, *keys).own().estimate.seconds == pytest.approx(seconds, rel=0.1)
    assert "collective-permute bf16 on 2 across nodes" in output and "ENTRY" in (tmp_path / "step.hlo").read_text()
