"""A run as it stands after a step, and where it comes from: a first start, a resumed one, or a rollback."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from nybble.train.checkpoints import Checkpoints
from nybble.train.distributed import processes
from nybble.train.monitoring.spikes import History
from nybble.train.step.program import Program, TrainState


@dataclasses.dataclass
class Snapshot:
    step: int
    state: TrainState
    history: History


@dataclasses.dataclass
class Snapshots:
    checkpoints: Checkpoints
    program: Program
    description: dict[str, Any]
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    """Kept in every checkpoint, by name. A name may hold one slash."""
    newest: int = 0
    """The step that a further start would resume from."""

    def save(self, now: Snapshot) -> None:
        description = self.description | {"history": dataclasses.asdict(now.history)}
        self.checkpoints.save(now.step, now.state, description, self.files)
        self.newest = now.step

    def resume(self) -> Snapshot:
        """The newest sound checkpoint, or the run's beginning if there is none."""
        now = self.checkpoints.recover(self._read) or self._initial()
        self.newest = now.step
        return now

    def roll_back(self, spiked: Snapshot) -> Snapshot:
        """Returns the run at a checkpoint before the spike. It deletes the spiked state, as the devices may lack room
        for two."""
        self.checkpoints.finish()
        jax.tree.map(lambda array: array.delete(), spiked.state)
        # A step's loss comes before its update, so the update at fault may be that of the step before.
        up_to = spiked.step - 2
        if processes.is_leader():
            steps = self.checkpoints.steps()
            # Going back past the checkpoint at which the run once finished would set that one aside.
            up_to = max(
                [up_to, *steps[:1], *(step for step in steps if step > up_to and self.checkpoints.is_final(step))]
            )
        up_to = processes.gather(up_to)[0]
        now = self.checkpoints.recover(self._read, up_to) or self._initial()
        now.history, self.newest = spiked.history.rolled_back(now.history, spiked.step - now.step), now.step
        return now

    def _initial(self) -> Snapshot:
        return Snapshot(0, self.program.initial_state(to_train=True), History())

    def _read(self, step: int) -> Snapshot:
        history = History(**self.checkpoints.description(step)["history"])
        self.checkpoints.files(step)  # A checkpoint whose files are damaged could not be sampled from or exported.
        return Snapshot(step, self.checkpoints.restore(step, self.program.abstract_state), history)
