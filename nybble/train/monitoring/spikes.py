"""The guard against spikes of the loss."""

import dataclasses
import statistics

_WINDOW, _LEAST = 50, 10


@dataclasses.dataclass(frozen=True)
class History:
    """What the guard remembers. Each checkpoint holds it, so a resumed run decides as an unbroken one does."""

    losses: tuple[float, ...] = ()
    """Of the latest steps."""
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
        """The batches of the steps that are undone are not read again."""
        return History(to.losses, self.left_out + steps, self.rollbacks + 1)
