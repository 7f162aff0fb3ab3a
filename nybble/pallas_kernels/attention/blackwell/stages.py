"""The rings of shared memory in Blackwell's attention kernels.

In low precision an item has two phases, its rounded steps and then the others, which read different tensors. A slot
holds the tiles of either, in the same memory, so that low precision needs no more of it than 16 bits do.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.padding import round_up
from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.attention.blackwell.factors import Factor
from nybble.pallas_kernels.attention.token_metadata import TokenMetadata
from nybble.pallas_kernels.mosaic import Ref, Scratch
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS

_SHARED_BYTES = 226 * 1024  # One more kibibyte holds the barriers.
_BUFFER_ALIGNMENT = 1024


class Side(NamedTuple):
    """What one phase reads of the queries or of the keys, as arrays or as one slot's tiles. Unused ones are None."""

    factor: Ref = None
    """The scores' operand, unless that is `first`."""
    first: Ref = None
    """Q or K in 16 bits, for the other side's gradient."""
    second: Ref = None
    """dO or V."""
    block_scales: Ref = None
    metadata: TokenMetadata = TokenMetadata(None, ())

    @classmethod
    def of(cls, factor: Factor, tokens: int, ids: jax.Array | None = None, **numbers: jax.Array | None) -> "Side":
        """Prepares a factor, with its tokens' ids and other `numbers`, to be loaded so many `tokens` at a time."""
        metadata = TokenMetadata.of(factor.data, ids, scale=factor.token_scales, **numbers)
        return cls(factor.data, block_scales=factor.tiled_scales(tokens), metadata=metadata)

    @property
    def buffers(self) -> list[Ref]:
        return [*self[:-1], self.metadata.table]

    def tiles(self, batch: jax.Array, head: jax.Array, start: jax.Array, tokens: int) -> list[Ref]:
        """Returns the part of each buffer that belongs to some tokens of one head."""
        run, block_scales = pl.ds(start, tokens), self.block_scales
        if block_scales is not None:
            _, length, heads, _ = self.factor.shape
            index = (batch * heads + head) * (length // tokens) + lax.div(start, tokens)
            block_scales = block_scales.at[pl.ds(index, 1)]
        matrices = (None if x is None else x.at[batch, run, head] for x in self[:3])
        return [*matrices, block_scales, self.metadata.at(batch, head, run).table]


class _Tile(NamedTuple):
    shape: tuple[int, ...]
    dtype: jax.typing.DTypeLike

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * jax.dtypes.itemsize_bits(self.dtype) // 8

    def grown_to(self, size: int) -> "_Tile":
        return _Tile((self.shape[0] * size // self.bytes, *self.shape[1:]), self.dtype)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Contents:
    """What a slot holds."""

    tiles: tuple[tuple[_Tile | None, ...], ...]
    """For each phase, the tile of each of a side's buffers."""
    names: tuple[tuple[str, ...], ...]
    """For each phase, the fields of the metadata."""
    tokens: int
    parts: int
    """A slot has this many runs of `tokens`, one below another."""

    @classmethod
    def of(cls, sides: Sequence[Side], tokens: int, parts: int = 1) -> "Contents":
        def tiles(side: Side) -> tuple[_Tile | None, ...]:
            *matrices, scales, table = side.buffers
            return (
                *(None if x is None else _Tile((tokens, x.shape[3]), x.dtype) for x in matrices),
                None if scales is None else _Tile((1, *scales.shape[1:]), scales.dtype),
                None if table is None else _Tile((table.shape[2], tokens), table.dtype),
            )

        return cls(tuple(map(tiles, sides)), tuple(side.metadata.names for side in sides), tokens, parts)

    @property
    def sizes(self) -> list[int]:
        """The bytes of each buffer in one slot."""
        return [self.parts * max(tile.bytes if tile else 0 for tile in each) for each in zip(*self.tiles, strict=True)]

    def views(self, buffer: int) -> list[_Tile]:
        """The different types of a buffer's slots. All have the same size, so that their slots coincide."""
        tiles = filter(None, (each[buffer] for each in self.tiles))
        return list(dict.fromkeys(tile.grown_to(self.sizes[buffer]) for tile in tiles))

    def copies(self, phase: int) -> int:
        return self.parts * sum(tile is not None for tile in self.tiles[phase])

    @property
    def most_copies(self) -> int:
        return max(map(self.copies, range(len(self.tiles))))


def fit_slots(rings: Sequence[Contents], wishes: Sequence[int], reserved: int = 0) -> list[int]:
    """Gives each ring one slot, and then one more to each ring whose index is in `wishes`, while memory lasts."""

    def size(slots: list[int]) -> int:
        pairs = zip(rings, slots, strict=True)
        return sum(round_up(count * each, _BUFFER_ALIGNMENT) for ring, count in pairs for each in ring.sizes)

    slots = [1] * len(rings)
    for wish in wishes:
        more = [count + (index == wish) for index, count in enumerate(slots)]
        slots = more if size(more) + reserved <= _SHARED_BYTES else slots
    return slots


def in_same_memory(*views: Scratch) -> Scratch:
    return plgpu.RefUnion(*views) if len(views) > 1 else views


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stages:
    """A ring of `Contents`. Each consumer reads and frees every slot."""

    ring: Ring
    contents: Contents

    @classmethod
    def allocate(cls, contents: Contents, slots: int, k: int | None = None) -> "Stages":
        """`k` is the least size over which any matmul of the kernel's 16-bit tiles sums."""

        def view(buffer: int, tile: _Tile) -> Scratch:
            if buffer >= Side._fields.index("block_scales"):
                return plgpu.SMEM((slots, *tile.shape), tile.dtype)
            is_wide = jax.dtypes.itemsize_bits(tile.dtype) == 16
            return mosaic.swizzled((slots, *tile.shape), tile.dtype, k if is_wide else None)

        buffers = [in_same_memory(*(view(n, each) for each in contents.views(n))) for n in range(len(Side._fields))]
        ring = Ring.allocate(buffers, CONSUMERS, copies=contents.most_copies, freed_by_tensor_core=True, slots=slots)
        return cls(ring, contents)

    def after(self, slot: jax.Array) -> jax.Array:
        return self.ring.after(slot)

    def fill(
        self, phase: int, slot: jax.Array, side: Side, batch: jax.Array, head: jax.Array, *starts: jax.Array
    ) -> jax.Array:
        """Starts loading the runs of tokens at `starts`, and returns the next slot."""
        parts = (side.tiles(batch, head, start, self.contents.tokens) for start in starts)
        following = self._ring(phase).fill(slot, *map(list, zip(*parts, strict=True)))
        for _ in range(
            self.contents.most_copies - self.contents.copies(phase)
        ):  # For the other phase's further copies.
            plgpu.barrier_arrive(self.ring.full.at[slot])
        return following

    def wait(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.ring.full.at[slot])

    def read(self, phase: int, slot: jax.Array, part: Index = 0) -> Side:
        *tiles, table = (
            tile and buffer.at[slot, pl.ds(part * tile.shape[0], tile.shape[0])]
            for buffer, tile in zip(self._ring(phase).buffers, self.contents.tiles[phase], strict=True)
        )
        return Side._make([*tiles, TokenMetadata(table, self.contents.names[phase])])

    def release(self, phase: int, slot: jax.Array, after_matmuls: bool = False) -> None:
        """Frees a slot, at once or when all of the matmuls that this consumer has issued are done.

        In the second case only one thread arrives. So the warpgroup must have met at a barrier since it waited for the
        slot, or else another warp could fall a whole phase behind.
        """
        if self.contents.names[phase]:
            plgpu.commit_smem()  # Read the metadata before the TMA write that refills the slot.
        (plgpu.tcgen05_commit_arrive if after_matmuls else plgpu.barrier_arrive)(self.ring.empty.at[slot])

    def _ring(self, phase: int) -> Ring:
        def view(buffer: int, tile: _Tile) -> Ref:
            index = self.contents.views(buffer).index(tile.grown_to(self.contents.sizes[buffer]))
            return list(self.ring.buffers[buffer])[index]

        views = (tile and view(buffer, tile) for buffer, tile in enumerate(self.contents.tiles[phase]))
        return dataclasses.replace(self.ring, buffers=tuple(views))
