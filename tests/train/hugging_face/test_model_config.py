"""An export's config.json keeps what training did not change, and holds nothing stale."""

import json
import math

import pytest
from exports import DEEPSEEK, SMALL, configure

from nybble.train.errors import UserError
from nybble.train.hugging_face.model_config import config_of, vllm_differences
from nybble.train.hugging_face.settings import settings_of
from nybble.train.models.families.deepseek_v3 import ROUTING as DEEPSEEK_ROUTING
from nybble.train.models.registry import MODEL_TYPES

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
V3 = {"model_type": "deepseek_v3", "num_key_value_heads": 128, "max_position_embeddings": 163840} | DEEPSEEK_ROUTING


@pytest.fixture
def exported(tmp_path):
    """The keys that differ after a fine-tune of a model with this config. One that has gone is `...`."""

    def changes(source, *settings):
        source = {"architectures": [MODEL_TYPES[source["model_type"]].class_name]} | source
        (tmp_path / "config.json").write_text(json.dumps(source))
        config = configure(f"model.init_from={tmp_path}", *settings)
        theirs = config_of(config, config.model.vocab_size, source)
        return {key: theirs.get(key, ...) for key in source | theirs if theirs.get(key, ...) != source.get(key, ...)}

    return changes


@pytest.mark.parametrize(
    "source",
    [
        {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2}, "our_own": {"a": [1]}},
        {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 500}, "pretraining_tp": 2},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": False, "rope_scaling": YARN},
        {"model_type": "qwen3", "layer_types": ["full_attention"] * 32},
        {"model_type": "mixtral", "router_aux_loss_coef": 0.02},
        {"model_type": "qwen3_moe", "num_local_experts": 16, "mlp_only_layers": [0]},
        V3 | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        V3 | {"rms_norm_eps": 1e-5, "q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_interleave": False},
    ],
)
def test_a_fine_tune_changes_no_key(exported, source):
    assert exported(source) == {}


def test_what_training_changed_is_written_in_the_sources_spelling(exported):
    old = {"model_type": "llama", "rope_theta": 500, "max_position_embeddings": 512}
    new = {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 500}}
    assert exported(old, "data.seq_len=1024") == {"max_position_embeddings": 1024}
    assert exported(new, "model.rope_base=900") == {"rope_parameters": {"rope_type": "default", "rope_theta": 900}}
    changes = exported(old, "model.rope_scaling={kind: yarn, factor: 4, original_length: 512}")
    assert (changes["max_position_embeddings"], changes["rope_scaling"]["factor"]) == (2048, 4)

    scaled = {"model_type": "qwen3", "rope_scaling": YARN, "max_position_embeddings": 163840}
    changes = exported(scaled, "model.rope_scaling={kind: none, factor: 1, magnitude: 1}")
    assert changes == {"rope_scaling": None, "rope_theta": 1e4, "max_position_embeddings": 4096}
    # This YaRN takes its original length from the key that a longer sequence raises.
    changes = exported(old | {"rope_scaling": {"type": "yarn", "factor": 4}}, "data.seq_len=1024")
    assert changes["rope_scaling"]["original_max_position_embeddings"] == 512

    assert exported({"model_type": "qwen3_moe"}, "model.moe.top_k=4") == {"num_experts_per_tok": 4}
    changes = exported(old, "model.window=64")
    assert (changes["model_type"], changes["sliding_window"], changes["num_key_value_heads"]) == ("mistral", 64, 32)


def vllm_sizes(rope):
    """What vLLM multiplies DeepSeek's rotary parts by, and what it multiplies all of attention's logits by."""
    rotary, whole = (1 + 0.1 * rope[key] * math.log(rope["factor"]) for key in ("mscale", "mscale_all_dim"))
    return rotary / whole, 1 if rope.get("attention_factor") == 1 else whole**2


@pytest.mark.parametrize(("magnitude", "growth"), [(1, 1), (1.2, 1), (1, 1.874), (0.5, 4)])
def test_vllm_and_transformers_read_deepseeks_yarn_alike(magnitude, growth):
    scaling = f"model.rope_scaling={{kind: yarn, factor: 40, magnitude: {magnitude}}}"
    theirs = config_of(configure(*SMALL, *DEEPSEEK, scaling, f"model.latent.scale={growth / 24**0.5}"), 256)
    assert vllm_sizes(theirs["rope_scaling"]) == pytest.approx((magnitude, growth))
    assert settings_of(theirs)["model.rope_scaling.magnitude"] == pytest.approx(magnitude)
    assert (theirs["topk_method"], theirs["scoring_func"], theirs["hidden_act"]) == ("noaux_tc", "sigmoid", "silu")


def test_a_deepseek_that_vllm_would_misread_is_put_right(exported):
    rope = YARN | {"attention_factor": 1.0, "mscale_all_dim": 1.0}
    changes = exported({"model_type": "deepseek_v3", "rope_scaling": rope})
    assert vllm_sizes(changes["rope_scaling"]) == pytest.approx((1, 1.874), abs=1e-3)
    assert changes.items() >= DEEPSEEK_ROUTING.items()
    assert "latent norms" in vllm_differences(V3 | {"rms_norm_eps": 1e-5})[0] and not vllm_differences(V3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.sinks=true"], "lacks model.sinks"),
        (["model.architecture=ngpt"], "lacks model.architecture"),
        (["model.soft_cap=5"], "lacks model.soft_cap"),
        (["model.moe={experts: 4, shared_experts: 1}"], "lacks model.moe.shared_experts"),
        (["model.moe={experts: 4, bias: true}"], "has no router bias"),
        ([*DEEPSEEK, "model.norm_epsilon=1e-5"], "lacks model.latent.epsilon"),
    ],
)
def test_what_transformers_cannot_express_is_not_exported(settings, message):
    with pytest.raises(UserError, match=message):
        config_of(configure(*SMALL, *settings), 256)
