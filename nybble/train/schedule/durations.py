"""How long one instruction of a compiled step takes, with the GPU or its links to itself."""

import dataclasses
import functools
import math
import re
from typing import NamedTuple

from nybble.pallas_kernels.attention.cudnn import SWITCH_SCOPE
from nybble.pallas_kernels.mosaic import durations as of_kernels
from nybble.pallas_kernels.mosaic.warpgroups import TILE_ROWS
from nybble.parallel.experts.all_to_all import HALF_ROUND_SCOPE
from nybble.train.schedule.cluster import Cluster
from nybble.train.schedule.hlo import Array, Computation, Instruction

_USEFUL_SCORES = 64 / 65
"""Attention's measured rates leave out the masked half of the diagonal tiles, in sequences of 64 tiles."""
_SLICES = "slice", "dynamic-slice", "gather"
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}
"""The operations that write into their first operand, each with the index of the operand that it writes there."""


class Kernel(NamedTuple):
    name: str
    seconds: float
    bytes: float
    slowdown: float
    """How many times longer it takes while a collective holds some of the multiprocessors."""


class Transfer(NamedTuple):
    name: str
    seconds: float
    bytes: float
    """The size of the array once it is gathered, or before it is summed."""


def usual_branches(instruction: Instruction) -> list[Computation]:
    """Returns what a loop or a conditional calls, without the branches for sequences of many documents."""
    is_by_documents = instruction.opcode == "conditional" and SWITCH_SCOPE in instruction.scopes
    return instruction.called[:1] if is_by_documents else instruction.called


@dataclasses.dataclass(frozen=True)
class Durations:
    cluster: Cluster
    expert_rows: int
    """The rows that a device's experts take from one microbatch, under an even load. Their buffers hold more."""

    def of_collective(self, instruction: Instruction) -> Transfer:
        """Its slowest group sets the time."""
        kind, groups, first = instruction.collective, instruction.work.groups, instruction.inputs[0]
        assert kind
        size = sum(each.bytes for each in instruction.inputs) * (len(groups[0]) if kind == "all-gather" else 1)
        if kind == "ragged-all-to-all":
            # XLA drops its scopes. Only half of a round has a buffer that is too small for all of an even load.
            is_half = min(each.shape[0] for each in instruction.inputs[:2]) < self.expert_rows
            size = first.bytes * min(self.expert_rows / (1 + is_half) / first.shape[0], 1)
        link = max(set(map(self.cluster.link_among, groups)), key=lambda link: link.seconds(kind, size))
        where = "in a node" if link.in_node == link.size else "across nodes"
        return Transfer(f"{kind} {first.dtype} on {link.size} {where}", link.seconds(kind, size), size)

    def of_kernel(self, instruction: Instruction) -> Kernel:
        gpu, work = self.cluster.gpu, instruction.work
        name, compute, slowdown = _name(work), 0.0, gpu.slowdown
        if work.opcode.startswith("fusion"):
            if calls := [each for each in work.called[0].instructions if each.opcode == "custom-call"]:
                return self.of_kernel(calls[0])  # A kernel that reads or writes slices of its buffers.
            moved = _bytes_of_fusion(work.called[0])
        elif work.opcode == "copy-start":
            moved = 2 * work.operands[0].bytes
        else:
            moved = work.bytes + sum(each.bytes for each in work.operands)

        if name == "AllocateBuffer":
            moved = 0
        elif name == "cublas":
            contracted = re.findall(r"\d+", work.attribute(r'lhs_contracting_dimensions":\[(.*?)\]') or "")
            k = math.prod(work.inputs[0].shape[int(axis)] for axis in contracted)
            rate = gpu.bf16 / 2 if work.inputs[0].dtype == "f32" else gpu.gemm_rate(_operand_bits(work.inputs[:2]))
            compute = 2 * math.prod(work.arrays[0].shape) * k / rate
        elif name.startswith("cudnn_attention"):
            compute, slowdown = self._cudnn_attention(name, work), gpu.attention_slowdown
        elif name.startswith(("gemm", "kept_blocks", "sparse")):
            compute, slowdown = self._gemm(work.inputs), gpu.gemm_slowdown
            # A running sum may be stacked over the layers, and the kernel then touches one layer's.
            moved = sum(each.bytes / math.prod(each.shape[:-2]) for each in work.inputs + work.arrays)
        elif name.startswith("grouped"):
            compute, moved, slowdown = self._grouped_gemm(work), 0, gpu.gemm_slowdown
        elif name.startswith(("attention_forward", "attention_backward")):
            compute, slowdown = self._attention(name, work), gpu.attention_slowdown
        elif "quantize" in name and 0 < self._rows(work) < (rows := max(work.arrays[0].shape[-2:], default=0)):
            moved *= self._rows(work) / rows

        if any(each.is_on_host for each in work.inputs + work.arrays):
            name, compute = "host copy", moved / 2 / gpu.host
        return Kernel(name, of_kernels.LAUNCH_SECONDS + max(compute, moved / gpu.bandwidth), moved, slowdown)

    def _rows(self, work: Instruction) -> float:
        """The experts' rows that an instruction works on."""
        return self.expert_rows / (2 if HALF_ROUND_SCOPE in work.path else 1)

    def _gemm(self, inputs: list[Array]) -> float:
        """A launch beside an all-gather has a table, which lists the only rows that it multiplies."""
        gpu, dtype = self.cluster.gpu, _operand_dtype(inputs)
        matrices = [each for each in inputs if len(each.shape) > 1 and not _is_block_scales(each)]
        a, b = [each for each in matrices if each.dtype[:2] == dtype][:2]
        rows, k = math.prod(a.shape[:-1]), a.shape[-1]
        listed = [TILE_ROWS * each.shape[1] for each in inputs if each.dtype == "s32" and each.shape[:-1] == (2,)]
        is_blockwise = any(each.dtype == "f32" and each.shape == (k // 128, rows) for each in inputs) and k > 384
        rate = gpu.blockwise_fp8 if dtype == "f8" and is_blockwise else gpu.gemm_rate(_operand_bits(inputs))
        is_k_first = b.shape[-2] == k != b.shape[-1]  # As a 16-bit weight may be.
        return 2 * min([rows, *listed]) * k * (b.shape[-1] if is_k_first else math.prod(b.shape[:-1])) / rate

    def _grouped_gemm(self, work: Instruction) -> float:
        gpu, shapes = self.cluster.gpu, [each.shape for each in work.arrays + work.inputs]
        experts = next(shape for shape in shapes if len(shape) >= 3 and min(shape[-2:]) >= 128)
        rate = gpu.gemm_rate(_operand_bits(work.inputs), is_grouped=True)
        return 2 * self._rows(work) * experts[-2] * experts[-1] / rate

    def _attention(self, name: str, work: Instruction) -> float:
        """Only the kernel knows its mask, so its work is read from the duration that it states to XLA.

        Sequences are taken to be whole documents.
        """
        gpu, stated = self.cluster.gpu, work.attribute(r'latency_metadata="(\d+)')
        if stated:
            flops = (int(stated) / 1e9 - of_kernels.LAUNCH_SECONDS) * of_kernels.ATTENTION_FLOPS * _USEFUL_SCORES
        else:  # XLA drops the statement from some fusions. The mask is then taken to be causal.
            batch, length, heads, size = max(
                (each.shape for each in work.inputs if len(each.shape) == 4), key=math.prod
            )
            flops = (2 if "forward" in name else 5) * batch * heads * length**2 * size
        return flops / (gpu.attention_forward if "forward" in name else gpu.attention_backward)

    def _cudnn_attention(self, name: str, work: Instruction) -> float:
        """Sequences are taken to be whole documents."""
        gpu, ((batch, queries, heads, size), (_, keys, *_), (*_, value_size)) = (
            self.cluster.gpu,
            (each.shape for each in work.inputs[:3]),
        )
        seen = min(int(work.attribute(r'window(?:_length":"?| )(\d+)') or 0) or keys, keys)
        scores = batch * heads * (queries * seen - seen**2 / 2 * ("CAUSAL" in work.attributes))
        if name.endswith("forward"):
            return 2 * scores * (size + value_size) / gpu.attention_forward
        return 2 * scores * (3 * size + 2 * value_size) / gpu.attention_backward


def _name(work: Instruction) -> str:
    if work.opcode != "custom-call":
        return work.opcode.removesuffix("-start")
    target = work.attribute(r'custom_call_target="(.*?)"') or ""
    if target.startswith("__cudnn$fmha"):
        return f"cudnn_attention_{'backward' if target.endswith('Backward') else 'forward'}"
    return [("cublas" if "cublas" in target else target), *re.findall(r"nybble_(\w+)", work.path)][-1]


def _operand_dtype(inputs: list[Array]) -> str:
    """The first two letters of the type that a GEMM multiplies, which is the narrowest float that it reads."""
    return next(kind for kind in ("f4", "f8", "bf", "f1", "f3") if any(each.dtype[:2] == kind for each in inputs))


def _operand_bits(inputs: list[Array]) -> int:
    return {"f4": 4, "f8": 8}.get(_operand_dtype(inputs), 16)


def _is_block_scales(array: Array) -> bool:
    """Whether it holds tiles of scales for Blackwell's tensor cores."""
    return array.dtype.startswith("f8") and len(array.shape) >= 4


@functools.lru_cache(1 << 14)
def _bytes_of_fusion(fusion: Computation) -> float:
    """Of an array that it slices a fusion reads only the slice, and of one that it updates it writes only that part."""

    def read(value: Instruction) -> float:
        def by(user: Instruction) -> float:
            if user.opcode == "bitcast":
                return read(user)
            if user.opcode in _UPDATES and user.operands[0] is value:
                return 0
            return user.bytes if user.opcode in _SLICES else value.bytes

        return min(value.bytes, sum(by(each) for each in fusion.instructions if value in each.operands))

    def written(value: Instruction) -> float:
        if value.opcode in ("tuple", "bitcast"):
            return sum(map(written, value.operands))
        return value.operands[_UPDATES[value.opcode]].bytes if value.opcode in _UPDATES else value.bytes

    return written(fusion.root) + sum(read(each) for each in fusion.instructions if each.opcode == "parameter")
