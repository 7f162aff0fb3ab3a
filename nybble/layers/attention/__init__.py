"""The attention half of a block."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nybble.framework.activations import glu
from nybble.framework.attention_modes import BLOCK, get_mode
from nybble.framework.masks import visible
from nybble.framework.recipes import Recipe
from nybble.layers.attention.rope import Rope
from nybble.layers.layer import Division, Layer
from nybble.layers.linear import DEFAULT_INIT, Linear, subkey
from nybble.layers.linear.epilogues import can_extend_epilogue
from nybble.layers.linear.gating import gated_input
from nybble.layers.norm import AllHeadsNorm, Input, RMSNorm, as_branch
from nybble.layers.operations import Operation, SoftmaxAttention, Work
from nybble.pallas_kernels import rotary
from nybble.pallas_kernels.attention.call import Call, Options
from nybble.pallas_kernels.gemm import rope
from nybble.pallas_kernels.mosaic import vary_like
from nybble.parallel.attention import attend
from nybble.parallel.attention.context import options_for
from nybble.parallel.matmul.epilogues import WithRope
from nybble.parallel.matmul.passes import OUTPUT_NAME
from nybble.parallel.mesh import Axes
from nybble.parallel.regions import is_on_one_device


class KeyValueCache(nnx.Module):
    """The keys and values of earlier tokens, for generation. Attention over them is XLA's, in float32."""

    def __init__(self, batch: int, length: int, heads: int, sizes: tuple[int, int], dtype: DTypeLike) -> None:
        self.keys, self.values = (nnx.Cache(jnp.zeros((batch, length, heads, size), dtype)) for size in sizes)
        self.filled = nnx.Cache(jnp.int32(0))

    def attend(self, call: Call, q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None) -> jax.Array:
        """Appends k and v, for which there must be room, and attends to all that the cache then holds."""
        (_, length, heads, _), first = self.keys.shape, self.filled[...]
        self.filled[...] += q.shape[1]
        for cached, new in ((self.keys, k), (self.values, v)):
            cached[...] = jax.lax.dynamic_update_slice_in_dim(cached[...], new, first, 1)
        grouped = q.reshape(*q.shape[:2], heads, -1, q.shape[3]).astype(jnp.float32)
        logits = call.scale * jnp.einsum("bqhgd,bkhd->bhgqk", grouped, self.keys[...], precision="highest")
        if call.soft_cap is not None:
            logits = call.soft_cap * jnp.tanh(logits / call.soft_cap)
        logits = jnp.where(visible(call.band, length, None, first + jnp.arange(q.shape[1])), logits, -jnp.inf)
        total = jax.nn.logsumexp(logits, -1, keepdims=True)
        total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(heads, -1, 1, 1))
        out = jnp.einsum("bhgqk,bkhd->bqhgd", jnp.exp(logits - total), self.values[...], precision="highest")
        return jax.lax.collapse(out, 2, 4).astype(q.dtype)


class SelfAttention(Layer):
    """The base of softmax attention layers. A subclass makes the queries, keys and values, and calls `attend`.

    Under tensor parallelism it must make them with `column` layers, so that it has whole sequences of some heads.
    """

    splits_sequences = True

    def __init__(
        self, heads: tuple[int, int], sizes: tuple[int, int], options: Options, backend: str, sinks: bool
    ) -> None:
        """`heads` counts the query heads and the key-value heads. `sizes` are the head sizes of a key and of a
        value."""
        (self.heads, self.kv_heads), self.sizes = heads, sizes
        self.options, self.attention_backend = options, backend
        self.sinks = nnx.Param(jnp.zeros(self.heads), weight_decay=False) if sinks else nnx.data(None)
        self.cache: KeyValueCache | None = nnx.data(None)

    def shard(self, axes: Axes) -> None:
        self.axes, self.options = axes, options_for(self.options, axes)

    def unsupported(self, axes: Axes) -> str | None:
        if axes.context and axes.ring and (self.options.window is not None or not self.options.causal):
            return "Ring attention has no sliding window, and is causal; mesh.context_method = ulysses takes any mask."
        if axes.tensor and not any(split.outputs for split in self.splits(axes).values()):
            return "under tensor parallelism, its `tensor_parallel` must name the column layers that make the heads."
        return None

    def divisions(self, axes: Axes, seq_len: int) -> Iterator[Division]:
        yield Division("the key-value heads", self.kv_heads, axes.tensor)
        yield Division("the heads", self.heads, axes.tensor if axes.ring else axes.sequence)
        if axes.ring and get_mode(self.options.precision).values is not None:  # Tokens share the values' scales.
            yield Division("a sequence", seq_len, axes.context, 2 * BLOCK)

    def operations(self) -> Iterable[Operation]:
        has_qk_norm = getattr(self, "k_norm", None) is not None
        return [SoftmaxAttention(self.heads, self.kv_heads, sum(self.sizes), self.options.window, has_qk_norm)]

    def start_cache(self, batch: int, length: int, dtype: DTypeLike) -> None:
        self.cache = KeyValueCache(batch, length, self.kv_heads, self.sizes, dtype)

    def call(self, dtype: DTypeLike) -> Call:
        return Call(self.options, dtype, *self.sizes, self.sinks is not None)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
        """Attends over [batch, seq, heads, size] arrays, and returns the heads' outputs concatenated."""
        sinks = None if self.sinks is None else self.axes.tensor.local_slice(self.sinks[...], 0)
        if self.cache is not None:
            return jax.lax.collapse(self.cache.attend(self.call(q.dtype), q, k, v, sinks), 2)
        attended, _ = attend(q, k, v, segment_ids, sinks, self.options, self.attention_backend, self.axes)
        return jax.lax.collapse(attended, 2)


class Attention(SelfAttention):
    """Self-attention with grouped heads and rotary positions.

    `qkv` gives everything in one matmul: for each key-value head, its query heads, its key and its value.

    `recipe` and `backend` apply to the two projections. `attention_backend` and the keywords that `nybble.attention`
    also has apply to attention itself; with `sinks`, each head learns one.

    RoPE turns the first `rotary_fraction` of each head, which may be none of it. `qk_norm` normalises each head by
    itself or, given "all_heads", a token's queries as one vector and its keys as another.

    With `output_gate`, the heads' outputs are multiplied by the sigmoid of as many further outputs of `qkv`. Those come
    before the queries of their key-value head, and belong to the part "q".
    """

    tensor_parallel = {"qkv": "column", "out": "row"}

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        rope_base: float = 10_000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        rotary_fraction: float = 1.0,
        qk_norm: bool | Literal["all_heads"] = False,
        qkv_bias: bool = False,
        out_bias: bool = False,
        output_gate: bool = False,
        norm_epsilon: float = 1e-6,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        deterministic: bool = False,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        precision: str = "bf16",
        attention_backend: str = "auto",
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.head_dim, self.rope = head_dim or width // heads, Rope.of(rope_base, rope_scaling)
        options = Options(causal, window, precision, scale, soft_cap, deterministic=deterministic)
        super().__init__((heads, kv_heads or heads), (self.head_dim,) * 2, options, attention_backend, sinks)
        if heads % self.kv_heads:
            raise ValueError(f"kv_heads = {kv_heads} must divide heads = {heads}.")
        if self.head_dim % 2 or not self.head_dim:
            raise ValueError(f"Rotary positions need a positive, even head_dim, not {self.head_dim}.")
        self.rotary_dim = int(self.head_dim * rotary_fraction)
        if self.rotary_dim % 2 or not 0 <= rotary_fraction <= 1:
            raise ValueError(f"rotary_fraction = {rotary_fraction} must take an even part of {self.head_dim} elements.")
        linear = functools.partial(Linear, recipe=recipe, backend=backend, kernel_init=kernel_init, rngs=rngs)
        self.has_output_gate, queries = output_gate, 2 * heads if output_gate else heads
        self.qkv = linear(width, (queries + 2 * self.kv_heads) * self.head_dim, use_bias=qkv_bias)
        self.qkv.fused = queries // self.kv_heads * self.head_dim, self.head_dim, self.head_dim
        self.qkv.part_names = "q", "k", "v"
        self.out = linear(heads * self.head_dim, width, use_bias=out_bias)

        def norm(heads: int) -> RMSNorm | None:
            if qk_norm == "all_heads":
                return AllHeadsNorm(heads * self.head_dim, epsilon=norm_epsilon)
            return RMSNorm(self.head_dim, epsilon=norm_epsilon) if qk_norm else None

        self.q_norm, self.k_norm = norm(heads), norm(self.kv_heads)

    def __call__(
        self,
        x: Input,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """x is [batch, seq, width]; `segment_ids` and `positions` are [batch, seq]."""
        return self.out(*self.arguments_of_out(x, segment_ids, positions, key))

    def arguments_of_out(
        self, x: Input, segment_ids: jax.Array | None, positions: jax.Array | None, key: jax.Array | None
    ) -> tuple[Input, jax.Array | None]:
        """Runs the layer as far as its last projection, which a block may fuse with the residual stream."""
        q, k, v, *gates = self._project(x, positions, subkey(key, 0))
        mixed = self.attend(q, k, v, segment_ids)
        return gated_input(self.out, glu, jax.lax.collapse(gates[0], 2), mixed) if gates else mixed, subkey(key, 1)

    def operations(self) -> Iterable[Operation]:
        gates = [Work(saved=self.heads * self.head_dim)] if self.has_output_gate else []
        return [*super().operations(), *gates]

    def _project(self, x: Input, positions: jax.Array | None, key: jax.Array | None) -> list[jax.Array]:
        """Returns q, k, v and any gates. RoPE is applied by the GEMM's epilogue, or else by one kernel, or by XLA."""
        value = as_branch(x).value
        batch, length = len(value), value.shape[1] * self.axes.tensor.size
        positions = jnp.arange(length)[None] if positions is None else positions
        if not (heads := self._for_kernels(positions, batch, length)):
            return self._split(self.qkv(x, key), positions)
        tables, known = self.rope.tables(jnp.atleast_2d(positions), heads.pairs), None
        gains = tuple(norm.own_scale().astype(jnp.float32) for norm in (self.q_norm, self.k_norm) if norm is not None)
        fits = not (gains or heads.has_gates) and heads.pairs % 32 == 0 and rope.suits(heads, length)
        if fits and can_extend_epilogue(self.qkv, x, positions):
            projected, known = self.qkv.multiply(x, key, WithRope(tables, heads))
            known = checkpoint_name(jax.lax.stop_gradient(known), OUTPUT_NAME)
        elif not (heads.suits(projected := self.qkv(x, key)) and is_on_one_device(projected, positions, *gains)):
            return self._split(projected, positions)
        arrays = projected, tables, gains or None, known
        return rotary.split_heads(heads, *jax.tree.map(lambda x: vary_like(x, *jax.tree.leaves(arrays)), arrays))

    def _split(self, projected: jax.Array, positions: jax.Array) -> list[jax.Array]:
        """Returns q, k, v and any gates, with QK-norm and RoPE applied."""
        count = (1 + self.has_output_gate) * self.heads // self.kv_heads
        groups = projected.reshape(*projected.shape[:2], -1, count + 2, self.head_dim)
        *gates, q = (jax.lax.collapse(x, 2, 4) for x in jnp.split(groups[:, :, :, :count], 1 + self.has_output_gate, 3))
        k, v = groups[:, :, :, count], groups[:, :, :, count + 1]
        q, k = (heads if norm is None else norm(heads) for norm, heads in ((self.q_norm, q), (self.k_norm, k)))
        return [self._rotate(q, positions), self._rotate(k, positions), v, *gates]

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        if self.rotary_dim in (0, self.head_dim):
            return self.rope.rotate(x, positions) if self.rotary_dim else x
        turned, rest = jnp.split(x, [self.rotary_dim], -1)
        return jnp.concatenate([self.rope.rotate(turned, positions), rest], -1)

    def _for_kernels(self, positions: jax.Array, batch: int, length: int) -> rotary.Heads | None:
        """Describes the heads for the kernels. Returns None if they would do other than `_split` does."""
        norms = [norm for norm in (self.q_norm, self.k_norm) if norm is not None]
        kinds = {type(norm) for norm in norms}
        is_plain = type(self.rope) is Rope and len(norms) != 1 and kinds in (set(), {RMSNorm}, {AllHeadsNorm})
        if not is_plain or len({norm.epsilon for norm in norms}) > 1 or self.attention_backend == "reference":
            return None
        is_fixed = jnp.issubdtype(positions.dtype, jnp.integer)  # The kernels give positions no gradient.
        if not is_fixed or not self.rotary_dim or positions.shape not in ((length,), (1, length), (batch, length)):
            return None
        epsilon, mean = norms[0].epsilon if norms else 0.0, self.axes.tensor.mean if AllHeadsNorm in kinds else None
        group = self.heads // self.kv_heads
        return rotary.Heads(group, self.head_dim, self.rotary_dim // 2, epsilon, mean, self.has_output_gate)
