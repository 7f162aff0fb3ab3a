"""Llama: a pre-norm decoder with grouped-query attention, RoPE and SwiGLU. Most other families derive from it."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from flax import nnx

from nybble.layers import MLP, Attention, Transformer
from nybble.train.config.model import GROUPED_HEADS_KEYS, ModelConfig
from nybble.train.errors import UserError
from nybble.train.models.families.settings import Json, Settings, refuse_others
from nybble.train.models.family import Family
from nybble.train.models.links import Link, Links, swiglu_links, within


def moe_keywords(config: ModelConfig) -> dict[str, Any]:
    """The keywords of `layers.MoE` that the config gives."""
    return config.moe.model_dump(exclude={"dense_layers", "every"}, exclude_none=True)


class Llama(Family):
    """Builds a `layers.Transformer` from every key of the `model` section, MoE layers and latent attention included."""

    model_type: ClassVar[str | None] = "llama"
    class_name = "LlamaForCausalLM"
    names = {
        "vocab_size": "vocab_size",
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "ffn": "intermediate_size",
        "norm_epsilon": "rms_norm_eps",
        "tie_embeddings": "tie_word_embeddings",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
    }
    defaults = Family.defaults | {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "intermediate_size": 11008,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    only = Family.only | {
        "is_causal": True,
        "attention_bias": False,
        "attention_dropout": 0,
        "attention_chunk_size": None,
        "mlp_bias": False,
        "router_jitter_noise": 0,
        "use_sliding_window": False,
        "partial_rotary_factor": 1,
        "logit_scale": 1,
        "llama_4_scaling": None,
        "per_layer_config": None,
        "rope_interleaved": False,
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }

    transformer: ClassVar[Callable[..., Transformer]] = Transformer
    """The class that `build` makes, or a static method that chooses one."""
    activation: ClassVar[str] = "silu"
    """The `hidden_act` of its `config.json`. It describes the MLPs, and does not change them."""
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    """The entries that the `layer_types` of its `config.json` may have."""
    norm_names: ClassVar[dict[str, str]] = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    """The name in transformers of each of a block's norms."""

    def build(self, config: ModelConfig, options: Any, **keywords: Any) -> Transformer:
        moe, latent = config.moe, config.latent
        others = {"init_from", "architecture", "options", "freeze", "moe", "latent"}
        own = config.model_dump(exclude=others, exclude_none=True)
        own["loss_chunk"] = config.loss_chunk  # Its null is a choice, where the others' leave the default.
        if latent.kv_rank:
            own = {key: value for key, value in own.items() if key not in GROUPED_HEADS_KEYS}
            own["latent"] = latent.model_dump()
        if moe.experts:
            own["moe"] = moe_keywords(config)
        return type(self).transformer(dense_layers=moe.dense_layers, moe_every=moe.every, **own | keywords)

    def read_config(self, theirs: Json) -> Settings:
        refuse_others(theirs, {"hidden_act": self.activation})
        ours = super().read_config(theirs)
        if not (layer_types := set(theirs.get("layer_types") or [])).issubset(self.layer_types):
            listed = " and ".join(sorted(layer_types))
            raise UserError(f"layer_types with {listed} is not implemented for {self.model_type}")
        # Llama's masks ignore a window, but transformers' cache and vLLM obey it, so it has no one meaning.
        is_read = "sliding_window" in self.names.values()
        if not is_read and 0 < (theirs.get("sliding_window") or 0) < theirs["max_position_embeddings"]:
            refuse_others(theirs, {"sliding_window": None})
        return ours

    def write_config(self, ours: Settings) -> Json:
        return super().write_config(ours) | {"hidden_act": self.activation}

    def links(self, model: Transformer, theirs: Json) -> Links:
        links: Links = {
            ("embedding",): Link(("model.embed_tokens.weight",), is_kernel=False),
            ("norm", "scale"): self.gain_link("model", "norm"),
        }
        if model.head is not None:
            links["head", "kernel"] = Link((self.head_tensor,))
        for index, block in enumerate(model.blocks):
            links |= within(self.block_links(block, f"model.layers.{index}", theirs), "blocks", index)
        return links

    def gain_link(self, prefix: str, norm: str) -> Link:
        """The link of the gains of the norm `PREFIX.NORM`."""
        return Link((f"{prefix}.{norm}.weight",), offset=self.gain_offset)

    def block_links(self, block: nnx.Module, prefix: str, theirs: Json) -> Links:
        """The links of one block, whose tensors' names start with `prefix`."""
        return {
            **{(norm, "scale"): self.gain_link(prefix, name) for norm, name in self.norm_names.items()},
            **within(self.attention_links(getattr(block, "attention", None), prefix, theirs), "attention"),
            **within(self.mlp_links(getattr(block, "mlp", None), prefix, theirs), "mlp"),
        }

    def attention_links(self, attention: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        """The links of a block's attention, or none if the family does not know its class. `prefix` is the block's."""
        if not isinstance(attention, Attention):
            return {}
        prefix, kv_heads = f"{prefix}.self_attn", attention.kv_heads
        rows = tuple(heads * attention.head_dim for heads in (attention.heads, kv_heads, kv_heads))
        # Our one kernel holds, for each key-value head in turn, its query heads, its key and its value.
        by_group = [part.reshape(kv_heads, -1) for part in np.split(np.arange(sum(rows)), np.cumsum(rows[:2]))]
        modules = [f"{prefix}.{name}_proj" for name in "qkv"]
        qkv = Link(tuple(f"{module}.weight" for module in modules), rows, np.concatenate(by_group, 1).ravel())
        links: Links = {("qkv", "kernel"): qkv, ("out", "kernel"): Link.weights(prefix, "o_proj")}
        if attention.qkv.bias is not None:
            links["qkv", "bias"] = dataclasses.replace(qkv, names=tuple(f"{module}.bias" for module in modules))
        if attention.out.bias is not None:
            links["out", "bias"] = Link((f"{prefix}.o_proj.bias",))
        if attention.q_norm is not None:
            links |= {(name, "scale"): self.gain_link(prefix, name) for name in ("q_norm", "k_norm")}
        return links

    def mlp_links(self, mlp: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        """The links of a block's MLP, or none if the family does not know its class. `prefix` is the block's."""
        return swiglu_links(f"{prefix}.mlp") if isinstance(mlp, MLP) else {}
