"""A user's own logging and evaluation."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flax import nnx
from jax.typing import ArrayLike

from nybble.train.errors import UserError

type Row = dict[str, Any]
"""A step's metrics by name, as `metrics.jsonl` has them."""


class Callback:
    """Override either method, or both. A plain function of `(step, metrics)` stands for `on_log`."""

    def on_log(self, step: int, metrics: Row) -> None:
        """Receives each row of `metrics.jsonl`, in process 0."""

    def on_evaluate(self, step: int, model: nnx.Module) -> Mapping[str, ArrayLike] | None:
        """Runs in every process, each `validation.every` steps and at the last. Its numbers join that step's row.

        The model is in evaluation. Its arrays are the step's own, and are gone once training goes on.
        """
        return None


class Callbacks:
    def __init__(self, callbacks: Iterable[object] = ()) -> None:
        self._loggers: list[Callable[[int, Row], object]] = []
        self._evaluators: list[Callable[[int, nnx.Module], Mapping[str, ArrayLike] | None]] = []
        for each in callbacks:
            log, evaluate = getattr(each, "on_log", None), getattr(each, "on_evaluate", None)
            if isinstance(each, type) or not (log or evaluate or callable(each)):
                raise UserError(f"a callback is a function, or an object with `on_log` or `on_evaluate`, not {each!r}")
            if log or not evaluate:
                self._loggers.append(log or each)  # type: ignore[arg-type]
            if evaluate and getattr(evaluate, "__func__", None) is not Callback.on_evaluate:
                self._evaluators.append(evaluate)

    @property
    def evaluates(self) -> bool:
        return bool(self._evaluators)

    def log(self, step: int, row: Row) -> None:
        for log in self._loggers:
            log(step, dict(row))

    def evaluate(self, step: int, model: nnx.Module, taken: Iterable[str]) -> dict[str, float]:
        """Runs the callbacks that evaluate, and returns their metrics. `taken` are the names that the row already
        has."""
        found: dict[str, float] = {}
        for evaluate in self._evaluators:
            for name, value in (evaluate(step, model) or {}).items():
                if name in (*taken, *found, "step"):
                    raise UserError(f"a callback's `on_evaluate` gives {name!r}, which is already a metric")
                found[name] = float(value)  # type: ignore[arg-type]
        return found
