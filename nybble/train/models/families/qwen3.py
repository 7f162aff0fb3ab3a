"""Qwen3: Qwen2 without the biases, and with an RMSNorm on each head's queries and keys."""

from nybble.train.models.families.qwen2 import Qwen2
from nybble.train.models.families.settings import Settings


class Qwen3(Qwen2):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    defaults = Qwen2.defaults | {"head_dim": 128}
    implied = {"qk_norm": True}

    def suits(self, ours: Settings) -> bool:
        return ours["qk_norm"]
