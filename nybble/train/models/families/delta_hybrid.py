"""What Qwen3-Next and Qwen3.5 share: Gated DeltaNet in most blocks, gated attention in the rest, and gains of 1 + w."""

import abc
import dataclasses
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from flax import nnx

from nybble.layers import Attention, GatedDeltaNet, MoE, Transformer
from nybble.train.config.model import ModelConfig
from nybble.train.errors import UserError
from nybble.train.models import family
from nybble.train.models.families.llama import moe_keywords
from nybble.train.models.families.local_global import GLOBAL, pattern_of, repeated
from nybble.train.models.families.qwen3 import Qwen3
from nybble.train.models.families.settings import Json, Settings
from nybble.train.models.links import Link, Links, moe_links, swiglu_links, within

LINEAR = "linear_attention"


def _every(period: int) -> list[Any]:
    """The pattern in which the last of every `period` blocks has softmax attention."""
    return [LINEAR] * (period - 1) + [GLOBAL]


def by_key_head(layer: GatedDeltaNet, *widths: int) -> np.ndarray:
    """The order that groups rows by key head, if they come in parts of which each head has so many rows."""
    ends = layer.key_heads * np.cumsum(widths)
    return np.hstack([part.reshape(layer.key_heads, -1) for part in np.split(np.arange(ends[-1]), ends[:-1])]).ravel()


class DeltaHybrid(Qwen3):
    """Its attention always has QK-norm and an output gate, and its MoE layers have one gated shared expert."""

    class Options(family.Options):
        layer_types: Annotated[list[Literal["linear_attention", "full_attention"]], pydantic.Field(min_length=1)] = (
            _every(4)
        )
        linear_heads: pydantic.PositiveInt = 32
        linear_key_heads: pydantic.PositiveInt = 16
        linear_key_dim: pydantic.PositiveInt = 128
        linear_value_dim: pydantic.PositiveInt = 128
        linear_taps: pydantic.PositiveInt = 4
        shared_ffn: pydantic.PositiveInt | None = None

    names = Qwen3.names | {
        "rotary_fraction": "partial_rotary_factor",
        "options.linear_heads": "linear_num_value_heads",
        "options.linear_key_heads": "linear_num_key_heads",
        "options.linear_key_dim": "linear_key_head_dim",
        "options.linear_value_dim": "linear_value_head_dim",
        "options.linear_taps": "linear_conv_kernel_dim",
    }
    defaults = Qwen3.defaults | {"num_attention_heads": 16, "head_dim": 256, "partial_rotary_factor": 0.25}
    only = Qwen3.only | {"attn_output_gate": True}
    skipped_tensors = "mtp.", "model.visual."
    layer_types = LINEAR, GLOBAL
    gain_offset = 1

    def build(self, config: ModelConfig, options: Any, **keywords: Any) -> Transformer:
        if config.latent.kv_rank:
            raise ValueError(f"model.architecture={self.architecture} has no latent attention.")
        if config.moe.shared_experts > 1:
            raise ValueError(
                f"model.architecture={self.architecture} has one shared expert; model.options.shared_ffn is its size."
            )
        names = "heads", "key_heads", "key_dim", "value_dim", "taps"
        linear = {"delta_net": {name: getattr(options, f"linear_{name}") for name in names}}
        own: dict[str, Any] = {"qk_norm": True, "output_gate": True}
        own["per_block"] = [linear if kind == LINEAR else {} for kind in repeated(options.layer_types, config.layers)]
        if config.moe.experts:
            shared = {"shared_experts": 1, "shared_ffn": options.shared_ffn, "shared_gate": True}
            own["moe"] = moe_keywords(config) | shared
        return super().build(config, options, **own | keywords)

    def read_config(self, theirs: Json) -> Settings:
        if given := theirs.get("layer_types"):
            pattern = pattern_of(theirs, "layer_types", given)
        elif (period := theirs.get("full_attention_interval", 4)) > 0:
            pattern = _every(period)
        else:
            raise UserError(f"full_attention_interval must be positive, not {period}")
        return super().read_config(theirs) | {"options.layer_types": pattern}

    def write_config(self, ours: Settings) -> Json:
        return super().write_config(ours) | {"layer_types": ours["options.layer_types"]}

    def spelt_out(self, ours: Settings) -> Settings:
        return ours | {
            "qk_norm": True,
            "moe.shared_experts": 1,
            "options.layer_types": repeated(ours["options.layer_types"], ours["layers"]),
            "options.shared_ffn": (ours["options.shared_ffn"] or ours["moe.ffn"]) if ours["moe.experts"] else None,
        }

    def completed(self, theirs: Json, ours: Settings) -> Json:
        """An export has no layers for multi-token prediction, so a server must not look for them."""
        return theirs | {name: 0 for name in theirs if name == "mtp_num_hidden_layers"}

    @abc.abstractmethod
    def projection_links(self, layer: GatedDeltaNet, prefix: str) -> Links:
        """The links of the layer's `qkvz` and `gates`, whose tensors' names start with `prefix`."""

    def attention_links(self, attention: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        if isinstance(attention, GatedDeltaNet):
            return self._delta_net_links(attention, f"{prefix}.linear_attn")
        links = super().attention_links(attention, prefix, theirs)
        if isinstance(attention, Attention):
            # q_proj has each head's query and then its gate. Ours has a group's gates and then its queries.
            size, groups = attention.head_dim, attention.kv_heads
            rows = 2 * attention.heads * size, groups * size, groups * size
            q, k, v = np.split(np.arange(sum(rows)), np.cumsum(rows[:2]))
            parts = q.reshape(-1, 2, size)[:, 1], q.reshape(-1, 2, size)[:, 0], k, v
            order = np.hstack([part.reshape(groups, -1) for part in parts]).ravel()
            for path in links.keys() & {("qkv", "kernel"), ("qkv", "bias")}:
                links[path] = dataclasses.replace(links[path], rows=rows, order=order)
        return links

    def _delta_net_links(self, layer: GatedDeltaNet, prefix: str) -> Links:
        channels = by_key_head(layer, layer.key_dim, layer.key_dim, layer.heads // layer.key_heads * layer.value_dim)
        return self.projection_links(layer, prefix) | {
            ("convolution",): Link((f"{prefix}.conv1d.weight",), order=channels, is_kernel=False),
            ("log_rate",): Link((f"{prefix}.A_log",), keeps_float32=True),
            ("step_bias",): Link((f"{prefix}.dt_bias",)),
            ("norm", "scale"): Link.weights(prefix, "norm"),  # Unlike the other norms' weights, these are the gains.
            ("out", "kernel"): Link.weights(prefix, "out_proj"),
        }

    def mlp_links(self, mlp: nnx.Module | None, prefix: str, theirs: Json) -> Links:
        if not isinstance(mlp, MoE):
            return super().mlp_links(mlp, prefix, theirs)
        links = moe_links(prefix := f"{prefix}.mlp")
        for layer, stack in ("up", "gate_up_proj"), ("down", "down_proj"):
            otherwise = Link((f"{prefix}.experts.{stack}[{{}}]",))
            links[layer, "kernel"] = dataclasses.replace(links[layer, "kernel"], otherwise=otherwise)
        links["shared_gate",] = Link.weights(prefix, "shared_expert_gate")
        return links | within(swiglu_links(f"{prefix}.shared_expert"), "shared")
