import jax
import numpy as np
import pytest
from flax import nnx

from nybble.layers import NormalizedTransformer, Transformer
from nybble.layers.transformer.generation import generate

LATENT = {"q_rank": None, "kv_rank": 8, "rope_dim": 4, "value_dim": 6}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Transformer, {"kv_heads": 2, "window": 5, "soft_cap": 3.0, "sinks": True}),
        pytest.param(Transformer, {"latent": LATENT, "moe": {"experts": 4, "top_k": 2}}, marks=pytest.mark.slow),
        pytest.param(NormalizedTransformer, {}, marks=pytest.mark.exhaustive),
    ],
    ids=["llama", "deepseek", "ngpt"],
)
def test_the_cache_gives_the_tokens_that_a_whole_pass_would(kind, options):
    sizes = {"vocab_size": 50, "width": 16, "layers": 1, "heads": 4, "head_dim": 4, "ffn": 16, "dtype": "float32"}
    graph, types = nnx.split(nnx.eval_shape(lambda: kind(**sizes, **options, rngs=nnx.Rngs(0))))
    random = np.random.default_rng(0)
    model = nnx.merge(graph, jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), types))
    tokens = [3, 1, 4, *generate(model, [3, 1, 4], 12, jax.random.key(0), 0, 5, vocab_size=40)]
    logits = nnx.jit(Transformer.__call__)(model, np.array([tokens]))[0]
    assert tokens[3:] == list(np.argmax(logits[2:-1, :40], -1)) and len(set(tokens[3:])) > 1
    if kind is Transformer and "latent" not in options:
        assert list(generate(model, tokens[:5], 10, jax.random.key(0), 0, 5, 40, many_prompts=True)) == tokens[5:]
