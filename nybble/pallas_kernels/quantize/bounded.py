"""Quantises the gradient of an MLP's gates and values to folded MXFP8, under scales that are known before it is.

That gradient is dH = (dy @ w.T) * derivatives, where w is the down projection's weight. A GEMM's tile holds 128 tokens
and at most 256 features of it, so it owns a whole K block in neither orientation and cannot measure one. But by
Cauchy-Schwarz no element exceeds

    |dy[token]| * |w[feature]| * (the largest derivative in the token's block of 128 features),

and scales that come from this bound let the GEMM's epilogue write both operands. The scales are powers of two, so a
value differs from what a measured scale gives only where it underflows. The bound lies about 2^6 above a row's largest
element, and E4M3's normal numbers span 2^14.

This module computes the scales, and defines in pure JAX what the epilogue in `gemm/gated.py` must write.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nybble.framework import floats
from nybble.framework.activations import DERIVATIVE_BLOCK, DERIVATIVE_FORMAT, GatedDerivatives
from nybble.framework.folding import K_BLOCK
from nybble.framework.formats import get_format
from nybble.framework.padding import pad_to_multiple, split_last_axis
from nybble.framework.scales import Scale, e8m0_field, e8m0_scale, normalizer
from nybble.pallas_kernels.groups import NO_ROW, TILE, Groups, take_rows
from nybble.pallas_kernels.mosaic import Ref
from nybble.pallas_kernels.operand import Operand

FORMAT = get_format("mxfp8")


class Factors(NamedTuple):
    """What turns the gradient of the activation into codes. Tokens are padded to whole tiles."""

    derivatives: GatedDerivatives
    by_token: Ref
    """float32[K blocks of features, tokens], which takes dH to the codes of dgrad's operand."""
    by_feature: Ref
    """float32[blocks of derivatives, tiles of tokens], which takes it to those of wgrad's."""

    def codes(self, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the codes of dH and of its transpose, given the gradient of the activation."""
        return self.encode(self.derivatives.chain(floats.as_stored(pad_to_multiple(gradient, TILE, 1))))

    def encode(self, chained: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the same, given dH."""
        chained = floats.as_stored(chained).astype(jnp.float32)
        by_token = chained * jnp.repeat(self.by_token.T, K_BLOCK, 1)[:, : chained.shape[1]]
        by_feature = chained.T * _spread(self.by_feature, chained.shape[1] // 2, 0).repeat(TILE, 1)
        first, second = (FORMAT.element.round(each).astype(FORMAT.element.dtype) for each in (by_token, by_feature))
        return first, second


@dataclasses.dataclass(frozen=True)
class BoundedGradient:
    """The scales of dH in both orientations, which await its codes."""

    factors: Factors
    scales: tuple[jax.Array, jax.Array]

    @classmethod
    def of(
        cls, derivatives: GatedDerivatives, dy: jax.Array, w: jax.Array, features: int, groups: Groups | None = None
    ) -> Self:
        """Takes the `row_norms` of the GEMM's two operands. With `groups`, those of w are [groups, features]."""
        derivatives, dy = derivatives.padded(TILE), pad_to_multiple(dy, TILE)
        of_blocks = floats.largest_magnitude(split_last_axis(w, DERIVATIVE_BLOCK), -1)
        of_blocks = jnp.repeat(of_blocks, 2, -1) if derivatives.interleaved else jnp.tile(of_blocks, 2)
        of_tiles = of_blocks[:, None] if groups is None else of_blocks[groups.cut(TILE).group].T
        largest_derivatives = derivatives.scales * DERIVATIVE_FORMAT.element.largest
        bounds = split_last_axis(largest_derivatives * dy, TILE) * of_tiles[..., None]  # [blocks, tiles, tokens]

        run = math.gcd(features, DERIVATIVE_BLOCK)
        of_runs = bounds if run == DERIVATIVE_BLOCK else _spread(bounds, features, 0, run)
        by_k_block = pad_to_multiple(of_runs, K_BLOCK // run, 1, 1).reshape(-1, K_BLOCK // run, len(dy))
        by_token = _scale(floats.largest_magnitude(by_k_block, 1))
        tiles, owners = _k_blocks_of_tiles(bounds.shape[1], groups)
        by_feature = _scale(floats.largest_magnitude(take_rows(floats.largest_magnitude(bounds, 2).T, tiles), 1))
        factors = Factors(derivatives, by_token.encode, by_feature.encode[owners].T)
        return cls(factors, (by_token.decode, _spread(by_feature.decode, features, 1)))

    def operands(self, by_token: jax.Array, by_feature: jax.Array) -> tuple[Operand, Operand]:
        return Operand(by_token, self.scales[0], k_block=K_BLOCK), Operand(by_feature, self.scales[1], k_block=K_BLOCK)


def row_norms(x: Operand) -> jax.Array:
    """Returns the Euclidean norm of each row of a folded operand. It squares codes, which cannot underflow.

    With a low-rank part, this is an upper bound.
    """
    assert x.k_block is not None and x.k_block_scales is not None
    unit = floats.largest_magnitude(x.k_block_scales, -2)
    relative = (x.k_block_scales / jnp.where(unit == 0, 1, unit)[..., None, :]).mT
    values = x.data.astype(jnp.float32) * jnp.repeat(relative, x.k_block, -1)[..., : x.k]
    norms = jnp.sqrt(jnp.sum(values * values, -1)) * unit
    return norms if x.low_rank is None else norms + row_norm_bounds(x.low_rank)


def row_norm_bounds(x: jax.Array) -> jax.Array:
    """Returns an upper bound on the `row_norms` that `x` will have once it has been quantised."""
    factor = normalizer(floats.largest_magnitude(x, -1))
    rounding = 1 + 2.0 ** -(FORMAT.element.fraction_bits + 1)
    return jnp.linalg.norm(x.astype(jnp.float32) * factor[..., None], axis=-1) * rounding / factor


def _spread(of_blocks: jax.Array, features: int, axis: int, run: int = 1) -> jax.Array:
    """Repeats each block of derivatives' entry for its runs of dH's columns. The gates and the values may end early."""
    of_runs = jnp.repeat(of_blocks, DERIVATIVE_BLOCK // run, axis)
    if features % DERIVATIVE_BLOCK == 0:
        return of_runs
    parts = jnp.split(of_runs, 2, axis)
    return jnp.concatenate([jax.lax.slice_in_dim(part, 0, features // run, axis=axis) for part in parts], axis)


def _scale(bound: jax.Array) -> Scale:
    return e8m0_scale(e8m0_field(FORMAT, bound), bound)


def _k_blocks_of_tiles(count: int, groups: Groups | None) -> tuple[jax.Array, jax.Array]:
    """Returns the tiles in each K block of tokens, or `NO_ROW` where it is short, and the K block of each tile."""
    within = jnp.arange(K_BLOCK // TILE)
    if groups is None:
        tiles = jnp.arange(0, count, len(within))[:, None] + within
        return jnp.where(tiles < count, tiles, NO_ROW), jnp.arange(count) // len(within)
    k_blocks, of_tiles = groups.cut(K_BLOCK), groups.cut(TILE)
    tiles = ((groups.aligned_starts[k_blocks.group] + k_blocks.offset) // TILE)[:, None] + within
    owners = k_blocks.first[of_tiles.group] + of_tiles.offset // K_BLOCK
    return jnp.where(within * TILE < k_blocks.extent[:, None], tiles, NO_ROW), owners
