"""A frozen kernel that is kept as codes and scales, in place of a parameter."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from nybble.framework import floats
from nybble.framework.encoding import encode
from nybble.framework.formats import Format, Scaling
from nybble.framework.qtensor import QTensor, pack
from nybble.framework.recipes import Recipe
from nybble.layers.layer import Layer
from nybble.pallas_kernels.quantize import stored
from nybble.pallas_kernels.quantize.stored import Stored
from nybble.parallel.axis import NO_AXIS, Axis


def storage_format(recipe: Recipe) -> Format | None:
    """Returns the format in which the recipe's forward pass takes a weight, if a weight can be stored in it.

    That needs a second quantisation to give the same codes as the first, which a rotation, noise or clipping prevents.
    """
    if recipe.fprop is None:
        return None
    weight, format = recipe.fprop[1], recipe.fprop[1].format
    rounds_anew = recipe.basis or weight.rotation or weight.stochastic or format.scaling is Scaling.E8M0_DEVIATION
    is_storable = format.is_quantized and not (format.per_row or format.gain != 1 or format.correction)
    return format if is_storable and not rounds_anew else None


@functools.partial(jax.jit, static_argnames=("format", "dtype"))
def encode_matrix(
    kernel: jax.Array, format: Format, dtype: DTypeLike, amax: jax.Array | None = None
) -> dict[str, jax.Array]:
    """Returns the arrays of a `PackedKernel`, by attribute, for a dense kernel or for one expert's.

    The values are first rounded to `dtype`, as those of a kernel that is trained are. `amax` is the layer's static
    scale for its weight, if it has one, and then takes the place of the largest magnitude.
    """
    rows = floats.as_stored(jax.lax.collapse(kernel, 1).astype(dtype)).T
    encoded = encode(rows, format, largest=amax if format.is_two_level else None)
    codes, scales = pack(encoded, format)
    if scales is not None and format.is_microscaled:
        scales = scales.view(jnp.uint8)  # Checkpoints cannot hold E8M0, and it has no zero to pad with.
    blocks = {"codes": codes, "scales": scales}
    arrays = {name: each.T.reshape(-1, *kernel.shape[1:]) for name, each in blocks.items() if each is not None}
    return arrays | ({} if encoded.tensor_scale is None else {"tensor_scale": encoded.tensor_scale})


class PackedKernel(Layer):
    """Reads as the parameter that it replaces: `kernel[...]` gives the values, or on a mesh this device's shard.

    Its arrays have the kernel's own dimensions, with fewer entries along the inputs. So they do not depend on the
    backend or on the mesh, and they are sharded as the kernel would be.
    """

    def __init__(self, values: jax.Array, format: Format, dtype: DTypeLike, is_stacked: bool) -> None:
        self.shape, self.ndim, self.dtype = values.shape, values.ndim, jnp.dtype(dtype)
        self.format, self.is_stacked = format, is_stacked
        self.sides: tuple[Axis, ...] = (NO_AXIS,) * values.ndim
        """The mesh axis that splits each dimension of the kernel."""
        encode = functools.partial(encode_matrix, format=format, dtype=self.dtype)
        encoded = jax.lax.map(encode, values) if is_stacked else encode(values)
        arrays = {name: nnx.Param(array, frozen=True) for name, array in encoded.items()}
        self.codes = arrays["codes"]
        self.scales, self.tensor_scale = nnx.data(arrays.get("scales")), nnx.data(arrays.get("tensor_scale"))
        self.lengths = tuple((name, arrays[name].shape[is_stacked]) for name in ("codes", "scales") if name in arrays)
        """How many entries the whole of each array has along the inputs."""

    def __getitem__(self, index: object) -> jax.Array:
        return self.values().astype(self.dtype)[index]

    def values(self) -> jax.Array:
        """Returns this device's shard of the kernel, in float32."""
        k, sharded = int(self.is_stacked), self.sharded_variables()
        axis, length = self.sides[k], self.shape[k]
        has_whole_blocks = length % (axis.size * (self.format.block or 2)) == 0

        def along_inputs(name: str) -> jax.Array:
            array = getattr(self, name)[...]
            return jnp.moveaxis(array if has_whole_blocks else sharded[name][k].gather(array, k), k, -1)

        scales = None if self.scales is None else along_inputs("scales")
        if scales is not None and self.format.is_microscaled:
            scales = scales.view(jnp.float8_e8m0fnu)
        tensor_scale = None if self.tensor_scale is None else self.tensor_scale[...]
        length //= axis.size if has_whole_blocks else 1
        values = QTensor(along_inputs("codes"), scales, tensor_scale, self.format, k - self.ndim, length).dequantize()
        return values if has_whole_blocks else axis.local_slice(values, k)

    def for_quantizer(self, dtype: DTypeLike) -> Stored | None:
        """Returns this device's shard of a dense kernel in a form that the quantiser decodes itself, if it can."""
        if self.format != stored.FORMAT or self.is_stacked or not self.dtype == dtype == Stored.dtype:
            return None
        if self.scales is None or self.shape[0] % (self.sides[0].size * stored.BLOCK):
            return None
        scales = floats.from_exponent_field(self.scales[...].astype(jnp.int32)).astype(dtype)
        return Stored(jax.lax.collapse(self.codes[...], 1), jax.lax.collapse(scales, 1))

    def sharded_variables(self) -> dict[str, tuple[Axis, ...]]:
        k = int(self.is_stacked)
        whole_inputs = (*self.sides[:k], NO_AXIS, *self.sides[k + 1 :])
        arrays = {name: whole_inputs if length % self.sides[k].size else self.sides for name, length in self.lengths}
        return arrays | {"tensor_scale": self.sides[:k]}
