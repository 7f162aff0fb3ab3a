"""Saving a run's state, and reading it back, on a disk or in a bucket."""

from nybble.train.checkpoints.manager import Checkpoints, Damaged
from nybble.train.checkpoints.record import FORMAT

__all__ = ["FORMAT", "Checkpoints", "Damaged"]
