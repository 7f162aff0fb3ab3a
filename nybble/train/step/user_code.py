"""The parts of a training step that a user may give in place of the config's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax
from flax import nnx

from nybble.train.objectives import Loss


@dataclasses.dataclass(frozen=True)
class UserCode:
    """What a user has given to `nybble.Trainer`. None stands for what the config says."""

    model: Callable[[nnx.Rngs], nnx.Module] | None = None
    loss: Loss | None = None
    optimizer: optax.GradientTransformation | None = None
    example: Any = None
    """The types of one example of the user's data, as a tree of `jax.ShapeDtypeStruct`."""

    @property
    def parts(self) -> list[str]:
        """The parts that were given, by the names of the Trainer's arguments."""
        given = {"model": self.model, "loss": self.loss, "optimizer": self.optimizer, "data": self.example}
        return [name for name, part in given.items() if part is not None]


FROM_CONFIG = UserCode()
