"""A linear layer under a recipe, and what can be done to all such layers of a model."""

import abc
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nybble.framework.overrides import match_overrides
from nybble.framework.recipes import Recipe, get_recipe
from nybble.pallas_kernels import linear
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear import Operands
from nybble.parallel.matmul import OUTPUT_NAME, matmul_with_operands, quantize_weight

DEFAULT_INIT = nnx.initializers.lecun_normal()


class QuantizedWeight(nnx.Variable):
    """A kernel's operands, valid until the kernel changes."""


class Float32Param(nnx.Param):
    """A matrix that is used in float32, whatever the dtype of the model."""


class Projection(nnx.Module):
    """A kernel under a recipe: what overrides apply to, and what can be quantised ahead."""

    def __init__(self, kernel: jax.Array, recipe: str | Recipe, backend: str) -> None:
        self.recipe, self.backend = get_recipe(recipe), backend
        self.kernel = nnx.Param(kernel)
        self.quantized: QuantizedWeight | None = nnx.data(None)

    @property
    def operands(self) -> Operands | None:
        return None if self.quantized is None else self.quantized.get_value()

    @abc.abstractmethod
    def choose_backend(self, dtype: DTypeLike, device: Device) -> Backend: ...

    @abc.abstractmethod
    def quantize(self, dtype: DTypeLike, key: jax.Array) -> Operands | None: ...


class Linear(Projection):
    """x @ kernel + bias, with float32 parameters named and shaped as in `nnx.Linear`.

    It computes in `dtype`, or by default in the dtype of its input.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(kernel_init(rngs.params(), (in_features, out_features), jnp.float32), recipe, backend)
        self.dtype = dtype
        self.bias = nnx.Param(jnp.zeros(out_features)) if use_bias else nnx.data(None)

    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """`key` seeds stochastic rounding, as in `nybble.matmul`."""
        x = jnp.asarray(x, self.dtype)
        y = matmul_with_operands(x, self.kernel[...].astype(x.dtype), self.operands, self.recipe, key, self.backend)
        return checkpoint_name(y if self.bias is None else y + self.bias[...].astype(y.dtype), OUTPUT_NAME)

    def choose_backend(self, dtype: DTypeLike, device: Device) -> Backend:
        return linear.choose_backend(self.recipe, device, self.backend)

    def quantize(self, dtype: DTypeLike, key: jax.Array) -> Operands | None:
        return quantize_weight(self.kernel[...].astype(dtype), self.recipe, key, self.backend)


def layers_of[T](model: nnx.Module, kind: type[T]) -> dict[str, T]:
    """Every layer of a kind in `model` by its path, such as `blocks/0/mlp/down`."""
    return {"/".join(map(str, path)): layer for path, layer in nnx.iter_modules(model) if isinstance(layer, kind)}


def linear_layers(model: nnx.Module) -> dict[str, Projection]:
    return layers_of(model, Projection)  # type: ignore[type-abstract]


def override_recipes(model: nnx.Module, overrides: Mapping[str, str | Recipe]) -> None:
    layers = linear_layers(model)
    for path, recipe in match_overrides(list(layers), overrides).items():
        layers[path].recipe = recipe


def quantize_weights(model: nnx.Module, dtype: DTypeLike, key: jax.Array) -> None:
    """Quantises every kernel now, for several calls to share. Use it on a copy that is dropped before the update."""
    for index, layer in enumerate(linear_layers(model).values()):
        if operands := layer.quantize(dtype, jax.random.fold_in(key, index)):
            layer.quantized = QuantizedWeight(operands)


def subkey(key: jax.Array | None, index: jax.Array | int) -> jax.Array | None:
    """The key for one of a module's parts."""
    return None if key is None else jax.random.fold_in(key, index)
