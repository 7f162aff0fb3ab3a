"""A linear layer under a recipe, and what can be done to all such layers of a model."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.recipes import Recipe, get_recipe, match_overrides
from nybble.layers.layer import Division, HasMode, layers_of
from nybble.layers.linear.adapter import Adapter
from nybble.layers.linear.packed import PackedKernel
from nybble.layers.linear.static_scales import StaticScales
from nybble.layers.norm import Input, as_branch
from nybble.layers.operations import Matmul, Operation
from nybble.layers.parameters import NO_METADATA, Initial
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.backends import Backend
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear.dense import LinearPasses, Quantization
from nybble.pallas_kernels.linear.low_rank import LowRank, can_fuse_adapter, suits_adapter
from nybble.pallas_kernels.quantize.deferred import Deferred
from nybble.pallas_kernels.seeds import Amax
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.matmul import (
    MatmulOptions,
    MatmulSources,
    check_operands,
    general_matmul,
    quantize_weight,
    split_matmul,
)
from nybble.parallel.matmul.layout import Dimensions
from nybble.parallel.matmul.passes import OUTPUT_NAME
from nybble.parallel.matmul.quantized_shards import QuantizedShards
from nybble.parallel.matmul.structure import DENSE, Structure
from nybble.parallel.matmul.weights import UNSPLIT, Split
from nybble.parallel.mesh import Axes
from nybble.parallel.partitioning import OutSharding, is_sharded, result_spec
from nybble.parallel.regions import is_on_one_device, reshard, spec_of

DEFAULT_INIT = nnx.initializers.lecun_normal()


class QuantizedWeight(nnx.Variable):
    """A kernel that has been quantised for several calls to share. It is valid until the kernel changes."""


class Probe(nnx.Variable):
    """The number that identifies a layer when it reports its quantisation errors to the host."""


class Projection(HasMode):
    """The base of linear layers: a kernel with a recipe, which overrides apply to and a mesh splits."""

    kind = "linear"
    """The name of this kind of layer in the table that a run prints."""
    block = 1
    """Each device must multiply whole square blocks of the kernel, with sides of this length."""
    shard_multiple = 1
    """Each device's stored shard of the kernel must be a multiple of this along the side that FSDP splits."""
    is_stacked = False
    """Whether the kernel has a matrix for each expert."""
    pads_outputs = False
    """Whether the outputs are a vocabulary, which the loss can pad to suit the mesh."""

    def __init__(self, kernel: Initial, parts: int, recipe: str | Recipe, backend: str) -> None:
        super().__init__()
        if (outputs := kernel.value.shape[-1]) % parts:
            raise ValueError(f"parts = {parts} must divide the {outputs} outputs.")
        self.recipe, self.backend, self.split = get_recipe(recipe), backend, UNSPLIT
        self.fused: tuple[int, ...] = (outputs // parts,) * parts
        """The widths of the matrices that are fused in the kernel. Its outputs repeat this pattern of widths."""
        self.part_names = ("gate", "value") if parts == 2 else tuple(map(str, range(parts if parts > 1 else 0)))
        """The names of those matrices, if each is a layer of its own elsewhere, and so takes its own adapter."""
        self.kernel = kernel.in_parts(parts).parameter()
        self.built_ndim = self.kernel.ndim
        self.adapter: Adapter | None = nnx.data(None)
        self.quantized: QuantizedWeight | None = nnx.data(None)
        self.probe: Probe | None = nnx.data(None)
        self.amax: StaticScales | None = nnx.data(None)
        """Its static scales. Until it is given some, it measures its operands in each call, whatever the recipe."""

    @property
    def active_recipe(self) -> Recipe:
        """The recipe that the layer multiplies under in its present mode."""
        recipe = get_recipe(self.recipe)
        return recipe.for_evaluation(self.has_static_scales) if self.deterministic else recipe

    @property
    def has_static_scales(self) -> bool:
        return self.amax is not None and get_recipe(self.recipe).static_scales

    @property
    def has_statistics(self) -> bool:  # type: ignore[override]
        return self.has_static_scales

    @property
    def static_scales(self) -> Amax | None:
        return self.amax.values() if self.amax is not None and self.has_static_scales else None

    def report_input(self, x: jax.Array) -> None:
        """Reports the range of an input, for its static scale to follow, if a caller is collecting statistics."""
        if self.amax is not None and hasattr(self, "reported"):
            self.report(self.amax.range_of(floats.largest_magnitude(jax.lax.stop_gradient(x))))

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.kernel, PackedKernel) or self.kernel.get_metadata("frozen", False)

    @property
    def stored_bits(self) -> int | None:
        """The bits of each element of a frozen kernel, or None if it is trained."""
        if isinstance(self.kernel, PackedKernel):
            return self.kernel.format.element.bits
        return 8 * self.kernel.dtype.itemsize if self.is_frozen else None

    @property
    def adapter_rank(self) -> int:
        """The ranks of its parts' adapters together."""
        return 0 if self.adapter is None else self.adapter.a.shape[-1]

    @property
    def probe_number(self) -> jax.Array | None:
        return None if self.probe is None else self.probe[...]

    @property
    def prequantized(self) -> QuantizedShards | None:
        return None if self.quantized is None else self.quantized.get_value()

    def matrix(self, dtype: DTypeLike) -> jax.Array:
        """Returns the kernel as a matrix, with its parts concatenated along the outputs."""
        return _joined(self.kernel[...].astype(dtype), 1 + self.is_stacked)

    def sides(self, split: Split) -> tuple[Axis, ...]:
        """Returns the mesh axis that splits each dimension of the kernel. A device has a shard of every part."""
        (k, n), of_parts = split.sides, [NO_AXIS] * (self.kernel.ndim - 2 - self.is_stacked)
        return (*[split.experts] * self.is_stacked, k, *of_parts, n)

    def shard(self, axes: Axes) -> None:
        self.axes = axes
        if self.adapter is not None:
            self.adapter.split = self.split
        if self.amax is not None:
            self.amax.sides = self.sides(self.split)[: self.is_stacked]
        if isinstance(self.kernel, PackedKernel):
            self.kernel.sides = self.sides(self.split)

    def sharded_variables(self) -> dict[str, tuple[Axis, ...]]:
        return {"kernel": self.sides(self.split)}

    def divisions_under(self, split: Split, name: str) -> Iterator[Division]:
        """The sizes that a split must divide, so that no device has a part of a scale's block."""
        (fprop, dgrad, _), k, n = self.recipe.blocks, self.kernel.shape[self.is_stacked], self.kernel.shape[-1]
        if self.is_stacked:
            yield Division("the experts", self.kernel.shape[0], split.experts)
        yield Division(f"the inputs of {name}", k, split.inputs, max(fprop, self.block))
        if not self.pads_outputs:
            yield Division(f"the outputs of {name}", n, split.outputs, max(dgrad, self.block))
        side, size = [("inputs", k), ("outputs", n)][split.storage_side]
        whole = self.recipe.weight_tile if isinstance(self.kernel, PackedKernel) else self.recipe.forward_run
        yield Division(f"the {side} of {name}", size, split.storage, max(whole, self.shard_multiple))

    @abc.abstractmethod
    def choose_backend(self, dtype: DTypeLike, device: Device) -> Backend: ...

    @abc.abstractmethod
    def passes(self, dtype: DTypeLike) -> Quantization: ...

    def quantize(self, dtype: DTypeLike, key: jax.Array) -> QuantizedShards:
        master = self.matrix(self.kernel.dtype)
        return quantize_weight(
            self.passes(dtype), master, dtype, key, self.split, self.probe_number, self.static_scales
        )


class Linear(Projection):
    """x @ kernel + bias, with float32 parameters named and shaped as in `nnx.Linear`.

    It computes in `dtype`, or by default in the dtype of its input. If it stands for several `parts` of one size, such
    as gates and values, its kernel is [in_features, parts, out_features / parts].

    The initialisers may carry partitioning metadata, as may `kernel_metadata` and `bias_metadata`. The kernel's names
    its inputs and its outputs, however many parts it has.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: str | Recipe = "bf16",
        backend: str = "auto",
        use_bias: bool = False,
        parts: int = 1,
        dtype: DTypeLike | None = None,
        kernel_init: nnx.Initializer = DEFAULT_INIT,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        kernel_metadata: Mapping[str, Any] = NO_METADATA,
        bias_metadata: Mapping[str, Any] = NO_METADATA,
        rngs: nnx.Rngs,
    ) -> None:
        key = rngs.params()
        super().__init__(
            Initial.of(kernel_init, key, (in_features, out_features), kernel_metadata), parts, recipe, backend
        )
        self.dtype = dtype
        # The bias draws no key of its own, so that having one changes no other parameter.
        bias = Initial.of(bias_init, jax.random.fold_in(key, 1), (out_features,), bias_metadata) if use_bias else None
        self.bias = nnx.data(None) if bias is None else bias.parameter()

    def __call__(self, x: Input, key: jax.Array | None = None, *, out_sharding: OutSharding = None) -> jax.Array:
        """`key` and `out_sharding` are as in `nybble.matmul`."""
        y, _ = self.multiply(x, key, out_sharding=out_sharding)
        if self.adapter is not None and not self.fuses_adapter(x):
            y += self.adapter(jnp.asarray(as_branch(x).value, y.dtype))
        if self.bias is not None and not self.fuses_bias(x):
            y += self._own_bias().astype(y.dtype)
        return checkpoint_name(y, OUTPUT_NAME)

    def operations(self) -> Iterable[Operation]:
        inputs, *outputs = self.kernel.shape
        is_plain = type(self) is Linear and self.bias is None and (self.adapter is None or suits_adapter(self.recipe))
        # Parts are gates and values, of which the backward pass keeps the SwiGLU derivatives or else both.
        saved = 0 if len(outputs) == 1 else 1 if self.recipe.narrow_slopes and is_plain else None
        return [Matmul(inputs, math.prod(outputs), self.recipe, self.split, saved, self.stored_bits, self.adapter_rank)]

    @property
    def structure(self) -> Structure:
        return DENSE

    def fuses_adapter(self, x: Input) -> bool:
        """Whether the layer has an adapter that `multiply` includes, for this input."""
        x = jnp.asarray(as_branch(x).value, self.dtype)
        if self.adapter is None or type(self) is not Linear or is_sharded(x, self.adapter.a[...]):
            return False
        return can_fuse_adapter(self.passes(x.dtype))

    def fuses_bias(self, x: Input) -> bool:
        """Whether the layer has a bias that `multiply` includes, for this input. cuBLAS adds that of a plain matmul."""
        if self.bias is None or type(self) is not Linear:
            return False
        x = jnp.asarray(as_branch(x).value, self.dtype)
        is_local = x.size > 0 and is_on_one_device(x, self.kernel[...], self.bias[...])
        return bool(self.active_recipe.matmuls) and is_local and self.passes(x.dtype).adds_bias

    def _own_bias(self) -> jax.Array:
        assert self.bias is not None
        by_part = self.bias[...].reshape(*self.kernel.shape[1:-1], -1)
        return self.split.outputs.local_slice(by_part, by_part.ndim - 1).ravel()

    def multiply(
        self, x: Input, key: jax.Array | None, structure: Structure | None = None, out_sharding: OutSharding = None
    ) -> tuple[jax.Array, Any]:
        """Returns the result without an unfused bias or adapter, and whatever else the structure gives."""
        value, source = as_branch(x)
        x, structure = jnp.asarray(value, self.dtype), structure or self.structure
        if self.adapter is not None and self.fuses_adapter(x):
            structure = dataclasses.replace(structure, adapter=LowRank(*self.adapter.factors(x.dtype)))
        if self.fuses_bias(x):
            structure = dataclasses.replace(structure, bias=self._own_bias().astype(jnp.float32))
        source = source if source is not None and source.dtype == x.dtype else None
        options = MatmulOptions(
            self.active_recipe, self.backend, self.split, structure, self.probe_number, amax=self.static_scales
        )
        self.report_input(x)
        if self.kernel.ndim > 2 and type(self).matrix is Linear.matrix and is_sharded(x, self.kernel[...]):
            return _multiply_parts(x, self.kernel[...], options, key, out_sharding), None
        master: jax.Array | Deferred | None = self.matrix(self.kernel.dtype) if self.structure is DENSE else None
        if isinstance(self.kernel, PackedKernel):
            master = self.kernel.for_quantizer(x.dtype) or master
        options = options._replace(out_sharding=out_sharding)
        return split_matmul(x, self.matrix(x.dtype), options, key, MatmulSources(source, master, self.prequantized))

    def choose_backend(self, dtype: DTypeLike, device: Device) -> Backend:
        return DENSE.choose_backend(self.active_recipe, dtype, device, self.backend)

    def passes(self, dtype: DTypeLike) -> Quantization:
        return LinearPasses(self.active_recipe, self.choose_backend(dtype, devices.current()).name)


def _multiply_parts(
    x: jax.Array, kernel: jax.Array, options: MatmulOptions, key: jax.Array | None, out_sharding: OutSharding
) -> jax.Array:
    """Keeps the parts of a sharded kernel apart, so that a device can multiply by its own shard of each."""
    check_operands("matmul", x, kernel, (len(kernel), math.prod(kernel.shape[1:])))
    dimensions = Dimensions((), x.shape[:-1], kernel.shape[:1], kernel.shape[1:])
    y, _ = general_matmul(x, kernel.astype(x.dtype), dimensions, options, key, MatmulSources(master=kernel))
    y = _joined(y, x.ndim - 1)
    return reshard(y, result_spec(out_sharding, [*spec_of(y)]))


def _joined(x: jax.Array, first: int) -> jax.Array:
    """Flattens the dimensions from `first` on. On explicit axes, JAX needs all but the first of them whole for that."""
    return jax.lax.collapse(reshard(x, jax.P(*spec_of(x)[: first + 1])), first)


def is_plain_linear(layer: nnx.Module) -> bool:
    """Whether calling the layer does nothing but multiply, so that a fused operation may stand in for the call."""
    return type(layer) is Linear and layer.bias is None and layer.adapter is None


def linear_layers(model: nnx.Module) -> dict[str, Projection]:
    return layers_of(model, Projection)  # type: ignore[type-abstract]


def override_recipes(model: nnx.Module, overrides: Mapping[str, str | Recipe]) -> None:
    layers = linear_layers(model)
    for path, recipe in match_overrides(list(layers), overrides).items():
        layers[path].recipe = recipe


def add_static_scales(model: nnx.Module, everywhere: bool = False) -> None:
    """Gives static scales, yet to be calibrated, to the layers whose recipe has them, or to all linear layers.

    A head gets none, since it is served unquantised. Nor does a stack of layers that `nnx.vmap` has made.
    """
    for layer in linear_layers(model).values():
        can_hold = not layer.pads_outputs and layer.kernel.ndim == layer.built_ndim
        if can_hold and layer.amax is None and (everywhere or get_recipe(layer.recipe).static_scales):
            layer.amax = nnx.data(StaticScales(layer.kernel.shape[: layer.is_stacked]))


def quantize_weights(model: nnx.Module, dtype: DTypeLike, key: jax.Array) -> None:
    """Quantises every kernel now, for several calls to share. Use it on a copy that is dropped before the update."""

    @jax.jit  # So that like layers are traced once.
    def quantize(layer: Projection, index: int) -> QuantizedShards:
        return layer.quantize(dtype, jax.random.fold_in(key, index))

    for index, layer in enumerate(linear_layers(model).values()):
        # Each call draws its own fresh signs. A kernel is stored in 4 bits to save memory, which operands would undo.
        if layer.recipe.matmuls and not layer.recipe.has_fresh_signs and layer.stored_bits != 4:
            layer.quantized = QuantizedWeight(quantize(layer, index))


def subkey(key: jax.Array | None, index: jax.Array | int) -> jax.Array | None:
    """Derives the random key for one of a module's sublayers."""
    return None if key is None else jax.random.fold_in(key, index)
