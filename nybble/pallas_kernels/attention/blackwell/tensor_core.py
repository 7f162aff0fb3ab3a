"""How the two consumers of Blackwell's attention kernels use the tensor core and its memory.

Each consumer issues its own matmuls. Tensor memory, of 128 rows and 512 columns, has three parts:

- The scores, which the consumers take turns to fill and to load into registers. That is ping-pong scheduling: one's
  matmuls run during the other's softmax. Sharing them leaves room for the block scales.
- The sums: each consumer's output in the forward pass, and their common gradients in the backward pass.
- Some columns of each consumer's own. They hold the scores' block scales, and later in the step P or dS.

PTX orders two matmuls only if they have the same accumulator. So nothing here is overwritten until a barrier has said
that the matmuls that read it are done.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.pallas_kernels.attention.blackwell import stages
from nybble.pallas_kernels.attention.blackwell.stages import Side
from nybble.pallas_kernels.attention.registers import ROW_PER_THREAD
from nybble.pallas_kernels.mosaic import Barrier, Ref, Scratch, private_jax
from nybble.pallas_kernels.mosaic.warpgroups import CONSUMERS, TILE_ROWS, PingPongBarrier
from nybble.pallas_kernels.quantize import scale_tiles

_SCALES = "scales"
_AT_ONCE = 128


def load(source: Ref) -> jax.Array:
    return plgpu.async_load_tmem(source, layout=ROW_PER_THREAD.layout)


def _in_vectors(x: jax.Array, dtype: DTypeLike, size: int) -> jax.Array:
    """Casts `x`, and groups each thread's row in vectors of `size` bytes."""
    length = size // jnp.dtype(dtype).itemsize
    return plgpu.layout_cast(x, plgpu.Layout.TCGEN05_TMEM_NATIVE(length)).astype(dtype)


def store(x: jax.Array, operand: Ref) -> None:
    """Casts a matrix, and starts storing it in tensor memory."""
    plgpu.async_store_tmem(operand, _in_vectors(x, operand.dtype, 4))


def store_rows(x: jax.Array, destination: Ref) -> None:
    """Writes a matrix straight to global or shared memory, 16 bytes at a time."""
    private_jax.store_unoptimized(_in_vectors(x, destination.dtype, 16), destination)


def order_tensor_core(side: str) -> None:
    """Orders the thread's `tcgen05` instructions "before" or "after" a barrier."""
    private_jax.run_ptx(f"tcgen05.fence::{side}_thread_sync;")


def _issue(product: Ref, a: Ref, b: Ref, scales: dict[str, Ref]) -> None:
    """Starts product = a @ b.T. Long rows take a loop, since their descriptors would not all fit in registers."""
    if scales or a.shape[1] < 2 * _AT_ONCE:
        plgpu.tcgen05_mma(product, a, b.transpose((1, 0)), accumulate=False, **scales)
        return

    @pl.loop(lax.optimization_barrier(jnp.int32(0)), a.shape[1] // _AT_ONCE)
    def _(index: jax.Array) -> None:
        left, right = (x.at[:, pl.ds(index * _AT_ONCE, _AT_ONCE)] for x in (a, b))
        plgpu.tcgen05_mma(product, left, right.transpose((1, 0)), accumulate=index > 0)


def allocate_turns() -> Scratch:
    return plgpu.Barrier(num_barriers=CONSUMERS, orders_tensor_core=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TensorCore:
    scores: Ref
    sums: Ref
    own: Sequence[Ref]
    """Views of both consumers' own columns."""
    done: Barrier
    turns: Barrier
    views: tuple[DTypeLike, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def allocate(
        cls, scores: int, sums: int, own: int, dtypes: Iterable[DTypeLike], sides: Iterable[Side]
    ) -> "TensorCore":
        """The sizes are in columns of 32 bits. `dtypes` are those of P and dS."""
        views: dict[DTypeLike, Scratch] = {}
        for dtype in (jnp.dtype(each) for each in dtypes):
            views[dtype] = plgpu.TMEM((TILE_ROWS, CONSUMERS * own * 4 // dtype.itemsize), dtype, packed=True)
        for scales in (side.block_scales for side in sides if side.block_scales is not None):
            assert 2 * scales.shape[1] * scale_tiles.PER_WORD <= own
            views[_SCALES] = plgpu.TMEM(
                (TILE_ROWS, CONSUMERS * own), scales.dtype, layout=plgpu.TMEMLayout.SCALES_LAYOUT
            )
        return cls(
            plgpu.TMEM((TILE_ROWS, scores), jnp.float32),
            plgpu.TMEM((TILE_ROWS, sums), jnp.float32),
            stages.in_same_memory(*views.values()),
            plgpu.Barrier(num_arrivals=2, num_barriers=CONSUMERS, orders_tensor_core=True),
            allocate_turns(),
            tuple(views),
        )

    @property
    def ping_pong(self) -> PingPongBarrier:
        return PingPongBarrier(self.turns, lax.axis_index("warpgroup"))

    def wait(self) -> None:
        """Waits for all the matmuls that this consumer has issued.

        Only one thread issues them. Without the warpgroup's arrival, the other warps could fall a whole phase behind.
        """
        done = self.done.at[lax.axis_index("warpgroup")]
        plgpu.barrier_arrive(done)
        plgpu.tcgen05_commit_arrive(done)
        plgpu.barrier_wait(done)

    def multiply(self, rows: Side, columns: Side, with_seconds: bool = False) -> list[jax.Array]:
        """Returns the product of the sides' factors and, if asked, of their seconds. Earlier matmuls are then done."""
        pairs = [[side.first if side.factor is None else side.factor for side in (rows, columns)]]
        pairs += [[rows.second, columns.second]] * with_seconds
        width, scales = pairs[0][1].shape[0], {}
        if rows.block_scales is not None:
            self.wait()  # The scales replace the last step's P or dS.
            count = rows.block_scales.shape[1] * scale_tiles.PER_WORD
            for index, (name, side) in enumerate({"a_scale": rows, "b_scale": columns}.items()):
                scales[name] = self._own(_SCALES, index, count)
                plgpu.async_copy_scales_to_tmem(side.block_scales, scales[name])
        places = [self.scores.at[:, pl.ds(index * width, width)] for index in range(len(pairs))]
        self.ping_pong.wait_turn()
        for place, (a, b), given in zip(places, pairs, (scales, {}), strict=False):
            _issue(place, a, b, given)
        self.wait()
        products = list(map(load, places))
        plgpu.wait_load_tmem()
        self.ping_pong.pass_turn()
        return products

    def operand(self, dtype: DTypeLike, size: int, index: int = 0) -> Ref:
        """Returns a place for the left operand of a matmul: the `index`-th of its size in this consumer's columns."""
        return self._own(jnp.dtype(dtype), index, size)

    def commit(self) -> None:
        """Makes the warpgroup's stores to tensor memory visible to the thread that issues its matmuls."""
        order_tensor_core("before")
        plgpu.commit_tmem()
        order_tensor_core("after")

    def _own(self, view: DTypeLike, index: int, size: int) -> Ref:
        both = list(self.own)[self.views.index(view)]
        return both.at[:, pl.ds(lax.axis_index("warpgroup") * (both.shape[1] // CONSUMERS) + index * size, size)]
