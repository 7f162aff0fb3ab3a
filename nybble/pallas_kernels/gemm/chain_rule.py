"""The epilogue of a dgrad whose layer's input was a gated activation, of which the 16-bit gates and values were kept.

It turns a tile of the activation's gradient into those of the gates and of the values, so the former is never stored.
It works on short runs of columns, and loads each run's gates and values straight into registers during the one before.
`gated.py` has its counterpart for derivatives in 8 bits.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from nybble.framework.types import Index
from nybble.pallas_kernels import devices, mosaic
from nybble.pallas_kernels.gemm.epilogue import BUFFERS, Epilogue
from nybble.pallas_kernels.gemm.gated import rounded, rows_of
from nybble.pallas_kernels.gemm.schedule import Tile
from nybble.pallas_kernels.mosaic import HALF_TILE, WARPGROUP_ROWS, Ref, Scratch
from nybble.pallas_kernels.mosaic.warpgroups import Block
from nybble.pallas_kernels.quantize.deferred import Place, gates_and_values


@dataclasses.dataclass(frozen=True)
class ChainRuleEpilogue(Epilogue):
    """Its extra inputs are an `Activated` and, if it `is_routed`, each row's routing weight in float32."""

    outputs: int = 1
    """Whether the gradients are one array or two, as the parts of the `Activated` are."""
    is_routed: bool = False
    """Whether the gradient is multiplied by the routing weights. Two more outputs then hold the activation, and each
    run's term in the gradients of those weights."""
    weighs_activation: bool = False
    """Whether that activation is multiplied by them too."""

    approx_math = True

    @property
    def run(self) -> int:
        """The columns in one run. With more, ptxas for Blackwell would spill."""
        return HALF_TILE // 2 if devices.current().is_blackwell else HALF_TILE

    def out_types(self, out: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
        rows, features = out.shape
        gradients = [jax.ShapeDtypeStruct((rows, 2 * features // self.outputs), out.dtype)] * self.outputs
        return gradients + [out, jax.ShapeDtypeStruct((features // self.run, rows), jnp.float32)] * self.is_routed

    def allocate(self, dtype: DTypeLike, columns: int, writers: int) -> Scratch:
        return mosaic.swizzled((writers, BUFFERS, WARPGROUP_ROWS, self.run), dtype)

    def prefetch(self, block: Block, tile: Tile, columns: int) -> None:
        for offset in range(0, columns, self.run):
            for source in self._sources(block, tile, tile.out_column + offset):
                plgpu.async_prefetch(source)

    def store(self, block: Block, tile: Tile, total: jax.Array, tensor_scales: list[jax.Array]) -> None:
        (activated, routing), rows = block.inputs.extra, rows_of(block, tile)
        dtype, staging = activated.dtype, block.scratch["staging"].at[block.warpgroup]
        for scale in tensor_scales:
            total *= scale
        gradients = mosaic.split_columns(rounded(total, dtype), self.run)
        weights = mosaic.load_rows(routing.at[rows]) if self.is_routed else None

        def load(index: int) -> list[jax.Array]:
            sources = self._sources(block, tile, tile.out_column + index * self.run)
            return [plgpu.load(source, layout=mosaic.MATRIX, optimized=False) for source in sources]

        def finish(place: Place, *arrays: jax.Array) -> None:
            gradient, gates, values = map(mosaic.widened, arrays)
            active, *derivatives = activated.activation.with_derivatives(gates, values, mosaic.logistic)
            destinations, more = gates_and_values(block.outputs[: self.outputs], place), []
            if weights is not None:
                of_active, terms = block.outputs[self.outputs :]
                terms[lax.div(place[1].start, self.run), rows] = jnp.sum(gradient * active, 1)
                gradient = mosaic.scale_rows(gradient, weights)
                more = [(mosaic.scale_rows(active, weights) if self.weighs_activation else active, of_active.at[place])]
            results = [*more, *zip((gradient * each for each in derivatives), destinations, strict=True)]
            for index, (result, destination) in enumerate(results):
                # The buffers take turns: one is filled while TMA empties the other.
                plgpu.wait_smem_to_gmem(min(index, BUFFERS - 1), wait_read_only=True)
                staging[index % BUFFERS] = result.astype(dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staging.at[index % BUFFERS], destination)

        loaded = load(0)
        for index, gradient in enumerate(gradients):
            first, following = tile.out_column + index * self.run, load(min(index + 1, len(gradients) - 1))
            # Outside a branch, ptxas would mix the runs' arithmetic, and spill.
            exists = lax.optimization_barrier(first) < activated.shape[1]
            pl.when(exists)(functools.partial(finish, (rows, pl.ds(first, self.run)), gradient, *loaded))
            loaded = following

    def _sources(self, block: Block, tile: Tile, first: Index) -> list[Ref]:
        """Returns one warpgroup's rows of a run of gates and of its values, or of the last run if it lies beyond."""
        activated, _ = block.inputs.extra
        columns = pl.ds(jnp.minimum(first, activated.shape[1] - self.run), self.run)
        return gates_and_values(activated.parts, (rows_of(block, tile), columns))
