"""The guard against spikes of the loss."""

import dataclasses
import statistics

_WINDOW, _LEAST = 50, 10


@dataclasses.dataclass(frozen=True)
class History:
    """What the guard remembers. Each checkpoint holds it, so a resumed run decides as an unbroken one does."""

    losses: tuple[float, ...] = ()
    """The losses of the latest steps."""
    left_out: int = 0
    """Batches that rollbacks have passed over."""
    rollbacks: int = 0

    def with_loss(self, loss: float) -> "History":
        return dataclasses.replace(self, losses=(*self.losses, loss)[-_WINDOW:])

    def is_spike(self, loss: float, ratio: float | None) -> bool:
        return ratio is not None and len(self.losses) >= _LEAST and loss > ratio * self.usual_loss

    @property
    def usual_loss(self) -> float:
        return statistics.median(self.losses)

    def rolled_back(self, to: "History", steps: int) -> "History":
        """Returns the history after a rollback, in which the batches of the undone steps are left out."""
        return History(to.losses, self.left_out + steps, self.rollbacks + 1)
