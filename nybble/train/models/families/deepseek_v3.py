"""DeepSeek-V3: multi-head latent attention, and MoE layers with shared experts and a bias on the router's choice."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from flax import nnx

from nybble.layers import LatentAttention, MoE, Transformer
from nybble.train.models.families.llama import Llama
from nybble.train.models.families.settings import (
    Json,
    Settings,
    default_latent_scale,
    refuse_others,
    rope_parameters,
    yarn_growth,
)
from nybble.train.models.links import Link, Links, moe_links, swiglu_links, within

ROUTING = {name: Llama.only[name] for name in ("scoring_func", "topk_method")}
"""transformers routes this way whatever the file says. vLLM does so only if the file has these keys."""
_LATENT_EPSILON = 1e-6
"""transformers gives the latent norms this, whatever `rms_norm_eps` is."""
_NEARLY_ZERO = 1e-12
"""Stands for an `mscale` of 0, which transformers would take for an absent one. It changes no float32."""


class DeepSeekMoE(Llama):
    """DeepSeek-V3's MoE layers and the names that it stores them under, which other families have taken over."""

    names = Llama.names | {
        "moe.top_k": "num_experts_per_tok",
        "moe.ffn": "moe_intermediate_size",
        "moe.normalize": "norm_topk_prob",
        "moe.experts": "n_routed_experts",
        "moe.shared_experts": "n_shared_experts",
        "moe.dense_layers": "first_k_dense_replace",
        "moe.scale": "routed_scaling_factor",
        "moe.groups": "n_group",
        "moe.top_groups": "topk_group",
    }
    defaults = Llama.defaults | {
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 1,
    }
    implied = {"moe.score": "sigmoid", "moe.group_best": 2, "moe.bias": True, "moe.bias_rate": 1e-3}
    aliases = {"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"}
    has_router_bias = True

    def read_config(self, theirs: Json) -> Settings:
        ours = super().read_config(theirs)
        ours["moe.shared_experts"] = ours["moe.shared_experts"] or 0
        if ours["moe.dense_layers"] >= ours["layers"]:
            ours["moe.experts"] = 0
        return ours

    def write_config(self, ours: Settings) -> Json:
        theirs = super().write_config(ours) | {"num_nextn_predict_layers": 0}
        if not ours["moe.experts"]:
            theirs["first_k_dense_replace"] = ours["layers"]
        return theirs

    def mlp_links(self, mlp: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        if not isinstance(mlp, MoE):
            return super().mlp_links(mlp, prefix, theirs)
        links = moe_links(f"{prefix}.mlp")
        if mlp.bias is not None:
            links["bias",] = Link((f"{prefix}.mlp.gate.e_score_correction_bias",), keeps_float32=True)
        if mlp.shared is not None:
            links |= within(swiglu_links(f"{prefix}.mlp.shared_experts"), "shared")
        return links

    def placeholders(self, model: Transformer, theirs: Json) -> Mapping[str, tuple[int, ...]]:
        """transformers always expects a router bias and shared experts, even if there are none of those."""
        shapes: dict[str, tuple[int, ...]] = {}
        for index, block in enumerate(model.blocks):
            if isinstance(block.mlp, MoE):
                prefix, (width, experts) = f"model.layers.{index}.mlp", block.mlp.router.shape
                if block.mlp.bias is None:
                    shapes[f"{prefix}.gate.e_score_correction_bias"] = (experts,)
                if theirs.get("n_shared_experts") == 0:
                    empty = {"gate_proj": (0, width), "up_proj": (0, width), "down_proj": (width, 0)}
                    shapes |= {f"{prefix}.shared_experts.{name}.weight": shape for name, shape in empty.items()}
        return shapes


class DeepSeekV3(DeepSeekMoE):
    model_type = "deepseek_v3"
    class_name = "DeepseekV3ForCausalLM"
    other_types = ("kimi_k2",)
    names = {key: name for key, name in DeepSeekMoE.names.items() if key != "kv_heads"} | {
        "head_dim": "qk_nope_head_dim",
        "latent.kv_rank": "kv_lora_rank",
        "latent.q_rank": "q_lora_rank",
        "latent.rope_dim": "qk_rope_head_dim",
        "latent.value_dim": "v_head_dim",
    }
    defaults = DeepSeekMoE.defaults | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "intermediate_size": 18432,
        "max_position_embeddings": 4096,
        "moe_intermediate_size": 2048,
        "qk_nope_head_dim": 128,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 256,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
    }
    fused_in_vllm = "q_down", "kv_down"

    def read_config(self, theirs: Json) -> Settings:
        ours = super().read_config(theirs)
        refuse_others(theirs, {"num_key_value_heads": ours["heads"]})
        if ours["norm_epsilon"] != _LATENT_EPSILON:
            ours["latent.epsilon"] = _LATENT_EPSILON
        if (weight := rope_parameters(theirs).get("mscale_all_dim")) and "rope_scaling.factor" in ours:
            ours["latent.scale"] = default_latent_scale(ours) * yarn_growth(ours["rope_scaling.factor"], weight) ** 2
        return ours

    def write_config(self, ours: Settings) -> Json:
        return super().write_config(ours) | {"num_key_value_heads": ours["heads"], "rope_interleave": True}

    def write_rope(self, ours: Settings) -> Json:
        rope, factor = super().write_rope(ours), ours["rope_scaling.factor"]
        if ours["rope_scaling.kind"] == "yarn" and factor > 1:
            # vLLM reads only the two mscales, and takes an attention_factor of 1 to mean no correction at all.
            whole = (ours["latent.scale"] / default_latent_scale(ours)) ** 0.5
            for key, growth in ("mscale", whole * rope.pop("attention_factor")), ("mscale_all_dim", whole):
                rope[key] = round(10 * (growth - 1) / math.log(factor), 12) or _NEARLY_ZERO
        return rope

    def must_rewrite_rope(self, theirs: Json, ours: Settings) -> bool:
        """It must if vLLM would give attention's logits another size than ours."""
        if ours["rope_scaling.kind"] != "yarn":
            return False
        rope = rope_parameters(theirs)
        rotary, whole = (
            yarn_growth(ours["rope_scaling.factor"], rope.get(key, default) or 0)
            for key, default in (("mscale", 1), ("mscale_all_dim", 0))
        )
        skips_whole = rope.get("attention_factor") == 1 and not math.isclose(whole, 1)
        return skips_whole or not math.isclose(rotary / whole, ours["rope_scaling.magnitude"])

    def completed(self, theirs: Json, ours: Settings) -> Json:
        # transformers' default for the key-value heads suits only a model with 128 heads.
        return theirs | {"num_key_value_heads": theirs.get("num_key_value_heads", ours["heads"])} | ROUTING

    def suits(self, ours: Settings) -> bool:
        return ours["latent.kv_rank"] > 0

    def vllm_differences(self, theirs: Json, ours: Settings) -> list[str]:
        found, epsilon, scaling = [], ours["latent.epsilon"], ours["rope_scaling.kind"]
        if epsilon != ours["norm_epsilon"]:
            found.append(f"gives the latent norms rms_norm_eps, where they were trained with {epsilon}")
        if not theirs.get("rope_interleave", True):
            found.append("ignores rope_interleave = false, so it misreads this model as it does its source")
        if scaling not in ("none", "yarn"):
            found.append(f"takes any scaling of DeepSeek's RoPE for YaRN, so it cannot serve {scaling}")
        return found

    def attention_links(self, attention: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        if not isinstance(attention, LatentAttention):
            return super().attention_links(attention, prefix, theirs)
        prefix, rotary = f"{prefix}.self_attn", attention.sizes[0] - attention.head_dim

        def with_rope(module: str, heads: int, plain: int) -> Link:
            """After each head's `plain` rows, DeepSeek rotates neighbours together, where we pair the two halves."""
            rows = np.arange(heads * (plain + rotary)).reshape(heads, -1)
            order = np.concatenate([rows[:, :plain], rows[:, plain::2], rows[:, plain + 1 :: 2]], 1).ravel()
            link = Link.weights(prefix, module)
            return dataclasses.replace(link, order=order) if theirs.get("rope_interleave", True) else link

        q_up = "q_proj" if attention.q_down is None else "q_b_proj"
        links: Links = {
            ("q_up", "kernel"): with_rope(q_up, attention.heads, attention.head_dim),
            ("kv_down", "kernel"): with_rope("kv_a_proj_with_mqa", 1, attention.kv_rank),
            ("kv_norm", "scale"): Link.weights(prefix, "kv_a_layernorm"),
            ("kv_up", "kernel"): Link.weights(prefix, "kv_b_proj"),
            ("out", "kernel"): Link.weights(prefix, "o_proj"),
        }
        if attention.q_down is not None:
            links["q_down", "kernel"] = Link.weights(prefix, "q_a_proj")
            links["q_norm", "scale"] = Link.weights(prefix, "q_a_layernorm")
        return links
