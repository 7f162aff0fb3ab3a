"""Which of transformers' tensors make up each of a Transformer's arrays. One table serves both directions."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nybble.layers import MLP, LatentAttention, MoE, Transformer

type Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Link:
    """Their tensors, one below another, with the rows put in our `order`, and for a kernel then transposed."""

    names: tuple[str, ...]
    """For experts, each has `{}` in place of the number."""
    rows: tuple[int, ...] | None = None
    """Of each, where they are not equal."""
    order: np.ndarray | None = None
    is_kernel: bool = True

    @property
    def is_stacked(self) -> bool:
        return "{}" in self.names[0]

    def shapes(self, ours: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Theirs, given that of one expert's or of the whole array."""
        total, *rest = (int(np.prod(ours[1:])), ours[0]) if self.is_kernel and len(ours) > 1 else ours
        return [(rows, *rest) for rows in self.rows or [total // len(self.names)] * len(self.names)]

    def join(self, read: Callable[[str], np.ndarray], shape: tuple[int, ...], expert: int = 0) -> np.ndarray:
        whole = np.concatenate([read(name.format(expert)) for name in self.names])
        whole = whole if self.order is None else whole[self.order]
        return (whole.T if self.is_kernel else whole).reshape(shape)

    def split(self, ours: np.ndarray, expert: int = 0) -> Iterator[tuple[str, np.ndarray]]:
        whole = ours.reshape(len(ours), -1).T if self.is_kernel and ours.ndim > 1 else ours
        whole = whole if self.order is None else whole[np.argsort(self.order)]
        ends = np.cumsum([shape[0] for shape in self.shapes(ours.shape)])
        return zip((name.format(expert) for name in self.names), np.split(whole, ends[:-1]), strict=True)


def links(model: Transformer, config: dict[str, Any]) -> dict[Path, Link]:
    """By the path of each parameter and router bias. `config` is their `config.json`."""
    found: dict[Path, Link] = {
        ("embedding",): Link(("model.embed_tokens.weight",), is_kernel=False),
        ("norm", "scale"): _weights("model", "norm"),
    }
    if model.head is not None:
        found["head", "kernel"] = Link(("lm_head.weight",))
    for index, block in enumerate(model.blocks):
        layer = f"model.layers.{index}"
        attention = _latent if isinstance(block.attention, LatentAttention) else _grouped_heads
        parts = {
            "attention_norm": {("scale",): _weights(layer, "input_layernorm")},
            "mlp_norm": {("scale",): _weights(layer, "post_attention_layernorm")},
            "attention": attention(block.attention, f"{layer}.self_attn", config),
            "mlp": _mlp(f"{layer}.mlp") if isinstance(block.mlp, MLP) else _mixture(block.mlp, layer, config),
        }
        found |= {("blocks", index, part, *path): link for part, own in parts.items() for path, link in own.items()}
    return found


def is_router_bias(path: Path) -> bool:
    return path[-2:] == ("mlp", "bias")


def placeholders(model: Transformer, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that DeepSeek always has and this model does not. As zeros, they change nothing."""
    shapes: dict[str, tuple[int, ...]] = {}
    for index, block in enumerate(model.blocks):
        if config["model_type"] == "deepseek_v3" and isinstance(block.mlp, MoE):
            prefix, (width, experts) = f"model.layers.{index}.mlp", block.mlp.router.shape
            if block.mlp.bias is None:
                shapes[f"{prefix}.gate.e_score_correction_bias"] = (experts,)
            if config.get("n_shared_experts") == 0:
                empty = {"gate_proj": (0, width), "up_proj": (0, width), "down_proj": (width, 0)}
                shapes |= {f"{prefix}.shared_experts.{name}.weight": shape for name, shape in empty.items()}
    return shapes


def _weights(prefix: str, *modules: str, **link: Any) -> Link:
    return Link(tuple(f"{prefix}.{module}.weight" for module in modules), **link)


def _grouped_heads(attention: Any, prefix: str, _: Any) -> dict[Path, Link]:
    rows = tuple(heads * attention.head_dim for heads in (attention.heads, attention.kv_heads, attention.kv_heads))
    by_group = [part.reshape(attention.kv_heads, -1) for part in np.split(np.arange(sum(rows)), np.cumsum(rows[:2]))]
    qkv = _weights(prefix, "q_proj", "k_proj", "v_proj", rows=rows, order=np.concatenate(by_group, 1).ravel())
    found: dict[Path, Link] = {("qkv", "kernel"): qkv, ("out", "kernel"): _weights(prefix, "o_proj")}
    if attention.qkv.bias is not None:
        found["qkv", "bias"] = dataclasses.replace(
            qkv, names=tuple(x.removesuffix("weight") + "bias" for x in qkv.names)
        )
    if attention.q_norm is not None:
        found |= {(name, "scale"): _weights(prefix, name) for name in ("q_norm", "k_norm")}
    return found


def _latent(attention: Any, prefix: str, config: dict[str, Any]) -> dict[Path, Link]:
    def order(heads: int, plain: int) -> np.ndarray | None:
        """DeepSeek turns neighbours together, where we pair the two halves."""
        rows = np.arange(heads * (plain + attention.sizes[0] - attention.head_dim)).reshape(heads, -1)
        parts = rows[:, :plain], rows[:, plain::2], rows[:, plain + 1 :: 2]
        return np.concatenate(parts, 1).ravel() if config.get("rope_interleave", True) else None

    q_up = "q_proj" if attention.q_down is None else "q_b_proj"
    found: dict[Path, Link] = {
        ("q_up", "kernel"): _weights(prefix, q_up, order=order(attention.heads, attention.head_dim)),
        ("kv_down", "kernel"): _weights(prefix, "kv_a_proj_with_mqa", order=order(1, attention.kv_rank)),
        ("kv_norm", "scale"): _weights(prefix, "kv_a_layernorm"),
        ("kv_up", "kernel"): _weights(prefix, "kv_b_proj"),
        ("out", "kernel"): _weights(prefix, "o_proj"),
    }
    if attention.q_down is not None:
        found |= {
            ("q_down", "kernel"): _weights(prefix, "q_a_proj"),
            ("q_norm", "scale"): _weights(prefix, "q_a_layernorm"),
        }
    return found


def _mlp(prefix: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> dict[Path, Link]:
    return {("up", "kernel"): _weights(prefix, gate, up), ("down", "kernel"): _weights(prefix, down)}


def _mixture(moe: MoE, layer: str, config: dict[str, Any]) -> dict[Path, Link]:
    is_mixtral = config["model_type"] == "mixtral"
    prefix = f"{layer}.block_sparse_moe" if is_mixtral else f"{layer}.mlp"
    found = _mlp(f"{prefix}.experts.{{}}", *("w1", "w3", "w2") * is_mixtral) | {("router",): _weights(prefix, "gate")}
    if moe.bias is not None:
        found["bias",] = Link((f"{prefix}.gate.e_score_correction_bias",))
    if moe.shared is not None:
        found |= {("shared", *path): link for path, link in _mlp(f"{prefix}.shared_experts").items()}
    return found
