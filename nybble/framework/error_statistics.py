"""Statistics of the error that quantisation causes in a tensor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nybble.framework import floats, folding, scales
from nybble.framework.encoding import decode, encode
from nybble.framework.formats import Format

_SLACK = 1 + 2.0**-20  # A value that defines its scale can exceed the largest code by a rounding error.


class ErrorStatistics(NamedTuple):
    """Float32 statistics of one tensor. The sums of squares are in units of `unit` squared, to stay in range."""

    amax: jax.Array
    unit: jax.Array
    signal: jax.Array
    noise: jax.Array
    folding: jax.Array
    """The squared error that folding would add to the format's own."""
    nonzero: jax.Array
    underflowed: jax.Array
    saturated: jax.Array


def measure_errors(
    x: jax.Array,
    format: Format,
    noise: jax.Array | None,
    largest: jax.Array | None,
    shared_scales: bool = False,
    whole_rows: bool = False,
) -> ErrorStatistics:
    """Quantises `x` and measures the errors. The arguments are those of `encode`, and say how to fold."""
    x, encoded = x.astype(jnp.float32), encode(x, format, noise, largest)
    amax, length = floats.largest_magnitude(x), x.shape[-1]
    values = folded = decode(encoded, format.block)[..., :length]
    if whole_rows:
        row = encoded.codes.shape[-1]
        folded = decode(folding.fold(encoded, format, k_block=row), row)[..., :length]
    elif format.is_microscaled:
        folded = decode(folding.fold(encoded, format, shared_scales), folding.K_BLOCK)[..., :length]
    limits = decode(encoded._replace(codes=jnp.full_like(encoded.codes, format.element.largest)), format.block)
    normalizer = scales.normalizer(amax)
    sums = (jnp.sum(jnp.square(each * normalizer)) for each in (x, values - x, folded - values))
    is_clipped = (jnp.abs(x) > _SLACK * limits[..., :length]) & (values != 0)
    counts = (jnp.sum(each, dtype=jnp.float32) for each in (x != 0, (x != 0) & (values == 0), is_clipped))
    return ErrorStatistics(amax, 1 / normalizer, *sums, *counts)
