"""Compiles Blackwell's attention down to machine code, with no GPU. Nothing may spill."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import both_passes, variants_of

import nybble
from nybble.train.config import load_config
from nybble.train.planner.offline import Compiled
from nybble.train.step.program import Program

pytestmark = [pytest.mark.compile, pytest.mark.sm_100]
exhaustive = pytest.mark.exhaustive

BF16, FP8 = "f16", "f8f6f4"
MXFP8, NVFP4 = "mxf8f6f4.block_scale", "mxf4nvf4.block_scale"
INSTRUCTIONS = {
    "bf16": ({BF16}, {BF16}),
    "mxfp8": ({MXFP8, FP8, BF16}, {MXFP8, BF16}),
    "int8": ({FP8, BF16}, {BF16}),
    "nvfp4": ({NVFP4, FP8, BF16}, {NVFP4, BF16}),
    "nvfp4_full": ({NVFP4, BF16}, {NVFP4, BF16}),
}
"""The kinds of `tcgen05.mma` in the forward kernel, and in each backward one."""


def assert_intended_instructions(ptx, precision):
    kinds = {"forward": [], "backward": []}
    for kernel in ptx.split(".entry nybble_attention_")[1:]:
        code = kernel.split(".entry ")[0]
        kinds[kernel.split("_")[0]].append(set(re.findall(r"tcgen05\.mma\S*kind::(\w+(?:\.block_scale)?)", code)))
    forward, backward = INSTRUCTIONS[precision]
    assert forward in kinds["forward"] and len(kinds["backward"]) >= 2
    assert all(each == backward for each in kinds["backward"])


@exhaustive
@pytest.mark.parametrize(
    ("precision", "sizes", "options"),
    [
        ("bf16", (64, 64), {"window": 128}),
        ("bf16", (128, 128), {"causal": False}),
        ("bf16", (192, 128), {"block_mask": True}),
        ("bf16", (256, 256), {"soft_cap": 50.0}),
        ("mxfp8", (64, 64), {}),
        ("mxfp8", (128, 128), {"soft_cap": 30.0, "window": 3000}),
        ("mxfp8", (192, 128), {}),
        ("mxfp8", (256, 256), {}),
        ("int8", (128, 128), {"block_mask": True}),
        ("int8", (256, 256), {}),
        ("nvfp4", (128, 128), {}),
        ("nvfp4", (192, 128), {}),
        ("nvfp4", (256, 256), {}),
        ("nvfp4_full", (64, 64), {"soft_cap": 30.0}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else str(value),
)
def test_both_passes(compile_for, precision, sizes, options):
    def attend(q, k, v):
        given = options | {"block_mask": q[0, :33, 0, :33] > 0 if "block_mask" in options else None}
        ids = jnp.cumsum(q[:, :, 0, 0] > 3, 1)
        return nybble.attention(q, k, v, segment_ids=ids, precision=precision, sinks=q[0, 0, :, 0], **given)

    shapes = [(2, 4200, heads, size) for heads, size in ((8, sizes[1]), (8, sizes[0]), (2, sizes[0]), (2, sizes[1]))]
    assert_intended_instructions(compile_for(both_passes(attend), shapes, jnp.bfloat16, parked_bytes=0)[1], precision)


@exhaustive
def test_the_checks_at_first_use_compile_too(compile_for, gpus):
    attend = both_passes(functools.partial(nybble.attention, precision="mxfp8"))
    with jax.default_device(gpus[0]):
        variants = variants_of(attend.__wrapped__, *[jax.ShapeDtypeStruct((2, 1000, 2, 80), jnp.bfloat16)] * 4)
    _, ptx = compile_for(jax.jit(lambda x: (x, [each.errors() for each in variants])), [(1,)], jnp.float32)
    assert_intended_instructions(ptx, "mxfp8")


@exhaustive
def test_under_vmap_in_float16_on_a_mesh(compile_for):
    attend = jax.vmap(functools.partial(nybble.attention, deterministic=True))
    shapes, specs = [(2, 8, 1024, 4, 64)] * 4, [jax.P(None, "fsdp")] * 4
    assert_intended_instructions(compile_for(both_passes(attend), shapes, jnp.float16, specs, 0)[1], "bf16")


@exhaustive
def test_in_a_shard_map_that_tracks_how_arrays_vary(compile_for):
    """There the whole of the producer's warpgroup loads, and not just one warp."""

    def attend(q, k, v):
        each = functools.partial(nybble.attention, precision="mxfp8")
        return jax.shard_map(each, mesh=jax.typeof(q).sharding.mesh, out_specs=jax.P("fsdp"))(q, k, v)

    shapes, specs = [(8, 2048, 4, 128)] * 4, [jax.P("fsdp")] * 4
    assert_intended_instructions(compile_for(both_passes(attend), shapes, jnp.bfloat16, specs, 0)[1], "mxfp8")


LOW_PRECISION = "precision.recipe=nvfp4", "precision.attention=mxfp8"
STEPS = {
    "llama3_8b": ("llama3_8b", *LOW_PRECISION),
    "gpt_oss_20b": ("gpt_oss_20b", *LOW_PRECISION, "mesh.fsdp=8", "data.microbatches=32"),
    "ring": ("llama3_8b", "model.layers=2", "mesh.fsdp=4", "mesh.context=2"),
    "mxfp8": ("llama3_8b", "model.layers=2", "precision.attention=mxfp8"),
}


def program_without_a_reference(gpus, preset, *overrides):
    config = load_config(preset, ["data.train=builtin:random", *overrides])
    program = Program(config, config.model.vocab_size, gpus)
    assert all(choice.startswith(("blackwell (native", "xla")) for choice in program.backends.values())
    return program, config.precision.attention


@pytest.mark.parametrize("step", ["llama3_8b", "gpt_oss_20b"])
def test_the_presets_take_nvfp4_on_eight(gpus, step):
    with jax.default_device(gpus[0]):
        program, _ = program_without_a_reference(gpus, *STEPS[step], "model.layers=2")
    assert program.backends["attention mxfp8"] == "blackwell (native)"


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [pytest.param(each, marks=[] if each == "mxfp8" else [exhaustive, pytest.mark.long]) for each in STEPS]
)
def test_a_training_step_on_eight(gpus, capfd, monkeypatch, step):
    for kind in ("PTX", "PTXAS"):
        monkeypatch.setenv(f"MOSAIC_GPU_DUMP_{kind}", "1")
    with jax.default_device(gpus[0]):
        program, precision = program_without_a_reference(gpus, *STEPS[step])
        compiled = Compiled.of(program.compile({"xla_backend_optimization_level": 0}))
    log = capfd.readouterr().out
    assert compiled.kernels >= 15 and compiled.peak_bytes < 180e9 and "all-gather u8" in compiled.collectives
    spills = re.findall(r"Function properties for (nybble_\w+)\s.* (\d+) bytes spill stores", log)
    assert spills and [name for name, size in spills if int(size)] == []
    assert_intended_instructions(log, precision)
