"""A linear layer's three products on one device: which backend runs them, and what each pass quantises."""

import dataclasses
import enum
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import noise
from nybble.framework.recipes import Quantizer, Recipe
from nybble.pallas_kernels import backends
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.gemm import gemm
from nybble.pallas_kernels.gemm import hopper as hopper_gemm
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import hopper as hopper_quantizer
from nybble.pallas_kernels.quantize import quantize
from nybble.pallas_kernels.quantize.job import WHOLE, Grouping, Shard

type Operands = tuple[Operand | None, Operand | None]
"""A matrix and its transpose, as far as they are wanted."""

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


def choose_own_backend(kind: str, recipe: Recipe, dtype: DTypeLike, device: Device, requested: str) -> Backend:
    """The same for a `kind` of product that cuBLAS does not have, so that even unquantised it is ours."""
    if recipe.products:
        (_, w), (_, w_again), along_tokens = recipe.products
        if any(each.format.per_row for each in (w, w_again, *along_tokens)):
            raise ValueError(f"A {kind} product has row scales for its tokens only, unlike recipe {recipe.name!r}.")
        return choose_backend(recipe, device, requested)
    obstacle = None if jnp.dtype(dtype).itemsize == 2 else "needs bfloat16 or float16"
    obstacle = obstacle if device.is_hopper else "needs a Hopper GPU"
    candidates = [Backend(name, "native", obstacle) for name in ("hopper", "hopper_exact")]
    candidates += [Backend(name, "reference") for name in ("reference", "reference_folded")]
    operation = f"a {kind} {jnp.dtype(dtype)} product on {device.kind}"
    return backends.choose(operation, requested, candidates, automatic=["hopper", "reference"])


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
    shard: Shard = WHOLE
    travels: bool = False
    """As in `Storage`."""

    @property
    def on_hopper(self) -> bool:
        return self.backend.startswith("hopper")

    def of(self, shard: Shard, travels: bool = False) -> Self:
        return dataclasses.replace(self, shard=shard, travels=travels)

    def quantizers(self, role: Role) -> tuple[Quantizer, Quantizer]:
        """Of the tensor and of its transpose."""
        fprop, dgrad, wgrad = self.recipe.products
        return [(fprop[0], wgrad[0]), (dgrad[1], fprop[1]), (dgrad[0], wgrad[1])][role]

    def storage(self, quantizer: Quantizer) -> Storage:
        return Storage(quantizer, self.backend in _FOLDING_BACKENDS, self.travels)

    def quantize(
        self,
        x: jax.Array,
        role: Role,
        seed: jax.Array | None,
        wanted: tuple[bool, bool],
        grouping: Grouping | None = None,
    ) -> Operands:
        if not self.recipe.products:
            return Operand(x) if wanted[0] else None, Operand(x, depth_first=True) if wanted[1] else None
        quantizers = [
            each if is_wanted else None for each, is_wanted in zip(self.quantizers(role), wanted, strict=True)
        ]
        if not any(quantizer and quantizer.stochastic for quantizer in quantizers):
            seed = None
        elif seed is None:
            seed = noise.seed_from_contents(x if grouping is None else grouping.in_use(x))
            seed = jax.lax.psum(seed, self.shard.axes) if self.shard.axes else seed
        else:
            seed = noise.substream(seed, int(role))
        first, second = (self.storage(quantizer) if quantizer else None for quantizer in quantizers)
        return quantize(x, first, second, on_hopper=self.on_hopper, seed=seed, shard=self.shard, grouping=grouping)


class LinearPasses(Quantization):
    def multiply(self, a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
        """a @ b.T, less any padding."""
        if self.recipe.products:
            return gemm(a, b, shape, dtype, on_hopper=self.on_hopper)
        return unquantized_product(a.data.T if a.depth_first else a.data, b.data if b.depth_first else b.data.T, dtype)


def unquantized_product(x: jax.Array, w: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    # A GPU would otherwise multiply float32 as TF32.
    precision = jax.lax.Precision.HIGHEST if jnp.result_type(x, w) == jnp.float32 else None
    return jnp.dot(x, w, precision=precision, preferred_element_type=dtype)
