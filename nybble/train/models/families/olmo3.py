"""OLMo 3: norms after each sublayer and none before it, QK-norm over all heads, and a window in most blocks."""

from typing import Any

import pydantic

from nybble.layers import Transformer
from nybble.train.config.model import ModelConfig
from nybble.train.errors import UserError
from nybble.train.models import family
from nybble.train.models.families.llama import Llama
from nybble.train.models.families.local_global import LOCAL, LayerTypes, TwoRopes, every
from nybble.train.models.families.settings import Json, Settings

_USUAL_BASE = 500_000.0


class Olmo3(TwoRopes):
    class Options(family.Options):
        layer_types: LayerTypes = every(4)
        local_rope_base: pydantic.PositiveFloat = _USUAL_BASE

    model_type = "olmo3"
    class_name = "Olmo3ForCausalLM"
    defaults = Llama.defaults | {
        "vocab_size": 50304,
        "rms_norm_eps": 1e-5,
        "rope_theta": _USUAL_BASE,
        "sliding_window": 4096,
    }
    implied = {"qk_norm": True}
    norm_names = {"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}

    def build(self, config: ModelConfig, options: Any, **keywords: Any) -> Transformer:
        return super().build(config, options, **{"norms": "after", "qk_norm": "all_heads"} | keywords)

    def read_config(self, theirs: Json) -> Settings:
        local = (theirs.get("rope_parameters") or {}).get(LOCAL) or {}
        if not local.get("rope_theta") and theirs["rope_theta"] != _USUAL_BASE:
            raise UserError(
                f"rope_theta = {theirs['rope_theta']} has no one meaning for the blocks with a window, which "
                f"transformers 5.27 gives {_USUAL_BASE:g}; give rope_parameters for each of the layer_types instead"
            )
        return super().read_config(theirs)

    def rope_config(self, ours: Settings, name: str) -> Json:
        is_usual = ours["rope_base"] == ours["options.local_rope_base"] == _USUAL_BASE
        return (
            Llama.rope_config(self, ours, name)
            if is_usual and name == "rope_scaling"
            else super().rope_config(ours, name)
        )
