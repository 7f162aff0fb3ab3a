"""The GEMM kernel for the GPU at hand. Dense, grouped and block-sparse products share it, under their own schedules."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.gemm import blackwell, hopper
from nybble.pallas_kernels.gemm.epilogue import Epilogue
from nybble.pallas_kernels.gemm.schedule import Dense, Inputs
from nybble.pallas_kernels.gemm.tiles import Tiles, choose_tiles
from nybble.pallas_kernels.operand import Operand


def gemm(a: Operand, b: Operand, dtype: DTypeLike) -> jax.Array:
    a, b = a.padded(mosaic.ALIGNMENT), b.padded(mosaic.ALIGNMENT)  # The quantiser's kernel leaves nothing to add.
    tiles = fit(choose_tiles(a.rows, b.rows, a.data.dtype, a.span, devices.current().cores), a)
    schedule = Dense(tiles, tiles.grid(a.rows, b.rows), a.depth // tiles.step)
    return multiply("gemm", a, b, schedule, Epilogue(), jax.ShapeDtypeStruct((a.rows, b.rows), dtype))[0]


def fit(tiles: Tiles, a: Operand) -> Tiles:
    """Tiles are chosen for Hopper. Blackwell keeps their shape."""
    return blackwell.fit(tiles, a) if devices.current().is_blackwell else tiles


def multiply(
    name: str,
    a: Operand,
    b: Operand,
    schedule: Dense,
    epilogue: Epilogue,
    out: jax.ShapeDtypeStruct,
    tails: tuple[jax.Array, jax.Array] | None = None,
) -> list[jax.Array]:
    """The epilogue's outputs. `tails`, [groups, depth, rows] for each operand, continue each group's depth."""
    inputs = Inputs(jax.tree.map(jnp.atleast_1d, a), jax.tree.map(jnp.atleast_1d, b), tails, schedule)
    return (blackwell if devices.current().is_blackwell else hopper).multiply(name, inputs, epilogue, out)
