"""Qwen3 MoE: Qwen3 with MoE layers of many narrow experts, in all of its blocks or in some."""

from flax import nnx

from nybble.layers import MoE
from nybble.train.models.families.qwen2 import Qwen2
from nybble.train.models.families.qwen3 import Qwen3
from nybble.train.models.families.settings import Json, Settings, refuse_others
from nybble.train.models.links import Links, moe_links


class Qwen3MoE(Qwen3):
    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    names = Qwen3.names | {
        "moe.top_k": "num_experts_per_tok",
        "moe.ffn": "moe_intermediate_size",
        "moe.normalize": "norm_topk_prob",
        "moe.experts": "num_experts",
        "moe.every": "decoder_sparse_step",
    }
    defaults = Qwen2.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "num_experts": 128,
        "decoder_sparse_step": 1,
    }
    aliases = {"num_local_experts": "num_experts"}

    def read_config(self, theirs: Json) -> Settings:
        ours = super().read_config(theirs)
        if dense := sorted(theirs.get("mlp_only_layers") or []):
            refuse_others(theirs, {"mlp_only_layers": list(range(len(dense))), "decoder_sparse_step": 1})
            ours["moe.dense_layers"] = len(dense)
        return ours

    def write_config(self, ours: Settings) -> Json:
        return super().write_config(ours) | {"mlp_only_layers": list(range(ours["moe.dense_layers"]))}

    def suits(self, ours: Settings) -> bool:
        return super().suits(ours) and ours["moe.experts"] > 0

    def mlp_links(self, mlp: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        return moe_links(f"{prefix}.mlp") if isinstance(mlp, MoE) else super().mlp_links(mlp, prefix, theirs)

    def unquantized_names(self, tensors: list[str], theirs: Json) -> list[str]:
        if theirs.get("mlp_only_layers"):
            return tensors
        # Without that list, vLLM does not look up a dense MLP's fused layer by the names of its parts.
        return tensors + [name.replace("gate_proj", "gate_up_proj") for name in tensors if ".mlp.gate_proj" in name]
