"""Compiles for a B200 down to machine code, with no GPU. Nothing may spill."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import both_passes, variants_of

import nybble
from nybble.framework.recipes import RECIPES
from nybble.framework.routing import Router
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm import add_gemm
from nybble.pallas_kernels.operand import Operand
from nybble.parallel.experts import Kernels, apply_experts
from nybble.parallel.matmul import MatmulOptions, split_matmul
from nybble.parallel.matmul.structure import Masked
from nybble.train.config import load_config
from nybble.train.step.program import Program

pytestmark = [pytest.mark.compile, pytest.mark.sm_100]
slow = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
INSTRUCTIONS = {
    "bf16": "kind::f16",
    "fp8": "kind::f8f6f4",
    "mxfp8": "kind::mxf8f6f4.block_scale",
    "nvfp4": "kind::mxf4nvf4.block_scale.scale_vec::4X",
    "quartet": "kind::mxf4nvf4.block_scale.scale_vec::2X",
    "quartet2": "kind::mxf4nvf4.block_scale.scale_vec::4X",
}


def check(compile_for, recipe, product, shapes, specs=None):
    hlo, ptx = compile_for(both_passes(product), shapes, jnp.bfloat16, specs, parked_bytes=0)
    products = [kernel for kernel in ptx.split(".entry ") if "tcgen05.mma" in kernel]
    assert products and all(INSTRUCTIONS[recipe] in kernel for kernel in products)
    assert "wgmma" not in ptx
    return hlo, ptx


@pytest.mark.parametrize(
    ("recipe", "m", "k", "n"),
    [
        pytest.param("mxfp8", 16384, 4096, 14336, marks=exhaustive),
        ("nvfp4", 16384, 4096, 14336),
        pytest.param("quartet", 300, 700, 1100, marks=exhaustive),
        pytest.param("quartet2", 4096, 1024, 1152, marks=exhaustive),
        pytest.param("fp8", 2048, 1024, 640, marks=exhaustive),
    ],
)
def test_dense_matmuls(compile_for, recipe, m, k, n):
    _, ptx = check(compile_for, recipe, functools.partial(nybble.matmul, recipe=recipe), [(m, n), (m, k), (k, n)])
    for kernel in (each for each in ptx.split(".entry ") if "tcgen05.mma" in each):
        assert "tcgen05.mma.cta_group::2" in kernel and "cta_group::1" not in kernel and "16x256b" in kernel
        # A stage is 128 bytes deep, and each instruction takes 32 of them.
        assert kernel.count("tcgen05.mma") % 4 == 0
        # Only Mosaic's prefetch of descriptors, by the first warp, knows a thread by its number before regrouping.
        assert "is_consumer" in kernel and len(re.findall(r"%r\d+, %tid.x", kernel)) <= 1


@exhaustive
def test_a_weight_gradient_is_added_to_its_sum_by_tma(compile_for):
    def add(total, x, dy):
        a, b = (Operand(each.astype(jnp.float8_e4m3fn)) for each in (x, dy))
        return add_gemm(Accumulator(total, jnp.argmax(x[0, :3]), x[0, 0] > 0), a, b, in_kernel=True)

    _, ptx = compile_for(jax.jit(add), [(3, 2048, 2560), (2048, 1024), (2560, 1024)], jnp.float32, parked_bytes=0)
    assert INSTRUCTIONS["fp8"] in ptx and "cp.reduce.async.bulk" in ptx


@pytest.mark.parametrize("recipe", ["nvfp4", pytest.param("bf16", marks=exhaustive)])
def test_grouped_matmuls(compile_for, recipe):
    def product(x, w):
        return nybble.grouped_matmul(x, w, jnp.sum(w[:, 0] > 0, 1), recipe)

    check(compile_for, recipe, product, [(5003, 1280), (5003, 2048), (9, 2048, 1280)])


@exhaustive
def test_experts_under_fsdp(compile_for):
    recipe = RECIPES["mxfp8"]

    def moe_layer(x, up, down):
        kernels = (Kernels(w, recipe, "auto", gated=w is up) for w in (up, down))
        return apply_experts(x, x[:, :8] > 1, x[:, 8:16].astype(jnp.float32), Router(8, 2), *kernels, key=None)[0]

    shapes = [(4096, 1024), (4096, 1024), (8, 1024, 1536), (8, 768, 1024)]
    _, ptx = check(compile_for, "mxfp8", moe_layer, shapes, [jax.P("fsdp")] * 2 + [jax.P(None, "fsdp")] * 2)
    assert "ex2.approx" in ptx  # SwiGLU is in a kernel.


@exhaustive
@pytest.mark.long
def test_a_step_with_every_fusion(gpus, compile_for):
    class Step:
        def trace(self):
            return self

        def lower(self):
            return self

        def compile(self):
            with jax.default_device(gpus[0]):
                return Program(config, 4096, gpus[:1]).compile({"xla_backend_optimization_level": 0})

    sizes = "model={width: 2048, ffn: 4096, heads: 16, layers: 1, scan: false}", "data={batch_size: 1, microbatches: 1}"
    rest = "mesh.fsdp=1", "model.vocab_size=4096", "data.train=builtin:random", "precision.attention_backend=blackwell"
    config = load_config("llama3_8b", [*sizes, *rest])
    _, ptx = compile_for(Step(), [], None, parked_bytes=0)
    fused = [f"gemm_{name}" for name in ("rope", "residual", "softmax", "swiglu", "swiglu_gradient", "squares")]
    fused += ["norm_backward", "quantize_normalized", "update"]
    assert {f"nybble_{name}_mosaic_gpu_kernel" for name in fused} <= set(re.findall(r"\.entry (\w+)", ptx))


@exhaustive
def test_inside_a_shard_map_that_tracks_what_varies(compile_for):
    def product(x, w):
        matmul = functools.partial(nybble.matmul, recipe="mxfp8")
        mesh = jax.typeof(x).sharding.mesh
        return jax.shard_map(matmul, mesh=mesh, in_specs=(jax.P("fsdp"), jax.P()), out_specs=jax.P("fsdp"))(x, w)

    _, ptx = compile_for(jax.jit(product), [(4096, 512), (512, 512)], jnp.bfloat16, [jax.P("fsdp"), jax.P()], 0)
    assert INSTRUCTIONS["mxfp8"] in ptx


@exhaustive
def test_the_checks_at_first_use_compile_too(compile_for, gpus):
    def product(x, w):
        return nybble.grouped_matmul(x, w, jnp.sum(w[:, 0] > 0, 1), "nvfp4")

    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(2000, 384), (2000, 256), (2, 256, 384)]]
    with jax.default_device(gpus[0]):
        variants = variants_of(both_passes(product).__wrapped__, *shapes)
    _, ptx = compile_for(jax.jit(lambda x: (x, [each.errors() for each in variants])), [(1,)], jnp.float32)
    assert "nybble_grouped_rows_check" in ptx and "nybble_grouped_depth_check" in ptx


@slow
@pytest.mark.parametrize(("recipe", "block"), [("mxfp8", 128), pytest.param("bf16", 32, marks=exhaustive)])
def test_a_block_sparse_mlp(compile_for, recipe, block):
    def product(x, w):
        mask = w[::block, :1536:block] > 0
        both = split_matmul(x, w, MatmulOptions(RECIPES[recipe], structure=Masked(mask, mask[0, 0], block, True)))
        return sum(each[:, :1536] for each in both)

    check(compile_for, recipe, product, [(3328, 1536), (3328, 1024), (1024, 3072)])
