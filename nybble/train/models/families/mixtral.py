"""Mixtral: Mistral with an MoE layer in every block, and by default no window."""

from flax import nnx

from nybble.layers import MoE
from nybble.train.models.families.llama import Llama
from nybble.train.models.families.mistral import Mistral
from nybble.train.models.families.settings import Json, Settings
from nybble.train.models.links import Links, moe_links


class Mixtral(Llama):
    model_type = "mixtral"
    class_name = "MixtralForCausalLM"
    names = Mistral.names | {"moe.top_k": "num_experts_per_tok", "moe.experts": "num_local_experts"}
    defaults = {name: value for name, value in Mistral.defaults.items() if name != "sliding_window"} | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
        "num_local_experts": 8,
    }
    aliases = {"num_experts": "num_local_experts"}

    def write_config(self, ours: Settings) -> Json:
        return super().write_config(ours) | {"intermediate_size": ours["moe.ffn"]}

    def suits(self, ours: Settings) -> bool:
        return ours["moe.experts"] > 0

    def mlp_links(self, mlp: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        if isinstance(mlp, MoE):
            return moe_links(f"{prefix}.block_sparse_moe", "w1", "w3", "w2")
        return super().mlp_links(mlp, prefix, theirs)
