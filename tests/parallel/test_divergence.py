import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_trees_close, normal

from nybble.framework.recipes import RECIPES
from nybble.parallel.axis import NO_AXIS
from nybble.parallel.matmul import MatmulOptions
from nybble.parallel.vocabulary.divergence import Softmaxes, chunked_divergence, fused_divergence
from nybble.parallel.vocabulary.head import Head

COUNTS = np.random.default_rng(0).random((3, 11)) < 0.8
PLAIN = MatmulOptions(RECIPES["bf16"])


def fused(x, w, hidden, of_teacher, *settings):
    return fused_divergence((x, Head(w, PLAIN)), (hidden, Head(of_teacher, PLAIN)), *settings)


def chunked(x, w, hidden, of_teacher, *settings):
    return chunked_divergence((x, lambda x: x @ w), (hidden, lambda x: x @ of_teacher), *settings)


@pytest.mark.parametrize(
    ("divergence", "teacher_vocabulary", "temperature", "scale"),
    [(fused, 67, 1, 0.3), (fused, 60, 2, 100), (chunked, 75, 0.5, 0.3)],
)
def test_the_loss_and_its_gradients_equal_optaxs(divergence, teacher_vocabulary, temperature, scale):
    def ours(x, w):
        return divergence(x, w, hidden, of_teacher, COUNTS, Softmaxes(67, teacher_vocabulary, temperature, NO_AXIS), 8)

    def expected(x, w):
        logits, taught = x @ w[:, :67], hidden @ of_teacher[:, :67]
        log_q, log_p = (jax.nn.log_softmax(each / temperature) for each in (logits, taught))
        losses = optax.losses.kl_divergence_with_log_targets(log_q[..., : log_p.shape[-1]], log_p)
        agreement = jnp.sum(logits.argmax(-1) == taught.argmax(-1), where=COUNTS, dtype=jnp.float32)
        return temperature**2 * jnp.sum(losses, where=COUNTS), agreement

    hidden, of_teacher = normal(3, 11, 24), scale * normal(24, 80, seed=1)[:, :teacher_vocabulary]
    x, w = hidden[..., :20], scale * normal(24, 80, seed=1)[:20, :72]  # The last five columns are padding.
    actual, wanted = (jax.jit(jax.value_and_grad(each, (0, 1), has_aux=True))(x, w) for each in (ours, expected))
    assert wanted[0][1] > 0
    assert_trees_close(actual, wanted, 2e-5)


def test_no_array_holds_all_the_logits():
    def loss(x, w):
        return fused(x, w, x, w, jnp.ones((4, 1024), bool), Softmaxes(2048, 2048, 1, NO_AXIS), 128).loss

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4, 1024, 8), (8, 2048))]
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 2048 * 4 / 4
