"""The feed-forward half of a block."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from nybble.framework.activations import DERIVATIVE_BLOCK, Activation, GatedActivation, swiglu
from nybble.framework.recipes import Recipe
from nybble.layers.layer import Layer
from nybble.layers.linear import DEFAULT_INIT, Linear, is_plain_linear, subkey
from nybble.layers.linear.epilogues import can_apply_activation
from nybble.layers.linear.gating import gated_input
from nybble.layers.linear.sparse import BlockSparseLinear, TwoFourLinear
from nybble.layers.norm import Branch, Input, as_branch
from nybble.layers.operations import Operation, Work
from nybble.parallel.matmul.epilogues import WithActivation
from nybble.parallel.matmul.passes import OUTPUT_NAME
from nybble.parallel.matmul.structure import Gated, Structure


class MLP(Layer):
    """SwiGLU: down(silu(gate) * value). `up` gives the gate and then the value, in one matmul.

    Given 32, 64 or 128 as its `sparsity`, both are a `BlockSparseLinear` with such blocks, and `up` applies the
    activation itself. Given "2:4", they have the numerics of that.

    Another `activation` may take SwiGLU's place. The GEMMs' epilogues apply a `GatedActivation`, and XLA any other
    function.
    """

    tensor_parallel = {"up": "column", "down": "row"}

    def __init__(
        self,
        width: int,
        ffn: int,
        *,
        sparsity: int | str | None = None,
        activation: Activation = swiglu,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        common: dict[str, Any] = {"recipe": recipe, "backend": backend, "kernel_init": kernel_init, "rngs": rngs}
        self.activation = activation
        if isinstance(sparsity, int):
            if activation != swiglu:
                raise ValueError("A block-sparse MLP has SwiGLU built in, so it cannot take another activation.")
            self.up: Linear = BlockSparseLinear(width, ffn, block=sparsity, swiglu=True, **common)
            self.down: Linear = BlockSparseLinear(ffn, width, block=sparsity, **common)
        elif sparsity in (None, "2:4"):
            kind = Linear if sparsity is None else TwoFourLinear
            self.up, self.down = kind(width, 2 * ffn, parts=2, **common), kind(ffn, width, **common)
        else:
            raise ValueError(f"An MLP's sparsity is None, '2:4' or the side of a block, not {sparsity!r}.")

    def __call__(self, x: Input, key: jax.Array | None = None) -> jax.Array:
        return self.down(*self.arguments_of_down(x, key))

    def arguments_of_down(self, x: Input, key: jax.Array | None) -> tuple[Input, jax.Array | None]:
        """Runs the layer as far as its last projection, which a block may fuse with the residual stream."""
        return self._activate(x, subkey(key, 0)), subkey(key, 1)

    def operations(self) -> Iterable[Operation]:
        """`up` counts on keeping 8-bit derivatives. An activation that XLA applies keeps inputs of twice that size."""
        is_wider = (
            not isinstance(self.activation, GatedActivation)
            and is_plain_linear(self.up)
            and self.up.recipe.narrow_slopes
        )
        return [Work(saved=self.up.kernel.shape[-1])] if is_wider else []

    def _activate(self, x: Input, key: jax.Array | None) -> Input:
        if structure := self._with_narrow_slopes(x) if jnp.size(as_branch(x).value) else None:
            activation, source = self.up.multiply(x, key, structure)
            activation = checkpoint_name(activation, OUTPUT_NAME)
            return Branch(activation, source) if _only_multiplies(self.down, activation) else activation
        if isinstance(self.up, BlockSparseLinear) and self.up.swiglu:
            return self.up(x, key)
        if not isinstance(self.activation, GatedActivation):
            return jax.checkpoint(self.activation)(self.up(x, key))  # Only the input is kept for the backward pass.
        if not can_apply_activation(self.up, x):
            return gated_input(self.down, self.activation, self.up(x, key))
        hidden, known = checkpoint_name(self.up.multiply(x, key, WithActivation(self.activation)), OUTPUT_NAME)
        return gated_input(self.down, self.activation, hidden, known=known)

    def _with_narrow_slopes(self, x: Input) -> Structure | None:
        """Returns the structure under which `up` applies the activation and saves 8-bit derivatives, if it may."""
        suits = _only_multiplies(self.up, x) and self.up.active_recipe.narrow_slopes
        if not (suits and isinstance(self.activation, GatedActivation)):
            return None
        if isinstance(self.up, BlockSparseLinear):
            return dataclasses.replace(self.up.structure, narrow_slopes=True) if self.up.swiglu else None
        return Gated(self.activation)


def _only_multiplies(layer: Linear, x: Input) -> bool:
    """Whether the layer is plain but for a fused adapter, or block-sparse in the blocks of SwiGLU's derivatives."""
    if type(layer) is BlockSparseLinear:
        return layer.block == DERIVATIVE_BLOCK and layer.bias is None and layer.adapter is None
    return is_plain_linear(layer) or (type(layer) is Linear and layer.bias is None and layer.fuses_adapter(x))
