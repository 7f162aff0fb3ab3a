"""A list scheduler, which orders a computation's instructions so that its collectives run beside its kernels.

XLA's own scheduler keeps one collective in flight at a time, and gives it whole kernels to hide behind. This one queues
collectives on their stream as soon as that is about to be idle, waits for each only where its result is needed, and
while one is awaited runs any kernel that is ready. It tries several priorities, and keeps the quickest order.
"""

import collections
import dataclasses
import functools
import itertools
import random
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from nybble.parallel.experts.all_to_all import LATER_ROUNDS_SCOPE
from nybble.train.schedule.dependencies import Dependencies, does_work
from nybble.train.schedule.durations import Durations, usual_branches
from nybble.train.schedule.hlo import Computation, Instruction

EARLY_BYTES = 3e9
"""How much may be held at once by instructions that run earlier than XLA had them."""
_SEARCH_EFFORT = 40_000
"""The trials for a computation, times its instructions that do work."""
_MOST_TRIALS = 200
_PATIENCE_SECONDS = 2e-5
"""What is ready this soon counts as ready now, so that something less urgent and far longer does not get ahead."""

type _Groups = frozenset[frozenset[int]]


class Order(NamedTuple):
    seconds: float
    instructions: list[Instruction]


@dataclasses.dataclass(eq=False)
class _Task:
    """An instruction, as the scheduler sees it."""

    instruction: Instruction
    place: int
    """Its index in XLA's order."""
    is_work: bool
    seconds: float = 0
    stream: Hashable = None
    """Where it runs if it is asynchronous."""
    groups: frozenset[_Groups] = frozenset()
    """The groups of devices of its collective, or of each collective within it."""
    bytes: float = 0
    """The memory that its result adds."""
    before: list["_Task"] = dataclasses.field(default_factory=list)
    after: list["_Task"] = dataclasses.field(default_factory=list)
    reads: list["_Task"] = dataclasses.field(default_factory=list)
    """The tasks whose results it is done with once it has run."""
    readers: int = 0
    is_output: bool = False
    done: "_Task | None" = None
    start: "_Task | None" = None
    """The start and the end of an asynchronous instruction name each other."""


class Scheduler:
    def __init__(self, durations: Durations) -> None:
        self._durations = durations
        self.order = functools.cache(self._order)

    def _order(self, computation: Computation) -> Order:
        tasks = self._tasks(computation)
        best = _Trial(tasks).follow()
        if not any(each.groups and each.stream is not None for each in tasks):
            return best
        work = [each for each in tasks if each.is_work]
        priorities, found = min(
            ((each, _Trial(tasks).search(each)) for each in (_by_need(tasks), _by_critical_path(tasks))),
            key=lambda trial: trial[1].seconds,
        )
        # Every process must find the same order, so the search is seeded.
        seeded, long = random.Random(0), [each for each in work if each.groups or each.seconds > 1e-4]
        for _ in range(min(_SEARCH_EFFORT // len(work), _MOST_TRIALS)):
            changed = _promoted(priorities, seeded.choice(long), priorities[seeded.choice(long).place])
            if (trial := _Trial(tasks).search(changed)).seconds <= found.seconds:
                priorities, found = changed, trial
        return min(best, found, key=lambda each: each.seconds)

    def _tasks(self, computation: Computation) -> list[_Task]:
        graph = Dependencies(computation)
        tasks = {each: _Task(each, place, does_work(each)) for place, each in enumerate(computation.instructions)}
        for instruction, task in tasks.items():
            task.before = sorted(map(tasks.__getitem__, graph.before[instruction]), key=lambda each: each.place)
            for earlier in task.before:
                earlier.after.append(task)
            if not task.is_work:
                continue
            self._describe(task)
            if instruction in graph.done:
                task.done = tasks[graph.done[instruction]]
                task.done.start = task
            task.bytes = _new_bytes(instruction, graph.result(instruction))
            task.readers = len(graph.readers[instruction])
            for reader in graph.readers[instruction]:
                tasks[reader].reads.append(task)
        for output, _ in graph.buffers(computation.root):
            tasks[output].is_output = True
        return list(tasks.values())

    def _describe(self, task: _Task) -> None:
        instruction = task.instruction
        is_asynchronous = instruction.opcode.endswith("-start")
        if instruction.opcode in ("while", "conditional", "call"):
            within = (each for called in instruction.called for each in called.walk())
            task.groups = frozenset(_groups(each) for each in within if each.collective)
            trips = 0 if LATER_ROUNDS_SCOPE in instruction.path else instruction.trips or 1
            task.seconds = trips * max(self.order(each).seconds for each in usual_branches(instruction))
        elif instruction.collective:
            task.seconds = self._durations.of_collective(instruction).seconds
            task.groups = frozenset([_groups(instruction)])
            task.stream = instruction.has_second_stream if is_asynchronous else None
        else:
            task.seconds = self._durations.of_kernel(instruction).seconds
            task.stream = "copies" if is_asynchronous else None


class _Trial:
    """One pass through a computation, which keeps the time as it lists the instructions."""

    def __init__(self, tasks: Sequence[_Task]) -> None:
        self._tasks, self._listed, self._is_listed = tasks, list[Instruction](), [False] * len(tasks)
        self._now, self._free_at = 0.0, collections.defaultdict[Hashable, float](float)
        self._ready_at = [0.0] * len(tasks)
        self._flying: dict[_Task, float] = {}
        """The asynchronous tasks that have not been waited for, each with the time of its end."""
        self._waiting_for = [len(each.before) for each in tasks]
        self._ready: dict[_Task, None] = {}
        self._turn = 0
        """The first place in XLA's order that has not been listed."""
        self._early: dict[_Task, int] = {}
        """The tasks that were listed before their turn and whose results are held, with their readers to come."""
        self._early_bytes = 0.0

    def follow(self) -> Order:
        """Times XLA's own order."""
        for task in self._tasks:
            self._list(task)
        return Order(self._now, self._listed)

    def search(self, priorities: Sequence[float]) -> Order:
        """Lists what can start soonest, and among those what has the highest priority."""
        for task in self._tasks:
            if not task.before:
                self._arrive(task)
        while self._ready:
            self._start(self._choose(priorities))
        for task in self._tasks:
            self._list(task)
        return Order(self._now, self._listed)

    def _choose(self, priorities: Sequence[float]) -> _Task:
        def rank(task: _Task) -> tuple[float, float]:
            return max(starts[task], self._free_at[task.stream]), -priorities[task.place]

        room = EARLY_BYTES - self._early_bytes
        fitting = (each for each in self._ready if each.bytes <= room or each.place == self._turn)
        starts = {each: max(self._now, self._earliest(each) - _PATIENCE_SECONDS) for each in fitting}
        kernel = min((each for each in starts if each.stream is None), key=rank, default=None)
        if kernel is None:
            turn = self._tasks[self._turn]
            return turn if len(starts) < len(self._ready) else min(starts, key=rank)
        # What its stream could not begin during this kernel is held back, since something more urgent may come.
        end = starts[kernel] + kernel.seconds
        queued = (each for each in starts if each.stream is not None and starts[each] <= starts[kernel])
        return min((each for each in queued if self._free_at[each.stream] < end), key=rank, default=kernel)

    def _earliest(self, task: _Task) -> float:
        return max(self._now, self._ready_at[task.place], *map(self._flying.__getitem__, self._conflicts(task)))

    def _conflicts(self, task: _Task) -> list[_Task]:
        """Returns the collectives in flight that the task must wait for."""

        def conflict(own: _Groups, other: _Groups) -> bool:
            # A loop's own collectives would queue behind those of the same devices anyway.
            return task.stream is None and task.seconds > 0 if own == other else _may_deadlock(own, other)

        flying = self._flying if task.groups else ()
        return [each for each in flying if any(conflict(a, b) for a in task.groups for b in each.groups)]

    def _start(self, task: _Task) -> None:
        for other in self._conflicts(task):
            assert other.done
            self._list(other.done)
        self._list(task)

    def _list(self, task: _Task) -> None:
        """Lists a task, after whatever it needs that does no work: views, and the ends of asynchronous tasks."""
        if self._is_listed[task.place]:
            return
        for earlier in task.before:
            self._list(earlier)
        if task.start:
            self._now = max(self._now, self._flying.pop(task.start))
        elif task.done:
            begins = max(self._now, self._free_at[task.stream])
            self._flying[task] = self._free_at[task.stream] = begins + task.seconds
        else:
            self._now += task.seconds
        self._listed.append(task.instruction)
        self._is_listed[task.place] = True
        self._count_memory(task)
        if task.is_work:
            self._ready.pop(task, None)
            self._release(task, self._now)

    def _release(self, task: _Task, time: float) -> None:
        """Tells the tasks after this one when it is over."""
        for later in task.after:
            over = self._flying.get(task, time) if later is task.done else time
            self._ready_at[later.place] = max(self._ready_at[later.place], over)
            self._waiting_for[later.place] -= 1
            if not self._waiting_for[later.place]:
                self._arrive(later)

    def _arrive(self, task: _Task) -> None:
        if task.is_work:
            self._ready[task] = None
        else:
            self._release(task, self._ready_at[task.place])

    def _count_memory(self, task: _Task) -> None:
        def forget(early: _Task) -> None:
            if self._early.pop(early, None) is not None:
                self._early_bytes -= early.bytes

        if task.bytes:
            self._early[task] = task.readers
            self._early_bytes += task.bytes
        for source in task.reads:
            if source in self._early:
                self._early[source] -= 1
                if not self._early[source] and not source.is_output:
                    forget(source)
        while self._turn < len(self._tasks):
            turn = self._tasks[self._turn]
            if not self._is_listed[turn.place] and (turn.is_work or turn.start):
                break
            forget(turn)
            self._turn += 1


def _by_need(tasks: Sequence[_Task]) -> list[float]:
    """Keeps the kernels in XLA's order. What is asynchronous, or only feeds that, takes its first user's priority."""
    priorities = [-float(each.place) for each in tasks]
    for task in reversed(tasks):
        if (task.stream is not None or not task.is_work) and task.after:
            priorities[task.place] = max(priorities[each.place] for each in task.after)
    return priorities


def _by_critical_path(tasks: Sequence[_Task]) -> list[float]:
    """Ranks each task by the longest chain from it to the end, in which a stream's collectives follow one another."""

    def chains(order: Sequence[_Task], following: dict[_Task, _Task]) -> list[float]:
        lengths = [0.0] * len(tasks)
        for task in reversed(order):
            later = [*task.after, following[task]] if task in following else task.after
            lengths[task.place] = task.seconds + max((lengths[each.place] for each in later), default=0)
        return lengths

    soonest, alone = [0.0] * len(tasks), chains(tasks, {})
    for task in tasks:
        soonest[task.place] = max((soonest[each.place] + each.seconds for each in task.before), default=0)
    order = sorted(tasks, key=lambda each: (soonest[each.place], -alone[each.place], each.place))
    following: dict[_Task, _Task] = {}
    for stream in (False, True):
        following |= dict(itertools.pairwise(each for each in order if each.stream is stream))
    return chains(order, following)


def _promoted(priorities: Sequence[float], task: _Task, priority: float) -> list[float]:
    """Gives a task another priority. What it needs gets at least as much."""
    changed, pending = list(priorities), [task]
    changed[task.place] = priority
    while pending:
        for earlier in pending.pop().before:
            if changed[earlier.place] < priority:
                changed[earlier.place] = priority
                pending.append(earlier)
    return changed


def _groups(collective: Instruction) -> _Groups:
    return frozenset(map(frozenset, collective.work.groups))


@functools.lru_cache(256)
def _may_deadlock(these: _Groups, those: _Groups) -> bool:
    """Whether two collectives on different groups must not be in flight together.

    Two devices that take part in both could each run one first, and wait for the other. XLA keeps the same rule.
    """
    return any(len(a & b) > 1 for a in these for b in those)


def _new_bytes(instruction: Instruction, result: Instruction) -> float:
    """Counts the results, except those that are operands updated in place."""
    updated = set(instruction.inputs) if instruction.opcode in ("while", "conditional") or _updates(instruction) else ()
    return sum(each.bytes for each in result.arrays if each not in updated and not each.is_on_host)


def _updates(instruction: Instruction) -> bool:
    within = (each for called in instruction.called for each in called.instructions)
    is_own = instruction.opcode in ("dynamic-update-slice", "scatter") or "operand_aliasing" in instruction.attributes
    return is_own or any(map(_updates, within))
