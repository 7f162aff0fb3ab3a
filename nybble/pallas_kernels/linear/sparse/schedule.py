"""The tile schedulers of block-sparse GEMMs. Their tables are built on the device."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.types import Index
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.schedule import Dense, Place, Tile
from nybble.pallas_kernels.gemm.tiles import Tiles
from nybble.pallas_kernels.groups import count_below
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS
from nybble.pallas_kernels.operand import Operand

_BAND = 4096
"""The tiles in flight come from this many rows or columns of the weight, so that they share loads in the L2 cache."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseK(Dense):
    """Schedules a @ w. A tile is one column of blocks wide, and its K runs over that column's kept blocks.

    Columns are ranked by their count of blocks and taken in bands, the costliest first. With a long K the operands
    outgrow the L2 cache, so tiles share a load only if they need it at once. So a column's tiles in a few neighbouring
    rows start together, and as they take equally long, they stay together. One wave of tiles holds a whole band.
    """

    block: int = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(metadata={"static": True})
    """Whether the kernel computes w.T @ a.T instead: the weight is its A, and the tokens are a tile's columns."""
    columns: Sequence[Ref]
    """Arrays of int32[ranks]: the column, its first block and block count, and any first K block and K block count."""
    blocks: Sequence[Ref]
    """Arrays of int32[blocks]: each block's K in `a`, and its K and first row in the weight's operand."""
    k_blocks: Ref
    """int32[K blocks + 1]: the first sparse block of each. A K block here has only the kept part of one of A's."""

    is_sparse = True

    @classmethod
    def plan(cls, tiles: Tiles, rows: int, b: Weight, k_block: int | None, transposed: bool) -> "SparseK":
        """Builds the schedule. `k_block` is the promotion interval, or None if nothing is promoted."""
        pattern, index, k_blocks = b.pattern, lax.iota(jnp.int32, b.pattern.grid[1] + 1), None
        starts = [count_below(jnp.where(pattern.is_kept, pattern.columns, pattern.grid[1]), index)]
        if k_block:
            runs = pattern.runs(k_block)[0]
            starts.append(jnp.append(runs, runs[-1] + 1)[starts[0]])
            k_blocks = jnp.full(pattern.most_runs(k_block) + 1, pattern.capacity, jnp.int32)
            k_blocks = k_blocks.at[runs].min(lax.iota(jnp.int32, pattern.capacity), mode="drop")
        fields = [field for each in starts for field in (each[:-1], jnp.diff(each))]
        columns = lax.sort([-jnp.diff(starts[0]), index[:-1], *fields])[1:]
        blocks = pattern.rows * pattern.block, b.first_ks, b.first_rows
        grid = pl.cdiv(rows, tiles.columns if transposed else tiles.cluster * TILE_ROWS), pattern.grid[1]
        tiles = dataclasses.replace(tiles, band=min(_BAND // pattern.width, grid[1]))
        return cls(tiles, grid, pattern.block // tiles.step, pattern.block, transposed, columns, blocks, k_blocks)

    def example(self, a: Operand, b: Operand, has_tails: bool) -> "SparseK":
        """Every fifth column has no blocks."""
        rank, slot = jnp.arange(self.grid[1]), jnp.arange(self.blocks[0].shape[0])
        starts = jnp.arange(len(rank) + 1) * len(slot) // len(rank)
        columns = [rank[::-1], starts[:-1], jnp.where(rank % 5 == 1, 0, jnp.diff(starts))]
        sides = (7, a.k, self.block), (5, b.k, self.block), (3, b.rows, self.tiles.columns)
        blocks = tuple(stride * slot % (size // unit) * unit for stride, size, unit in sides)
        return dataclasses.replace(self, columns=columns, blocks=blocks)

    @property
    def most_steps(self) -> int:
        return self.grid[0] * self.blocks[0].shape[0] * self.steps

    def tile(self, visit: jax.Array) -> Tile:
        row, rank = order_tiles(visit, self.grid, self.tiles.band, self.clusters)
        column, first, count, *k_blocks = (mosaic.load_scalar(field, rank) for field in self.columns)
        along_k = {"steps": count * self.steps, "first_k": first * self.block}
        along_k |= zip(("first_k_block", "k_blocks"), k_blocks, strict=False)
        if self.transposed:
            token = row * self.tiles.columns
            return Tile(None, token, column * TILE_ROWS, token, **along_k)
        token = (self._own(row) if self.tiles.is_pair else row) * TILE_ROWS
        return Tile([token], None, token, column * self.tiles.columns, **along_k)

    def count_k_blocks(self, tile: Tile, per_k_block: int) -> Index:
        assert tile.k_blocks is not None
        return tile.k_blocks

    def k_block(self, tile: Tile, index: Index, per_k_block: int) -> tuple[Index, Index]:
        first, end = (mosaic.load_scalar(self.k_blocks, tile.first_k_block + index + offset) for offset in range(2))
        return first * self.block, (end - first) * self.steps

    def locate(self, tile: Tile, k: Index) -> Place:
        of_a, of_b, row = (mosaic.load_scalar(field, lax.div(k, self.block)) for field in self.blocks)
        within = lax.rem(k, self.block) if self.steps > 1 else 0
        if self.transposed:
            return Place(of_b + within, of_a + within, [row], tile.column)
        return Place(of_a + within, of_b + within, tile.rows, row)

    def locate_scales(self, tile: Tile, index: jax.Array, k: Index, k_block: int) -> Place:
        place = self.locate(tile, k)
        return place._replace(in_a=lax.div(place.in_a, k_block), in_b=lax.div(place.in_b, k_block))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeptBlocks(Dense):
    """Schedules the kept blocks of a @ b.T, which are written as tiles one below another.

    A tile has as many blocks of one column as fill it or, if it is wider than a block, of one row. The two
    tiles of a pair have one block each, of the same column.
    """

    table: Ref
    """int32[1 + blocks in a tile, tiles]: the operand row that a tile's blocks share, and then each block's own."""
    count: Ref
    """int32[1]: how many tiles are in use."""
    across: bool = dataclasses.field(metadata={"static": True})
    """Whether the blocks lie side by side, each in a panel."""

    @classmethod
    def plan(cls, tiles: Tiles, steps: int, pattern: Pattern) -> tuple["KeptBlocks", jax.Array]:
        """Returns the schedule, and each slot's place among the blocks of all tiles. A spare slot's is out of range."""
        across = tiles.columns > pattern.width
        per_tile = tiles.panels if across else tiles.cluster * TILE_ROWS // pattern.block
        band = 2 * _BAND if across else _BAND  # Each band's rows may end in a tile that is half empty.
        pattern, slots = (pattern.transposed() if across else pattern).ordered(band)
        index = lax.iota(jnp.int32, pattern.capacity)
        run, place = pattern.runs(band, per_tile) if per_tile > 1 else (index, jnp.zeros_like(index))
        most = min(pattern.capacity // per_tile + pattern.most_runs(band), pattern.capacity)
        tile = jnp.where(pattern.is_kept, run, most)
        # The unused places of a tile multiply the first rows, and their result is never read.
        fields = jnp.stack([jnp.zeros_like(place), 1 + place])
        firsts = jnp.stack([pattern.columns * pattern.width, pattern.rows * pattern.block])
        table = jnp.zeros((1 + per_tile, most), jnp.int32).at[fields, tile].set(firsts, mode="drop")
        count = jnp.sum((place == 0) & pattern.is_kept, keepdims=True, dtype=jnp.int32)
        by_slot = jnp.zeros_like(slots).at[slots].set(tile * per_tile + place, unique_indices=True)
        return cls(tiles, (most, 1), steps, table, count, across), by_slot

    @property
    def parts_of_a(self) -> int:
        return 1 if self.across or self.tiles.is_pair else self.table.shape[0] - 1

    def example(self, a: Operand, b: Operand, has_tails: bool) -> "KeptBlocks":
        (fields, most), height = self.table.shape, TILE_ROWS // self.parts_of_a
        shared = jnp.arange(most) % (b.rows // self.tiles.columns) * self.tiles.columns
        own = (jnp.arange(most) // 2 + jnp.arange(fields - 1)[:, None]) % (a.rows // height) * height
        return dataclasses.replace(self, table=jnp.vstack([shared, own]), count=jnp.array([max(most - 1, 1)]))

    def visits(self) -> Index:
        return self.count[0]

    def tile(self, visit: jax.Array) -> Tile:
        shared, *own = (mosaic.load_scalar(self.table, field, visit) for field in range(self.table.shape[0]))
        if self.tiles.is_pair:  # The second block's loads need its rows to lie beyond the first tile's, even if unused.
            row = jnp.where(lax.axis_index("block") == 0, own[0], jnp.maximum(own[1], TILE_ROWS))
            return Tile([row], shared, self._own(visit) * TILE_ROWS, 0, self.steps)
        rows, column = ([shared], own) if self.across else (own, shared)
        return Tile(rows, column, visit * TILE_ROWS, 0, self.steps)


def order_tiles(visit: jax.Array, grid: tuple[int, int], band: int, clusters: int) -> tuple[jax.Array, jax.Array]:
    """Returns the row and the column rank of the tile that `SparseK` takes in turn `visit`."""
    together = max(rows for rows in range(1, max(clusters // band, 1) + 1) if grid[0] % rows == 0)
    rows, rank = plgpu.planar_snake(lax.div(visit, together), (grid[0] // together, grid[1]), 1, band)
    return rows * together + lax.rem(visit, together), rank
