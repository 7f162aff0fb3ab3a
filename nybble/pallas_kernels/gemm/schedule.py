"""Which tiles of a product each block computes. The GEMM's producer and consumers both follow this."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.tiles import Tiles
from nybble.pallas_kernels.groups import Groups
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS


class Tile(NamedTuple):
    """One block's share of the output, and where its operands lie."""

    rows: Any
    column: Any
    """As in a Place, if they are the same in every step."""
    out_row: Any
    out_column: Any
    steps: Any
    group: Any = 0
    """Indexes whatever has an axis of groups."""
    first_k: Any = 0
    first_k_block: Any = 0
    multicasts_b: Any = True
    """Whether the other block of the cluster multiplies by the same tile of B."""
    height: Any = TILE_ROWS
    """How many of its rows belong to the group."""
    tail_steps: Any = 0
    """How many of its steps, the last, are from the operands' tails."""
    k_blocks: Any = None
    """How many it has, if that does not follow from its steps."""

    def own(self, ref: Ref, ndim: int) -> Ref:
        """Its group's part of an array that may have an axis of groups."""
        return ref.at[self._group_in(ref)] if ref.ndim > ndim else ref

    def tensor_scales(self, *operands: Any) -> list[jax.Array]:
        return [x.tensor_scale[self._group_in(x.tensor_scale)] for x in operands if x.tensor_scale is not None]

    def _group_in(self, ref: Ref) -> jax.Array:
        """Spare rows count as a group beyond the last, and any operand will do for them."""
        return jnp.minimum(self.group, ref.shape[0] - 1)


class Place(NamedTuple):
    """Where a step, or a span's scales, lie in the operands."""

    in_a: Any
    in_b: Any
    """Along the depth."""
    rows: list[Any]
    """The first of each equal run of A's rows."""
    column: Any
    """The first of B's rows or, on Hopper, a list with the first for each panel."""

    @property
    def runs_of_a(self) -> list[pl.Slice]:
        return [pl.ds(row, TILE_ROWS // len(self.rows)) for row in self.rows]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """a @ b.T. The subclasses also hold tables, which are arrays outside the kernel and references within."""

    tiles: Tiles = dataclasses.field(metadata={"static": True})
    grid: tuple[int, int] = dataclasses.field(metadata={"static": True})
    """The output, in the tiles that one cluster computes at a time."""
    steps: int = dataclasses.field(metadata={"static": True})

    is_sparse = False
    """Whether any span may be short, and a tile may have no steps at all."""

    @property
    def parts_of_a(self) -> int:
        return 1

    @property
    def most_visits(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def clusters(self) -> int:
        """How many are launched."""
        return self.tiles.clusters(self.most_visits)

    def visits(self) -> Any:
        return self.most_visits

    def tile(self, visit: jax.Array) -> Tile:
        row, column = plgpu.planar_snake(visit, self.grid, 1, self.tiles.band)
        row, column = self._own(row) * TILE_ROWS, column * self.tiles.columns
        return Tile([row], column, row, column, self.steps)

    def count_k_blocks(self, tile: Tile, per_k_block: int) -> Any:
        return lax.div(tile.steps + per_k_block - 1, per_k_block)

    def k_block(self, tile: Tile, index: jax.Array, per_k_block: int) -> tuple[Any, Any]:
        """Its first depth, and its steps."""
        first_k = tile.first_k + index * per_k_block * self.tiles.step
        return first_k, jnp.minimum(tile.steps - index * per_k_block, per_k_block)

    def locate(self, tile: Tile, k: Any) -> Place:
        return Place(k, k, tile.rows, tile.column)

    def locate_scales(self, tile: Tile, index: jax.Array, k: Any, k_block: int) -> Place:
        """Of the tile's span `index`, which starts at `k`."""
        return self.locate(tile, tile.first_k_block + index)

    def for_each_tile[T](self, body: Callable[[Tile, T], T], carry: T) -> T:
        cluster, clusters = lax.axis_index("cluster"), lax.axis_size("cluster")
        count = lax.div(self.visits() - cluster + clusters - 1, clusters)
        return lax.fori_loop(0, count, lambda index, carry: body(self.tile(cluster + index * clusters), carry), carry)

    def _own(self, row: jax.Array) -> jax.Array:
        """This block's row of tiles, given its cluster's."""
        return row * self.tiles.cluster + lax.axis_index("block")


class Inputs(NamedTuple):
    """All that a GEMM kernel reads."""

    a: Any
    b: Any
    tails: Any
    schedule: Dense


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupedRows(Dense):
    """Each group of A's rows has its own B. A cluster takes neighbouring tiles, whether or not of one group."""

    table: Any
    """int32[4, rows of tiles]: the group, A's row, the output's, and the height."""
    count: Any
    """int32[1]: the rows of clusters that are in use."""

    @classmethod
    def plan(cls, tiles: Tiles, columns: int, steps: int, groups: Groups, packed: tuple[bool, bool]) -> "GroupedRows":
        """`packed` says that of A and of the output. Spare rows of a packed output are one more group."""
        groups = groups.with_spare_rows() if packed[1] else groups
        pieces = groups.cut(TILE_ROWS)
        group, offset = (jnp.pad(x, (0, len(x) % tiles.cluster), mode="edge") for x in pieces[:2])
        index = jnp.arange(len(group))
        in_use = index < pieces.first[-1]
        height = jnp.clip(groups.sizes[group] - offset, 0, TILE_ROWS) if packed[1] else TILE_ROWS
        rows = [groups.packed_starts[group] + offset if is_packed else index * TILE_ROWS for is_packed in packed]
        # A block with nothing to do keeps its neighbour company: it multiplies the first rows, and stores none.
        table = jnp.stack([group, jnp.where(in_use, rows[0], 0), rows[1], jnp.where(in_use, height, 0)])
        grid = len(group) // tiles.cluster, columns // tiles.columns
        return cls(tiles, grid, steps, table, -(-pieces.first[-1:] // tiles.cluster))

    def visits(self) -> Any:
        return self.count[0] * self.grid[1]

    def tile(self, visit: jax.Array) -> Tile:
        # Bands of rows, which hold few groups, keep B in the L2 cache.
        pair, column = plgpu.planar_snake(visit, (self.count[0], self.grid[1]), 0, self.tiles.band)
        own = self._own(pair)
        group, row, out_row, height = (mosaic.load_scalar(self.table, field, own) for field in range(4))
        multicasts_b = self.tiles.cluster == 1 or group == self.table[0, own ^ 1]
        column *= self.tiles.columns
        return Tile([row], column, out_row, column, self.steps, group, multicasts_b=multicasts_b, height=height)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupedK(Dense):
    """Each group of the depth has its own output."""

    table: Any
    """int32[5, groups]: the group, its first depth, its steps, its first span, and the steps of its tail."""

    @classmethod
    def plan(
        cls, tiles: Tiles, grid: tuple[int, int], starts: jax.Array, steps: jax.Array, k_blocks: Any = 0, tails: Any = 0
    ) -> "GroupedK":
        """The arrays are those of the table, for each group in turn."""
        table = jnp.stack(jnp.broadcast_arrays(jnp.arange(len(steps)), starts, steps, k_blocks, tails))
        return cls(tiles, grid, 0, table[:, jnp.argsort(-steps)])  # With the longest first, clusters finish together.

    @property
    def most_visits(self) -> int:
        return self.table.shape[1] * self.grid[0] * self.grid[1]

    def tile(self, visit: jax.Array) -> Tile:
        rank, visit = mosaic.unravel(visit, (self.table.shape[1], self.grid[0] * self.grid[1]))
        names = "group", "first_k", "steps", "first_k_block", "tail_steps"
        fields: Any = {name: mosaic.load_scalar(self.table, index, rank) for index, name in enumerate(names)}
        return Dense.tile(self, visit)._replace(**fields)
