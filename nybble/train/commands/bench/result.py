"""One row of the report, and the timer behind it."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Mapping

import jax

from nybble.train.errors import UserError


@dataclasses.dataclass(frozen=True)
class Contender:
    run: Callable[[], object]
    wait: Callable[[object], object] = jax.block_until_ready


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    milliseconds: float
    peers: dict[str, float]
    """Each peer's milliseconds for the same work."""
    rate: float
    unit: str
    limit: float | None
    """The datasheet's rate, in the same unit."""
    error: float
    """What the check before timing found, as a relative Frobenius norm."""
    peak_gib: dict[str, float] | None = None
    """A training step's peak memory, under the key `ours` and under the fastest peer's name."""

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return min(self.peers.values()) / self.milliseconds if self.peers else None


def interleave(contenders: Mapping[str, Contender], calls: int = 10, bursts: int = 21) -> dict[str, float]:
    """Each contender's median milliseconds per call.

    They take turns, because a busy card slows down by the second, and in shuffled order, because its power limit makes
    each burst pay for the one before.
    """
    for contender in contenders.values():
        for _ in range(3):
            contender.wait(contender.run())
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(bursts):
        for name, contender in order.sample(list(contenders.items()), len(contenders)):
            start = time.perf_counter()
            for _ in range(calls):
                output = contender.run()
            contender.wait(output)
            times[name].append((time.perf_counter() - start) * 1e3 / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def require(name: str, error: float, tolerance: float) -> float:
    if not error <= tolerance:
        raise UserError(
            f"{name} is wrong, so it was not timed: its error is {error:.2e}, and {tolerance:.0e} is allowed."
        )
    return error
