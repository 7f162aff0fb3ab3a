"""The two accumulators in tensor memory, of which the tensor core fills one while the consumers drain the other.

Tensor memory has 512 columns. Two tiles of 256 leave none for block scales, so beside scales they overlap: the first
tile's last columns are the second one's first. The consumers read a tile's two ends before its middle, which
needs no branch on which tile it is, and the next may start as soon as they have. The middle is safe until the tile
after that, by when they have read it too.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.padding import round_up
from nybble.pallas_kernels.mosaic import Barrier, Ref, Scratch, private_jax
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS

_COLUMNS = 512

type Read = Callable[[int, int], jax.Array]
"""Takes a panel's first column and its end, and returns one consumer's rows of it."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accumulators:
    memory: Ref
    full: Barrier
    empty: Barrier
    """In a pair, the leader's counts the consumers of both blocks."""
    columns: int = dataclasses.field(metadata={"static": True})
    overlap: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def allocate(cls, columns: int, is_pair: bool, scale_columns: int) -> "Accumulators":
        overlap = max(2 * columns + round_up(scale_columns, 16) - _COLUMNS, 0)
        options: Scratch = {"num_barriers": 1 if overlap else 2, "orders_tensor_core": True}
        empty: Scratch = plgpu.Barrier(num_arrivals=CONSUMERS, **options)
        if is_pair:
            empty = plgpu.ClusterBarrier(
                collective_axes=("block",), num_arrivals=CONSUMERS, leader_tracked=True, **options
            )
        memory = plgpu.TMEM((TILE_ROWS, 2 * columns - overlap), jnp.float32, collective=is_pair)
        return cls(memory, plgpu.Barrier(**options), empty, columns, overlap)

    @property
    def depth(self) -> int:
        """How many finished tiles can wait for the consumers."""
        return 1 if self.overlap else 2

    def barrier_of(self, barriers: Barrier, slot: jax.Array) -> Barrier:
        return barriers.at[0 if self.overlap else slot]

    def open(self) -> None:
        """Each consumer calls this first."""
        for index in range(self.depth):
            plgpu.barrier_arrive(self.empty.at[index])

    def close(self) -> None:
        """The issuer calls this last, since the kernel must not exit with a barrier phase that nobody waited for."""
        for index in range(self.depth):
            plgpu.barrier_wait(self.empty.at[index])

    def acquire(self, slot: jax.Array) -> Ref:
        """Returns an accumulator, once it may be overwritten."""
        plgpu.barrier_wait(self.barrier_of(self.empty, slot))
        return self.memory.at[:, pl.ds(slot * (self.columns - self.overlap), self.columns)]

    def publish(self, slot: jax.Array, pair: str | None) -> None:
        """Has the tensor core tell the consumers when all MMAs so far are done."""
        plgpu.tcgen05_commit_arrive(self.barrier_of(self.full, slot), pair)

    def drain(self, slot: jax.Array, use: Callable[[Read], None]) -> None:
        """Waits for a tile, and lets a consumer `use` it. A panel takes registers only from when it is read."""

        def load(first: int, end: int) -> jax.Array:
            start = slot * (self.columns - self.overlap) + first
            return private_jax.load_accumulator(self.memory, start, end - first)

        def read(first: int, end: int) -> jax.Array:
            middle = load(max(first, self.overlap), min(end, self.columns - self.overlap))
            plgpu.wait_load_tmem()
            return jnp.concatenate([*ends[: first == 0], middle, *ends[1 : 1 + (end == self.columns)]], 1)

        ends, empty = [], self.barrier_of(self.empty, slot)
        plgpu.barrier_wait(self.barrier_of(self.full, slot))
        if self.overlap:
            ends += [load(0, self.overlap), load(self.columns - self.overlap, self.columns)]
            plgpu.wait_load_tmem()
            plgpu.barrier_arrive(empty)
        use(read)
        if not self.overlap:
            plgpu.barrier_arrive(empty)
