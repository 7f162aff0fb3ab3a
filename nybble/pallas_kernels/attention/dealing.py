"""Shares attention's items out among the workers of a persistent kernel, with no atomic counter.

Sorted by cost and dealt back and forth, a round at a time, items even out the load. But those in flight must also read
the same tokens, or these do not stay in the L2 cache. So only a section of a few rounds is sorted together.

`xp` is NumPy if the costs are constants, and otherwise `jax.numpy`.
"""

from typing import Any, NamedTuple

import numpy as np


class Deal(NamedTuple):
    items: Any
    """int[workers, rounds]."""
    outward: Any
    """bool[workers, rounds]: whether the round begins with the workers level."""
    counts: Any


def deal_by_head(xp: Any, costs: Any, workers: int) -> Deal:
    """For items that stream keys and values, of which the cache holds those of many heads."""
    return _deal(xp, costs, xp.arange(len(costs)), workers, section=8, levelled=0)


def deal_by_document(xp: Any, costs: Any, document_costs: Any, workers: int) -> Deal:
    """For items that stream a whole group's queries, output gradients and sums of dq, which is many times as much.

    Sections are short, and the longest documents go first, so that the last rounds have small items to level with.
    """
    return _deal(xp, costs, xp.argsort(-document_costs, stable=True), workers, section=2, levelled=4)


def deal_in_order(xp: Any, costs: Any, workers: int) -> Deal:
    """For such items under a mask of blocks. Only those of one head have any tiles in common, so they stay together."""
    return _deal(xp, costs, xp.arange(len(costs)), workers, section=1, levelled=8)


def _deal(xp: Any, costs: Any, order: Any, workers: int, section: int, levelled: int) -> Deal:
    """In the last `levelled` rounds, the costliest item goes to the worker with the least so far."""
    count, size = len(costs), section * workers
    sections = np.minimum(np.arange(count) // size, max(count // size - 1, 0))  # The last takes the remainder too.
    order = order[xp.argsort(sections * (xp.max(costs) + 1) - costs[order], stable=True)]

    rounds, seats = np.arange(-(-count // workers)), np.arange(workers)[:, None]
    outward = np.broadcast_to(rounds % 2 == 0, (workers, len(rounds)))
    by_rank = xp.pad(costs[order], (0, outward.size - count))
    fixed = min(max(len(rounds) - levelled, 1), len(rounds))
    ranks = (rounds * workers + np.where(outward, seats, seats[::-1]))[:, :fixed]
    for index in rounds[fixed:]:
        by_load = xp.argsort(by_rank[ranks].sum(1), stable=True)
        ranks = xp.column_stack([ranks, index * workers + xp.argsort(by_load)])
    return Deal(order[ranks % count], outward, xp.sum(ranks < count, 1))
