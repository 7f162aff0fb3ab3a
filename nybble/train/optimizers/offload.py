"""Updating parameters whose moments are in host memory."""

from collections.abc import Callable
from typing import Any

import jax
import optax

_IN_FLIGHT = 3
"""How many parameters' moments are on the device at once: one arriving, one in use and one leaving."""


def one_by_one(update: Callable[..., Any], after_backward: jax.Array, *arguments: Any) -> tuple[Any, optax.OptState]:
    """`update(*arguments)`, given one parameter at a time, and none until `after_backward` has been computed.

    The arguments are trees like the parameters, and the optimizer's state. It gives such a tree and the state.
    Left to itself, XLA fetches every moment as the step starts, and so saves no memory.
    """
    *trees, optimizer = arguments
    tree: Any = jax.tree.structure(trees[-1])
    results: list[Any] = []
    parts, state_tree = jax.tree.flatten(optimizer, is_leaf=lambda part: isinstance(part, dict))
    moments = {place: jax.tree.leaves(part) for place, part in enumerate(parts) if isinstance(part, dict)}
    for index, leaves in enumerate(zip(*map(tree.flatten_up_to, trees), strict=True)):
        earlier = results[-_IN_FLIGHT] if index >= _IN_FLIGHT else after_backward
        own, earlier = jax.lax.optimization_barrier(({place: each[index] for place, each in moments.items()}, earlier))
        if index >= _IN_FLIGHT:
            results[-_IN_FLIGHT] = earlier
        own = jax.device_put(own, jax.memory.Space.Device)
        state = jax.tree.unflatten(state_tree, [own.get(place, part) for place, part in enumerate(parts)])
        parameter, state = update(*leaves, state)
        updated = jax.tree.leaves(state)
        results.append((parameter, jax.device_put({place: updated[place] for place in moments}, jax.memory.Space.Host)))
    for place in moments:
        updated[place] = jax.tree.unflatten(tree, [own[place] for _, own in results])
    return jax.tree.unflatten(tree, [parameter for parameter, _ in results]), jax.tree.unflatten(state_tree, updated)
