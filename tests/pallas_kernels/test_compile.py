"""Compiles for an H100 down to machine code, with no GPU. The interpreter accepts kernels that this refuses."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import both_passes

import nybble
from nybble.framework.activations import ClampedSwiglu, geglu
from nybble.framework.recipes import RECIPES
from nybble.framework.routing import Router
from nybble.layers import Block
from nybble.layers.attention.rope import Rope
from nybble.pallas_kernels import rotary
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm import add_gemm
from nybble.pallas_kernels.groups import Groups
from nybble.pallas_kernels.linear.grouped import kernel as grouped_kernel
from nybble.pallas_kernels.mosaic.private_jax import kernel_compilers
from nybble.pallas_kernels.operand import Operand
from nybble.parallel.experts import Kernels, apply_experts
from nybble.parallel.matmul import MatmulOptions, split_matmul
from nybble.parallel.matmul.structure import Masked
from nybble.train.planner.offline import Compiled

pytestmark = pytest.mark.compile
slow = pytest.mark.slow  # CI compiles these cases on the newest JAX, and the unmarked ones on the oldest.
exhaustive = pytest.mark.exhaustive


def linear_shapes(m, k, n):
    return [(m, n), (m, k), (k, n)]


# A kernel is dumped only the first time that a process compiles it, so each case has shapes of its own.
@pytest.mark.parametrize(
    ("recipe", "backend", "shape", "dtype", "instruction"),
    [
        ("mxfp8", "auto", (16384, 4096, 14336), jnp.bfloat16, "m64n128k32.f32.e4m3.e4m3"),
        pytest.param("mxfp8", "auto", (300, 700, 1100), jnp.float32, "m64n128k32.f32.e4m3.e4m3", marks=exhaustive),
        # Depths of whole spans, each of which starts at the same slots.
        pytest.param("mxfp8", "auto", (6144, 1536, 3072), jnp.bfloat16, "m64n128k32.f32.e4m3.e4m3", marks=slow),
        pytest.param(
            "mxfp8", "hopper_exact", (4096, 512, 1536), jnp.bfloat16, "m64n256k16.f32.bf16.bf16", marks=exhaustive
        ),
        ("nvfp4", "auto", (16384, 4096, 14336), jnp.bfloat16, "m64n256k16.f32.bf16.bf16"),
        pytest.param("nvfp4", "auto", (100, 100, 300), jnp.float32, "m64n128k16.f32.bf16.bf16", marks=exhaustive),
        pytest.param("fp8", "auto", (2048, 1024, 640), jnp.float16, "m64n128k32.f32.e5m2.e4m3", marks=exhaustive),
        pytest.param("quartet", "auto", (8192, 2048, 7168), jnp.bfloat16, "m64n128k32.f32.e4m3.e4m3", marks=exhaustive),
        pytest.param(
            "quartet2", "auto", (8192, 2048, 5120), jnp.bfloat16, "m64n256k16.f32.bf16.bf16", marks=exhaustive
        ),
        pytest.param(
            "fp8_blockwise", "auto", (2048, 1024, 1536), jnp.bfloat16, "m64n128k32.f32.e4m3.e4m3", marks=exhaustive
        ),
    ],
)
def test_both_passes(compile_for, recipe, backend, shape, dtype, instruction):
    product = functools.partial(nybble.matmul, recipe=recipe, backend=backend)
    hlo, ptx = compile_for(both_passes(product), linear_shapes(*shape), dtype)
    assert instruction in ptx
    assert "setp.ne.b32 p, 0, 0; wgmma" in ptx  # A first product overwrites its accumulator.
    assert "cublas" not in hlo


@pytest.mark.parametrize("is_grouped", [False, pytest.param(True, marks=exhaustive)])
def test_a_loop_accumulates_weight_gradients_in_place(compile_for, is_grouped):
    def accumulate(total, x, dy):
        a, b = (Operand(each.astype(jnp.float8_e4m3fn), each[:, ::512].T, k_block=512) for each in (x, dy))
        groups = Groups(jnp.sum(x[:4] > 0, 1), 3584)

        def add(index, total):
            accumulator = Accumulator(total, index % 3, index < 3)
            if is_grouped:
                return grouped_kernel.by_k(a, b, groups, False, jnp.float32, accumulator.total.shape[-2:], accumulator)
            return add_gemm(accumulator, a, b, in_kernel=True)

        return jax.lax.fori_loop(0, 12, add, total)

    shapes = [(3, *[4] * is_grouped, 2048, 2560), (2048, 4096), (2560, 4096)]
    parked = GROUPED_PARKED_BYTES if is_grouped else 32
    hlo, ptx = compile_for(jax.jit(accumulate, donate_argnums=0), shapes, jnp.float32, parked_bytes=parked)
    assert "cp.reduce.async.bulk" in ptx
    (nanoseconds,) = re.findall(r'mosaic_gpu.*latency_metadata="(\d+)"', hlo)
    assert 1.2e15 < 2 * 2048 * 2560 * 4096 / (int(nanoseconds) * 1e-9) < 1.4e15
    assert not re.search(r"2048,2560\]\S* (copy|fusion)\(", hlo)


def test_an_mlp_never_writes_its_gates_their_gradient_or_its_weights_in_16_bits(compile_for):
    graph, state = nnx.split(nnx.eval_shape(lambda: nybble.layers.MLP(1280, 1792, recipe="mxfp8", rngs=nnx.Rngs(0))))

    def mlp(x, *kernels):
        return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), kernels))(x.astype(jnp.bfloat16))

    def on_device(*arrays):  # On explicit axes, each matmul would be partitioned by itself.
        return jax.shard_map(mlp, mesh=jax.typeof(arrays[0]).sharding.mesh, out_specs=jax.P())(*arrays)

    shapes = [(4352, 1280)] * 2 + [kernel.shape for kernel in jax.tree.leaves(state)]
    hlo, ptx = compile_for(both_passes(on_device), shapes, jnp.float32, parked_bytes=GROUPED_PARKED_BYTES)
    results = [line.split(" = ")[1].split("(%")[0] for line in hlo.split("ENTRY")[1].splitlines() if " = " in line]
    results = [result for result in results if "get-tuple-element" not in result]
    assert not any("bf16[4352,3584]" in result for result in results)
    assert sum("bf16[4352,1792]" in result for result in results) == 1  # The activation, and not its gradient.
    assert sum("bf16[1792,1280]" in result for result in results) == 1  # Its gradient.
    assert "ex2.approx" in ptx


@pytest.mark.parametrize(
    ("recipe", "ffn"),
    [
        ("fp8_per_token", 2560),
        *(pytest.param(*case, marks=exhaustive) for case in [("bf16", 2816), ("fp8", 2880), ("nvfp4", 3072)]),
    ],
)
def test_xla_writes_no_activation_or_norm_of_gemmas_mlp(compile_for, recipe, ffn):
    block = nnx.eval_shape(lambda: Block(1280, 1, ffn, norms="both", activation=geglu, recipe=recipe, rngs=nnx.Rngs(0)))
    block.attention, block.attention_norm, block.attention_post_norm = nnx.static(lambda x, *_: x), None, None
    graph, state = nnx.split(block)

    def local(x, *parameters):
        return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), parameters))(x, key=jax.random.key(0))

    def on_device(*arrays):
        return jax.shard_map(local, mesh=jax.typeof(arrays[0]).sharding.mesh, out_specs=jax.P())(*arrays)

    shapes = [(1, 4352, 1280)] * 2 + [each.shape for each in jax.tree.leaves(state)]
    hlo, _ = compile_for(both_passes(on_device), shapes, jnp.bfloat16, parked_bytes=GROUPED_PARKED_BYTES)
    assert "nybble_gemm_geglu_backward" in hlo and "nybble_norm_residual" in hlo
    written = re.findall(r"bf16\[(?:1,)?4352,(\d+)\][^=]* fusion\(", hlo.split("ENTRY")[1])
    assert set(written) == {"1280"}  # The stand-in for attention doubles the stream, and its gradient.
    assert recipe == "bf16" or re.search("nybble_quantize_(normalized|rowscaled)", hlo)


@exhaustive
def test_a_block_in_a_users_shard_map_never_writes_its_norms(compile_for):
    graph, state = nnx.split(
        nnx.eval_shape(lambda: Block(4096, 8, 2304, head_dim=128, recipe="mxfp8", rngs=nnx.Rngs(0)))
    )
    shapes = [(4, 4608, 4096)] * 2 + [each.shape for each in jax.tree.leaves(state)]
    specs = [jax.P("fsdp")] * 2 + [jax.P()] * (len(shapes) - 2)

    def block(*arrays):
        def local(x, *parameters):
            return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), parameters))(x)

        mesh = jax.typeof(arrays[0]).sharding.mesh
        return jax.shard_map(local, mesh=mesh, in_specs=tuple(specs[1:]), out_specs=specs[0])(*arrays)

    hlo, ptx = compile_for(both_passes(block), shapes, jnp.bfloat16, specs, parked_bytes=GROUPED_PARKED_BYTES)
    assert "nybble_quantize_normalized" in ptx and "nybble_norm_backward" in ptx
    assert "nybble_gemm_residual" in ptx and "nybble_gemm_rope" in ptx
    assert not re.search(r"bf16\[(?:1,)?4608,4096\][^=]* fusion\(", hlo.split("ENTRY")[1])


# CI runs the slow ones on the newest JAX, and the rest on the oldest.
@pytest.mark.parametrize(("rows", "columns"), [(384, 896), pytest.param(1408, 1152, marks=slow)])
def test_kernels_that_were_compiled_alone_are_not_compiled_again(gpus, capfd, monkeypatch, rows, columns):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    here = jax.NamedSharding(jax.sharding.Mesh(gpus[:1], "x"), jax.P())
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=here) for shape in [(rows, 128), (128, columns)])
    with jax.default_device(gpus[0]):
        lowered = jax.jit(functools.partial(nybble.matmul, recipe="mxfp8")).trace(x, w).lower()
        for compile_kernel in kernel_compilers(lowered):
            compile_kernel()
    assert capfd.readouterr().out.count("Function properties for nybble") == 3
    assert lowered.compile().as_text().count("mosaic_gpu") >= 3
    assert "nybble" not in capfd.readouterr().out


@exhaustive
def test_under_vmap_and_remat(compile_for):
    product = jax.vmap(jax.checkpoint(functools.partial(nybble.matmul, recipe="mxfp8")))
    _, ptx = compile_for(both_passes(product), [(3, *shape) for shape in linear_shapes(256, 640, 384)], jnp.bfloat16)
    assert "e4m3.e4m3" in ptx


@slow
def test_inside_a_users_shard_map(compile_for):
    def product(x, w):
        rows, mesh = jax.P("fsdp"), jax.typeof(x).sharding.mesh
        local = functools.partial(nybble.matmul, recipe="fp8")
        return jax.shard_map(local, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)(x, w)

    specs = [jax.P("fsdp"), jax.P("fsdp"), jax.P()]
    hlo, _ = compile_for(both_passes(product), linear_shapes(512, 128, 256), jnp.bfloat16, specs)
    assert "all-reduce" in hlo


@slow
def test_fsdp_gathers_codes_and_scales_once_a_pass_and_scatters_the_gradient(compile_for):
    product = functools.partial(nybble.matmul, recipe="mxfp8")
    hlo, _ = compile_for(both_passes(product), linear_shapes(4096, 2048, 1024), jnp.bfloat16, [jax.P("fsdp")] * 3)
    expected = {"all-gather u8": 2, "all-gather f32": 2, "all-to-all bf16": 1, "reduce-scatter bf16": 1}
    assert Compiled(0, hlo).collectives == expected


GROUPED_PARKED_BYTES = 128  # Where a tile lies is read from a table, and must outlast the main loop.


@pytest.mark.parametrize(
    ("recipe", "rows"), [("bf16", 5003), ("mxfp8", 6000), pytest.param("nvfp4", 7000, marks=exhaustive)], ids=str
)
def test_grouped_matmuls(compile_for, recipe, rows):
    def product(x, w):
        return nybble.grouped_matmul(x, w, jnp.sum(w[:, 0] > 0, 1), recipe)

    shapes = [(rows, 1280), (rows, 2048), (9, 2048, 1280)]
    hlo, ptx = compile_for(both_passes(product), shapes, jnp.bfloat16, parked_bytes=GROUPED_PARKED_BYTES)
    assert "cublas" not in hlo and ("cp.async.cg" in ptx) == (recipe != "bf16")


@exhaustive  # The step of qwen3_30b_a3b has such experts too.
@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "fp8"])
def test_experts_under_fsdp(compile_for, recipe):
    def mixture(x, up, down):
        kernels = (Kernels(w, RECIPES[recipe], "auto", gated=w is up) for w in (up, down))
        return apply_experts(x, x[:, :8] > 1, x[:, 8:16].astype(jnp.float32), Router(8, 2), *kernels, key=None)[0]

    shapes = [(4096, 1024), (4096, 1024), (8, 1024, 1536), (8, 768, 1024)]
    specs = [jax.P("fsdp")] * 2 + [jax.P(None, "fsdp")] * 2
    hlo, ptx = compile_for(both_passes(mixture), shapes, jnp.bfloat16, specs, GROUPED_PARKED_BYTES)
    assert "ex2.approx" in ptx  # SwiGLU is in a kernel.
    assert "reduce-scatter" in hlo


@pytest.mark.parametrize(
    ("recipe", "block", "swiglu"),
    [
        ("bf16", 128, False),
        ("mxfp8", 128, True),
        pytest.param("mxfp8", 32, False, marks=exhaustive),
        *(pytest.param(*case, marks=exhaustive) for case in [("bf16", 32, True), ("nvfp4", 64, True)]),
    ],
)
def test_block_sparse_matmuls(compile_for, recipe, block, swiglu):
    def product(x, w):
        mask = w[::block, :1536:block] > 0
        if swiglu:
            structure = Masked(mask, mask[0, 0], block, swiglu)
            return sum(
                each[:, :1536] for each in split_matmul(x, w, MatmulOptions(RECIPES[recipe], structure=structure))
            )
        return nybble.block_sparse_matmul(x, nybble.BlockSparse.from_dense(w, mask, capacity=150), recipe)

    shapes = [(3328, 1536), (3328, 1024), (1024, 3072 if swiglu else 1536)]
    hlo, ptx = compile_for(both_passes(product), shapes, jnp.bfloat16, parked_bytes=GROUPED_PARKED_BYTES)
    assert "cublas" not in hlo and f"m64n{block}k{'32.f32.e4m3' if recipe == 'mxfp8' else '16.f32.bf16'}" in ptx
    assert ("ex2.approx" in ptx) == swiglu


def parked_by_fused_backward(head_size):
    """That kernel also holds dq, so the addresses of its stores are parked. Its tiles are twice as wide at size 64."""
    return 144 if head_size == 64 else 80


def attention_shapes(length, head_size, value_size, batch=2):
    sides = (8, value_size), (8, head_size), (2, head_size), (2, value_size)
    return [(batch, length, *side) for side in sides]


@pytest.mark.parametrize(
    ("shape", "options", "kernels"),
    [
        ((8192, 128, 128), {}, 2),
        pytest.param((1000, 128, 128), {"window": 300, "deterministic": True}, 3, marks=slow),
        pytest.param((1152, 64, 64), {"causal": False}, 2, marks=exhaustive),
        pytest.param((1280, 192, 128), {}, 3, marks=exhaustive),
        pytest.param((1408, 256, 256), {}, 4, marks=exhaustive),
        pytest.param((1536, 128, 128), {"precision": "nvfp4"}, 5, marks=exhaustive),
    ],
    ids=str,
)
def test_packed_attention(compile_for, shape, options, kernels):
    def attend(q, k, v):
        return nybble.attention(q, k, v, segment_ids=jnp.cumsum(q[..., 0, 0] > 3, 1), **options)

    parked = parked_by_fused_backward(shape[1]) if kernels == 2 else 32
    hlo, ptx = compile_for(both_passes(attend), attention_shapes(*shape), jnp.bfloat16, parked_bytes=parked)
    assert hlo.count('custom_call_target="mosaic_gpu') == kernels
    assert ("cp.reduce.async.bulk" in ptx) == (kernels == 2)


@slow
@pytest.mark.parametrize(("length", "precision"), [(2304, "bf16"), pytest.param(2432, "mxfp8", marks=exhaustive)])
def test_block_sparse_attention(compile_for, length, precision):
    def attend(q, k, v):
        return nybble.attention(q, k, v, False, precision=precision, block_mask=q[0, ::128, 0, : length // 128] > 0)

    parked = FP8_PARKED_BYTES if precision == "mxfp8" else parked_by_fused_backward(128)
    _, ptx = compile_for(both_passes(attend), attention_shapes(length, 128, 128), jnp.bfloat16, parked_bytes=parked)
    assert "cp.reduce.async.bulk" in ptx


FP8 = {"precision": "mxfp8", "backend": "hopper_fp8"}
FP8_PARKED_BYTES = 192  # Its forward pass has 160 registers, for two tiles of 256 bytes each and the addresses.


@pytest.mark.parametrize(
    "shape",
    [
        (1664, 128, 128),
        pytest.param((1792, 64, 64), marks=exhaustive),
        pytest.param((1920, 192, 128), marks=exhaustive),
    ],
    ids=str,
)
def test_packed_attention_on_fp8_cores(compile_for, shape):
    def attend(q, k, v):
        return nybble.attention(q, k, v, segment_ids=jnp.cumsum(q[..., 0, 0] > 3, 1), **FP8)

    _, ptx = compile_for(both_passes(attend), attention_shapes(*shape), jnp.bfloat16, parked_bytes=FP8_PARKED_BYTES)
    kernels = [kernel for kernel in ptx.split(".entry ") if "wgmma" in kernel]
    assert len(kernels) >= 2 and all("k32.f32.e4m3.e4m3" in kernel for kernel in kernels)
    assert "cvt.rn.satfinite.e4m3x2.f32" in ptx  # A block's largest weight can come out a little above 448.


@pytest.mark.parametrize(
    ("transform", "length", "options"),
    [
        pytest.param("vmap and remat", 256, {}, marks=exhaustive),
        pytest.param("mesh", 384, {}, marks=slow),
        ("shard_map", 512, {}),
        pytest.param("vmap and remat", 640, FP8, marks=exhaustive),
        pytest.param("shard_map", 768, FP8, marks=exhaustive),
    ],
    ids=str,
)
def test_attention_under_transformations(compile_for, transform, length, options):
    def attention(q, k, v):
        return nybble.attention(q, k, v, segment_ids=jnp.cumsum(q[..., 0, 0] > 3, 1), **options)

    def attend(q, k, v):
        if transform == "shard_map":
            rows = jax.P("fsdp")
            return jax.shard_map(attention, mesh=jax.typeof(q).sharding.mesh, in_specs=rows, out_specs=rows)(q, k, v)
        if transform == "mesh":
            return attention(q, k, v)
        return jax.vmap(jax.checkpoint(attention))(q[:, None], k[:, None], v[:, None])[:, 0]

    specs = None if transform == "vmap and remat" else [jax.P("fsdp")] * 4
    shapes = attention_shapes(length, 64, 64, batch=4)
    hlo, _ = compile_for(both_passes(attend), shapes, jnp.bfloat16, specs, parked_by_fused_backward(64))
    assert "all-gather" not in hlo


@pytest.mark.parametrize(
    "heads",
    [
        pytest.param(rotary.Heads(2, 128, 64, 1e-6), marks=slow),
        *(pytest.param(rotary.Heads(1, *each, 1e-6), marks=exhaustive) for each in [(64, 32), (80, 40), (256, 32)]),
    ],
    ids=str,
)
def test_qk_norm_and_rope(compile_for, heads):
    def split(x, gains):
        tables = Rope(100).tables(jnp.arange(512)[None], heads.pairs)
        return jnp.concatenate(rotary.split_heads(heads, x, tables, tuple(gains.astype(jnp.float32))), 2)

    count = 2 * (heads.group + 2)
    shapes = [(2, 512, count, heads.size), (2, 512, count * heads.size), (2, heads.size)]
    hlo, _ = compile_for(both_passes(split), shapes, jnp.bfloat16, parked_bytes=96)
    assert hlo.count('custom_call_target="mosaic_gpu') == 2


@pytest.mark.exhaustive
def test_gpt_oss_s_experts_add_their_bias_and_activate_without_spilling(compile_for):
    def expand(x, w, scales, bias):
        a = Operand(x.astype(jnp.float8_e4m3fn), scales[0, :, : len(x)], bias=x[:, 0], k_block=384)
        b, groups = Operand(w.astype(a.data.dtype), scales, bias=bias, k_block=384), Groups(jnp.int32(x[0, :4]), 4096)
        return grouped_kernel.with_derivatives(a, b, groups, jnp.bfloat16, ClampedSwiglu())

    compile_for(jax.jit(expand), [(4608, 2944), (4, 5760, 2944), (4, 8, 5760), (4, 5760)], jnp.float32)
