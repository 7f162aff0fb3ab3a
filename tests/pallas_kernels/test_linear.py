"""`nybble.matmul` on the Hopper kernels against the reference, and the choice between them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, both_passes, hostile, normal

import nybble
from nybble.framework.formats import FORMATS
from nybble.framework.recipes import RECIPES
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear.backends import choose_backend
from nybble.pallas_kernels.linear.dense import LinearPasses, Role
from nybble.pallas_kernels.seeds import Seeds

CPU, A100, H100 = Device("cpu"), Device("A100", (8, 0)), Device("H100", (9, 0))
gpu, slow = pytest.mark.gpu, pytest.mark.slow
exhaustive = pytest.mark.exhaustive


def matmul(recipe, backend):
    return functools.partial(nybble.matmul, recipe=recipe, key=jax.random.key(1), backend=backend)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("shape", [(70, 100, 130), pytest.param((2500, 1100, 1700), marks=gpu)], ids=str)
@pytest.mark.parametrize(
    ("recipe", "backend", "references"),
    [
        ("mxfp8", "hopper", ["reference_folded", "reference"]),
        pytest.param("mxfp8", "hopper_exact", ["reference"], marks=exhaustive),
        pytest.param("nvfp4", "hopper", ["reference"], marks=slow),
        pytest.param("fp8", "hopper", ["reference"], marks=exhaustive),
        pytest.param("fp8_blockwise", "hopper", ["reference"], marks=exhaustive),
        pytest.param("fp8_per_token", "hopper", ["reference"], marks=exhaustive),
        pytest.param("nvfp4_per_token", "hopper", ["reference"], marks=gpu),
        pytest.param("quartet", "hopper", ["reference"], marks=exhaustive),
        pytest.param("quartet2", "hopper", ["reference"], marks=exhaustive),
    ],
)
def test_all_three_matmuls(recipe, backend, references, shape):
    m, k, n = shape
    arguments = normal(m, n, seed=1), hostile(m, k, dtype=jnp.bfloat16).astype(jnp.float32), normal(k, n, seed=2)
    actual = both_passes(matmul(recipe, backend))(*arguments)
    tolerance = 5e-4
    if recipe.startswith(
        ("nvfp4", "quartet")
    ):  # One rotated value that rounds the other way moves an FP4 code by a whole step.
        tolerance = 3e-3
    elif backend == "hopper" and jax.default_backend() == "gpu":  # Within a span, FP8 cores drop a sum's small terms.
        tolerance = 2e-3
    for reference in references:
        assert_trees_close(actual, both_passes(matmul(recipe, reference))(*arguments), tolerance)


@gpu
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("transform", ["vmap", "scan", "remat", "mesh"])
def test_transformations(recipe, transform):
    def wrap(product):
        if transform == "vmap":
            return jax.vmap(product)
        if transform == "scan":
            return lambda x, w: jax.lax.map(lambda pair: product(*pair), (x, w))
        return lambda x, w: (jax.checkpoint(product) if transform == "remat" else product)(x, w[0])

    arguments = [normal(*shape, dtype=jnp.bfloat16) for shape in ((3, 256, 384), (3, 256, 640), (3, 640, 384))]
    if transform == "mesh":
        mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,))
        arguments[:2] = jax.device_put(arguments[:2], jax.NamedSharding(mesh, jax.P("data")))
        arguments[2] = jax.device_put(arguments[2], jax.NamedSharding(mesh, jax.P()))
    actual, expected = (both_passes(wrap(matmul(recipe, backend)))(*arguments) for backend in ("hopper", "reference"))
    assert_trees_close(actual, expected, 3e-3)


@pytest.mark.parametrize(
    ("recipe", "device", "requested", "expected"),
    [
        ("mxfp8", H100, "auto", "hopper (folded)"),
        ("mxfp8", H100, "hopper_exact", "hopper_exact (exact emulation)"),
        ("nvfp4", H100, "auto", "hopper (exact emulation)"),
        ("quartet", H100, "auto", "hopper (folded)"),
        ("quartet2", H100, "auto", "hopper (exact emulation)"),
        ("fp8", H100, "auto", "hopper (native)"),
        ("fp8_blockwise", H100, "auto", "hopper (native)"),
        ("bf16", H100, "hopper", "xla (cuBLAS)"),
        ("mxfp8", H100, "reference_folded", "reference_folded (reference, folded)"),
        ("mxfp8", A100, "auto", "portable_exact (exact emulation)"),
        ("nvfp4", CPU, "auto", "reference"),
        ("bf16", CPU, "auto", "xla"),
    ],
)
def test_labels(recipe, device, requested, expected):
    assert str(choose_backend(RECIPES[recipe], device, requested)) == expected


def test_a_backend_that_cannot_run_says_why():
    with pytest.raises(ValueError, match=r"(?s)hopper: needs a Hopper GPU.*reference: would work"):
        choose_backend(RECIPES["mxfp8"], A100, "hopper")
    with pytest.raises(ValueError, match="Did you mean 'hopper'"):
        choose_backend(RECIPES["mxfp8"], H100, "hoper")


def test_hopper_never_falls_back_by_itself():
    product = (nybble.Quantizer(FORMATS["mxfp8"]), nybble.Quantizer(FORMATS["nvfp4"]))
    with pytest.raises(ValueError, match=r"(?s)scaled the same way.*hopper_exact: would work"):
        choose_backend(nybble.Recipe("mixed", product, product, product), H100)


@pytest.mark.parametrize("dtype", [jnp.float16, pytest.param(jnp.float32, marks=pytest.mark.exhaustive)])
def test_an_input_that_fprop_only_casts_is_rounded_once_for_wgrad(dtype):
    """Every backend but the reference multiplies it in bfloat16."""
    x, passes = normal(64, 128, dtype=dtype), LinearPasses(RECIPES["mxfp4_w4a16"], "portable_exact")
    ours, expected = (
        jax.jit(lambda x, each=each: each.quantize(x, Role.INPUT, Seeds(), (True, True))[1].data)(x)
        for each in (passes, LinearPasses(RECIPES["mxfp8"], passes.backend))
    )
    np.testing.assert_array_equal(np.float32(ours), np.float32(expected))
