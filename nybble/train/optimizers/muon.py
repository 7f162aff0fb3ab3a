"""Muon: the Newton-Schulz iteration on each hidden matrix whole, and AdamW for the other parameters."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.layer import Path, modules_of, name_of
from nybble.layers.linear import Projection
from nybble.layers.linear.adapter import Adapter
from nybble.layers.variables import Arrays, Role, roles
from nybble.parallel.placement import Placement
from nybble.parallel.regions import per_device
from nybble.parallel.whole_matrices import Stack, map_whole
from nybble.train.config import Config
from nybble.train.errors import UserError
from nybble.train.optimizers import rules
from nybble.train.optimizers.adamw import AdamW
from nybble.train.optimizers.newton_schulz import orthogonalize
from nybble.train.optimizers.optimizer import Gradients, Update
from nybble.train.optimizers.quantized_kernels import QuantizedKernel

UPDATE_RMS = 0.2
"""The root mean square of Muon's updates. It is about AdamW's, so one rate and one weight decay serve both
(arXiv:2502.16982)."""


class Muon(AdamW):
    """Its state is AdamW's for the other parameters, and the hidden matrices' momentum."""

    def __init__(
        self,
        config: Config,
        roles: dict[Path, Role],
        quantized: Mapping[Path, QuantizedKernel],
        orthogonalizer: "Orthogonalizer",
    ) -> None:
        super().__init__(config, roles, quantized)
        self._orthogonalizer = orthogonalizer

    def init(self, parameters: Arrays) -> optax.OptState:
        momentum = optax.TraceState(self._new_moment(self._part(parameters, True)))
        return super().init(self._part(parameters, False)), momentum

    def update(self, gradients: Gradients, parameters: Arrays, state: Any) -> Update:
        others = super().update(gradients, self._part(parameters, False), state[0])
        scalars, hidden = self._scalars(gradients, state[0]), self._part(parameters, True)
        rule = rules.Nesterov(self._settings.momentum)
        (directions, momentum), _ = self._apply(rule, scalars, gradients._replace(unclipped={}), hidden, state[1].trace)
        updates = unflatten_dict(self._orthogonalizer(flatten_dict(directions)))
        (hidden,), operands = self._apply(
            rules.descend, scalars, gradients._replace(values=updates, unclipped=updates), hidden
        )
        after = unflatten_dict(flatten_dict(others.parameters) | flatten_dict(hidden))
        return Update(after, (others.state, optax.TraceState(momentum)), others.operands | operands)

    def _part(self, tree: Arrays, hidden: bool) -> Arrays:
        return unflatten_dict({path: x for path, x in flatten_dict(tree).items() if self._roles[path].muon == hidden})


class _Kind(NamedTuple):
    placement: Placement
    is_stacked: bool
    fused: tuple[int, ...]

    @property
    def stack(self) -> Stack:
        stored, devices = self.placement.stored, self.placement.axes.all
        group = devices - stored[0] if self.is_stacked else devices
        return Stack(functools.partial(_orthogonalize_fused, self.fused), stored[self.is_stacked :], group)


@dataclasses.dataclass(frozen=True)
class Orthogonalizer:
    kinds: dict[_Kind, list[Path]]
    """The paths of the matrices of each kind."""
    dtype: DTypeLike
    mesh: AbstractMesh

    @classmethod
    def of(cls, sharded: ShardedModel, mesh: AbstractMesh) -> "Orthogonalizer":
        kinds, placements = collections.defaultdict(list), flatten_dict(sharded.placements[0])
        layers = modules_of(sharded.model, Projection)  # type: ignore[type-abstract]
        adapters = modules_of(sharded.model, Adapter)
        for path in (path for path, role in roles(sharded.plain).items() if role.muon and not role.frozen):
            if (layer := layers.get(path[:-1])) is not None and path[-1] == "kernel":
                kinds[_Kind(placements[path], layer.is_stacked, layer.fused)].append(path)
            elif (adapter := adapters.get(path[:-1])) is not None:
                kinds[_Kind(placements[path], adapter.is_stacked, _fused_in(adapter, path))].append(path)
            elif len(shape := placements[path].shape) == 2:
                kinds[_Kind(placements[path], False, shape[1:])].append(path)
            else:
                raise UserError(f"Muon takes matrices, and {name_of(path)} has the shape {list(shape)}")
        if not kinds:
            raise UserError("optimizer.name=muon needs a layers.Linear, or a parameter with the metadata muon=True")
        return cls(dict(kinds), getattr(sharded.model, "dtype", None) or jnp.float32, mesh)

    def __call__(self, directions: dict[Path, jax.Array]) -> dict[Path, jax.Array]:
        specs = [[kind.placement.spec] * len(paths) for kind, paths in self.kinds.items()]
        grouped = [[directions[path] for path in paths] for paths in self.kinds.values()]
        results = per_device(self._on_shards, self.mesh, (specs,), specs)(grouped)
        return {
            path: x for pair in zip(self.kinds.values(), results, strict=True) for path, x in zip(*pair, strict=True)
        }

    def _on_shards(self, grouped: list[list[jax.Array]]) -> list[list[jax.Array]]:
        joined = [
            (jnp.concatenate if kind.is_stacked else jnp.stack)([shard.astype(self.dtype) for shard in shards])
            for kind, shards in zip(self.kinds, grouped, strict=True)
        ]
        results = map_whole([kind.stack for kind in self.kinds], joined)
        return [list(result.reshape(-1, *shards[0].shape)) for result, shards in zip(results, grouped, strict=True)]


def _fused_in(adapter: Adapter, path: Path) -> tuple[int, ...]:
    """Each part of a fused kernel has an adapter of its own, whose two factors are matrices of their own."""
    count = len(adapter.parts)
    return (adapter.a.shape[-1] // count,) * count if path[-1] == "a" else adapter.widths


def _orthogonalize_fused(widths: tuple[int, ...], kernels: jax.Array) -> jax.Array:
    """Orthogonalises each of the matrices that are fused in a stack of kernels. `widths` are as in
    `Projection.fused`."""

    def update(part: jax.Array) -> jax.Array:
        matrices = jax.lax.collapse(part, 2)
        return (orthogonalize(matrices) * (UPDATE_RMS * max(matrices.shape[1:]) ** 0.5)).reshape(part.shape)

    parts = jnp.split(kernels.reshape(*kernels.shape[:2], -1, sum(widths)), np.cumsum(widths[:-1], dtype=int), 3)
    return jnp.concatenate(list(map(update, parts)), 3).reshape(kernels.shape)
