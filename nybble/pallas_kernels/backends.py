"""Choosing what runs an operation. The choice is a pure function, and never falls back in silence."""

import dataclasses
from collections.abc import Mapping

from nybble.framework.arguments import look_up


class KernelFault(RuntimeError):
    """A kernel's results differ from the reference's."""


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    """What `backend=` takes."""
    label: str
    """How faithfully it runs: native, folded, exact emulation, reference, or a vendor library's name."""
    unsupported_reason: str | None = None
    """Why it cannot run the call at hand, if it cannot."""

    def __str__(self) -> str:
        return self.name if self.label.lower() == self.name else f"{self.name} ({self.label})"


def choose(operation: str, requested: str, candidates: list[Backend], automatic: list[str]) -> Backend:
    """Returns the requested backend or, for "auto", the first of `automatic` that can run.

    If there is none, the error gives every candidate's reason.
    """
    table: Mapping[str, list[Backend]] = {
        "auto": [backend for name in automatic for backend in candidates if backend.name == name],
        **{backend.name: [backend] for backend in candidates},
    }
    allowed = look_up("backend", requested, table)
    for backend in allowed:
        if backend.unsupported_reason is None:
            return backend
    reasons = "".join(f"\n  {backend.name}: {backend.unsupported_reason or 'would work'}" for backend in candidates)
    raise ValueError(f"Backend {requested!r} cannot run {operation}.{reasons}")
