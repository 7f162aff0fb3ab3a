"""A profiler trace of chosen steps."""

from pathlib import Path
from typing import Self

import jax


class Profile:
    """Traces `steps` into a folder that TensorBoard or XProf reads. Use it in a `with` block."""

    def __init__(self, steps: tuple[int, int] | None, folder: Path | None) -> None:
        self._steps = range(0) if steps is None else range(steps[0], steps[1] + 1)
        self._folder, self._is_tracing = folder, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def changes_after(self, step: int) -> bool:
        return (step in self._steps) != (step + 1 in self._steps)

    def prepare(self, step: int) -> None:
        """Start or stop ahead of a step. The devices must have finished those before it."""
        if step not in self._steps:
            self._stop()
        elif self._folder is not None and not self._is_tracing:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the host, and show gaps that a run does not have.
            jax.profiler.start_trace(self._folder, profiler_options=options)
            self._is_tracing = True

    def _stop(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
