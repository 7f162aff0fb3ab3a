"""Per-token metadata that the backward kernels need for each head, such as a token's scale or its segment id."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework import floats
from nybble.framework.types import PyTree
from nybble.pallas_kernels.mosaic import Ref, Scratch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenMetadata:
    """The fields share one table, because every buffer in shared memory takes a whole number of kibibytes."""

    table: Ref | None
    """int32[..., names, tokens], or None with no names."""
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, x: jax.Array, segment_ids: jax.Array | None, **numbers: jax.Array | None) -> "TokenMetadata":
        """Builds the table for the tokens of `x`. Each of `numbers` is float32[batch, heads, seq], or None."""
        rows = {name: floats.to_bits(row) for name, row in numbers.items() if row is not None}
        if segment_ids is not None:
            rows["id"] = jnp.broadcast_to(segment_ids[:, None], (x.shape[0], x.shape[2], x.shape[1]))
        return cls(jnp.stack(list(rows.values()), 2) if rows else None, tuple(rows))

    def allocate(self, slots: int, tokens: int) -> Scratch | None:
        return plgpu.SMEM((slots, len(self.names), tokens), jnp.int32) if self.names else None

    def at(self, batch: jax.Array, head: jax.Array, tokens: pl.Slice) -> "TokenMetadata":
        return self if self.table is None else TokenMetadata(self.table.at[batch, head, :, tokens], self.names)

    def of_tokens(self, tokens: pl.Slice) -> "TokenMetadata":
        return self if self.table is None else TokenMetadata(self.table.at[:, tokens], self.names)

    def find(self, name: str) -> Ref | None:
        return self.table.at[self.names.index(name)] if self.table is not None and name in self.names else None

    def read(self, name: str, load: Callable[[Ref], jax.Array]) -> PyTree:
        """Loads one field as float32, or returns None if the table does not have it."""
        row = self.find(name)
        return None if row is None else floats.from_bits(load(row))
