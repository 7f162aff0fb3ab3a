"""Looking up rows of a table that may be sharded."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from nybble.parallel.mesh import Axes
from nybble.parallel.regions import gather, mesh_of, spec_of


def embed(table: jax.Array, ids: jax.Array, vocab_size: int, dtype: DTypeLike, axes: Axes) -> jax.Array:
    """table[ids]. An id beyond the vocabulary gives NaN rather than another token's row.

    Inside `shard_map`, `axes.tensor` splits the table's rows and `axes.fsdp` its columns. The table stays where it is:
    each device looks up what it has of everyone's tokens, and the results travel.
    """
    mesh, ids = mesh_of(ids, table), axes.fsdp.gather(ids, 0)
    sharding = NamedSharding(mesh, jax.P(*spec_of(ids), None)) if mesh.explicit_axes else None
    own = ids - axes.tensor.index() * len(table)
    rows = gather(table).at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding)
    rows = jnp.where(((ids >= 0) & (ids < vocab_size))[..., None], rows, jnp.nan).astype(dtype)
    return axes.fsdp.swap(axes.tensor.scatter_sum(rows, 1), 0, -1)
