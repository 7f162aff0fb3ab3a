"""What the families' `config.json` files have in common: how RoPE is spelt, and refusing a value by its name."""

import math
from typing import Any

from nybble.train.errors import UserError

type Json = dict[str, Any]
"""The content of a `config.json`, or a mapping within it."""

type Settings = dict[str, Any]
"""Values by their dotted keys within the `model` section, such as `moe.top_k` or `options.stride`."""

TURNS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
"""transformers' names for `slow_turns` and `fast_turns`, in the kinds of RoPE scaling that have them."""


def refuse_others(config: Json, only: Json) -> None:
    """Raises if `config` gives one of the names in `only` another value than it has there. A null is no value."""
    for name, value in only.items():
        if config.get(name) not in (None, value):
            raise UserError(f"{name} = {config[name]!r} is not implemented" + f", only {value!r}" * (value is not None))


def rope_parameters(config: Json) -> Json:
    """The mapping that describes RoPE, under either of its names. Of the two, transformers prefers the older."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read_rope(config: Json) -> Settings:
    """Our `rope_base` and `rope_scaling`, from a `config.json` whose defaults are filled in."""
    rope = rope_parameters(config)
    refuse_others(rope, {name: None for name, value in rope.items() if isinstance(value, dict)})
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
        scaling["truncate"] = bool(rope.get("truncate", True))
    return {"rope_base": base} | {f"rope_scaling.{key}": value for key, value in scaling.items()}


def write_rope(ours: Settings) -> Json:
    """The mapping that describes our RoPE scaling to transformers. It does not hold the base."""
    kind = ours["rope_scaling.kind"]
    if kind == "none":
        return {"rope_type": "default"}
    rope = {"rope_type": kind, "factor": ours["rope_scaling.factor"]}
    if kind in TURNS:
        rope |= zip(TURNS[kind], (ours["rope_scaling.slow_turns"], ours["rope_scaling.fast_turns"]), strict=True)
        rope["original_max_position_embeddings"] = ours["rope_scaling.original_length"]
    if kind == "yarn":
        rope["attention_factor"] = ours["rope_scaling.magnitude"]
        rope |= {} if ours["rope_scaling.truncate"] else {"truncate": False}
    return rope


def yarn_growth(factor: float, weight: float) -> float:
    """YaRN's correction to the size of queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def default_latent_scale(ours: Settings) -> float:
    """What multiplies the logits of latent attention when RoPE is not scaled."""
    return (ours["head_dim"] + ours["latent.rope_dim"]) ** -0.5
