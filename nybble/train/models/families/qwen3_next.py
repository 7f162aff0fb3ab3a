"""Qwen3-Next: a hybrid of Gated DeltaNet and gated attention, with MoE layers in all of its blocks or in some."""

from nybble.layers import GatedDeltaNet
from nybble.train.models.families.delta_hybrid import DeltaHybrid
from nybble.train.models.families.qwen3_moe import Qwen3MoE
from nybble.train.models.families.settings import Json, Settings
from nybble.train.models.links import Link, Links


class Qwen3Next(DeltaHybrid, Qwen3MoE):
    model_type = "qwen3_next"
    class_name = "Qwen3NextForCausalLM"
    names = Qwen3MoE.names | DeltaHybrid.names | {"options.shared_ffn": "shared_expert_intermediate_size"}
    defaults = DeltaHybrid.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "intermediate_size": 5632,
        "num_key_value_heads": 2,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    }

    def write_config(self, ours: Settings) -> Json:
        """transformers wants a size for the shared expert even in a dense model."""
        return super().write_config(ours | {"options.shared_ffn": ours["options.shared_ffn"] or ours["moe.ffn"]})

    def projection_links(self, layer: GatedDeltaNet, prefix: str) -> Links:
        """Both are grouped by key head, as ours are."""
        return {
            ("qkvz", "kernel"): Link.weights(prefix, "in_proj_qkvz"),
            ("gates",): Link.weights(prefix, "in_proj_ba"),
        }
