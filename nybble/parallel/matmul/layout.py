"""Which mesh axes split a matmul's experts, tokens, inputs and outputs, given how its arrays are sharded."""

import dataclasses
import math
import warnings
from collections.abc import Sequence

from nybble.framework.recipes import Recipe
from nybble.pallas_kernels.linear.dense import Quantization
from nybble.parallel.axis import NO_AXIS, Axis
from nybble.parallel.matmul.weights import Split
from nybble.parallel.partitioning import Assignment, Operation, Sharding
from nybble.parallel.regions import Sides


@dataclasses.dataclass(frozen=True)
class Dimensions:
    """The sizes in y[*stack, *tokens, *outputs] = x[*stack, *tokens, *inputs] @ w[*stack, *inputs, *outputs]."""

    stack: tuple[int, ...]
    tokens: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def names(self, *groups: str) -> tuple[str, ...]:
        return tuple(f"{group}{index}" for group in groups for index in range(len(getattr(self, group))))

    @property
    def sizes(self) -> dict[str, int]:
        names = self.names("stack", "tokens", "inputs", "outputs")
        return dict(zip(names, self.stack + self.tokens + self.inputs + self.outputs, strict=True))


@dataclasses.dataclass(frozen=True)
class LinearOperation[Passes: Quantization](Operation):
    """A dense, grouped or sparse matmul. Its first two operands are the input and the weight."""

    passes: Passes
    dimensions: Dimensions

    differentiable = 2

    @property
    def is_plain_jax(self) -> bool:
        return not (self.passes.recipe.matmuls or self.passes.in_kernel or self.passes.is_portable)


def assign(dimensions: Dimensions, recipe: Recipe, x: Sharding, w: Sharding, y: Sharding, block: int = 1) -> Assignment:
    """Splits the work so that the arrays move little, and so that every axis that shards one of them has a share.

    Each device gets whole scale blocks of the inputs and the outputs, and whole multiples of `block`. Its tokens may be
    any number, since their blocks start afresh on each device.
    """
    stack, tokens, inputs, outputs = (dimensions.names(each) for each in ("stack", "tokens", "inputs", "outputs"))
    shared = {name: (own := w.get(name, NO_AXIS)) - (own - x.get(name, NO_AXIS)) for name in inputs}
    assignment = Assignment(dimensions.sizes)
    for names, sharding in [
        (inputs, shared),
        (stack + tokens + outputs, y),
        (stack + tokens + inputs, x),
        (stack + outputs + inputs, w),
    ]:
        assignment.offer(names, sharding)
    for side, names, run in zip(("inputs", "outputs"), (inputs, outputs), recipe.blocks, strict=False):
        _keep_blocks_whole(assignment, names, max(run, block), f"the {side} of a matmul in {recipe.name!r}")
    return assignment


def _keep_blocks_whole(assignment: Assignment, names: Sequence[str], block: int, what: str) -> None:
    """Takes mesh axes off the dimensions `names`, innermost first, until a device's runs of them are whole blocks."""
    for index, name in reversed(list(enumerate(names))):
        length = math.prod(assignment.sizes[each] for each in names[index:])
        while (axis := assignment.axes[name]) and length % (axis.size * block):
            assignment.axes[name] = Axis(axis.parts[:-1])
            warnings.warn(
                f"Splitting {length} of {what} over {axis.size} devices would cut its blocks of {block}, so they are "
                f"gathered over {axis.names[-1]!r}, whose devices repeat each other's work. A multiple of "
                f"{axis.size * block} would be split.",
                stacklevel=2,
            )


def split_of(dimensions: Dimensions, assignment: Assignment, recipe: Recipe, w: Sharding) -> tuple[Split, Sides]:
    """Returns the split, and the sharding in which it takes the weight.

    A weight that is sharded over axes of the tokens stays so, and is all-gathered once quantised, as under the
    trainer's FSDP. That needs it sharded along the first of its inputs or outputs, in whole tiles.
    """
    groups = [dimensions.names(each) for each in ("stack", "tokens", "inputs", "outputs")]
    experts, tokens, inputs, outputs = map(assignment.joined, groups)
    split = Split(tokens, inputs, outputs, experts=experts, sequence_parallel=False)
    axes = dict(assignment.axes)
    for side, names in enumerate(groups[2:]):
        stored = w.get(names[0], NO_AXIS) if names else NO_AXIS
        if storage := stored - (stored - tokens):
            rows, leftover = divmod(assignment.sizes[names[0]], (axes[names[0]] + storage).size)
            length = rows * math.prod(assignment.sizes[name] // axes[name].size for name in names[1:])
            if not leftover and length % recipe.weight_tile == 0:
                split = dataclasses.replace(split, storage=storage, storage_side=side)
                axes[names[0]] += storage
                break
    return split, tuple(axes[name] for name in dimensions.names("stack", "inputs", "outputs"))
