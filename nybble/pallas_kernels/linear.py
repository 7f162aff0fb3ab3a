"""A linear layer's three products on one device: which backend runs them, and what each pass quantises."""

import dataclasses
import enum

import jax
from jax.typing import DTypeLike

from nybble.framework import noise
from nybble.framework.recipes import Recipe
from nybble.pallas_kernels import backends
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.gemm import gemm
from nybble.pallas_kernels.gemm import hopper as hopper_gemm
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import hopper as hopper_quantizer
from nybble.pallas_kernels.quantize import quantize
from nybble.pallas_kernels.quantize.job import Grouping

type Operands = tuple[Operand, Operand | None]
"""A tensor quantised for the forward pass and, if there is to be one, for the backward pass."""

_FOLDING_BACKENDS = ("hopper", "reference_folded")


def choose_backend(recipe: Recipe, device: Device, requested: str = "auto") -> Backend:
    """Our kernels on Hopper and the reference elsewhere. With nothing to quantise, every name means XLA's product."""

    def label(fold: bool) -> str:
        storages = [Storage(quantizer, fold) for product in recipe.products for quantizer in product]
        if any(storage.is_folded for storage in storages):
            return "folded"
        return "exact emulation" if any(storage.is_premultiplied for storage in storages) else "native"

    candidates = [
        Backend("hopper", label(fold=True), _hopper_obstacle(recipe, device, fold=True)),
        Backend("hopper_exact", label(fold=False), _hopper_obstacle(recipe, device, fold=False)),
        Backend("reference", "reference"),
        Backend("reference_folded", "reference, folded" if label(fold=True) == "folded" else "reference"),
    ]
    automatic = ["hopper" if device.is_hopper else "reference"]
    chosen = backends.choose(f"recipe {recipe.name!r} on {device.kind}", requested, candidates, automatic)
    return chosen if recipe.products else Backend("xla", "cuBLAS" if device.compute_capability else "XLA")


def _hopper_obstacle(recipe: Recipe, device: Device, fold: bool) -> str | None:
    if recipe.products and not device.is_hopper:
        return "needs a Hopper GPU"
    for product in recipe.products:
        left, right = (Storage(quantizer, fold) for quantizer in product)
        obstacle = hopper_quantizer.obstacle(left) or hopper_quantizer.obstacle(right)
        if obstacle := obstacle or hopper_gemm.obstacle(left, right):
            return obstacle
    return None


class Role(enum.IntEnum):
    """Each has its own stream of noise."""

    INPUT = 0
    WEIGHT = 1
    GRADIENT = 2


@dataclasses.dataclass(frozen=True)
class Quantization:
    """How a layer's tensors become operands. Each is read once for both of its products."""

    recipe: Recipe
    backend: str
    token_axes: tuple[str, ...] = ()
    """Inside `shard_map`, the mesh axes that split the tokens."""

    @property
    def on_hopper(self) -> bool:
        return self.backend.startswith("hopper")

    def quantize_weight(self, w: jax.Array, seed: jax.Array | None, for_backward: bool) -> Operands:
        backward, forward = self.quantize(w, Role.WEIGHT, seed, (for_backward, True))
        assert forward is not None
        return forward, backward

    def quantize(
        self,
        x: jax.Array,
        role: Role,
        seed: jax.Array | None,
        wanted: tuple[bool, bool],
        grouping: Grouping | None = None,
    ) -> tuple[Operand | None, Operand | None]:
        """`x` and `x.T`, as far as `wanted`."""
        fprop, dgrad, wgrad = self.recipe.products
        both = [(fprop[0], wgrad[0]), (dgrad[1], fprop[1]), (dgrad[0], wgrad[1])][role]
        quantizers = [quantizer if is_wanted else None for quantizer, is_wanted in zip(both, wanted, strict=True)]
        axes = () if role == Role.WEIGHT else self.token_axes
        if not any(quantizer and quantizer.stochastic for quantizer in quantizers):
            seed = None
        elif seed is None:
            seed = noise.seed_from_contents(x if grouping is None else grouping.in_use(x))
            seed = jax.lax.psum(seed, axes) if axes else seed
        else:
            seed = noise.substream(seed, int(role))
        fold = self.backend in _FOLDING_BACKENDS
        first, second = (Storage(quantizer, fold) if quantizer else None for quantizer in quantizers)
        return quantize(x, first, second, on_hopper=self.on_hopper, seed=seed, shard_axes=axes, grouping=grouping)


class LinearPasses(Quantization):
    """y[M, N] = x[M, K] @ w[K, N] under a quantising recipe."""

    def forward(
        self, x: jax.Array, w: Operand, seed: jax.Array | None, width: int, dtype: DTypeLike, for_backward: bool
    ) -> tuple[jax.Array, Operand | None]:
        """y, and x as the weight's gradient will need it."""
        forward, backward = self.quantize(x, Role.INPUT, seed, (True, for_backward))
        assert forward is not None
        return gemm(forward, w, (len(x), width), dtype, on_hopper=self.on_hopper), backward

    def backward(
        self,
        dy: jax.Array,
        x: Operand,
        w: Operand,
        seed: jax.Array | None,
        width: int,
        dtypes: tuple[DTypeLike, DTypeLike],
    ) -> tuple[jax.Array, jax.Array]:
        """dx, and dw summed over this device's tokens."""
        by_token, by_feature = self.quantize(dy, Role.GRADIENT, seed, (True, True))
        assert by_token is not None and by_feature is not None
        dx = gemm(by_token, w, (len(dy), width), dtypes[0], on_hopper=self.on_hopper)
        dw = gemm(x, by_feature, (width, dy.shape[1]), dtypes[1], on_hopper=self.on_hopper)
        return dx, dw
