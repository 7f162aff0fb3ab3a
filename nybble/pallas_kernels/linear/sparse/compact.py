"""Quantises a weight that stores only its kept blocks, with the scales that the whole matrix would have."""

import dataclasses

import jax
import jax.numpy as jnp

from nybble.framework import folding
from nybble.pallas_kernels.linear.dense import Quantization, Role, requested
from nybble.pallas_kernels.linear.sparse import portable
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.seeds import Seeds


def quantize_blocks(
    passes: Quantization, blocks: jax.Array, pattern: Pattern, seeds: Seeds, for_backward: bool
) -> tuple[Weight | None, Weight]:
    """Returns the quantised weight for dgrad and for fprop.

    Only a folded scale covers more than one sparse block, so only folded formats need the blocks rearranged.
    """
    if passes.is_portable and portable.suits(pattern):
        whole = portable.whole_matrix(blocks, pattern)
        plain, transposed = passes.quantize(whole, Role.WEIGHT, seeds, (for_backward, True))
        backward = None if plain is None else Weight.in_place(pattern.transposed(), plain)
        return backward, Weight.in_place(pattern, requested(transposed))
    if passes.is_portable:  # A row of the matrix lies in many blocks, and cannot be folded.
        passes = dataclasses.replace(passes, backend="portable_exact")
    if passes.recipe.matmuls and any(passes.storage(each).is_folded for each in passes.quantizers(Role.WEIGHT)):
        backward = _in_strips(passes, blocks, pattern.transposed(), seeds, side=0) if for_backward else None
        return backward, _in_strips(passes, blocks, pattern, seeds, side=1)
    if passes.recipe.matmuls:  # Whatever a spare slot holds must not affect a tensor scale.
        blocks = jnp.where(pattern.is_kept[:, None, None], blocks, 0)
    plain, transposed = passes.quantize(blocks.reshape(-1, pattern.block), Role.WEIGHT, seeds, (for_backward, True))
    assert transposed is not None
    (by_row, in_plain), (by_column, in_transposed) = pattern.transposed().ordered(), pattern.ordered()
    zeros = jnp.zeros_like(in_plain)
    backward = None if plain is None else Weight(by_row, plain, in_plain * pattern.block, zeros)
    return backward, Weight(by_column, transposed, zeros, in_transposed * pattern.block)


def _in_strips(passes: Quantization, blocks: jax.Array, pattern: Pattern, seeds: Seeds, side: int) -> Weight:
    """Quantises the weight in strips of one K block, each holding the blocks of a column of `pattern` that lie in it.

    No block is transposed on the way.
    """
    (pattern, slots), block, per_k_block = pattern.ordered(), pattern.block, folding.K_BLOCK // pattern.block
    strips, places = pattern.runs(folding.K_BLOCK)[0], pattern.rows % per_k_block
    sources = jnp.full((pattern.most_runs(folding.K_BLOCK), per_k_block), pattern.capacity, jnp.int32)
    sources = sources.at[strips, places].set(jnp.where(pattern.is_kept, slots, pattern.capacity), mode="drop")
    gathered = blocks.at[sources].get(mode="fill", fill_value=0)  # [strip, place, input, output]
    if side:
        matrix = gathered.transpose(1, 2, 0, 3).reshape(folding.K_BLOCK, -1)
    else:
        matrix = gathered.transpose(0, 2, 1, 3).reshape(-1, folding.K_BLOCK)
    operand = passes.quantize(matrix, Role.WEIGHT, seeds, (side == 0, side == 1))[side]
    assert operand is not None
    return Weight(pattern, operand, strips * block, places * block)
