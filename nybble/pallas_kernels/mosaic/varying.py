"""A kernel's results do not say which axes of a caller's `shard_map` they vary over, so its caller does."""

import jax


def vary_like(x: jax.Array, *others: jax.Array) -> jax.Array:
    """Declares that `x` differs along every mesh axis that the `others` do."""
    wanted = frozenset().union(*(jax.typeof(other).manual_axis_type.varying for other in others))
    return jax.lax.pcast(x, tuple(sorted(wanted - jax.typeof(x).manual_axis_type.varying)), to="varying")
