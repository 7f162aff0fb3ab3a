"""Multi-head latent attention, as in DeepSeek-V2 and V3."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nybble.framework.recipes import Recipe
from nybble.layers.attention import SelfAttention
from nybble.layers.attention.rope import Rope
from nybble.layers.linear import DEFAULT_INIT, Linear, subkey
from nybble.layers.norm import RMSNorm
from nybble.pallas_kernels.attention.call import Options


class LatentAttention(SelfAttention):
    """Causal self-attention whose keys and values are expanded from one vector of `kv_rank` numbers per token.

    Queries pass through `q_rank` numbers likewise, unless that is None. A head of q or k is `head_dim` numbers with no
    position and then `rope_dim` rotary ones; the heads of k share their rotary part. The defaults are DeepSeek-V3's.
    `epsilon`, if given, replaces `norm_epsilon`, so that a block's latent norms can differ from its other norms.
    """

    tensor_parallel = {"q_up": "column", "kv_up": "column", "out": "row"}
    fused_when_served = "q_down", "kv_down"

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        q_rank: int | None = 1536,
        kv_rank: int = 512,
        head_dim: int = 128,
        rope_dim: int = 64,
        value_dim: int = 128,
        rope_base: float = 10_000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        norm_epsilon: float = 1e-6,
        epsilon: float | None = None,
        scale: float | None = None,
        deterministic: bool = False,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        precision: str = "bf16",
        attention_backend: str = "auto",
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        if rope_dim % 2 or rope_dim <= 0:
            raise ValueError(f"Rotary positions need a positive, even rope_dim, not {rope_dim}.")
        self.head_dim, self.kv_rank, self.rope = head_dim, kv_rank, Rope.of(rope_base, rope_scaling)
        options = Options(precision=precision, scale=scale, deterministic=deterministic)
        super().__init__((heads, heads), (head_dim + rope_dim, value_dim), options, attention_backend, sinks=False)
        linear = functools.partial(Linear, recipe=recipe, backend=backend, kernel_init=kernel_init, rngs=rngs)
        self.q_down = linear(width, q_rank) if q_rank else None
        self.q_norm = RMSNorm(q_rank, epsilon=epsilon or norm_epsilon) if q_rank else None
        self.q_up = linear(q_rank or width, heads * (head_dim + rope_dim))
        self.kv_down = linear(width, kv_rank + rope_dim)
        self.kv_norm = RMSNorm(kv_rank, epsilon=epsilon or norm_epsilon)
        self.kv_up = linear(kv_rank, heads * (head_dim + value_dim))
        self.kv_down.fused, self.kv_up.fused = (kv_rank, rope_dim), (head_dim, value_dim)
        self.out = linear(heads * value_dim, width)

    def __call__(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """x is [batch, seq, width]; `segment_ids` and `positions` are [batch, seq]."""
        tensor = self.axes.tensor
        batch, length, heads = len(x), x.shape[1] * tensor.size, self.heads // tensor.size
        positions = jnp.arange(length)[None] if positions is None else positions

        def split_heads(projected: jax.Array) -> list[jax.Array]:
            return jnp.split(projected.reshape(batch, length, heads, -1), [self.head_dim], 3)

        q_latent = x if self.q_down is None or self.q_norm is None else self.q_norm(self.q_down(x, subkey(key, 0)))
        q, q_rotary = split_heads(self.q_up(q_latent, subkey(key, 1)))
        kv_latent, k_rotary = jnp.split(self.kv_down(x, subkey(key, 2)), [self.kv_rank], 2)
        k, v = split_heads(self.kv_up(self.kv_norm(kv_latent), subkey(key, 3)))
        k_rotary = tensor.gather(k_rotary, 1)[:, :, None]
        q_rotary, k_rotary = (self.rope.rotate(part, positions) for part in (q_rotary, k_rotary))
        q = jnp.concatenate([q, q_rotary], 3)
        k = jnp.concatenate([k, jnp.broadcast_to(k_rotary, q_rotary.shape, out_sharding=jax.typeof(q).sharding)], 3)
        return self.out(self.attend(q, k, v, segment_ids), subkey(key, 4))
