"""Puts the list scheduler's order in the place of XLA's, while a step is compiled."""

import collections
import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import xla

from nybble.pallas_kernels.devices import node_of
from nybble.pallas_kernels.mosaic.private_jax import HloModule
from nybble.train.schedule.cluster import Cluster, nearest_gpu
from nybble.train.schedule.durations import Durations
from nybble.train.schedule.hlo import parse
from nybble.train.schedule.overlap import Scheduler

_MARK = "nybble_order"


@dataclasses.dataclass(frozen=True)
class Reordering:
    module_name: str
    """Only this is reordered, whatever else other threads compile meanwhile."""
    durations: Durations

    @classmethod
    def of(cls, module_name: str, gpus: Sequence[jax.Device], expert_rows: int) -> Self:
        """The links are taken to be the usual ones. Only their ratios to the kernels' rates matter, and roughly."""
        nodes = collections.Counter(map(node_of, gpus))
        cluster = Cluster.of(nearest_gpu(gpus[0].device_kind), len(gpus), max(nodes.values()))
        return cls(module_name, Durations(cluster, expert_rows))

    def mark(self, counter: jax.Array) -> jax.Array:
        """Returns `counter + 1`, marked with a digest of all that decides the order.

        JAX's cache knows nothing of the reordering, and could otherwise give the processes of a job different orders.
        """
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        with set_xla_metadata(**{_MARK: hashlib.sha256(sources + repr(self.durations).encode()).hexdigest()}):
            return counter + 1

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Within this, the compiler reorders the module once XLA has scheduled it."""
        where = {"name": _MARK, "stage": xla.PipelineStage.POST_SCHEDULER, "platforms": "cuda"}
        xla.register_hlo_module_transformation(self._reorder, **where)  # type: ignore[arg-type]
        try:
            yield
        finally:
            xla.clear_hlo_module_transformation(**where)  # type: ignore[arg-type]

    def _reorder(self, serialized: bytes) -> bytes | None:
        if (module := HloModule.from_serialized_hlo_module_proto(serialized)).name != self.module_name:
            return None
        entry, scheduler, schedule = parse(module.to_string()), Scheduler(self.durations), module.schedule()
        control_flow = (each for each in entry.walk() if each.opcode in ("while", "conditional", "call"))
        ours = {each.name: each for each in (entry, *(called for each in control_flow for called in each.called))}
        for computation in module.make_nonfusion_computations():
            if computation.name in ours:
                named = {each.name: each for each in schedule.sequence(computation)}
                order = scheduler.order(ours[computation.name]).instructions
                schedule.set_sequence(computation, [named[each.name] for each in order])
        schedule.verify()
        module.set_schedule(schedule)
        return module.as_serialized_hlo_module_proto()
