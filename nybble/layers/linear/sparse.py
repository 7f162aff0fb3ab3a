"""Linear layers with sparse weights. Their kernels are whole, as a Linear's is, and a mask says what counts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from nybble.framework.sparsity import pruning, two_four
from nybble.framework.sparsity.block_sparse import check_block
from nybble.layers.linear import Linear
from nybble.layers.linear.gating import computed_by_gemm
from nybble.layers.norm import Input
from nybble.layers.remat import keeps_only_inputs
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear import sparse
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.matmul.block_masks import block_norms, spread
from nybble.parallel.matmul.passes import OUTPUT_NAME
from nybble.parallel.matmul.structure import Masked, TwoFour
from nybble.parallel.partitioning import OutSharding

_NO_BIAS = "A block-sparse layer with swiglu has no bias."


class SparsityState(nnx.Variable):
    """A sparse layer's mask or flag. It is not a parameter: it changes between steps, and never in a forward pass."""


class BlockSparseLinear(Linear):
    """A `Linear` whose three matmuls compute only the blocks that `mask` keeps. Changing that compiles nothing.

    While `dense_gradient` is true, the kernel's gradient covers the removed blocks too, as `prune_and_grow` needs.

    Args:
        block: The side of a block, which must divide both sizes: 32, 64 or 128.
        block_mask: bool[in_features / block, out_features / block]. By default every block is kept.
        swiglu: The kernel is [in_features, 2, out_features], gates and values under the one mask, and the layer gives
            silu(gate) * value.
    """

    kind = "block-sparse"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        block: int = 128,
        block_mask: ArrayLike | None = None,
        swiglu: bool = False,
        **linear: Any,
    ) -> None:
        check_block(block)
        if in_features % block or out_features % block:
            raise ValueError(f"Sparse blocks of {block} do not divide a layer of {in_features} by {out_features}.")
        if swiglu and linear.get("use_bias"):
            raise ValueError(_NO_BIAS)
        grid, parts = (in_features // block, out_features // block), 2 if swiglu else 1
        mask = jnp.ones(grid, bool) if block_mask is None else jnp.asarray(block_mask)
        if mask.shape != grid or mask.dtype != bool:
            raise ValueError(f"block_mask must be bool{list(grid)}, not {mask.dtype}{list(mask.shape)}.")
        super().__init__(in_features, parts * out_features, parts=parts, **linear)
        self.block, self.swiglu = block, swiglu
        self.mask, self.dense_gradient = SparsityState(mask), SparsityState(jnp.zeros((), bool))

    def __call__(self, x: Input, key: jax.Array | None = None, *, out_sharding: OutSharding = None) -> jax.Array:
        if not self.swiglu:
            return super().__call__(x, key, out_sharding=out_sharding)
        if self.bias is not None:
            raise ValueError(_NO_BIAS)
        hidden, activation = checkpoint_name(self.multiply(x, key, out_sharding=out_sharding), OUTPUT_NAME)
        swiglu = functools.partial(sparse.swiglu_by_blocks, block=self.block)
        return keeps_only_inputs(swiglu)(hidden) if activation is None else computed_by_gemm(swiglu, hidden, activation)

    @property
    def structure(self) -> Masked:
        mask = self.split.outputs.local_slice(self.split.inputs.local_slice(self.mask[...], 0), 1)
        return Masked(mask, self.dense_gradient[...], self.block, self.swiglu)

    def choose_backend(self, dtype: DTypeLike, device: Device) -> Backend:
        return sparse.choose_backend(self.active_recipe, self.block, dtype, device, self.backend)

    def matrix(self, dtype: DTypeLike) -> jax.Array:
        """The masked kernel. With `swiglu`, each block of gates is followed by its values."""
        kernel = self.kernel[...].astype(dtype)
        kernel = _masked(kernel, spread(self.mask[...], self.block, self.sides(self.split)))
        if not self.swiglu:
            return kernel
        return kernel.reshape(len(kernel), 2, -1, self.block).swapaxes(1, 2).reshape(len(kernel), -1)

    def prune_and_grow(self, gradient: jax.Array, sparsity: ArrayLike, regrow: ArrayLike = 0.1) -> jax.Array:
        """Removes a share `sparsity` of the blocks, given the kernel's dense gradient.

        Of those that are kept, a share `regrow` is chosen by gradient and the rest by weight. Gives a mask for the
        kernel's elements, outside which they are now zero, and the optimizer's state should be made so.
        """
        if gradient.shape != self.kernel.shape:
            raise ValueError(f"The gradient must have the kernel's shape, {self.kernel.shape}, not {gradient.shape}.")
        before, whole = self.mask[...], (NO_AXIS,) * gradient.ndim
        norms = (block_norms(each, self.block, whole) for each in (self.kernel[...], gradient))
        self.mask[...] = pruning.prune_and_grow(before, *norms, sparsity, regrow)  # type: ignore[call-arg]
        keep_mask = spread(before & self.mask[...], self.block, whole)
        self.kernel[...] = jnp.where(keep_mask, self.kernel[...], 0)
        return keep_mask


class TwoFourLinear(Linear):
    """A `Linear` with the numerics of 2:4 sparsity, on dense tensor cores. The gradient passes straight through.

    While `is_sparse` is false it is dense. `flip_rate` is where a trainer notes how fast the best mask changes.
    """

    kind = "2:4 (numerics only)"
    block = shard_multiple = two_four.GROUP

    def __init__(self, in_features: int, out_features: int, *, parts: int = 1, **linear: Any) -> None:
        if in_features % self.block or out_features % (parts * self.block):
            raise ValueError(
                f"2:4 sparsity needs multiples of 4, not a layer of {in_features} by {out_features // parts}."
            )
        super().__init__(in_features, out_features, parts=parts, **linear)
        self.parts, self.mask = parts, SparsityState(two_four.transposable_mask(self.kernel[...]))
        self.is_sparse, self.flip_rate = SparsityState(jnp.ones((), bool)), SparsityState(jnp.zeros(()))

    def sharded_variables(self) -> dict[str, tuple[Axis, ...]]:
        return dict.fromkeys(["kernel", "mask"], self.sides(self.split))

    @property
    def structure(self) -> TwoFour:
        return TwoFour(self.is_sparse[...], self.parts)

    def matrix(self, dtype: DTypeLike) -> jax.Array:
        return _masked(super().matrix(dtype), jax.lax.collapse(self.mask[...], 1) | ~self.is_sparse[...])


@jax.custom_jvp
def _masked(w: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, w, 0)


_masked.defjvp(lambda primals, tangents: (_masked(*primals), tangents[0]))
