"""Prints, as JSON, how far the blocks in `bench/torch_families.py` are from transformers'. Usage: FAMILY DEVICE

It runs in an interpreter that has PyTorch and transformers, and need not have nybble. On a CPU, plain definitions stand
in for the kernels that need a GPU.
"""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from torch.nn import functional

family, device = sys.argv[1:]
WIDTH, FFN, HEADS, SIZE, LENGTH, EXPERTS, WINDOW, LINEAR_SIZE = 128, 64, 4, 64, 256, 4, 40, 128
KINDS = ["sliding_attention" if family == "gpt_oss" else "linear_attention", "full_attention"]
# BF16 would flip some of the router's choices, so on a GPU every token takes every expert.
TOP_K = 2 if device == "cpu" else EXPERTS


def attend(self, q, k, v, sinks, mask):
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    seen = distance >= 0 if mask is None else mask.mask_mod(0, 0, torch.arange(LENGTH)[:, None], torch.arange(LENGTH))
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    logits = (q @ k.mT / SIZE**0.5).masked_fill(~seen, -torch.inf)
    return logits.softmax(-1) @ v * torch.sigmoid(logits.logsumexp(-1) - sinks[:, None])[..., None]


def rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, disable_recompute):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    q, k = (each.repeat_interleave(2, 2) for each in (q, k))
    return torch_chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)


def convolve(x, taps, activation):
    y = functional.conv1d(functional.pad(x.mT, (taps.shape[1] - 1, 0)), taps[:, None], groups=len(taps))
    return getattr(functional, activation)(y.mT), None


def gated_norm(x, z, gain, bias, eps):
    return functional.rms_norm(x, gain.shape, gain, eps) * functional.silu(z)


def gpt_oss(layer, kind):
    def joined(name):
        return torch.cat([getattr(getattr(attention, f"{each}_proj"), name) for each in "qkv"])

    attention, experts, order = layer.self_attn, layer.mlp.experts, torch.arange(2 * FFN).view(-1, 2).T.flatten()
    mixer = {"gain": layer.input_layernorm.weight, "qkv": joined("weight"), "qkv_bias": joined("bias")}
    mixer |= {"out": attention.o_proj.weight, "out_bias": attention.o_proj.bias, "sinks": attention.sinks}
    moe = {"gain": layer.post_attention_layernorm.weight, "router": layer.mlp.router.weight}
    moe |= {"up": experts.gate_up_proj[..., order].mT, "up_bias": experts.gate_up_proj_bias[:, order]}
    moe |= {"down": experts.down_proj.mT, "down_bias": experts.down_proj_bias, "router_bias": layer.mlp.router.bias}
    return mixer, moe


def qwen3_next(layer, kind):
    def parts(weight, *sizes):
        return [each.flatten(0, 1) for each in weight.view(-1, sum(sizes), WIDTH).split(sizes, 1)]

    mixer, mlp, shared = {"gain": 1 + layer.input_layernorm.weight}, layer.mlp, layer.mlp.shared_expert
    if kind == "full_attention":
        own = layer.self_attn
        mixer["qkv"] = torch.cat([*parts(own.q_proj.weight, SIZE, SIZE), own.k_proj.weight, own.v_proj.weight])
        mixer |= {"out": own.o_proj.weight, "q_gain": 1 + own.q_norm.weight, "k_gain": 1 + own.k_norm.weight}
    else:
        own = layer.linear_attn
        mixer |= zip("qkvz", parts(own.in_proj_qkvz.weight, *(LINEAR_SIZE * n for n in (1, 1, 2, 2))), strict=True)
        taps = own.conv1d.weight[:, 0].split([len(mixer[name]) for name in "qkv"])
        mixer |= zip(("q_taps", "k_taps", "v_taps"), taps, strict=True)
        mixer |= {"ba": torch.cat(parts(own.in_proj_ba.weight, 2, 2)), "out": own.out_proj.weight}
        mixer |= {"log_rate": own.A_log, "step_bias": own.dt_bias, "head_gain": own.norm.weight}
    moe = {"gain": 1 + layer.post_attention_layernorm.weight, "router": mlp.gate.weight}
    moe |= {"up": mlp.experts.gate_up_proj, "down": mlp.experts.down_proj, "shared_down": shared.down_proj.weight}
    moe["shared_up"] = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])
    return mixer, moe | {"shared_gate": mlp.shared_expert_gate.weight}


sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": SIZE}
sizes |= {"num_hidden_layers": 2, "layer_types": KINDS, "vocab_size": 8, "num_experts_per_tok": TOP_K}
if family == "gpt_oss":
    sizes |= {"num_local_experts": EXPERTS, "intermediate_size": FFN, "sliding_window": WINDOW}
else:
    sizes |= {"num_experts": EXPERTS, "moe_intermediate_size": FFN, "shared_expert_intermediate_size": FFN}
    sizes |= {"linear_num_value_heads": 4, "linear_num_key_heads": 2}
torch.manual_seed(0)
sys.modules["fla"] = None  # transformers would otherwise use its kernels, even on a CPU.
config = transformers.AutoConfig.for_model(family, **sizes)
theirs = transformers.AutoModel.from_config(config, attn_implementation="eager", experts_implementation="eager")
for parameter in theirs.parameters():
    parameter.data += torch.randn_like(parameter) * (0.07 if parameter.ndim > 1 else 0.3)
x, cotangent = torch.randn(2, LENGTH, WIDTH, requires_grad=True), torch.randn(2, LENGTH, WIDTH)
expected = theirs(inputs_embeds=x, use_cache=False).last_hidden_state
del sys.modules["fla"]

if device == "cpu":
    torch.compiler.set_stance("force_eager")
    kernels = SimpleNamespace(causal_conv1d=convolve, chunk_gated_delta_rule=rule, rms_norm_gated=gated_norm)
    for name in ("modules.causal_conv1d", "ops.gated_delta_rule", "modules.norm.fused_norm_gate"):
        sys.modules[f"fla.{name}"] = kernels
peers = runpy.run_path(str(Path(__file__).parents[3] / "nybble/train/commands/bench/torch_families.py"))
if device == "cpu":
    peers["GptOss"].attend = attend
model = SimpleNamespace(width=WIDTH, heads=HEADS, kv_heads=2, head_dim=SIZE, ffn=FFN, window=WINDOW)
model.norm_epsilon, model.moe = config.rms_norm_eps, SimpleNamespace(experts=EXPERTS, top_k=TOP_K)
options = SimpleNamespace(swiglu_limit=7.0, swiglu_alpha=1.702, shared_ffn=None, linear_heads=4, linear_key_heads=2)
options.linear_key_dim, options.linear_value_dim, options.linear_taps = LINEAR_SIZE, LINEAR_SIZE, 4
pairs = SIZE // (2 if family == "gpt_oss" else 8)
tables = [each[0, :, None, :pairs].to(device) for each in theirs.rotary_emb(x, torch.arange(LENGTH)[None])]
blocks = peers["FAMILIES"][family](model, options, tables)
y = x.to(device, torch.float32 if device == "cpu" else torch.bfloat16)
for layer, kind in zip(theirs.layers, KINDS, strict=True):
    halves = globals()[family](layer, kind)
    shapes = [{name: tuple(each.shape) for name, each in half.items()} for half in halves]
    assert shapes == [blocks.mixer_shapes(kind), blocks.moe_shapes()]
    halves = [{name: each.contiguous().to(device) for name, each in half.items()} for half in halves]
    with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
        y = blocks(y, (kind, *halves))
actual = theirs.norm(y.float().cpu())

inputs = {"x": x} | {name: each for name, each in theirs.named_parameters() if "embed_tokens" not in name}
found = [[each, *torch.autograd.grad(each, list(inputs.values()), cotangent)] for each in (actual, expected)]
errors = [float(((ours - right).norm() / right.norm()).detach()) for ours, right in zip(*found, strict=True)]
print(json.dumps(dict(zip(["output", *inputs], errors, strict=True))))
