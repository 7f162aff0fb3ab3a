import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import by_definition
from flax import nnx
from helpers import normal, relative_error
from rotation import variations

from nybble.layers import Attention, LatentAttention
from nybble.layers.attention.rope import Rope

SIZES = {"kv_rank": 12, "head_dim": 8, "rope_dim": 4, "value_dim": 6}


def latent_attention_from_its_cache(weights, x):
    """The form used for decoding: k and v are never expanded, and each query attends to the latents themselves."""

    def norm(x):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6)

    def turn(x):
        return (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.arange(len(x))[:, None] / [1, 100])

    kernels = {name: np.asarray(layer["kernel"], np.float64) for name, layer in weights.items() if "kernel" in layer}
    latents, shared_key = np.split(x @ kernels["kv_down"], [12], 1)
    latents, heads = norm(latents), []
    queries = (norm(x @ kernels["q_down"]) if "q_down" in kernels else x) @ kernels["q_up"]
    for q, up in zip(np.split(queries, 3, 1), np.split(kernels["kv_up"], 3, 1), strict=True):
        scores = q[:, :8] @ up[:, :8].T @ latents.T + (turn(q[:, 8:]) @ turn(shared_key).conj().T).real
        p = np.tril(np.exp(scores / np.sqrt(12)))
        heads.append(p / p.sum(1, keepdims=True) @ latents @ up[:, 8:])
    return np.concatenate(heads, 1) @ kernels["out"]


@pytest.mark.parametrize("q_rank", [*variations(None), 10])
def test_latent_attention(q_rank):
    layer, x = LatentAttention(20, 3, q_rank=q_rank, **SIZES, rngs=nnx.Rngs(0)), normal(2, 9, 20)
    weights = nnx.to_pure_dict(nnx.state(layer))
    assert (
        relative_error(
            nnx.jit(LatentAttention.__call__)(layer, x),
            [latent_attention_from_its_cache(weights, np.asarray(row)) for row in x],
        )
        < 1e-5
    )


@pytest.mark.exhaustive
def test_latent_attention_trains_in_low_precision_on_a_mesh():
    layer = LatentAttention(32, 2, q_rank=16, **SIZES, recipe="mxfp8", precision="mxfp8", rngs=nnx.Rngs(0))
    gradient, x = nnx.jit(nnx.grad(lambda layer, x: jnp.sum(layer(x) ** 2))), normal(4, 32, 32)
    expected = jax.tree.leaves(gradient(layer, x))
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Explicit,))):
        actual = jax.tree.leaves(gradient(layer, jax.device_put(x, jax.P("data"))))
    assert max(map(relative_error, actual, expected)) < 1e-3


def test_attention_passes_its_options_on_and_learns_its_sinks():
    options = {"causal": False, "window": 3, "soft_cap": 2.0}
    layer, x = Attention(16, 2, sinks=True, **options, rngs=nnx.Rngs(0)), normal(2, 9, 16)

    @nnx.jit
    def expected(layer):
        q, k, v = jnp.unstack(layer.qkv(x).reshape(2, 9, 2, 3, 8), axis=3)
        q, k = (Rope(1e4).rotate(heads, jnp.arange(9)[None]) for heads in (q, k))
        return layer.out(by_definition(q, k, v, jnp.zeros(2), **options)[0].reshape(x.shape))

    gradients, actual = nnx.jit(nnx.grad(lambda layer: ((y := layer(x)).var(), y), has_aux=True))(layer)
    assert relative_error(actual, expected(layer)) < 1e-5
    assert gradients["sinks"][...].all()
