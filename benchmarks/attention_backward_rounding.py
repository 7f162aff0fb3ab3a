"""What each matmul of attention's backward pass would cost in accuracy if it ran in FP8, on a pretrained Llama.

It takes the real q, k, v and output gradient of every layer, for the first 1,024 tokens of a text. Each row rounds
what `mxfp8` attention rounds and the operands of one more product, under a scale for each 128 elements that are summed.
Errors are relative to float32, as the median and the worst over the layers.

Usage: python benchmarks/attention_backward_rounding.py HuggingFaceTB/SmolLM2-135M-Instruct TEXT_FILE
It needs `safetensors`, and runs on a CPU.
"""

import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download
from safetensors.flax import load_file

import nybble
from nybble.framework import attention_modes
from nybble.framework.attention_modes import BLOCK
from nybble.framework.formats import FORMATS
from nybble.train.data import DataConfig, open_tokenizer

TOKENS = 1024
FP8 = FORMATS["fp8_per_token"]
CASES = {"as defined": "", "dP = dO V": "dp", "dV = P dO": "dv", "dK = dS Q": "dk", "dQ = dS K": "dq"}


def attention_inputs(folder: Path, text: str) -> Iterator[list[jax.Array]]:
    """Each layer's q, k, v and dO, as [heads, seq, size]."""
    config = json.loads((folder / "config.json").read_text())
    weights = jax.tree.map(jnp.float32, load_file(folder / "model.safetensors"))
    tokenizer = open_tokenizer(DataConfig(train="builtin:random", tokenizer=folder, end_token=0))
    ids = jnp.int32(tokenizer.encode_batch([text])[0][: TOKENS + 1])
    heads, size = config["num_attention_heads"], config["hidden_size"] // config["num_attention_heads"]
    angles = jnp.arange(TOKENS)[:, None, None] * config["rope_theta"] ** -jnp.linspace(0, 1, size // 2, endpoint=False)

    def norm(x: jax.Array, name: str) -> jax.Array:
        return (
            x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def project(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[f"{name}_proj.weight"].T

    def rotate(x: jax.Array) -> jax.Array:
        turned = jax.lax.complex(*jnp.split(x, 2, -1)) * jnp.exp(1j * angles)
        return jnp.concatenate([turned.real, turned.imag], -1)

    def loss(probes: jax.Array) -> tuple[jax.Array, list[list[jax.Array]]]:
        x, seen = weights["model.embed_tokens.weight"][ids[:-1]], []
        for index, probe in enumerate(probes):
            layer = f"model.layers.{index}"
            h = norm(x, f"{layer}.input_layernorm")
            q, k, v = (project(h, f"{layer}.self_attn.{name}").reshape(TOKENS, -1, size) for name in "qkv")
            seen.append([rotate(q), rotate(k), v])
            attended = nybble.attention(*(each[None] for each in seen[-1]))[0] + probe
            x += project(attended.reshape(TOKENS, -1), f"{layer}.self_attn.o")
            h = norm(x, f"{layer}.post_attention_layernorm")
            gated = jax.nn.silu(project(h, f"{layer}.mlp.gate")) * project(h, f"{layer}.mlp.up")
            x += project(gated, f"{layer}.mlp.down")
        logits = norm(x, "model.norm") @ weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean(), seen

    probes = jnp.zeros((config["num_hidden_layers"], TOKENS, heads, size))
    (value, seen), douts = jax.value_and_grad(loss, has_aux=True)(probes)
    print(f"The model's loss is {value:.3f}.")
    for qkv, dout in zip(seen, douts, strict=True):
        yield [jnp.repeat(x, heads // x.shape[1], 1).swapaxes(0, 1) for x in (*qkv, dout)]


def in_blocks(x: jax.Array) -> jax.Array:
    return nybble.quantize(x, "fp8_blockwise").dequantize()


@functools.partial(jax.jit, static_argnums=0)
def gradients(case: str | None, q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> list[jax.Array]:
    """Unscaled dq, dk and dv. With no case, nothing is rounded."""
    positions, rounded_v = jnp.arange(TOKENS), v
    rounded = (positions[:, None] // BLOCK > positions // BLOCK) & (case is not None)
    if case is not None:
        q, k = (jnp.float32(attention_modes.round_heads(x, FP8)) for x in (q, k))
        rounded_v = jnp.float32(attention_modes.round_values(v[:, :, None], FP8)[:, :, 0])
    p = jax.nn.softmax(q @ k.mT * q.shape[2] ** -0.5, where=positions[:, None] >= positions)
    out = jnp.where(rounded, attention_modes.round_weights(p, FP8), 0) @ rounded_v + jnp.where(rounded, 0, p) @ v
    for_dp = in_blocks(dout) if case == "dp" else dout
    ds = p * (jnp.where(rounded, for_dp @ rounded_v.mT, for_dp @ v.mT) - jnp.sum(for_dp * out, -1, keepdims=True))

    def product(name: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return in_blocks(left) @ in_blocks(right.mT).mT if name == case else left @ right

    return [product("dq", ds, k), product("dk", ds.mT, q), product("dv", p.mT, dout)]


if __name__ == "__main__":
    model = Path(snapshot_download(sys.argv[1], allow_patterns=["config.json", "model.safetensors", "tokenizer.json"]))
    errors = []
    for arrays in attention_inputs(model, Path(sys.argv[2]).read_text()[: 20 * TOKENS]):
        exact, *others = (np.array(gradients(case, *arrays)).reshape(3, -1) for case in (None, *CASES.values()))
        errors.append(np.linalg.norm(np.array(others) - exact, axis=-1) / np.linalg.norm(exact, axis=-1))
    print(f"{'':12}" + "".join(f"{name:>16}" for name in ("dq", "dk", "dv")))
    for name, medians, worsts in zip(CASES, np.median(errors, 0), np.max(errors, 0), strict=True):
        print(f"{name:12}" + "".join(f"{a:9.1%},{b:6.1%}" for a, b in zip(medians, worsts, strict=True)))
