"""The replay, on schedules that are short enough to work out by hand."""

import dataclasses
import json
import types

import pytest

from nybble.pallas_kernels.attention import cudnn, scheduler
from nybble.parallel.pipeline.schedules import Schedule, Stages
from nybble.train.planner.replay import replay
from nybble.train.planner.replay.depth import Depth
from nybble.train.planner.replay.memory import Memory
from nybble.train.schedule.cluster import GPUS, Cluster
from nybble.train.schedule.durations import Durations
from nybble.train.schedule.hlo import parse

H100 = GPUS["h100"]
CLUSTER = Cluster(dataclasses.replace(H100, gemm_slowdown=1.25), 16)
GEMM = 2 * 8192**3 / H100.fp8 + 2e-6
INSIDE, ACROSS = "replica_groups=[2,8]<=[16]", "replica_groups=[8,2]<=[2,8]T(1,0)"
GATHER_INSIDE, GATHER_ACROSS = 7 * (5e-6 + 2**26 / 360e9), 5e-6 + 2**26 / 40e9


def computation(name, *lines):
    """Its instructions may read the matrix %x, of 64 MiB. The last is its root."""
    *lines, root = "%x = f8e4m3fn[8192,8192]{1,0} parameter(0)", *lines
    return f"{name} () -> () {{\n" + "".join(f"  {line}\n" for line in [*lines, f"ROOT {root}"]) + "}\n\n"


def gemm(name="y", path=""):
    call = 'custom-call(%x, %x), custom_call_target="mosaic_gpu_v2"'
    return f'%{name} = bf16[8192,8192]{{1,0}} {call}, metadata={{op_name="{path}nybble_gemm/call"}}'


def loop(name, body, path, trips=None):
    known = f', backend_config={{"known_trip_count":{{"n":"{trips}"}}}}' if trips else ""
    return f'%{name} = () while(%x), condition=%nothing, body=%{body}, metadata={{op_name="{path}/while"}}{known}'


def branch(name, path):
    return f'%{name} = () conditional(%x), branch_computations={{%nothing, %one}}, metadata={{op_name="{path}/cond"}}'


def start(name, groups, rest=""):
    return f"%{name} = () all-gather-start(%x), {groups}{rest}"


def done(name):
    return f"%{name}.done = () all-gather-done(%{name})"


def play(*lines, before="", rows=0, **keywords):
    called = computation("%nothing", "%t = () tuple()") + computation("%one", gemm()) + before
    return replay(parse(called + computation("ENTRY %main", *lines)), Durations(CLUSTER, rows), **keywords)


def parts(line):
    return [line.total(part) for part in ("compute", "contention", "exposed")]


def test_the_rates_are_the_measured_ones(pytestconfig):
    report = json.loads((pytestconfig.rootpath / "benchmarks/results/h100.json").read_text())
    rows = {row["name"]: row for row in report["results"]}
    forward, both = (rows[f"Attention, causal, {name}"] for name in ("forward", "both passes"))
    linear = rows["Linear, both passes, nvfp4"]
    measured = {
        "fp8": rows["Scaled FP8 GEMM, shared scales"]["rate"],
        "bf16": linear["rate"] * linear["milliseconds"] / linear["peers"]["XLA BF16"],
        "grouped_fp8": rows["Grouped GEMM, both passes, mxfp8, 8 large experts"]["rate"],
        "grouped_bf16": rows["Grouped GEMM, both passes, bf16"]["rate"],
        "attention_forward": forward["rate"],
        "attention_backward": 2.5 / (3.5 / both["rate"] - 1 / forward["rate"]),
        "bandwidth": rows["MXFP8 quantiser"]["rate"] / 1e3,
    }
    assert {name: getattr(H100, name) / 1e12 for name in measured} == pytest.approx(measured, rel=0.03)
    others = json.loads((pytestconfig.rootpath / "benchmarks/results/other.json").read_text())
    with_16_held = [others["contention"]["slowdown"][name][1] for name in ("linear", "attention")]
    assert [H100.gemm_slowdown, H100.attention_slowdown] == pytest.approx(with_16_held, rel=0.03)


@pytest.mark.parametrize("shape", ["32768,8192", "8192,32768"])
def test_a_gemm_takes_as_long_whichever_way_its_weight_is_stored(shape):
    weight, x = f"%w = bf16[{shape}]{{1,0}} parameter(1)", "%a = bf16[8192,8192]{1,0} parameter(2)"
    line = play(weight, x, gemm().replace("%x, %x", "%a, %w"))
    assert line.seconds == pytest.approx(2 * 8192**2 * 32768 / H100.gemm_rate(16), rel=1e-3)


def test_attention_takes_as_long_as_the_scores_that_its_mask_leaves():
    def seconds(statement):
        q = "%q = bf16[1,8192,32,128]{3,2,1,0} parameter(1)"
        return play(q, f'%y = () custom-call(%q), {statement}metadata={{op_name="nybble_attention_forward"}}').seconds

    def stating(tiles):
        worklist = types.SimpleNamespace(scores=32 * tiles * 128**2)
        return f'latency_metadata="{round(scheduler.Worklist.seconds(worklist, 128, 128) * 1e9) + 2000}", '

    causal = 2 * 32 * 8192**2 * 128 / H100.attention_forward
    found = [seconds(each) - 2e-6 for each in ("", stating(64 * 65 // 2), stating(64 * 65))]
    assert found == pytest.approx([causal, causal, 2 * causal], rel=1e-4)


def test_cudnn_is_timed_by_its_band_and_only_its_first_branch_counts():
    def seconds(band):
        q = "%q = bf16[1,8192,32,128]{3,2,1,0} parameter(1)"
        return play(q, f'%y = () custom-call(%q, %q, %q), custom_call_target="__cudnn$fmhaSoftmax", {band}').seconds

    causal = 2 * 32 * 8192**2 * 128 / H100.attention_forward
    found = [seconds(each) - 2e-6 for each in ("NO_MASK", "CAUSAL", 'CAUSAL "sliding_window_length":4096')]
    assert found == pytest.approx([2 * causal, causal, 0.75 * causal])
    assert play(branch("c", cudnn.SWITCH_SCOPE)).seconds == 0 < play(branch("c", "other")).seconds


def test_a_collective_slows_the_kernels_that_hide_it_and_the_rest_of_it_is_exposed():
    line = play(start("a", ACROSS), gemm(), done("a"))
    assert parts(line) == pytest.approx([GEMM, GEMM / 4, GATHER_ACROSS - 1.25 * GEMM])
    line = play(start("a", ACROSS), gemm("y"), gemm("z"), done("a"))
    assert parts(line) == pytest.approx([2 * GEMM, GATHER_ACROSS / 5, 0])


def test_a_synchronous_collective_is_all_exposed():
    line = play(f"%a = () all-reduce(%x), {INSIDE}", gemm())
    assert parts(line) == pytest.approx([GEMM, 0, 14 * (5e-6 + 2**23 / 360e9)])


@pytest.mark.parametrize(
    ("domain", "seconds"), [("", GATHER_INSIDE + GATHER_ACROSS), (", SCALE_UP_FABRIC", GATHER_ACROSS)]
)
def test_collectives_queue_unless_they_have_two_streams(domain, seconds):
    assert play(start("a", ACROSS), start("b", INSIDE, domain), done("a"), done("b")).seconds == pytest.approx(seconds)


def test_a_loop_does_not_hide_a_collective_while_its_own_need_the_stream():
    body = computation("%body", start("b", ACROSS), done("b"))
    line = play(start("a", ACROSS), loop("w", "body", "", 2), done("a"), before=body)
    assert line.seconds == pytest.approx(3 * GATHER_ACROSS)


def test_a_dump_names_tuple_elements_and_wraps_asynchronous_operations():
    line = play(
        "%t = ((s32[], s32[]), /*index=1*/u8[8192,8192]{1,0}) tuple(%x, %x)",
        "%a = () async-start(%t#1), calls=%wrapped",
        "%b = () async-done(%a)",
        before=computation("%wrapped", f"%g = () all-gather(%x), {ACROSS}"),
    )
    assert line.by_name("exposed") == pytest.approx({"all-gather u8 on 2 across nodes": GATHER_ACROSS})


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{{0,3},{1,2}}", [[0, 3], [1, 2]]),
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=3] {'a'}", [[0, 3], [1, 4], [2, 5]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", [[0, 2], [1, 3]]),
        ("mesh['a'=4] {'a':(1)2}", [[0, 2], [1, 3]]),
    ],
)
def test_each_way_of_writing_groups(text, groups):
    assert parse(computation("ENTRY %main", f"%a = () all-reduce(%x), replica_groups={text}")).root.groups == groups


def test_a_permutation_is_as_slow_as_its_slowest_pair():
    line = play("%a = () collective-permute(%x), source_target_pairs={{0,1},{7,8}}")
    assert line.seconds == pytest.approx(GATHER_ACROSS)


def test_a_ragged_exchange_sends_the_rows_of_an_even_load():
    line = play(f"%a = () ragged-all-to-all(%x, %x), {INSIDE}", rows=2048)
    assert line.seconds == pytest.approx(1e-5 + 2**24 * 7 / 8 / 360e9)


def test_a_loop_that_has_lost_its_count_is_counted_from_its_first_value():
    test = computation(
        "%test",
        "%i = s32[] get-tuple-element(%x), index=0",
        "%n = s32[] constant(7)",
        "%c = pred[] compare(%i, %n), direction=LT",
    )
    induction = 'backend_config={"known_induction_variable":{"tuple_index":"0"}}'
    lines = (
        "%i = s32[] constant(1)",
        "%t = (s32[]) tuple(%i)",
        f"%w = () while(%t), condition=%test, body=%one, {induction}",
    )
    assert play(*lines, before=test).seconds == pytest.approx(6 * GEMM)


def test_later_rounds_cost_nothing_and_any_other_branch_is_taken():
    assert play(loop("w", "one", "later_rounds"), branch("c", "later_rounds")).seconds == 0
    assert play(loop("w", "one", "other"), branch("c", "other")).seconds == pytest.approx(2 * GEMM)


def test_depth_lengthens_the_loop_over_layers_and_what_is_done_for_each_layer():
    microbatch = computation("%microbatch", loop("w", "one", "while/body/jvp(layer_loop)", 4), gemm("head"))
    peeled, updates = gemm("first", "layer_loop/while/body/"), [gemm(f"u{layer}", "update/") for layer in range(5)]
    line = play(loop("w", "microbatch", "", 3), peeled, *updates, gemm(), before=microbatch, depth=Depth(5, 20))
    assert line.seconds == pytest.approx((3 * (19 + 1) + 1 + 20 + 1) * GEMM)


def test_a_tick_lasts_as_long_as_its_slowest_stage():
    passes = (loop(name, "one", f"while/body/chunk_{name}") for name in ("forward", "backward"))
    tick = computation("%tick", *passes, branch("c", "while/body/stage_head"))
    stages = Stages.of(Schedule(2, 2), [4, 1], "aaaaa")
    # The first stage runs four layers in each of the four ticks. The last has both passes and the head in two of them.
    assert play(loop("w", "tick", "", 4), before=tick, stages=stages).seconds == pytest.approx(16 * GEMM)
    stages = Stages.of(Schedule(2, 2), [1, 4], "aaaaa")
    assert play(loop("w", "tick", "", 4), before=tick, stages=stages).seconds == pytest.approx((1 + 9 + 9 + 1) * GEMM)


def test_memory_grows_by_the_layers_state_and_stacks_wherever_the_peak_then_lies():
    def value(name, size, offset, type):
        return f" value: <1 {name} @0> (size={size},offset={offset}): {type}\n"

    assignment = "".join(f"allocation 0: size 4, parameter 0:\n{value('w', 4, 0, 'f32[1]')}" for _ in range(5))
    assignment += "allocation 1: size 7000, color 5, preallocated-temp:\nallocation 2: size 900, preallocated-temp:\n"
    assignment += value("logits", 900, 0, "u8[900]") + value("a", 500, 0, "u8[5,100]") + value("b", 500, 0, "u8[5,100]")
    memory = Memory.read(assignment, "  logits{}:0-1\n  a{}:2-3\n  b{}:3-4\n")
    entry = parse(computation("ENTRY %main", gemm()))
    assert memory.bytes == 920
    assert [memory.deepened(Depth(5, layers), entry) for layers in (6, 20)] == pytest.approx([24 + 900, 80 + 2000])
