"""Reading a pretrained model: nothing that would change its logits is left out in silence."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from exports import DEEPSEEK, SMALL, configure, edit, read, write
from flax import nnx
from safetensors.numpy import load_file, save_file

import nybble
from nybble.train.config import load_config
from nybble.train.errors import UserError
from nybble.train.hugging_face import files
from nybble.train.hugging_face.loading import load_weights
from nybble.train.hugging_face.settings import settings_of
from nybble.train.models.building import abstract_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ROUTER_BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"


def change_tensors(folder, changes):
    """A tensor of None is removed."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


@pytest.mark.exhaustive
@pytest.mark.long  # It downloads the model, which CI must not depend on.
def test_smollm2_gives_the_published_losses(reference_data):
    golden = json.loads((reference_data / "golden/smollm2_loss.json").read_text())
    model = nybble.from_pretrained(golden["model"], dtype=jnp.float32, scan=True)
    for window in golden["windows"]:
        ids = np.array(window["token_ids"])
        out = nnx.jit(nybble.layers.Transformer.__call__)(model, ids[None])[0]
        assert -np.mean(nnx.log_softmax(out)[np.arange(511), ids[1:]]) == pytest.approx(window["loss"], abs=1e-3)
        np.testing.assert_allclose(out[-1, np.array(window["last_top5_ids"])], window["last_top5_logits"], atol=1e-3)


def test_a_models_settings_beat_a_base_and_yield_to_their_own_source(pretrained):
    config = load_config("quickstart_moe", ["model.rope_base=77", f"model.init_from={pretrained}"])
    assert (config.model.width, config.model.moe.experts, config.model.qkv_bias) == (16, 0, True)
    assert (config.model.rope_base, config.model.dtype, config.data.tokenizer) == (77, "float32", str(pretrained))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not implemented"),
        ({"architectures": ["Qwen2ForTokenClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not implemented"),
        ({"is_causal": False}, "is_causal"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["chunked_attention"]}, "layer_types with chunked_attention"),
        ({"model_type": "llama", "architectures": None, "sliding_window": 4}, "sliding_window = 4"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"rope_parameters": {"rope_theta": 5}, "rope_scaling": {"type": "linear", "factor": 2}}, "only one of"),
        ({"rope_scaling": "yarn"}, "wrong type"),
        ({"hidden_size": "wide"}, "width"),
        ({"num_hidden_layers": 2}, "lacks 12 of this model's tensors"),
        ({"model_type": "llama", "architectures": None}, "no place for 3 tensors .* such as .*k_proj.bias"),
        ({"intermediate_size": 9}, r"is \[(8, 16|16, 8)\], and this model needs"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs .* model.tie_embeddings=false"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(pretrained, changes, message):
    edit(pretrained, **changes)
    with pytest.raises((UserError, ValueError), match=message):
        nybble.from_pretrained(pretrained)


YARN = {"type": "yarn", "factor": 4}


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "window", None),
        ({"model_type": "mistral", "layer_types": ["sliding_attention"]}, "window", 4096),
        ({"model_type": "mixtral", "num_experts": 3}, "moe.experts", 3),
        ({"model_type": "qwen3_moe", "num_local_experts": 3}, "moe.experts", 3),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 3}, "moe.experts", 0),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_type": "default"}}, "rope_scaling.kind", "yarn"),
        ({"rope_scaling": YARN | {"beta_fast": None}}, "rope_scaling.fast_turns", 32),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 64}, "rope_scaling.original_length", 64),
        ({"rope_scaling": YARN | {"factor": None, "original_max_position_embeddings": 256}}, "rope_scaling.factor", 8),
    ],
)
def test_settings_are_read_as_transformers_reads_them(config, key, value):
    assert settings_of({"model_type": "llama"} | config)[f"model.{key}"] == value


def test_a_tied_matrix_may_be_stored_under_either_name_or_both(pretrained):
    edit(pretrained, tie_word_embeddings=True)
    head = load_file(pretrained / "model.safetensors")[HEAD]
    np.testing.assert_array_equal(nybble.from_pretrained(pretrained, tie_embeddings=False).head.kernel[...].T, head)
    for changes in {EMBEDDING: head}, {EMBEDDING: None}, {EMBEDDING: head, HEAD: None}:
        change_tensors(pretrained, changes)
        np.testing.assert_array_equal(nybble.from_pretrained(pretrained).embedding[...], head)


def test_stored_frequencies_must_be_those_of_the_config(pretrained):
    name, powers = "model.layers.0.self_attn.rotary_emb.inv_freq", -np.arange(4) / 4
    change_tensors(pretrained, {name: (1e4**powers).astype(jnp.bfloat16)})
    nybble.from_pretrained(pretrained, rope_base=77)
    change_tensors(pretrained, {name: (2e4**powers).astype(np.float32)})
    with pytest.raises(UserError, match="inv_freq holds other frequencies"):
        nybble.from_pretrained(pretrained)


def test_a_pretrained_router_bias_is_kept_and_frozen_at_a_rate_of_zero(tmp_path):
    source = write(tmp_path / "source", configure(*SMALL, *DEEPSEEK))
    config = configure(f"model.init_from={source}", "model.moe.bias_rate=0")
    graph, state = nnx.split(model := abstract_model(config, 256))
    model = nnx.merge(graph, load_weights(str(source), model, nnx.to_pure_dict(state)))
    model.blocks[0].mlp.update_bias(jnp.arange(4))
    before, after = (load_file(each / "model.safetensors") for each in (source, write(tmp_path / "out", config, model)))
    assert before[ROUTER_BIAS].all()
    np.testing.assert_array_equal(after[ROUTER_BIAS], before[ROUTER_BIAS])
    with pytest.raises(UserError, match=r"no place for .*e_score_correction_bias"):
        nybble.from_pretrained(source, moe={"experts": 4, "top_k": 2, "ffn": 16, "shared_experts": 1})
    change_tensors(source, {ROUTER_BIAS: None})
    with pytest.raises(UserError, match=r"lacks 1 .*e_score_correction_bias"):
        nybble.from_pretrained(source)


def test_an_export_does_not_claim_the_prediction_layers_that_were_left_out(tmp_path):
    source = write(tmp_path / "source", configure(*SMALL, *DEEPSEEK))
    change_tensors(source, {"model.layers.1.eh_proj.weight": np.ones((16, 32), np.float32)})
    with pytest.raises(UserError, match=r"no place for .*eh_proj"):
        nybble.from_pretrained(source)
    edit(source, num_nextn_predict_layers=1)
    with pytest.warns(UserWarning, match="left out"):
        nybble.from_pretrained(source)
    assert read(write(tmp_path / "out", configure(f"model.init_from={source}")))["num_nextn_predict_layers"] == 0


def test_only_whole_safetensors_in_the_models_own_folder_are_read(pretrained):
    weights, index = pretrained / "model.safetensors", pretrained / "model.safetensors.index.json"
    files.write_json(index, {"weight_map": {HEAD: "../model.safetensors"}})
    with pytest.raises(UserError, match="in its own folder"):
        nybble.from_pretrained(pretrained)
    index.unlink()
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"cannot read .*model\.safetensors"):
        nybble.from_pretrained(pretrained)
    weights.rename(pretrained / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors only"):
        nybble.from_pretrained(pretrained)
