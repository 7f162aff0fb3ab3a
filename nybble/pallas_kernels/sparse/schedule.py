"""The GEMM's schedules for block-sparse products. They are planned on the device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.schedule import Dense, Place, Tile
from nybble.pallas_kernels.gemm.tiles import Tiles
from nybble.pallas_kernels.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.warpgroups import TILE_ROWS

_BAND_ROWS = 4096
"""The kept blocks in flight come from this many rows of the weight, so that they share loads in the L2 cache."""
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseDepth(Dense):
    """a @ w. A tile is one column of blocks wide, and its depth is that column's kept blocks, end to end.

    Columns are ranked by their count of blocks, and `deal` shares their tiles out.
    """

    block: int = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(metadata={"static": True})
    """Whether the kernel computes w.T @ a.T instead: the weight is its A, and the tokens are a tile's columns."""
    dealt: Any
    """int32[2, visits]: the rank of the column, and the row."""
    columns: Any
    """int32[5, ranks]: the column, its first block and their count, and its first span and their count."""
    blocks: Any
    """int32[3, blocks]: its depth in `a`, and its depth and first row in the weight's operand."""
    spans: Any
    """int32[spans + 1]: the first block of each. A span here has only the kept blocks of one of A's."""

    is_sparse = True

    @classmethod
    def plan(cls, tiles: Tiles, rows: int, b: Weight, span: int, transposed: bool) -> "SparseDepth":
        pattern, runs = b.pattern, b.pattern.runs(span)
        owners = jnp.where(pattern.is_kept, pattern.columns, pattern.grid[1])[runs.slots]
        counts, spans = (_tally(owners, pattern.grid[1], each) for each in (1, runs.place == 0))
        columns = jnp.stack([jnp.arange(len(counts)), _starts(counts)[:-1], counts, _starts(spans)[:-1], spans])
        blocks = jnp.stack([pattern.rows * pattern.block, b.first_depths, b.first_rows])[:, runs.slots]
        tables: Any = columns[:, jnp.argsort(-counts)], blocks, _starts(_tally(runs.run, pattern.most_runs(span), 1))
        grid = rows // (tiles.columns if transposed else TILE_ROWS), pattern.grid[1]
        tables = deal(grid, tiles.clusters(grid[0] * grid[1]), tiles.band), *tables
        steps = pattern.block // tiles.step
        return cls(tiles, grid, steps, pattern.block, transposed, *(jnp.asarray(x, jnp.int32) for x in tables))

    def tile(self, visit: jax.Array) -> Tile:
        rank, row = (mosaic.load_scalar(self.dealt, field, visit) for field in range(2))
        column, first, count, first_span, spans = (mosaic.load_scalar(self.columns, field, rank) for field in range(5))
        depth = {"steps": count * self.steps, "first_depth": first * self.block, "first_span": first_span}
        if self.transposed:
            token = row * self.tiles.columns
            return Tile(None, token, column * TILE_ROWS, token, spans=spans, **depth)
        token = row * TILE_ROWS
        return Tile([token], None, token, column * self.tiles.columns, spans=spans, **depth)

    def count_spans(self, tile: Tile, per_span: int) -> Any:
        return tile.spans

    def span(self, tile: Tile, index: jax.Array, per_span: int) -> tuple[Any, Any]:
        first, end = (mosaic.load_scalar(self.spans, tile.first_span + index + offset) for offset in range(2))
        return first * self.block, (end - first) * self.steps

    def locate(self, tile: Tile, depth: Any) -> Place:
        of_a, of_b, row = (mosaic.load_scalar(self.blocks, field, lax.div(depth, self.block)) for field in range(3))
        within = lax.rem(depth, self.block) if self.steps > 1 else 0
        if self.transposed:
            return Place(of_b + within, of_a + within, [row], tile.column)
        return Place(of_a + within, of_b + within, tile.rows, row)

    def locate_scales(self, tile: Tile, index: jax.Array, depth: Any, span: int) -> Place:
        place = self.locate(tile, depth)
        return place._replace(in_a=lax.div(place.in_a, span), in_b=lax.div(place.in_b, span))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeptBlocks(Dense):
    """The kept blocks of a @ b.T, as tiles one below another. A tile has as many blocks of one column as fill it."""

    table: Any
    """int32[1 + blocks in a tile, tiles]: B's first row, and then A's for each block."""
    count: Any
    """int32[1]: the tiles that are in use."""

    @classmethod
    def plan(cls, tiles: Tiles, steps: int, pattern: Pattern) -> tuple["KeptBlocks", jax.Array]:
        """Also gives where each slot's block will lie in the output, counted in blocks. A spare one's is beyond it."""
        per_tile = TILE_ROWS // pattern.block
        runs = pattern.runs(_BAND_ROWS, per_tile, spans_first=True)
        most = min(pattern.capacity // per_tile + pattern.most_runs(_BAND_ROWS), pattern.capacity)
        tile = jnp.where(runs.run < pattern.capacity, runs.run, most)
        # What fills out a tile multiplies the first rows, and its result is never read.
        table = jnp.zeros((1 + per_tile, most), jnp.int32)
        table = table.at[0, tile].set(pattern.columns[runs.slots] * pattern.width, mode="drop")
        table = table.at[1 + runs.place, tile].set(pattern.rows[runs.slots] * pattern.block, mode="drop")
        count = jnp.sum((runs.place == 0) & (runs.run < pattern.capacity), keepdims=True, dtype=jnp.int32)
        return cls(tiles, (most, 1), steps, table, count), runs.by_slot(tile * per_tile + runs.place)

    @property
    def parts_of_a(self) -> int:
        return self.table.shape[0] - 1

    def visits(self) -> Any:
        return self.count[0]

    def tile(self, visit: jax.Array) -> Tile:
        column, *rows = (mosaic.load_scalar(self.table, field, visit) for field in range(self.table.shape[0]))
        return Tile(rows, column, visit * TILE_ROWS, 0, self.steps)


def deal(grid: tuple[int, int], clusters: int, band: int) -> np.ndarray:
    """The rank and the row of each visit, of which cluster c makes c, c + `clusters`, and so on.

    Tiles go round the clusters from the costliest down, so no two loads differ by more than one tile. Each `band` of
    neighbours then starts at another point of its share, and each column's tiles take the rows in the order of their
    turns. So a band reads the same blocks of the weight together, and all move through the rows at one pace.
    """
    turn, cluster = np.divmod(np.arange(grid[0] * grid[1]), clusters)
    turns, rank = np.bincount(cluster)[cluster], np.arange(len(turn)) // grid[0]
    start = (cluster // band * _GOLDEN_RATIO % 1 * turns).astype(int)  # Its multiples spread evenly, however few.
    visits = np.sort(((turn + start) % turns * clusters + cluster).reshape(grid[::-1]))
    return np.stack([rank, np.arange(len(turn)) % grid[0]])[:, np.argsort(visits.ravel())]


def _tally(index: jax.Array, length: int, amounts: Any) -> jax.Array:
    return jnp.zeros(length, jnp.int32).at[index].add(jnp.asarray(amounts, jnp.int32), mode="drop")


def _starts(sizes: jax.Array) -> jax.Array:
    return jnp.cumulative_sum(sizes, include_initial=True)
