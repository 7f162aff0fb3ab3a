"""The Blackwell kernels in the interpreter, against the reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, both_passes, hostile, normal, relative_error
from rotation import variations

import nybble
from nybble.framework.recipes import RECIPES
from nybble.pallas_kernels import devices, first_use
from nybble.pallas_kernels.backends import KernelFault
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.gemm import gemm
from nybble.pallas_kernels.linear import self_check
from nybble.pallas_kernels.linear.backends import choose_backend, choose_own_backend, storage
from nybble.pallas_kernels.linear.dense import LinearPasses
from nybble.pallas_kernels.linear.grouped.passes import GroupedPasses
from nybble.pallas_kernels.quantize import Request, quantize, scale_tiles

slow = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
B200, BF16 = Device("B200", (10, 0)), jnp.bfloat16
interpreted = pytest.mark.usefixtures("blackwell")


@functools.partial(jax.jit, static_argnums=1)
def as_gathered(x, format):
    """The operands that XLA makes of what travels between devices, which involves no kernel."""
    packed = storage("blackwell", nybble.Quantizer(format), for_transfer=True)
    return [packed.unpack(each) for each in quantize(x, Request(packed), Request(packed), in_kernel=False)]


@interpreted
@pytest.mark.parametrize(
    "format", ["mxfp8", pytest.param("nvfp4", marks=slow), pytest.param("mxfp4", marks=exhaustive)]
)
def test_the_quantiser_writes_the_references_bytes(format):
    x, tiled = hostile(77, 200, dtype=BF16), Request(storage("blackwell", nybble.Quantizer(format)))
    actual = jax.jit(lambda x: list(quantize(x, tiled, tiled, in_kernel=True)))(x)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, as_gathered(x, format))), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


@interpreted
@pytest.mark.parametrize(
    ("format", "rows", "depth", "columns"),
    [
        ("mxfp8", 300, 300, 250),
        *variations(("nvfp4", 300, 600, 600), ("nvfp4", 100, 200, 300), ("mxfp4", 1, 130, 1), ("mxfp4", 200, 100, 100)),
    ],
)
def test_the_scaled_product(format, rows, depth, columns):
    """Pairs and single blocks, overlapping accumulators and separate ones, and last tiles and stages half empty."""
    a, b = hostile(rows, depth), hostile(columns, depth, seed=1)
    product = jax.jit(functools.partial(gemm, shape=(rows, columns), dtype=jnp.float32, in_kernel=True))
    left, right = (np.float64(nybble.quantize(x, format).dequantize()) for x in (a, b))
    assert relative_error(product(as_gathered(a, format)[0], as_gathered(b, format)[0]), left @ right.T) < 1e-6


@slow
@interpreted
@pytest.mark.parametrize(
    "recipe", ["nvfp4", *(pytest.param(name, marks=exhaustive) for name in ("quartet", "quartet2", "fp8"))]
)
def test_all_three_matmuls(recipe):
    arguments = normal(70, 120, seed=1), hostile(70, 100, dtype=BF16).astype(jnp.float32), normal(100, 120, seed=2)
    actual, expected = (
        both_passes(functools.partial(nybble.matmul, recipe=recipe, key=jax.random.key(1), backend=backend))(*arguments)
        for backend in ("blackwell", "reference")
    )
    assert_trees_close(actual, expected, 3e-3)


@exhaustive
@interpreted
@pytest.mark.parametrize(
    ("kind", "recipe", "block"),
    [
        (GroupedPasses, "bf16", None),
        (GroupedPasses, "mxfp8", None),
        (GroupedPasses, "nvfp4", None),
        (LinearPasses, "mxfp8", 128),
        (LinearPasses, "bf16", 64),
    ],
)
def test_grouped_and_sparse_matmuls_pass_their_own_check(monkeypatch, kind, recipe, block):
    monkeypatch.setattr(self_check, "SHAPE", (110, 256 if block else 128, 256))
    monkeypatch.setattr(first_use, "TOLERANCE", 1e-3)
    self_check.check(kind(RECIPES[recipe], "blackwell"), block)


@exhaustive
@interpreted
def test_the_check_finds_scales_out_of_place(monkeypatch):
    monkeypatch.setattr(self_check, "SHAPE", (64, 128, 128))
    monkeypatch.setattr(scale_tiles, "word_in_tile", lambda row: row & 127)
    with pytest.raises(KernelFault, match=r"'blackwell' failed its check .* in recipe 'mxfp8' differs"):
        self_check.check(LinearPasses(RECIPES["mxfp8"], "blackwell"))


def test_the_check_runs_once_outside_the_trace_and_stops_the_first_use(monkeypatch):
    checked = []

    def fail(passes, block):
        checked.append((passes, block, float(jnp.ones(3).sum())))
        if passes.recipe.name == "wrong":
            raise KernelFault("wrong")

    def trace(name):
        recipe = dataclasses.replace(RECIPES["mxfp8"], name=name)
        jax.eval_shape(lambda x: nybble.matmul(x, x, recipe), jnp.ones((128, 128)))

    monkeypatch.setattr(devices, "current", lambda: B200)
    monkeypatch.setattr(self_check, "check", fail)
    trace("right"), trace("right")
    with pytest.raises(KernelFault):
        trace("wrong")
    assert [passes.recipe.name for passes, *_ in checked] == ["right", "wrong"]


def test_choices():
    def chosen(recipe, device=B200):
        return str(choose_backend(RECIPES[recipe], device))

    assert chosen("nvfp4") == "blackwell (native, never run on hardware: checked at first use)"
    assert chosen("fp8_blockwise") == "portable (folded)"
    assert choose_own_backend("block-sparse", RECIPES["mxfp8"], BF16, B200, "auto", 32).name == "blackwell_exact"
    with pytest.raises(ValueError, match="blackwell: needs a Blackwell GPU"):
        choose_backend(RECIPES["mxfp8"], Device("H100", (9, 0)), "blackwell")
