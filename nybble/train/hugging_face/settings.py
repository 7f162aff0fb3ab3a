"""Reads a model's `config.json` as transformers does, into our dotted config keys. What we lack is refused by name."""

import dataclasses
import math
from typing import Any

from nybble.train.errors import UserError

type Json = dict[str, Any]
type Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type` of transformers."""

    architecture: str
    names: dict[str, str]
    """The name in `config.json` of each of our keys in the `model` section."""
    defaults: Json
    """What the family's configuration class takes for a name that the file leaves out, unless that is null."""
    implied: Settings = dataclasses.field(default_factory=dict)
    """Our settings that hold for every model of the family."""
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    """Other spellings that transformers takes, and the name that each stands for."""


_NAMES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "norm_epsilon": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_GROUPED_HEADS = _NAMES | {"kv_heads": "num_key_value_heads", "head_dim": "head_dim"}
_WINDOWED = _GROUPED_HEADS | {"window": "sliding_window"}
_NARROW_EXPERTS = {
    "moe.top_k": "num_experts_per_tok",
    "moe.ffn": "moe_intermediate_size",
    "moe.normalize": "norm_topk_prob",
}
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "max_position_embeddings": 2048,
    "rope_theta": 1e4,
}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _GROUPED_HEADS, _LLAMA),
    "mistral": Family("MistralForCausalLM", _WINDOWED, _MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", _GROUPED_HEADS, _QWEN, {"qkv_bias": True}),
    "qwen3": Family("Qwen3ForCausalLM", _GROUPED_HEADS, _QWEN | {"head_dim": 128}, {"qk_norm": True}),
    "mixtral": Family(
        "MixtralForCausalLM",
        _WINDOWED | {"moe.top_k": "num_experts_per_tok", "moe.experts": "num_local_experts"},
        _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2, "num_local_experts": 8},
        aliases={"num_experts": "num_local_experts"},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _GROUPED_HEADS | _NARROW_EXPERTS | {"moe.experts": "num_experts", "moe.every": "decoder_sparse_step"},
        _QWEN
        | {
            "hidden_size": 2048,
            "num_hidden_layers": 24,
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "num_experts": 128,
            "decoder_sparse_step": 1,
        },
        {"qk_norm": True},
        {"num_local_experts": "num_experts"},
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _NAMES
        | _NARROW_EXPERTS
        | {
            "head_dim": "qk_nope_head_dim",
            "latent.kv_rank": "kv_lora_rank",
            "latent.q_rank": "q_lora_rank",
            "latent.rope_dim": "qk_rope_head_dim",
            "latent.value_dim": "v_head_dim",
            "moe.experts": "n_routed_experts",
            "moe.shared_experts": "n_shared_experts",
            "moe.dense_layers": "first_k_dense_replace",
            "moe.scale": "routed_scaling_factor",
            "moe.groups": "n_group",
            "moe.top_groups": "topk_group",
        },
        _LLAMA
        | {
            "vocab_size": 129280,
            "hidden_size": 7168,
            "num_hidden_layers": 61,
            "num_attention_heads": 128,
            "intermediate_size": 18432,
            "max_position_embeddings": 4096,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 2048,
            "norm_topk_prob": True,
            "qk_nope_head_dim": 128,
            "kv_lora_rank": 512,
            "q_lora_rank": 1536,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "n_routed_experts": 256,
            "n_shared_experts": 1,
            "first_k_dense_replace": 3,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
            "num_nextn_predict_layers": 1,
        },
        {"moe.score": "sigmoid", "moe.group_best": 2, "moe.bias": True, "moe.bias_rate": 1e-3},
        {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    ),
}
DEEPSEEK_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
"""transformers routes this way whatever the file says. vLLM does so only if the file has these keys."""
_ONLY = DEEPSEEK_ROUTING | {
    "hidden_act": "silu",
    "is_causal": True,
    "attention_bias": False,
    "attention_dropout": 0,
    "attention_chunk_size": None,
    "mlp_bias": False,
    "router_jitter_noise": 0,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "truncate": True,
    "logit_scale": 1,
    "llama_4_scaling": None,
    "quantization_config": None,
    "per_layer_config": None,
    "rope_interleaved": False,
    "moe_layer_freq": 1,
}
"""Settings that change the result in transformers or vLLM, and the one value of each that we implement."""
TURNS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
"""Their names for `slow_turns` and `fast_turns`, in the kinds of RoPE scaling that have them."""
_LATENT_EPSILON = 1e-6
"""transformers gives the latent norms this, whatever `rms_norm_eps` is."""


def with_defaults(config: Json) -> Json:
    """`config` with the family's default for each name that it lacks, and with aliases resolved."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"model_type {kind!r} is not implemented; nybble reads {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    return family.defaults | config | {name: config[alias] for alias, name in family.aliases.items() if alias in config}


def settings_of(config: Json) -> Settings:
    """The `model` keys that `config.json` sets."""
    full = with_defaults(config)
    family = FAMILIES[kind := full["model_type"]]
    try:
        _refuse(full, _ONLY | {"architectures": [family.architecture]})
        ours = {key: full.get(name) for key, name in family.names.items()} | family.implied
        ours |= _window_of(full) | _rope_of(full)
        if kind == "qwen3_moe" and (dense := sorted(full.get("mlp_only_layers") or [])):
            _refuse(full, {"mlp_only_layers": list(range(len(dense))), "decoder_sparse_step": 1})
            ours["moe.dense_layers"] = len(dense)
        if kind == "deepseek_v3":
            ours |= _deepseek_of(full, ours)
    except KeyError as error:
        raise UserError(f"config.json does not give {error}") from error
    except (TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"config.json has a value of the wrong type: {error}") from error
    return {f"model.{key}": value for key, value in ours.items()}


def rope_parameters(config: Json) -> Json:
    """The mapping that describes RoPE, under either of its names. Of the two, transformers prefers the older."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def prediction_layers(config: Json) -> tuple[str, ...]:
    """The prefixes of the tensors for multi-token prediction, which follow the last block."""
    full = with_defaults(config)
    first, count = full["num_hidden_layers"], full.get("num_nextn_predict_layers") or 0
    return tuple(f"model.layers.{first + index}." for index in range(count))


def yarn_growth(factor: float, weight: float) -> float:
    """YaRN's correction to the size of queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def plain_scale(ours: Settings) -> float:
    """What multiplies the logits of latent attention when RoPE is not scaled."""
    return (ours["head_dim"] + ours["latent.rope_dim"]) ** -0.5


def _refuse(config: Json, only: Json) -> None:
    for name, value in only.items():
        if config.get(name) not in (None, value):
            raise UserError(f"{name} = {config[name]!r} is not implemented" + f", only {value!r}" * (value is not None))


def _window_of(config: Json) -> Settings:
    kind, layer_types = config["model_type"], set(config.get("layer_types") or [])
    if kind == "mistral" and layer_types == {"full_attention"}:
        return {"window": None}
    if layer_types - {"sliding_attention" if kind == "mistral" else "full_attention"}:
        raise UserError(f"layer_types with {' and '.join(sorted(layer_types))} is not implemented for {kind}")
    # These families' masks ignore a window, but transformers' cache and vLLM obey it, so it has no one meaning.
    if kind in ("llama", "deepseek_v3") and 0 < (config.get("sliding_window") or 0) < config["max_position_embeddings"]:
        _refuse(config, {"sliding_window": None})
    return {}


def _rope_of(config: Json) -> Settings:
    rope = rope_parameters(config)
    _refuse(rope, _ONLY | {name: None for name, value in rope.items() if isinstance(value, dict)})
    kind, base = rope.get("rope_type") or rope.get("type") or "default", rope.get("rope_theta") or config["rope_theta"]
    if (unread := (config.get("rope_parameters") or {}).get("rope_theta", base)) != base:
        raise UserError(
            f"rope_parameters has rope_theta = {unread}, but beside rope_scaling transformers takes {base}; "
            "give config.json only one of the two"
        )
    if kind == "default":
        return {"rope_base": base}
    if kind not in ("linear", *TURNS):
        raise UserError(f"rope_type = {kind!r} is not implemented, only linear, llama3 and yarn")
    scaling = {"kind": kind, "factor": rope["factor"]}
    if kind in TURNS:
        name, positions = "original_max_position_embeddings", config["max_position_embeddings"]
        length = config.get(name) or rope.get(name) or positions
        slow, fast = (rope.get(name) or {"beta_slow": 1, "beta_fast": 32}[name] for name in TURNS[kind])
        scaling |= {"original_length": length, "slow_turns": slow, "fast_turns": fast}
    if kind == "yarn":
        factor = scaling["factor"] = rope["factor"] or positions / length
        rotary, whole = rope.get("mscale"), rope.get("mscale_all_dim")
        usual = yarn_growth(factor, rotary) / yarn_growth(factor, whole) if rotary and whole else yarn_growth(factor, 1)
        scaling["magnitude"] = rope.get("attention_factor") or usual
    return {"rope_base": base} | {f"rope_scaling.{key}": value for key, value in scaling.items()}


def _deepseek_of(config: Json, ours: Settings) -> Settings:
    _refuse(config, {"num_key_value_heads": ours["heads"]})
    more: Settings = {"moe.shared_experts": ours["moe.shared_experts"] or 0}
    if ours["moe.dense_layers"] >= ours["layers"]:
        more["moe.experts"] = 0
    if ours["norm_epsilon"] != _LATENT_EPSILON:
        more["latent.epsilon"] = _LATENT_EPSILON
    if (weight := rope_parameters(config).get("mscale_all_dim")) and "rope_scaling.factor" in ours:
        more["latent.scale"] = plain_scale(ours) * yarn_growth(ours["rope_scaling.factor"], weight) ** 2
    return more
