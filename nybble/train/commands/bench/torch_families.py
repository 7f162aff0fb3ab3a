"""The blocks of gpt-oss and of Qwen3-Next in PyTorch, for the step in `torch_step.py`. Importing this needs PyTorch.

All is compiled but for flash-linear-attention's kernels, which run Gated DeltaNet's convolution, rule and gated norm.
Experts use PyTorch's grouped GEMM, and no gradient is scattered. Attention is cuDNN's or, in a window, FlexAttention.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")
flex: Any = importlib.import_module("torch.nn.attention.flex_attention")
functional, linear = torch.nn.functional, torch.nn.functional.linear
Tensor = Any
Weights = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


class _Gather(torch.autograd.Function):
    """x[sources]. `places` lists, for each row of x, all the rows that are copies of it."""

    @staticmethod
    def forward(context: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        context.save_for_backward(places)
        return x[sources]

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy[context.saved_tensors[0]].sum(1), None, None


class _AddBias(torch.autograd.Function):
    """x + bias[owners], with a matmul for the bias's gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor, owners: Tensor) -> Tensor:
        context.save_for_backward(owners)
        context.experts = len(bias)
        return x + bias[owners]

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        is_own = torch.arange(context.experts, device=dy.device)[:, None] == context.saved_tensors[0]
        return dy, is_own.to(dy.dtype) @ dy, None


class _CudnnWithSinks(torch.autograd.Function):
    """Causal attention. cuDNN's backward pass holds with sinks too, given the output and log-sum-exp that they give."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        out, total, *_, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0, True
        )
        of_heads = sinks.view(-1, *[1] * (total.ndim - 2))
        out = (out * torch.sigmoid(total - of_heads).view(*out.shape[:3], 1)).to(out.dtype)
        context.save_for_backward(q, k, v, out, torch.logaddexp(total, of_heads), seed, offset, sinks)
        return out

    @staticmethod
    def backward(context: Any, dout: Tensor) -> tuple[Tensor, ...]:
        q, k, v, out, total, seed, offset, sinks = context.saved_tensors
        dqkv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            dout, q, k, v, out, total, seed, offset, None, None, None, q.shape[2], q.shape[2], 0.0, True
        )
        shares = torch.exp(sinks[:, None] - total.view(out.shape[:3]))
        return *dqkv, -(shares * (dout.float() * out).sum(-1)).sum((0, 2))


class Blocks:
    """The blocks of one family. `model` is a config's section, and `tables` are RoPE's cosines and sines."""

    def __init__(self, model: Any, options: Any, tables: tuple[Tensor, Tensor]) -> None:
        self.width, self.heads, self.ffn, self.epsilon = model.width, model.heads, model.ffn, model.norm_epsilon
        self.kv_heads, self.size = model.kv_heads or model.heads, model.head_dim or model.width // model.heads
        self.experts, self.top_k, self.window = model.moe.experts, model.moe.top_k, model.window
        self.options, (self.cos, self.sin) = options, tables

    def mixer_shapes(self, kind: str) -> Shapes:
        """The parameters of the first half of a block whose layer type is `kind`."""
        raise NotImplementedError

    def moe_shapes(self) -> Shapes:
        width, experts = self.width, self.experts
        stacks = {"up": (experts, 2 * self.ffn, width), "down": (experts, width, self.ffn)}
        return {"gain": (width,), "router": (experts, width), **stacks}

    def mixer(self, kind: str, x: Tensor, weights: Weights) -> Tensor:
        raise NotImplementedError

    def moe(self, x: Tensor, weights: Weights) -> Tensor:
        raise NotImplementedError

    def __call__(self, x: Tensor, block: tuple[str, Weights, Weights]) -> Tensor:
        kind, of_mixer, of_moe = block
        return self._second_half(x, self.mixer(kind, x, of_mixer), of_moe)

    # Inductor otherwise makes the sum over ten experts a reduction, which runs several times slower than a gather.
    @torch.compile(dynamic=False, options={"unroll_reductions_threshold": 17})
    def _second_half(self, x: Tensor, mixed: Tensor, weights: Weights) -> Tensor:
        x = x + mixed
        return x + self.moe(self.normalize(x, weights["gain"]).flatten(0, 1), weights).view_as(x)

    def normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        return (functional.rms_norm(x.float(), gain.shape, eps=self.epsilon) * gain).to(x.dtype)

    def rope(self, x: Tensor) -> Tensor:
        pairs = self.cos.shape[-1]
        first, second, rest = x[..., :pairs].float(), x[..., pairs : 2 * pairs].float(), x[..., 2 * pairs :]
        turned = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return torch.cat([*(each.to(x.dtype) for each in turned), rest], -1)

    def routed(self, x: Tensor, logits: Tensor, weights: Weights, activate: Callable[..., Tensor]) -> Tensor:
        logits, choices = logits.float().topk(self.top_k)
        (owners, order), gates = choices.flatten().sort(), logits.softmax(-1)
        ends = torch.searchsorted(owners, torch.arange(self.experts, device=x.device), right=True).int()
        places = order.argsort()
        rows = _Gather.apply(x, order // self.top_k, places.view(len(x), -1))
        hidden = torch._grouped_mm(rows, weights["up"].to(x.dtype).mT, ends)
        if "up_bias" in weights:
            hidden = _AddBias.apply(hidden, weights["up_bias"].to(x.dtype), owners)
        rows = torch._grouped_mm(activate(*hidden.chunk(2, -1)), weights["down"].to(x.dtype).mT, ends)
        y = (_Gather.apply(rows, places, order[:, None]).view(len(x), self.top_k, -1) * gates[..., None]).sum(1)
        if "down_bias" in weights:
            y = y + gates.new_zeros(len(x), self.experts).scatter(1, choices, gates) @ weights["down_bias"]
        return y.to(x.dtype)


class GptOss(Blocks):
    @functools.cached_property
    def _near(self) -> Any:
        length, window = len(self.cos), self.window
        return flex.create_block_mask(
            lambda b, h, i, j: (i >= j) & (i - j < window), None, None, length, length, self.cos.device
        )

    def mixer_shapes(self, kind: str) -> Shapes:
        width, outputs = self.width, (self.heads + 2 * self.kv_heads) * self.size
        matrices = {"qkv": (outputs, width), "out": (width, self.heads * self.size)}
        return matrices | {"gain": (width,), "qkv_bias": (outputs,), "out_bias": (width,), "sinks": (self.heads,)}

    def moe_shapes(self) -> Shapes:
        shapes = super().moe_shapes()
        return shapes | {f"{name}_bias": shapes[name][:-1] for name in ("router", "up", "down")}

    def mixer(self, kind: str, x: Tensor, weights: Weights) -> Tensor:
        return self._attention(x, weights, self._near if kind == "sliding_attention" else None)

    @torch.compile(dynamic=False)
    def _attention(self, x: Tensor, weights: Weights, mask: Any) -> Tensor:
        qkv = linear(self.normalize(x, weights["gain"]), weights["qkv"], weights["qkv_bias"])
        q, k, v = qkv.unflatten(2, (-1, self.size)).split([self.heads, self.kv_heads, self.kv_heads], 2)
        q, k, v = (each.transpose(1, 2) for each in (self.rope(q), self.rope(k), v))
        attended = self.attend(q, k, v, weights["sinks"], mask)
        return linear(attended.transpose(1, 2).flatten(2), weights["out"], weights["out_bias"])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Any) -> Tensor:
        if mask is None:
            return _CudnnWithSinks.apply(q, k, v, sinks)
        out, more = flex.flex_attention(q, k, v, block_mask=mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
        return (out * torch.sigmoid(more.lse - sinks[:, None])[..., None]).to(out.dtype)

    def moe(self, x: Tensor, weights: Weights) -> Tensor:
        def activate(gate: Tensor, value: Tensor) -> Tensor:
            gate = gate.clamp(max=limit)
            return (value.clamp(-limit, limit) + 1) * gate * torch.sigmoid(alpha * gate)

        limit, alpha = self.options.swiglu_limit, self.options.swiglu_alpha
        return self.routed(x, linear(x, weights["router"], weights["router_bias"]), weights, activate)


class Qwen3Next(Blocks):
    """Gated DeltaNet has a matmul and a convolution for each of q, k and v, so that no kernel needs a copy of them."""

    def mixer_shapes(self, kind: str) -> Shapes:
        width, size, options = self.width, self.size, self.options
        if kind == "full_attention":
            matrices = {"qkv": (2 * (self.heads + self.kv_heads) * size, width), "out": (width, self.heads * size)}
            return matrices | {"gain": (width,), "q_gain": (size,), "k_gain": (size,)}
        heads, keys = options.linear_heads, options.linear_key_heads * options.linear_key_dim
        values = heads * options.linear_value_dim
        outputs = {"q": keys, "k": keys, "v": values, "z": values, "ba": 2 * heads}
        shapes: Shapes = {name: (count, width) for name, count in outputs.items()}
        shapes |= {f"{name}_taps": (outputs[name], options.linear_taps) for name in "qkv"}
        vectors = {"gain": width, "log_rate": heads, "step_bias": heads, "head_gain": options.linear_value_dim}
        return shapes | {"out": (width, values)} | {name: (count,) for name, count in vectors.items()}

    def moe_shapes(self) -> Shapes:
        width, ffn = self.width, self.options.shared_ffn or self.ffn
        shared = {"shared_up": (2 * ffn, width), "shared_down": (width, ffn), "shared_gate": (1, width)}
        return super().moe_shapes() | shared

    def mixer(self, kind: str, x: Tensor, weights: Weights) -> Tensor:
        if kind == "full_attention":
            return self._attention(x, weights)
        return linear(self.delta_net(weights, *self._project(x, weights)).flatten(2), weights["out"])

    @torch.compile(dynamic=False)
    def _attention(self, x: Tensor, weights: Weights) -> Tensor:
        projected = linear(self.normalize(x, weights["gain"]), weights["qkv"]).unflatten(2, (-1, self.size))
        q, gates, k, v = projected.split([self.heads] * 2 + [self.kv_heads] * 2, 2)
        q, k = self.rope(self.normalize(q, weights["q_gain"])), self.rope(self.normalize(k, weights["k_gain"]))
        by_head = (each.transpose(1, 2) for each in (q, k, v))
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        return linear((attended.transpose(1, 2) * torch.sigmoid(gates)).flatten(2), weights["out"])

    @torch.compile(dynamic=False)
    def _project(self, x: Tensor, weights: Weights) -> list[Tensor]:
        x = self.normalize(x, weights["gain"])
        *wide, ba = (linear(x, weights[name]) for name in ("q", "k", "v", "z", "ba"))
        b, a = ba.chunk(2, -1)
        return [*wide, -weights["log_rate"].exp() * functional.softplus(a.float() + weights["step_bias"]), b.sigmoid()]

    def delta_net(self, weights: Weights, q: Tensor, k: Tensor, v: Tensor, z: Tensor, *gates: Tensor) -> Tensor:
        convolve = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
        rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        gated_norm = importlib.import_module("fla.modules.norm.fused_norm_gate").rms_norm_gated
        sizes = self.options.linear_key_dim, self.options.linear_key_dim, self.options.linear_value_dim
        qkv = (
            convolve(x, weights[f"{name}_taps"], activation="silu")[0].unflatten(2, (-1, size))
            for name, x, size in zip("qkv", (q, k, v), sizes, strict=True)
        )
        mixed, _ = rule(*qkv, *gates, use_qk_l2norm_in_kernel=True, disable_recompute=True)
        return gated_norm(mixed, z.view_as(mixed), weights["head_gain"], None, eps=self.epsilon)

    def moe(self, x: Tensor, weights: Weights) -> Tensor:
        def activate(gate: Tensor, value: Tensor) -> Tensor:
            return functional.silu(gate) * value

        shared = linear(activate(*linear(x, weights["shared_up"]).chunk(2, -1)), weights["shared_down"])
        gate = torch.sigmoid(linear(x, weights["shared_gate"]))
        return self.routed(x, linear(x, weights["router"]), weights, activate) + gate * shared


FAMILIES = {"gpt_oss": GptOss, "qwen3_next": Qwen3Next}
