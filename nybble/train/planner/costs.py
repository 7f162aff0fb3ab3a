"""What a block, or the embedding and the head, cost one device of a mesh. The layers say what they do."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx

from nybble.framework.folding import SHARED_SCALE_ROWS
from nybble.framework.formats import Format
from nybble.framework.padding import round_up
from nybble.framework.recipes import Recipe, get_recipe
from nybble.framework.straight_through import clipping_format
from nybble.layers import Transformer
from nybble.layers.cost import operations
from nybble.layers.distributed.sharding import shard
from nybble.layers.operations import DeltaRule, ExpertMatmul, Matmul, Operation, Routing, SoftmaxAttention, Work
from nybble.layers.variables import is_trained
from nybble.pallas_kernels.delta_rule import choose_backend
from nybble.pallas_kernels.delta_rule.chunked import CHUNK
from nybble.pallas_kernels.devices import Device
from nybble.pallas_kernels.linear import backends
from nybble.pallas_kernels.linear.low_rank import suits_adapter
from nybble.pallas_kernels.mosaic.durations import LAUNCH_SECONDS
from nybble.pallas_kernels.operand import Storage
from nybble.parallel.axis import Axis
from nybble.parallel.experts.all_to_all import HEADROOM
from nybble.parallel.matmul.weights import Split
from nybble.parallel.mesh import Axes
from nybble.train.config import Config
from nybble.train.errors import UserError
from nybble.train.schedule.cluster import Cluster, Link

_ELEMENTWISE_PASSES = 1, 2
"""How often norms, activations and sums read or write a matmul's inputs and outputs, forward and backward."""
_EXCHANGE_PASSES = 0.5, 2
"""The further passes over an expert's inputs and outputs when tokens travel, to pack, clear and decode buffers."""
_PACKING_PASSES = {4: 16, 8: 4}
"""The passes over an activation's shard with which XLA, for want of a kernel, packs it to be gathered, by its bits."""
_PORTABLE_PASSES = 4
"""The passes that XLA's quantiser makes over a tensor beyond those of our own, with the fusions that it lacks."""
_SMALL_KERNEL_SECONDS = 15 * LAUNCH_SECONDS
"""For the small kernels around each pass of a matmul whose tokens travel."""
_EXPOSED_BY_TENSOR, _EXPOSED_BY_EXPERTS = (0.6, 0.3), (0.8, 0.2)
"""The share of the activations' traffic that the next kernel has to wait for, forward and backward."""
_DELTA_RULE_EFFICIENCY, _EXPOSED_BY_A_CHUNK = 0.8, 0.6e-6
"""The share of the bandwidth that Gated DeltaNet's kernels reach, and the seconds that each turn of a loop over chunks
adds to that. Both are fitted to a layer of Qwen3-Next on an H200."""
# These three are what XLA compiles a Gated DeltaNet to where the kernels cannot run it, with heads of 128.
_DELTA_RULE_PASSES = (82, 8), (206, 22)
"""Forward and backward, the rule's traffic in passes over the values, and that of the convolution and the gated norm
in passes over the rule's inputs."""
_DELTA_RULE_SCRATCH = 22
"""Its temporaries, as a multiple of the values."""
_KERNELS_A_CHUNK = 7
"""The kernels in one turn of its loop."""


class Pass(NamedTuple):
    """The seconds of one pass, in parts that add up field by field."""

    compute: float = 0
    """For each token that a device holds between matmuls, as are the next three."""
    too_early: float = 0
    """The part of `compute` that cannot overlap a reduce-scatter: that of the experts, and any that is repeated."""
    sent: float = 0
    """The activations' traffic."""
    exposed: float = 0
    """The part of `sent` that nothing overlaps."""
    overhead: float = 0
    """For each microbatch, as are the next two. It is for starting collectives, and for rearranging what they send."""
    weights: float = 0
    """FSDP's traffic."""
    reducing: float = 0
    """The part of `weights` that scatters the gradients."""

    @property
    def repeated(self) -> "Pass":
        return self._replace(too_early=self.compute)

    def __add__(self, other: "Pass") -> "Pass":  # type: ignore[override]
        return Pass(*map(operator.add, self, other))


class Cost(NamedTuple):
    """The parts of a model add up, field by field."""

    forward: Pass = Pass()
    backward: Pass = Pass()
    """With all that the remat policy has it compute again."""
    once: float = 0
    """Seconds a step to prepare the weights, and to sum their gradients over replicas."""
    saved: float = 0
    """Bytes a token that the backward pass needs."""
    kept: float = 0
    """Bytes a token that the remat policy keeps of those."""
    scratch: float = 0
    """Bytes a token that come and go within the backward pass."""
    stored: float = 0
    """The parameters that a device stores."""
    operands: float = 0
    """Bytes of those parameters once quantised, in one orientation."""
    gathered: float = 0
    """Bytes of the quantised weights once FSDP has gathered them."""
    unreduced: float = 0
    """Bytes of their gradients before those are scattered."""
    frozen: float = 0
    """Bytes of the frozen weights that a device stores. They are not among the `stored` parameters."""
    unpacked: float = 0
    """Bytes of the operands of 4-bit frozen weights, which are made anew for each pass unless remat is `none`."""

    def __add__(self, other: "Cost") -> "Cost":  # type: ignore[override]
        return Cost(*map(operator.add, self, other))


@dataclasses.dataclass(frozen=True)
class Costs:
    config: Config
    cluster: Cluster
    axes: Axes
    _links: dict[Axis, Link] = dataclasses.field(default_factory=dict)

    @property
    def itemsize(self) -> int:
        return 4 if self.config.model.dtype == "float32" else 2

    def link(self, axis: Axis) -> Link:
        return self._links.get(axis) or self._links.setdefault(axis, self.cluster.link(self.axes, axis))

    def work_of(self, module: nnx.Module) -> list[Operation]:
        shard(module := nnx.clone(module), self.axes)
        return list(operations(module, self.axes))

    def of_block(self, work: Sequence[Operation], remat: str) -> Cost:
        """A block's last matmul is never computed again, since no gradient needs its result."""
        hidden = {each.outputs // 2 for each in work if isinstance(each, Matmul) and each.saved_bytes_per_output != 0}
        costs = (self._of(each, remat, isinstance(each, Matmul) and each.inputs in hidden) for each in work)
        total = sum(costs, Cost())
        inputs = self.itemsize * self.config.model.width
        return total._replace(kept=total.saved if remat == "none" else inputs + total.kept)

    def of_ends(self, without_blocks: Transformer) -> Cost:
        """Costs the embedding and the head. The head's weight is gathered, and its gradient scattered, once a step."""
        cost, logits = self.of_block(self.work_of(without_blocks), "none"), self.itemsize * without_blocks.vocab_size
        cost = cost._replace(
            forward=cost.forward._replace(weights=0),
            backward=cost.backward._replace(weights=0, reducing=0),
            once=cost.once + cost.backward.weights,
            saved=logits,
        )
        bits = None if is_trained((), without_blocks.embedding) else 8 * self.itemsize
        vocab_size, width = without_blocks.embedding.shape
        lookup = Matmul(width, vocab_size, get_recipe("bf16"), Split.by_columns(self.axes), 0, bits)
        table = self._weights(lookup, 1)
        own = Cost(stored=table.stored, once=table.once, frozen=table.frozen)
        return cost if without_blocks.head is None else cost + own

    def _of(self, operation: Operation, remat: str, is_last: bool) -> Cost:
        match operation:
            case Matmul():
                return self._dense(operation, remat, is_last)
            case ExpertMatmul():
                return self._experts(operation, remat)
            case SoftmaxAttention():
                return self._attention(operation, remat)
            case DeltaRule():
                return self._delta_rule(operation, remat)
            case Routing(width, experts):
                # A loop keeps more than XLA would choose to.
                saved = self.itemsize * width + (20 if self.config.model.scan or self.axes.pipeline else 16) * experts
                return Cost(saved=saved, kept=4 * experts * _keeps_outputs(remat), stored=width * experts)
            case Work(flops, saved):
                seconds = flops / self.cluster.gpu.bf16
                return Cost(Pass(seconds), Pass((2 + (remat != "none")) * seconds), saved=saved * self.itemsize)

    def _experts(self, matmul: ExpertMatmul, remat: str) -> Cost:
        top_k, k, n, is_up = matmul.top_k, matmul.inputs, matmul.outputs, matmul.is_first
        recipe, split, link = matmul.recipe, matmul.split, self.link(self.axes.expert + self.axes.expert_tensor)
        gemm, around, back = self._gemm(matmul, top_k)
        one_pass = top_k * (k + n) * self.itemsize / self.cluster.gpu.bandwidth * (link.size > 1)
        there, back = gemm + around + _EXCHANGE_PASSES[0] * one_pass, back + _EXCHANGE_PASSES[1] * one_pass
        # Of the two matmuls, one takes tokens from the wire and the other puts them on it.
        rows, wire = (
            top_k * self.axes.expert_tensor.size * (k if is_up else n),
            self._wire_bytes(recipe) or self.itemsize,
        )
        sent = link.exchange(rows * (wire if is_up else self.itemsize))
        returned = link.exchange(rows * (wire + self.itemsize * is_up))
        weights = self._weights(matmul, matmul.experts // split.experts.size)
        overhead = (link.seconds("all-to-all", 0) + _SMALL_KERNEL_SECONDS) * (link.size > 1)
        if link.size > 1 and not split.storage and (self.config.model.scan or self.axes.pipeline):
            # XLA copies the weights out of the layers' stack, since the loop over later rounds reads them too.
            overhead += 2 * weights.operands / self.cluster.gpu.bandwidth
            weights = weights._replace(gathered=2 * weights.operands)
        forward = weights.forward + Pass(there, there, sent, _EXPOSED_BY_EXPERTS[0] * sent, overhead)
        # The rest of the backward pass's exchanges can hide only behind wgrad.
        exposed = max(_EXPOSED_BY_EXPERTS[1] * returned, returned - back / 2)
        backward = weights.backward + Pass(back, back, returned, exposed, overhead)
        if is_up and remat != "none" and not _keeps_outputs(remat):
            backward += forward.repeated
        room = self.itemsize * (HEADROOM if link.size > 1 else 1)
        return weights._replace(
            forward=forward,
            backward=backward,
            saved=room * top_k * n * is_up,
            kept=room * top_k * n * is_up * _keeps_outputs(remat),
            scratch=room * (rows + top_k * (n if is_up else k)) + self.itemsize * rows * (link.size > 1),
        )

    def _dense(self, matmul: Matmul, remat: str, is_last: bool) -> Cost:
        """Under a tensor axis, operands are gathered on one side of the matmul and sums scattered on the other."""
        k, n, recipe, split = matmul.inputs, matmul.outputs, matmul.recipe, matmul.split
        link, wire = self.link(split.inputs + split.outputs), self._wire_bytes(recipe) or self.itemsize
        side = k if split.outputs else n
        gathering, scattering = (link.gather(link.size * side * size) for size in (wire, self.itemsize))
        sent = gathering if split.outputs else scattering
        # Unquantised, dy is gathered once for both gradients.
        returned = scattering + gathering if split.outputs else gathering * (1 + bool(recipe.matmuls))
        returned += link.exchange(side * self.itemsize) * bool(recipe.matmuls)
        (gemm, around, back), weights = self._gemm(matmul, 1), self._weights(matmul, 1)
        if link.size > 1 and self._is_packed(recipe):  # Each of the two gathered operands is, and may be decoded.
            passes = _PACKING_PASSES[4 if wire < 1 else 8] + 1.3 * link.size * (self._operand_bytes(recipe) == 2)
            packing = passes * side * self.itemsize / self.cluster.gpu.bandwidth
            around, back = around + packing * bool(split.outputs), back + packing * (1 if split.outputs else 2)
        overhead = link.latency + _SMALL_KERNEL_SECONDS * (link.size > 1)
        forward = weights.forward + Pass(gemm + around, 0, sent, _EXPOSED_BY_TENSOR[0] * sent, overhead)
        backward = weights.backward + Pass(back, 0, returned, _EXPOSED_BY_TENSOR[1] * returned, overhead)

        per_output = self.itemsize if matmul.saved_bytes_per_output is None else matmul.saved_bytes_per_output
        for_wgrad = 0 if matmul.frozen_bits else self._operand_bytes(recipe, 2) or self.itemsize
        for_adapter = (1 if suits_adapter(recipe) else self.itemsize) * bool(matmul.adapter_rank)
        operands = k * (for_wgrad + for_adapter) + n * per_output
        outputs = n * self.itemsize * (not is_last)
        keeps_operands = remat == "operands" and bool(recipe.matmuls)
        if remat != "none":
            has_what_it_needs = is_last or _keeps_outputs(remat) or (keeps_operands and per_output == 1)
            backward += (Pass(around * (not keeps_operands)) if has_what_it_needs else forward).repeated
        return weights._replace(
            forward=forward,
            backward=backward,
            saved=operands + k * self.itemsize * bool(clipping_format(recipe, 0)),
            kept=operands if keeps_operands else outputs * _keeps_outputs(remat),
            scratch=(n + k + (link.size - 1) * side) * self.itemsize / 2,
        )

    def _gemm(self, matmul: Matmul | ExpertMatmul, copies: int) -> tuple[float, float, float]:
        """Returns the seconds a token of the forward GEMM, of the other forward work, and of the backward pass."""
        k, n, recipe, is_grouped = matmul.inputs, matmul.outputs, matmul.recipe, isinstance(matmul, ExpertMatmul)
        gpu, operand = self.cluster.gpu, self._operand_bytes(recipe)
        fprop, dgrad, wgrad = (2 * copies * k * n / self._rate(recipe, index, is_grouped) for index in range(3))
        one_pass = copies * self.itemsize / gpu.bandwidth
        quantizing = copies * (self.itemsize + 2 * operand) / gpu.bandwidth if operand else 0
        forward, backward = (count * (k + n) * one_pass for count in _ELEMENTWISE_PASSES)
        of_x, _, of_dy = (quantizing + count * one_pass for count in self._extra_passes(recipe))
        # An adapter's matmuls are narrow, and take as long as reading the codes, or else as updating the activations.
        if matmul.adapter_rank and suits_adapter(recipe):
            one_read = copies / gpu.bandwidth
            forward, backward = forward + k * one_read, backward + (k + 2 * n) * one_read
        elif matmul.adapter_rank:
            forward, backward = forward + (k + 2 * n) * one_pass, backward + (3 * k + 2 * n) * one_pass
        return fprop, forward + k * of_x, dgrad + wgrad * (not matmul.frozen_bits) + backward + n * of_dy

    def _rate(self, recipe: Recipe, index: int, is_grouped: bool) -> float:
        """Returns the FLOP/s of fprop, dgrad or wgrad."""
        gpu, bits = self.cluster.gpu, int(8 * self._operand_bytes(recipe, index)) or 16
        if bits == 8 and (storage := self._storage(recipe, index)).k_block and not storage.is_folded:
            return gpu.blockwise_fp8
        return gpu.gemm_rate(bits, is_grouped)

    def _storage(self, recipe: Recipe, index: int = 0, for_transfer: bool = False) -> Storage:
        """How the left operand of fprop, dgrad or wgrad is held."""
        return _storage(recipe, self.cluster.gpu.device, self.config.precision.backend, index, for_transfer)

    def _operand_bytes(self, recipe: Recipe, index: int = 0) -> float:
        """Returns the bytes of an element as fprop, dgrad or wgrad reads it, or 0 if the recipe quantises nothing."""
        if not recipe.matmuls:
            return 0
        storage = self._storage(recipe, index)
        return 2 if storage.is_premultiplied else storage.format.element.bits / 8 if storage.has_short_blocks else 1

    def _is_packed(self, recipe: Recipe) -> bool:
        return bool(recipe.matmuls) and self._storage(recipe, for_transfer=True).is_packed

    def _wire_bytes(self, recipe: Recipe) -> float:
        if not self._is_packed(recipe):
            k_block = self._storage(recipe).k_block if recipe.matmuls else None
            return self._operand_bytes(recipe) + (4 / k_block if k_block else 0)
        format = self._storage(recipe).format
        return format.element.bits / 8 + 1 / (format.block or 1)

    def _extra_passes(self, recipe: Recipe) -> tuple[int, ...]:
        is_portable = bool(recipe.matmuls) and self._storage(recipe).portable
        return tuple(count + _PORTABLE_PASSES * is_portable for count in _passes_of(recipe))

    def _weights(self, matmul: Matmul | ExpertMatmul, matrices: int) -> Cost:
        recipe, split = matmul.recipe, matmul.split
        k, n, link = matmul.inputs // split.inputs.size, matmul.outputs // split.outputs.size, self.link(split.storage)
        used = matrices * k * n
        stored, operand = used / link.size, self._operand_bytes(recipe) or self.itemsize
        partial = jnp.dtype(split.partial_dtype(jnp.dtype(self.config.model.dtype), recipe)).itemsize
        # In one orientation the shards are exchanged for whole rows, in runs that can share their scales.
        rows = (n, k)[split.storage_side]
        padding = round_up(rows, link.size * SHARED_SCALE_ROWS) / rows if recipe.matmuls and split.storage else 1
        wire = used * (self._wire_bytes(recipe) or self.itemsize)
        sizes = (wire, wire * padding) if split.storage_side else (wire * padding, wire)
        # XLA transposes a stack of matrices around each collective.
        per_byte = 2 / self.cluster.gpu.bandwidth * (matrices > 1 and link.size > 1)
        # Each pass decodes 4-bit weights once they are gathered, and the devices agree on their tokens' tensor scales.
        overhead = (
            (operand * used + wire)
            / self.cluster.gpu.bandwidth
            * (link.size > 1 and self._is_packed(recipe) and operand == 2)
        )
        if any(each.format.has_tensor_scale for each in recipe.quantizers):
            overhead += self.link(self.axes.tokens).seconds("all-reduce", 0) / 2
        there, back = (
            Pass(overhead=overhead + per_byte * size, weights=link.seconds("all-gather", size)) for size in sizes
        )
        reducing = link.seconds("reduce-scatter", partial * used)
        summing = self.link(self.axes.tokens - sum(split.sides, split.experts)).gather(8 * stored)
        moved = stored * (self._extra_passes(recipe)[1] * self.itemsize + 3 * operand)
        exchanging = link.seconds("all-to-all", self.itemsize * stored * padding) * bool(
            recipe.matmuls and split.storage
        )
        trained = Cost(
            forward=there,
            backward=back + Pass(overhead=per_byte * partial * used, weights=reducing, reducing=reducing),
            once=summing + exchanging + moved / self.cluster.gpu.bandwidth,
            stored=stored,
            operands=stored * operand,
            gathered=used * operand * (link.size > 1),
            unreduced=used * partial * (link.size > 1),
        )
        if not (bits := matmul.frozen_bits):
            return trained
        adapters = matrices * matmul.adapter_rank * (matmul.inputs + matmul.outputs)
        frozen = trained._replace(
            backward=back,
            once=trained.once - summing,
            stored=adapters,
            unreduced=0,
            frozen=stored * bits / 8,
        )
        return frozen._replace(operands=0, unpacked=frozen.operands) if bits == 4 else frozen

    def _attention(self, attention: SoftmaxAttention, remat: str) -> Cost:
        gpu, link, flops = self.cluster.gpu, self.link(self.axes.context), attention.flops(self.config.data.seq_len)
        there, back = flops / gpu.attention_forward, 2.5 * flops / gpu.attention_backward
        queries, keys = (self.itemsize * heads * attention.size for heads in (attention.heads, attention.kv_heads))
        if self.axes.ring:  # A hop hides behind the one before. The keys' gradients go round too, in float32.
            hops, merging = (link.size - 1) * link.ppermute(keys), (link.size - 1) * 4 * queries / gpu.bandwidth
            forward = Pass(there + merging, 0, hops, max(hops - there, 0), link.latency)
            backward = Pass(back + merging, 0, 3 * hops, max(3 * hops - back, 0), link.latency)
        else:
            sent = link.exchange(queries + keys)
            forward, backward = (Pass(each, 0, sent, sent, link.latency) for each in (there, back))
        if attention.has_qk_norm:
            forward, backward = (
                each + Pass(n * (queries + keys) / gpu.bandwidth) for each, n in ((forward, 1), (backward, 3))
            )
        keeps_output = remat in ("attention", "operands")
        return Cost(
            forward,
            backward if remat == "none" or keeps_output else backward + forward.repeated,
            saved=(queries + keys) * (1.5 if attention.has_qk_norm else 1),
            kept=queries / 2 * keeps_output,
            scratch=queries + keys,
        )

    def _delta_rule(self, rule: DeltaRule, remat: str) -> Cost:
        """Memory limits all but the loops over chunks. Context parallelism exchanges inputs and outputs."""
        link, values = self.link(self.axes.context), self.itemsize * rule.heads * rule.value_size
        keys, gpu = 2 * self.itemsize * rule.key_heads * rule.key_size, self.cluster.gpu
        inputs, chunks = keys + values, -(-self.config.data.seq_len // CHUNK)
        if has_kernels := choose_backend(self.config.model.dtype, rule.key_size, gpu.device).name == "hopper":
            states, squares = values * rule.key_size / CHUNK, 2 * self.itemsize * rule.heads * CHUNK
            moved = 4 * keys + 8 * values + 2 * squares + states, 6 * keys + 13 * values + squares + 3 * states
            traffic = [size / _DELTA_RULE_EFFICIENCY for size in moved]
            loops, saved, scratch = [chunks * _EXPOSED_BY_A_CHUNK] * 2, inputs + squares + states, inputs + states
        else:  # The backward pass runs the loop twice.
            traffic = [of_rule * values + around * inputs for of_rule, around in _DELTA_RULE_PASSES]
            loops = [count * chunks * _KERNELS_A_CHUNK * LAUNCH_SECONDS for count in (1, 2)]
            saved, scratch = inputs, _DELTA_RULE_SCRATCH * values
        sent = link.exchange(inputs + values)
        forward, backward = (
            Pass(size / gpu.bandwidth, 0, sent, sent, 2 * link.latency + loop)
            for size, loop in zip(traffic, loops, strict=True)
        )
        keeps_output = remat in ("attention", "operands")
        is_repeated = remat != "none" and (has_kernels or not keeps_output)
        return Cost(
            forward,
            backward + forward.repeated if is_repeated else backward,
            saved=saved,
            kept=values * keeps_output,
            scratch=scratch,
        )


def _keeps_outputs(remat: str) -> bool:
    return remat in ("matmuls", "offload")


@functools.cache
def _storage(recipe: Recipe, device: Device, requested: str, index: int, for_transfer: bool) -> Storage:
    """The reference is never planned for."""
    try:
        backend = backends.choose_backend(recipe, device, "auto" if requested.startswith("reference") else requested)
    except ValueError as error:
        raise UserError(str(error)) from error
    return backends.storage(backend.name, recipe.matmuls[index][0], for_transfer)


def _passes_of(recipe: Recipe) -> tuple[int, ...]:
    """How often x, w and dy are read or written, besides by the quantiser's one pass over each."""

    def for_scales(format: Format) -> int:
        """A tensor's scale takes one pass to measure. With scales per row, each orientation has its own kernel."""
        return (format.has_tensor_scale and format.bound is None) + format.per_row

    if not recipe.matmuls:
        return 0, 0, 0
    (x, w), (dy, _), _ = recipe.matmuls
    # A basis takes two passes forward and three back. A rounded copy takes a read, a write and a second read.
    of_operands = 5 * bool(recipe.basis) + 3 * recipe.requantize
    return for_scales(x.format) + of_operands, for_scales(w.format) + of_operands, for_scales(dy.format)
