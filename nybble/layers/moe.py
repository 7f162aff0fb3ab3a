"""A mixture of experts, in place of a block's MLP."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from nybble.framework.activations import Activation, swiglu
from nybble.framework.recipes import Recipe
from nybble.framework.routing import Router, RouterStatistics
from nybble.layers.layer import HasMode, token_mask
from nybble.layers.linear import DEFAULT_INIT, Projection, subkey
from nybble.layers.mlp import MLP
from nybble.layers.operations import ExpertMatmul, Operation, Routing, Work
from nybble.layers.parameters import Initial
from nybble.layers.remat import keeps_only_inputs
from nybble.layers.variables import is_trained
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear.dense import Quantization
from nybble.pallas_kernels.linear.grouped.passes import choose_backend
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.experts import Kernels, apply_experts, round_each_devices_tokens
from nybble.parallel.experts.router import router_logits
from nybble.parallel.matmul import matmul
from nybble.parallel.matmul.weights import Split
from nybble.parallel.mesh import Axes
from nybble.parallel.regions import reshard, spec_of


class RouterBias(nnx.Variable):
    """A router's bias on the choice of experts. It is not a parameter: `MoE.update_bias` moves it after each update."""


class ExpertProjection(Projection):
    """One projection of every expert, as a kernel of [experts, in, out]. Each expert is initialised as a Linear."""

    kind = "experts"
    is_stacked = True

    def __init__(
        self,
        shape: tuple[int, int, int],
        *,
        gated: bool,
        use_bias: bool = False,
        recipe: str | Recipe,
        backend: str,
        kernel_init: nnx.Initializer,
        rngs: nnx.Rngs,
    ) -> None:
        keys = jax.random.split(rngs.params(), shape[0])
        super().__init__(Initial.of(kernel_init, keys, shape[1:]), 2 if gated else 1, recipe, backend)
        self.gated = gated
        self.bias = nnx.Param(jnp.zeros((shape[0], shape[2]))) if use_bias else nnx.data(None)

    def own_bias(self) -> jax.Array | None:
        """Returns the bias of this device's experts and of its share of their outputs, as [experts, 1, outputs]."""
        if self.bias is None:
            return None
        by_part = self.bias[...].reshape(len(self.bias), *self.kernel.shape[2:-1], -1)
        own = self.split.outputs.local_slice(self.split.experts.local_slice(by_part, 0), -1)
        return own.reshape(len(own), 1, -1)

    def kernels(self, dtype: DTypeLike) -> Kernels:
        if callable(self):
            raise TypeError(
                "The experts run as one fused operation, which cannot apply a __call__ of their projections. "
                "A subclass may override `matrix`."
            )
        if self.bias is not None and self.bias.ndim != 2:
            raise TypeError(f"The bias of experts is [experts, outputs], not {list(self.bias.shape)}.")
        plain = Kernels(self.matrix(dtype), self.active_recipe, self.backend, self.gated, self.split, self.prequantized)
        adapter = None if self.adapter is None else self.adapter.factors(dtype)
        return plain._replace(
            probe=self.probe_number, is_frozen=self.is_frozen, adapter=adapter, amax=self.static_scales
        )

    def choose_backend(self, dtype: DTypeLike, device: Device) -> Backend:
        return choose_backend(self.active_recipe, dtype, device, self.backend)

    def passes(self, dtype: DTypeLike) -> Quantization:
        return self.kernels(dtype).passes


class MoE(HasMode):
    """Sends each token to `top_k` of `experts` SwiGLU layers of size `ffn`, and sums their weighted outputs.

    Args:
        shared_experts: Every token also takes a dense MLP of this many times `ffn`.
        shared_ffn: The size of each shared expert, if that is not `ffn`.
        shared_gate: Whether their output is multiplied by the sigmoid of one more logit, which is never quantised.
        score: `softmax` or `sigmoid` of the router's logits.
        normalize: Whether a token's weights are its chosen scores over their sum, or the scores themselves.
        scale: Multiplies the weights.
        groups: Splits the experts evenly, and a token chooses within its `top_groups` best groups only.
        group_best: A group is ranked by the sum of so many of its best scores; by default `top_k / top_groups`.
        capacity_factor: An expert takes at most this many times its even share of a sequence. None drops nothing,
            and nor does a layer in evaluation.
        token_rounding: Each expert drops or adds tokens to fill whole tiles. `eval()` turns this off.
        balance_loss: The coefficient of the per-sequence balance loss in the statistics' `loss`.
        z_loss: That of the squared log-sum-exp of the logits.
        bias_rate: The step of `update_bias`.
        bias: Whether the router has a bias even at a `bias_rate` of 0, which then keeps it as it is.
        use_bias: Whether the router's logits and the routed experts' projections have biases that are parameters.
        activation: Takes the place of SwiGLU, as in `MLP`.
    """

    has_statistics = True

    def __init__(
        self,
        width: int,
        ffn: int,
        *,
        experts: int,
        top_k: int,
        shared_experts: int = 0,
        shared_ffn: int | None = None,
        shared_gate: bool = False,
        score: str = "softmax",
        normalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int | None = None,
        group_best: int | None = None,
        capacity_factor: float | None = None,
        token_rounding: bool = False,
        balance_loss: float = 0.01,
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
        bias: bool = False,
        use_bias: bool = False,
        activation: Activation = swiglu,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__()
        self.rules = Router(
            experts,
            top_k,
            score,
            normalize,
            scale,
            groups,
            top_groups,
            capacity_factor,
            token_rounding,
            balance_loss,
            z_loss,
            group_best,
        )
        self.bias_rate, self.activation = bias_rate, activation
        common: dict[str, Any] = {"recipe": recipe, "backend": backend, "kernel_init": kernel_init, "rngs": rngs}
        self.router = nnx.Param(Initial.of(kernel_init, rngs.params(), (width, experts)).value)
        self.bias = RouterBias(jnp.zeros(experts)) if bias or bias_rate else nnx.data(None)
        self.logit_bias = nnx.Param(jnp.zeros(experts), weight_decay=False) if use_bias else nnx.data(None)
        self.up = ExpertProjection((experts, width, 2 * ffn), gated=True, use_bias=use_bias, **common)
        self.down = ExpertProjection((experts, ffn, width), gated=False, use_bias=use_bias, **common)
        common["activation"] = activation
        self.shared = MLP(width, shared_experts * (shared_ffn or ffn), **common) if shared_experts else nnx.data(None)
        if shared_gate and not shared_experts:
            raise ValueError("shared_gate needs shared_experts.")
        gate = Initial.of(kernel_init, rngs.params(), (width, 1)).value if shared_gate else None
        self.shared_gate = nnx.data(None) if gate is None else nnx.Param(gate)

    def __call__(self, x: jax.Array, key: jax.Array | None = None, *, mask: ArrayLike | None = None) -> jax.Array:
        """x is [..., seq, width]. Where `mask`, [..., seq], is false, a token is padding: its output is zero."""
        return self.with_statistics(x, key, mask=mask)[0]

    def with_statistics(
        self, x: jax.Array, key: jax.Array | None = None, *, mask: ArrayLike | None = None
    ) -> tuple[jax.Array, RouterStatistics]:
        """Returns the output and the router's statistics, which hold the auxiliary loss and the load for
        `update_bias`."""
        x, given = jnp.asarray(x), token_mask(self)
        x, mask = self._masked(x, given if mask is None and given is not None and given.shape == x.shape[:-1] else mask)
        rules = self.rules
        if self.deterministic:  # Under either rule, a token's experts depend on other tokens.
            rules = dataclasses.replace(rules, token_rounding=False, capacity_factor=None)
        logits = _logits(x, self.router[...])
        logits = logits if self.logit_bias is None else logits + self.logit_bias[...]
        routing = rules.choose(logits, None if self.bias is None else self.bias[...], mask)
        chosen = round_each_devices_tokens(routing) if rules.token_rounding else routing.chosen
        weights, kept = rules.weights(routing.scores, chosen), chosen
        if rules.capacity_factor is not None:
            kept = self.axes.own_tokens(rules.within_capacity(self.axes.whole_sequences(chosen)))
        up = self.up.kernels(x.dtype)._replace(bias=self.up.own_bias(), activation=self.activation)
        y, largest_activation = apply_experts(x, kept, weights, rules, up, self.down.kernels(x.dtype), subkey(key, 0))
        if self.down.bias is not None:  # The weighted sum of the biases needs no token to travel.
            y += matmul(jnp.where(kept, weights, 0).astype(y.dtype), self.down.bias[...].astype(y.dtype), "bf16")
        self.up.report_input(x)
        if largest_activation is not None:
            self.down.report_input(largest_activation)
        if self.shared is not None:
            shared = self.shared(x, subkey(key, 1))
            y += shared if self.shared_gate is None else _gated(shared, x, self.shared_gate[...])
        self.report(statistics := rules.statistics(logits, routing, kept, mask, self.axes.sequence.sum))
        return y, statistics

    def update_bias(self, load: jax.Array) -> None:
        """Raises the bias of each expert whose `load` in the step was below the mean, and lowers the others'."""
        if self.bias is not None:
            self.bias[...] += self.bias_rate * jnp.sign(jnp.sum(load) / len(load) - load)

    def after_update(self, statistics: RouterStatistics | None) -> None:
        """A router that is frozen keeps its bias too."""
        if statistics is not None and is_trained((), self.router):
            self.update_bias(statistics.load)

    def splits(self, axes: Axes) -> dict[str, Split]:
        # What the experts leave of the axes that shard the dense weights shards each expert, as FSDP does.
        storage = axes.fsdp + axes.tensor - axes.expert - axes.expert_tensor
        common = Split(axes.tokens, storage=storage, experts=axes.expert)
        return {
            "up": dataclasses.replace(common, outputs=axes.expert_tensor),
            "down": dataclasses.replace(common, inputs=axes.expert_tensor, storage_side=1),
        }

    def sharded_variables(self) -> dict[str, tuple[Axis, ...]]:
        """The router is too small to be worth a collective."""
        return dict.fromkeys(("router", "shared_gate"), (NO_AXIS, NO_AXIS))

    def operations(self) -> Iterator[Operation]:
        yield Routing(*self.router.shape)
        if self.shared_gate is not None:
            yield Work(2 * len(self.router), saved=len(self.router))
        for layer in (self.up, self.down):
            experts, inputs, *outputs = layer.kernel.shape
            sizes = experts, self.rules.top_k, inputs, math.prod(outputs)
            yield ExpertMatmul(
                *sizes, layer.recipe, layer.split, layer is self.up, layer.stored_bits, layer.adapter_rank
            )

    def _masked(self, x: jax.Array, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
        if x.ndim < 2 or x.shape[-1] != len(self.router) or not x.size:
            raise ValueError(f"This MoE takes a non-empty [..., seq, {len(self.router)}], not {x.shape}.")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"MoE takes floating-point inputs, not {x.dtype}.")
        x = reshard(x, jax.P(*spec_of(x)[:-1]))  # The router and each expert take whole tokens.
        if mask is None:
            return x, jnp.ones_like(x[..., 0], bool)
        if (mask := jnp.asarray(mask, bool)).shape != x.shape[:-1]:
            raise ValueError(f"The mask must be [..., seq] = {x.shape[:-1]}, not {mask.shape}.")
        return _without_padding(x, mask), mask


_logits = keeps_only_inputs(router_logits)


@keeps_only_inputs
def _without_padding(x: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask[..., None], x, 0)


@keeps_only_inputs
def _gated(y: jax.Array, x: jax.Array, gate: jax.Array) -> jax.Array:
    logits = jnp.sum(x * gate[:, 0].astype(jnp.float32), -1, keepdims=True)
    return (y * jax.nn.sigmoid(logits)).astype(y.dtype)
