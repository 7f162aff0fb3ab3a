"""A mesh changes nothing but speed: raw gradients, leaf by leaf, against one device's."""

import dataclasses
import itertools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from helpers import assert_trees_close, assert_trees_close_and_unscaled, mean_of_trees, relative_error
from meshes import DENSE, MIXED, assert_equals_one_device, mesh, on_mesh, program

from nybble.framework.recipes import RECIPES, Recipe
from nybble.layers import Transformer
from nybble.parallel.axis import Axis
from nybble.parallel.experts import all_to_all
from nybble.parallel.matmul import passes as matmul_passes
from nybble.parallel.mesh import ORDER, Axes
from nybble.train.errors import UserError
from nybble.train.planner.offline import Compiled

slow = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
ULYSSES = {"context": 2, "context_method": "ulysses"}
AXES = [{"data": 2}, {"fsdp": 2}, {"tensor": 2}, {"context": 2}, ULYSSES, {"pipeline": 2}]
FOLDED = [{"expert": 2}, {"expert_tensor": 2}]
DEEP = "model.layers=5"
LATENT = "model.kv_heads=null model.head_dim=8 model.latent.kv_rank=16 model.latent.q_rank=24"
LATENT += " model.latent.rope_dim=4 model.latent.value_dim=6"


@pytest.fixture(autouse=True)
def _uninitialised_memory_holds_nan(monkeypatch):
    """A CPU would fill it with zeros, and so hide a read of what was never written."""

    def empty(shape, dtype):
        return jnp.full(shape, np.array(-1).astype(f"uint{8 * np.dtype(dtype).itemsize}").view(dtype))

    monkeypatch.setattr(jax.lax, "empty", empty)


@pytest.fixture
def half_rounds(monkeypatch):
    """The experts take their rounds in halves, as those of a large model do."""
    monkeypatch.setattr(all_to_all, "TILES_TO_HALVE", 0)


def pairs():
    for a, b in itertools.combinations(AXES, 2):
        if not a.keys() & b.keys():
            yield a | b
    for folded in FOLDED:  # A pipeline's stage needs devices of its own to fold over.
        yield from (axis | folded | ({"data": 2} if "pipeline" in axis else {}) for axis in AXES if axis != ULYSSES)
    yield {"fsdp": 4, "expert": 2, "expert_tensor": 2}


@pytest.mark.parametrize("layout", [mesh(**axis) for axis in AXES[1:]])
def test_each_axis_alone_on_a_dense_model(layout):
    assert_equals_one_device(DENSE, layout)


@exhaustive
@pytest.mark.parametrize("layout", [mesh(**axis) for axis in (*AXES[2:], {"context": 4}, {"data": 4, "expert": 4})])
def test_each_axis_alone_on_an_moe_model(layout):
    assert_equals_one_device(MIXED, layout)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (DENSE, mesh(fsdp=2, tensor=2)),
        pytest.param(DENSE, mesh(), marks=exhaustive),
        pytest.param(MIXED, mesh(pipeline=2, tensor=2), marks=exhaustive),
        pytest.param(MIXED, mesh(fsdp=2, context=2, microbatches=2), marks=exhaustive),
        pytest.param("model.architecture=ngpt", mesh(fsdp=2, tensor=2), marks=exhaustive),
    ],
    ids=["tied", "alone", "pipeline", "microbatches", "ngpt"],
)
def test_the_fused_loss_equals_the_whole_one(model, layout):
    assert_equals_one_device(model, f"{layout} model.loss_chunk=27")


@exhaustive
def test_the_layout_of_a_large_run(monkeypatch):
    """A loop over layers in each microbatch, with row-parallel matmuls that are stored by rows and cut into pieces."""
    monkeypatch.setattr(matmul_passes, "PIECE_COLUMNS", 8)
    model, layout = "model.ffn=256", f"{mesh(fsdp=2, tensor=2, microbatches=2)} model.scan=true model.remat=attention"
    stored = program(model, layout).abstract_state.parameters["blocks"][0]["mlp"]["down"]["kernel"]
    assert stored.sharding.spec == jax.P(("tensor", "fsdp"), None)
    assert_equals_one_device(model, layout)


@exhaustive
@pytest.mark.parametrize("more", ["", "precision.recipe=nvfp4 data.microbatches=1", "optimizer.name=muon"])
def test_quantised_weights_stored_by_rows_and_cut_into_pieces(more, monkeypatch):
    monkeypatch.setattr(matmul_passes, "PIECE_COLUMNS", 32)
    model = f"{WIDE} model.ffn=256 model.layers=1 precision.recipe=mxfp8 data.microbatches=2 {more}"

    def results(layout):
        built, state, batch = on_mesh(model, layout)
        state, metrics = jax.device_get(built.train_step(state, batch))
        before = on_mesh(model)[1].parameters
        return metrics["loss"], "nvfp4" in more or jax.tree.map(np.subtract, state.parameters, before)

    assert_trees_close(results("mesh.fsdp=2 mesh.tensor=2"), results(""), 2e-2 if "muon" in more else 5e-3)


@exhaustive
def test_gradients_that_are_reduced_in_bfloat16_are_only_rounded():
    model = f"{WIDE} model.layers=1 precision.recipe=mxfp8 model.dtype=bfloat16 {mesh(fsdp=4, microbatches=2)}"
    narrow, wide = (meshes.gradients(model, layout)[1] for layout in ("", "mesh.reduce_dtype=float32"))
    kernels = [each["blocks"][0]["mlp"]["up"]["kernel"] for each in (narrow, wide)]
    assert 1e-4 < relative_error(*kernels) < 4e-3
    np.testing.assert_array_equal(narrow["head"]["kernel"], wide["head"]["kernel"])  # It is not quantised.


@exhaustive
def test_the_loss_in_chunks_of_any_head_equals_the_fused_one(monkeypatch):
    expected = meshes.gradients(DENSE)
    monkeypatch.setattr(Transformer, "fused_head", lambda *_: None)
    assert_trees_close(meshes.gradients(DENSE, f"{mesh(fsdp=2, tensor=2)} model.loss_chunk=28"), expected, 1e-5)


@exhaustive
@pytest.mark.parametrize("layout", [mesh(**pair) for pair in pairs()])
def test_each_pair_of_axes(layout):
    assert_equals_one_device(MIXED, layout)


@slow
@pytest.mark.parametrize("model", [DENSE, pytest.param(MIXED, marks=exhaustive)], ids=["dense", "mixed"])
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(mesh(pipeline=4, schedule="gpipe", microbatches=2), marks=exhaustive),
        mesh(pipeline=3, schedule="1f1b", microbatches=8, chunk_layers="[3,0,2]"),
        pytest.param(mesh(pipeline=2, schedule="interleaved", microbatches=4), marks=exhaustive),
    ],
)
def test_each_schedule_with_uneven_stages(model, layout):
    assert_equals_one_device(f"{model} {DEEP}", layout)


@slow
@pytest.mark.parametrize(
    ("model", "more"),
    [pytest.param(DENSE, {}, marks=exhaustive), (MIXED, {"expert": 4, "expert_tensor": 2, "schedule": "interleaved"})],
    ids=["dense", "mixed"],
)
def test_all_axes_at_once(model, more):
    layout = mesh(data=2, fsdp=2, tensor=2, context=2, pipeline=2, **more)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "32", "PJRT_NPROC": "64", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, meshes.__file__, f"{model} {DEEP}", layout]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.stdout == "devices: 32\n", result.stderr


@exhaustive
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (f"{LATENT} model.layers=1", mesh(tensor=2, context=2)),
        ("model.window=5 model.soft_cap=2 model.kv_heads=1 model.layers=1", mesh(**ULYSSES | {"context": 4})),
        (f"{MIXED} model.moe.capacity_factor=0.8", mesh(tensor=2, context=2, expert=2)),
        (MIXED, mesh(fsdp=2, pipeline=2) + " model.remat=matmuls"),
        (MIXED, mesh(tensor=2, fsdp=2, expert=2) + " model.remat=offload model.scan=true"),
    ],
    ids=["latent", "window", "capacity", "remat", "offload"],
)
def test_options_of_the_model(model, layout):
    assert_equals_one_device(model, layout)


@slow
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(mesh(data=4, expert=4), marks=exhaustive),
        pytest.param(mesh(data=4, expert=4, microbatches=2), marks=exhaustive),
        mesh(fsdp=4, expert=2),
    ],
)
def test_no_token_is_dropped_when_all_choose_one_expert(layout, half_rounds):
    """Its device needs several rounds. Of two that store it under FSDP, the one with the padded rows needs fewer."""
    model = f"{MIXED} model.moe.top_k=1 model.moe.normalize=false model.moe.bias_rate=0.01 data.seq_len=128"
    model += " model.layers=1 model.moe.dense_layers=0 model.moe.shared_experts=0"

    def first_step(layout):
        built, state, batch = on_mesh(model, layout)
        router = state.buffers["blocks"][0]["mlp"]
        router["bias"] = jax.device_put(np.float32([0, 0, 9, 0]), router["bias"].sharding)
        state, metrics = jax.device_get(built.train_step(state, batch))
        np.testing.assert_array_equal(metrics["moe_load"], [[0, 0, batch.is_token.sum(), 0]])
        assert metrics["moe_dropped"] == 0
        return metrics["loss"], state.optimizer[0].mu

    assert_trees_close(first_step(layout), first_step(""), 1e-5)


@exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        mesh(pipeline=2, tensor=2),
        mesh(fsdp=2, context=2, expert=2, offload_optimizer="true"),
    ],
)
def test_whole_steps_and_validation(layout):
    """The norm counts a tied table once, and loads and biases add up over stages and microbatches."""
    model = f"{MIXED} model.tie_embeddings=true model.moe.bias_rate=0.01 optimizer.epsilon=1e-3"

    def results(layout):
        built, state, batch = on_mesh(model, layout)
        for _ in range(2):
            state, metrics = jax.block_until_ready(built.train_step(state, batch))
        metrics = {name: value for name, value in metrics.items() if name not in ("skipped", "moe_dropped")}
        return jax.device_get((metrics, state.parameters, state.buffers, built.eval_step(state, batch)))

    assert_trees_close(results(layout), results(""), 1e-5)


WIDE = "model.width=64 model.ffn=64 model.head_dim=32 data.seq_len=128 data.batch_size=8"
QUANTISED_HEAD = "model.tie_embeddings=true precision.overrides.head=mxfp8"
ONE_MIXTURE = f"{WIDE} {MIXED} model.layers=1 model.moe.dense_layers=0"


@slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (f"{ONE_MIXTURE} precision.recipe=mxfp8", mesh(fsdp=2, tensor=2, expert=2, microbatches=2)),
        pytest.param(
            f"{WIDE} model.layers=1 precision.recipe=mxfp8 model.loss_chunk=128 {QUANTISED_HEAD}",
            mesh(fsdp=2, tensor=2),
            marks=exhaustive,
        ),
        pytest.param(
            f"{ONE_MIXTURE} precision.recipe=mxfp8 precision.backend=portable {QUANTISED_HEAD}",
            mesh(fsdp=2, tensor=2, expert=2, microbatches=2),
            marks=exhaustive,
        ),
        pytest.param(
            f"{WIDE} model.layers=1 precision.recipe=mxfp8 precision.backend=cudnn",
            mesh(fsdp=2, tensor=2),
            marks=exhaustive,
        ),
        pytest.param(f"{ONE_MIXTURE} precision.recipe=fp8", mesh(data=2, context=2, expert=2), marks=exhaustive),
        pytest.param(f'{WIDE} precision.overrides={{"blocks/1":"mxfp8"}}', mesh(pipeline=2, fsdp=2), marks=exhaustive),
        (f"{WIDE} model.layers=1 precision.recipe=nvfp4", mesh(data=2, fsdp=2)),
        pytest.param(
            f"{WIDE} model.layers=1 data.seq_len=512 precision.attention=nvfp4", mesh(context=2), marks=exhaustive
        ),
        pytest.param(f"{WIDE} model.layers=1 precision.recipe=quartet", mesh(data=2, fsdp=2), marks=exhaustive),
    ],
    ids=["mxfp8", "fusions", "portable", "cudnn", "fp8", "overrides", "nvfp4", "ring", "quartet"],
)
def test_quantised_gradients(model, layout, half_rounds):
    """In the MXFP8 mixture, sums in another order move a code across a tie, which costs up to 6e-4."""
    assert_equals_one_device(model, layout, 1e-3 if model.startswith(f"{ONE_MIXTURE} precision.recipe=mxfp8") else 1e-4)


@exhaustive
def test_nvfp4_gradients_under_nearest_rounding(monkeypatch):
    """An expert's tokens arrive in another order, so its kernels' gradients are rounded in other blocks."""

    def to_nearest(product):
        return tuple(dataclasses.replace(each, stochastic=False) for each in product)

    monkeypatch.setitem(RECIPES, "nearest", Recipe("nearest", *map(to_nearest, RECIPES["nvfp4"].matmuls)))
    layouts = mesh(fsdp=2, tensor=2, expert=2, expert_tensor=2), ""
    results = [meshes.gradients(f"{ONE_MIXTURE} precision.recipe=nearest", layout) for layout in layouts]
    of_experts = [[each[1]["blocks"][0]["mlp"].pop(name) for name in ("up", "down")] for each in results]
    assert_trees_close(*results, 1e-4)
    assert_trees_close_and_unscaled(*of_experts, 0.2)


@exhaustive
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (
            f"{WIDE} model.layers=1 model.ffn=256 model.heads=8 model.kv_heads=4 precision.recipe=quartet2",
            mesh(fsdp=2, tensor=2),
        ),
        (f"{ONE_MIXTURE} model.moe.shared_experts=0 precision.overrides.blocks/0/mlp=quartet", mesh(fsdp=4, expert=2)),
    ],
    ids=["quartet2", "quartet's experts"],
)
def test_operands_from_other_devices_are_rotated_alike(model, layout):
    """The noise differs from one device's, so means over steps are compared. Unlike signs would leave no gradient."""

    def mean(layout):
        built, state, batch = on_mesh(model, layout)
        steps = (state._replace(step=state.step + step) for step in range(64))
        return mean_of_trees(jax.device_get(built.gradients(each, batch)) for each in steps)

    actual, expected = mean(layout), mean("")
    assert actual[0] == pytest.approx(expected[0], rel=1e-5)
    assert_trees_close_and_unscaled(actual, expected, 0.08)


@pytest.mark.gpu
@pytest.mark.parametrize(("recipe", "tolerance"), [("bf16", 0.015), ("mxfp8", 0.12)])
def test_every_axis_with_one_gpu_on_it(recipe, tolerance, monkeypatch, half_rounds):
    """Named axes of size one take a cluster's code paths, `ragged_all_to_all` among them, on the Hopper kernels.

    XLA rounds to bfloat16 at other places in the two programs. So attention is soft and every token takes every expert,
    and the tolerances are how far these gradients then are from those in float32.
    """
    model = f"{WIDE} {MIXED} model.width=256 model.ffn=128 model.head_dim=64 model.dtype=bfloat16 data.seq_len=256"
    model += f" precision.recipe={recipe} data.microbatches=2 model.init_std=0.02 model.moe.top_k=4"
    expected = meshes.gradients(model)
    axes = {name: Axis(((name, 1),)) for name in ORDER}
    monkeypatch.setattr(Axes, "of", lambda **_: Axes(**axes, expert=axes["context"], expert_tensor=axes["tensor"]))
    assert_trees_close(meshes.gradients(model, "mesh.schedule=gpipe"), expected, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", ["mesh.offload_optimizer=true", "model.remat=offload"])
def test_offloading_frees_the_gpu_and_changes_no_result(offload):
    """The moments show every gradient of both steps. The weights would show mostly the signs of the smallest."""
    model = "model.width=512 model.ffn=2048 model.layers=8 model.heads=8 model.dtype=bfloat16 data.seq_len=256"
    model += " model.init_std=0.02 optimizer.lr=1e-6"

    def step(layout):
        built, state, batch = on_mesh(f"{model} model.scan=true", layout)
        peak = Compiled.of(built.compile()).peak_bytes
        for _ in range(2):
            state, metrics = built.train_step(state, batch)
        return peak, jax.device_get((metrics["loss"], metrics["grad_norm"], state.optimizer))

    (peak, actual), (usual_peak, expected) = step(offload), step("")
    assert_trees_close(actual[:2], expected[:2], 5e-3)
    assert_trees_close(actual[2], expected[2], 4e-2)
    assert peak < 0.9 * usual_peak


@slow
def test_a_mesh_starts_from_the_same_weights_and_no_device_holds_them_all():
    built = program(MIXED, mesh(fsdp=2, pipeline=2, expert=2))
    state = built.initial_state()
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(state), jax.device_get(on_mesh(MIXED)[1]))
    kernels = [leaf for path, leaf in jax.tree.leaves_with_path(state) if "kernel" in str(path)]
    assert len(kernels) == 3 * 11 and all(leaf.addressable_shards[0].data.size == leaf.size // 4 for leaf in kernels)


@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        (mesh(pipeline=2, microbatches=1), "leaves the 2 stages idle"),
        (f"{DEEP} {mesh(pipeline=3, microbatches=4)}", "each stage stores them all"),
        (f"{MIXED} model.moe.token_rounding=true mesh.data=4", "about 64 tokens for each expert"),
    ],
)
def test_what_is_legal_but_costly_is_pointed_out(overrides, note):
    (said,) = program(overrides).notes
    assert note in said


@exhaustive
def test_no_device_draws_a_whole_matrix():
    built = program(MIXED, "model.width=52 model.head_dim=8", mesh(fsdp=4, expert=2))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, built.abstract_state)
    hlo = jax.jit(built._new_state, out_shardings=shardings).lower(built._seed, {}).compile().as_text()
    shapes = set(re.findall(r"\[(\d+(?:,\d+)+)\]", hlo))
    assert "13,64" in shapes and not shapes & {"52,64", "67,52", "52,67", "32,52", "52,2,32", "4,52,64", "4,32,52"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("mesh.tensor=4", r"cannot divide the key-value heads, 2, among 4 devices\. mesh.tensor could be 1, 2\."),
        ("mesh.tensor=2 precision.recipe=mxfp8", r"32, among 2 devices, each with whole blocks of 32\. .* be 1\."),
        ("mesh.context=2 precision.attention=mxfp8", "cannot divide a sequence, 32, among 2 devices, each with whole"),
        ("mesh.context=2 model.window=4", "mesh.context_method = ulysses takes any mask"),
        ("mesh.pipeline=4", "4 chunks, and the model only 2 layers. mesh.pipeline could be 1, 2."),
        ("mesh.pipeline=2 mesh.chunk_layers=[1,2]", "adds up to 3, and the model has 2 layers"),
        ("mesh.pipeline=2 mesh.chunk_layers=[2]", "has 1 entries, and the pipeline 2 chunks"),
        ("mesh.interleave=2", "needs schedule interleaved"),
        ("mesh.data=2 mesh.expert=2", "the model has none"),
        (f"{MIXED} mesh.data=2 mesh.expert=4", "must divide the 2 devices of a pipeline stage"),
        (f"{MIXED} model.moe.experts=3 mesh.data=2 mesh.expert=2", "cannot divide the experts, 3, among 2"),
    ],
)
def test_a_mesh_that_does_not_divide_the_model_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        program(overrides)
