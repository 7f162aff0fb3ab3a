"""GLM-4.5: DeepSeek-V3's MoE layers, with grouped-query attention in which RoPE turns half of each head."""

from nybble.train.models.families.deepseek_v3 import DeepSeekMoE
from nybble.train.models.families.settings import Settings


class Glm4MoE(DeepSeekMoE):
    model_type = "glm4_moe"
    class_name = "Glm4MoeForCausalLM"
    names = DeepSeekMoE.names | {
        "qkv_bias": "attention_bias",
        "qk_norm": "use_qk_norm",
        "rotary_fraction": "partial_rotary_factor",
    }
    defaults = DeepSeekMoE.defaults | {
        "vocab_size": 151552,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "intermediate_size": 10944,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "use_qk_norm": False,
        "partial_rotary_factor": 0.5,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    }

    def suits(self, ours: Settings) -> bool:
        return ours["rotary_fraction"] < 1 or (ours["moe.experts"] > 0 and ours["moe.score"] == "sigmoid")
