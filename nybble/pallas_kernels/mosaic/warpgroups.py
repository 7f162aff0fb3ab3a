"""The shape of our warp-specialised kernels: one producer warpgroup that loads, and consumers that multiply."""

import dataclasses
from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import mosaic
from nybble.pallas_kernels.mosaic import WARPGROUP_ROWS, Barrier, Ref, Scratch, private_jax
from nybble.pallas_kernels.mosaic.durations import timed_kernel
from nybble.pallas_kernels.mosaic.ring import Ring
from nybble.pallas_kernels.mosaic.tile_queue import COUNTER, TileQueue

CONSUMERS = 2
TILE_ROWS = CONSUMERS * WARPGROUP_ROWS
_REGISTERS = {2: (24, 240), 3: (32, 160)}  # Of a producer's thread and of a consumer's, by the number of consumers.
_REGISTERS_WITH_ISSUER = 40, 232


@dataclasses.dataclass(frozen=True)
class Block:
    """The references that one warpgroup of a thread block works with, in the trees that `launch` was given."""

    inputs: PyTree
    outputs: PyTree
    rings: PyTree
    scratch: PyTree
    warpgroup: jax.Array
    queue: TileQueue
    counter: Ref | None
    """The queue's counter, which only the producer has."""
    is_issuer: bool = False

    def fold_tiles[T](self, count: Index, body: Callable[[jax.Array, T], T], carry: T) -> T:
        """Folds `body(index, carry)` over this cluster's share of `count` tiles, which go in order to whoever is free.

        Every warpgroup calls this once, with the same count. In a cluster of several blocks, the consumers must wait
        for at least one load in each tile.
        """
        if isinstance(count, int) and count == lax.axis_size("cluster"):  # The GPU itself hands out whole clusters.
            return body(lax.axis_index("cluster"), carry)
        if self.is_issuer:
            return self.queue.follow(count, body, carry)
        if self.counter is None:
            return self.queue.consume(count, body, carry)
        return self.queue.produce(self.counter, count, body, carry)

    @property
    def rows(self) -> pl.Slice:
        """A consumer's rows of the tile."""
        return pl.ds(self.warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS)


def launch(
    name: str,
    produce: Callable[[Block], None],
    consume: Callable[[Block], None],
    *,
    inputs: PyTree,
    out_types: PyTree,
    rings: PyTree,
    scratch: PyTree,
    clusters: int,
    cluster_size: int = 1,
    consumers: int = CONSUMERS,
    approx_math: bool = False,
    compute_seconds: float = 0.0,
    aside: Callable[[Block], None] = lambda _: None,
    issue: Callable[[Block], None] | None = None,
) -> PyTree:
    """Runs a persistent kernel, whose blocks find themselves on the axes "cluster" and "block".

    `compute_seconds` is how long its matmuls take, for XLA's scheduler. The producer's warpgroup first calls `aside`,
    which may give work to the three warps that do not load.

    On Blackwell, the second of its warps may `issue` the MMAs. The consumers must then wait for it in each tile, and
    can read their rows of tensor memory with `private_jax.load_accumulator`.
    """
    of_producer, of_consumers = _REGISTERS_WITH_ISSUER if issue else _REGISTERS[consumers]
    flat_inputs, input_tree = jax.tree.flatten(jax.tree.map(private_jax.unvarying, inputs) if issue else inputs)
    flat_out_types, output_tree = jax.tree.flatten(out_types)

    def kernel(*refs: Ref, rings: PyTree, scratch: PyTree, queue: TileQueue) -> None:
        inputs = jax.tree.unflatten(input_tree, refs[: len(flat_inputs)])
        outputs = jax.tree.unflatten(output_tree, refs[len(flat_inputs) : -1])
        warpgroup = lax.axis_index("warpgroup")
        block = Block(inputs, outputs, rings, scratch, warpgroup, queue, counter=None)
        each_ring = jax.tree.leaves((queue.ring, rings), lambda node: isinstance(node, Ring))

        def load() -> None:
            produce(dataclasses.replace(block, counter=refs[-1]))
            for ring in reversed(each_ring):  # The queue is the first to be needed, and the last to be free.
                ring.close()

        @pl.when(warpgroup == consumers)
        def _() -> None:
            plgpu.set_max_registers(of_producer, action="decrease")
            aside(block)
            # Loading with one warp is faster, since four take issue slots from the consumers. But `warp_map` refuses
            # the arrays of a `shard_map` that tracks how they vary.
            if issue:
                _in_warps(load, lambda: issue(dataclasses.replace(block, is_issuer=True)))
            elif any(jax.typeof(x).manual_axis_type.varying for x in flat_inputs):
                load()
            else:
                _in_warps(load)

        @pl.when(warpgroup < consumers)
        def _() -> None:
            plgpu.set_max_registers(of_consumers, action="increase")
            # The queue's inline code picks a thread by the hardware's numbering, in which regrouped warps have two.
            pl.when(warpgroup == 0)((lambda: _in_warps(queue.prepare)) if issue else queue.prepare)
            for ring in each_ring:
                ring.open()
            consume(block)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        if issue:
            private_jax.regroup_consumer_warps()

    *outputs, _ = timed_kernel(
        kernel,
        out_type=[*flat_out_types, COUNTER],
        scratch_types={"rings": rings, "scratch": scratch, "queue": TileQueue.allocate(consumers, cluster_size)},
        compute_seconds=compute_seconds,
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(cluster_size,),
        cluster_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        kernel_name=f"nybble_{name}",
        compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, approx_math=approx_math),
    )(*flat_inputs)
    return jax.tree.unflatten(output_tree, outputs)


def _in_warps(*roles: Callable[[], None]) -> None:
    """Runs each role in one of the warpgroup's warps."""

    @plgpu.warp_map
    def _(warp: jax.Array) -> None:
        for index, role in enumerate(roles):
            pl.when(warp == index)(role)


@dataclasses.dataclass(frozen=True)
class PingPongBarrier:
    """Keeps the two consumers out of phase, so that one's matmuls hide the other's remaining arithmetic."""

    barriers: Barrier
    warpgroup: jax.Array

    @staticmethod
    def allocate() -> Scratch:
        return plgpu.Barrier(num_barriers=CONSUMERS)

    def __enter__(self) -> None:
        pl.when(self.warpgroup == 1)(lambda: plgpu.barrier_arrive(self.barriers.at[0]))

    def __exit__(self, *_: object) -> None:
        pl.when(self.warpgroup == 0)(lambda: plgpu.barrier_wait(self.barriers.at[0]))

    def wait_turn(self) -> None:
        plgpu.barrier_wait(self.barriers.at[self.warpgroup])

    def pass_turn(self) -> None:
        plgpu.barrier_arrive(self.barriers.at[1 - self.warpgroup])


class NamedPingPongBarrier(PingPongBarrier):
    """The same on two of the multiprocessor's named barriers, which need no polling of shared memory."""

    _FIRST = 8  # Mosaic has barrier 0 for the block, and one more for each warpgroup.

    @staticmethod
    def allocate() -> Scratch:
        return None

    def __enter__(self) -> None:
        pl.when(self.warpgroup == 1)(self.pass_turn)

    def __exit__(self, *_: object) -> None:
        pl.when(self.warpgroup == 0)(self.wait_turn)

    def wait_turn(self) -> None:
        private_jax.run_ptx("bar.sync $0, 256;", self._FIRST + self.warpgroup)

    def pass_turn(self) -> None:
        private_jax.run_ptx("bar.arrive $0, 256;", self._FIRST + 1 - self.warpgroup)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JointStaging:
    """A staging buffer in which the two consumers put their rows of a tile together. They alternate two slots.

    A consumer must be done with one slot before it writes the next. Then nobody writes a slot that is still being read.
    """

    tiles: Ref
    shared: Barrier

    @classmethod
    def allocate(cls, columns: int, dtype: DTypeLike) -> "JointStaging":
        barriers = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=2)
        return cls(mosaic.swizzled((2, TILE_ROWS, columns), dtype), barriers)

    def spare(self, slot: jax.Array, rows: pl.Slice) -> Ref:
        """Returns a consumer's rows of the slot that it will write next, which are free for other uses until then."""
        return self.tiles.at[slot, rows]

    def put(self, slot: jax.Array, rows: pl.Slice, x: jax.Array) -> None:
        """Writes this consumer's rows. Its earlier writes to shared memory become ready for TMA too."""
        self.tiles[slot, rows] = x
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.shared.at[slot])

    def wait(self, slot: jax.Array) -> None:
        """Waits until both consumers have written their rows."""
        plgpu.barrier_wait(self.shared.at[slot])
