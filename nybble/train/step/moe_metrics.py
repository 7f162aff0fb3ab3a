"""What a step reports of a model's MoE layers."""

import jax
import jax.numpy as jnp

from nybble.framework.padding import pad_to_multiple
from nybble.framework.routing import RouterStatistics
from nybble.layers.transformer.stack import Found


def metrics(found: Found) -> dict[str, jax.Array]:
    """The load is [layers, experts], and the rest are means over tokens and layers."""
    if not (statistics := [found[path] for path in sorted(found) if isinstance(found[path], RouterStatistics)]):
        return {}
    most = max(len(each.load) for each in statistics)
    statistics = [each._replace(load=pad_to_multiple(each.load, most)) for each in statistics]
    each = jax.tree.map(lambda *leaves: jnp.stack(leaves), *statistics)
    tokens, choices = (jnp.maximum(jnp.sum(counts), 1) for counts in (each.tokens, each.load))
    return {
        "moe_balance_loss": jnp.sum(each.balance_loss) / tokens,
        "moe_z_loss": jnp.sum(each.z_loss) / tokens,
        "moe_entropy": jnp.sum(each.entropy) / tokens,
        "moe_dropped": jnp.sum(each.dropped) / choices,
        "moe_load": each.load,
    }
