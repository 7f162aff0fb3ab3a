"""The tile sizes of Hopper's attention kernels, by the head sizes of q and of v."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ForwardTiles:
    step: int
    """The number of keys in each step."""
    stages: int
    query_slots: int
    """The buffers for queries. With two, the next item's queries load while this one's are in use."""
    staged_columns: int


@dataclasses.dataclass(frozen=True)
class BackwardTiles:
    gradients: str
    """Which of "qkv" one kernel computes. With "k" or "v" the keys are resident, and otherwise the queries."""
    step: int
    stages: int
    staged_columns: int | None = 64
    """The width of the staging buffer for results. With None, they borrow the staging buffer of dS."""


FORWARD = {
    (64, 64): ForwardTiles(step=128, stages=4, query_slots=2, staged_columns=64),
    (128, 128): ForwardTiles(step=128, stages=2, query_slots=2, staged_columns=128),
    (192, 128): ForwardTiles(step=128, stages=2, query_slots=1, staged_columns=64),
    (256, 256): ForwardTiles(step=64, stages=2, query_slots=1, staged_columns=128),
}

FORWARD_FP8 = {
    (64, 64): ForwardTiles(step=128, stages=4, query_slots=2, staged_columns=64),
    (128, 128): ForwardTiles(step=128, stages=3, query_slots=2, staged_columns=128),
    (192, 128): ForwardTiles(step=128, stages=2, query_slots=2, staged_columns=128),
}

# Registers hold all three gradients only for small heads. Thread blocks add to dq in whatever order they run.
BACKWARD_FUSED = {
    (64, 64): BackwardTiles("qkv", step=128, stages=2),
    (128, 128): BackwardTiles("qkv", step=64, stages=2, staged_columns=128),
}

# Each kernel recomputes the scores, and writes its gradients once.
BACKWARD_SEPARATE = {
    (64, 64): [BackwardTiles("kv", step=64, stages=4), BackwardTiles("q", step=128, stages=3)],
    (128, 128): [BackwardTiles("kv", step=64, stages=3), BackwardTiles("q", step=64, stages=4)],
    (192, 128): [BackwardTiles("kv", step=32, stages=4), BackwardTiles("q", step=64, stages=3)],
    (256, 256): [BackwardTiles(gradient, step=32, stages=2) for gradient in "kvq"],
}


# FP8 codes are held in shared memory beside the 16-bit tiles, so these kernels need smaller buffers.
_BESIDE_CODES = {
    ((64, 64), "qkv"): BackwardTiles("qkv", step=128, stages=2, staged_columns=16),
    ((128, 128), "qkv"): BackwardTiles("qkv", step=64, stages=2, staged_columns=None),
    ((192, 128), "q"): BackwardTiles("q", step=64, stages=2),
}


def backward_kernels(sizes: tuple[int, int], separate: bool, has_codes: bool) -> list[BackwardTiles]:
    kernels = BACKWARD_SEPARATE[sizes] if separate or sizes not in BACKWARD_FUSED else [BACKWARD_FUSED[sizes]]
    return [_BESIDE_CODES.get((sizes, each.gradients), each) for each in kernels] if has_codes else kernels


def padded_sizes(head_size: int, value_size: int) -> tuple[int, int] | None:
    """Returns the smallest head sizes that have kernels and are at least these, or None."""
    return next(((q, v) for q, v in FORWARD if q >= head_size and v >= value_size), None)
