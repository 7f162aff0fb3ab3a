"""An operand's way through shared memory, one step of the depth at a time."""

from collections.abc import Callable
from typing import Any

from jax.experimental import pallas as pl

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.gemm.tiles import Tiles
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.operand import Operand


def allocate(x: Operand, rows: int, tiles: Tiles, kind: Callable[..., Any] = mosaic.swizzled) -> Any:
    if x.depth_first:
        return mosaic.swizzled((tiles.stages, tiles.step, rows), x.data.dtype, depth=tiles.step)
    return kind((tiles.stages, rows, tiles.step), x.data.dtype)


def sources(data: Ref, x: Operand, runs: list[pl.Slice], start: Any, step: int) -> list[Ref]:
    """What one stage is loaded from: a part for each of the `runs` of rows."""
    depth = pl.ds(start, step)
    return [data.at[depth, rows] if x.depth_first else data.at[rows, depth] for rows in runs]
