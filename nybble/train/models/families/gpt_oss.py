"""gpt-oss: attention sinks, a window in every other block, and experts with biases and a clamped activation."""

from typing import Any

import numpy as np
import pydantic
from flax import nnx

from nybble.framework.activations import ClampedSwiglu
from nybble.layers import MoE, Transformer
from nybble.train.config.model import ModelConfig
from nybble.train.models import family
from nybble.train.models.families.llama import Llama, moe_keywords
from nybble.train.models.families.local_global import LayerTypes, LocalGlobal, every
from nybble.train.models.families.settings import Json, Settings
from nybble.train.models.links import Link, Links

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
"""What transformers takes for a `config.json` that names no scaling of RoPE."""


class GptOss(LocalGlobal):
    class Options(family.Options):
        layer_types: LayerTypes = every(2)
        swiglu_alpha: pydantic.PositiveFloat = ClampedSwiglu.alpha
        swiglu_limit: pydantic.PositiveFloat = ClampedSwiglu.limit

    model_type = "gpt_oss"
    class_name = "GptOssForCausalLM"
    names = LocalGlobal.names | {
        "moe.experts": "num_local_experts",
        "moe.top_k": "num_experts_per_tok",
        "options.swiglu_alpha": "swiglu_alpha",
        "options.swiglu_limit": "swiglu_limit",
    }
    defaults = Llama.defaults | {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "intermediate_size": 2880,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    implied = {"qkv_bias": True, "sinks": True}
    aliases = {"num_experts": "num_local_experts"}
    has_mxfp4_experts = True
    only = Llama.only | {"attention_bias": True}

    def build(self, config: ModelConfig, options: Any, **keywords: Any) -> Transformer:
        if not config.moe.experts or config.moe.dense_layers or config.moe.every > 1:
            raise ValueError("gpt-oss has an MoE layer in every block: set model.moe.experts, and no dense layers.")
        activation = ClampedSwiglu(options.swiglu_alpha, options.swiglu_limit)
        moe = moe_keywords(config) | {"use_bias": True, "activation": activation}
        return super().build(config, options, **{"moe": moe, "out_bias": True} | keywords)

    def read_config(self, theirs: Json) -> Settings:
        if not theirs.get("rope_scaling") and theirs.get("rope_parameters") is None:
            theirs = theirs | {"rope_scaling": _YARN}
        return super().read_config(theirs)

    def write_config(self, ours: Settings) -> Json:
        return super().write_config(ours) | {"intermediate_size": ours["moe.ffn"]}

    def completed(self, theirs: Json, ours: Settings) -> Json:
        # OpenAI's own code reads the number of experts for each token under this name.
        return theirs | {name: ours["moe.top_k"] for name in theirs if name == "experts_per_token"}

    def rope_config(self, ours: Settings, name: str) -> Json:
        """A null would stand for YaRN."""
        return super().rope_config(ours, "rope_parameters" if ours["rope_scaling.kind"] == "none" else name)

    def attention_links(self, attention: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        return super().attention_links(attention, prefix, theirs) | {("sinks",): Link((f"{prefix}.self_attn.sinks",))}

    def mlp_links(self, mlp: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        if not isinstance(mlp, MoE):
            return {}
        up, down = f"{prefix}.mlp.experts.gate_up_proj", f"{prefix}.mlp.experts.down_proj"
        gates_first = np.arange(2 * mlp.up.kernel.shape[-1]).reshape(-1, 2).T.ravel()  # They alternate with the values.
        return {
            ("router",): Link.weights(prefix, "mlp.router"),
            ("logit_bias",): Link((f"{prefix}.mlp.router.bias",)),
            ("up", "kernel"): Link((up + "[{}]",), order=gates_first, inputs_first=True),
            ("up", "bias"): Link((up + "_bias[{}]",), order=gates_first),
            ("down", "kernel"): Link((down + "[{}]",), inputs_first=True),
            ("down", "bias"): Link((down + "_bias[{}]",)),
        }
