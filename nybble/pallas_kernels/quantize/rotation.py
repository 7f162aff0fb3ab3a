"""The Hadamard transform within a kernel, on tensor cores."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework import hadamard
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.quantize import blackwell


def as_input(matrix: jax.Array) -> jax.Array:
    matrix = matrix.astype(jnp.bfloat16)
    return matrix.T if devices.current().is_blackwell else matrix  # `mma` holds its right side by columns.


def rotate(x: jax.Array, matrix: Ref) -> jax.Array:
    """Rotates each run of columns, giving bfloat16. A wider input is first split into bfloat16 terms that sum to it."""
    terms = [x.astype(jnp.float32).astype(jnp.bfloat16) if x.dtype != jnp.bfloat16 else x]
    rest = x.astype(jnp.float32)
    for _ in range(jnp.finfo(x.dtype).nmant // 8):
        rest -= terms[-1].astype(jnp.float32)
        terms.append(rest.astype(jnp.bfloat16))

    def finish(sums: Iterable[jax.Array]) -> jax.Array:
        return jnp.concatenate([(x if remainder == 1 else x * remainder).astype(jnp.bfloat16) for x in sums], 1)

    def multiply(*sums: Ref) -> jax.Array:
        for term in terms:
            for total, run in zip(sums, mosaic.split_columns(term, size), strict=True):
                plgpu.wgmma(total, run, matrix)
        return finish(total[...] for total in sums)

    size = matrix.shape[0]
    remainder = hadamard.remainder(size)
    if devices.current().is_blackwell:
        return finish(blackwell.rotate(terms, matrix))
    return pl.run_scoped(multiply, *[plgpu.ACC((len(x), size), jnp.float32)] * (x.shape[1] // size))
