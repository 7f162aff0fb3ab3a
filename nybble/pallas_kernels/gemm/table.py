"""The dense GEMM's tiles for the shapes that `nybble tune` has timed. Others take those of `choose_tiles`.

A table is JSON: for each kind of device, and each problem by its name, the settings that differ from those. None of
them changes a result.
"""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp

from nybble.pallas_kernels import devices
from nybble.pallas_kernels.gemm.tiles import Tiles, choose_tiles
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS

VARIABLE = "NYBBLE_TILES"
"""Names the table. Without one, and for shapes that it lacks, tiles follow `choose_tiles`."""
CHOICES = {"cluster": (1, 2), "band": (4, 8, 16)}

type Settings = dict[str, int]
type Table = dict[str, dict[str, Settings]]


class Problem(NamedTuple):
    rows: int
    depth: int
    columns: int
    bits: int
    span: int | None

    @property
    def name(self) -> str:
        return f"{self.rows} x {self.depth} x {self.columns}, {self.bits} bits" + f", spans of {self.span}" * bool(
            self.span
        )

    @property
    def dtype(self) -> jnp.dtype:
        """One that needs the same tiles."""
        return jnp.dtype(jnp.bfloat16 if self.bits == 16 else jnp.float8_e4m3fn)

    def allows(self, settings: Settings) -> bool:
        return self.rows % (TILE_ROWS * settings.get("cluster", 1)) == 0

    def tiles(self, settings: Settings, wide: bool = False) -> Tiles:
        """`wide` tiles are so even if that leaves multiprocessors idle."""
        if not self.allows(settings):
            raise ValueError(f"The tile table's {settings} do not divide the rows of {self.name}.")
        tiles = choose_tiles(self.rows, self.columns, self.dtype, self.span, 0 if wide else devices.current().cores)
        return dataclasses.replace(tiles, **settings)


_listeners: list[list[Problem]] = []


@contextlib.contextmanager
def listen() -> Iterator[list[Problem]]:
    """Collects the problems that are traced meanwhile."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def tiles_for(problem: Problem, wide: bool) -> Tiles:
    for problems in _listeners:
        problems.append(problem)
    return problem.tiles(chosen().get(devices.current().kind, {}).get(problem.name, {}), wide)


def chosen() -> Table:
    """The one that the environment names."""
    path = os.environ.get(VARIABLE)
    return _read_once(Path(path)) if path else {}


def read(path: Path) -> Table:
    try:
        table = json.loads(path.read_text())
        given = [pair for entries in table.values() for settings in entries.values() for pair in settings.items()]
    except (OSError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is no tile table, as `nybble tune` writes them: {error}") from error
    for name, value in given:
        if type(value) is not int or value not in CHOICES.get(name, ()):
            raise ValueError(f"The tile table {path} has {name} = {value!r}, but the choices are {CHOICES}.")
    return table


_read_once = functools.cache(read)
