"""Muon's step for a model's hidden matrices: Optax's Newton-Schulz iteration, on each matrix whole."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.traverse_util import flatten_dict
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from nybble.layers import Transformer
from nybble.layers.linear import Projection
from nybble.parallel.placement import Placement
from nybble.parallel.regions import per_device
from nybble.parallel.whole_matrices import Stack, map_whole

type Path = tuple[Any, ...]

UPDATE_RMS = 0.2
"""About that of AdamW's updates, so that one rate and one weight decay serve both (Liu et al., arXiv:2502.16982)."""


class _Kind(NamedTuple):
    placement: Placement
    is_stacked: bool
    fused: tuple[int, ...]

    @property
    def stack(self) -> Stack:
        stored, devices = self.placement.stored, self.placement.axes.all
        crew = devices - stored[0] if self.is_stacked else devices
        return Stack(functools.partial(_orthogonalize_fused, self.fused), stored[self.is_stacked :], crew)


@dataclasses.dataclass(frozen=True)
class Orthogonalizer:
    kinds: dict[_Kind, list[Path]]
    """The kernel of every projection in a block."""
    dtype: DTypeLike
    mesh: AbstractMesh

    @classmethod
    def of(cls, model: Transformer, placements: Any, mesh: AbstractMesh) -> "Orthogonalizer":
        """`placements` are those of the parameters."""
        kinds, flat = collections.defaultdict(list), flatten_dict(placements)
        for path, layer in nnx.iter_modules(model):
            if isinstance(layer, Projection) and layer is not model.head:
                kinds[_Kind(flat[*path, "kernel"], layer.is_stacked, layer.fused)].append((*path, "kernel"))
        return cls(dict(kinds), model.dtype, mesh)

    @property
    def paths(self) -> set[Path]:
        return {path for paths in self.kinds.values() for path in paths}

    def __call__(self, directions: dict[Path, jax.Array]) -> dict[Path, jax.Array]:
        specs = [[kind.placement.spec] * len(paths) for kind, paths in self.kinds.items()]
        grouped = [[directions[path] for path in paths] for paths in self.kinds.values()]
        results = per_device(self._on_pieces, self.mesh, (specs,), specs)(grouped)
        return {
            path: x for pair in zip(self.kinds.values(), results, strict=True) for path, x in zip(*pair, strict=True)
        }

    def _on_pieces(self, grouped: list[list[jax.Array]]) -> list[list[jax.Array]]:
        joined = [
            (jnp.concatenate if kind.is_stacked else jnp.stack)([piece.astype(self.dtype) for piece in pieces])
            for kind, pieces in zip(self.kinds, grouped, strict=True)
        ]
        results = map_whole([kind.stack for kind in self.kinds], joined)
        return [
            list(result.reshape(-1, *pieces[0].shape).astype(pieces[0].dtype))
            for result, pieces in zip(results, grouped, strict=True)
        ]


def _orthogonalize_fused(widths: tuple[int, ...], kernel: jax.Array) -> jax.Array:
    """`widths` are as in `Projection.fused`."""
    parts = jnp.split(kernel.reshape(len(kernel), -1, sum(widths)), np.cumsum(widths[:-1], dtype=int), 2)
    results = [orthogonalize(part.reshape(len(part), -1)).reshape(part.shape) for part in parts]
    return jnp.concatenate(results, 2).reshape(kernel.shape)


def orthogonalize(matrix: jax.Array) -> jax.Array:
    # With no momentum, Optax's transformation is its iteration alone. The momentum needs no whole matrix.
    iteration = optax.contrib.scale_by_muon(beta=0, nesterov=False)
    return iteration.update(matrix, iteration.init(matrix))[0] * (UPDATE_RMS * max(matrix.shape) ** 0.5)
