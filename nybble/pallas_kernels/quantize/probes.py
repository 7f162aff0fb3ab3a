"""Sending each operand's errors to the host, from wherever it is quantised: in a loop, a stage or a backward pass.

A layer that is given no probe number traces none of this.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from nybble.framework.error_statistics import ErrorStatistics

type Reports = dict[tuple[int, str], list[np.ndarray]]
"""By probe and operand, an array of [pieces, fields of ErrorStatistics] for each device and each quantisation."""

_listeners: list[Reports] = []


@contextlib.contextmanager
def listen() -> Iterator[Reports]:
    """Collects the reports of everything that is computed within. They are complete once the context is left."""
    reports: Reports = collections.defaultdict(list)
    _listeners.append(reports)
    try:
        yield reports
        jax.effects_barrier()
    finally:
        _listeners.pop()


def report(probe: jax.Array | int, operand: str, errors: ErrorStatistics) -> None:
    @jax.custom_batching.custom_vmap
    def send(probe: jax.Array, table: jax.Array) -> tuple[()]:
        jax.debug.callback(functools.partial(_receive, operand), probe, table)
        return ()

    @send.def_vmap
    def _(size: int, is_batched: list[bool], probe: jax.Array, table: jax.Array) -> tuple[tuple[()], tuple[()]]:
        """Sends a whole batch in one callback. One for each of a hundred experts would take long to compile."""
        pairs = zip((probe, table), is_batched, strict=True)
        return send(*(x if batched else jnp.broadcast_to(x, (size, *x.shape)) for x, batched in pairs)), ()

    send(jnp.asarray(probe), jax.lax.stop_gradient(jnp.stack(errors, -1)))


def _receive(operand: str, probes: np.ndarray, tables: np.ndarray) -> None:
    probes = np.ravel(probes)
    for probe, table in zip(probes, np.reshape(tables, (len(probes), -1, len(ErrorStatistics._fields))), strict=True):
        _listeners[-1][int(probe), operand].append(np.array(table, np.float64))
