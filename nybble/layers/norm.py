"""Root-mean-square normalisation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nybble.framework.padding import as_matrix
from nybble.layers.layer import Layer
from nybble.layers.parameters import NO_METADATA, Initial
from nybble.layers.remat import keeps_only_inputs
from nybble.pallas_kernels import norm
from nybble.pallas_kernels.linear.backends import allows_kernels
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.quantize.deferred import Activated, Normalized
from nybble.parallel.matmul.mlp_passes import UpProjection
from nybble.parallel.regions import is_on_one_device


class Branch(NamedTuple):
    """An input with its origin. A linear layer may compute it from `source`, and `value` is then never stored."""

    value: jax.Array
    source: Activated | Normalized | UpProjection | None = None


class Stream(NamedTuple):
    """The residual stream or a sublayer's output, with the sum of each token's squares if its writer found that."""

    value: jax.Array
    squares: jax.Array | None = None

    def row_squares(self) -> jax.Array:
        return jax.lax.stop_gradient(norm.row_squares(self.value)) if self.squares is None else self.squares

    def measured(self) -> "Stream":
        return Stream(self.value, self.row_squares())


type Input = jax.Array | Branch


def as_branch(x: Input) -> Branch:
    return x if isinstance(x, Branch) else Branch(x)


class RMSNorm(nnx.Module):
    """Normalises the last axis in float32, and returns the input's dtype."""

    def __init__(
        self,
        features: int,
        *,
        epsilon: float = 1e-6,
        scale_init: nnx.Initializer = nnx.initializers.ones,
        scale_metadata: Mapping[str, Any] = NO_METADATA,
    ) -> None:
        """`scale_init` may carry partitioning metadata. It is always given the same key."""
        self.epsilon, metadata = epsilon, {"weight_decay": False, **scale_metadata}
        self.scale = Initial.of(scale_init, jax.random.key(0), (features,), metadata).parameter()

    def __call__(self, x: jax.Array) -> jax.Array:
        return _normalize(x, self.scale[...], self.epsilon)

    def own_scale(self) -> jax.Array:
        """Returns the scales of this device's features."""
        return self.scale[...]


class AllHeadsNorm(RMSNorm, Layer):
    """Normalises the heads of [..., heads, size] as one vector. Under tensor parallelism, a device has some of them."""

    def __call__(self, x: jax.Array) -> jax.Array:
        tensor, features, epsilon = self.axes.tensor, len(self.scale), self.epsilon

        @keeps_only_inputs
        def normalize(x: jax.Array, scale: jax.Array) -> jax.Array:
            wide = x.astype(jnp.float32)
            squares = tensor.sum(jnp.sum(wide * wide, (-2, -1), keepdims=True))
            return (wide * jax.lax.rsqrt(squares / features + epsilon) * scale).astype(x.dtype)

        return normalize(x, self.own_scale().reshape(x.shape[-2:]))

    def own_scale(self) -> jax.Array:
        return self.axes.tensor.local_slice(self.scale[...], 0)


def branch_off(stream: Stream, layer: RMSNorm | None, backend: str) -> tuple[jax.Array, Branch]:
    """Returns the residual stream, to be used in place of its value, and its normalised copy for a sublayer."""
    x = stream.value
    if layer is None:
        return x, Branch(x)
    if (arguments := _for_kernel(stream, layer, backend)) is None:
        return x, Branch(layer(x))
    x, factors, scale = arguments
    x, value = norm.branch(x, factors, scale)
    return x, Branch(value, jax.lax.stop_gradient(Normalized(as_matrix(x), factors.ravel(), scale.astype(jnp.float32))))


def add_normalized(residual: jax.Array, output: Stream, layer: RMSNorm, backend: str) -> Stream:
    """Applies the norm that follows a sublayer, and adds the result to the residual stream."""
    is_alike = (residual.shape, residual.dtype) == (output.value.shape, output.value.dtype)
    if not (is_alike and is_on_one_device(residual)) or (arguments := _for_kernel(output, layer, backend)) is None:
        return Stream(residual + layer(output.value))
    total, squares = norm.add_normalized(*(vary_like(each, residual, *arguments) for each in (residual, *arguments)))
    return Stream(total, jax.lax.stop_gradient(squares))


def _for_kernel(stream: Stream, layer: RMSNorm, backend: str) -> tuple[jax.Array, jax.Array, jax.Array] | None:
    """Returns the arguments of the norm's kernel, or None if XLA must apply the layer."""
    x = stream.value
    is_fused = type(layer) is RMSNorm and norm.suits(x) and allows_kernels(backend)
    if not (is_fused and is_on_one_device(x, scale := layer.scale[...])):
        return None
    x, scale = vary_like(x, scale), vary_like(scale, x)
    return x, vary_like(jax.lax.rsqrt(stream.row_squares() / x.shape[-1] + layer.epsilon), x), scale


@keeps_only_inputs
def _normalize(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    return norm.normalized(x, norm.row_factors(x, epsilon), scale)
