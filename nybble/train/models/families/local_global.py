"""What families share whose blocks alternate between a sliding window and attention to the whole sequence."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from nybble.layers import Transformer
from nybble.train.config.model import ModelConfig
from nybble.train.models.families.llama import Llama
from nybble.train.models.families.settings import Json, Settings, refuse_others

LOCAL, GLOBAL = "sliding_attention", "full_attention"

type LayerTypes = Annotated[list[Literal["sliding_attention", "full_attention"]], pydantic.Field(min_length=1)]
"""A pattern that repeats over the blocks. Only those of `sliding_attention` take `model.window`."""


def every(period: int) -> list[Any]:
    """The pattern in which the last of every `period` blocks is global."""
    return [LOCAL] * (period - 1) + [GLOBAL]


def repeated[T](pattern: Sequence[T], layers: int) -> list[T]:
    return [pattern[index % len(pattern)] for index in range(layers)]


def pattern_of[T](theirs: Json, name: str, entries: Sequence[T]) -> list[T]:
    """The shortest pattern that gives `entries`, which are the list of that `name` in a `config.json`."""
    if len(entries) != (layers := theirs["num_hidden_layers"]):
        raise ValueError(f"{name} has {len(entries)} entries for {layers} layers")
    return next(list(entries[:n]) for n in range(1, layers + 1) if repeated(entries[:n], layers) == list(entries))


class LocalGlobal(Llama):
    """A subclass's `Options` have `layer_types`. Its local blocks take `model.window`, and no others do.

    Its models have what is `implied`, whatever their configs say.
    """

    names = Llama.names | {"window": "sliding_window"}
    layer_types = LOCAL, GLOBAL

    def build(self, config: ModelConfig, options: Any, **keywords: Any) -> Transformer:
        if config.latent.kv_rank:
            raise ValueError(f"model.architecture={self.architecture} has no latent attention.")
        kinds = repeated(options.layer_types, config.layers)
        if LOCAL in kinds and not config.window:
            raise ValueError(f"model.options.layer_types has {LOCAL}, which needs a model.window.")
        if config.window and LOCAL not in options.layer_types:
            raise ValueError(f"model.window applies only to blocks of {LOCAL}, and model.options.layer_types has none.")
        own = [self.block_keywords(options, index, kind == LOCAL) for index, kind in enumerate(kinds)]
        return super().build(config, options, **{"per_block": own} | self.implied | keywords)

    def block_keywords(self, options: Any, index: int, is_local: bool) -> dict[str, Any]:
        """The keywords in which one block differs from the `model` section."""
        return {} if is_local else {"window": None}

    def usual_layer_types(self, theirs: Json) -> list[str]:
        """The pattern that transformers takes for a `config.json` with no `layer_types`."""
        return self.Options.model_fields["layer_types"].default

    def read_config(self, theirs: Json) -> Settings:
        given = theirs.get("layer_types")
        pattern = pattern_of(theirs, "layer_types", given) if given else self.usual_layer_types(theirs)
        ours = super().read_config(theirs) | {"options.layer_types": pattern}
        return ours if LOCAL in pattern else ours | {"window": None}

    def write_config(self, ours: Settings) -> Json:
        window = ours["window"] or self.defaults.get("sliding_window")  # transformers may need one that no block uses.
        own = {"layer_types": ours["options.layer_types"], "sliding_window": window}
        # The defaults of these are ids in the published tokenizers, and may lie beyond another vocabulary.
        return super().write_config(ours) | own | {"pad_token_id": None, "bos_token_id": None}

    def spelt_out(self, ours: Settings) -> Settings:
        kinds = repeated(ours["options.layer_types"], ours["layers"])
        return ours | self.implied | {"options.layer_types": kinds} | ({} if LOCAL in kinds else {"window": None})


class TwoRopes(LocalGlobal):
    """Only its global blocks take `model.rope_base` and `model.rope_scaling`. Its `Options` have `local_rope_base`."""

    local_base_name: ClassVar[str | None] = None
    """The name of the local blocks' base in a `config.json` that has no `rope_parameters`, if there is one."""

    def block_keywords(self, options: Any, index: int, is_local: bool) -> dict[str, Any]:
        rope = {"rope_base": options.local_rope_base, "rope_scaling": None} if is_local else {}
        return super().block_keywords(options, index, is_local) | rope

    def read_config(self, theirs: Json) -> Settings:
        by_kind = theirs.get("rope_parameters") or {}
        refuse_others(by_kind, {name: None for name in by_kind if name not in self.layer_types})
        local, whole = by_kind.get(LOCAL) or {}, (by_kind.get(GLOBAL) or {}) | (theirs.get("rope_scaling") or {})
        refuse_others(local, {"rope_type": "default", "type": "default", "partial_rotary_factor": 1})
        if "type" in whole and "rope_type" not in whole and not by_kind:
            # transformers 4 scales by this key, and transformers 5 overlooks it in these families.
            refuse_others(whole, {"type": "default"})
        usual = self.Options.model_fields["local_rope_base"].default
        base = local.get("rope_theta") or theirs.get(self.local_base_name or "") or usual
        flat = theirs | {"rope_scaling": None, "rope_parameters": whole}
        return super().read_config(flat) | {"options.local_rope_base": base}

    def rope_config(self, ours: Settings, name: str) -> Json:
        base = ours["options.local_rope_base"]
        if name == "rope_scaling" and self.local_base_name:
            return super().rope_config(ours, name) | {self.local_base_name: base}
        whole = super().rope_config(ours, "rope_parameters")["rope_parameters"]
        return {"rope_parameters": {GLOBAL: whole, LOCAL: {"rope_type": "default", "rope_theta": base}}}
