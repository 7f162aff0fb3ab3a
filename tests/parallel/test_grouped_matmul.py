"""`nybble.grouped_matmul`'s arguments, and the operation under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, both_passes, normal
from rotation import variations

import nybble
from nybble.framework.formats import FORMATS
from nybble.framework.recipes import RECIPES
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear.grouped.passes import choose_backend

SIZES = jnp.array([[3, 0, 9, 2], [16, 0, 0, 0]])
X, W = normal(16, 8), normal(4, 8, 6, seed=1)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-5), pytest.param(jnp.bfloat16, 5e-3, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("transform", ["vmap", *variations("scan", "remat"), "shard_map", "sharded weights"])
def test_transformations(transform, dtype, tolerance):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("data",), (jax.sharding.AxisType.Explicit,))
    product = functools.partial(nybble.grouped_matmul, recipe="bf16")

    def one_by_one(x, w, sizes, product=product):
        return jnp.stack([product(rows, w, each) for rows, each in zip(x, sizes, strict=True)])

    def transformed(x, w):
        if transform == "vmap":
            return jax.vmap(product, (0, None, 0))(x, w, SIZES)
        if transform == "scan":
            return jax.lax.map(lambda pair: product(pair[0], w, pair[1]), (x, SIZES))
        if transform == "remat":
            return jax.checkpoint(one_by_one)(x, w, SIZES)
        if transform == "sharded weights":
            return one_by_one(x, jax.reshard(w, jax.P("data")), SIZES)
        local = jax.shard_map(one_by_one, in_specs=(jax.P("data"), jax.P(), jax.P("data")), out_specs=jax.P("data"))
        return jax.reshard(local(jax.reshard(x, jax.P("data")), w, jax.reshard(SIZES, jax.P("data"))), jax.P())

    arguments = normal(2, 16, 6, seed=2, dtype=dtype), normal(2, 16, 8, dtype=dtype), W.astype(dtype)
    by_definition = functools.partial(
        one_by_one, sizes=SIZES, product=functools.partial(jax.lax.ragged_dot, precision="highest")
    )
    expected = both_passes(by_definition)(*(each.astype(jnp.float32) for each in arguments))
    with jax.set_mesh(mesh):
        assert_trees_close(both_passes(transformed)(*arguments), expected, tolerance)


def test_other_sizes_need_no_other_program():
    traces = []

    @jax.jit
    def product(sizes):
        traces.append(sizes)
        return nybble.grouped_matmul(X, W, sizes, "bf16")

    for sizes in SIZES:
        assert_trees_close(product(sizes), jax.lax.ragged_dot(X, W, sizes, precision="highest"), 1e-5)
    assert len(traces) == 1


def test_impossible_sizes_that_are_traced_spoil_the_result_and_both_gradients():
    @jax.jit
    def run(sizes):
        return both_passes(lambda x, w: nybble.grouped_matmul(x, w, sizes, "bf16"))(normal(16, 6), X, W)

    for impossible in ([3, -1, 9, 2], [3, 4, 9, 2], [2**31 - 1, 2**31 - 1, 2, 0]):
        y, dx, dw = run(jnp.array(impossible))
        assert all(np.isnan(row).all() for row in (y[0], dx[0], dw[0, 0]))


def test_the_reference_costs_as_much_for_many_groups_as_for_few():
    def tiles(groups):
        arguments = jnp.zeros((2**15, 8)), jnp.zeros((groups, 8, 8)), jnp.zeros(groups, int)
        jaxpr = str(
            jax.make_jaxpr(functools.partial(nybble.grouped_matmul, recipe="bf16", backend="reference"))(*arguments)
        )
        assert jaxpr.count("dot_general") == 1 and "f32[128,8] = dot_general" in jaxpr
        return int(jaxpr.split("length=")[1].split()[0])

    assert tiles(64) < 1.25 * tiles(2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, W, [1, 2, 3]), ValueError, r"group_sizes\[G\], not shapes \(16, 8\), \(4, 8, 6\) and \(3,\)"),
        ((X, W[0], [1]), ValueError, r"w\[G, K, N\]"),
        ((X, W, [1.0, 2.0, 3.0, 4.0]), TypeError, "must be integers"),
        ((X, W, [1, -2, 3, 4]), ValueError, "must not be negative"),
        ((X, W, np.array([9, 0, 9, 0])), ValueError, "more than 16 rows"),
        ((X, W, jnp.array([9, 0, 9, 0])), ValueError, "more than 16 rows"),
        ((X, W, np.array([2**32 + 1, 0, 0, 0])), ValueError, "must fit in int32, and 4294967297 does not"),
        ((X, W, np.uint8([255, 2, 0, 0])), ValueError, "more than 16 rows"),
        ((X.astype(int), W, [1, 2, 3, 4]), TypeError, "bfloat16, float16 or float32"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        nybble.grouped_matmul(*arguments, "mxfp8")


def test_no_rows():
    assert nybble.grouped_matmul(X[:0], W, [0] * 4, "mxfp8").shape == (0, 6)


def test_backends():
    h100, bf16 = Device("H100", (9, 0)), RECIPES["bf16"]
    assert str(choose_backend(bf16, jnp.bfloat16, h100)) == "hopper (native)"
    assert str(choose_backend(bf16, jnp.float32, h100)) == "reference"
    assert str(choose_backend(RECIPES["mxfp8"], jnp.float32, h100)) == "hopper (folded)"
    with pytest.raises(ValueError, match="hopper: needs bfloat16 or float16"):
        choose_backend(bf16, jnp.float32, h100, "hopper")
    for format, message in (("nvfp4_16x16", "square tiles"), ("fp8_per_token", "row scales")):
        product = (nybble.Quantizer(FORMATS[format]),) * 2
        with pytest.raises(ValueError, match=message):
            choose_backend(nybble.Recipe("odd", product, product, product), jnp.float32, h100)
