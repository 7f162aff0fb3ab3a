"""When a linear layer's GEMM can do the work that follows it in a block, such as adding to the residual stream."""

import math

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from nybble.framework.straight_through import working_dtype
from nybble.layers.linear import Linear
from nybble.layers.norm import Branch, Input, Stream, as_branch
from nybble.layers.remat import keeps_matmul_outputs
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.gemm.kernel import can_pair_columns
from nybble.pallas_kernels.linear.backends import allows_kernels
from nybble.pallas_kernels.linear.dense import Quantization
from nybble.pallas_kernels.mosaic import ALIGNMENT, HALF_TILE
from nybble.parallel.matmul.epilogues import WithResidual
from nybble.parallel.matmul.passes import OUTPUT_NAME
from nybble.parallel.regions import is_on_one_device


def can_extend_epilogue(layer: Linear, x: Input, *others: jax.Array, multiple: int = ALIGNMENT) -> bool:
    """Whether all of the layer's result for `x` leaves one of our GEMM kernels, with no padding and no more work.

    The epilogue will also read the `others`, and needs the outputs to be a `multiple`.
    """
    if not (_ends_in_gemm(layer, x, *others) and layer.kernel.ndim == 2 and layer.active_recipe.matmuls):
        return False
    value = as_branch(x).value
    tokens, outputs = math.prod(value.shape[:-1]), layer.split.shape(layer.kernel)[1]  # type: ignore[arg-type]
    fits = tokens % ALIGNMENT == outputs % multiple == 0
    return fits and value.dtype.itemsize == 2 and _runs_our_kernels(layer.passes(value.dtype))


def can_apply_activation(layer: Linear, x: Input) -> bool:
    """Whether the layer's GEMM can write the activation of its gates and values, beside them.

    An unquantised layer does so only in a block, which gives it a `Branch`. By itself it has derivatives of any order.
    """
    if not _ends_in_gemm(layer, x) or keeps_matmul_outputs():
        return False
    value = as_branch(x).value
    if layer.active_recipe.matmuls:
        return not layer.passes(value.dtype).is_portable
    # The kernel needs a transposed copy of the weight, which costs more than it saves if there are few tokens.
    pays = math.prod(value.shape[:-1]) * layer.split.outputs.size >= 2 * value.shape[-1]
    fits = can_pair_columns(math.prod(layer.kernel.shape[1:]))
    return isinstance(x, Branch) and pays and fits and can_replace_cublas(layer, value)


def can_replace_cublas(layer: Linear, x: jax.Array) -> bool:
    """Whether our GEMM may multiply an unquantised layer, for the sake of an epilogue."""
    return devices.current().is_hopper and allows_kernels(layer.backend) and x.dtype.itemsize == 2


def _ends_in_gemm(layer: Linear, x: Input, *others: jax.Array) -> bool:
    """Whether the layer's result for `x` is that of one GEMM on one device, in the dtype of `x`."""
    if type(layer) is not Linear or layer.split.inputs:
        return False
    adds_all = (layer.bias is None or layer.fuses_bias(x)) and (layer.adapter is None or layer.fuses_adapter(x))
    value = as_branch(x).value
    keeps_dtype = layer.dtype in (None, value.dtype) and working_dtype(value.dtype, layer.active_recipe) == value.dtype
    return adds_all and keeps_dtype and value.size > 0 and is_on_one_device(value, layer.kernel[...], *others)


def _runs_our_kernels(passes: Quantization) -> bool:
    return passes.backend.startswith(("hopper", "blackwell"))


def add_projection(
    residual: jax.Array | None, layer: nnx.Module, x: Input, key: jax.Array | None, *, follows_attention: bool = False
) -> Stream:
    """Returns layer(x, key), added to the residual stream if that is given."""
    others = [] if residual is None else [residual]
    is_alike = all(each.dtype == as_branch(x).value.dtype for each in others)
    if not (is_alike and isinstance(layer, Linear) and can_extend_epilogue(layer, x, *others, multiple=HALF_TILE)):
        y = layer(x, key)  # type: ignore[operator]
        return Stream(y if residual is None else residual + y)
    total, squares = layer.multiply(x, key, WithResidual(jax.lax.stop_gradient(residual), follows_attention))
    total, squares = checkpoint_name((total, squares[..., 0]), OUTPUT_NAME)
    return Stream(total if residual is None else _including(total, residual), jax.lax.stop_gradient(squares))


@jax.custom_jvp
def _including(total: jax.Array, term: jax.Array) -> jax.Array:
    """Returns a total that was computed from `term` as if that were a constant, with the gradient of the sum."""
    return total


_including.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))
