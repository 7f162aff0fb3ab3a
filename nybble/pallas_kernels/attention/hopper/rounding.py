"""How Hopper's backward kernels find the rounded V of the modes that are emulated in bfloat16."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework.attention_modes import BLOCK, is_off_diagonal, whole_blocks
from nybble.pallas_kernels.attention.call import Call, Operands
from nybble.pallas_kernels.mosaic import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoundedBlocks:
    """Says, step by step, whether the mode rounds."""

    whole: Ref | None
    """int32[batch, blocks]: 1 for each block of keys that lies within one document. None if nothing is rounded."""
    offset: int | None = dataclasses.field(default=None, metadata={"static": True})
    """The first query's position among the keys, or None if no block is on the diagonal."""

    @classmethod
    def of(cls, call: Call, operands: Operands) -> "RoundedBlocks":
        if operands.rounded_v is None:
            return cls(None)
        whole = whole_blocks(operands.v.shape[:2], operands.segments)
        return cls(whole.astype(jnp.int32), None if call.off_diagonal else call.offset)

    def are_rounded(self, batch: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array | bool:
        """Inside a kernel, whether P and V are rounded between the tokens with these indices."""
        if self.whole is None:
            return False
        block = lax.div(key, BLOCK)
        if self.offset is None:
            return self.whole[batch, block] == 1
        return is_off_diagonal(block - lax.div(query, BLOCK), self.offset) & (self.whole[batch, block] == 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Values:
    """V and, in low precision, its rounded copy, concatenated along the batch."""

    copies: Ref

    @classmethod
    def of(cls, operands: Operands) -> "Values":
        return cls(operands.v if operands.rounded_v is None else jnp.concatenate([operands.v, operands.rounded_v]))

    def copy(self, rounded: jax.Array | bool, batch: jax.Array) -> jax.Array:
        """Returns a sequence's index in `copies`."""
        return batch if rounded is False else batch + jnp.where(rounded, self.copies.shape[0] // 2, 0)
