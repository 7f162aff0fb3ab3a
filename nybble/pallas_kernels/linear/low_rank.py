"""A LoRA adapter inside its layer's 8-bit matmuls, dense or grouped: y = x @ w + (x @ a) @ b.

The two matmuls that widen, by b and by a.T, are a few more steps along K of the layer's own GEMMs, in bfloat16. So the
GEMMs' epilogues see the whole sum, and nothing reads y or dx to add to it. The four that read x or dy take the operands
that the layer has quantised, and quantise their narrow side by the same recipe.
"""

import dataclasses
from collections.abc import Callable

import jax

from nybble.framework.recipes import Quantizer, Recipe
from nybble.pallas_kernels.linear.dense import Quantization, Role, requested
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.job import WHOLE, Grouping
from nybble.pallas_kernels.seeds import Seeds

type Multiply = Callable[[Operand, Operand], jax.Array]
"""Returns the product of an operand and the transpose of a weight's, with their padding."""


def can_fuse_adapter(passes: Quantization) -> bool:
    return (passes.backend in ("hopper", "blackwell") or not passes.in_kernel) and suits_adapter(passes.recipe)


def suits_adapter(recipe: Recipe) -> bool:
    """Whether all of the layer's operands are plain 8-bit codes. Fewer bits would be too coarse for an adapter."""

    def suits(quantizer: Quantizer) -> bool:
        format = quantizer.format
        is_plain = not (quantizer.rotation or quantizer.widened or format.per_row or format.bound)
        return is_plain and format.element.bits == 8

    return bool(recipe.matmuls) and all(map(suits, recipe.quantizers)) and not recipe.basis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """An adapter's two factors. Those of experts are stacked along a first axis."""

    a: jax.Array
    """[inputs, rank]."""
    b: jax.Array
    """[rank, outputs]."""

    def narrow(self, passes: Quantization, multiply: Multiply, x: Operand) -> jax.Array:
        """Returns x @ a."""
        return multiply(x, _quantize(passes, self.a, Role.WEIGHT, transposed=True))

    def in_fprop(self, passes: Quantization, multiply: Multiply, x: Operand, w: Operand) -> tuple[Operand, Operand]:
        """Returns fprop's operands, with x @ a and b.T as their low-rank parts."""
        return x.with_low_rank(self.narrow(passes, multiply, x)), w.with_low_rank(self.b.mT)

    def in_dgrad(self, passes: Quantization, multiply: Multiply, dy: Operand, w: Operand) -> tuple[Operand, Operand]:
        """Returns dgrad's operands, with dy @ b.T and a as their low-rank parts."""
        b = _quantize(passes, self.b, Role.WEIGHT, transposed=False)
        return dy.with_low_rank(multiply(dy, b)), w.with_low_rank(self.a)


def for_wgrad(passes: Quantization, narrow: jax.Array, role: Role, grouping: Grouping | None = None) -> Operand:
    """Quantises x @ a as the input of b, or dy @ b.T as the gradient of a's result."""
    return _quantize(passes, narrow, role, True, grouping)


def _quantize(
    passes: Quantization, x: jax.Array, role: Role, transposed: bool, grouping: Grouping | None = None
) -> Operand:
    """Each device quantises by itself, reports no errors, and seeds any noise by the contents."""
    return requested(passes.of(WHOLE).quantize(x, role, Seeds(), (not transposed, transposed), grouping)[transposed])
