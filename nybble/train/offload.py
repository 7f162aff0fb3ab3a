"""Updating parameters whose moments are in host memory."""

from collections.abc import Callable
from typing import Any

import jax
import optax

_IN_FLIGHT = 3
"""One parameter's moments on their way in, one's in use, and one's on their way out."""


def in_turns(
    update: Callable[[Any, Any, optax.OptState], Any], gradients: Any, parameters: Any, optimizer: optax.OptState
) -> tuple[Any, optax.OptState]:
    """`update` takes these three and gives the last two anew. Here it is given one parameter at a time.

    Left to itself, XLA fetches every moment as the step starts, and so saves no memory.
    """
    tree, results = jax.tree.structure(parameters), list[Any]()
    parts, state_tree = jax.tree.flatten(optimizer, is_leaf=lambda part: isinstance(part, dict))
    moments = {place: jax.tree.leaves(part) for place, part in enumerate(parts) if isinstance(part, dict)}
    after_backward = optax.tree.norm(gradients)
    for index, (gradient, parameter) in enumerate(zip(*map(jax.tree.leaves, (gradients, parameters)), strict=True)):
        earlier = results[-_IN_FLIGHT] if index >= _IN_FLIGHT else after_backward
        own, earlier = jax.lax.optimization_barrier(({place: each[index] for place, each in moments.items()}, earlier))
        if index >= _IN_FLIGHT:
            results[-_IN_FLIGHT] = earlier
        own = jax.device_put(own, jax.memory.Space.Device)
        state = jax.tree.unflatten(state_tree, [own.get(place, part) for place, part in enumerate(parts)])
        parameter, state = update(gradient, parameter, state)
        updated = jax.tree.leaves(state)
        results.append((parameter, jax.device_put({place: updated[place] for place in moments}, jax.memory.Space.Host)))
    for place in moments:
        updated[place] = jax.tree.unflatten(tree, [own[place] for _, own in results])
    return jax.tree.unflatten(tree, [parameter for parameter, _ in results]), jax.tree.unflatten(state_tree, updated)
