"""Recipes with a server's forward pass, against that server's arithmetic written out in NumPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, both_passes, normal, relative_error

import nybble
from nybble import layers
from nybble.layers.linear import add_static_scales
from nybble.layers.linear.static_scales import StaticScales

GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def served(x, amax):
    """Rounds rows as vLLM's `scaled_fp4_quant` does, under the global scale 2688 / amax."""
    blocks, scale = np.float64(x).reshape(len(x), -1, 16), 2688 / np.float64(amax)
    steps = np.minimum(np.abs(blocks).max(-1, keepdims=True) / 6 * scale, 448).astype(ml_dtypes.float8_e4m3fn)
    steps = np.float64(steps) / scale
    codes = np.clip(blocks / np.where(steps > 0, steps, np.inf), -6, 6).astype(ml_dtypes.float4_e2m1fn)
    return (np.float64(codes) * steps).reshape(x.shape)


def any_nvfp4_kernel(inputs, outputs, scale):
    """Codes and block scales that no rule chose, with every possible largest code."""
    random, shape = np.random.default_rng(0), (outputs, inputs // 16)
    codes = GRID[random.integers(0, random.integers(1, 9, (*shape, 1)), (*shape, 16))]
    steps = np.float64(random.uniform(1, 448, (*shape, 1)).astype(ml_dtypes.float8_e4m3fn))
    return np.float32(random.choice([-1, 1], codes.shape) * codes * steps / scale).reshape(outputs, inputs).T


def linear(recipe, kernel, input_amax, weight_amax, backend="auto"):
    layer = layers.Linear(*kernel.shape, recipe=recipe, backend=backend, rngs=nnx.Rngs(0))
    add_static_scales(layer)
    layer.kernel[...] = jnp.asarray(kernel)
    layer.amax.input[...], layer.amax.weight[...] = jnp.float32(input_amax), jnp.float32(weight_amax)
    return layer


call = nnx.jit(lambda layer, x: layer(x))


@pytest.mark.parametrize("recipe", ["nvfp4_w4a4", "nvfp4_w4a16"])
def test_the_forward_pass_is_the_servers_on_any_nvfp4_weight(recipe):
    x, kernel = normal(24, 64) * np.logspace(-4, 0.5, 24, dtype=np.float32)[:, None], any_nvfp4_kernel(64, 40, 9001.0)
    layer = linear(recipe, kernel, 3.3173, 1536 / 9001.0)  # Some inputs are clipped, and some underflow.
    expected = (served(x, 3.3173) if recipe == "nvfp4_w4a4" else np.float64(x)) @ kernel
    assert relative_error(call(layer, x), expected) < 1e-6
    layer.eval()
    np.testing.assert_array_equal(call(layer, x.at[12:].multiply(100))[:12], call(layer, x)[:12])
    assert relative_error(call(layer, x), expected) < 1e-6


@pytest.mark.parametrize(("recipe", "of_x"), [("mxfp4_w4a4", "mxfp4"), ("mxfp4_w4a16", "bf16")])
def test_the_backward_pass_is_mxfp8_of_what_the_forward_pass_multiplied(recipe, of_x):
    def rounded(x, format, axis):
        return nybble.quantize(x, format, axis).dequantize()

    dy, x, w = normal(64, 32, seed=1), normal(64, 96, dtype=jnp.bfloat16).astype(jnp.float32), normal(96, 32, seed=2)
    x4, w4 = rounded(x, of_x, 1), rounded(w, "mxfp4", 0)
    dx, dw = rounded(dy, "mxfp8", 1) @ rounded(w4, "mxfp8", 1).T, rounded(x4, "mxfp8", 0).T @ rounded(dy, "mxfp8", 0)
    assert_trees_close(both_passes(lambda x, w: nybble.matmul(x, w, recipe))(dy, x, w), (x4 @ w4, dx, dw), 1e-6)


def test_calibration_covers_dense_layers_and_experts():
    model, x = layers.MoE(32, 16, experts=4, top_k=1, recipe="nvfp4_w4a4", rngs=nnx.Rngs(0)), 5 * normal(1, 8, 32)
    add_static_scales(model)
    assert np.isnan(model.up.static_scales.input)
    nnx.jit(lambda model: layers.calibrate(model, lambda model: model(x)))(model)
    gate, value = np.einsum("tk,tkpf->ptf", x[0], model.up.kernel[...][np.argmax(x[0] @ model.router[...], 1)])
    for layer, largest in ((model.up, np.abs(x).max()), (model.down, np.abs(jax.nn.silu(gate) * value).max())):
        assert layer.amax.input[...] == 2 ** np.ceil(np.log2(largest))
        np.testing.assert_array_equal(layer.amax.weight[...], np.abs(layer.kernel[...]).reshape(4, -1).max(1))
    with pytest.raises(ValueError, match="measured no input of"):
        layers.calibrate(model, lambda model: None)


def test_scales_move_only_by_powers_of_two_and_only_when_they_must():
    @jax.jit
    @jax.vmap
    def moved(largest):
        scales = StaticScales(())
        scales.input[...] = scales.weight[...] = jnp.float32(3)
        scales.follow_input(scales.range_of(largest))
        scales.follow_weight(largest)
        return scales.input[...], scales.weight[...]

    cases = {3: 3, 0.2: 3, 3.001: 6, 6: 6, 25: 48, 1e-4: 1.5, 0: 3, np.inf: 3, np.nan: 3}
    np.testing.assert_array_equal(moved(jnp.array(list(cases))), [list(cases.values())] * 2)


def test_layers_that_a_server_fuses_share_their_scales():
    sizes = {"q_rank": 16, "kv_rank": 16, "head_dim": 8, "rope_dim": 4, "value_dim": 8}
    model = layers.LatentAttention(32, 2, **sizes, recipe="nvfp4_w4a4", rngs=nnx.Rngs(0))
    model.q_down.kernel[...] *= 3
    nnx.jit(lambda model: layers.calibrate(model, lambda model: model(normal(1, 4, 32))))(model)
    assert model.kv_down.static_scales == model.q_down.static_scales
    assert model.kv_down.amax.weight[...] == np.abs(model.q_down.kernel[...]).max()


@pytest.mark.exhaustive
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("shape", "recipe"),
    [
        ((128, 128, 128), "nvfp4_w4a4"),
        ((70, 112, 130), "nvfp4_w4a16"),
        *(
            pytest.param(shape, recipe, marks=pytest.mark.gpu)
            for shape in [(1024, 1280, 896), (2500, 1104, 1700)]
            for recipe in ("nvfp4_w4a4", "nvfp4_w4a16")
        ),
    ],
    ids=str,
)
def test_the_kernels_take_static_scales(shape, recipe):
    def passes(backend):
        layer = linear(recipe, kernel, 3.3173, 1536 / 9001.0, backend)
        graph, _, rest = nnx.split(layer, nnx.Param, ...)
        return both_passes(lambda x, w: nnx.merge(graph, {"kernel": w}, rest, copy=True)(x))(dy, x, kernel)

    (m, k, n), kernel = shape, any_nvfp4_kernel(*shape[1:], 9001.0)
    dy, x = normal(m, n, seed=1, dtype=jnp.bfloat16), normal(m, k, dtype=jnp.bfloat16)
    actual = passes("hopper")
    assert_trees_close(actual, passes("reference_folded"), 2e-3)
    assert relative_error(actual[0], (served(x, 3.3173) if recipe == "nvfp4_w4a4" else np.float64(x)) @ kernel) < 3e-3
