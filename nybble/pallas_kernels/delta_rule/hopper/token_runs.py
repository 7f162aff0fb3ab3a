"""What the kernels before and after the rule share: blocks that walk along the tokens, straight from global memory.

Arrays are [tokens, key heads, columns]. A thread block is one warpgroup, and takes a run of tokens of up to four key
heads, one for each warp, so that a sum over a head stays within a warp. A thread keeps to the same few columns, whose
weights and their gradients stay in its registers. Each step loads the next step's tokens before it works on its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from nybble.framework.types import Index, PyTree
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.mosaic import Ref, private_jax
from nybble.pallas_kernels.mosaic.durations import timed_kernel

STEP = 4
"""The tokens in one step."""
_WARPS, _LANES = 4, 32
_SHORTEST_RUN, _BLOCKS_PER_CORE = 16, 8


@dataclasses.dataclass(frozen=True)
class Runs:
    tokens: int
    key_heads: int
    parts: int
    """How many blocks share a key head's columns."""

    @property
    def heads(self) -> int:
        return math.gcd(self.key_heads, _WARPS)

    @property
    def length(self) -> int:
        wanted = pl.cdiv(_BLOCKS_PER_CORE * devices.current().cores, self.key_heads // self.heads * self.parts)
        return max(pl.next_power_of_2(pl.cdiv(self.tokens, wanted)), _SHORTEST_RUN)

    @property
    def count(self) -> int:
        return pl.cdiv(self.tokens, self.length)

    def launch(self, name: str, kernel: Callable[..., None], inputs: Sequence[PyTree], out_types: PyTree) -> PyTree:
        """Calls `kernel(*inputs, *outputs)`, whose blocks find themselves on the axes "run", "heads" and "part"."""
        arrays, tree = jax.tree.flatten(list(inputs))
        return timed_kernel(
            lambda *refs: kernel(*jax.tree.unflatten(tree, refs[: len(arrays)]), *refs[len(arrays) :]),
            out_type=out_types,
            grid=(self.count, self.key_heads // self.heads, self.parts),
            grid_names=("run", "heads", "part"),
            kernel_name=f"nybble_{name}",
            compiler_params=dataclasses.replace(mosaic.COMPILER_PARAMS, approx_math=True),
        )(*arrays)

    def fold[T](
        self,
        load: Callable[[jax.Array], PyTree],
        body: Callable[[jax.Array, list[PyTree], T], T],
        carry: T,
        more: int = 0,
    ) -> T:
        """Folds `body(first_token, loaded, carry)` over the run's steps and `more`, with a `load` of each token."""

        def load_step(first: jax.Array) -> list[PyTree]:
            return [load(jnp.minimum(first + offset, self.tokens - 1)) for offset in range(STEP)]

        def step(index: jax.Array, state: tuple[list[PyTree], T]) -> tuple[list[PyTree], T]:
            # The last step loads its own tokens again, from the cache.
            following = load_step(self.start + jnp.minimum(index + 1, steps - 1) * STEP)
            work = functools.partial(body, self.start + index * STEP, state[0])
            # ptxas would otherwise save registers by moving those loads to the end of the step.
            return following, mosaic.without_delay(work, state[1], index)

        steps = self.length // STEP + more
        return lax.fori_loop(0, steps, step, (load_step(self.start), carry))[1]

    @property
    def start(self) -> jax.Array:
        return lax.axis_index("run") * self.length

    def store_step(self, first: jax.Array, store: Callable[[jax.Array, int], None]) -> None:
        """Calls `store(token, offset)` for each of a step's tokens that exists."""
        for offset in range(STEP):
            exists = self.tokens % self.length == 0 or first + offset < self.tokens
            pl.when(exists)(functools.partial(store, first + offset, offset))


@dataclasses.dataclass(frozen=True)
class Columns:
    """A block's view of `size` neighbouring columns of its key heads."""

    heads: int
    size: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.heads, self.size

    @property
    def layout(self) -> Any:
        """With fewer heads than warps, several warps do the same work."""
        tiling = plgpu.Tiling((self.shape, (self.size // _LANES,)))
        spare = [plgpu.Replicated(_WARPS // self.heads)] * (self.heads < _WARPS)
        warps = (*[-3] * (self.heads > 1), *spare)
        return plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=(-2,), vector_dim=-1)

    def _place(self, array: Ref, row: Index, first: Index) -> Ref:
        return array.at[row, pl.ds(lax.axis_index("heads") * self.heads, self.heads), pl.ds(first, self.size)]

    def load(self, array: Ref, row: Index, first: Index) -> jax.Array:
        return plgpu.load(self._place(array, row, first), layout=self.layout, optimized=False)

    def store(self, x: jax.Array, array: Ref, row: Index, first: Index) -> None:
        private_jax.store_unoptimized(x.astype(array.dtype), self._place(array, row, first))

    def zeros(self) -> jax.Array:
        return mosaic.filled(0, self.shape, self.layout)

    def dots(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sum(x * y, 1)

    def spread(self, per_head: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_head, self.shape, (0,)), self.layout)


def sigmoid(x: jax.Array) -> jax.Array:
    """A reciprocal square root is one instruction, where a division is several."""
    root = lax.rsqrt(1 + jnp.exp2(x * -math.log2(math.e)))
    return root * root
