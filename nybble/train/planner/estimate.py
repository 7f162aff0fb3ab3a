"""A step's time and a device's memory, from the costs of the model's parts and the way that they are scheduled."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nybble.parallel.pipeline.schedules import Schedule, Stages
from nybble.parallel.vocabulary.loss import MOST_LOGITS
from nybble.train.optimizers.quantized_kernels import keeps_quantized
from nybble.train.planner.costs import Cost, Costs, Pass
from nybble.train.schedule.cluster import Link

_UNHIDDEN = 0.1
"""The share of FSDP's traffic between nodes that delays the step however much compute there is to hide it."""
_OPTIMIZER_BYTES = 12
"""For each parameter, beside its moments: the weight is read and written, and the gradient is read twice."""


class Estimate(NamedTuple):
    seconds: float
    bytes: float


class Cut(NamedTuple):
    """The layers of each kind, as a pipeline holds them. With one stage, each field is the whole model."""

    chunks: list[tuple[int, ...]]
    """How many blocks of each kind there are in each distinct chunk, and then in the last chunk."""
    in_a_slot: tuple[int, ...]
    on_a_stage: tuple[int, ...]

    @classmethod
    def of(cls, stages: Stages) -> "Cut":
        kinds = range(max(stages.kinds) + 1)
        chunks = [tuple(map(list(each).count, kinds)) for each in np.split(stages.kinds, stages.bounds[1:-1])]
        on_a_stage = tuple(max(map(len, stages.stacks(kind))) for kind in kinds)
        return cls([*set(chunks), chunks[-1]], tuple(map(stages.most_in_a_chunk, kinds)), on_a_stage)


class Frozen(NamedTuple):
    """A model that the objective runs forward only: a distillation's teacher, or DPO's reference."""

    blocks: Sequence[Cost]
    counts: Sequence[int]
    ends: Cost


@dataclasses.dataclass(frozen=True)
class Estimator:
    """Estimates the layouts of one mesh, under one remat policy and in one phase of precision."""

    costs: Costs
    remat: str
    blocks: Sequence[Cost]
    """The cost of one block of each kind."""
    counts: Sequence[int]
    ends: Cost
    optimizer: Estimate
    """What the optimizer takes beyond AdamW. The bytes are those of its temporary arrays."""
    frozen: Frozen | None = None

    def estimate(self, batch_size: int, schedule: Schedule, cut: Cut) -> Estimate:
        tokens = batch_size * self.costs.config.data.seq_len / schedule.microbatches / self.costs.axes.tokens.size
        frozen = self._of_frozen(self.frozen, schedule, tokens) if self.frozen else Estimate(0, 0)
        seconds, bytes = self._seconds(schedule, cut, tokens), self._bytes(schedule, cut, tokens)
        return Estimate(seconds + frozen.seconds, bytes + frozen.bytes)

    def _of_frozen(self, frozen: Frozen, schedule: Schedule, tokens: float) -> Estimate:
        """A pipeline runs it on all microbatches first. Its activations never lie beside the trained model's."""
        parts, counts = [*frozen.blocks, frozen.ends], [*frozen.counts, 1]
        seconds = math.sumprod(counts, [self._pass(each.forward, tokens) for each in parts])
        ticks = schedule.microbatches + (schedule.stages - 1) / schedule.interleave
        of_blocks = math.sumprod(frozen.counts, [each.stored for each in frozen.blocks])
        # A loop or a pipeline works on a stacked copy of the blocks.
        stored = frozen.ends.stored + of_blocks * (2 if self.costs.config.model.scan or schedule.stages > 1 else 1)
        return Estimate(seconds * ticks / schedule.stages, self.costs.itemsize * stored / schedule.stages)

    @functools.cached_property
    def _stored(self) -> float:
        return (math.sumprod(self.counts, [each.stored for each in self.blocks]) + self.ends.stored) / self._stages

    @functools.cached_property
    def _moments(self) -> float:
        """Their bytes on a device. Muon has only one for the blocks' weights."""
        settings, of_ends = self.costs.config.optimizer, self.ends.stored / self._stages
        count = self._stored + (of_ends if settings.name == "muon" else self._stored)
        return count * (2 if settings.moment_dtype == "bfloat16" else 4)

    @functools.cached_property
    def _keeps_operands(self) -> bool:
        """Whether the update quantises the weights for the next step, if there are no microbatches."""
        config, axes = self.costs.config, self.costs.axes
        is_suited = config.precision.recipe == "mxfp8" and not (axes.fsdp or axes.pipeline or config.lora.rank)
        is_suited = (
            is_suited and self.costs.cluster.gpu.device.is_hopper and config.precision.backend in ("auto", "hopper")
        )
        return is_suited and keeps_quantized(config, self.remat, microbatches=1)

    @functools.cached_property
    def _stages(self) -> int:
        return self.costs.axes.pipeline.size

    def _seconds(self, schedule: Schedule, cut: Cut, tokens: float) -> float:
        """Stages move in step, so a tick takes as long as its slowest chunk. The last chunk also has the head."""
        of_kinds = [self._both_passes(each, tokens, schedule) for each in self.blocks]
        *chunks, last = (math.sumprod(counts, of_kinds) for counts in cut.chunks)
        with_head = max(*chunks, last + self._both_passes(self.ends._replace(kept=0), tokens, schedule))
        tick = (with_head + (schedule.interleave - 1) * max(chunks)) / schedule.interleave
        tick = max(tick, 2 * self._pipeline.ppermute(tokens * self.costs.itemsize * self.costs.config.model.width))
        return tick * (schedule.microbatches * schedule.interleave + schedule.stages - 1) + self._update

    def _both_passes(self, cost: Cost, tokens: float, schedule: Schedule) -> float:
        moved = 0.0
        if schedule.microbatches > 1:  # Each adds its gradient to a float32 sum, which under FSDP takes a pass.
            moved += 10 * cost.stored * bool(cost.unreduced)
        if schedule.stages > 1:  # A stage copies what it keeps into a stack, and out again.
            moved += 4 * tokens * cost.kept
        offloading = tokens * cost.kept / self.costs.cluster.gpu.host * (self.remat == "offload")
        passes = (max(self._pass(each, tokens), offloading) for each in (cost.forward, cost.backward))
        return sum(passes) + moved / self.costs.cluster.gpu.bandwidth

    def _pass(self, each: Pass, tokens: float) -> float:
        """A pass takes as long as its kernels and what they wait for, or as long as its busiest stream of traffic."""
        compute, sent, exposed = tokens * each.compute, tokens * each.sent, tokens * each.exposed + each.overhead
        lacks_cover = each.reducing - (compute - tokens * each.too_early)
        of_weights = max(lacks_cover, _UNHIDDEN * each.weights * self._crosses_nodes, 0)
        queued = sent if self._share_a_stream else exposed / 2
        hidden = min(each.weights + sent - exposed - of_weights, compute)
        contention = max(hidden, 0) * (1 - 1 / self.costs.cluster.gpu.gemm_slowdown)
        return max(compute + contention + exposed + of_weights, each.weights + queued)

    @functools.cached_property
    def _crosses_nodes(self) -> bool:
        return self.costs.link(self.costs.axes.fsdp).nodes > 1

    @functools.cached_property
    def _share_a_stream(self) -> bool:
        """Whether the weights and the activations queue for one stream. Traffic inside a node has its own."""
        axes = self.costs.axes
        links = map(self.costs.link, (axes.tensor, axes.context, axes.expert + axes.expert_tensor))
        return self._crosses_nodes == any(link.nodes > 1 for link in links)

    @functools.cached_property
    def _update(self) -> float:
        """Seconds for all that happens once a step: preparing weights, sending them to stages, and the update."""
        seconds = ((_OPTIMIZER_BYTES + 4) * self._stored + 2 * self._moments) / self.costs.cluster.gpu.bandwidth
        seconds += self._pipeline.exchange(6 * self._stored) + self.optimizer.seconds
        if self.costs.config.mesh.offload_optimizer:
            seconds += 2 * self._moments / self.costs.cluster.gpu.host
        return seconds + math.sumprod(self.counts, [each.once for each in self.blocks]) / self._stages + self.ends.once

    def _bytes(self, schedule: Schedule, cut: Cut, tokens: float) -> float:
        model, size, ends = self.costs.config.model, self.costs.itemsize, self.ends
        kept = [tokens * (size * model.width if self.remat == "offload" else each.kept) for each in self.blocks]
        slots = schedule.microbatches if schedule.drains_first else min(schedule.microbatches, 2 * schedule.stages - 1)
        if schedule.interleave > 1:
            slots = min(schedule.microbatches * schedule.interleave, 2 * schedule.chunks - 1)
        activations = (slots if schedule.stages > 1 else 1) * math.sumprod(cut.in_a_slot, kept)

        in_block = max(
            each.gathered + each.unreduced + tokens * (each.scratch + each.saved * (self.remat != "none"))
            for each in self.blocks
        )
        if model.loss_chunk == "auto":
            logits = min(ends.saved * tokens, size * MOST_LOGITS)
        else:
            logits = ends.saved * min(tokens, (model.loss_chunk or math.inf) / self.costs.axes.tensor.size)
        of_blocks = math.sumprod(cut.on_a_stage, [each.stored for each in self.blocks])
        operands = math.sumprod(cut.on_a_stage, [each.operands for each in self.blocks])
        weights, head = of_blocks + ends.stored, ends.gathered + ends.unreduced
        if schedule.stages > 1 or model.scan:  # Stacks last as long as the loop over them.
            is_summed = schedule.microbatches > 1 or schedule.stages > 1
            gradients = 4 * weights + head if is_summed else size * of_blocks
            gradients += size * of_blocks * (schedule.stages > 1)  # The weights as they were sent to the stage.
            # XLA may put off the head's wgrad until after the loop, and so keep the logits' gradient.
            busiest = logits + max(logits + head * (not is_summed), in_block)
            held = gradients + 2 * operands + activations + busiest
        elif schedule.microbatches > 1:
            held = 4 * weights + head + 2 * operands + activations + max(in_block, 2 * logits)
        else:  # Gradients take the place of activations and of the weights' operands.
            held = max(operands + activations + max(in_block, head + 2 * logits), size * weights + in_block)
        state = 4 * self._stored + self._moments * (not self.costs.config.mesh.offload_optimizer)
        # The update's copies add one orientation at most, since XLA reuses their room. Microbatches hold both anyway.
        state += operands * (self._keeps_operands and (schedule.microbatches == 1 or model.scan))
        state += (math.sumprod(self.counts, [each.frozen for each in self.blocks]) + ends.frozen) / schedule.stages
        # A loop or a pipeline works on a stacked copy of the blocks' frozen weights.
        is_stacked = model.scan or schedule.stages > 1
        copies = [each.frozen * is_stacked + each.unpacked * (self.remat == "none") for each in self.blocks]
        held += math.sumprod(cut.on_a_stage, copies)
        return state + max(held, 4 * self._stored + self.optimizer.bytes)

    @functools.cached_property
    def _pipeline(self) -> Link:
        return self.costs.link(self.costs.axes.pipeline)
