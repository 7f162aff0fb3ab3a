"""The router against NumPy, one token or expert at a time."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

from nybble.framework.routing import Router, round_tokens

LOGITS = normal(2, 50, 12)
MASK = jnp.arange(50) < jnp.array([[50], [31]])


def scores_of(name, logits):
    exponentials = np.exp(np.float64(logits))
    return exponentials / (exponentials.sum(-1, keepdims=True) if name == "softmax" else 1 + exponentials)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("top_groups", [None, 2])
def test_the_bias_sways_the_choice_but_not_the_weights(score, top_groups):
    router = Router(12, 4, score, scale=2.5, groups=4 if top_groups else 1, top_groups=top_groups)
    bias = 0.1 * normal(12, seed=1)
    routing = router.choose(LOGITS, bias, MASK)
    expected = np.zeros(LOGITS.shape)
    for token in zip(*np.nonzero(MASK), strict=True):
        scores = scores_of(score, LOGITS[token])
        ranking = (scores + np.float64(bias)).reshape(4, 3)
        ranking[np.argsort(-np.sort(ranking)[:, 1:].sum(1))[top_groups or 4 :]] = -np.inf
        best = np.argsort(-ranking.ravel())[:4]
        expected[token][best] = 2.5 * scores[best] / scores[best].sum()
    np.testing.assert_allclose(router.weights(routing.scores, routing.chosen), expected, rtol=1e-5)


@pytest.mark.parametrize("logit", [0.0, np.nan, -1e30])
def test_ties_and_nans_still_choose_top_k(logit):
    chosen = Router(12, 4, "sigmoid").choose(jnp.full((2, 50, 12), logit), None, MASK).chosen
    np.testing.assert_array_equal(chosen.sum(-1), 4 * MASK)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_statistics(score):
    router = Router(12, 3, score, balance_loss=0.5, z_loss=0.25)
    routing = router.choose(LOGITS, None, MASK)
    balance = z = entropy = 0
    for logits, chosen, length in zip(np.float64(LOGITS), np.array(routing.chosen), (50, 31), strict=True):
        shares = scores_of(score, logits[:length])
        shares /= shares.sum(1, keepdims=True)
        balance += length * np.sum(chosen[:length].mean(0) * 12 / 3 * shares.mean(0))
        z += np.sum(np.log(np.exp(logits[:length]).sum(1)) ** 2)
        entropy -= np.sum(shares * np.log(shares))
    actual = router.statistics(LOGITS, routing, routing.chosen, MASK)
    np.testing.assert_allclose(actual[:5], [81, balance / 2 + z / 4, balance, z, entropy], rtol=1e-5)
    np.testing.assert_array_equal(actual.load, np.sum(routing.chosen, (0, 1)))


def test_an_expert_keeps_each_sequences_earliest_tokens():
    router = Router(12, 3, capacity_factor=1.0)
    routing = router.choose(LOGITS, None, MASK)
    kept = router.within_capacity(routing.chosen)
    for row, capacity in enumerate((13, 8)):
        for expert in range(12):
            wanted = np.flatnonzero(routing.chosen[row, :, expert])
            np.testing.assert_array_equal(np.flatnonzero(kept[row, :, expert]), wanted[:capacity])
    assert router.statistics(LOGITS, routing, kept, MASK).dropped == 3 * 81 - kept.sum() > 0


@pytest.mark.parametrize("tied", [False, True])
def test_token_rounding(tied):
    logits, mask = normal(90, 6, seed=4) + jnp.array([2, 0, 0, 0, -1, -9]), jnp.arange(90) < 83
    routing = Router(6, 2).choose(jnp.round(logits) if tied else logits, None, mask)
    scores, chosen, rounded = np.array(routing.scores), np.array(routing.chosen), np.array(round_tokens(routing, 16))
    weights = scores / np.maximum(np.sum(scores * chosen, 1, keepdims=True), 1e-9)
    for expert, count in enumerate(chosen.sum(0)):
        merit = np.where(chosen[:83, expert], 2 + np.float64(weights[:83, expert]), scores[:83, expert])
        taken = rounded[:83, expert]
        assert taken.sum() == min(round(count / 16) * 16, 83)
        assert merit[taken].min(initial=9) >= merit[~taken].max(initial=0) - 1e-6
    assert not rounded[83:].any() and (rounded & ~chosen).any() and (chosen & ~rounded).any()
