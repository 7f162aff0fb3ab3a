"""What a deep model would do, judged from the step of a copy with few layers.

The loops over layers take more turns. Outside them, whatever is done for each layer or to a stack of all layers takes
longer in proportion: the optimizer, the quantisation of weights and the sums of gradients, for example.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Hashable, Sequence

from nybble.layers.transformer.stack import LOOP_SCOPE
from nybble.train.schedule.hlo import Array, Computation, Instruction

FEW_LAYERS = 5
"""Little else in a step comes in fives, so what does can be taken to belong to the layers."""
_OWN_TURN = re.compile(rf"{LOOP_SCOPE}(?:(?!while).)*/while/body/(?!.*while)")


@dataclasses.dataclass(frozen=True)
class Depth:
    compiled: int
    wanted: int

    def is_stack(self, shape: Sequence[int]) -> bool:
        return len(shape) > 1 and self.compiled in shape

    def is_over_layers(self, loop: Instruction) -> bool:
        """A loop that XLA has rewritten has lost its name, but its instructions keep theirs."""
        if loop.opcode != "while" or not 0 < (loop.trips or 0) <= self.compiled:
            return False
        if loop.path.endswith("while"):
            return LOOP_SCOPE in loop.scopes
        body = loop.called[0].instructions
        return any(_OWN_TURN.search(each.path) for each in body) and not any(map(self.is_over_layers, body))

    def growth(self, instruction: Instruction, around: Computation, moved: float) -> float:
        """The factor on the time of an instruction that is outside the loops over layers, and moves so many bytes."""
        if _OWN_TURN.search(instruction.path):  # XLA has peeled it from a loop.
            return 1

        def is_of_layers(array: Array) -> bool:
            return self.is_stack(array.shape) or _counts(around)[_kind(instruction, array)] >= self.compiled

        arrays = [each for each in _arrays(instruction) if each.bytes <= moved]  # It only slices any larger one.
        share = sum(each.bytes for each in filter(is_of_layers, arrays)) / (sum(each.bytes for each in arrays) or 1)
        return 1 + share * (self.wanted / self.compiled - 1)


@functools.lru_cache(64)
def _counts(computation: Computation) -> collections.Counter[Hashable]:
    """How often each kind of instruction meets each type of array."""
    counts: collections.Counter[Hashable] = collections.Counter()
    for each in computation.instructions:
        if not _OWN_TURN.search(each.path):
            kinds = collections.Counter(_kind(each, array) for array in _arrays(each))
            # XLA merges the layers' collectives and fusions, but one layer's fusion has several arrays of a type too.
            merged = {kind: n if each.collective else 1 + (n >= 2 * FEW_LAYERS) * n for kind, n in kinds.items()}
            counts.update(merged)
    return counts


def _arrays(instruction: Instruction) -> list[Array]:
    if instruction.collective == "all-reduce":  # XLA joins many arrays into one vector for it.
        joined = (each.inputs if "concatenate" in each.name else each.arrays for each in instruction.operands)
        return list(itertools.chain.from_iterable(joined))
    return instruction.inputs if instruction.collective else instruction.inputs + instruction.work.arrays


def _kind(instruction: Instruction, array: Array) -> Hashable:
    return instruction.collective or (instruction.work.opcode, instruction.path), array
