"""Writes the `config.json` of an export: the source model's, with what training changed, or else a new one."""

import math

from nybble.train.config import Config
from nybble.train.config.keys import ARCHITECTURE_DEFAULTS, flatten
from nybble.train.errors import UserError
from nybble.train.hugging_face.settings import (
    DEEPSEEK_ROUTING,
    FAMILIES,
    TURNS,
    Json,
    Settings,
    plain_scale,
    rope_parameters,
    settings_of,
    with_defaults,
    yarn_growth,
)

_ORIGINAL_LENGTH = "rope_scaling.original_length"
_NEARLY_ZERO = 1e-12
"""Stands for an `mscale` of 0, which transformers would take for an absent one. It changes no float32."""


def config_of(config: Config, vocab_size: int, source: Json | None = None) -> Json:
    """`config.json` for the model that `config` describes. `source` is that of the model that it started from.

    Raises:
        UserError: if transformers has no model with these settings.
    """
    ours = _spelt_out(flatten(config) | {"model.vocab_size": vocab_size})
    kind, seq_len = _nearest_family(ours), config.data.seq_len
    if source is None:
        theirs = _sizes(kind, ours) | _rope_config(ours, "rope_scaling")
        theirs["max_position_embeddings"] = max(seq_len, _scaled_length(ours))
    else:
        if not _differences(ours, _sizes(source["model_type"], ours) | _rope_config(ours, "rope_scaling")):
            kind = source["model_type"]
        theirs = _updated(source, kind, ours, seq_len)
    if kind == "deepseek_v3":
        theirs |= DEEPSEEK_ROUTING
    if lost := [f"model.{key} = {ours[key]}" for key in _differences(ours, theirs)]:
        name = FAMILIES[kind].architecture
        raise UserError(f"transformers' {name}, the nearest model that it has, lacks {' and '.join(lost)}")
    if config.model.moe.experts and config.model.moe.has_bias and kind != "deepseek_v3":
        raise UserError(f"transformers' {kind} has no router bias, as model.moe.bias and model.moe.bias_rate give")
    return theirs


def vllm_differences(theirs: Json) -> list[str]:
    """The settings of this `config.json` that vLLM does not read as transformers does."""
    if theirs["model_type"] != "deepseek_v3":
        return []
    ours, found = _read(theirs), []
    if ours["latent.epsilon"] != ours["norm_epsilon"]:
        found.append(f"gives the latent norms rms_norm_eps, where they were trained with {ours['latent.epsilon']}")
    if not theirs.get("rope_interleave", True):
        found.append("ignores rope_interleave = false, so it misreads this model as it does its source")
    if ours["rope_scaling.kind"] not in ("none", "yarn"):
        found.append(f"takes any scaling of DeepSeek's RoPE for YaRN, so it cannot serve {ours['rope_scaling.kind']}")
    return found


def _updated(source: Json, kind: str, ours: Settings, seq_len: int) -> Json:
    before = _read(source)
    old, new = _sizes(source["model_type"], before), _sizes(kind, ours)
    is_same_family = kind == source["model_type"]  # Another family has other defaults, so it is told every size.
    changes = {name: value for name, value in new.items() if not is_same_family or old.get(name) != value}
    aliases = {alias: changes[name] for alias, name in FAMILIES[kind].aliases.items() if name in changes}
    theirs = source | changes | {"architectures": new["architectures"]}
    theirs |= {alias: value for alias, value in aliases.items() if alias in source}
    if before["window"] != ours["window"]:
        theirs.pop("layer_types", None)
    if kind == "deepseek_v3":  # The default suits only a model with 128 heads.
        theirs.setdefault("num_key_value_heads", ours["heads"])

    length = with_defaults(source)["max_position_embeddings"]
    if any(before[key] != ours[key] for key in ("rope_scaling.kind", "rope_scaling.factor", _ORIGINAL_LENGTH)):
        length = max(min(length, before[_ORIGINAL_LENGTH]) if _scaled_length(before) else length, _scaled_length(ours))
    if (length := max(length, seq_len)) != with_defaults(theirs)["max_position_embeddings"]:
        theirs["max_position_embeddings"] = length

    # This comes last, since YaRN may take its original length from max_position_embeddings.
    has_changed = any(key.startswith(("rope", "latent.scale")) for key in _differences(ours, theirs))
    if has_changed or (kind == "deepseek_v3" and _vllm_misreads_yarn(rope_parameters(theirs), ours)):
        name = "rope_parameters" if source.get("rope_parameters") and not source.get("rope_scaling") else "rope_scaling"
        rope = _rope_config(ours, name)
        if rope[name] and before["rope_scaling.kind"] == ours["rope_scaling.kind"]:
            sizes = ("attention_factor", "mscale", "mscale_all_dim")
            kept = {key: value for key, value in rope_parameters(source).items() if key not in sizes}
            rope[name] = kept | rope[name] | ({"rope_theta": ours["rope_base"]} if "rope_theta" in kept else {})
        stale = ("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings")
        theirs = {key: value for key, value in theirs.items() if key not in stale} | rope
    return theirs


def _sizes(kind: str, ours: Settings) -> Json:
    """The keys that describe the model as one of this family, apart from its positions."""
    family = FAMILIES[kind]
    theirs: Json = {"model_type": kind, "architectures": [family.architecture], "hidden_act": "silu"}
    theirs |= {name: ours[key] for key, name in family.names.items()}
    if kind == "mixtral":
        theirs["intermediate_size"] = ours["moe.ffn"]
    if kind == "qwen3_moe":
        theirs["mlp_only_layers"] = list(range(ours["moe.dense_layers"]))
    if kind == "deepseek_v3":
        theirs |= {"num_key_value_heads": ours["heads"], "rope_interleave": True, "num_nextn_predict_layers": 0}
        if not ours["moe.experts"]:
            theirs["first_k_dense_replace"] = ours["layers"]
    return theirs


def _rope_config(ours: Settings, name: str) -> Json:
    """RoPE's keys, where `name` is `rope_scaling`, which transformers 4 and 5 both read, or `rope_parameters`."""
    kind, factor = ours["rope_scaling.kind"], ours["rope_scaling.factor"]
    rope: Json = {"rope_type": "default"} if kind == "none" else {"rope_type": kind, "factor": factor}
    if kind in TURNS:
        turns = ours["rope_scaling.slow_turns"], ours["rope_scaling.fast_turns"]
        rope |= dict(zip(TURNS[kind], turns, strict=True), original_max_position_embeddings=ours[_ORIGINAL_LENGTH])
    if ours["latent.kv_rank"] and kind == "yarn" and factor > 1:
        # For DeepSeek, vLLM reads only these two, and takes an attention_factor of 1 to mean no correction at all.
        whole = (ours["latent.scale"] / plain_scale(ours)) ** 0.5
        for key, growth in ("mscale", whole * ours["rope_scaling.magnitude"]), ("mscale_all_dim", whole):
            rope[key] = round(10 * (growth - 1) / math.log(factor), 12) or _NEARLY_ZERO
    elif kind == "yarn":
        rope["attention_factor"] = ours["rope_scaling.magnitude"]
    if name == "rope_parameters":
        return {name: rope | {"rope_theta": ours["rope_base"]}}
    return {"rope_theta": ours["rope_base"], name: None if kind == "none" else rope}


def _vllm_misreads_yarn(rope: Json, ours: Settings) -> bool:
    """Whether vLLM would give DeepSeek's attention logits another size than ours."""
    if ours["rope_scaling.kind"] != "yarn":
        return False
    rotary, whole = (
        yarn_growth(ours["rope_scaling.factor"], rope.get(key, default) or 0)
        for key, default in (("mscale", 1), ("mscale_all_dim", 0))
    )
    skips_whole = rope.get("attention_factor") == 1 and not math.isclose(whole, 1)
    return skips_whole or not math.isclose(rotary / whole, ours["rope_scaling.magnitude"])


def _scaled_length(ours: Settings) -> int:
    """The length that RoPE's scaling is made for, or 0 if it names none."""
    return round(ours[_ORIGINAL_LENGTH] * ours["rope_scaling.factor"]) if ours["rope_scaling.kind"] in TURNS else 0


def _nearest_family(ours: Settings) -> str:
    if ours["latent.kv_rank"]:
        return "deepseek_v3"
    if ours["moe.experts"]:
        return "qwen3_moe" if ours["qk_norm"] else "mixtral"
    if ours["qk_norm"] or ours["qkv_bias"]:
        return "qwen3" if ours["qk_norm"] else "qwen2"
    # Llama's configuration class insists that the heads divide the width.
    return "mistral" if ours["window"] or ours["width"] % ours["heads"] else "llama"


def _read(theirs: Json) -> Settings:
    return _spelt_out(ARCHITECTURE_DEFAULTS | settings_of(theirs))


def _spelt_out(settings: Settings) -> Settings:
    """The architecture's keys without the section's name, and with the value that each null stands for."""
    ours = {key.removeprefix("model."): settings[key] for key in ARCHITECTURE_DEFAULTS}
    ours["head_dim"] = ours["head_dim"] or (128 if ours["latent.kv_rank"] else ours["width"] // ours["heads"])
    ours["moe.top_groups"] = ours["moe.top_groups"] or 1
    nulls = {
        "kv_heads": ours["heads"],
        "moe.ffn": ours["ffn"],
        "moe.group_best": math.ceil(ours["moe.top_k"] / ours["moe.top_groups"]),
        "latent.scale": plain_scale(ours),
        "latent.epsilon": ours["norm_epsilon"],
    }
    return ours | {key: value for key, value in nulls.items() if ours[key] is None}


def _differences(ours: Settings, theirs: Json) -> list[str]:
    """The keys in which the model that `theirs` describes would compute something else than ours."""
    back = _read(theirs)
    return [key for key, value in ours.items() if _matters(key, ours) and not _is_same(value, back[key])]


def _matters(key: str, ours: Settings) -> bool:
    if key == "ffn":
        return not ours["moe.experts"] or ours["moe.dense_layers"] > 0 or ours["moe.every"] > 1
    if key in ("moe.groups", "moe.top_groups", "moe.group_best"):
        return ours["moe.experts"] > 0 and ours["moe.top_groups"] < ours["moe.groups"]
    if key.endswith(("_turns", "original_length")):
        return ours["rope_scaling.kind"] in TURNS
    return bool({"moe": ours["moe.experts"], "latent": ours["latent.kv_rank"]}.get(key.partition(".")[0], True))


def _is_same(a: object, b: object) -> bool:
    return math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b
