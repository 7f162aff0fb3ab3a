"""A linear layer's three matmuls on one device, and what each pass quantises."""

import dataclasses
import enum
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework import noise
from nybble.framework.first_order import first_order_only
from nybble.framework.recipes import Quantizer, Recipe
from nybble.framework.straight_through import clipping_format
from nybble.pallas_kernels.accumulation import Accumulator, accumulable
from nybble.pallas_kernels.gemm import add_gemm, gemm
from nybble.pallas_kernels.gemm.kernel import can_sum_squares, gemm_with_squares
from nybble.pallas_kernels.linear import backends
from nybble.pallas_kernels.mosaic import HALF_TILE
from nybble.pallas_kernels.operand import Operand, Storage
from nybble.pallas_kernels.quantize import Request, basis, bounded, probes, quantize
from nybble.pallas_kernels.quantize.deferred import Deferred, computed
from nybble.pallas_kernels.quantize.job import WHOLE, Grouping, Shard
from nybble.pallas_kernels.seeds import Seeds

type Operands = tuple[Operand | None, Operand | None]
"""The quantised matrix and its quantised transpose. Either is None if it was not asked for."""


def requested(operand: Operand | None) -> Operand:
    """Narrows the type of an entry of `Operands` that the caller asked for."""
    assert operand is not None
    return operand


class Role(enum.IntEnum):
    """Which of a linear layer's tensors is being quantised. Each has its own stream of noise."""

    INPUT = 0
    WEIGHT = 1
    GRADIENT = 2


_MATMULS = "fprop", "dgrad", "wgrad"
_USES = {Role.INPUT: ((0, 0), (2, 0)), Role.WEIGHT: ((1, 1), (0, 1)), Role.GRADIENT: ((1, 0), (2, 1))}
"""For each tensor and for its transpose: the index of the matmul that takes it, and which operand it is there."""
_TENSORS = "x", "w", "dy"
OPERANDS = "fprop_x", "fprop_w", "dgrad_dy", "dgrad_w", "wgrad_x", "wgrad_dy"
"""The names under which probes report the six operands."""


@dataclasses.dataclass(frozen=True)
class Quantization:
    """Turns a layer's tensors into GEMM operands. Each tensor is read once for both of the matmuls that take it."""

    recipe: Recipe
    backend: str
    shard: Shard = WHOLE
    for_transfer: bool = False
    """Whether the operands will be sent to other devices, and so must be small."""

    @property
    def in_kernel(self) -> bool:
        return not (self.backend.startswith("reference") or self.is_portable)

    @property
    def is_portable(self) -> bool:
        return self.backend in backends.PORTABLE

    @property
    def adds_bias(self) -> bool:
        """Whether the GEMMs take an `Operand.bias`."""
        return not self.is_portable

    def of(self, shard: Shard, for_transfer: bool = False) -> Self:
        return dataclasses.replace(self, shard=shard, for_transfer=for_transfer)

    def quantizers(self, role: Role) -> tuple[Quantizer, Quantizer]:
        """Returns the quantisers of the tensor and of its transpose."""
        plain, transposed = (self.recipe.matmuls[matmul][operand] for matmul, operand in _USES[role])
        return plain, transposed

    def storage(self, quantizer: Quantizer) -> Storage:
        return backends.storage(self.backend, quantizer, self.for_transfer)

    def bounds_gated_gradient(self, features: int, dtype: DTypeLike, seeds: Seeds) -> bool:
        """Whether this layer can take part, on either side of the activation, in a dgrad that writes quantised.

        `quantize/bounded.py` and `gemm/blackwell/gradient.py` describe it. A probe measures the quantiser's errors,
        so it needs the quantiser to run.
        """
        is_mxfp8 = all(
            each == Quantizer(bounded.FORMAT) and not self.storage(each).is_premultiplied
            for each in self.recipe.quantizers
        )
        suits = features % HALF_TILE == 0 and dtype == jnp.bfloat16 and seeds.probe is None
        return self.recipe.narrow_slopes and is_mxfp8 and suits and not (self.recipe.basis or self.is_portable)

    def requantizes(self, role: Role) -> bool:
        """Whether a gradient's operand is quantised from what fprop rounded. One that fprop only casts is not."""
        is_rounded = role is not Role.GRADIENT and self.recipe.requantize
        return is_rounded and self.quantizers(role)[_forward_side(role)].format.is_quantized

    def reads_once(self, role: Role, seeds: Seeds) -> bool:
        """Whether each orientation of a tensor comes straight from it, in one pass with nothing to measure first."""
        if not self.recipe.matmuls or self.recipe.requantize or seeds.probe is not None:
            return False
        return all(each.format.is_microscaled and not each.format.square for each in self.quantizers(role))

    def prepare(self, x: jax.Array, role: Role, source: Deferred | None = None) -> jax.Array:
        """Applies the recipe's change of basis and gradient clipping, if any, to x[..., K] or w[..., K, N]."""
        return basis.prepare(x, self.recipe, int(role), self.backend, source)

    @property
    def applies_chain_rule(self) -> bool:
        """Whether dgrad can go on through an activation before the layer. Nothing may then lie between the two."""
        return not (self.is_portable or self.recipe.basis or clipping_format(self.recipe, Role.INPUT))

    def quantize(
        self,
        x: jax.Array | Deferred,
        role: Role,
        seeds: Seeds,
        wanted: tuple[bool, bool],
        grouping: Grouping | None = None,
    ) -> Operands:
        if self.recipe.matmuls or self.backend not in ("xla", "reference", "reference_folded"):
            x = first_order_only(f"A matmul in {self.recipe.name!r} on backend {self.backend!r}", x)
        if not self.recipe.matmuls:
            x = computed(x)
            return Operand(x) if wanted[0] else None, Operand(x, k_first=True) if wanted[1] else None
        forward = _forward_side(role)
        if not (self.requantizes(role) and wanted[1 - forward]):
            return self._quantize(x, role, seeds, [side if wanted[side] else None for side in range(2)], grouping)
        storage = self.storage(self.quantizers(role)[forward])
        serves_fprop = wanted[forward] and storage.is_premultiplied and not storage.is_packed
        rounded = self.rounded(x, role, seeds if serves_fprop else seeds._replace(probe=None), grouping)
        backward = self.requantize(rounded, x.shape, role, seeds, grouping)
        if serves_fprop or not wanted[forward]:
            first = rounded if serves_fprop else None
        else:
            first = self._quantize(x, role, seeds, _only(forward), grouping)[forward]
        return (backward, first) if forward else (first, backward)

    def rounded(self, x: jax.Array | Deferred, role: Role, seeds: Seeds, grouping: Grouping | None) -> Operand:
        """Returns fprop's operand as 16-bit values under its tensor scale."""
        backend, side = backends.EXACT.get(self.backend, self.backend), _forward_side(role)
        exact = dataclasses.replace(self, backend=backend, for_transfer=False)
        return requested(exact._quantize(x, role, seeds, _only(side), grouping)[side])

    def requantize(
        self, rounded: Operand, shape: tuple[int, ...], role: Role, seeds: Seeds, grouping: Grouping | None
    ) -> Operand:
        """Quantises the transpose of fprop's `rounded` operand, for a gradient. `shape` is the unpadded tensor's."""
        side, passes = _forward_side(role), self
        if side:
            shape, passes = shape[::-1], self.of(Shard(*self.shard[::-1]), self.for_transfer)
        values, aligned = rounded.data[: None if grouping else shape[0], : shape[1]], grouping and Grouping(grouping[0])
        return requested(passes._quantize(values, role, seeds, [None, 1 - side], aligned, rounded.tensor_scale)[1])

    def _quantize(
        self,
        x: jax.Array | Deferred,
        role: Role,
        seeds: Seeds,
        sides: list[int | None],
        grouping: Grouping | None,
        unit: jax.Array | None = None,
    ) -> Operands:
        """`sides` says which of the role's two quantisers, if any, applies to `x` and to its transpose."""
        plain, transposed = (None if side is None else self._request(role, side, seeds) for side in sides)
        if not any(each and each.storage.quantizer.stochastic for each in (plain, transposed)):
            seed = None
        elif seeds.seed is None:
            x = computed(x)
            seed = noise.seed_from_contents(x if grouping is None else grouping.in_use(x))
            seed = jax.lax.psum(seed, self.shard.axes) if self.shard.axes else seed
        else:
            seed = seeds.part(int(role)).seed
        return quantize(
            x, plain, transposed, seed=seed, unit=unit, in_kernel=self.in_kernel, shard=self.shard, grouping=grouping
        )

    def _request(self, role: Role, side: int, seeds: Seeds) -> Request:
        quantizer, (matmul, operand), signs, report = self.quantizers(role)[side], _USES[role][side], None, None
        if quantizer.fresh_signs:
            assert seeds.signs is not None
            signs = noise.substream(~seeds.signs, matmul)
        if seeds.probe is not None:
            report = functools.partial(probes.report, seeds.probe, f"{_MATMULS[matmul]}_{_TENSORS[role]}")
        largest = seeds.amax[operand] if seeds.amax and matmul == 0 and quantizer.format.has_tensor_scale else None
        return Request(dataclasses.replace(self.storage(quantizer), shared_scales=operand == 1), signs, report, largest)


def _forward_side(role: Role) -> int:
    """Returns 0 if fprop takes the tensor as it is, as with x, and 1 if it takes the transpose, as with w."""
    return int(role is Role.WEIGHT)


def _only(side: int) -> list[int | None]:
    return [None, 1] if side else [0, None]


class LinearPasses(Quantization):
    def multiply(self, a: Operand, b: Operand, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
        """Returns a @ b.T, with any padding cut off."""
        if self.recipe.matmuls:
            return gemm(a, b, shape, dtype, in_kernel=self.in_kernel)
        return unquantized_matmul(a.data.T if a.k_first else a.data, b.data if b.k_first else b.data.T, dtype)

    def weight_gradient(self, x: Operand, dy: Operand, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
        """Returns x @ dy.T, which a loop over microbatches may instead have added to its float32 sum."""

        def add(accumulator: Accumulator, x: Operand, dy: Operand) -> jax.Array:
            if self.recipe.matmuls:
                return add_gemm(accumulator, x, dy, in_kernel=self.in_kernel)
            return accumulator.add(self.multiply(x, dy, shape, jnp.float32))

        compute, with_squares = functools.partial(self.multiply, shape=shape, dtype=dtype), None
        if self.recipe.matmuls and self.in_kernel and can_sum_squares(shape, x, dy):
            with_squares = functools.partial(gemm_with_squares, dtype=dtype, shape=shape)
        # cuBLAS adds to a sum by itself only if that starts from zeros.
        return accumulable(compute, add, x, dy, zeroed=not self.recipe.matmuls, with_squares=with_squares)


def unquantized_matmul(x: jax.Array, w: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    # A GPU would otherwise multiply float32 as TF32.
    precision = jax.lax.Precision.HIGHEST if jnp.result_type(x, w) == jnp.float32 else None
    return jnp.dot(x, w, precision=precision, preferred_element_type=dtype)
