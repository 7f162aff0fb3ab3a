"""Mistral: Llama with a sliding window in every block."""

from nybble.train.models.families.llama import Llama
from nybble.train.models.families.settings import Json, Settings


class Mistral(Llama):
    model_type = "mistral"
    class_name = "MistralForCausalLM"
    names = Llama.names | {"window": "sliding_window"}
    defaults = Llama.defaults | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }
    layer_types = ("sliding_attention",)

    def read_config(self, theirs: Json) -> Settings:
        if set(theirs.get("layer_types") or []) == {"full_attention"}:
            theirs = theirs | {"layer_types": None, "sliding_window": None}
        return super().read_config(theirs)

    def suits(self, ours: Settings) -> bool:
        # Llama's configuration class in transformers insists that the heads divide the width.
        return bool(ours["window"] or ours["width"] % ours["heads"])
