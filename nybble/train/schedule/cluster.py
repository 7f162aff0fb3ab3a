"""The machines that a plan is for: what a GPU sustains, and what a collective takes."""

import dataclasses
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nybble.framework.arguments import look_up
from nybble.pallas_kernels.devices import Device, peak_of_kind
from nybble.pallas_kernels.mosaic.durations import BYTES_PER_SECOND, GEMM_FLOPS
from nybble.parallel.axis import Axis
from nybble.parallel.mesh import Axes
from nybble.train.errors import UserError


@dataclasses.dataclass(frozen=True)
class Gpu:
    """By default, rates are those of our kernels on an H100. A test compares them with benchmarks/results/h100.json."""

    kind: str
    memory: int
    bandwidth: float
    """Bytes a second, in a kernel that does little else."""
    fp8: float = GEMM_FLOPS[8]
    """With one scale for a tensor, or with MX scales that neighbouring rows share."""
    blockwise_fp8: float = 950e12
    """With float32 scales that are applied after every 128 elements."""
    grouped_fp8: float = 1078e12
    bf16: float = GEMM_FLOPS[16]
    grouped_bf16: float = 586e12
    attention_forward: float = 599e12
    attention_backward: float = 527e12
    gemm_slowdown: float = 1.10
    """How many times longer our GEMMs take while a collective holds 16 multiprocessors."""
    attention_slowdown: float = 1.17
    major: int = 9
    minor: int = 0
    """The two numbers of its compute capability."""
    cores: int = 132
    per_node: int = 8
    """The GPUs in one NVLink domain."""
    inside: float = 450e9
    between: float = 50e9
    host: float = 50e9
    """A GPU's bytes a second each way over NVLink, to other nodes, and to its host. The last is assumed."""
    is_measured: bool = True

    @classmethod
    def published(cls, kind: str, memory: int, **others: Any) -> "Gpu":
        """Describes a GPU that is assumed to reach the same shares of its datasheet's rates as an H100 does."""
        own, known = peak_of_kind(kind), peak_of_kind(_H100.kind)
        assert own and known
        rates = {name: getattr(_H100, name) * own.flops / known.flops for name in _FLOP_RATES}
        return cls(kind, memory, _H100.bandwidth * own.bandwidth / known.bandwidth, is_measured=False, **rates | others)

    @property
    def device(self) -> Device:
        return Device(self.kind, (self.major, self.minor), self.cores)

    def gemm_rate(self, bits: int, is_grouped: bool = False) -> float:
        """Returns the FLOP/s for operands of 16, 8 or 4 bits. FP4 cores have twice the rate of FP8 ones."""
        wide, narrow = (self.grouped_bf16, self.grouped_fp8) if is_grouped else (self.bf16, self.fp8)
        return wide if bits >= 16 else narrow * 8 / bits

    @property
    def slowdown(self) -> float:
        """The slowdown of every other kernel beside a collective. It is assumed to follow the multiprocessors left."""
        return self.cores / (self.cores - _HELD_CORES)


_FLOP_RATES = "fp8", "blockwise_fp8", "grouped_fp8", "bf16", "grouped_bf16", "attention_forward", "attention_backward"
_H100 = Gpu("NVIDIA H100 80GB HBM3", 80 * 10**9, BYTES_PER_SECOND)
GPUS = {
    "a100": Gpu.published(
        "NVIDIA A100-SXM4-80GB", 80 * 10**9, major=8, cores=108, inside=300e9, between=25e9, host=25e9
    ),
    "h100": _H100,
    "h200": Gpu("NVIDIA H200", 141 * 10**9, BYTES_PER_SECOND * 4.8 / 3.35),  # The same cores, on faster memory.
    "b200": Gpu.published("NVIDIA B200", 180 * 10**9, major=10, cores=148, inside=900e9),
    "gb200": Gpu.published("NVIDIA GB200", 186 * 10**9, major=10, cores=152, per_node=72, inside=900e9, host=200e9),
}
# These three are assumed.
_HELD_CORES = 16
_LINK_EFFICIENCY = 0.8
_HOP_SECONDS = 5e-6


def nearest_gpu(kind: str) -> str:
    """Returns the name in GPUS of a device's kind. A kind that is not there counts as an H100."""
    words = re.split(r"[ -]", kind.lower().replace("b300", "b200"))
    return next((name for name in GPUS if name in words), "h100")


@dataclasses.dataclass(frozen=True)
class Link:
    """The devices of one axis. Times are for an array of so many bytes once gathered, or before it is summed."""

    size: int
    in_node: int
    """How many of them share a node."""
    inside: float
    between: float

    @property
    def latency(self) -> float:
        return _HOP_SECONDS * (self.size - 1)

    def seconds(self, collective: str, bytes: float) -> float:
        """The time of one of XLA's collectives, with its latency."""
        if collective == "collective-permute":
            return _HOP_SECONDS + self.ppermute(bytes)
        if collective.endswith("all-to-all"):
            return 2 * _HOP_SECONDS + self.exchange(bytes)
        ring = self.latency + self.gather(bytes)
        if collective != "all-reduce":
            return ring
        # NCCL sums a small array over a tree, which has fewer hops and is taken to have half the bandwidth.
        return 2 * min(ring, _HOP_SECONDS * math.ceil(math.log2(self.size)) + 2 * self.gather(bytes))

    def gather(self, bytes: float) -> float:
        """Seconds for an all-gather or a reduce-scatter. The devices of a node share their links to other nodes."""
        rate = self.inside if self.in_node == self.size else min(self.inside, self.in_node * self.between)
        return bytes * (self.size - 1) / self.size / rate

    def exchange(self, bytes: float) -> float:
        """Seconds for an all-to-all, in which each device sends every other an equal part of its `bytes`."""
        return bytes / self.size * max((self.in_node - 1) / self.inside, (self.size - self.in_node) / self.between)

    @property
    def nodes(self) -> int:
        return self.size // self.in_node

    def ppermute(self, bytes: float) -> float:
        return 0 if self.size == 1 else bytes / (self.inside if self.in_node == self.size else self.between)


@dataclasses.dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    count: int
    per_node: int = 8
    inside: float = 450e9
    between: float = 50e9

    @classmethod
    def of(cls, name: str, count: int, per_node: int | None = None, **links: Any) -> "Cluster":
        """`links` may give `inside` and `between`, in bytes a second. What is not given is the GPU's usual value.

        A job takes equal parts of its racks, so 256 GPUs are 64 in each of four racks of 72.
        """
        try:
            gpu = look_up("GPU", name.lower(), GPUS)
        except ValueError as error:
            raise UserError(str(error)) from error
        if per_node is None and gpu.per_node > cls.per_node:
            per_node = max(size for size in range(1, gpu.per_node + 1) if count % size == 0)
        return cls(gpu, count, per_node or gpu.per_node, **{"inside": gpu.inside, "between": gpu.between} | links)

    def link(self, axes: Axes, axis: Axis) -> Link:
        """Returns the link among an axis's devices. The mesh's last axes are the ones that lie inside a node."""
        room, in_node = min(self.per_node, self.count), 1
        for part in reversed(axes.all.parts):
            fits = math.gcd(room, part[1])
            in_node *= fits if part in axis.parts else 1
            room = room // fits if fits == part[1] else 1
        return self._link(axis.size, in_node)

    def link_among(self, devices: Sequence[int]) -> Link:
        nodes = [each // self.per_node for each in devices]
        return self._link(len(nodes), min(map(nodes.count, set(nodes))))

    def _link(self, size: int, in_node: int) -> Link:
        return Link(size, in_node, _LINK_EFFICIENCY * self.inside, _LINK_EFFICIENCY * self.between)


def measured_network(report: Path) -> dict[str, Any]:
    """Reads the size of a node, and the rates of the links that were measured, as `Cluster.of` takes them."""
    try:
        found = json.loads(report.read_text())
        rates = {name: found["links"][name] for name in ("inside", "between")}
        network = {name: float(rate) * 1e9 for name, rate in rates.items() if rate is not None}
        if rates["between"] is not None:  # A job on one node may have had only some of its GPUs.
            network["per_node"] = int(found["cluster"]["per_node"])
        if not all(0 < each < math.inf for each in network.values()):
            raise ValueError(network)
    except OSError as error:
        raise UserError(f"cannot read {report}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{report} has no link rates. Is it a finished report of `nybble bench --cluster`?") from error
    return network
