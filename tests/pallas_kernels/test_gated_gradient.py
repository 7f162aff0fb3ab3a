"""SwiGLU's gradient, quantised under bounds in dgrad's epilogue, against the GEMM and then the quantiser."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, both_passes, hostile, normal, relative_error

from nybble.framework.activations import activate_with_derivatives
from nybble.framework.recipes import RECIPES
from nybble.layers import MLP, MoE
from nybble.layers.remat import rematerialized
from nybble.pallas_kernels.gemm import gemm, gemm_through_activation
from nybble.pallas_kernels.gemm.reference import values
from nybble.pallas_kernels.linear.dense import LinearPasses, Quantization, Role
from nybble.pallas_kernels.seeds import Seeds

gpu, slow = pytest.mark.gpu, pytest.mark.slow
BF16, PASSES = jnp.bfloat16, LinearPasses(RECIPES["mxfp8"], "reference_folded")


@functools.partial(jax.jit, static_argnums=3)
def gradients(dy, w, hidden, in_kernel=False):
    """Returns the gradient of `hidden` unquantised, and as the two operands hold it."""
    dy, w = (PASSES.quantize(x, role, Seeds(), (True, False))[0] for x, role in ((dy, Role.GRADIENT), (w, Role.WEIGHT)))
    derivatives = activate_with_derivatives(hidden)[1]
    exact = derivatives.chain(gemm(dy, w, (dy.rows, hidden.shape[1] // 2), BF16, in_kernel=in_kernel)).astype(
        jnp.float32
    )
    by_token, by_feature = gemm_through_activation(dy, w, derivatives, hidden.shape[1] // 2, in_kernel=in_kernel)
    return exact, values(by_token)[: dy.rows], values(by_feature).T[: dy.rows]


def arguments(tokens=500, width=400, features=256):
    hidden = 3 * normal(tokens, 2 * features, seed=2, dtype=BF16)
    return hostile(tokens, width, dtype=BF16), normal(features, width, seed=1, dtype=BF16), hidden


@pytest.mark.parametrize("size", [1.0, 2.0**-80, 2.0**70])
def test_every_token_and_feature_has_the_error_of_rounding_to_e4m3(size):
    """That error is 2.65% on average. The squares of the smallest and the largest inputs are beyond float32."""
    dy, w, hidden = arguments()
    exact, by_token, by_feature = (np.float64(each) for each in gradients(dy * size, w, hidden))
    for found, axis in ((by_token, 1), (by_feature, 0)):
        errors = np.linalg.norm(found - exact, axis=axis) / np.linalg.norm(exact, axis=axis)
        assert np.median(errors) < 0.028 and errors.max() < 0.06


def test_a_gradient_that_reaches_its_bound_is_not_clipped():
    dy, w, hidden = map(jnp.ones_like, arguments())
    exact, *found = gradients(dy * 1.75, w, hidden * 14)
    assert all(np.abs(each / exact - 1).max() < 2**-4 for each in found)


def test_zeros_stay_zeros_and_a_nan_spoils_its_own_token():
    dy, w, hidden = arguments()
    assert not any(each.any() for each in gradients(dy, w * 0, hidden))
    _, by_token, by_feature = gradients(dy.at[7, 3].set(jnp.nan), w, hidden)
    assert (
        np.isnan(by_token[7]).all() and np.isnan(by_token).sum() == by_token.shape[1] and np.isnan(by_feature[7]).all()
    )


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((200, 128, 256), marks=slow),
        *(pytest.param(each, marks=gpu) for each in [(2500, 1100, 2816), (900, 256, 384)]),
    ],
    ids=str,
)
def test_the_epilogue(shape):
    dy, w, hidden = arguments(*shape)
    dy = dy.at[5].set(0)
    (_, *ours), (_, *expected) = (gradients(dy, w, hidden, in_kernel) for in_kernel in (True, False))
    sizes = np.abs(expected[0]).max(1, keepdims=True) + 1e-30
    # The FP8 tensor cores move some last bits of the product, and each of those now and then moves a code.
    assert relative_error(ours[0] / sizes, expected[0] / sizes) < 1e-2 and relative_error(ours[1], expected[1]) < 1e-2


def mlp(**options):
    return MLP(128, 256, recipe="mxfp8", backend="reference_folded", rngs=nnx.Rngs(0), **options)


def moe():
    return MoE(128, 128, experts=3, top_k=2, recipe="mxfp8", backend="reference_folded", rngs=nnx.Rngs(0))


def over_two_devices(function):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("build", "transform"),
    [
        pytest.param(mlp, over_two_devices, id="shard_map"),
        pytest.param(moe, jax.jit, id="moe"),
        pytest.param(functools.partial(mlp, sparsity=128), jax.jit, id="sparse"),
        pytest.param(mlp, functools.partial(jax.vmap, in_axes=(None, 0)), id="vmap"),
        pytest.param(mlp, lambda call: rematerialized(call, "matmuls", False), id="remat"),
    ],
)
def test_a_layer_has_the_gradients_that_measured_scales_give(build, transform, monkeypatch):
    graph, state, rest = nnx.split(build(), nnx.Param, ...)
    given = normal(2, 330, 128, seed=1), state, normal(2, 330, 128, dtype=BF16)

    def run():
        return both_passes(transform(lambda state, x: nnx.merge(graph, state, rest)(x)))(*given)

    fused = run()
    monkeypatch.setattr(Quantization, "bounds_gated_gradient", lambda *_: False)
    unfused = run()
    assert_trees_close(fused, unfused, 2e-3)
    assert relative_error(fused[2], unfused[2]) > 0  # A few codes do underflow.
