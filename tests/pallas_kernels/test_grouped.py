"""`nybble.grouped_matmul` on each backend, against a loop of dense products."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, both_passes, hostile, normal
from rotation import variations

import nybble
from nybble.framework.activations import swiglu
from nybble.framework.recipes import RECIPES
from nybble.pallas_kernels.groups import Groups, take_rows
from nybble.pallas_kernels.linear.dense import Role
from nybble.pallas_kernels.linear.grouped.passes import GroupedPasses
from nybble.pallas_kernels.quantize.job import Grouping
from nybble.pallas_kernels.seeds import Seeds

gpu, slow = pytest.mark.gpu, pytest.mark.slow
exhaustive = pytest.mark.exhaustive
BF16, F32 = jnp.bfloat16, jnp.float32


def without_noise(name):
    """A loop would draw other noise, so stochastic rounding has tests of its own."""
    recipe, steady = RECIPES[name], functools.partial(dataclasses.replace, stochastic=False, fresh_signs=False)
    products = {
        key: tuple(map(steady, pair)) for key, pair in zip(("fprop", "dgrad", "wgrad"), recipe.matmuls, strict=False)
    }
    return dataclasses.replace(recipe, **products)


def by_loop(sizes, recipe, backend, dy, x, w):
    """In float32. Each group's results come from its own slices, so a NaN elsewhere cannot reach them."""
    y, dx, dw = np.zeros(dy.shape, np.float32), np.zeros(x.shape, np.float32), np.zeros(w.shape, np.float32)
    product = both_passes(functools.partial(nybble.matmul, recipe=recipe, backend=backend))
    for group, (end, size) in enumerate(zip(np.cumsum(sizes), sizes, strict=True)):
        rows = slice(end - size, end)
        # Rows of zeros change no scale and no sum, and let one compiled product serve every group.
        padded = (np.pad(np.float32(each[rows]), ((0, max(sizes) - size), (0, 0))) for each in (dy, x))
        *by_row, dw[group] = jax.device_get(product(*padded, np.float32(w[group])))
        y[rows], dx[rows] = (each[:size] for each in by_row)
    return y, dx, dw


def arguments(rows, depth, width, sizes, dtype):
    """Spare rows hold NaN."""
    dy, x = np.array(normal(rows, width, seed=1, dtype=dtype)), np.array(hostile(rows, depth, dtype=dtype))
    dy[sum(sizes) :] = x[sum(sizes) :] = np.nan
    return dy, x, np.array(normal(len(sizes), depth, width, seed=2, dtype=dtype))


def grouped(sizes, recipe, backend, *arguments, **options):
    def run(sizes, *arguments):
        product = functools.partial(nybble.grouped_matmul, group_sizes=sizes, recipe=recipe, backend=backend, **options)
        return both_passes(product)(*arguments)

    return jax.jit(run)(jnp.array(sizes), *arguments)


def check(recipe, backend, rows, depth, width, sizes, dtype):
    recipe, given = without_noise(recipe), arguments(rows, depth, width, sizes, dtype)
    actual = grouped(sizes, recipe, backend, *given)
    folds = backend in ("hopper", "reference_folded")
    expected = by_loop(sizes, recipe, "reference_folded" if folds else "reference", *given)
    assert_trees_close(actual, expected, 3e-3 if dtype == BF16 or backend.startswith("hopper") else 5e-4)
    y, dx, dw = map(np.float32, actual)
    assert not y[sum(sizes) :].any() and not dx[sum(sizes) :].any() and not dw[np.array(sizes) == 0].any()
    for group in np.flatnonzero(sizes):  # Or a small group's error would hide beside a large one.
        assert_trees_close(dw[group], expected[2][group], 6e-3)


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(name, marks={"bf16": (), "mxfp8": (), "nvfp4": slow}.get(name, exhaustive)) for name in RECIPES],
)
def test_the_reference(recipe):
    check(recipe, "reference", 160, 40, 24, [0, 5, 0, 123], F32)


def test_spare_rows_take_no_tokens_scale():
    dy, x, w = arguments(160, 40, 24, [70, 30], F32)
    x[0] = np.nan
    assert not grouped([70, 30], "fp8_per_token", "reference", dy, x, w)[0][100:].any()


def test_k_blocks_start_afresh_in_each_group():
    check("mxfp8", "reference_folded", 900, 40, 24, [130, 700, 70], F32)


SMALL = 160, 100, 130, [0, 5, 0, 123]
SKEWED = 9000, 1100, 1536, [0, 1, 63, 64, 65, 5000, 0, 127, 128, 129, 1025, 512, 1800, 0]


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("recipe", "backend", "case", "dtype"),
    [
        pytest.param("bf16", "hopper", (400, 100, 256, [0, 259, 0, 68, 5]), BF16, marks=exhaustive),
        pytest.param("mxfp8", "hopper", SMALL, BF16, marks=slow),
        pytest.param("mxfp8", "hopper", (800, 128, 256, [660, 140]), F32, marks=exhaustive),
        pytest.param("bf16", "hopper", (7, 20, 30, [3, 4]), BF16, marks=exhaustive),
        *[
            pytest.param(name, "hopper", SMALL, BF16, marks=exhaustive)
            for name in ("nvfp4", "fp8_per_token", "fp8_blockwise", "quartet2")
        ],
        # The loop changes basis in float32, and `quartet` in its inputs' type, which moves codes.
        pytest.param("quartet", "hopper", SMALL, F32, marks=exhaustive),
        *[pytest.param(name, "hopper", SKEWED, F32 if "quartet" in name else BF16, marks=gpu) for name in RECIPES],
        pytest.param("mxfp8", "hopper_exact", SKEWED, F32, marks=gpu),
        pytest.param("bf16", "hopper", (40000, 384, 640, [300, 17, 0, 683] * 40), BF16, marks=gpu),
    ],
    ids=lambda value: str(value[:3]) if isinstance(value, tuple) else None,
)
def test_the_hopper_kernels(recipe, backend, case, dtype):
    check(recipe, backend, *case, dtype)


@pytest.mark.parametrize("recipe", ["bf16", *variations("nvfp4")])
@pytest.mark.parametrize("backend", ["reference", pytest.param("hopper", marks=gpu)])
def test_all_groups_empty(recipe, backend):
    results = grouped([0, 0, 0], recipe, backend, *arguments(160, 40, 24, [0, 0, 0], BF16))
    assert not any(np.float32(each).any() for each in results)


@pytest.mark.parametrize("backend", ["reference", pytest.param("hopper", marks=gpu)])
@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", *variations("nvfp4")])
def test_a_nan_stays_in_its_group(recipe, backend):
    sizes = [70, 30, 60]
    dy, x, w = arguments(160, 40, 24, sizes, BF16)
    x[70, 3] = dy[99, 1] = np.nan
    y, dx, dw = (
        np.isnan(np.float32(each)) for each in grouped(sizes, recipe, backend, dy, x, w, key=jax.random.key(0))
    )
    assert y[70].all() and dx[99].all() and dw[1].any()
    assert not (y[:70].any() or y[100:].any() or dx[:70].any() or dx[100:].any() or dw[::2].any())


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "case", [pytest.param(SMALL, marks=exhaustive), pytest.param(SKEWED, marks=gpu)], ids=["small", "skewed"]
)
@pytest.mark.parametrize("key", [pytest.param(None, marks=gpu), 1])
def test_the_kernels_draw_the_references_noise(case, key):
    given, options = arguments(*case, BF16), {"key": key and jax.random.key(key)}
    assert_trees_close(*(grouped(case[3], "nvfp4", name, *given, **options) for name in ("hopper", "reference")), 3e-3)


@gpu
@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "nvfp4"])
def test_swiglu_in_the_epilogue(recipe):
    groups = Groups(jnp.array([700, 0, 129, 1500]), 2400)

    @jax.jit(static_argnums=0)
    def run(backend, x, w):
        passes = GroupedPasses(RECIPES[recipe], backend, gated=True)
        rows, _ = passes.quantize(x, Role.INPUT, Seeds(), (True, False), Grouping(groups, groups.sources()))
        results = passes.gemm(groups).with_activation(
            rows, passes.quantize(w, Role.WEIGHT, Seeds(), (False, True))[1], 768, BF16, swiglu
        )
        return [take_rows(each, groups.places()) for each in results]

    given = normal(2400, 640, dtype=BF16), normal(4, 640, 768, seed=1, dtype=BF16) / 16
    (product, activation), (expected, _) = (run(backend, *given) for backend in ("hopper", "reference_folded"))
    assert_trees_close(product, expected, 3e-3)
    gate, value = np.split(np.float64(product), 2, 1)
    assert_trees_close(activation, gate / (1 + np.exp(-gate)) * value, 2e-3)


@slow
def test_a_cast_to_sixteen_bits_is_not_skipped():
    """XLA would skip it on a GPU, and then round the unrounded values."""
    x, w, sizes = normal(160, 64), normal(2, 64, 32, seed=1), jnp.array([100, 60])

    def product(x, w):
        return nybble.grouped_matmul(x.astype(BF16), w.astype(BF16), sizes, "nvfp4", backend="reference")

    np.testing.assert_array_equal(jax.jit(product)(x, w), jax.jit(product)(x.astype(BF16), w.astype(BF16)))
