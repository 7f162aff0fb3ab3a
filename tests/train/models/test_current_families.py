"""The families whose blocks differ from Llama's, on meshes, in recipes, under LoRA and beside the fused kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from exports import configure
from flax import nnx
from helpers import assert_trees_close, both_passes, normal
from meshes import mesh

from nybble.framework.activations import ClampedSwiglu
from nybble.framework.recipes import RECIPES
from nybble.layers import MoE
from nybble.parallel.matmul import passes
from nybble.train.errors import UserError
from nybble.train.models.building import abstract_model

exhaustive = pytest.mark.exhaustive
ALTERNATING = "model.window=5 model.options.layer_types=[sliding_attention,full_attention]"
MODELS = {
    "smollm3": "model.architecture=smollm3 model.options.rope_layers=[true,false]",
    "olmo3": f"model.architecture=olmo3 {ALTERNATING}",
    "gemma3": f"model.architecture=gemma3 {ALTERNATING} model.tie_embeddings=true model.options.query_scalar=5",
    "glm": "model.rotary_fraction=0.5 model.qkv_bias=true model.moe.experts=4 model.moe.score=sigmoid",
    "gpt_oss": "model.architecture=gpt_oss model.window=5 model.moe.experts=4 model.options.swiglu_limit=1",
}


@functools.cache
def gradients(model, layout=""):
    """Every parameter is first moved from its initial value, since a bias of zero would hide where it is added."""
    built, state, batch = meshes.on_mesh(model, layout)
    random = np.random.default_rng(0)

    def moved(x):
        return jax.device_put(np.asarray(x) + random.normal(0, 0.1, x.shape).astype(x.dtype), x.sharding)

    return jax.device_get(built.gradients(state._replace(parameters=jax.tree.map(moved, state.parameters)), batch))


def cases():
    for family, settings in MODELS.items():
        expert = 2 if "experts" in settings else 1
        yield family, "", f"{mesh(tensor=2, context=2)} mesh.context_method=ulysses"
        yield family, "", mesh(pipeline=2, fsdp=2, expert=expert)
        yield family, "model.layers=4", f"{mesh(data=2)} model.scan=true model.remat=full"
        yield family, "lora.rank=2", mesh(fsdp=2, tensor=2, expert=expert)
    yield "gpt_oss", "model.layers=1", mesh(fsdp=2, tensor=2, expert=2, expert_tensor=2)
    yield "smollm3", "", mesh(context=2)
    yield "gemma3", "model.options.logit_cap=1", mesh(tensor=2, pipeline=2)


@exhaustive
@pytest.mark.parametrize(("family", "more", "layout"), list(cases()))
def test_a_mesh_gives_the_gradients_of_one_device(family, more, layout):
    model = f"{MODELS[family]} {more}"
    assert_trees_close(gradients(model, layout), gradients(model), 2e-5)


@exhaustive
@pytest.mark.parametrize(
    ("family", "more", "layout"),
    [
        ("gpt_oss", "", mesh(data=2, expert=2)),
        ("gpt_oss", "lora.rank=4", mesh(fsdp=2, expert=2)),
        ("gpt_oss", "model.ffn=128", mesh(data=2, expert_tensor=2)),
        ("gemma3", "model.ffn=384", mesh(fsdp=2, tensor=2)),
    ],
)
def test_the_fused_activations_and_biases_give_a_mesh_the_gradients_of_one_device(family, more, layout):
    """Each device has an odd multiple of 64 features. Its sums round otherwise, which moves some codes."""
    sizes = "model.layers=1 model.width=64 model.ffn=192 model.dtype=bfloat16 data.batch_size=4 model.moe.top_k=4"
    sizes = sizes if family == "gpt_oss" else sizes.removesuffix(" model.moe.top_k=4")
    model = f"{MODELS[family]} {sizes} precision.recipe=mxfp8 precision.backend=reference_folded {more}"
    assert_trees_close(gradients(model, layout), gradients(model), 0.1 if "tensor=" in layout else 0.06)


@exhaustive
@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        (f"{MODELS['gpt_oss']} model.moe.top_k=4", "fp8_per_token"),
        (MODELS["gemma3"], "fp8"),
        ("model.architecture=qwen3_5 model.options.layer_types=[full_attention]", "fp8"),
    ],
    ids=["a row-parallel bias", "GeGLU", "the output gate"],
)
def test_epilogues_under_tensor_parallelism_give_the_gradients_of_one_device(model, recipe, monkeypatch):
    """The row-parallel matmuls are cut into pieces, each with its part of the bias."""
    monkeypatch.setattr(passes, "PIECE_COLUMNS", 8)
    model += f" model.layers=1 precision.recipe={recipe}"
    assert_trees_close(gradients(model, mesh(fsdp=2, tensor=2)), gradients(model), 1e-2)


@exhaustive
def test_the_experts_biases_serve_every_round_when_all_tokens_choose_one_expert():
    def of(layout):
        model = f"{MODELS['gpt_oss']} model.layers=1 data.seq_len=128 model.moe.top_k=1 model.moe.normalize=false"
        built, state, batch = meshes.on_mesh(model, layout)
        mlp = state.parameters["blocks"][0]["mlp"]
        mlp["logit_bias"] = jax.device_put(np.float32([0, 0, 4, 0]), mlp["logit_bias"].sharding)
        mlp["up"]["bias"] = jax.device_put(normal(4, 64), mlp["up"]["bias"].sharding)
        return jax.device_get(built.gradients(state, batch))

    assert_trees_close(of(mesh(data=4, expert=4)), of(""), 2e-5)


@exhaustive
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_experts_with_biases_take_sharded_tokens_outside_the_trainer(axis_type):
    layer = MoE(32, 16, experts=4, top_k=2, use_bias=True, activation=ClampedSwiglu(), rngs=nnx.Rngs(0))
    layer.up.bias[...], layer.down.bias[...] = normal(4, 32), normal(4, 32, seed=1)
    graph, state = nnx.split(layer)
    run, dy, x = both_passes(lambda state, x: nnx.merge(graph, state)(x)), normal(2, 8, 32), normal(2, 8, 32, seed=2)
    expected = run(dy, state, x)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,))):
        dy, x = jax.device_put((dy, x), jax.P("data"))
        actual = run(dy, jax.device_put(state, jax.P()), x)
    assert_trees_close(actual, expected, 1e-5)


@exhaustive
@pytest.mark.parametrize("family", ["olmo3", "gemma3", "gpt_oss"])
def test_mxfp8_gives_nearly_the_unquantised_gradients(family):
    model = f"{MODELS[family]} model.layers=1 model.width=64 model.ffn=64"
    model += " model.moe.top_k=4 model.options.swiglu_limit=7" * (family == "gpt_oss")  # Rounding then flips no choice.
    quantised, plain = gradients(f"{model} precision.recipe=mxfp8"), gradients(model)
    assert_trees_close(quantised, plain, 0.2)
    assert_trees_close(*jax.tree.map(np.linalg.norm, (quantised, plain)), 0.1)


@exhaustive
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "nvfp4_ngpt"])
def test_experts_with_biases_follow_their_definition_in_every_recipe(recipe):
    activation = ClampedSwiglu(limit=3)
    layer = MoE(128, 128, experts=2, top_k=2, use_bias=True, activation=activation, recipe=recipe, rngs=nnx.Rngs(0))
    for seed, bias in enumerate((layer.logit_bias, layer.up.bias, layer.down.bias)):
        bias[...] = normal(*bias.shape, seed=seed)
    graph, state = nnx.split(layer)

    def defined(state, x):
        own = nnx.merge(graph, state)
        hidden = activation(jnp.einsum("bsi,eio->bseo", x, own.up.matrix(x.dtype)) + own.up.bias[...])
        outputs = jnp.einsum("bsei,eio->bseo", hidden, own.down.kernel[...]) + own.down.bias[...]
        return jnp.einsum("bse,bseo->bso", jax.nn.softmax(x @ own.router[...] + own.logit_bias[...]), outputs)

    # All tokens share a part of the cotangent, so that the biases' gradients are no sums that cancel.
    arguments = normal(1, 200, 128, seed=5) + normal(128, seed=7), state, normal(1, 200, 128, seed=6)
    actual = both_passes(lambda state, x: nnx.merge(graph, state)(x, jax.random.key(0)))(*arguments)
    expected, bits = (
        both_passes(defined)(*arguments),
        min((each.format.element.bits for each in RECIPES[recipe].quantizers), default=32),
    )
    assert_trees_close(actual, expected, {32: 1e-5, 8: 0.2, 4: 0.55}[bits])
    assert_trees_close(*jax.tree.map(np.linalg.norm, (actual, expected)), {32: 1e-5, 8: 0.05, 4: 0.2}[bits])


@pytest.mark.usefixtures("traced_for_hopper")
@pytest.mark.parametrize(
    ("family", "block", "absent"),
    [
        ("gemma3", 0, ["gemm_swiglu ", "gemm_residual"]),
        pytest.param("smollm3", 1, ["rope", "rotary"], marks=exhaustive),
        pytest.param("olmo3", 0, ["rope", "gemm_residual"], marks=exhaustive),
    ],
)
def test_no_fused_kernel_stands_in_for_other_mathematics(family, block, absent):
    def kernels(settings, block):
        sizes = "model.width=128", "model.ffn=128", "model.heads=2", "precision.recipe=mxfp8"
        graph, state = nnx.split(abstract_model(configure(*sizes, *settings.split()), 256).blocks[block])
        x = jax.ShapeDtypeStruct((1, 128, 128), jnp.bfloat16)
        traced = jax.make_jaxpr(both_passes(lambda state, x: nnx.merge(graph, state)(x)))(x, state, x)
        return " ".join(set(re.findall(r"nybble_\w+", str(traced)))) + " "

    usual, own = kernels("", 0), kernels(MODELS[family], block)
    assert all(name in usual and name not in own for name in absent) and "gemm" in own


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.architecture=gemma3", "needs a model.window"),
        ("model.architecture=smollm3 model.window=4", "layer_types has none"),
        ("model.architecture=gpt_oss model.window=4", "set model.moe.experts"),
        (f"{MODELS['gemma3']} sparsity.target=0.5", "cannot take another activation"),
        ("model.head_dim=8 model.rotary_fraction=0.4", "must take an even part"),
    ],
)
def test_what_a_family_cannot_build_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        abstract_model(configure(*settings.split()), 256)
