import jax
import numpy as np
import pytest
from flax import nnx

from nybble.layers import Transformer
from nybble.layers.transformer.scoring import score


def test_scores_are_those_of_whole_logits_whatever_is_batched_shared_or_cut():
    sizes = {"vocab_size": 50, "width": 16, "layers": 1, "heads": 2, "ffn": 16, "dtype": "float32"}
    graph, types = nnx.split(nnx.eval_shape(lambda: Transformer(**sizes, rngs=nnx.Rngs(0))))
    random = np.random.default_rng(0)
    model = nnx.merge(graph, jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), types))
    text, other = random.integers(50, size=(2, 101))
    logs = jax.device_get(nnx.jit(lambda model, ids: jax.nn.log_softmax(model(ids)))(model, text[None, :100])[0])
    text, best = text.tolist(), int(logs[6].argmax())

    pairs = [(text[:7], [best]), (text[:7], [(best + 1) % 50]), (text[:3], []), (text[:2], text[2:5])]
    pairs += [([*other[:n], *text[:n]], text[n:]) for n in (1, 2, 3)]
    found = dict(score(model, pairs, batch_size=3, max_length=100))
    along = logs[np.arange(100), text[1:]]
    expected = [logs[6, best], logs[6, (best + 1) % 50], 0, along[1:4].sum(), *(along[n:].sum() for n in range(3))]
    assert [found[index].log_probability for index in range(7)] == pytest.approx(expected, rel=1e-4)
    assert [found[index].is_greedy for index in range(7)] == [True, False, True] + [False] * 4
    with pytest.raises(ValueError, match="at most 100, but pair 0 has 1 and 101"):
        next(score(model, [([1], text)], 3, 100))
