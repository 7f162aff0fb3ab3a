import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_trees_close, normal

from nybble.parallel.matmul.weights import Split
from nybble.parallel.vocabulary.loss import summed_cross_entropy
from nybble.train.config import load_config
from nybble.train.data import Batch
from nybble.train.errors import UserError
from nybble.train.step.program import Program

SMALL = ["model.layers=1", "model.width=32", "model.ffn=32", "model.tie_embeddings=true", "data.batch_size=8"]
TOKENS = np.random.default_rng(0).integers(0, 64, (8, 65), dtype=np.int32)
# Pairs of rows hold 10, 100, 0 and 0 targets.
BATCH = Batch(TOKENS[:, :-1], np.where(np.arange(64) < np.repeat([5, 50, 0, 0], 2)[:, None], TOKENS[:, 1:], -1))


@functools.cache
def program(*overrides):
    defaults = ["mesh.data=1", "precision.recipe=bf16", "optimizer.warmup_steps=0", "data.mask_documents=false"]
    return Program(load_config("quickstart", [*SMALL, *defaults, *overrides]), vocab_size=64)


@functools.cache
def gradients(*overrides):
    return jax.device_get(program(*overrides).gradients(program(*overrides).initial_state(), BATCH))


@pytest.mark.exhaustive
def test_a_step_that_was_lowered_beside_the_initial_state_is_not_lowered_again(caplog):
    built = program("run.seed=1")
    with jax.log_compiles():
        state = built.initial_state(to_train=True)
        assert caplog.text.count("module conversion jit(_update)") == 1
        built.train_step(state, BATCH)
    assert caplog.text.count("module conversion jit(_update)") == 1


def test_cross_entropy_agrees_with_optax():
    def expected(logits):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, np.maximum(BATCH.targets, 0))
        return jnp.sum(losses, where=BATCH.targets >= 0)

    logits = 10 * normal(8, 64, 64)
    actual = jax.value_and_grad(summed_cross_entropy)(logits, BATCH.targets, 64)
    assert_trees_close(actual, jax.value_and_grad(expected)(logits), 1e-6)


@pytest.mark.parametrize(
    "split",
    [
        ("data.microbatches=4",),
        pytest.param(("mesh.data=4",), marks=pytest.mark.exhaustive),
        pytest.param(("mesh.fsdp=4", "model.scan=true", "model.remat=full"), marks=pytest.mark.slow),
        ("mesh.data=2", "mesh.fsdp=2", "data.microbatches=2"),
    ],
    ids=str,
)
def test_raw_gradients_do_not_depend_on_how_the_batch_is_split(split):
    assert_trees_close(gradients(*split), gradients(), 1e-5)


def test_the_loss_is_a_mean_over_targets():
    total, targets = program("data.microbatches=4").eval_step(program().initial_state(), BATCH)
    assert targets == 110
    assert gradients("data.microbatches=4")[0] == pytest.approx(float(total) / 110, rel=1e-6)


@pytest.mark.exhaustive
def test_weights_are_quantised_once_a_step_with_the_same_result(monkeypatch):
    expected = gradients("precision.recipe=mxfp8")
    callers, quantize_weight = [], Split.quantize_weight

    def spy(self, passes, *arguments, **options):
        if passes.recipe.matmuls:  # The head passes through here unquantised.
            jax.debug.callback(lambda: callers.append(self))
        return quantize_weight(self, passes, *arguments, **options)

    monkeypatch.setattr(Split, "quantize_weight", spy)
    actual = gradients("precision.recipe=mxfp8", "data.microbatches=4", "mesh.fsdp=2")
    jax.effects_barrier()
    assert len(callers) == 4 * 2  # Layers and devices.
    assert_trees_close(actual, expected, 1e-3)


def test_fsdp_shards_weights_and_moments():
    state = program("mesh.data=2", "mesh.fsdp=2", "data.microbatches=2").initial_state()
    matrices = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim > 1]
    assert len(matrices) == 3 * 5
    assert all(
        leaf.dtype == jnp.float32 and leaf.addressable_shards[0].data.size == leaf.size // 2 for leaf in matrices
    )


@pytest.mark.slow
def test_rounding_noise_changes_with_the_step_and_repeats_at_it():
    nvfp4 = program("precision.recipe=nvfp4")
    norms = []
    for step in (0, 1, 0):
        state = nvfp4.initial_state()
        norms.append(nvfp4.train_step(state._replace(step=state.step + step), BATCH)[1]["grad_norm"])
    assert norms[0] == norms[2] != norms[1]


@pytest.mark.parametrize("recipe", ["mxfp8", pytest.param("nvfp4", marks=pytest.mark.exhaustive)])
def test_a_non_finite_step_is_skipped(recipe):
    trainer = program(f"precision.recipe={recipe}")
    state = trainer.initial_state()
    mlp = state.parameters["blocks"][0]["mlp"]["up"]
    mlp["kernel"] = jax.device_put(np.where(np.eye(32)[:, None], np.nan, mlp["kernel"]), mlp["kernel"].sharding)
    before = jax.tree.map(np.array, state)
    after, metrics = trainer.train_step(state, BATCH)
    assert metrics["skipped"] and after.step == 1
    jax.tree.map(np.testing.assert_array_equal, after[1:], before[1:])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mesh.data=8"], "more than the 4 devices"),
        (["mesh.data=null", "mesh.fsdp=3"], "does not divide the 4 devices"),
        (["mesh.fsdp=3"], "must be a multiple of 3"),
        (["mesh.data=4", "data.microbatches=4"], "must be a multiple of 16"),
        (["precision.overrides={blocks/7: bf16}"], "matches no layer"),
        (["precision.recipe=mxfp8", "precision.backend=hopper"], "needs a Hopper GPU"),
    ],
)
def test_bad_combinations_fail_before_compiling(overrides, message):
    with pytest.raises(UserError, match=message):
        program(*overrides)
