"""Qwen3.5 MoE's text model: Qwen3.5 with an MoE layer in every block."""

from nybble.train.models.families.qwen3_5 import Qwen35
from nybble.train.models.families.settings import Settings


class Qwen35MoE(Qwen35):
    model_type = "qwen3_5_moe_text"
    class_name = "Qwen3_5MoeForCausalLM"
    other_types = ("qwen3_5_moe",)
    names = {key: name for key, name in Qwen35.names.items() if key != "ffn"} | {
        "moe.experts": "num_experts",
        "moe.top_k": "num_experts_per_tok",
        "moe.ffn": "moe_intermediate_size",
        "options.shared_ffn": "shared_expert_intermediate_size",
    }
    defaults = {name: value for name, value in Qwen35.defaults.items() if name != "intermediate_size"} | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def suits(self, ours: Settings) -> bool:
        return ours["moe.experts"] > 0
