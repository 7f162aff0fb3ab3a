"""Qwen3.5's text model: the blocks of Qwen3-Next with dense MLPs, and four tensors for Gated DeltaNet's projections."""

import dataclasses
from typing import Any

from nybble.layers import GatedDeltaNet, Transformer
from nybble.layers.layer import modules_of
from nybble.train.config.model import ModelConfig
from nybble.train.models.families.delta_hybrid import DeltaHybrid, by_key_head
from nybble.train.models.links import Link, Links


class Qwen35(DeltaHybrid):
    model_type = "qwen3_5_text"
    class_name = "Qwen3_5ForCausalLM"
    other_types = ("qwen3_5",)
    defaults = DeltaHybrid.defaults | {"vocab_size": 248320, "intermediate_size": 12288, "num_key_value_heads": 4}

    def build(self, config: ModelConfig, options: Any, **keywords: Any) -> Transformer:
        model = super().build(config, options, **keywords)
        for layer in modules_of(model, GatedDeltaNet).values():  # Each of the two tensors takes an adapter of its own.
            *qkv, z = layer.qkvz.fused
            layer.qkvz.fused, layer.qkvz.part_names = (sum(qkv), z), ("qkv", "z")
        return model

    def projection_links(self, layer: GatedDeltaNet, prefix: str) -> Links:
        group = layer.heads // layer.key_heads
        *qkv, z = layer.key_dim, layer.key_dim, group * layer.value_dim, group * layer.value_dim
        qkvz, gates = Link.weights(prefix, "in_proj_qkv", "in_proj_z"), Link.weights(prefix, "in_proj_b", "in_proj_a")
        rows = layer.key_heads * sum(qkv), layer.key_heads * z
        return {
            ("qkvz", "kernel"): dataclasses.replace(qkvz, rows=rows, order=by_key_head(layer, *qkv, z)),
            ("gates",): dataclasses.replace(gates, order=by_key_head(layer, group, group)),
        }
