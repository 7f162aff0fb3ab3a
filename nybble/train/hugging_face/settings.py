"""Between a model's `config.json` and our dotted config keys. What either side cannot express is refused by name."""

import math
from typing import Any

from nybble.train.errors import UserError

type Settings = dict[str, Any]

_CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
    "deepseek_v3": "DeepseekV3",
}
_ONLY = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0,
    "mlp_bias": False,
    "router_jitter_noise": 0,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "per_layer_config": None,
    "rope_interleaved": False,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
"""Settings that we have one value of."""

# Our key, theirs, and their default, or ... where it must be given.
_COMMON = [
    ("vocab_size", "vocab_size", ...),
    ("width", "hidden_size", ...),
    ("layers", "num_hidden_layers", ...),
    ("heads", "num_attention_heads", ...),
    ("ffn", "intermediate_size", ...),
    ("norm_epsilon", "rms_norm_eps", ...),
    ("tie_embeddings", "tie_word_embeddings", False),
]
_HEADS = [("kv_heads", "num_key_value_heads", None), ("head_dim", "head_dim", None)]
_TOP_K = "moe.top_k", "num_experts_per_tok", ...
_NARROW = [_TOP_K, ("moe.ffn", "moe_intermediate_size", ...), ("moe.normalize", "norm_topk_prob", ...)]
_RENAMED: dict[str, list[Any]] = {
    "llama": _HEADS,
    "mistral": [*_HEADS, ("window", "sliding_window", 4096)],
    "qwen2": _HEADS,
    "qwen3": _HEADS,
    "mixtral": [*_HEADS, _TOP_K, ("window", "sliding_window", None), ("moe.experts", "num_local_experts", ...)],
    "qwen3_moe": [*_HEADS, *_NARROW, ("moe.experts", "num_experts", ...), ("moe.every", "decoder_sparse_step", 1)],
    "deepseek_v3": [
        *_NARROW,
        ("head_dim", "qk_nope_head_dim", ...),
        ("latent.kv_rank", "kv_lora_rank", ...),
        ("latent.q_rank", "q_lora_rank", ...),
        ("latent.rope_dim", "qk_rope_head_dim", ...),
        ("latent.value_dim", "v_head_dim", ...),
        ("moe.experts", "n_routed_experts", ...),
        ("moe.shared_experts", "n_shared_experts", ...),
        ("moe.dense_layers", "first_k_dense_replace", ...),
        ("moe.scale", "routed_scaling_factor", ...),
        ("moe.groups", "n_group", ...),
        ("moe.top_groups", "topk_group", ...),
    ],
}
_IMPLIED: dict[str, Settings] = {
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
    "qwen3_moe": {"qk_norm": True},
    "deepseek_v3": {"moe.score": "sigmoid", "moe.group_best": 2, "moe.bias_rate": 1e-3},
}
_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}


def settings_of(config: dict[str, Any]) -> Settings:
    """The `model` keys that `config.json` sets."""
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _CLASSES:
        raise UserError(f"model_type {family!r} is not implemented; nybble reads {', '.join(_CLASSES)}")
    config = {"num_experts": config.get("num_local_experts")} | config
    try:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        _refuse(config | rope, _ONLY | {"truncate": True} | ({"rms_norm_eps": 1e-6} if family == "deepseek_v3" else {}))
        _refuse(config, {"architectures": [f"{_CLASSES[family]}ForCausalLM"]})
        if "sliding_attention" in (config.get("layer_types") or []):
            raise UserError("layer_types with sliding_attention is not implemented")
        renamed = _COMMON + _RENAMED[family]
        ours = {key: config[name] if default is ... else config.get(name, default) for key, name, default in renamed}
        ours |= _IMPLIED.get(family, {}) | _rope_of(config, rope)
        if family == "qwen3_moe" and (dense := sorted(config.get("mlp_only_layers") or [])):
            _refuse(config, {"mlp_only_layers": list(range(len(dense))), "decoder_sparse_step": 1})
            ours["moe.dense_layers"] = len(dense)
        if family == "deepseek_v3" and rope.get("mscale_all_dim") and "rope_scaling.factor" in ours:
            ours["latent.scale"] = (
                _plain_scale(ours) * _growth(ours["rope_scaling.factor"], rope["mscale_all_dim"]) ** 2
            )
    except KeyError as error:
        raise UserError(f"config.json does not give {error}") from error
    except (TypeError, AttributeError, ValueError) as error:
        raise UserError(f"config.json has a value of the wrong type: {error}") from error
    return {f"model.{key}": value for key, value in ours.items()}


def config_of(settings: Settings, defaults: Settings) -> dict[str, Any]:
    """`config.json` for a model with these keys, whose architecture's keys are those of `defaults`."""
    ours = _spelt_out(settings)
    family = _family_of(ours)
    config: dict[str, Any] = {"model_type": family, "architectures": [f"{_CLASSES[family]}ForCausalLM"]}
    config |= {name: ours[key] for key, name, _ in _COMMON + _RENAMED[family]} | _rope_config(ours)
    if family == "mixtral":
        config["intermediate_size"] = ours["ffn"] = ours["moe.ffn"]  # It has no dense MLP.
    if family == "qwen3_moe":
        config["mlp_only_layers"] = list(range(ours["moe.dense_layers"]))
    if family == "deepseek_v3":
        config |= {"num_key_value_heads": ours["heads"], "rope_interleave": True}
    back = _spelt_out(defaults | settings_of(config))
    relevant = (key for key in back if f"model.{key}" in defaults and _matters(key, ours))
    if lost := [f"model.{key} = {ours[key]}" for key in relevant if not _is_same(ours[key], back[key])]:
        raise UserError(f"transformers' {_CLASSES[family]}, the nearest model that it has, lacks {' and '.join(lost)}")
    return config


def _refuse(config: dict[str, Any], only: dict[str, Any]) -> None:
    for name, value in only.items():
        if config.get(name) not in (None, value):
            raise UserError(f"{name} = {config[name]!r} is not implemented" + f", only {value!r}" * (value is not None))


def _rope_of(config: dict[str, Any], rope: dict[str, Any]) -> Settings:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    usual_base = 1e6 if config["model_type"] == "mixtral" else 1e4
    base = {"rope_base": rope.get("rope_theta") or config.get("rope_theta") or usual_base}
    if kind == "default":
        return base
    if kind not in ("linear", *_TURNS):
        raise UserError(f"rope_type = {kind!r} is not implemented, only linear, llama3 and yarn")
    scaling = {"kind": kind, "factor": (factor := rope["factor"])}
    if kind in _TURNS:
        slow, fast = (({"beta_slow": 1, "beta_fast": 32} | rope)[name] for name in _TURNS[kind])
        length = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        scaling |= {"original_length": length, "slow_turns": slow, "fast_turns": fast}
    if kind == "yarn":
        weights = rope.get("mscale"), rope.get("mscale_all_dim")
        usual = _growth(factor, weights[0]) / _growth(factor, weights[1]) if all(weights) else _growth(factor, 1)
        scaling["magnitude"] = rope.get("attention_factor") or usual
    return base | {f"rope_scaling.{key}": value for key, value in scaling.items()}


def _rope_config(ours: Settings) -> dict[str, Any]:
    """Under the names that transformers 4 and 5 both read."""
    kind, factor, length = (ours[f"rope_scaling.{key}"] for key in ("kind", "factor", "original_length"))
    rope = {"rope_type": kind, "factor": factor}
    if kind in _TURNS:
        turns = ours["rope_scaling.slow_turns"], ours["rope_scaling.fast_turns"]
        rope |= dict(zip(_TURNS[kind], turns, strict=True), original_max_position_embeddings=length)
    if kind == "yarn":
        rope["attention_factor"] = ours["rope_scaling.magnitude"]
        if ours["latent.kv_rank"] and factor > 1:
            rope["mscale_all_dim"] = 10 * ((ours["latent.scale"] / _plain_scale(ours)) ** 0.5 - 1) / math.log(factor)
    return {"rope_theta": ours["rope_base"], "rope_scaling": None if kind == "none" else rope}


def _growth(factor: float, weight: Any) -> float:
    """YaRN's correction to the size of attention's logits."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _plain_scale(ours: Settings) -> float:
    return (ours["head_dim"] + ours["latent.rope_dim"]) ** -0.5


def _family_of(ours: Settings) -> str:
    if ours["latent.kv_rank"]:
        return "deepseek_v3"
    if ours["moe.experts"]:
        return "qwen3_moe" if ours["qk_norm"] else "mixtral"
    marks = {"qwen3": ours["qk_norm"], "qwen2": ours["qkv_bias"], "mistral": ours["window"], "llama": True}
    return next(family for family, is_marked in marks.items() if is_marked)


def _spelt_out(settings: Settings) -> Settings:
    """Without the section's name, and with what each null stands for."""
    ours = {key.removeprefix("model."): value for key, value in settings.items() if key.startswith("model.")}
    ours["head_dim"] = ours["head_dim"] or (128 if ours["latent.kv_rank"] else ours["width"] // ours["heads"])
    ours["moe.top_groups"] = ours["moe.top_groups"] or 1
    nulls = {
        "kv_heads": ours["heads"],
        "moe.ffn": ours["ffn"],
        "moe.group_best": math.ceil(ours["moe.top_k"] / ours["moe.top_groups"]),
        "latent.scale": _plain_scale(ours),
    }
    return ours | {key: value for key, value in nulls.items() if ours[key] is None}


def _matters(key: str, ours: Settings) -> bool:
    if key == "moe.group_best":
        return ours["moe.top_groups"] < ours["moe.groups"]
    if key.endswith(("_turns", "original_length")):
        return ours["rope_scaling.kind"] in _TURNS
    return bool({"moe": ours["moe.experts"], "latent": ours["latent.kv_rank"]}.get(key.partition(".")[0], True))


def _is_same(a: Any, b: Any) -> bool:
    return math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b
