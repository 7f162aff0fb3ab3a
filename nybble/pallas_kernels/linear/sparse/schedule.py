"""The GEMM's schedules for block-sparse products. They are planned on the device."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.schedule import Dense, Place, Tile
from nybble.pallas_kernels.gemm.tiles import Tiles
from nybble.pallas_kernels.groups import count_below
from nybble.pallas_kernels.linear.sparse.pattern import Pattern, Weight
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS

_BAND = 4096
"""The tiles in flight come from this many rows or columns of the weight, so that they share loads in the L2 cache."""
_MOST_IDLE = 0.04
"""The share of the multiprocessors that `deal` may leave out to keep the others in step."""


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
    """int32[clusters, turns, 2]: the rank of the column, and the row. A cluster finds its next in the L1 cache."""
    columns: Any
    """int32[ranks] each: the column, its first block and their count, and then the same of any spans."""
    blocks: Any
    """int32[blocks] each: its depth in `a`, and its depth and first row in the weight's operand."""
    spans: Any
    """int32[spans + 1]: the first block of each. A span here has only the kept blocks of one of A's."""

    is_sparse = True

    @classmethod
    def plan(cls, tiles: Tiles, rows: int, b: Weight, span: int | None, transposed: bool) -> "SparseDepth":
        """There is no `span` where nothing is promoted."""
        pattern, index, spans = b.pattern, lax.iota(jnp.int32, b.pattern.grid[1] + 1), None
        starts = [count_below(jnp.where(pattern.is_kept, pattern.columns, pattern.grid[1]), index)]
        if span:
            runs = pattern.runs(span)[0]
            starts.append(jnp.append(runs, runs[-1] + 1)[starts[0]])
            spans = jnp.full(pattern.most_runs(span) + 1, pattern.capacity, jnp.int32)
            spans = spans.at[runs].min(lax.iota(jnp.int32, pattern.capacity), mode="drop")
        fields = [field for each in starts for field in (each[:-1], jnp.diff(each))]
        columns = lax.sort([-jnp.diff(starts[0]), index[:-1], *fields])[1:]
        blocks = pattern.rows * pattern.block, b.first_depths, b.first_rows
        grid = rows // (tiles.columns if transposed else TILE_ROWS), pattern.grid[1]
        dealt = jnp.asarray(deal(grid, tiles.clusters(grid[0] * grid[1]), _BAND // pattern.width), jnp.int32)
        return cls(tiles, grid, pattern.block // tiles.step, pattern.block, transposed, dealt, columns, blocks, spans)

    @property
    def clusters(self) -> int:
        return self.dealt.shape[0]

    def tile(self, visit: jax.Array) -> Tile:
        turn, cluster = lax.div(visit, self.clusters), lax.axis_index("cluster")
        rank, row = (mosaic.load_scalar(self.dealt, cluster, turn, field) for field in range(2))
        column, first, count, *spans = (mosaic.load_scalar(field, rank) for field in self.columns)
        depth = {"steps": count * self.steps, "first_depth": first * self.block}
        depth |= zip(("first_span", "spans"), spans, strict=False)
        if self.transposed:
            token = row * self.tiles.columns
            return Tile(None, token, column * TILE_ROWS, token, **depth)
        token = row * TILE_ROWS
        return Tile([token], None, token, column * self.tiles.columns, **depth)

    def count_spans(self, tile: Tile, per_span: int) -> Any:
        return tile.spans

    def span(self, tile: Tile, index: jax.Array, per_span: int) -> tuple[Any, Any]:
        first, end = (mosaic.load_scalar(self.spans, tile.first_span + index + offset) for offset in range(2))
        return first * self.block, (end - first) * self.steps

    def locate(self, tile: Tile, depth: Any) -> Place:
        of_a, of_b, row = (mosaic.load_scalar(field, lax.div(depth, self.block)) for field in self.blocks)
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
    """The kept blocks of a @ b.T, as tiles one below another.

    A tile has as many blocks of one column as fill it or, if it is wider than a block, of one row.
    """

    table: Any
    """int32[1 + blocks in a tile, tiles]: the first row of the operand that they share, and then each one's own."""
    count: Any
    """int32[1]: the tiles that are in use."""
    across: bool = dataclasses.field(metadata={"static": True})
    """Whether the blocks lie side by side, each in a panel."""

    @classmethod
    def plan(cls, tiles: Tiles, steps: int, pattern: Pattern) -> tuple["KeptBlocks", jax.Array]:
        """Also gives each slot's place among the blocks of all tiles. A spare one's is beyond them."""
        across = tiles.columns > pattern.width
        per_tile = tiles.panels if across else TILE_ROWS // pattern.block
        band = 2 * _BAND if across else _BAND  # Each band's rows may end in a tile that is half empty.
        pattern, slots = (pattern.transposed() if across else pattern).ordered(band)
        index = lax.iota(jnp.int32, pattern.capacity)
        run, place = pattern.runs(band, per_tile) if per_tile > 1 else (index, jnp.zeros_like(index))
        most = min(pattern.capacity // per_tile + pattern.most_runs(band), pattern.capacity)
        tile = jnp.where(pattern.is_kept, run, most)
        # What fills out a tile multiplies the first rows, and its result is never read.
        fields = jnp.stack([jnp.zeros_like(place), 1 + place])
        firsts = jnp.stack([pattern.columns * pattern.width, pattern.rows * pattern.block])
        table = jnp.zeros((1 + per_tile, most), jnp.int32).at[fields, tile].set(firsts, mode="drop")
        count = jnp.sum((place == 0) & pattern.is_kept, keepdims=True, dtype=jnp.int32)
        by_slot = jnp.zeros_like(slots).at[slots].set(tile * per_tile + place, unique_indices=True)
        return cls(tiles, (most, 1), steps, table, count, across), by_slot

    @property
    def parts_of_a(self) -> int:
        return 1 if self.across else self.table.shape[0] - 1

    def visits(self) -> Any:
        return self.count[0]

    def tile(self, visit: jax.Array) -> Tile:
        shared, *own = (mosaic.load_scalar(self.table, field, visit) for field in range(self.table.shape[0]))
        rows, column = ([shared], own) if self.across else (own, shared)
        return Tile(rows, column, visit * TILE_ROWS, 0, self.steps)


def deal(grid: tuple[int, int], most_clusters: int, band: int) -> np.ndarray:
    """[clusters, turns, 2]: the rank and the row of each tile, or -1 for a last turn that is not taken.

    Tiles go round the clusters from the costliest down, so no two loads differ by more than one tile. The rest is their
    order. A deep product's operands outgrow the L2 cache, so clusters share a load only if they need it at one time.

    - Turns fall into windows that hold a `band` of columns. Neighbours start at different points of a window, and each
      column's tiles take the rows in the order of their turns. So a turn has the whole band, and few rows.
    - A cluster takes a costly and a cheap tile together, in either order, so all are level after every second turn.
    - Where it can be, the count of clusters is a multiple or a divisor of the rows, so that all turns are alike.
    """
    rows, counts = grid[0], range(most_clusters, math.ceil(most_clusters * (1 - _MOST_IDLE)) - 1, -1)
    clusters, index = max(counts, key=lambda count: math.gcd(count, rows)), np.arange(rows * grid[1])
    turn, cluster = np.divmod(index, clusters)
    window = max(round(band * rows / clusters), 1)
    place, first = turn % window, turn // window * window
    length = np.minimum(np.bincount(cluster)[cluster] - first, window)
    place = np.minimum(2 * place, 2 * (length - place) - 1)
    turn = first + (np.where(cluster % 2, length - 1 - place, place) + cluster // 2 * 2) % length
    turn, cluster = np.divmod(np.sort((turn * clusters + cluster).reshape(-1, rows)).ravel(), clusters)
    table = np.full((clusters, turn.max() + 1, 2), -1)
    table[cluster, turn] = np.stack(np.divmod(index, rows), 1)
    return table
