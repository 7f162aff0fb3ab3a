"""Tile schedules: the tiles of a GEMM, in the order in which `mosaic/tile_queue.py` hands them to thread blocks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.accumulation import Accumulator
from nybble.pallas_kernels.gemm.tiles import Tiles
from nybble.pallas_kernels.groups import Groups
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.mosaic.durations import GEMM_FLOPS
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS, Block
from nybble.pallas_kernels.operand import Operand


class Tile(NamedTuple):
    """One tile of the output, and where its operands lie."""

    rows: Any
    column: Any
    """`rows` and `column` are as in a Place, if they are the same in every step."""
    out_row: Index
    out_column: Index
    steps: Index
    group: Index = 0
    """The index into any array that has an axis of groups."""
    first_k: Index = 0
    first_k_block: Index = 0
    multicasts_b: jax.Array | bool = True
    """Whether the other block of the cluster multiplies by the same tile of B."""
    height: Index = TILE_ROWS
    """How many of its rows belong to the group."""
    tail_steps: Index = 0
    """How many of its last steps read the operands' tails."""
    k_blocks: Index | None = None
    """Its number of K blocks, if that does not follow from its steps."""

    def own(self, ref: Ref, ndim: int) -> Ref:
        """Returns this tile's group of `ref` if that has an axis of groups beyond its `ndim`, or else all of it."""
        return ref.at[self._group_in(ref)] if ref.ndim > ndim else ref

    def tensor_scales(self, *operands: Operand) -> list[jax.Array]:
        return [x.tensor_scale[self._group_in(x.tensor_scale)] for x in operands if x.tensor_scale is not None]

    def _group_in(self, ref: Ref) -> jax.Array:
        """Clamps the group's index. Spare rows count as a group beyond the last, and any operand will do for them."""
        return jnp.minimum(self.group, ref.shape[0] - 1)


class Place(NamedTuple):
    """Where a step, or a K block's scales, lie in the operands."""

    in_a: Index
    in_b: Index
    """`in_a` and `in_b` are positions along K."""
    rows: list[Index]
    """The first row of each of the equal runs that make up the tile's rows of A."""
    column: Any
    """The first of B's rows or, on Hopper, a list with the first for each panel."""

    @property
    def runs_of_a(self) -> list[pl.Slice]:
        return [pl.ds(row, TILE_ROWS // len(self.rows)) for row in self.rows]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """Schedules a dense a @ b.T. Subclasses hold tables, which are arrays outside the kernel and references within."""

    tiles: Tiles = dataclasses.field(metadata={"static": True})
    grid: tuple[int, int] = dataclasses.field(metadata={"static": True})
    """The shape of the output, counted in the tiles that one cluster computes at a time."""
    steps: int = dataclasses.field(metadata={"static": True})

    is_sparse = False
    """Whether any K block may be short, and a tile may have no steps at all."""
    cuts_k = False
    """Whether a tile's K may end after any step, with another tile's next to it."""

    def example(self, a: Operand, b: Operand, has_tails: bool) -> "Dense":
        """Given a schedule whose tables are only types, returns one with made-up tables that fit these operands."""
        return self

    @property
    def parts_of_a(self) -> int:
        return 1

    @property
    def most_visits(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def clusters(self) -> int:
        """The number of clusters to launch."""
        return self.tiles.clusters(self.most_visits)

    @property
    def most_steps(self) -> int:
        """An upper bound on the steps of all visits together."""
        return self.most_visits * self.steps

    def visits(self) -> Index:
        return self.most_visits

    def tile(self, visit: jax.Array) -> Tile:
        row, column = plgpu.planar_snake(visit, self.grid, 1, self.tiles.band)
        row, column = self._own(row) * TILE_ROWS, column * self.tiles.columns
        return Tile([row], column, row, column, self.steps)

    def count_k_blocks(self, tile: Tile, per_k_block: int) -> Index:
        return pl.cdiv(tile.steps, per_k_block)

    def k_block(self, tile: Tile, index: Index, per_k_block: int) -> tuple[Index, Index]:
        """Returns where a tile's K block `index` starts along K, and its number of steps."""
        first_k = tile.first_k + index * per_k_block * self.tiles.step
        left = tile.steps - index * per_k_block
        return first_k, min(left, per_k_block) if isinstance(left, int) else jnp.minimum(left, per_k_block)

    def locate(self, tile: Tile, k: Index) -> Place:
        return Place(k, k, tile.rows, tile.column)

    def locate_scales(self, tile: Tile, index: jax.Array, k: Index, k_block: int) -> Place:
        """Returns where the scales lie for the tile's K block `index`, which starts at `k`."""
        return self.locate(tile, tile.first_k_block + index)

    def for_each_tile[T](self, block: Block, body: Callable[[Tile, T], T], carry: T) -> T:
        return block.fold_tiles(self.visits(), lambda visit, carry: body(self.tile(visit), carry), carry)

    def _own(self, row: jax.Array) -> jax.Array:
        """This block's row of tiles, given its cluster's."""
        return row * self.tiles.cluster + lax.axis_index("block")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitK(Dense):
    """Schedules a dense a @ b.T whose K is cut into parts, each with an output of its own. The last may be shorter."""

    steps_per_part: int = dataclasses.field(metadata={"static": True})
    k_blocks_per_part: int = dataclasses.field(metadata={"static": True})

    @property
    def parts(self) -> int:
        return pl.cdiv(self.steps, self.steps_per_part)

    @property
    def most_visits(self) -> int:
        return self.parts * self.grid[0] * self.grid[1]

    @property
    def most_steps(self) -> int:
        return self.grid[0] * self.grid[1] * self.steps

    def tile(self, visit: jax.Array) -> Tile:
        part, visit = mosaic.unravel(visit, (self.parts, self.grid[0] * self.grid[1]))
        first = part * self.steps_per_part
        return Dense.tile(self, visit)._replace(
            steps=jnp.minimum(self.steps - first, self.steps_per_part),
            group=part,
            first_k=first * self.tiles.step,
            first_k_block=part * self.k_blocks_per_part,
        )


class Inputs(NamedTuple):
    """All that a GEMM kernel is given."""

    a: Operand
    b: Operand
    tails: tuple[Ref, Ref] | None
    schedule: Dense
    accumulator: Accumulator | None = None
    """Where the result is added, if it is not returned. Its total is a mutable reference."""
    extra: PyTree = None
    """Any arrays that the epilogue reads."""
    into: Sequence[Ref] = ()
    """On Hopper, an earlier launch's outputs, in which this one writes its own tiles."""

    @property
    def compute_seconds(self) -> float:
        tiles, bits = self.schedule.tiles, max(jax.dtypes.itemsize_bits(self.a.data.dtype), 8)
        return 2 * self.schedule.most_steps * tiles.cluster * TILE_ROWS * tiles.columns * tiles.step / GEMM_FLOPS[bits]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupedRows(Dense):
    """Schedules a GEMM in which each group of A's rows has its own B. A cluster's tiles may be of different groups."""

    table: Ref
    """int32[4, rows of tiles]: the group, the first row in A, the first row in the output, and the height."""
    count: Ref
    """int32[1]: how many rows of clusters are in use."""
    planned_for: tuple[int, int, tuple[bool, bool]] = dataclasses.field(metadata={"static": True})
    """The number of groups, their rows, and what is packed."""

    @classmethod
    def plan(cls, tiles: Tiles, columns: int, steps: int, groups: Groups, packed: tuple[bool, bool]) -> "GroupedRows":
        """`packed` says whether A, and whether the output, is packed.

        A packed output's spare rows are one more group.
        """
        planned_for = len(groups), groups.rows, packed
        groups = groups.with_spare_rows() if packed[1] else groups
        if tiles.is_pair:
            table, count = _paired_rows(groups, packed)
            return cls(tiles, (table.shape[1] // 2, pl.cdiv(columns, tiles.columns)), steps, table, count, planned_for)
        pieces = groups.cut(TILE_ROWS)
        group, offset = (jnp.pad(x, (0, len(x) % tiles.cluster), mode="edge") for x in pieces[:2])
        index = jnp.arange(len(group))
        in_use = index < pieces.first[-1]
        height = jnp.clip(groups.sizes[group] - offset, 0, TILE_ROWS) if packed[1] else TILE_ROWS
        rows = [groups.packed_starts[group] + offset if is_packed else index * TILE_ROWS for is_packed in packed]
        # A thread block with no work stays in step with its cluster: it multiplies the first rows, and stores nothing.
        table = jnp.stack([group, jnp.where(in_use, rows[0], 0), rows[1], jnp.where(in_use, height, 0)])
        grid = len(group) // tiles.cluster, pl.cdiv(columns, tiles.columns)
        return cls(tiles, grid, steps, table, -(-pieces.first[-1:] // tiles.cluster), planned_for)

    def example(self, a: Operand, b: Operand, has_tails: bool) -> "GroupedRows":
        count, rows, packed = self.planned_for
        return self.plan(self.tiles, self.grid[1] * self.tiles.columns, self.steps, Groups.uneven(count, rows), packed)

    def visits(self) -> Index:
        return self.count[0] * self.grid[1]

    def tile(self, visit: jax.Array) -> Tile:
        # Bands of rows, which hold few groups, keep B in the L2 cache.
        pair, column = plgpu.planar_snake(visit, (self.count[0], self.grid[1]), 0, self.tiles.band)
        own = self._own(pair)
        group, row, out_row, height = (mosaic.load_scalar(self.table, field, own) for field in range(4))
        multicasts_b = self.tiles.cluster == 1 or group == self.table[0, own ^ 1]
        column *= self.tiles.columns
        return Tile([row], column, out_row, column, self.steps, group, multicasts_b=multicasts_b, height=height)


def _paired_rows(groups: Groups, packed: tuple[bool, bool]) -> tuple[jax.Array, jax.Array]:
    """Returns the table and count of `GroupedRows` for pairs. A group's last pair may have an empty tile."""
    pairs = groups.cut(2 * TILE_ROWS)
    group, offset = pairs.group.repeat(2), (pairs.offset[:, None] + jnp.array([0, TILE_ROWS])).ravel()
    rows = [(groups.packed_starts if is_packed else groups.aligned_starts)[group] + offset for is_packed in packed]
    height = jnp.clip((groups.sizes if packed[1] else groups.extents)[group] - offset, 0, TILE_ROWS)
    return jnp.stack([group, *rows, height]), pairs.first[-1:]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupedK(Dense):
    """Schedules a GEMM in which each group along K has its own output, as in the gradient of experts' weights."""

    table: Ref
    """int32[5, groups]: the group, its start along K, its steps, its first K block, and the steps of its tail."""

    cuts_k = True

    @classmethod
    def plan(
        cls,
        tiles: Tiles,
        grid: tuple[int, int],
        k: int,
        starts: jax.Array,
        steps: jax.Array,
        k_blocks: Index = 0,
        tails: Index = 0,
    ) -> "GroupedK":
        """Builds the table from arrays that each have an entry for every group. `k` is the operands' whole length."""
        table = jnp.stack(jnp.broadcast_arrays(jnp.arange(len(steps)), starts, steps, k_blocks, tails))
        # With the longest first, clusters finish together.
        return cls(tiles, grid, k // tiles.step, table[:, jnp.argsort(-steps)])

    def example(self, a: Operand, b: Operand, has_tails: bool) -> "GroupedK":
        index, room = jnp.arange(self.table.shape[1]), self.steps // self.table.shape[1]
        tails = has_tails * (1 + index % 2)
        steps = jnp.maximum(room - index % 3, int(not has_tails)) + tails
        return self.plan(self.tiles, self.grid, a.k, index * room * self.tiles.step, steps, 0, tails)

    @property
    def most_visits(self) -> int:
        return self.table.shape[1] * self.grid[0] * self.grid[1]

    @property
    def most_steps(self) -> int:
        return self.grid[0] * self.grid[1] * self.steps

    def tile(self, visit: jax.Array) -> Tile:
        rank, visit = mosaic.unravel(visit, (self.table.shape[1], self.grid[0] * self.grid[1]))
        names = "group", "first_k", "steps", "first_k_block", "tail_steps"
        fields: Any = {name: mosaic.load_scalar(self.table, index, rank) for index, name in enumerate(names)}
        return Dense.tile(self, visit)._replace(**fields)
