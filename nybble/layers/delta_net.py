"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

import functools
import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nybble.framework.arguments import look_up
from nybble.framework.masks import checked_segment_ids, document_numbers
from nybble.framework.recipes import Recipe
from nybble.layers.layer import Division, Layer
from nybble.layers.linear import DEFAULT_INIT, Linear, subkey
from nybble.layers.norm import RMSNorm
from nybble.layers.operations import DeltaRule, Operation, Work
from nybble.layers.parameters import Initial
from nybble.layers.remat import keeps_only_inputs
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.delta_rule import IMPLEMENTATIONS, choose_backend, unsupported_reason
from nybble.pallas_kernels.delta_rule.hopper import convolution, gated_norm
from nybble.pallas_kernels.mosaic import vary_like
from nybble.parallel.attention import ATTENTION_OUTPUT_NAME
from nybble.parallel.delta_rule import gated_delta_rule, is_left_to_xla, on_device
from nybble.parallel.experts.router import router_logits
from nybble.parallel.mesh import Axes
from nybble.parallel.regions import is_on_one_device, reshard, spec_of

_LENGTH_EPSILON = 1e-6
"""Added to the squared length of a query or a key, when it is normalised."""
_RATES, _STEPS = (1.0, 16.0), (1e-3, 0.1)
"""The ranges of the heads' initial decay rates and time steps, as in Mamba-2. A head remembers 1 to 1,000 tokens."""


class RecurrentCache(nnx.Module):
    """All that generation keeps of earlier tokens, however many: the convolution's last inputs, and the state."""

    def __init__(self, inputs: jax.Array, state: jax.Array) -> None:
        self.inputs, self.state = nnx.Cache(inputs), nnx.Cache(state)


class GatedDeltaNet(Layer):
    """Linear attention by `nybble.gated_delta_rule` (arXiv 2412.06464), in the place of a block's attention.

    `qkvz` gives, for each key head in turn, its query, its key, its values and their output gates. All but the gates
    pass through a causal convolution of `taps` tokens, channel by channel, and SiLU. Queries and keys are then scaled
    to unit length. Each head's output is normalised and multiplied by SiLU of its gate, before `out`.

    `gates` gives two numbers for each value head, b and a. beta is sigmoid(b), and the log of the decay is
    -exp(`log_rate`) * softplus(a + `step_bias`). Like a router, this matrix is never quantised.

    `recipe` and `backend` apply to the two projections, and `rule_backend` to the delta rule. Tensor and context
    parallelism both divide the key heads, so that each device runs whole sequences.
    """

    splits_sequences = True
    tensor_parallel = {"qkvz": "column", "out": "row"}

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_heads: int | None = None,
        key_dim: int = 128,
        value_dim: int = 128,
        taps: int = 4,
        norm_epsilon: float = 1e-6,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        rule_backend: str = "auto",
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        """`heads` counts the value heads."""
        key_heads = heads if key_heads is None else key_heads
        if min(sizes := (heads, key_heads, key_dim, value_dim, taps)) < 1:
            raise ValueError(f"heads, key_heads, key_dim, value_dim and taps must be positive, not {sizes}.")
        if heads % key_heads:
            raise ValueError(f"The {key_heads} key heads of a Gated DeltaNet must divide its {heads} value heads.")
        self.heads, self.key_heads, self.key_dim, self.value_dim = heads, key_heads, key_dim, value_dim
        look_up("backend", rule_backend, {"auto": None, **IMPLEMENTATIONS})
        self.rule_backend, values = rule_backend, heads // key_heads * value_dim
        linear = functools.partial(Linear, recipe=recipe, backend=backend, kernel_init=kernel_init, rngs=rngs)
        self.qkvz = linear(width, 2 * key_heads * (key_dim + values))
        self.qkvz.fused = key_dim, key_dim, values, values
        self.out = linear(heads * value_dim, width)
        self.gates = nnx.Param(Initial.of(kernel_init, rngs.params(), (width, 2 * heads)).value)
        """For each key head in turn, the b of its value heads and then their a."""

        def uniform(shape: tuple[int, ...], low: float, high: float) -> jax.Array:
            return jax.random.uniform(rngs.params(), shape, jnp.float32, low, high)

        self.convolution = nnx.Param(uniform((key_heads * (2 * key_dim + values), 1, taps), -(taps**-0.5), taps**-0.5))
        """Shaped as a depthwise convolution is in PyTorch. The last tap is that of the token itself."""
        self.log_rate = nnx.Param(jnp.log(uniform((heads,), *_RATES)), weight_decay=False)
        steps = jnp.exp(uniform((heads,), *map(math.log, _STEPS)))
        self.step_bias = nnx.Param(jnp.log(jnp.expm1(steps)), weight_decay=False)
        self.norm = RMSNorm(value_dim, epsilon=norm_epsilon)
        self.cache: RecurrentCache | None = nnx.data(None)

    def __call__(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """x is [batch, seq, width]. `segment_ids` are as in `nybble.gated_delta_rule`. `positions` have no effect."""
        return self.out(*self.arguments_of_out(x, segment_ids, positions, key))

    def arguments_of_out(
        self, x: jax.Array, segment_ids: jax.Array | None, positions: jax.Array | None, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Runs the layer as far as its last projection, which a block may fuse with the residual stream."""
        if jnp.ndim(x) != 3:
            raise ValueError(f"GatedDeltaNet takes [batch, seq, width], not {jnp.shape(x)}.")
        axes, projected = self.axes, self.qkvz(x, subkey(key, 0))
        if segment_ids is not None:
            segment_ids = axes.whole_context(checked_segment_ids("segment_ids", segment_ids, projected.shape[:2]))
        by_key_head = projected.reshape(*projected.shape[:2], self.key_heads // axes.tensor.size, -1)
        logits = axes.context_to_heads(axes.tensor.all_to_all(_logits(x, self.gates[...]), 2, 1))
        is_fused = self._fuses(projected)
        if is_fused and not axes.context:  # The kernels read their own columns, and share one array of gradients.
            mixed, z = self._mix(by_key_head, logits, segment_ids, is_fused)
        else:
            qkv, z = jnp.split(by_key_head, [len(self.convolution) // self.key_heads], -1)
            mixed, _ = self._mix(axes.context_to_heads(qkv), logits, segment_ids, is_fused)
        mixed = checkpoint_name(axes.heads_to_context(mixed), ATTENTION_OUTPUT_NAME)
        if is_fused:
            arrays = _varying_alike(mixed, z, self.norm.scale[...].astype(jnp.float32))
            gated = gated_norm.normalize_and_gate(*arrays, self.norm.epsilon)
        else:
            gated = _normalize_and_gate(self.norm, mixed, _split_heads(z, self.value_dim))
        return jax.lax.collapse(gated, 2), subkey(key, 1)

    def describe_backend(self, dtype: DTypeLike, device: devices.Device) -> str:
        """Names the delta rule's backend and, if a Hopper GPU's own kernels cannot run it, says why."""
        chosen = choose_backend(dtype, self.key_dim, device, self.rule_backend)
        reason = device.is_hopper and unsupported_reason(dtype, self.key_dim, device)
        return f"{chosen}; not hopper, as {reason}" if reason else str(chosen)

    def _fuses(self, projected: jax.Array) -> bool:
        """Whether kernels run the convolution and the gated norm too."""
        backend = choose_backend(
            projected.dtype, self.key_dim, devices.current(), self.rule_backend, is_left_to_xla(projected)
        )
        fits = self.key_dim in (64, 128) and self.value_dim in (64, 128, 256)
        is_plain = (
            self.cache is None and type(self.norm) is RMSNorm and self.convolution.shape[2] <= convolution.MOST_TAPS
        )
        return backend.name == "hopper" and fits and is_plain and is_on_one_device(projected)

    def _mix(
        self, qkv: jax.Array, logits: jax.Array, segment_ids: jax.Array | None, is_fused: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The convolution and the delta rule, over whole sequences of this device's heads.

        If they are fused, `qkv` may have the gates' columns too, which must then be taken from the second result.
        """
        (batch, length, key_heads, _), cache = qkv.shape, self.cache
        if cache is not None and segment_ids is not None:
            raise ValueError("A GatedDeltaNet with a cache goes on with one document, so it takes no segment_ids.")

        def own(parameter: nnx.Param) -> jax.Array:
            of_tensor_axis = self.axes.tensor.local_slice(parameter[...].astype(jnp.float32), 0)
            return self.axes.context.local_slice(of_tensor_axis, 0)

        weights = own(self.convolution).reshape(key_heads, -1, taps := self.convolution.shape[2])
        b, a = (jax.lax.collapse(half, 2) for half in jnp.split(logits.reshape(batch, length, key_heads, -1), 2, -1))
        gates = -jnp.exp(own(self.log_rate)) * jax.nn.softplus(a + own(self.step_bias)), jax.nn.sigmoid(b)
        if is_fused:
            ids = jnp.zeros((batch, length), jnp.int32) if segment_ids is None else segment_ids
            arrays = _varying_alike(qkv, weights, jnp.stack(_is_seen(ids, taps), 2) & (ids >= 0)[..., None])
            (q, k, v), qkv = convolution.queries_keys_values(*arrays, self.key_dim, _LENGTH_EPSILON)
            rule = functools.partial(on_device, scale=self.key_dim**-0.5, backend="hopper", device=devices.current())
            return rule(q, k, _split_heads(v, self.value_dim), *gates, segment_ids, None, clears_padding=False)[0], qkv
        qkv, segment_ids = jax.tree.map(_with_whole_sequences, (qkv, segment_ids))
        earlier, first = (None, None) if cache is None else (cache.inputs[...], cache.state[...])
        q, k, v = _queries_keys_values(qkv, earlier, weights, segment_ids, self.key_dim)
        arrays = q, k, _split_heads(v, self.value_dim), *gates, segment_ids
        mixed, last = gated_delta_rule(*arrays, initial_state=first, return_state=True, backend=self.rule_backend)
        if cache is not None:
            cache.inputs[...], cache.state[...] = jnp.concatenate([cache.inputs[...], qkv], 1)[:, length:], last
        return mixed, qkv

    def divisions(self, axes: Axes, seq_len: int) -> Iterator[Division]:
        yield Division("the key heads of Gated DeltaNet", self.key_heads, axes.sequence)

    def operations(self) -> Iterable[Operation]:
        """Besides the delta rule's inputs, the backward pass keeps those of `gates`, the convolution and the norm."""
        saved = len(self.gates) + self.qkvz.kernel.shape[1] + self.heads * self.value_dim
        rule = DeltaRule(self.heads, self.key_heads, self.key_dim, self.value_dim)
        return [rule, Work(2 * self.gates.size, saved)]

    def start_cache(self, batch: int, length: int, dtype: DTypeLike) -> None:
        channels, _, taps = self.convolution.shape
        self.cache = RecurrentCache(
            jnp.zeros((batch, taps - 1, self.key_heads, channels // self.key_heads), dtype),
            jnp.zeros((batch, self.heads, self.key_dim, self.value_dim), jnp.float32),
        )


def _with_whole_sequences(x: jax.Array) -> jax.Array:
    """Gathers the sequences of an array that JAX shards over explicit axes."""
    batch, _, *rest = spec_of(x)
    return reshard(x, jax.P(batch, None, *rest))


def _split_heads(x: jax.Array, size: int) -> jax.Array:
    """[batch, seq, key heads, group * size] to [batch, seq, value heads, size]."""
    return jax.lax.collapse(x.reshape(*x.shape[:3], -1, size), 2, 4)


def _varying_alike(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(vary_like(x, *arrays) for x in arrays)


def _is_seen(segment_ids: jax.Array, taps: int) -> list[jax.Array]:
    """For each tap, whether what it holds for each token is a token of the same document."""
    readers = document_numbers(segment_ids)
    sources = jnp.pad(jnp.where(segment_ids < 0, -1, readers), ((0, 0), (taps - 1, 0)), constant_values=-1)
    return [sources[:, tap : tap + readers.shape[1]] == readers for tap in range(taps)]


def _convolve(x: jax.Array, earlier: jax.Array | None, weights: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    """Convolves x[batch, seq, heads, size] along seq with weights[heads, size, taps], in float32.

    `earlier` holds the taps - 1 tokens before x, which are otherwise zero. So are padding and other documents' tokens.
    """
    length, reach = x.shape[1], weights.shape[-1] - 1
    x = jnp.pad(x, ((0, 0), (reach, 0), (0, 0), (0, 0))) if earlier is None else jnp.concatenate([earlier, x], 1)
    taps = [x[:, tap : tap + length] for tap in range(reach + 1)]
    if segment_ids is not None:
        seen = _is_seen(segment_ids, reach + 1)
        taps = [jnp.where(is_seen[..., None, None], tap, 0) for is_seen, tap in zip(seen, taps, strict=True)]
    return functools.reduce(jnp.add, (tap * weights[..., index] for index, tap in enumerate(taps)))


def _queries_keys_values(
    x: jax.Array, earlier: jax.Array | None, weights: jax.Array, segment_ids: jax.Array | None, key_dim: int
) -> list[jax.Array]:
    @keeps_only_inputs
    def activate(x: jax.Array, weights: jax.Array) -> list[jax.Array]:
        q, k, v = jnp.split(jax.nn.silu(_convolve(x, earlier, weights, segment_ids)), [key_dim, 2 * key_dim], -1)
        q, k = (each * jax.lax.rsqrt(jnp.sum(each * each, -1, keepdims=True) + _LENGTH_EPSILON) for each in (q, k))
        return [each.astype(x.dtype) for each in (q, k, v)]

    return activate(x, weights)


@keeps_only_inputs
def _normalize_and_gate(norm: RMSNorm, x: jax.Array, z: jax.Array) -> jax.Array:
    return (norm(x.astype(jnp.float32)) * jax.nn.silu(z.astype(jnp.float32))).astype(x.dtype)


_logits = keeps_only_inputs(router_logits)
