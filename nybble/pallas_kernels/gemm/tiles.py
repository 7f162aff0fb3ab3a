"""The tile sizes of the GEMM kernels, and the shared-memory stages that their operands pass through."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from nybble.framework.types import Index
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.mosaic import Ref, Scratch
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS
from nybble.pallas_kernels.operand import Operand


@dataclasses.dataclass(frozen=True)
class Tiles:
    panel: int
    """The number of columns in one `wgmma`."""
    panels: int
    """The number of panels in an output tile."""
    stages: int
    step: int
    """The extent of one stage along K, in elements."""
    cluster: int = 1
    """How many thread blocks share each load of B. In FP8, waiting for each other costs more than sharing saves."""
    band: int = 8
    """Tiles are visited in bands of this many columns, so that those in flight share operands in the L2 cache."""
    lead: int = 1
    """How many steps of a K block a consumer issues before the other may start, so that they do not promote at once."""
    is_pair: bool = False
    """Whether a cluster's two blocks share their MMAs, as on Blackwell. They must then have the same B."""

    @property
    def columns(self) -> int:
        return self.panel * self.panels

    def clusters(self, visits: int) -> int:
        """Returns how many clusters can be kept busy."""
        return min(devices.current().cores // self.cluster, visits)

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the shape of an output, counted in the tiles that one cluster computes at a time."""
        return pl.cdiv(rows, TILE_ROWS * self.cluster), pl.cdiv(columns, self.columns)


LOW_RANK_STEP = 64
"""How many elements of an operand's low-rank part fill a stage."""
WIDE_COLUMNS = 256
# The widest tiles, by the size of the operands' elements in bytes.
_WIDE = {
    1: Tiles(panel=128, panels=2, stages=6, step=128, lead=2),
    2: Tiles(panel=256, panels=1, stages=4, step=64, cluster=2),
}


def choose_tiles(rows: int, columns: int, dtype: DTypeLike, k_block: int | None, cores: int) -> Tiles:
    tiles = _WIDE[jnp.dtype(dtype).itemsize]
    if columns % tiles.columns or 2 * (rows // TILE_ROWS) * (columns // tiles.columns) <= cores:
        tiles = dataclasses.replace(tiles, panel=128, panels=1, stages=6, lead=2)
    if rows % (TILE_ROWS * tiles.cluster):
        tiles = dataclasses.replace(tiles, cluster=1)
    if k_block == tiles.step:  # Every stage then has its own scales, which take the room of one stage.
        tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
    return tiles


def allocate_stages(x: Operand, rows: int, tiles: Tiles, kind: Callable[..., Scratch] = mosaic.swizzled) -> Scratch:
    if x.k_first:
        return mosaic.swizzled((tiles.stages, tiles.step, rows), x.data.dtype, k=tiles.step)
    return kind((tiles.stages, rows, tiles.step), x.data.dtype)


def stage_sources(data: Ref, x: Operand, runs: list[pl.Slice], start: Index, step: int) -> list[Ref]:
    """Returns the slices that one stage is loaded from, one for each of the `runs` of rows."""
    k = pl.ds(start, step)
    return [data.at[k, rows] if x.k_first else data.at[rows, k] for rows in runs]
