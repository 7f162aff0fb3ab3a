"""Estimates a step's time by playing XLA's schedule on the streams of one GPU.

Kernels run one after another. A collective waits for its stream, and then runs beside the kernels and slows them, until
the schedule needs its result. Any wait at that point is exposed. Experts are evenly loaded, and no GPU waits for
another, except that a pipeline's tick lasts as long as its slowest stage.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from nybble.parallel.experts.all_to_all import LATER_ROUNDS_SCOPE
from nybble.parallel.pipeline.schedules import Stages
from nybble.train.planner.replay.depth import Depth
from nybble.train.planner.replay.ticks import StageWork, is_over_ticks, work_of_ticks
from nybble.train.schedule.dependencies import does_work
from nybble.train.schedule.durations import Durations, Kernel, Transfer, usual_branches
from nybble.train.schedule.hlo import Computation, Instruction

type Part = Literal["compute", "contention", "exposed", "traffic"]
"""The first three add up to the step. Traffic is the time of all collectives, whether it is hidden or not."""


@dataclasses.dataclass(eq=False)
class Flight:
    """One collective of the schedule."""

    instruction: Instruction
    around: Computation
    transfer: Transfer
    wait: float = 0
    under: list[Kernel] = dataclasses.field(default_factory=list)
    """The kernels that run between its start and the wait for it."""


@dataclasses.dataclass
class Timeline:
    """Where the time goes."""

    spent: dict[tuple[Part, str], float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    flights: dict[Flight, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    """The collectives, each with how often it runs."""
    seconds: float = 0

    def spend(self, part: Part, name: str, seconds: float) -> None:
        self.spent[part, name] += seconds
        self.seconds += seconds * (part != "traffic")

    def add(self, other: "Timeline", times: float) -> None:
        for (part, name), seconds in other.spent.items():
            self.spend(part, name, times * seconds)
        for flight, count in other.flights.items() if times else ():
            self.flights[flight] += times * count

    def by_name(self, part: Part) -> Mapping[str, float]:
        """The seconds of each kernel or kind of collective, the most first."""
        found = [(name, seconds) for (own, name), seconds in self.spent.items() if own == part and seconds]
        return dict(sorted(found, key=lambda each: -each[1]))

    def total(self, part: Part) -> float:
        return sum(self.by_name(part).values())


class _Place(NamedTuple):
    """What a computation's time depends on, besides its own instructions."""

    is_in_layer: bool = False
    work: StageWork | None = None


def replay(
    entry: Computation, durations: Durations, depth: Depth | None = None, stages: Stages | None = None
) -> Timeline:
    """`depth` says that the step was compiled with too few layers, and `stages` that it has a pipeline."""
    return _Player(durations, depth, stages).play(entry, _Place())


class _Player:
    def __init__(self, durations: Durations, depth: Depth | None, stages: Stages | None) -> None:
        self._durations, self._depth, self._stages = durations, depth, stages
        self.play = functools.cache(self._play)

    def _play(self, computation: Computation, place: _Place) -> Timeline:
        def growth(instruction: Instruction, moved: float) -> float:
            return 1 if place.is_in_layer or not self._depth else self._depth.growth(instruction, computation, moved)

        def finish(start: Instruction) -> None:
            end, flight = flying.pop(start)
            wait = max(end - line.seconds, 0)
            if flight:
                flight.wait = wait
                line.spend("exposed", flight.transfer.name, wait)
            else:
                line.spend("compute", "asynchronous copy", wait)

        def run(kernel: Kernel) -> None:
            shared = min(max(0, *(end - line.seconds for end in streams.values())), kernel.seconds * kernel.slowdown)
            line.spend("contention", kernel.name, shared * (1 - 1 / kernel.slowdown))
            line.spend("compute", kernel.name, kernel.seconds)
            for _, flight in flying.values():
                if flight:
                    flight.under.append(kernel)

        line, copies_end = Timeline(), 0.0
        streams = {False: 0.0, True: 0.0}  # When each is free. XLA may give collectives inside a node a second one.
        flying: dict[Instruction, tuple[float, Flight | None]] = {}
        for each in computation.instructions:
            if each.opcode in ("while", "conditional", "call"):
                inner = self._control_flow(each, place)
                for stream in {flight.instruction.has_second_stream for flight in inner.flights}:
                    line.spend("exposed", "a collective before a loop", max(streams[stream] - line.seconds, 0))
                shared = min(max(0, *(end - line.seconds for end in streams.values())), inner.seconds)
                line.spend("contention", each.opcode, shared * (1 - 1 / self._durations.cluster.gpu.gemm_slowdown))
                line.add(inner, 1)
            elif each.opcode.endswith("-done"):
                finish(each.operands[0])
            elif each.collective:
                name, seconds, size = self._durations.of_collective(each)
                factor, stream = growth(each, math.inf), each.has_second_stream
                flight = Flight(each, computation, Transfer(name, factor * seconds, factor * size))
                streams[stream] = max(streams[stream], line.seconds) + flight.transfer.seconds
                flying[each], line.flights[flight] = (streams[stream], flight), 1
                line.spend("traffic", name, flight.transfer.seconds)
                if not each.opcode.endswith("-start"):
                    finish(each)
            elif does_work(each):
                kernel = self._durations.of_kernel(each)
                kernel = kernel._replace(seconds=kernel.seconds * growth(each, kernel.bytes))
                if each.opcode.endswith("-start"):
                    copies_end = max(copies_end, line.seconds) + kernel.seconds
                    flying[each] = copies_end, None
                else:
                    run(kernel)
        return line

    def _control_flow(self, instruction: Instruction, place: _Place) -> Timeline:
        def slowest(lines: Iterable[Timeline]) -> Timeline:
            return max(lines, key=lambda each: each.seconds)

        count = place.work.times(instruction) if place.work else None
        if LATER_ROUNDS_SCOPE in instruction.scopes:  # An even load fits the first round.
            count = 0
        if instruction.opcode != "while":
            branches = [self.play(each, place) for each in usual_branches(instruction)]
            return min(branches, key=lambda each: each.seconds) if count == 0 else slowest(branches)
        line, body, trips = Timeline(), instruction.called[0], instruction.trips
        if self._stages and is_over_ticks(instruction):
            for works, ticks in work_of_ticks(self._stages).items():
                line.add(slowest(self.play(body, place._replace(work=each)) for each in works), ticks)
        elif trips is None:
            line.add(self.play(body, place), 1 if count is None else count)
        elif self._depth and self._depth.is_over_layers(instruction):
            line.add(
                self.play(body, place._replace(is_in_layer=True)), trips + self._depth.wanted - self._depth.compiled
            )
        else:
            line.add(self.play(body, place), trips)
        return line
