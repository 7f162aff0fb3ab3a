"""The embedding lookup, from a table that may be sharded."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from nybble.pallas_kernels.accumulation import Accumulator, accumulable
from nybble.pallas_kernels.mosaic import vary_like
from nybble.parallel.mesh import Axes
from nybble.parallel.regions import gather, mesh_of, spec_of


def embed(table: jax.Array, ids: jax.Array, vocab_size: int, dtype: DTypeLike, axes: Axes) -> jax.Array:
    """Returns table[ids]. An id beyond the vocabulary gives NaN rather than another token's row.

    Inside `shard_map`, `axes.tensor` splits the table's rows and `axes.fsdp` its columns. The table is never gathered:
    each device looks up every device's tokens in its own shard, and the results are exchanged.
    """
    ids = axes.fsdp.gather(ids, 0)
    own = ids - axes.tensor.index() * len(table)
    rows = _look_up(vary_like(gather(table), own), own)
    rows = jnp.where(((ids >= 0) & (ids < vocab_size))[..., None], rows, jnp.nan).astype(dtype)
    return axes.fsdp.all_to_all(axes.tensor.reduce_scatter(rows, 1), 0, -1)


@jax.custom_vjp
def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns table[ids], with zeros for an id that lies outside the table."""
    sharding = _sharding(table, ids, jax.P(*spec_of(ids), None))
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding)


def _backward(saved: tuple[jax.Array, jax.Array], rows: jax.Array) -> tuple[jax.Array, None]:
    def scatter(total: jax.Array, ids: jax.Array, rows: jax.Array, *slot: jax.Array) -> jax.Array:
        return total.at[*slot, ids].add(rows, mode="drop", wrap_negative_indices=False, out_sharding=sharding)

    def compute(ids: jax.Array, rows: jax.Array) -> jax.Array:
        # This zero depends on the gradient. Given a constant, XLA would clear the sum at the step's start, and hold it.
        zero, rows = jax.lax.optimization_barrier((jnp.zeros((), rows.dtype), rows))
        return scatter(jnp.zeros_like(saved[0]) + zero, ids, rows)

    def add(into: Accumulator, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return scatter(into.total, ids, rows, into.slot)

    sharding = _sharding(*saved, jax.P())
    return accumulable(compute, add, saved[1], rows, zeroed=True), None


_look_up.defvjp(lambda table, ids: (_look_up(table, ids), (table, ids)), _backward)


def _sharding(table: jax.Array, ids: jax.Array, spec: jax.P) -> NamedSharding | None:
    mesh = mesh_of(ids, table)
    return NamedSharding(mesh, spec) if mesh.explicit_axes else None
