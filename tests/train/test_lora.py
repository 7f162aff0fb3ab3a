"""Adapters and frozen weights: what they compute, on any mesh, and what a run stores of them."""

import contextlib
import functools
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from exports import SMALL, configure, read
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from helpers import (
    assert_trees_close,
    assert_trees_close_and_unscaled,
    normal,
    relative_error,
    train,
    with_random_adapters,
)
from jobs import NYBBLE, finish, machine, rows_of

import nybble
from nybble.framework.formats import get_format
from nybble.framework.recipes import RECIPES
from nybble.layers import MLP, MoE
from nybble.layers.layer import name_of
from nybble.layers.linear.fine_tuning import add_adapters, freeze, narrow_frozen
from nybble.layers.linear.packed import PackedKernel, storage_format
from nybble.pallas_kernels.groups import Groups, take_rows
from nybble.pallas_kernels.linear import low_rank
from nybble.pallas_kernels.linear.dense import LinearPasses, Role
from nybble.pallas_kernels.linear.grouped import GroupedGemm
from nybble.pallas_kernels.linear.grouped.adapters import Separate
from nybble.pallas_kernels.linear.low_rank import LowRank
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.loops.jaxprs import trace
from nybble.train.commands.evaluate import evaluate
from nybble.train.commands.export import export
from nybble.train.config import load_config
from nybble.train.errors import UserError
from nybble.train.models.building import abstract_model
from nybble.train.models.fine_tuning import plain_arrays
from nybble.train.run.trained import open_run

LORA = "lora.rank=3 lora.alpha=5"
FUSING = "mxfp8", "fp8", "fp8_blockwise"
exhaustive = pytest.mark.exhaustive


def gradients(model, mesh=""):
    built, state, batch = meshes.on_mesh(model, mesh)
    return jax.device_get(built.gradients(with_random_adapters(state), batch))


@pytest.mark.parametrize(
    "name", ["nvfp4", *(pytest.param(name, marks=exhaustive) for name in ("mxfp8", "fp8", "fp8_blockwise", "quartet2"))]
)
def test_a_packed_kernel_multiplies_as_the_kernel_did(name):
    recipe, x = RECIPES[name], normal(8, 72)
    layer = nybble.layers.Linear(72, 96, parts=2, recipe=recipe, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer: layer(x, jax.random.key(0)))
    expected, bits = call(layer), storage_format(recipe).element.bits
    freeze(layer, ["*"])
    narrow_frozen(layer, {"": recipe}, jnp.float32)
    assert isinstance(layer.kernel, PackedKernel) and layer.stored_bits == bits
    assert layer.kernel.codes.nbytes == 96 * bits // 8 * {"mxfp8": 96, "fp8": 72, "fp8_blockwise": 128}.get(name, 80)
    assert relative_error(call(layer), expected) < 1e-6


def test_a_weight_that_is_not_differentiated_has_no_gradient_matmul():
    def matmuls(argnums):
        gradient = jax.grad(lambda x, w: jnp.sum(nybble.matmul(x, w, "mxfp8")), argnums)
        return str(trace(gradient, normal(32, 32), normal(32, 32))[0]).count("dot_general")

    assert (matmuls(0), matmuls((0, 1))) == (1, 2)


@pytest.mark.parametrize(
    ("recipe", "backend", "experts", "shape"),
    [
        ("mxfp8", "reference_folded", 0, (50, 96, 128)),
        pytest.param("mxfp8", "reference_folded", 2, (150, 72, 128), marks=exhaustive),
        *(pytest.param("fp8", "reference", experts, (150, 72, 40), marks=exhaustive) for experts in (0, 2)),
        *(pytest.param(name, "hopper", n, (1100, 640, 1536), marks=pytest.mark.gpu) for name in FUSING for n in (0, 3)),
    ],
    ids=str,
)
def test_fused_adapters_differ_from_separate_ones_only_by_rounding(monkeypatch, recipe, backend, experts, shape):
    """The adapters change the weights by half their size, so a lost or doubled term is far outside the tolerance."""

    def passes(adapters, x):
        y, pull_back = jax.vjp(lambda adapters, x: nnx.merge(graph, adapters, base)(x), adapters, x)
        return y, pull_back(normal(*y.shape, seed=2, dtype=y.dtype))

    (tokens, *sizes), common = shape, {"recipe": recipe, "backend": backend, "rngs": nnx.Rngs(0)}
    mlp = MoE(*sizes, experts=experts, top_k=2, **common) if experts else MLP(*sizes, **common)
    add_adapters(mlp, ["*"], 5, 10, jax.random.key(0))
    for layer in (mlp.up, mlp.down):
        layer.adapter.b[...] = normal(*layer.adapter.b.shape, seed=1) / 5
    graph, adapters, base = nnx.split(mlp, nnx.PathContains("adapter"), ...)
    x = normal(tokens, sizes[0], dtype=jnp.bfloat16)
    fused = jax.jit(passes)(adapters, x)
    monkeypatch.setattr(low_rank, "suits_adapter", lambda _: False)
    separate = jax.jit(lambda *given: passes(*given))(adapters, x)
    assert_trees_close_and_unscaled(fused, separate, 0.12)
    assert not np.array_equal(fused[0], separate[0])


@pytest.mark.parametrize("shape", [(128, 128), pytest.param((1152, 896), marks=pytest.mark.gpu)], ids=str)
def test_the_quantiser_decodes_a_frozen_kernel_itself(hopper, shape):
    values = normal(*shape) * jnp.exp2(jnp.round(3 * normal(shape[0] // 32, shape[1], seed=1))).repeat(32, 0)
    kernel = PackedKernel(values, get_format("mxfp8"), jnp.bfloat16, is_stacked=False)

    @functools.partial(jax.jit, static_argnums=0)
    def operands(backend, w):
        return LinearPasses(RECIPES["mxfp8"], backend).quantize(w, Role.WEIGHT, Seeds(), (True, True))

    source = kernel.for_quantizer(jnp.bfloat16)
    np.testing.assert_array_equal(source.value(), kernel[...])
    jax.tree.map(np.testing.assert_array_equal, operands("hopper", source), operands("reference_folded", kernel[...]))


def test_only_adapters_have_moments_and_no_frozen_matrix_is_in_float32():
    built = meshes.program(LORA, "precision.recipe=nvfp4 precision.overrides.blocks/-1=bf16 model.dtype=bfloat16")
    state = built.abstract_state
    assert {path[-2] for path in flatten_dict(state.parameters)} == {"adapter"}
    assert sum(x.size for x in jax.tree.leaves(state.optimizer) if x.ndim) == 2 * built.parameter_count
    types = {name_of(path): str(x.dtype) for path, x in flatten_dict(state.buffers).items() if x.ndim > 1}
    assert types["blocks/0/mlp/up/kernel/codes"] == "uint8" and "float32" not in types.values()
    assert types["blocks/1/mlp/up/kernel"] == types["embedding"] == types["head/kernel"] == "bfloat16"
    assert 1.4 < meshes.program("").flops_per_token / built.flops_per_token < 1.5


def test_targets_name_layers_or_their_parts():
    def adapted(targets):
        state = nnx.state(abstract_model(configure(*SMALL, "lora.rank=2", f"lora.targets={targets}"), 256))
        return {name_of(path[2:-2]): x.shape[-1] for path, x in nnx.to_flat_state(state) if path[-1] == "a"}

    assert adapted("[all-linear]") == {"attention/qkv": 6, "attention/out": 2, "mlp/up": 4, "mlp/down": 2}
    assert adapted("[q_proj, v_proj, blocks/-1/mlp/down]") == {"attention/qkv": 4, "mlp/down": 2}
    with pytest.raises(UserError, match=r"In lora\.targets, the pattern 'head' matches no"):
        adapted("[head]")
    with pytest.raises(UserError, match="is sparse"):
        abstract_model(configure(*SMALL, "lora.rank=2", "sparsity.two_four=true"), 256)


@exhaustive
@pytest.mark.parametrize("model", [meshes.DENSE, meshes.MIXED], ids=["dense", "experts"])
def test_adapters_have_the_gradients_of_the_merged_model(model):
    """By the chain rule, from a plain model's gradients."""
    built, state, batch = meshes.on_mesh(f"{model} {LORA}")
    state = jax.device_get(with_random_adapters(state))
    plain, like, _ = meshes.on_mesh(model)
    merged = plain_arrays(built.model, flatten_dict(state.parameters) | flatten_dict(state.buffers))
    loss, of_merged = plain.gradients(like._replace(parameters=unflatten_dict(merged)), batch)
    expected, flat = {}, flatten_dict(state.parameters)
    for *layer, _, name in (path for path in flat if path[-1] == "a"):
        a, b = flat[*layer, "adapter", "a"], flat[*layer, "adapter", "b"]
        of_kernel, stack = np.asarray(flatten_dict(of_merged)[*layer, "kernel"]), a.shape[:-2]
        of_kernel, rows = of_kernel.reshape(*a.shape[:-1], -1), b.reshape(*stack, 3, -1)
        head_dim, columns = 8, np.arange(rows.shape[-1])
        part = (
            np.maximum(columns // head_dim % 4 - 1, 0)
            if layer[-1] == "qkv"
            else columns * (a.shape[-1] // 3) // len(columns)
        )
        masked = [5 / 3 * of_kernel * (part == index) for index in range(a.shape[-1] // 3)]
        expected[*layer, "adapter", name] = np.concatenate([each @ rows.mT for each in masked], -1)
        of_b = sum(own.mT @ each for own, each in zip(np.split(a, len(masked), -1), masked, strict=True))
        expected[*layer, "adapter", "b"] = of_b.reshape(b.shape)
    assert_trees_close(gradients(f"{model} {LORA}"), (loss, unflatten_dict(expected)), 1e-5)


PACKED = f"{LORA} precision.frozen=nvfp4 model.qkv_bias=true"
EXPERTS, FREEZE = f"{PACKED} {meshes.MIXED}", "model.freeze=[embedding,blocks/0] precision.frozen=mxfp8"


@exhaustive
@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (EXPERTS, {"tensor": 2, "pipeline": 2, "expert": 2}),
        (EXPERTS, {"fsdp": 4, "expert_tensor": 2, "microbatches": 2}),
        (f"{PACKED} model.scan=true model.loss_chunk=16", {"fsdp": 2, "context": 2}),
        (f"{LORA} {meshes.DENSE} model.remat=full", {"fsdp": 2, "tensor": 2}),
        (FREEZE, {"fsdp": 2, "pipeline": 2}),
    ],
)
def test_every_mesh_gives_the_gradients_of_one_device(model, sizes):
    assert_trees_close(gradients(model, meshes.mesh(**sizes)), gradients(model), 1e-5)


@exhaustive
def test_fused_adapters_have_the_gradients_of_one_device():
    model = f"{LORA} model.layers=1 model.width=64 model.ffn=64 precision.recipe=mxfp8"
    assert_trees_close_and_unscaled(gradients(model, meshes.mesh(fsdp=2, tensor=2)), gradients(model), 2e-2)


@exhaustive
def test_quantised_tokens_reach_the_adapters_of_other_devices_experts():
    model = f"{LORA} model.layers=1 model.moe.experts=4 precision.recipe=mxfp8"
    assert_trees_close_and_unscaled(gradients(model, meshes.mesh(data=2, expert=2)), gradients(model), 2e-2)


@exhaustive
def test_adapters_serve_every_round_when_all_tokens_choose_one_expert():
    def of(layout):
        experts = "model.moe.experts=4 model.moe.top_k=1 model.moe.normalize=false model.moe.bias=true"
        built, state, batch = meshes.on_mesh(f"{LORA} model.layers=1 data.seq_len=128 {experts}", layout)
        router = state.buffers["blocks"][0]["mlp"]
        router["bias"] = jax.device_put(np.float32([0, 0, 9, 0]), router["bias"].sharding)
        return jax.device_get(built.gradients(with_random_adapters(state), batch))

    assert_trees_close(of(meshes.mesh(data=4, expert=4)), of(""), 1e-5)


@exhaustive
def test_the_grouped_kernels_take_an_adapters_narrow_matrices(hopper):
    @functools.partial(jax.jit, static_argnums=0)
    def passes(in_kernel, factors, x, dy):
        adapter = Separate(factors, GroupedGemm(groups, in_kernel))
        dx, wgrads = adapter.backward(x, dy)
        # The kernels leave the tiles beyond the last group unwritten.
        y, dx = (each[groups.places()] for each in (adapter.forward(x), dx))
        return y, dx, [each.value(jnp.float32) for each in wgrads]

    groups = Groups(jnp.array([70, 130]), 200)
    x, dy = (take_rows(normal(200, n, seed=n, dtype=jnp.bfloat16), groups.sources()) for n in (72, 160))
    adapter = LowRank(normal(2, 72, 6, dtype=jnp.bfloat16), normal(2, 6, 160, seed=1, dtype=jnp.bfloat16))
    assert_trees_close(passes(True, adapter, x, dy), passes(False, adapter, x, dy), 5e-3)


@exhaustive
def test_a_model_of_ones_own_takes_adapters_and_keeps_its_base(tmp_path):
    def model(rngs):
        layers = nybble.layers.Linear(32, 64, rngs=rngs), nybble.layers.Linear(64, 256, use_bias=True, rngs=rngs)
        return nnx.Sequential(nnx.Embed(256, 32, rngs=rngs), *layers)

    settings = [f"run.dir={tmp_path}", "run.steps=2", "data.train=builtin:random", "data.valid=null", "mesh.fsdp=2"]
    tuned = nybble.Trainer("quickstart", [*settings, "lora.rank=2"], model=model).fit()
    before, after = model(nnx.Rngs(jax.random.key(0))).layers[1], tuned.layers[1]
    expected = nybble.quantize(before.kernel[...], "mxfp8", 0).dequantize()
    np.testing.assert_array_equal(after.kernel[...], expected)
    assert np.any(after.adapter.b[...])


RUN = ["model.layers=1", "mesh.data=1", "data.cache_dir=cache", "log.tensorboard=false", "run.steps=3"]
RUN += ["checkpoint={every: 1, keep: 2}", "precision.recipe=bf16", "precision.frozen=mxfp8", "lora.rank=2"]


def run(folder, *overrides):
    train(load_config("tiny.yaml", [*RUN, f"run.dir={folder}", *overrides]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with contextlib.chdir(folder := machine(tmp_path_factory.mktemp("lora"))):
        run("run")
    return folder


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    """A working folder of the test's own, which has the finished run `run`."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "here"))


@pytest.mark.slow
def test_a_run_writes_its_base_once_and_never_reads_another(here):
    (frozen,) = Path("run/checkpoints/frozen").iterdir()
    assert "codes" in (frozen / "state/_METADATA").read_text()
    assert "buffers" not in Path("run/checkpoints/3/state/_METADATA").read_text()
    jax.tree.map(np.testing.assert_array_equal, open_run("run:2").weights[1], open_run("run:3").weights[1])
    with pytest.raises(UserError, match=r"precision.frozen was .*mxfp8.* and is now .*nvfp4"):
        run("run", "run.steps=4", "precision.frozen=nvfp4")
    with pytest.raises(UserError, match="would round them away"):
        export("run", Path("packed"), "float32", "fp8")
    export("run:2", Path("adapter"), "bfloat16", adapter=True)
    assert read(Path("adapter"), "adapter_config.json")["target_modules"][:2] == ["down_proj", "gate_proj"]

    for data in frozen.glob("state/ocdbt.process_0/d/*"):
        data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(UserError, match=rf"frozen/{frozen.name} is damaged"):
        open_run("run")
    with pytest.raises(UserError, match=r"no checkpoint in .* is sound"):
        run("run", "run.steps=4")
    # Starting over writes the same base again, which also mends the old checkpoints.
    kept = [shutil.move(f"run/checkpoints/{step}", f"kept-{step}") for step in (2, 3)]
    run("run", "checkpoint.keep=1")
    shutil.move(kept[0], "run/checkpoints/2")
    assert open_run("run:2").step == 2


@exhaustive
def test_several_processes_write_the_base_that_one_does(here):
    command = [*NYBBLE, "launch", "-n", "2", "tiny.yaml", *RUN, "mesh.data=null", "mesh.fsdp=2", "run.dir=two"]
    status, output = finish([*command, "data.valid=null", "run.steps=1"], Path.cwd(), 2)
    assert status == 0, output
    one, two = ([each.name for each in Path(run, "checkpoints/frozen").iterdir()] for run in ("run", "two"))
    assert one == two and open_run("two").step == 1


@exhaustive
def test_a_run_in_a_bucket_resumes_on_its_base(here):
    for steps in (2, 3):
        run("gs://bucket/run", f"run.steps={steps}", "optimizer.schedule=constant")
    run("unbroken", "optimizer.schedule=constant")
    jax.tree.map(np.testing.assert_array_equal, open_run("gs://bucket/run").weights, open_run("unbroken").weights)


@exhaustive
def test_a_model_keeps_its_loss_through_an_export_and_through_each_kind_of_stage(here):
    def loss_after(folder, parent, *settings):
        """Of a stage that learns nothing."""
        stage = ["run.steps=1", f"model.init_from={parent}", "optimizer.lr=1e-20", *settings]
        run(folder, *stage)
        return rows_of(Path(folder))[-1]["valid_loss"]

    loss = rows_of(Path("run"))[-1]["valid_loss"]
    export("run", Path("merged"), "float32")
    text = [f"data.{key}={value}" for key, value in (("valid", "valid.jsonl"), ("cache_dir", "cache"))]
    shape = open_run("run").config.data.model_dump(include={"seq_len", "batch_size"})
    whole = evaluate("run", text)
    assert evaluate("merged", [*text, f"data={shape}", "model.dtype=float32"]) == pytest.approx(whole, rel=1e-5)
    assert loss_after("same", "run", "optimizer.keep_state=true") == pytest.approx(loss, rel=1e-6)
    assert loss_after("wider", "run", "precision.frozen=bf16") == pytest.approx(loss, rel=1e-6)
    assert loss_after("whole", "run", "lora.rank=0") == pytest.approx(loss, rel=1e-6)
    assert loss_after("again", "whole", "precision.frozen=bf16") == pytest.approx(loss, rel=1e-6)
    assert loss_after("rounded", "whole") == pytest.approx(loss, rel=1e-2)
    with pytest.raises(UserError, match="would round them away"):
        loss_after("other", "run", "lora.rank=4")
