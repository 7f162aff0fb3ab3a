"""The error that blames the input rather than the program, and what the command line says when it stops."""

INTERRUPTED = "Interrupted. The same command resumes from the newest checkpoint."


class UserError(Exception):
    """A fault that the user can mend; the command line prints its message without a traceback."""


class Diverged(UserError):
    """A run has stopped, since its loss or gradient stayed non-finite."""


def describe(error: Exception) -> str:
    """The message as the command line prints it."""
    return "error: " + str(error).replace("\n", "\n       ")
