"""The ways in which a command ends early, and what it then says."""

import os
import signal
import traceback

from nybble.pallas_kernels.backends import KernelFault

INTERRUPTED = "Interrupted. The same command resumes from the newest checkpoint."
REFUSED, CRASHED, HUNG = 1, os.EX_SOFTWARE, os.EX_TEMPFAIL


class UserError(Exception):
    """A fault that the user can mend; the command line prints its message without a traceback."""


class Diverged(UserError):
    """A run has stopped, since its loss or gradient stayed non-finite, or its loss kept spiking."""


class Stopped(Exception):
    """A run has obeyed a signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def outcome(error: BaseException) -> tuple[int, str]:
    """The exit status, and the message as the command line prints it."""
    match error:
        case Stopped():
            return 128 + error.signal_number, str(error)
        case KeyboardInterrupt():
            return 128 + signal.SIGINT, INTERRUPTED
        case UserError() | KernelFault():
            return REFUSED, "error: " + str(error).replace("\n", "\n       ")
    return CRASHED, "".join(traceback.format_exception(error)).rstrip()
