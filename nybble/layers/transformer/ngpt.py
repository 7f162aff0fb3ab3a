"""nGPT (arXiv 2410.01131): a decoder whose activations and weights lie on the unit sphere.

No element then exceeds 1, which is what recipe `nvfp4_ngpt` relies on.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nybble.framework.activations import swiglu
from nybble.framework.padding import pad_to_multiple
from nybble.layers.attention import Attention
from nybble.layers.linear import linear_layers, subkey
from nybble.layers.mlp import MLP
from nybble.layers.norm import Input
from nybble.layers.remat import keeps_only_inputs
from nybble.layers.transformer import Block, Transformer
from nybble.parallel.axis import NO_AXIS, Axis

_FIRST_STEP_SIZE = 0.05


class Gain(nnx.Module):
    """A learned vector that starts at `value`. It is stored rescaled to start at `stored`, which sets its effective
    learning rate."""

    def __init__(self, size: int, value: float, stored: float) -> None:
        self.factor, self.scale = value / stored, nnx.Param(jnp.full(size, stored, jnp.float32), weight_decay=False)

    def __call__(self) -> jax.Array:
        return self.scale[...] * self.factor


class NormalizedAttention(Attention):
    def __init__(self, width: int, heads: int, **attention: Any) -> None:
        super().__init__(width, heads, **attention)
        self.options = dataclasses.replace(self.options, scale=math.sqrt(self.head_dim))
        self.gain = Gain(self.kv_heads * self.head_dim, 1, width**-0.5)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
        gain = self.axes.tensor.local_slice(self.gain().reshape(self.kv_heads, -1), 0)
        q, k = _scaled_unit(q, jnp.repeat(gain, self.heads // self.kv_heads, 0)), _scaled_unit(k, gain)
        # The block normalises the projection's output, so a unit input changes nothing but what is quantised.
        return keeps_only_inputs(functools.partial(_unit, across=self.axes.tensor))(
            super().attend(q, k, v, segment_ids)
        )


class NormalizedMLP(MLP):
    def __init__(self, width: int, ffn: int, **mlp: Any) -> None:
        super().__init__(width, ffn, **mlp)
        self.gain = Gain(2 * ffn, math.sqrt(width), 1)

    def __call__(self, x: Input, key: jax.Array | None = None) -> jax.Array:
        @keeps_only_inputs
        def activate(hidden: jax.Array, gain: jax.Array) -> jax.Array:
            return _unit(swiglu(hidden * gain), tensor).astype(hidden.dtype)

        tensor = self.up.split.outputs
        gain = tensor.local_slice(self.gain().reshape(2, -1), 1).ravel()
        return self.down(activate(self.up(x, subkey(key, 0)), gain), subkey(key, 1))


class NormalizedBlock(Block):
    """Attention and the MLP each propose a point on the sphere, and the stream takes a learned step towards it."""

    forward_order = {"attention": ("attention", "attention_step"), "mlp": ("mlp", "mlp_step")}

    def __init__(self, width: int, heads: int, ffn: int, **options: Any) -> None:
        others = {name: options.pop(name, None) for name in ("moe", "latent", "delta_net", "sparsity", "qk_norm")}
        if unsupported := [name for name, value in others.items() if value]:
            raise ValueError(f"nGPT has no {' and no '.join(unsupported)}.")
        shared = {name: options[name] for name in ("recipe", "backend", "kernel_init", "rngs") if name in options}
        self.attention, self.mlp = NormalizedAttention(width, heads, **options), NormalizedMLP(width, ffn, **shared)
        self.width = width
        self.attention_step, self.mlp_step = (Gain(width, _FIRST_STEP_SIZE, width**-0.5) for _ in range(2))

    def _forward(
        self, x: jax.Array, segment_ids: jax.Array | None, positions: jax.Array | None, key: jax.Array | None
    ) -> jax.Array:
        x = _step(x, self.attention(x, segment_ids, positions, subkey(key, 0)), self.attention_step())
        return _step(x, self.mlp(x, subkey(key, 1)), self.mlp_step())


class NormalizedTransformer(Transformer):
    """Takes the keywords of `Transformer`, for dense blocks and an untied head. Call `constrain` after each update."""

    block_type = NormalizedBlock

    def __init__(self, *, vocab_size: int, width: int, tie_embeddings: bool = False, **transformer: Any) -> None:
        if tie_embeddings:
            raise ValueError("nGPT has no tie_embeddings.")
        super().__init__(vocab_size=vocab_size, width=width, **transformer)
        del self.norm
        self.gain = Gain(vocab_size, 1, width**-0.5)
        self.constrain()

    def logits(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        assert self.head is not None
        return (self.head(x, key) * self._own_gain()).astype(x.dtype)

    def _factors(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        assert self.head is not None
        return x, self.head.kernel[...] * self._own_gain()

    def _own_gain(self) -> jax.Array:
        return self.axes.tensor.local_slice(pad_to_multiple(self.gain(), self.axes.tensor.size), 0)

    def constrain(self) -> None:
        """Normalises every matrix along the model's width, unless it is frozen."""
        for path, layer in linear_layers(self).items():
            if not layer.is_frozen:
                layer.kernel[...] = _unit(layer.kernel[...], axis=-1 if path.endswith(("out", "down")) else 0)
        self.embedding[...] = _unit(self.embedding[...])


def _unit(x: jax.Array, across: Axis = NO_AXIS, axis: int = -1) -> jax.Array:
    """Normalises x to unit length along `axis`, which the mesh axis `across` may split. Zeros stay zeros."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(across.sum(jnp.sum(wide * wide, axis, keepdims=True)) + 1e-12)).astype(x.dtype)


@keeps_only_inputs
def _scaled_unit(x: jax.Array, gain: jax.Array) -> jax.Array:
    return (_unit(x.astype(jnp.float32)) * gain).astype(x.dtype)


@keeps_only_inputs
def _step(x: jax.Array, proposal: jax.Array, size: jax.Array) -> jax.Array:
    return _unit(x + jnp.abs(size) * (_unit(proposal.astype(jnp.float32)) - x)).astype(x.dtype)
