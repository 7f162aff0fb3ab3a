"""Collecting the routers' statistics from a sublayer, whatever its class."""

import copy
import functools
import operator
from typing import Any

import jax

from nybble.framework.routing import RouterStatistics


def call_with_statistics(
    layer: Any, base: type, *arguments: Any, mask: jax.Array | None
) -> tuple[jax.Array, RouterStatistics | None]:
    """Returns `layer(*arguments)` and its statistics. `mask` is false for padding.

    The `__call__` of `base` is its `with_statistics` less the statistics. A subclass's own `__call__` must run too, so
    it runs on a shallow copy whose `with_statistics` is given the mask and keeps what it finds.
    """
    if not issubclass(type(layer), base):
        return layer(*arguments), None
    with_statistics = functools.partial(layer.with_statistics, mask=mask)
    if type(layer).__call__ is base.__call__:
        return with_statistics(*arguments)
    found = []

    def record(*arguments: Any, **keywords: Any) -> tuple[jax.Array, RouterStatistics | None]:
        y, statistics = with_statistics(*arguments, **{name: x for name, x in keywords.items() if x is not None})
        found.append(statistics)
        return y, statistics

    recording = copy.copy(layer)
    vars(recording)["with_statistics"] = record
    y = recording(*arguments)
    return y, functools.reduce(functools.partial(jax.tree.map, operator.add), found) if found else None
