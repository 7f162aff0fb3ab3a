"""The backends in which XLA quantises and NVIDIA's libraries multiply, against the reference. A CPU runs them too."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, both_passes, hostile, normal

import nybble
from nybble.framework.formats import E4M3, Format, Scaling
from nybble.framework.recipes import RECIPES
from nybble.layers import MLP, MoE
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear import self_check
from nybble.pallas_kernels.linear.backends import choose_backend, choose_own_backend

exhaustive, slow = pytest.mark.exhaustive, pytest.mark.slow
V100, A100, L40S, RTX_5090 = (Device("GPU", each) for each in ((7, 0), (8, 0), (8, 9), (12, 0)))
BF16 = jnp.bfloat16


def tolerance(recipe, dtype=jnp.float32):
    """A rotated value that rounds the other way moves an FP4 code by a step, and FP8 cores drop a sum's small terms."""
    is_coarse = dtype == BF16 or "fp4" in recipe or "quartet" in recipe or jax.default_backend() == "gpu"
    return 4e-3 if is_coarse else 2e-4


def of_both(function, backend, *arguments):
    return (both_passes(functools.partial(function, backend=each))(*arguments) for each in (backend, "reference"))


def varied(first, *others):
    return [first, *(pytest.param(*each, marks=exhaustive) for each in others)]


@pytest.mark.parametrize(
    ("recipe", "backend", "dtype"),
    varied(
        ("mxfp8", "portable", jnp.float32),
        ("mxfp8", "portable", BF16),
        ("fp8", "portable", jnp.float16),
        *((recipe, "portable", jnp.float32) for recipe in RECIPES if recipe not in ("bf16", "mxfp8", "fp8")),
        *((recipe, "portable_exact", BF16) for recipe in ("mxfp8", "fp8", "fp8_per_token", "fp8_blockwise")),
        *((recipe, "cudnn", BF16) for recipe in ("mxfp8", "nvfp4", "nvfp4_per_token", "nvfp4_w4a4")),
    ),
)
def test_dense(recipe, backend, dtype):
    x = hostile(70, 420, dtype=BF16).astype(dtype) if dtype != jnp.float16 else normal(70, 420, dtype=dtype)
    matmul = functools.partial(nybble.matmul, recipe=recipe, key=jax.random.key(1))
    results = of_both(matmul, backend, normal(70, 130, seed=1), x, normal(420, 130, seed=2, dtype=dtype))
    assert_trees_close(*results, 4e-3 if dtype == jnp.float16 else tolerance(recipe, dtype))


def test_a_token_depends_on_no_other_and_a_nan_stays_in_its_row():
    x, w = hostile(8, 96, dtype=BF16), normal(96, 16, dtype=BF16)
    matmul = jax.jit(functools.partial(nybble.matmul, w=w, recipe="mxfp8", backend="portable"))
    changed = matmul(x.at[4:].multiply(2.0**40).at[7, 90].set(jnp.inf))
    np.testing.assert_array_equal(changed[:4], matmul(x)[:4])
    assert jnp.isnan(changed[7]).all() and jnp.isfinite(changed[:7]).all()


@pytest.mark.parametrize(
    ("recipe", "backend"),
    varied(
        pytest.param("mxfp8", "portable", marks=slow),
        *((recipe, "portable") for recipe in ("bf16", "fp8", "fp8_per_token", "fp8_blockwise", "nvfp4", "quartet")),
        ("mxfp8", "portable_exact"),
    ),
)
def test_groups_of_any_size_and_scale(recipe, backend):
    """The second group needs several turns of the loop, and is far smaller in value. The spare rows hold NaN."""
    sizes, factors = jnp.array([5, 600, 0, 257]), np.repeat([1, 2.0**-30, 1, np.nan], [5, 600, 257, 8])[:, None]
    x, dy = (normal(870, width, seed=width, dtype=BF16) * factors.astype(BF16) for width in (40, 24))
    matmul = functools.partial(nybble.grouped_matmul, group_sizes=sizes, recipe=recipe, key=jax.random.key(1))
    results = of_both(matmul, backend, dy, x, normal(4, 40, 24, dtype=BF16))
    by_group = ([(y[:5], y[5:605], y[605:], dx[:605], dx[605:], dw[:3], dw[1], dw[3])] for y, dx, dw in results)
    assert_trees_close(*by_group, tolerance(recipe, BF16))


@pytest.mark.parametrize(
    ("recipe", "grid", "kept"), varied(("mxfp8", 3, 4), ("bf16", 3, 4), ("nvfp4", 3, 4), ("mxfp8", 12, 3))
)
def test_sparse(recipe, grid, kept):
    mask = np.random.default_rng(0).permutation(grid * grid).reshape(grid, grid) < kept
    w = nybble.BlockSparse.from_dense(normal(64 * grid, 64 * grid, dtype=BF16), mask, capacity=kept + 1)

    def matmul(x, blocks, backend):
        weight = dataclasses.replace(w, blocks=blocks)
        return nybble.block_sparse_matmul(x, weight, recipe, jax.random.key(1), backend=backend)

    x, dy = (normal(50, 64 * grid, seed=seed, dtype=BF16) for seed in (1, 2))
    assert_trees_close(*of_both(matmul, "portable", dy, x, w.blocks), tolerance(recipe, BF16))


@pytest.mark.parametrize(
    ("layer", "recipe"),
    varied(
        pytest.param(MLP, "mxfp8", marks=slow),
        *((functools.partial(MoE, experts=4, top_k=2), recipe) for recipe in ("mxfp8", "bf16", "nvfp4_w4a4")),
    ),
)
def test_layers_with_swiglu(layer, recipe):
    def run(backend):
        graph, parameters, rest = nnx.split(
            layer(48, 160, recipe=recipe, backend=backend, rngs=nnx.Rngs(0)), nnx.Param, ...
        )
        x, dy = (normal(2, 150, 48, seed=seed, dtype=BF16) for seed in (1, 2))
        return both_passes(lambda parameters, x: nnx.merge(graph, parameters, rest)(x))(dy, parameters, x)

    assert_trees_close(run("portable"), run("reference"), 1e-2)


@pytest.mark.parametrize(
    ("device", "recipe", "dense", "grouped"),
    [
        (V100, "mxfp8", "reference", "reference"),
        (A100, "bf16", "xla (cuBLAS)", "portable_exact (native)"),
        (A100, "fp8", "portable_exact (exact emulation)", "portable_exact (exact emulation)"),
        (L40S, "mxfp8", "portable (folded)", "portable (folded)"),
        (L40S, "fp8", "portable (native)", "portable (native)"),
        (L40S, "fp8_blockwise", "portable (folded)", "portable (folded)"),
        (L40S, "nvfp4", "portable (exact emulation)", "portable (exact emulation)"),
        (RTX_5090, "nvfp4", "cudnn (native, never run", "portable (exact emulation)"),
        (RTX_5090, "quartet", "portable (folded)", "portable (folded)"),
    ],
)
def test_what_each_card_takes(device, recipe, dense, grouped):
    assert str(choose_backend(RECIPES[recipe], device)).startswith(dense)
    assert str(choose_own_backend("grouped", RECIPES[recipe], BF16, device, "auto")) == grouped


@pytest.mark.compile
def test_cublas_gets_fp8_and_promotes_its_sums(gpus):
    x = jax.ShapeDtypeStruct(
        (256, 256), BF16, sharding=jax.NamedSharding(jax.make_mesh((1,), "x", devices=gpus[:1]), jax.P())
    )
    with jax.default_device(gpus[0]):
        traced = both_passes(functools.partial(nybble.matmul, recipe="mxfp8", backend="portable")).trace(x, x, x)
    hlo = traced.lower().compile({"xla_gpu_enable_triton_gemm": False, "xla_backend_optimization_level": 0}).as_text()
    calls = [line for line in hlo.splitlines() if "custom_call_target" in line]
    assert len(calls) == 3 and all("matmul$f8" in call and '["HIGHEST","HIGHEST"]' in call for call in calls)


def test_cudnn_is_checked_before_its_first_use(monkeypatch):
    checked, x = [], jax.ShapeDtypeStruct((32, 32), BF16)
    monkeypatch.setattr(devices, "current", lambda: RTX_5090)
    monkeypatch.setattr(self_check, "_check_once", lambda passes, *_: checked.append(passes.backend))
    for recipe in ("mxfp8", "fp8"):
        jax.eval_shape(functools.partial(nybble.matmul, recipe=recipe), x, x)
    assert checked == ["cudnn"]


def test_block_scales_that_bfloat16_would_round_are_refused():
    both = (nybble.Quantizer(Format(E4M3, 128, Scaling.FLOAT32)),) * 2
    with pytest.raises(ValueError, match="portable: needs block scales that are powers of two"):
        choose_backend(nybble.Recipe("float_scales", both, both, both), L40S, "portable")
