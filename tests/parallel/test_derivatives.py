"""Forward mode and second derivatives give the value or an error, and never the zeros of a rounding's derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import by_definition
from flax import nnx
from helpers import assert_trees_close, normal

import nybble
from nybble.framework.recipes import RECIPES
from nybble.parallel.matmul import MatmulOptions
from nybble.parallel.vocabulary.head import Head
from nybble.parallel.vocabulary.loss import fused_cross_entropy, summed_cross_entropy

X, W = normal(6, 128), normal(128, 128, seed=1) / 16
SIZES, IDS, TARGETS = np.int32([2, 3]), np.int32([[0, 0, 1, 1, 1, -1]]), np.int32([3, 1, 4, -1, 5, 9])
dot = functools.partial(jnp.dot, precision="highest")


def grouped(x, w, recipe):
    return nybble.grouped_matmul(x, jnp.stack([w, -w]), SIZES, recipe)


def sparse(x, w, recipe):
    return nybble.block_sparse_matmul(x, nybble.BlockSparse.from_dense(w, np.ones((1, 1), bool)), recipe)


def attend(x, w, precision):
    return nybble.attention(*heads(x, w), segment_ids=IDS, precision=precision)


def heads(x, w):
    return [each.reshape(1, 6, 2, 64) for each in (x, w[:6], w[6:12])]


def experts(x, w, recipe):
    layer = nybble.layers.MoE(128, 64, experts=1, top_k=1, recipe=recipe, rngs=nnx.Rngs(0))
    layer.up.kernel[...], layer.down.kernel[...] = w.reshape(1, 128, 2, 64), w[None, :64]
    return layer(x)


def cross_entropy(logits):
    return -jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(TARGETS, 128))


def second_derivatives(function, dtype=jnp.float32):
    """Products of the Hessian with a vector, by forward mode over reverse mode and by reverse mode twice."""
    gradient = jax.grad(lambda pair: jnp.sum(jnp.sin(function(*pair).astype(jnp.float32))))
    point, direction = jax.tree.map(lambda x: x.astype(dtype), ((X, W), (X[::-1], W.T)))
    return [lambda: jax.jvp(gradient, (point,), (direction,))[1], lambda: jax.vjp(gradient, point)[1](direction)[0]]


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (functools.partial(nybble.matmul, recipe="bf16"), dot),
        (
            functools.partial(grouped, recipe="bf16"),
            lambda x, w: dot(x, w) * np.float32([1, 1, -1, -1, -1, 0])[:, None],
        ),
        (functools.partial(sparse, recipe="bf16"), dot),
        (functools.partial(attend, precision="bf16"), lambda x, w: by_definition(*heads(x, w), segment_ids=IDS)[0]),
        (
            functools.partial(experts, recipe="bf16"),
            lambda x, w: dot(jax.nn.silu(dot(x, w[:, :64])) * dot(x, w[:, 64:]), w[:64]),
        ),
        (lambda x, w: summed_cross_entropy(dot(x, w), TARGETS, 128) / 9, lambda x, w: cross_entropy(dot(x, w)) / 9),
        (
            lambda x, w: (
                fused_cross_entropy(x[None], Head(w, MatmulOptions(RECIPES["bf16"])), TARGETS[None], 128, 4) / 9
            ),
            lambda x, w: cross_entropy(dot(x, w)) / 9,
        ),
    ],
    ids=["matmul", "grouped", "sparse", "attention", "experts", "loss", "fused loss"],
)
@pytest.mark.slow
def test_the_unquantised_reference_has_second_derivatives(ours, plain):
    (forward, reverse), expected = second_derivatives(ours), jax.jit(second_derivatives(plain)[0])()
    assert_trees_close(jax.jit(forward)(), expected, 1e-4)
    try:
        assert_trees_close(jax.jit(reverse)(), expected, 1e-4)
    except ValueError as error:  # JAX cannot run a loop of unknown length backwards.
        assert "Reverse-mode differentiation does not work" in str(error)


def assert_refused(function, dtype=jnp.float32):
    for derivative in second_derivatives(function, dtype):
        with pytest.raises(TypeError, match="only first derivatives"):
            jax.eval_shape(derivative)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(lambda x: jax.jvp(lambda x: function(x, W.astype(dtype)), (x,), (x,))).lower(X.astype(dtype))


@pytest.mark.parametrize(
    ("operation", "precision"),
    [
        *((nybble.matmul, recipe) for recipe in ("fp8", "mxfp8", "quartet")),
        *((operation, "mxfp8") for operation in (grouped, sparse, experts, attend)),
    ],
)
def test_rounding_has_none(operation, precision):
    assert_refused(lambda x, w: operation(x, w, precision))


@pytest.mark.usefixtures("traced_for_hopper")
@pytest.mark.parametrize("operation", [grouped, sparse, attend, experts])
def test_kernels_have_none(operation):
    for derivative in second_derivatives(lambda x, w: operation(x, w, "bf16"), jnp.bfloat16):
        with pytest.raises(TypeError, match="only first derivatives"):
            jax.eval_shape(derivative)


def test_a_derivative_by_the_cotangent_alone_is_refused_too():
    def pulled_back(operation, scale):
        y, pull_back = jax.vjp(lambda x: operation(x, W, "mxfp8"), X)
        return jnp.sum(pull_back(scale * y)[0])

    for operation in (nybble.matmul, attend):
        with pytest.raises(TypeError, match="only first derivatives"):
            jax.eval_shape(jax.grad(functools.partial(pulled_back, operation)), 1.0)


def test_an_inner_gradient_of_constants_is_allowed():
    def loss(w):
        return jnp.sum(nybble.matmul(X, w, RECIPES["mxfp8"]) ** 2)

    sharpness_aware = jax.grad(lambda w: loss(w + 0.01 * jax.grad(loss)(jax.lax.stop_gradient(w))))
    assert jax.eval_shape(sharpness_aware, W).shape == W.shape
