"""Qwen3-Next and Qwen3.5. `test_transformers.py` compares them with transformers, as it does every family."""

import jax.numpy as jnp
import numpy as np
import pytest
from exports import WIDE, configure, edit, random_model, read, write
from flax import nnx
from helpers import assert_trees_close, relative_error
from meshes import assert_equals_one_device, mesh, program
from rotation import variations
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers_peer import IDS

import nybble
from nybble.layers.linear import linear_layers
from nybble.train.errors import UserError
from nybble.train.hugging_face.model_config import config_of
from nybble.train.hugging_face.settings import settings_of
from nybble.train.models.building import abstract_model
from nybble.train.post_training.smoothing import readers_of_norms

_SIZES = {"heads": 8, "key_heads": 4, "key_dim": 8, "value_dim": 4}
HYBRID = "model.architecture=qwen3_next model.rotary_fraction=0.5 "
HYBRID += "model.options.layer_types=[linear_attention,full_attention] "
HYBRID += " ".join(f"model.options.linear_{name}={size}" for name, size in _SIZES.items())
QWEN3_5, EXPERTS = "model.architecture=qwen3_5", "model.moe.experts=4"


def hybrid(*settings):
    return configure(*WIDE, *HYBRID.split(), "model.layers=2", *settings)


@nnx.jit
def logits(model):
    return model(IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("model.layers=1", mesh(context=2, tensor=2)),
        *variations(
            ("", mesh(context=4)),
            ("", mesh(context=2, fsdp=2, context_method="ulysses")),
            (f"{EXPERTS} model.options.shared_ffn=16", mesh(fsdp=2, tensor=2, expert=2, expert_tensor=2)),
            ("model.layers=3", mesh(pipeline=2, context=2)),
            ("model.layers=4", f"{mesh(fsdp=2, microbatches=2)} model.scan=true model.remat=attention"),
        ),
    ],
)
def test_a_mesh_gives_one_devices_gradients(model, layout):
    assert_equals_one_device(f"{HYBRID} {model}", layout, 2e-5)


def test_a_mesh_must_divide_the_key_heads():
    with pytest.raises(UserError, match="the key heads of Gated DeltaNet, 2, among 4 devices"):
        program(HYBRID, "model.options.linear_key_heads=2", mesh(context=2, tensor=2))


@pytest.mark.parametrize(
    ("settings", "model_type"),
    [
        ([], "qwen3_next"),
        ([EXPERTS, "model.moe.every=2"], "qwen3_next"),
        ([QWEN3_5], "qwen3_5_text"),
        ([QWEN3_5, EXPERTS, "model.options.shared_ffn=24"], "qwen3_5_moe_text"),
    ],
)
def test_a_new_model_is_exported_as_its_architecture(settings, model_type):
    theirs = config_of(hybrid("model.layers=3", *settings), 256)
    assert theirs["model_type"] == model_type
    assert theirs["layer_types"] == ["linear_attention", "full_attention", "linear_attention"]


@pytest.mark.parametrize("setting", ["model.moe.dense_layers=1", "model.moe.normalize=false", "model.window=4"])
def test_what_transformers_lacks_is_not_exported(setting):
    with pytest.raises(UserError, match=f"lacks .*{setting.partition('=')[0]}"):
        config_of(hybrid(QWEN3_5, EXPERTS, setting), 256)


def test_the_older_spelling_of_the_layers_kinds():
    options = settings_of({"model_type": "qwen3_next", "full_attention_interval": 3})["model.options"]
    assert options["layer_types"] == ["linear_attention", "linear_attention", "full_attention"]
    with pytest.raises(UserError, match="full_attention_interval must be positive"):
        settings_of({"model_type": "qwen3_next", "full_attention_interval": 0})


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [
        ("[o_proj]", {"blocks/1/attention/out": (0,)}),
        ("[out_proj, in_proj_z]", {"blocks/0/attention/out": (0,), "blocks/0/attention/qkvz": (1,)}),
    ],
)
def test_pefts_names_choose_pefts_layers(targets, adapted):
    layers = linear_layers(abstract_model(hybrid(QWEN3_5, "lora.rank=2", f"lora.targets={targets}"), 256))
    assert {name: layer.adapter.parts for name, layer in layers.items() if layer.adapter} == adapted


@pytest.mark.exhaustive
def test_smoothing_knows_every_reader_of_a_norm():
    model = random_model(hybrid(EXPERTS))
    expected, factors = logits(model), np.linspace(0.5, 2, 32, dtype=np.float32)
    for block in model.blocks:
        variables = dict(nnx.to_flat_state(nnx.state(block)))
        readers = readers_of_norms(block)
        assert len(readers) == 2
        for gain, matrices in readers.items():
            variables[gain].set_value(variables[gain][...] / factors)
            for matrix in map(variables.get, matrices):
                after = matrix.ndim - 1 - matrix.shape.index(32)
                matrix.set_value(matrix[...] * factors.reshape(-1, *[1] * after))
    assert relative_error(logits(model), expected) < 1e-5


@pytest.mark.exhaustive
def test_a_multimodal_checkpoint_with_stacked_experts_is_read(tmp_path):
    model = random_model(config := hybrid(QWEN3_5, EXPERTS))
    folder = write(tmp_path / "model", config, model)
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": np.zeros(1, np.float32)}
    for experts in (f"model.layers.{index}.mlp.experts" for index in range(2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{n}.{name}_proj.weight") for n in range(4)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], 1), f"{experts}.down_proj": down}
    renamed = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    edit(folder, without=(text := read(folder)), model_type="qwen3_5_moe", text_config=text)
    with pytest.warns(UserWarning, match=r"mtp\.\* are left out"):
        loaded = nybble.from_pretrained(folder, dtype=jnp.float32)
    assert_trees_close(*(nnx.to_pure_dict(nnx.state(each)) for each in (loaded, model)), 1e-7)


@pytest.mark.exhaustive
def test_a_quantised_export_ignores_the_matrices_that_it_does_not_pack(tmp_path):
    folder = write(tmp_path / "model", hybrid(QWEN3_5, EXPERTS), scheme="fp8")
    with safe_open(folder / "model.safetensors", "numpy") as file:
        tensors = {name: len(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    ignored = read(folder)["quantization_config"]["ignore"]
    linear = {name.removesuffix(".weight") for name, rank in tensors.items() if rank == 2 and name.endswith(".weight")}
    assert set(ignored) == {name for name in linear if f"{name}.weight_scale" not in tensors} - {"model.embed_tokens"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [
        mesh(context=2, tensor=2),
        mesh(pipeline=2, tensor=2),
        f"{mesh(fsdp=2, microbatches=2)} model.layers=4 model.scan=true model.remat=attention",
    ],
)
def test_a_step_on_hopper_uses_the_kernels(traced_for_hopper, layout):
    sizes = "model.options.linear_key_dim=64 model.options.linear_value_dim=64 model.dtype=bfloat16"
    step = program(HYBRID, sizes, layout)
    assert step.backends["delta rule"] == "hopper (native)"
    traced = str(step.trace().jaxpr)
    assert all(f"nybble_{name}" in traced for name in ("delta_rule_backward_qk", "convolution_backward", "gated_norm"))
