"""Qwen2: Llama with biases on the queries, keys and values."""

from nybble.train.models.families.llama import Llama
from nybble.train.models.families.settings import Json, Settings


class Qwen2(Llama):
    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    defaults = Llama.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
    }
    implied = {"qkv_bias": True}

    def read_config(self, theirs: Json) -> Settings:
        # The window counts only under `use_sliding_window`, which is refused.
        return super().read_config(theirs | {"sliding_window": None})

    def suits(self, ours: Settings) -> bool:
        return ours["qkv_bias"]
