"""The gated delta rule's Hopper kernels against the token-by-token reference, and the layer's against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from delta_rule_cases import both_passes, inputs, packed, with_garbage_in_padding, with_one_key, with_strong_decay
from flax import nnx
from helpers import assert_trees_close, assert_trees_close_and_unscaled, normal, relative_error

import nybble
from nybble.layers import delta_net
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.delta_rule import choose_backend
from nybble.pallas_kernels.delta_rule.hopper import convolution, gated_norm
from nybble.train.step.backends import describe_backends

NAMES = "out", "last", "dq", "dk", "dv", "dg", "dbeta", "dstate"
SMALL = {"batch": 1, "key_heads": 1, "heads": 2, "sizes": (64, 64), "dtype": jnp.bfloat16}


def check(arrays, ids=None, tolerance=8e-3):
    actual, expected = both_passes("hopper", arrays, ids), both_passes("reference", [*map(np.float32, arrays)], ids)
    assert [(x.shape, x.dtype) for x in actual[2:]] == [(x.shape, x.dtype) for x in arrays]
    actual, expected = (dict(zip(NAMES, map(np.float32, each), strict=True)) for each in (actual, expected))
    assert_trees_close(actual, expected, tolerance)
    return actual


def test_both_passes(hopper):
    check(inputs(70, **SMALL), np.int32([[0] * 9 + [1] * 60 + [-1]]))


def with_extreme_betas(q, k, v, g, beta, state):
    """The kernels divide by beta, and take its root."""
    beta[:, ::3], beta[:, 1::9], beta[:, 4::9], beta[:, 7::9] = 0, 1e-6, 1.9, -0.05
    return q, k, v, g, beta, state


def with_long_keys(q, k, v, g, beta, state):
    """Their products are beyond float16, in which the inverse is multiplied."""
    return q, k * 512, v, g, (0.5 + beta / 2) / 512**2, state


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        (with_garbage_in_padding, 8e-3),
        (with_strong_decay, 8e-3),
        (with_extreme_betas, 8e-3),
        (with_long_keys, 8e-3),
        (with_one_key, 6e-2),  # Nearly all of each sum cancels. In bfloat16, `chunked` is off by 3% too.
    ],
)
def test_hostile_values(hopper, change, tolerance):
    check(change(*inputs(150, **SMALL | {"batch": 2, "heads": 1})), packed(150), tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("length", "batch", "key_heads", "heads", "sizes"),
    [(1, 2, 1, 6, (128, 128)), (260, 1, 1, 1, (128, 64)), (65, 1, 3, 3, (24, 100)), (64, 1, 1, 3, (64, 136))],
)
def test_awkward_shapes(hopper, length, batch, key_heads, heads, sizes):
    check(inputs(length, batch, key_heads, heads, sizes, jnp.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "batch", "key_heads", "heads", "sizes"), [(2000, 1, 2, 4, (128, 128)), (333, 7, 6, 24, (64, 128))]
)
def test_long_and_many_sequences(hopper, length, batch, key_heads, heads, sizes):
    arrays = inputs(length, batch, key_heads, heads, sizes, jnp.bfloat16)
    first = check(arrays)
    for _ in range(10):
        for name, again in zip(NAMES, both_passes("hopper", arrays), strict=True):
            np.testing.assert_array_equal(np.float32(again), first[name])


@pytest.mark.exhaustive
def test_an_output_depends_on_no_later_token_and_no_other_document(hopper):
    arrays, ids = inputs(150, **SMALL | {"heads": 1})[:5], np.int32([[0] * 40 + [1] * 110])
    others, is_outside = [x.copy() for x in arrays], (ids[0] == 0) | (np.arange(150) >= 100)
    for x in others:
        x[0, is_outside] = x[0, is_outside][::-1]
    others[2][0, is_outside] *= 1e6
    rule = jax.jit(lambda arrays: nybble.gated_delta_rule(*arrays, ids, backend="hopper")[0, 40:100])
    np.testing.assert_array_equal(np.float32(rule(arrays)), np.float32(rule(others)))


@pytest.mark.exhaustive
def test_vmap(hopper):
    arrays = inputs(9, **SMALL | {"batch": 2, "heads": 1})[:5]
    actual = jax.jit(jax.vmap(lambda *row: nybble.gated_delta_rule(*(x[None] for x in row), scale=1)[0]))(*arrays)
    assert relative_error(actual, nybble.gated_delta_rule(*arrays, scale=1, backend="reference")) < 8e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("key_heads", "group", "key_dim", "value_dim", "taps", "shape"),
    [(4, 1, 64, 64, 4, (2, 9)), (2, 2, 128, 128, 5, (1, 32)), (1, 1, 64, 256, 1, (1, 3))],
)
def test_the_convolution_and_the_gated_norm(hopper, key_heads, group, key_dim, value_dim, taps, shape):
    channels, ids = 2 * key_dim + group * value_dim, np.zeros(shape, np.int32)
    ids[0, 1], ids[0, 7:], ids[0, 17:19] = -1, 1, 2
    x = np.where((ids < 0)[..., None, None], np.nan, 2 * normal(*shape, key_heads, channels))
    x = np.concatenate([x, normal(*shape, key_heads, group * value_dim)], 3).astype(jnp.bfloat16)

    def fused(x, weights, norm, mixed):
        is_seen = jnp.stack(delta_net._is_seen(ids, taps), 2) & (ids >= 0)[..., None]
        qkv, z = convolution.queries_keys_values(x, weights, is_seen, key_dim, 1e-6)
        return *qkv, gated_norm.normalize_and_gate(mixed, z, norm.scale[...], norm.epsilon)

    def plain(x, weights, norm, mixed):
        qkv = delta_net._queries_keys_values(x[..., :channels], None, weights, ids, key_dim)
        gated = delta_net._normalize_and_gate(norm, mixed, x[..., channels:].reshape(mixed.shape))
        return *(jnp.where((ids >= 0)[..., None, None], each, 0) for each in qkv), gated

    @jax.jit(static_argnums=0)
    def run(function, *arguments):
        results, pull_back = jax.vjp(function, *arguments)
        gradients = pull_back(tuple(normal(*each.shape).astype(each.dtype) for each in results))
        return jax.tree.map(lambda each: each.astype(jnp.float32), (results, gradients))

    norm = nybble.layers.RMSNorm(value_dim, epsilon=0.1, scale_init=nnx.initializers.normal(1))
    arguments = x, normal(key_heads, channels, taps), norm, normal(*shape, key_heads * group, value_dim).astype(x.dtype)
    assert_trees_close(run(fused, *arguments), run(plain, *arguments), 4e-3)


def layer_and_gradients(rule_backend="auto", width=64, heads=2, **sizes):
    keywords = {"key_heads": 1, "key_dim": 64, "value_dim": 64, "backend": "reference"} | sizes
    layer = nybble.layers.GatedDeltaNet(width, heads, **keywords, rule_backend=rule_backend, rngs=nnx.Rngs(0))

    def run(layer, x, ids=None):
        y, pull_back = jax.vjp(lambda layer, x: layer(x, ids), layer, x)
        return [each.astype(jnp.float32) for each in jax.tree.leaves((y, pull_back(x)))]

    return layer, jax.jit(run)


def check_layer(x, ids, **sizes):
    (layer, run), (reference, _) = layer_and_gradients(**sizes), layer_and_gradients("reference", **sizes)
    x = x.astype(jnp.bfloat16)
    assert "nybble_convolution_backward" in str(run.trace(layer, x, ids).jaxpr)
    assert_trees_close_and_unscaled(run(layer, x, ids), run(reference, x, ids), 2e-2)


@pytest.mark.exhaustive
def test_the_layer(hopper):
    check_layer(normal(1, 24, 64), np.int32([[0] * 9 + [1] * 13 + [-1] * 2]))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(16, 8, 128), (6, 2, 64)])
def test_a_large_layer(hopper, heads, key_heads, size):
    ids = np.int32(np.arange(3 * 501).reshape(3, -1) // 170)
    ids[1, -20:] = -1
    check_layer(normal(3, 501, 64), ids, heads=heads, key_heads=key_heads, key_dim=size, value_dim=size)


@pytest.mark.compile
@pytest.mark.parametrize(
    ("key_dim", "value_dim"),
    [(128, 128), *(pytest.param(64, size, marks=pytest.mark.exhaustive) for size in (64, 256))],
)
def test_the_kernels_compile(compile_for, key_dim, value_dim):
    layer, run = layer_and_gradients(heads=8, key_heads=4, key_dim=key_dim, value_dim=value_dim)

    def on_device(x):
        mesh = jax.typeof(x).sharding.mesh
        return jax.shard_map(lambda x: run(layer, x), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)

    hlo, ptx = compile_for(jax.jit(on_device), [(2, 2048, 64)], jnp.bfloat16)
    assert ptx.count(".entry nybble_") == 8
    assert hlo.count("latency_metadata") >= 8


def test_what_the_kernels_cannot_run_goes_to_xla_with_the_reason(traced_for_hopper):
    def announced(dtype, key_dim):
        model = nnx.eval_shape(lambda: nybble.layers.GatedDeltaNet(8, 1, key_dim=key_dim, rngs=nnx.Rngs(0)))
        model.dtype = dtype
        return describe_backends(model, "auto")["delta rule"]

    assert announced(jnp.bfloat16, 128) == "hopper (native)"
    assert announced(jnp.float32, 128) == "chunked (XLA); not hopper, as it takes bfloat16, not float32"
    assert announced(jnp.bfloat16, 256).endswith("keys of at most 128, not 256")
    with pytest.raises(ValueError, match="hopper: XLA cannot divide it"):
        choose_backend(jnp.bfloat16, 128, devices.current(), "hopper", has_auto_axes=True)


@pytest.mark.compile
@pytest.mark.exhaustive
def test_the_kernels_compile_for_sharded_arrays(compile_for):
    def loss(q, k, v):
        gates = v[..., 0].astype(jnp.float32)
        return nybble.gated_delta_rule(q, k, v, -gates, gates).astype(jnp.float32).sum()

    spec = jax.P(None, None, "fsdp")
    hlo, _ = compile_for(jax.jit(jax.grad(loss, (0, 1, 2))), [(1, 128, 4, 64)] * 3, jnp.bfloat16, [spec] * 3)
    assert "all-gather" not in hlo
