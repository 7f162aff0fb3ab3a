"""Writes the `config.json` of an export: the source model's, with what training changed, or else a new one."""

import math

from nybble.train.config import Config
from nybble.train.config.keys import ARCHITECTURE_DEFAULTS, flatten
from nybble.train.errors import UserError
from nybble.train.hugging_face.settings import family_of, settings_of, with_defaults
from nybble.train.models.families.settings import TURNS, Json, Settings, default_latent_scale, rope_parameters
from nybble.train.models.family import Family
from nybble.train.models.registry import families_of

_ORIGINAL_LENGTH = "rope_scaling.original_length"
_ROPE_KEYS = "rope", "rotary_fraction", "latent.scale", "options.local_rope_base"


def config_of(config: Config, vocab_size: int, source: Json | None = None) -> Json:
    """`config.json` for the model that `config` describes. `source` is that of the model that it started from.

    Raises:
        UserError: if transformers has no model with these settings.
    """
    ours, seq_len = _spelt_out(flatten(config) | {"model.vocab_size": vocab_size}), config.data.seq_len
    family = _choose_family(ours, source)
    if source is None:
        theirs = _written(family, ours) | {"max_position_embeddings": max(seq_len, _scaled_length(ours))}
    else:
        theirs = _updated(source, family, ours, seq_len)
    theirs = family.completed(theirs, ours)
    if lost := [f"model.{key} = {ours[key]}" for key in _differences(ours, theirs)]:
        raise UserError(f"transformers' {family.class_name}, the nearest model that it has, lacks {' and '.join(lost)}")
    if config.model.moe.experts and config.model.moe.has_bias and not family.has_router_bias:
        raise UserError(
            f"transformers' {family.model_type} has no router bias, as model.moe.bias and model.moe.bias_rate give"
        )
    return theirs


def vllm_differences(theirs: Json) -> list[str]:
    """The settings of this `config.json` that vLLM does not read as transformers does."""
    return family_of(theirs).vllm_differences(theirs, _read(theirs))


def _choose_family(ours: Settings, source: Json | None) -> Family:
    """The source model's family if that can still describe the model, and otherwise the nearest that there is."""
    first, *others = families_of(architecture := ours["architecture"])
    if not first.model_type:
        raise UserError(f"transformers lacks model.architecture = {architecture}: that family has no Hugging Face form")
    before = None if source is None else family_of(source)
    if before and before.architecture == architecture and not _differences(ours, _written(before, ours)):
        return before
    return next((family for family in reversed(others) if family.suits(ours)), first)


def _written(family: Family, ours: Settings) -> Json:
    return family.write_config(ours) | family.rope_config(ours, "rope_scaling")


def _updated(source: Json, family: Family, ours: Settings, seq_len: int) -> Json:
    """The source model's `config.json`, with what training changed."""
    before = _read(source)
    changes = new = family.write_config(ours)
    if family.model_type == source["model_type"]:  # Another family has other defaults, so it is told every size.
        old = family.write_config(before)
        changes = {name: value for name, value in new.items() if old.get(name) != value}
    aliases = {alias: changes[name] for alias, name in family.aliases.items() if name in changes}
    theirs = source | changes | {"architectures": new["architectures"]}
    theirs |= {alias: value for alias, value in aliases.items() if alias in source}
    if before["window"] != ours["window"] and "layer_types" not in new:
        theirs.pop("layer_types", None)

    length = with_defaults(source)["max_position_embeddings"]
    if any(before[key] != ours[key] for key in ("rope_scaling.kind", "rope_scaling.factor", _ORIGINAL_LENGTH)):
        length = max(min(length, before[_ORIGINAL_LENGTH]) if _scaled_length(before) else length, _scaled_length(ours))
    if (length := max(length, seq_len)) != with_defaults(theirs)["max_position_embeddings"]:
        theirs["max_position_embeddings"] = length

    # This comes last, since YaRN may take its original length from max_position_embeddings.
    has_changed = any(key.startswith(_ROPE_KEYS) for key in _differences(ours, theirs))
    if has_changed or family.must_rewrite_rope(theirs, ours):
        name = "rope_parameters" if source.get("rope_parameters") and not source.get("rope_scaling") else "rope_scaling"
        rope = family.rope_config(ours, name)
        if rope.get(name) and before["rope_scaling.kind"] == ours["rope_scaling.kind"]:
            written = ("attention_factor", "mscale", "mscale_all_dim", "truncate", "partial_rotary_factor")
            kept = {key: value for key, value in rope_parameters(source).items() if key not in written}
            rope[name] = kept | rope[name] | ({"rope_theta": ours["rope_base"]} if "rope_theta" in kept else {})
        if "rotary_fraction" in family.names:  # The source may have given it among the parameters that are replaced.
            rope[family.names["rotary_fraction"]] = ours["rotary_fraction"]
        stale = ("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings")
        theirs = {key: value for key, value in theirs.items() if key not in stale} | rope
    return theirs


def _scaled_length(ours: Settings) -> int:
    """The length that RoPE's scaling is made for, or 0 if it names none."""
    return round(ours[_ORIGINAL_LENGTH] * ours["rope_scaling.factor"]) if ours["rope_scaling.kind"] in TURNS else 0


def _read(theirs: Json) -> Settings:
    return _spelt_out(ARCHITECTURE_DEFAULTS | settings_of(theirs))


def _spelt_out(settings: Settings) -> Settings:
    """The architecture's keys without the section's name, and with the value that each null stands for."""
    ours = {key.removeprefix("model."): settings[key] for key in ARCHITECTURE_DEFAULTS}
    family = families_of(ours["architecture"])[0]
    options = family.Options.model_validate(ours.pop("options"))
    ours |= {f"options.{key}": value for key, value in options.model_dump(mode="json").items()}
    ours["head_dim"] = ours["head_dim"] or (128 if ours["latent.kv_rank"] else ours["width"] // ours["heads"])
    ours["moe.top_groups"] = ours["moe.top_groups"] or 1
    nulls = {
        "kv_heads": ours["heads"],
        "moe.ffn": ours["ffn"],
        "moe.group_best": math.ceil(ours["moe.top_k"] / ours["moe.top_groups"]),
        "latent.scale": default_latent_scale(ours),
        "latent.epsilon": ours["norm_epsilon"],
    }
    return family.spelt_out(ours | {key: value for key, value in nulls.items() if ours[key] is None})


def _differences(ours: Settings, theirs: Json) -> list[str]:
    """The keys in which the model that `theirs` describes would compute something else than ours."""
    back = _read(theirs)
    return [key for key, value in ours.items() if _matters(key, ours) and not _is_same(value, back[key])]


def _matters(key: str, ours: Settings) -> bool:
    """Whether the key has any effect on a model with these settings."""
    if key == "ffn":
        return not ours["moe.experts"] or ours["moe.dense_layers"] > 0 or ours["moe.every"] > 1
    if key in ("moe.groups", "moe.top_groups", "moe.group_best"):
        return ours["moe.experts"] > 0 and ours["moe.top_groups"] < ours["moe.groups"]
    if key == "rope_scaling.truncate":
        return ours["rope_scaling.kind"] == "yarn"
    if key.startswith("rope_scaling.") and key.endswith(("_turns", "original_length")):
        return ours["rope_scaling.kind"] in TURNS
    return bool({"moe": ours["moe.experts"], "latent": ours["latent.kv_rank"]}.get(key.partition(".")[0], True))


def _is_same(a: object, b: object) -> bool:
    return math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b
