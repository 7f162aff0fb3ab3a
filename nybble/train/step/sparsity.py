"""What a training step does about sparse layers, besides running them. Steps are counted from 1."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh

from nybble.framework.sparsity import pruning, two_four
from nybble.layers.layer import Path, modules_of
from nybble.layers.linear.sparse import BlockSparseLinear, TwoFourLinear
from nybble.layers.variables import Arrays
from nybble.parallel.matmul.block_masks import block_norms, spread
from nybble.parallel.placement import Placement
from nybble.parallel.regions import gather, per_device, reshard, spec_of
from nybble.train.config import Config
from nybble.train.config.sparsity import SparsityConfig
from nybble.train.errors import UserError


class Restricted(NamedTuple):
    gradients: Arrays
    buffers: Arrays
    keep_masks: Arrays
    """For each parameter, None or a mask outside which it and its moments are to be zero after the update."""


@dataclasses.dataclass(frozen=True)
class Sparsifier:
    """The hooks that sparse training has in a step, in their order. This base class, for a dense model, does
    nothing."""

    settings: SparsityConfig
    end: int
    mesh: AbstractMesh
    kernels: dict[Path, Placement]
    """The placement of each sparse layer's kernel, by the layer's path."""

    def before_passes(self, step: jax.Array, parameters: Arrays, buffers: Arrays) -> Arrays:
        return buffers

    def before_clipping(self, step: jax.Array, parameters: Arrays, gradients: Arrays, buffers: Arrays) -> Restricted:
        return Restricted(gradients, buffers, jax.tree.map(lambda _: None, parameters))

    def after_clipping(self, parameters: Arrays, gradients: Arrays, buffers: Arrays) -> Arrays:
        return gradients

    def after_update(self, step: jax.Array, parameters: Arrays, buffers: Arrays) -> Arrays:
        return buffers

    def metrics(self, buffers: Arrays) -> dict[str, jax.Array]:
        return {}

    def _get(self, tree: Arrays, name: str) -> list[jax.Array]:
        flat = flatten_dict(tree)
        return [flat[*path, name] for path in self.kernels]

    def _set(self, tree: Arrays, **values: list[jax.Array]) -> Arrays:
        changes = {
            (*path, name): x for name, each in values.items() for path, x in zip(self.kernels, each, strict=True)
        }
        return unflatten_dict(flatten_dict(tree) | changes)


class BlockPruner(Sparsifier):
    """A removed block's weights and moments are zero, and stay so until it regrows."""

    def before_passes(self, step: jax.Array, parameters: Arrays, buffers: Arrays) -> Arrays:
        (start, every), masks = (self.settings.start, self.settings.every), self._get(buffers, "mask")
        is_due = (start < step) & (step < self.end) & ((step - start) % every == 0)
        # From `end` on, until it has worked: a step may be skipped, and a run resumed with another target.
        is_off = [jnp.sum(mask) != pruning.blocks_to_keep(mask.size, self.settings.target) for mask in masks]
        is_due |= (step >= self.end) & jnp.any(jnp.stack(is_off))
        return self._set(buffers, dense_gradient=[is_due] * len(masks))

    def before_clipping(self, step: jax.Array, parameters: Arrays, gradients: Arrays, buffers: Arrays) -> Restricted:
        def choose() -> list[jax.Array]:
            return self._choose(step, before, self._norms(parameters), gradient_norms)

        # Taken in every step. As operands of the branch, the gradients themselves would be written out in float32.
        gradient_norms, stored = self._norms(gradients), self._get(buffers, "mask")
        before = [gather(mask) for mask in stored]
        after = jax.lax.cond(self._get(buffers, "dense_gradient")[0], choose, lambda: before)
        kept = jax.tree.map(lambda mask, x: jnp.where(mask, x, 0), self._spread(before), self._get(gradients, "kernel"))
        masks = [reshard(new, spec_of(old), self.mesh) for new, old in zip(after, stored, strict=True)]
        keep_masks = self._spread(jax.tree.map(jnp.logical_and, before, after))
        return Restricted(
            self._set(gradients, kernel=kept),
            self._set(buffers, mask=masks, dense_gradient=[jnp.zeros((), bool)] * len(masks)),
            self._set(jax.tree.map(lambda _: None, parameters), kernel=keep_masks),
        )

    def metrics(self, buffers: Arrays) -> dict[str, jax.Array]:
        masks = self._get(buffers, "mask")
        return {"sparsity": sum(jnp.sum(~mask) for mask in masks) / jnp.float32(sum(mask.size for mask in masks))}

    def _norms(self, tree: Arrays) -> list[jax.Array]:
        def of_blocks(x: jax.Array, placement: Placement) -> jax.Array:
            own = functools.partial(block_norms, block=self.settings.block, sides=placement.stored)
            return per_device(own, self.mesh, placement.spec, jax.P())(x)

        return list(map(of_blocks, self._get(tree, "kernel"), self.kernels.values()))

    def _choose(
        self, step: jax.Array, masks: list[jax.Array], weights: list[jax.Array], gradients: list[jax.Array]
    ) -> list[jax.Array]:
        """The next masks, from each block's norms."""
        settings, alike, chosen = self.settings, collections.defaultdict(list), dict[int, jax.Array]()
        sparsity = pruning.cubic_sparsity(step, settings.start, self.end, settings.target)
        choose = jax.vmap(functools.partial(pruning.prune_and_grow, sparsity=sparsity, regrow=settings.regrow))
        for index, layer in enumerate(zip(masks, weights, gradients, strict=True)):
            alike[masks[index].shape].append((index, *layer))
        for layers in alike.values():  # Together, so that a deep model compiles only a few sorts.
            indices, *arrays = zip(*layers, strict=True)
            chosen |= zip(indices, choose(*map(jnp.stack, arrays)), strict=True)
        return [chosen[index] for index in range(len(masks))]

    def _spread(self, masks: list[jax.Array]) -> list[jax.Array]:
        def to_pieces(mask: jax.Array, placement: Placement) -> jax.Array:
            def own(mask: jax.Array) -> jax.Array:
                return jnp.broadcast_to(spread(mask, self.settings.block, placement.stored), placement.piece_shape)

            return per_device(own, self.mesh, jax.P(), placement.spec)(mask)

        return list(map(to_pieces, masks, self.kernels.values()))


class TwoFourMasker(Sparsifier):
    """Masks are chosen, and their flips counted, in the dense steps too: a dense run's rate is the one to compare."""

    def before_passes(self, step: jax.Array, parameters: Arrays, buffers: Arrays) -> Arrays:
        masks = jax.lax.cond(self._is_due(step), lambda: self._best(parameters), lambda: self._get(buffers, "mask"))
        return self._set(
            buffers, mask=masks, is_sparse=[(self.settings.start < step) & (step <= self.end)] * len(masks)
        )

    def after_clipping(self, parameters: Arrays, gradients: Arrays, buffers: Arrays) -> Arrays:
        def decay(gradient: jax.Array, kernel: jax.Array, mask: jax.Array, is_sparse: jax.Array) -> jax.Array:
            return gradient + jnp.where(is_sparse & ~mask, self.settings.masked_decay * kernel, 0)

        arrays = self._get(gradients, "kernel"), self._get(parameters, "kernel")
        return self._set(
            gradients, kernel=list(map(decay, *arrays, *(self._get(buffers, x) for x in ("mask", "is_sparse"))))
        )

    def after_update(self, step: jax.Array, parameters: Arrays, buffers: Arrays) -> Arrays:
        def flip_rates() -> list[jax.Array]:
            return jax.tree.map(
                lambda old, new: jnp.mean(old != new), self._get(buffers, "mask"), self._best(parameters)
            )

        rates = jax.lax.cond(self._is_due(step), flip_rates, lambda: self._get(buffers, "flip_rate"))
        return self._set(buffers, flip_rate=rates)

    def metrics(self, buffers: Arrays) -> dict[str, jax.Array]:
        sizes = jnp.array([float(mask.size) for mask in self._get(buffers, "mask")])
        flip_rate = jnp.average(jnp.stack(self._get(buffers, "flip_rate")), weights=sizes)
        return {"sparsity": self._get(buffers, "is_sparse")[0] / 2, "flip_rate": flip_rate}

    def _is_due(self, step: jax.Array) -> jax.Array:
        return (step - 1 - self.settings.start) % self.settings.every == 0

    def _best(self, parameters: Arrays) -> list[jax.Array]:
        def best(kernel: jax.Array, placement: Placement) -> jax.Array:
            def own(shard: jax.Array) -> jax.Array:
                return placement.keep(two_four.transposable_mask(placement.take(shard)))

            return per_device(own, self.mesh, placement.spec, placement.spec)(kernel)

        return list(map(best, self._get(parameters, "kernel"), self.kernels.values()))


def build_sparsifier(config: Config, model: nnx.Module, placements: Arrays, mesh: AbstractMesh) -> Sparsifier:
    """Chooses the hooks for the config's sparsity. `placements` are those of the parameters."""
    settings, flat = config.sparsity, flatten_dict(placements)
    # Without the `sparsity` section, any sparse layers of a user's model keep the masks that they have.
    paths = (
        list(modules_of(model, TwoFourLinear if settings.two_four else BlockSparseLinear)) if settings.pattern else []
    )
    if settings.pattern is not None and not paths:
        raise UserError("sparsity applies to the blocks' dense MLPs, and this model has no layer that it could prune.")
    kind: Callable[..., Sparsifier] = TwoFourMasker if settings.two_four else BlockPruner if paths else Sparsifier
    length = config.optimizer.decay_steps or config.run.steps
    end = settings.end or max(length * 5 // 6 if settings.two_four else length // 2, 1)
    if kind is BlockPruner and end <= settings.start:
        raise UserError(f"sparsity.start = {settings.start} must come before sparsity.end, which defaults to {end}.")
    return kind(settings, end, mesh, {path: flat[*path, "kernel"] for path in paths})
