"""How Hopper's GEMM scales one span's product, and adds it to the total.

The tensor cores need nearly all that shared memory can deliver, so loading a scale for each column holds them up. Where
each run of neighbouring columns has one scale, a load for the run is enough. B's scales say so with their sign.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from nybble.framework.folding import POOL, SPAN
from nybble.framework.padding import join_last_axes, split_last_axis
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.operand import Operand


def span_of(a: Operand) -> int | None:
    """The depth after which its product must be promoted. In 16 bits there is none."""
    return (a.span or SPAN) if a.data.dtype.itemsize == 1 else None


def with_runs_marked(b: Operand) -> Operand:
    if b.span_scales is None:
        return b
    runs = split_last_axis(b.span_scales, POOL)
    marked = jnp.where(jnp.all(runs == runs[..., :1], -1, keepdims=True), -runs, runs)
    return dataclasses.replace(b, span_scales=join_last_axes(marked)[..., : b.span_scales.shape[-1]])


def add_scaled(
    total: jax.Array, of_a: Ref, of_b: Ref, release: Callable[[], None], finish: Callable[[], jax.Array]
) -> jax.Array:
    """The scales load under the span's last step. `release` then frees them, and `finish` waits for the product.

    Being a branch, this is done before what follows, as in `mosaic.without_delay`.
    """
    per_row, per_run = mosaic.load_rows(of_a), [of_b[first] for first in range(0, of_b.shape[0], POOL)]

    def by_runs() -> jax.Array:
        release()
        runs = zip(mosaic.split_columns(finish(), POOL), per_run, strict=True)
        scaled = [mosaic.scale_rows(run, per_row * -scale) for run, scale in runs]
        # Or LLVM would move the sum out of both branches, away from the products that it fuses with.
        return lax.optimization_barrier(total + jnp.concatenate(scaled, 1))

    def by_columns() -> jax.Array:
        per_column = jnp.abs(mosaic.load_columns(of_b))
        release()
        return total + mosaic.scale_rows(finish() * mosaic.along_columns(per_column, total.shape), per_row)

    return lax.cond(functools.reduce(operator.and_, [scale < 0 for scale in per_run]), by_runs, by_columns)
