"""The speed of training alone."""

import time
from typing import Self

import jax.monitoring


class Throughput:
    """Tokens a second between readings, less the time spent compiling or paused. Use it in a `with` block."""

    def __init__(self, tokens_per_step: int) -> None:
        self._tokens_per_step = tokens_per_step
        self._since = time.perf_counter()
        self._compiled_at = self._since
        self._durations: list[float] = []
        self._cold = True

    def __enter__(self) -> Self:
        jax.monitoring.register_event_duration_secs_listener(self._note_compilation)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._note_compilation)

    def resume(self) -> None:
        """Leave out the time since the last step finished."""
        self._since = time.perf_counter()

    def count_step(self, finished_at: float) -> None:
        """Add a step that finished at this `time.perf_counter()`."""
        if self._since < self._compiled_at < finished_at:
            self._since = self._compiled_at
        self._durations.append(finished_at - self._since)
        self._since = finished_at

    def read(self) -> float:
        """The rate over the steps counted since the last reading, of which there must be one."""
        # The first step also loads kernels and grows the memory pool, so it counts only for want of another.
        durations = self._durations[1:] if self._cold and len(self._durations) > 1 else self._durations
        self._durations, self._cold = [], False
        return self._tokens_per_step * len(durations) / sum(durations)

    def _note_compilation(self, event: str, duration_secs: float, **_: object) -> None:
        if event.endswith("/backend_compile_duration"):
            self._compiled_at = time.perf_counter()
