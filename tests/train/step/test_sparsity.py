"""Training with sparse MLPs."""

import itertools
import json

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, train
from meshes import mesh, on_mesh, program

from nybble.framework.sparsity.two_four import transposable_mask
from nybble.train.config import load_config
from nybble.train.errors import UserError

gpu, slow = pytest.mark.gpu, pytest.mark.slow
exhaustive = pytest.mark.exhaustive
SIZES = "model.width=64 model.ffn=128 optimizer.epsilon=1e-3 data.batch_size=8"
BLOCKS = f"{SIZES} sparsity.target=0.6 sparsity.block=32 sparsity.every=2 sparsity.end=6 sparsity.regrow=0.4"
TWO_FOUR = f"{SIZES} sparsity.two_four=true sparsity.every=2 sparsity.start=1 sparsity.end=3"
ONE = "model.layers=1"


def steps(model, count, layout=""):
    """The state and the metrics after each."""
    built, state, batch = on_mesh(model, layout)
    history = [(jax.tree.map(np.array, state), None)]
    for _ in range(count):
        state, metrics = built.train_step(state, batch)
        history.append(jax.tree.map(np.array, (state, metrics)))
    return history


def down(tree, name="kernel"):
    return tree["blocks"][0]["mlp"]["down"][name]


def has_values(kernel):
    return kernel.reshape(4, 32, 2, 32).any((1, 3))


def test_blocks_are_pruned_on_schedule_and_regrow_from_zero():
    history = steps(f"{BLOCKS} {ONE}", 8)
    masks = [down(state.buffers, "mask") for state, _ in history]
    assert [mask.sum() for mask in masks] == [8, 8, 5, 5, 3, 3, 3, 3, 3]
    assert [metrics["sparsity"] for _, metrics in history[1:]] == [1 - mask.mean() for mask in masks[1:]]
    assert any((after & ~before).any() for before, after in itertools.pairwise(masks))
    for before, after, (state, _) in zip(masks, masks[1:], history[1:], strict=False):
        for tree in (state.parameters, state.optimizer[0].mu, state.optimizer[0].nu):
            np.testing.assert_array_equal(has_values(down(tree)), before & after)
    np.testing.assert_array_equal(masks[6], masks[8])


def test_blocks_regrow_where_the_dense_gradient_is_largest_and_that_moves_nothing_else():
    model = f"{BLOCKS} {ONE}"
    (before, _), (after, metrics) = steps(model, 4)[3:]
    built, _, batch = on_mesh(model)
    plain = built.gradients(before, batch)[1]
    before.buffers["blocks"][0]["mlp"]["down"]["dense_gradient"] = np.True_
    weights, gradients = (
        np.square(down(tree)).reshape(4, 32, 2, 32).sum((1, 3)).ravel()
        for tree in (before.parameters, jax.device_get(built.gradients(before, batch)[1]))
    )
    heaviest = list(np.argsort(-weights)[:2])
    steepest = next(block for block in np.argsort(-gradients) if block not in heaviest)
    assert set(np.flatnonzero(down(after.buffers, "mask"))) == {*heaviest, steepest}
    assert gradients[~down(before.buffers, "mask").ravel()].any()
    assert not (has_values(np.array(down(plain))) & ~down(before.buffers, "mask")).any()
    assert metrics["grad_norm"] == pytest.approx(np.sqrt(sum(np.square(x).sum() for x in jax.tree.leaves(plain))), 1e-5)


def test_a_skipped_last_update_is_made_up_for():
    built, state, batch = on_mesh(f"{BLOCKS} {ONE}")
    _, metrics = built.train_step(state._replace(step=state.step + 50), batch)
    assert metrics["sparsity"] == 5 / 8


@exhaustive
def test_two_four_refreshes_decays_and_finishes_dense():
    model = f"{TWO_FOUR} {ONE} sparsity.masked_decay=100 optimizer.beta1=0 optimizer.clip_norm=1e-6 optimizer.lr=0.2"
    states, metrics = zip(*steps(model, 4), strict=True)
    masks = [down(state.buffers, "mask") for state in states]
    assert [each["sparsity"] for each in metrics[1:]] == [0, 0.5, 0.5, 0]
    assert (masks[2] == masks[3]).all() and (masks[3] != masks[4]).any()
    kernels = [[each["kernel"] for each in state.parameters["blocks"][0]["mlp"].values()] for state in states[1:3]]
    flips = [np.ravel(transposable_mask(old) != transposable_mask(new)) for old, new in zip(*kernels, strict=True)]
    assert 0 < metrics[2]["flip_rate"] == metrics[3]["flip_rate"] == pytest.approx(np.mean(np.concatenate(flips)))
    # The first moment is the last gradient. Clipping leaves nothing of that but the decay, which comes after it.
    for step, decay in ((1, 0), (2, 100), (4, 0)):
        expected = decay * ~masks[step] * down(states[step - 1].parameters)
        np.testing.assert_allclose(down(states[step].optimizer[0].mu), expected, atol=1e-5)


@exhaustive
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (BLOCKS, mesh(fsdp=4, microbatches=2, offload_optimizer="true") + " model.scan=true"),
        (BLOCKS, mesh(tensor=2, pipeline=2) + " model.remat=matmuls"),
        (TWO_FOUR, mesh(tensor=2, fsdp=2)),
        (f"{TWO_FOUR} data.microbatches=2", mesh(fsdp=2, pipeline=2)),
    ],
    ids=["blocks, fsdp", "blocks, tensor and pipeline", "2:4, tensor and fsdp", "2:4, fsdp and pipeline"],
)
def test_a_mesh_takes_the_same_steps(model, layout):
    """Under this FSDP a device has half of a block's rows."""
    (state, metrics), (expected, expected_metrics) = (steps(model, 4, each)[-1] for each in (layout, ""))
    jax.tree.map(np.testing.assert_array_equal, state.buffers, expected.buffers)
    assert_trees_close((state.parameters, metrics["loss"]), (expected.parameters, expected_metrics["loss"]), 1e-4)


@exhaustive
def test_a_resumed_run_keeps_its_masks(tmp_path, capsys):
    def last_row(folder, *stops):
        for stop in stops:
            settings = f"{BLOCKS} {ONE} run.steps={stop} optimizer.decay_steps=8 validation.batches=1 mesh.data=1"
            train(load_config("quickstart", [*settings.split(), f"run.dir={tmp_path / folder}", "log.sample_tokens=0"]))
        row = json.loads((tmp_path / folder / "metrics.jsonl").read_text().splitlines()[-1])
        return row | {"tokens_per_s": None}

    resumed = last_row("resumed", 3, 8)
    assert resumed == last_row("straight", 8) and resumed["sparsity"] == 5 / 8
    assert "block-sparse mxfp8 x2" in capsys.readouterr().out


@gpu
@pytest.mark.parametrize("recipe", ["bf16", "mxfp8", "nvfp4"])
def test_training_uses_the_hopper_kernels(recipe):
    """Each step is repeated from the same state. Blocks all but tie, so two whole runs come to keep different ones."""
    model = f"{BLOCKS} model.width=256 model.ffn=512 sparsity.block=128 model.dtype=bfloat16 precision.recipe={recipe}"
    assert program(model, "").backends[f"block-sparse {recipe} x4"].startswith("hopper")
    history, (reference, start, batch) = steps(model, 4), on_mesh(model, "precision.backend=reference_folded")
    for (before, _), (_, ours) in itertools.pairwise(history):
        _, expected = reference.train_step(jax.device_put(before, jax.tree.map(lambda x: x.sharding, start)), batch)
        # In NVFP4, changing the embedding by less than its rounding moves the loss of so few tokens by about 1%.
        assert ours["loss"] == pytest.approx(float(expected["loss"]), 5e-2 if recipe == "nvfp4" else 2e-2)
        assert ours["grad_norm"] == pytest.approx(float(expected["grad_norm"]), 1e-1)
    assert history[-1][1]["loss"] < history[1][1]["loss"] / 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sparsity.block=128", "Sparse blocks of 128 do not divide a layer of 64 by 128"),
        ("sparsity.two_four=true", "takes no target"),
        ("sparsity.end=null sparsity.start=300", "defaults to 200"),
        ("model.moe.experts=4", "has no layer that it could prune"),
        (
            "model.ffn=96 mesh.tensor=2",
            "inputs of blocks/0/mlp/down, 96, among 2 devices, each with whole blocks of 32",
        ),
        ("precision.recipe=fp8_blockwise", "scales 128 elements together"),
    ],
)
def test_bad_configs(overrides, message):
    with pytest.raises(UserError, match=message):
        program(BLOCKS, overrides)
