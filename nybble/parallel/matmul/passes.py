"""One device's part of a linear layer's forward and backward passes, with the collectives that its `Split` needs.

Tensor parallelism always comes with sequence parallelism: x is [batch, seq, K], and between the matmuls each device
holds a slice of seq. Tokens are all-gathered once quantised: x for the forward pass and again for the weight's
gradient, and dy for both gradients.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from nybble.framework.activations import GatedDerivatives
from nybble.framework.padding import as_matrix
from nybble.framework.types import PyTree
from nybble.pallas_kernels.gemm import gemm_with_chain_rule
from nybble.pallas_kernels.linear.dense import LinearPasses, Role
from nybble.pallas_kernels.linear.low_rank import LowRank, for_wgrad
from nybble.pallas_kernels.mosaic import vary_like
from nybble.pallas_kernels.operand import Operand
from nybble.pallas_kernels.quantize.deferred import Chained, Deferred, Normalized
from nybble.pallas_kernels.quantize.job import Shard
from nybble.pallas_kernels.seeds import Seeds
from nybble.parallel.axis import Axis
from nybble.parallel.matmul.quantized_shards import OperandShard, QuantizedShards, quantize_shards, rows_of
from nybble.parallel.matmul.structure import Structure
from nybble.parallel.matmul.weights import Split

OUTPUT_NAME = "linear_output"
"""The name by which `jax.checkpoint` policies know a linear layer's output."""
OPERANDS_NAME = "linear_operands"
"""Their name for what its backward pass reads of the activations: wgrad's quantised input, and 8-bit derivatives."""
PIECE_COLUMNS = 2048
"""A narrower piece of a matmul would leave multiprocessors idle."""
_MOST_PIECES = 4
_WIDE = 4096
"""From this width on, reading a layer's input once more is negligible beside a block's matmuls."""


type Result = tuple[jax.Array, jax.Array | None]
"""The result of a matmul, and its activation if the GEMM's epilogue computed one."""


class Sources(NamedTuple):
    """What the forward pass may read in place of its arguments."""

    x: Deferred | None
    w: Deferred | None
    prequantized: QuantizedShards | None


class Saved(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    x: OperandShard
    w: OperandShard
    derivatives: GatedDerivatives | None
    narrow: jax.Array | None
    """x @ a, if the structure has an adapter."""
    structure: Structure
    seeds: Seeds


@dataclasses.dataclass(frozen=True)
class Call:
    """The static description of one matmul."""

    passes: LinearPasses
    split: Split
    shape: tuple[int, int]
    x_dtype: DTypeLike
    w_dtype: DTypeLike

    def quantize(
        self,
        x: jax.Array | Deferred,
        role: Role,
        seeds: Seeds,
        wanted: tuple[bool, bool],
        features: Axis,
        gather_axis: Axis,
    ) -> QuantizedShards:
        passes = self.passes.of(Shard(self.split.tokens.names, features.names))
        return quantize_shards(passes, x, role, seeds, wanted, gather_axis, layer=self.shape)

    def narrow_matmul(self, x: Operand, factor: Operand) -> jax.Array:
        """Multiplies by one of an adapter's factors."""
        return self.passes.multiply(x, factor, (x.rows, factor.rows), self.x_dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply(call: Call, x: jax.Array, w: jax.Array, structure: Structure, sources: Sources, seeds: Seeds) -> Result:
    return forward(call, x, w, structure, sources, seeds, for_backward=False)[0]


def forward(
    call: Call,
    x: jax.Array,
    w: jax.Array,
    structure: Structure,
    sources: Sources,
    seeds: Seeds,
    for_backward: bool = True,
) -> tuple[Result, Saved]:
    split, dtype, tokens = (
        call.split,
        jnp.result_type(call.x_dtype, call.w_dtype),
        gathered_shape(x, call.split.gathers_tokens),
    )
    weight = sources.w or w
    w_backward, w_forward = sources.prequantized or structure.quantize_weight(
        call.passes, weight, split, seeds, for_backward
    )
    by_token, by_feature = _quantize_input(call, sources.x or x, structure, seeds, for_backward)
    left, right = by_token.gather_beside_own(), w_forward.gather()
    if structure.adapter:
        left, right = structure.adapter.in_fprop(call.passes, call.narrow_matmul, left, right)
    if structure.bias is not None:  # Of the devices whose partial sums are added up, only the first adds it.
        right = right.with_bias(jnp.where(split.inputs.index() == 0, structure.bias, 0))

    def fprop(w: Operand, columns: int) -> PyTree:
        *found, derivatives = structure.fprop(call.passes, left, w, (math.prod(tokens), columns), dtype)
        y, activation = jax.tree.map(lambda each: vary_like(each.reshape(*tokens, each.shape[1]), x), found)
        return split.scatters_tokens.reduce_scatter(y, -2), activation, derivatives

    if (pieces := _pieces(call, structure, right)) > 1:
        width = call.shape[1] // pieces
        parts = [fprop(rows_of(right, index * width, (index + 1) * width), width)[0] for index in range(pieces)]
        y, activation, derivatives = jnp.concatenate(parts, -1), None, None
    else:
        y, activation, derivatives = fprop(right, call.shape[1])
    derivatives, narrow = checkpoint_name((derivatives, left.low_rank), OUTPUT_NAME)
    by_feature, derivatives, narrow = checkpoint_name((by_feature, derivatives, narrow), OPERANDS_NAME)
    return (y, activation), Saved(by_feature, w_backward, derivatives, narrow, structure.for_backward(), seeds)


def _quantize_input(
    call: Call, x: jax.Array | Deferred, structure: Structure, seeds: Seeds, for_backward: bool
) -> QuantizedShards:
    """Returns x as the operands of fprop and of wgrad.

    If x is wide, and its norm or attention keeps it anyway, each takes a kernel of its own. XLA then leaves the second
    until the backward pass, which saves memory. On a mesh it orders kernels to hide collectives, and may not.
    """

    def quantize(wanted: tuple[bool, bool]) -> QuantizedShards:
        return call.quantize(x, Role.INPUT, seeds, wanted, call.split.inputs, call.split.gathers_tokens)

    is_kept = isinstance(x, Normalized) or structure.input_is_kept
    pays = is_kept and min(call.shape) >= _WIDE and not call.split.tokens
    if for_backward and pays and call.passes.reads_once(Role.INPUT, seeds):
        return quantize((True, False))[0], quantize((False, True))[1]
    return quantize((True, for_backward))


def _pieces(call: Call, structure: Structure, w: Operand) -> int:
    """Into how many runs of columns to cut a row-parallel matmul, so that each one's reduce-scatter overlaps the next.

    The backward pass needs no such cuts, since its collectives overlap wgrad.
    """
    if not call.split.scatters_tokens or type(structure) is not Structure or w.block_scales is not None:
        return 1
    return math.gcd(call.shape[1] // PIECE_COLUMNS, _MOST_PIECES) if call.shape[1] % PIECE_COLUMNS == 0 else 1


def quantize_gradient(call: Call, saved: Saved, dy: jax.Array) -> QuantizedShards:
    """Returns the gradient of the matmul's result, as the operands of dgrad and of wgrad."""

    def quantize(dy: jax.Array | Chained, wanted: tuple[bool, bool]) -> QuantizedShards:
        return call.quantize(dy, Role.GRADIENT, saved.seeds, wanted, call.split.outputs, call.split.scatters_tokens)

    if saved.derivatives is not None:
        return quantize(Chained(as_matrix(dy), saved.derivatives), (True, True))
    if (sample := saved.structure.gradient_for_wgrad(dy, call.split, saved.seeds.seed)) is dy:
        return quantize(dy, (True, True))
    return quantize(dy, (True, False))[0], quantize(sample, (False, True))[1]


def backward(
    call: Call, saved: Saved, dy: QuantizedShards, tokens: tuple[int, ...]
) -> tuple[jax.Array | None, jax.Array, Structure | None]:
    """Returns the gradients of x, w and the structure, given the result's quantised one with leading axes `tokens`."""
    left, right = dgrad_operands(call, saved, dy[0])
    if (activated := saved.structure.activated) is not None:
        activated = gemm_with_chain_rule(left, right, activated, in_kernel=call.passes.in_kernel)
        dw, dstructure = wgrad(call, saved, dy[1], left.low_rank)
        return None, dw, dataclasses.replace(dstructure or saved.structure, activated=activated)
    dx = saved.structure.dgrad(call.passes, left, right, (math.prod(tokens), call.shape[0]), call.x_dtype)
    of_weights = wgrad(call, saved, dy[1], left.low_rank)
    return call.split.gathers_tokens.reduce_scatter(dx.reshape(*tokens, call.shape[0]), -2), *of_weights


def dgrad_operands(call: Call, saved: Saved, dy: OperandShard) -> tuple[Operand, Operand]:
    operands, adapter = (dy.gather(), saved.w.gather_again()), saved.structure.adapter
    return adapter.in_dgrad(call.passes, call.narrow_matmul, *operands) if adapter else operands


def wgrad(call: Call, saved: Saved, dy: OperandShard, dnarrow: jax.Array | None) -> tuple[jax.Array, Structure | None]:
    """Returns the gradient of w, and that of a structure with an adapter, for which `dnarrow` is dy @ b.T."""
    split, passes, structure = call.split, call.passes, saved.structure
    x, gradient = saved.x.gather_again(), dy.gather()
    dw = structure.wgrad(passes, x, gradient, call.shape, split.partial_dtype(call.w_dtype, passes.recipe))
    dw = split.reduce(dw, call.w_dtype)
    if (adapter := structure.adapter) is None:
        return dw, None
    assert saved.narrow is not None and dnarrow is not None
    (k, n), rank = call.shape, len(adapter.b)
    # Partial sums are added up before they are quantised, so that the mesh does not change how they round. Each device
    # of that axis then computes the whole gradient, of which it returns its share.
    narrow = for_wgrad(passes, split.inputs.sum(saved.narrow), Role.INPUT)
    of_narrow = for_wgrad(passes, split.outputs.sum(dnarrow), Role.GRADIENT)
    da = passes.multiply(x, of_narrow, (k, rank), adapter.a.dtype) / split.outputs.size
    db = passes.multiply(narrow, gradient, (rank, n), adapter.b.dtype) / split.inputs.size
    return dw, dataclasses.replace(structure, adapter=LowRank(da, db))


def _backward(call: Call, saved: Saved, cotangents: Result) -> PyTree:
    dy, _ = cotangents
    tokens = gathered_shape(dy, call.split.scatters_tokens)
    dx, dw, dstructure = backward(call, saved, quantize_gradient(call, saved, dy), tokens)
    if saved.structure.bias is not None:
        dstructure = dataclasses.replace(dstructure or saved.structure, bias=jnp.sum(as_matrix(dy), 0, jnp.float32))
    return *jax.tree.map(lambda each: vary_like(each, dy), (dx, dw, dstructure)), None, None


multiply.defvjp(forward, _backward)


def gathered_shape(x: jax.Array, axis: Axis) -> tuple[int, ...]:
    """Returns the leading axes of `x` once its tokens have been all-gathered over `axis`."""
    return (*x.shape[:-2], x.shape[-2] * axis.size) if axis else x.shape[:-1]
