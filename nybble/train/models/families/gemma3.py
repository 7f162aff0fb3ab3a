"""Gemma 3: norms on both sides of each sublayer, GeGLU, scaled embeddings, and a window in most blocks."""

from typing import Any

import jax
import jax.numpy as jnp
import pydantic

from nybble.framework.activations import geglu
from nybble.layers import Transformer
from nybble.train.config.model import ModelConfig
from nybble.train.errors import UserError
from nybble.train.models import family
from nybble.train.models.families.llama import Llama
from nybble.train.models.families.local_global import LayerTypes, TwoRopes, every
from nybble.train.models.families.settings import Json, Settings, refuse_others


class Gemma(Transformer):
    """Multiplies its embeddings by the root of the width, which is first rounded to the activations' type."""

    def embed(self, token_ids: jax.Array) -> jax.Array:
        x = super().embed(token_ids)
        return x * jnp.asarray(x.shape[-1] ** 0.5, x.dtype)


class CappedGemma(Gemma):
    """Its logits are `logit_cap * tanh(logits / logit_cap)`, which rules out the fused loss."""

    def __init__(self, *, logit_cap: float, **transformer: Any) -> None:
        super().__init__(**transformer)
        self.logit_cap = logit_cap

    def logits(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        logits = super().logits(x, key)
        return (self.logit_cap * jnp.tanh(logits.astype(jnp.float32) / self.logit_cap)).astype(logits.dtype)


def _gemma(*, logit_cap: float | None, **keywords: Any) -> Transformer:
    return CappedGemma(logit_cap=logit_cap, **keywords) if logit_cap else Gemma(**keywords)


class Gemma3(TwoRopes):
    class Options(family.Options):
        layer_types: LayerTypes = every(6)
        local_rope_base: pydantic.PositiveFloat = 10_000.0
        query_scalar: pydantic.PositiveInt | None = None
        """Attention's logits are divided by the root of this. Null takes the size of a head."""
        logit_cap: pydantic.PositiveFloat | None = None

    model_type = "gemma3_text"
    class_name = "Gemma3ForCausalLM"
    other_types = ("gemma3",)
    skipped_tensors = "vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."
    names = TwoRopes.names | {
        "options.query_scalar": "query_pre_attn_scalar",
        "options.logit_cap": "final_logit_softcapping",
    }
    defaults = Llama.defaults | {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
    }
    implied = {"qk_norm": True}
    # transformers stores a cap on attention's logits and never applies it, whereas vLLM does.
    only = Llama.only | {"use_bidirectional_attention": False, "attn_logit_softcapping": None}
    transformer = staticmethod(_gemma)
    activation = "gelu_pytorch_tanh"
    gain_offset = 1
    local_base_name = "rope_local_base_freq"
    norm_names = {
        "attention_norm": "input_layernorm",
        "attention_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    }

    def build(self, config: ModelConfig, options: Any, **keywords: Any) -> Transformer:
        if config.moe.experts:
            raise ValueError("Gemma 3 has no MoE layers.")
        scale = options.query_scalar and options.query_scalar**-0.5
        own = {"norms": "both", "activation": geglu, "scale": scale}
        return super().build(config, options, logit_cap=options.logit_cap, **own | keywords)

    def text_config(self, theirs: Json) -> Json:
        text = super().text_config(theirs)
        refuse_others(text, {"final_logit_softcapping": None})  # The multimodal class in transformers ignores it.
        return text

    def usual_layer_types(self, theirs: Json) -> list[str]:
        return every(theirs.get("sliding_window_pattern") or 6)

    def read_config(self, theirs: Json) -> Settings:
        refuse_others(theirs, {"hidden_activation": self.activation})
        return super().read_config(theirs | {"hidden_act": None})

    def write_config(self, ours: Settings) -> Json:
        theirs = super().write_config(ours)
        return {"hidden_activation": theirs.pop("hidden_act")} | theirs

    def completed(self, theirs: Json, ours: Settings) -> Json:
        if ours["width"] % ours["heads"]:
            raise UserError("transformers' Gemma 3 needs model.heads to divide model.width")
        return theirs

    def spelt_out(self, ours: Settings) -> Settings:
        return super().spelt_out(ours) | {"options.query_scalar": ours["options.query_scalar"] or ours["head_dim"]}
