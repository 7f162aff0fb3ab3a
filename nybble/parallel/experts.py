"""A mixture's experts and their gradients. Each device runs every expert on its own tokens, as `weights.py` says."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from nybble.framework import noise
from nybble.framework.recipes import Recipe
from nybble.framework.routing import Router, Routing, round_tokens
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.grouped.dispatch import Dispatch
from nybble.pallas_kernels.grouped.experts import ExpertPasses, seeds
from nybble.pallas_kernels.grouped.passes import GroupedPasses, choose_backend
from nybble.pallas_kernels.groups import TILE
from nybble.pallas_kernels.linear import Operands
from nybble.parallel.matmul import OUTPUT_NAME, as_matrix
from nybble.parallel.regions import axes_in, gather, mesh_of, per_device, reshard, spec_of, vary_like
from nybble.parallel.weights import Weight


class Kernels(NamedTuple):
    """One projection of every expert."""

    values: jax.Array
    """[experts, in, out]."""
    recipe: Recipe
    backend: str
    swiglu: bool
    operands: Operands | None = None
    """If they have been quantised ahead."""

    def weight(self, x: jax.Array | None = None) -> Weight[GroupedPasses]:
        backend = choose_backend(self.recipe, self.values.dtype, devices.current(), self.backend).name
        others = [] if x is None else [x]
        passes = GroupedPasses(self.recipe, backend, axes_in(*(tuple(spec_of(x)) for x in others)), self.swiglu)
        return Weight.of(passes, self.values, *others)


def round_each_devices_tokens(routing: Routing) -> jax.Array:
    """The tokens that each expert takes, so that on every device they fill whole tiles."""

    def local(routing: Routing) -> jax.Array:
        return round_tokens(jax.tree.map(as_matrix, routing), TILE).reshape(routing.chosen.shape)

    spec = spec_of(routing.chosen)
    return per_device(local, mesh_of(routing.chosen), (spec,), spec)(jax.lax.stop_gradient(routing))


def mix_experts(
    x: jax.Array, chosen: jax.Array, weights: jax.Array, router: Router, up: Kernels, down: Kernels, key: Any
) -> jax.Array:
    """The weighted sum of each token's `chosen` experts. x is [..., width], and the others [..., experts]."""
    if spec_of(x)[-1] is not None:
        raise ValueError(f"Experts cannot contract a sharded axis, but x is sharded as {spec_of(x)}.")
    call = _Call(up.weight(x), down.weight(x), spec_of(x), router)
    arrays = x, chosen, weights, [up.values, down.values]
    arrays = jax.tree.map(lambda each: vary_like(each, *jax.tree.leaves(arrays)), arrays)
    return _mix(call, *arrays, [up.operands, down.operands], noise.seed_from_key(key))


@dataclasses.dataclass(frozen=True)
class _Call:
    up: Weight[GroupedPasses]
    down: Weight[GroupedPasses]
    tokens: PartitionSpec
    router: Router

    @property
    def passes(self) -> ExpertPasses:
        return ExpertPasses(self.up.passes, self.down.passes, ffn=self.down.shape[1])

    @property
    def saved_spec(self) -> PartitionSpec:
        """What each device saves is opaque, so the pieces are joined along their first axes."""
        return jax.P(self.up.passes.token_axes or None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(call: _Call, *arguments: Any) -> jax.Array:
    return _forward(call, *arguments, for_backward=False)[0]


def _forward(call: _Call, *arguments: Any, for_backward: bool = True) -> tuple[jax.Array, Any]:
    def local(x: jax.Array, chosen: jax.Array, weights: jax.Array, kernels: Any, seed: Any) -> tuple[jax.Array, Any]:
        dispatch = Dispatch.of(as_matrix(chosen), call.router.top_k, may_exceed=call.router.token_rounding)
        y, saved = call.passes.forward(as_matrix(x), dispatch, as_matrix(weights), kernels, seed)
        return y.reshape(x.shape), (dispatch, saved)

    x, chosen, weights, kernels, ahead, seed = arguments
    (up, up_backward), (down, down_backward) = (
        operands or weight.quantize(values, own_seed, for_backward)
        for weight, values, operands, own_seed in zip((call.up, call.down), kernels, ahead, seeds(seed), strict=True)
    )
    region = per_device(local, call.up.mesh, (*[call.tokens] * 3, jax.P(), jax.P()), (call.tokens, call.saved_spec))
    y, saved = region(x, chosen, weights, jax.tree.map(gather, [up, down]), seed)
    saved = jax.tree.map(lambda leaf: checkpoint_name(leaf, OUTPUT_NAME), saved)
    return vary_like(y, x), (x, weights, [up_backward, down_backward], seed, saved)


def _backward(call: _Call, kept: Any, dy: jax.Array) -> tuple[Any, ...]:
    def local(dy: jax.Array, x: jax.Array, weights: jax.Array, kernels: Any, seed: Any, saved: Any) -> Any:
        dispatch, rest = saved
        dx, dweights, (dup, ddown) = call.passes.backward(
            as_matrix(dy), as_matrix(x), dispatch, as_matrix(weights), kernels, seed, rest, call.up.partial_dtype
        )
        return dx.reshape(x.shape), dweights.reshape(weights.shape), call.up.reduce(dup), call.down.reduce(ddown)

    x, weights, kernels, seed, saved = kept
    in_specs = *[call.tokens] * 3, jax.P(), jax.P(), call.saved_spec
    region = per_device(
        local, call.up.mesh, in_specs, (*[call.tokens] * 2, call.up.reduced_spec, call.down.reduced_spec)
    )
    dx, dweights, dup, ddown = region(dy, x, weights, jax.tree.map(gather, kernels), seed, saved)
    gradients = dx, None, dweights, [reshard(dup, call.up.spec), reshard(ddown, call.down.spec)], None, None
    return jax.tree.map(lambda each: vary_like(each, dy), gradients)


_mix.defvjp(_forward, _backward)
