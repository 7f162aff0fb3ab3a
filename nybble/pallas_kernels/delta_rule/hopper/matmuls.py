"""Matmuls of 64 rows whose results go straight to registers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Ref

type Factors = tuple[Ref | jax.Array, Ref]


def transposed(tile: Ref) -> Ref:
    return tile.transpose((1, 0))


def multiply_during[T](meanwhile: Callable[[], T], *pairs: Factors) -> tuple[list[jax.Array], T]:
    """Returns the product of each pair, and the result of `meanwhile`, which runs while the tensor cores work."""

    def scope(*products: Ref) -> tuple[list[jax.Array], T]:
        for product, pair in zip(products, pairs, strict=True):
            mosaic.first_wgmma(product, *pair)
        result = meanwhile()
        return [product[...] for product in products], result

    return pl.run_scoped(scope, *(plgpu.ACC((WARPGROUP_ROWS, right.shape[1]), jnp.float32) for _, right in pairs))


def multiply(left: Ref | jax.Array, right: Ref) -> jax.Array:
    return multiply_during(lambda: None, (left, right))[0][0]


def add_products(total: jax.Array, *pairs: Factors, meanwhile: Callable[[], None] = lambda: None) -> jax.Array:
    def scope(accumulator: Ref) -> None:
        for pair in pairs:
            plgpu.wgmma(accumulator, *pair)
        meanwhile()

    return pl.run_state(scope)(plgpu.ACC.init(total))
