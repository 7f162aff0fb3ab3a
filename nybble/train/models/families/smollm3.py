"""SmolLM3: Llama in which some blocks, by default every fourth, have no RoPE."""

from typing import Annotated, Any

import pydantic

from nybble.train.errors import UserError
from nybble.train.models import family
from nybble.train.models.families.llama import Llama
from nybble.train.models.families.local_global import GLOBAL, LOCAL, LayerTypes, LocalGlobal, pattern_of, repeated
from nybble.train.models.families.settings import Json, Settings


class SmolLM3(LocalGlobal):
    class Options(family.Options):
        layer_types: LayerTypes = ["full_attention"]
        rope_layers: Annotated[list[bool], pydantic.Field(min_length=1)] = [True, True, True, False]
        """Whether a block has RoPE, as a pattern that repeats."""

    model_type = "smollm3"
    class_name = "SmolLM3ForCausalLM"
    defaults = Llama.defaults | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
    }
    only = {name: value for name, value in Llama.only.items() if name != "use_sliding_window"}

    def block_keywords(self, options: Any, index: int, is_local: bool) -> dict[str, Any]:
        has_rope = options.rope_layers[index % len(options.rope_layers)]
        return super().block_keywords(options, index, is_local) | ({} if has_rope else {"rotary_fraction": 0})

    def usual_layer_types(self, theirs: Json) -> list[str]:
        """Any window goes to the blocks that have no RoPE."""
        has_window = theirs.get("use_sliding_window") and theirs.get("sliding_window")
        return [GLOBAL if has_rope else LOCAL for has_rope in _rope_layers(theirs)] if has_window else [GLOBAL]

    def read_config(self, theirs: Json) -> Settings:
        if not theirs.get("use_sliding_window"):
            if LOCAL in (theirs.get("layer_types") or []):  # transformers would obey it only in some backends.
                raise UserError(f"layer_types with {LOCAL} needs use_sliding_window = true")
            theirs = theirs | {"sliding_window": None}
        return super().read_config(theirs) | {"options.rope_layers": _rope_layers(theirs)}

    def write_config(self, ours: Settings) -> Json:
        own = {
            "no_rope_layers": list(map(int, ours["options.rope_layers"])),
            "use_sliding_window": bool(ours["window"]),
        }
        return super().write_config(ours) | own

    def spelt_out(self, ours: Settings) -> Settings:
        return super().spelt_out(ours) | {"options.rope_layers": repeated(ours["options.rope_layers"], ours["layers"])}


def _rope_layers(theirs: Json) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each block that does have RoPE."""
    if given := theirs.get("no_rope_layers"):
        return pattern_of(theirs, "no_rope_layers", [bool(each) for each in given[: theirs["num_hidden_layers"]]])
    return [True] * (theirs["no_rope_layer_interval"] - 1) + [False]
