"""What a step reports of a model's mixtures of experts."""

import jax
import jax.numpy as jnp

from nybble.framework.routing import RouterStatistics


def metrics(statistics: dict[int, RouterStatistics]) -> dict[str, jax.Array]:
    """The load is [mixtures, experts], and the rest are means over tokens and mixtures."""
    if not statistics:
        return {}
    each = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(statistics[index] for index in sorted(statistics)))
    tokens, choices = (jnp.maximum(jnp.sum(counts), 1) for counts in (each.tokens, each.load))
    return {
        "moe_balance_loss": jnp.sum(each.balance_loss) / tokens,
        "moe_z_loss": jnp.sum(each.z_loss) / tokens,
        "moe_entropy": jnp.sum(each.entropy) / tokens,
        "moe_dropped": jnp.sum(each.dropped) / choices,
        "moe_load": each.load,
    }
