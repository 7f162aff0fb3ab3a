"""A grouped linear layer's three matmuls on one device: which backend runs them, and what each pass quantises."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.framework.recipes import Recipe
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.groups import Groups, take_rows
from nybble.pallas_kernels.linear import backends, dense
from nybble.pallas_kernels.linear.dense import Operands, Quantization, Role
from nybble.pallas_kernels.linear.grouped import GroupedGemm
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.deferred import Normalized
from nybble.pallas_kernels.quantize.job import Grouping
from nybble.pallas_kernels.seeds import Seeds


def choose_backend(recipe: Recipe, dtype: DTypeLike, device: Device, requested: str = "auto") -> Backend:
    if recipe.matmuls:
        (x, _), (dy, _), along_tokens = recipe.matmuls
        if any(each.format.square for each in (x, dy, *along_tokens)):
            raise ValueError(f"A grouped matmul has square tiles for its weights only, unlike recipe {recipe.name!r}.")
    return backends.choose_own_backend("grouped", recipe, dtype, device, requested)


@dataclasses.dataclass(frozen=True)
class GroupedPasses(Quantization):
    """y[rows, N] = x[rows, K] @ w[group, K, N], under any recipe. Each group is quantised as if it were alone."""

    gated: bool = False
    """Whether the columns of w are gates and then values."""

    def quantize(
        self,
        x: Any,
        role: Role,
        seeds: Seeds,
        wanted: tuple[bool, bool],
        grouping: Grouping | None = None,
    ) -> Operands:
        """Quantises the stacked weights of all groups or, given a `grouping`, their aligned rows."""
        quantize = super().quantize
        if grouping is not None:
            return quantize(x if self.recipe.matmuls else take_rows(x, grouping.sources), role, seeds, wanted, grouping)
        if self.recipe.matmuls:
            return jax.vmap(lambda w, index: quantize(w, role, seeds.of_expert(index), wanted))(x, jnp.arange(len(x)))
        # A tile's gates and values can be loaded one below the other only if K is the last axis.
        return quantize(x.mT, role, seeds, wanted[::-1])[::-1] if self.gated else quantize(x, role, seeds, wanted)

    def weighted_input(
        self, x: jax.Array, weights: jax.Array | None, dtype: DTypeLike, seeds: Seeds, groups: Groups
    ) -> Operand:
        """Returns wgrad's x * weights, where fprop took the aligned rows x, unweighted, in `dtype`.

        Unless it is requantised, x may have been weighted already, and `weights` is then None.
        """
        grouping = Grouping(groups)
        if weights is None:
            return dense.requested(self.quantize(x, Role.INPUT, seeds, (False, True), grouping)[1])
        if not self.requantizes(Role.INPUT):
            scaled = Normalized(x, weights, jnp.ones(x.shape[1]))
            source = scaled if x.dtype == dtype and self.recipe.matmuls else scaled.value().astype(dtype)
            return dense.requested(self.quantize(source, Role.INPUT, seeds, (False, True), grouping)[1])
        rounded = self.rounded(x.astype(dtype), Role.INPUT, seeds._replace(probe=None), grouping)
        weighted = (rounded.data * weights[:, None]).astype(jnp.float32 if dtype == jnp.float32 else jnp.bfloat16)
        return self.requantize(dataclasses.replace(rounded, data=weighted), x.shape, Role.INPUT, seeds, grouping)

    def gemm(self, groups: Groups) -> GroupedGemm:
        return GroupedGemm(groups, self.in_kernel, is_portable=self.is_portable)

    def forward(
        self, x: jax.Array, w: Operand, groups: Groups, seeds: Seeds, width: int, for_backward: bool
    ) -> tuple[jax.Array, Operand | None]:
        """Returns y for packed rows x, and x quantised as the weight's gradient will need it."""
        gemm, by_token, by_feature = self._packed(x, Role.INPUT, groups, seeds, for_backward)
        return gemm.by_rows(by_token, w, width, x.dtype), by_feature

    def backward(
        self, dy: jax.Array, x: Operand, w: Operand, groups: Groups, seeds: Seeds, width: int
    ) -> tuple[jax.Array, jax.Array]:
        gemm, by_token, by_feature = self._packed(dy, Role.GRADIENT, groups, seeds, True)
        assert by_feature is not None
        return gemm.by_rows(by_token, w, width, dy.dtype), gemm.by_k(x, by_feature, (width, dy.shape[1]), dy.dtype)

    def _packed(
        self, x: jax.Array, role: Role, groups: Groups, seeds: Seeds, by_feature: bool
    ) -> tuple[GroupedGemm, Operand, Operand | None]:
        """Makes operands of packed rows. A quantiser aligns them as it reads, and unquantised ones stay packed."""
        in_place = not self.recipe.matmuls
        grouping = Grouping(groups, None if in_place else groups.sources())
        first, second = self.quantize(x, role, seeds, (True, by_feature), grouping)
        assert first is not None
        return dataclasses.replace(self.gemm(groups), packed_operands=in_place, packed_output=True), first, second
