"""A profiler trace of chosen steps."""

from pathlib import Path

import jax


class Profiler:
    """Traces into a folder that TensorBoard or XProf reads. Without a folder it does nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._is_on = folder, False

    def switch(self, on: bool) -> None:
        if self._folder is None or on == self._is_on:
            return
        self._is_on = on
        if on:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the host, and show gaps that a run does not have.
            jax.profiler.start_trace(self._folder, profiler_options=options)
        else:
            jax.profiler.stop_trace()

    def close(self) -> None:
        self.switch(False)
