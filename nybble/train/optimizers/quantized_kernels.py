"""The kernels that an update quantises as it writes them, which saves the next step from reading them again."""

import dataclasses
import functools
import math
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from nybble.framework.padding import pad_to_multiple
from nybble.framework.types import PyTree
from nybble.layers import Layer, Transformer
from nybble.layers.distributed.sharded import ShardedModel
from nybble.layers.layer import Path, modules_of
from nybble.layers.linear import Linear, Projection
from nybble.layers.moe import ExpertProjection
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.linear.dense import Quantization, Role
from nybble.pallas_kernels.mosaic import ALIGNMENT
from nybble.pallas_kernels.operand import Storage
from nybble.pallas_kernels.quantize import updating
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.matmul.quantized_shards import OperandShard, QuantizedShards
from nybble.parallel.placement import Placement
from nybble.parallel.regions import per_device
from nybble.train.config import Config
from nybble.train.optimizers import rules


@dataclasses.dataclass(frozen=True)
class QuantizedKernel:
    """A kind of kernel. Outside `shard_map`, its operands have a first axis with an entry for each device."""

    passes: Quantization
    dtype: Any
    """That of the activations, to which the kernel is rounded first."""
    placement: Placement
    is_stacked: bool
    mesh: AbstractMesh

    @property
    def storages(self) -> tuple[Storage, Storage]:
        plain, transposed = (
            dataclasses.replace(self.passes.storage(each), shared_scales=True)
            for each in self.passes.quantizers(Role.WEIGHT)
        )
        return plain, transposed

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The shape of a device's piece, with the parts of a fused kernel side by side."""
        shape, first = self.placement.piece_shape, 1 + self.is_stacked
        return *shape[:first], math.prod(shape[first:])

    @property
    def spec(self) -> jax.P:
        return jax.P(self.placement.axes.all.names or None)

    def operand_types(self, mesh: Mesh | AbstractMesh) -> PyTree:
        def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((mesh.size, *x.shape), x.dtype, sharding=NamedSharding(mesh, self.spec))

        return jax.tree.map(place, updating.operand_types(self.matrix_shape, self.storages))

    @functools.partial(jax.jit, static_argnums=(0, 1))  # So that like kernels are traced once.
    def update(
        self, rule: updating.Rule, scalars: PyTree, gradient: jax.Array, before: list[jax.Array]
    ) -> tuple[list[jax.Array], PyTree]:
        """Returns the rule's results, of which the first is the new kernel, and that kernel's operands."""

        def quantize(matrix: jax.Array) -> PyTree:
            padded = pad_to_multiple(matrix, ALIGNMENT, ALIGNMENT)  # As the kernel's operands are.
            return self.passes.quantize(padded, Role.WEIGHT, Seeds(), (True, True))

        def on_device(scalars: PyTree, *pieces: jax.Array) -> PyTree:
            gradient, *before = (each.reshape(self.matrix_shape) for each in pieces)
            if self.passes.in_kernel:
                after, both = updating.update_and_quantize(rule, scalars, gradient, before, self.dtype, self.storages)
            else:
                after = rule(scalars, gradient, before, rules.flat_indices(gradient.shape))
                both = (jax.vmap(quantize) if self.is_stacked else quantize)(after[0].astype(self.dtype))
            return [each.reshape(pieces[0].shape) for each in after], jax.tree.map(lambda x: x[None], tuple(both))

        spec = self.placement.spec
        return per_device(on_device, self.mesh, (jax.P(), *[spec] * (1 + len(before))), (spec, self.spec))(
            scalars, gradient, *before
        )


def on_device(operands: PyTree) -> QuantizedShards:
    """Inside `shard_map`, turns what `QuantizedKernel.update` gave into what a layer multiplies by."""
    backward, forward = jax.tree.map(lambda x: x[0], operands)
    return OperandShard(backward), OperandShard(forward)


def keeps_quantized(config: Config, remat: str, microbatches: int) -> bool:
    """Resolves `optimizer.keep_quantized`. Microbatches hold the operands anyway, but a scan would copy them."""
    if config.optimizer.keep_quantized is not None:
        return config.optimizer.keep_quantized
    return not (config.mesh.offload_optimizer or config.model.scan) and (remat == "none" or microbatches > 1)


def quantized_kernels(sharded: ShardedModel, mesh: AbstractMesh) -> dict[Path, QuantizedKernel]:
    """Finds the kernels whose operands depend on nothing but a device's own piece of them, as the update leaves it."""
    model, found = sharded.model, {}
    if not isinstance(model, Transformer) or sharded.axes.pipeline or _may_constrain_weights(model):
        return {}
    placements = flatten_dict(sharded.placements[0])
    for path, layer in modules_of(model, Projection).items():  # type: ignore[type-abstract]
        recipe, placement = layer.active_recipe, placements.get((*path, "kernel"))
        is_plain = type(layer) in (Linear, ExpertProjection) and not layer.pads_outputs and not layer.split.storage
        is_plain &= getattr(layer, "dtype", None) in (None, model.dtype)
        if not (is_plain and placement and recipe.matmuls) or recipe.basis or recipe.requantize:
            continue
        passes = Quantization(recipe, layer.choose_backend(model.dtype, devices.current()).name)
        kernel = QuantizedKernel(passes, model.dtype, placement, layer.is_stacked, mesh)
        if placement.stored == placement.used and updating.suits(kernel.matrix_shape, model.dtype, kernel.storages):
            found[*path, "kernel"] = kernel
    return found


def _may_constrain_weights(model: Transformer) -> bool:
    """Whether any layer has code that could change a kernel after the update. Of our own hooks, only one calls any."""
    modules = {type(layer).after_update.__module__ for layer in modules_of(model, Layer).values()}
    return type(model).constrain is not Transformer.constrain or any(not each.startswith("nybble.") for each in modules)
