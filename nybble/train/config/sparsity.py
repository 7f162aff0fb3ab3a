"""The `sparsity` section of a config."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from nybble.framework.sparsity.block_sparse import check_block
from nybble.train.section import Section


class SparsityConfig(Section):
    """Sparse weights in the blocks' dense MLPs."""

    target: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each matrix's blocks that is removed by `end`; 0 removes none."""
    block: int = 128
    """The side of the square blocks that are removed: 32, 64 or 128."""
    regrow: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The share of a new mask's blocks that is chosen by gradient, and not by weight."""
    two_four: bool = False
    """Train with 2:4 sparsity in place of block sparsity. It is emulated, and so slower than dense."""
    masked_decay: NonNegativeFloat = 6e-5
    """Under `two_four`, this times each masked weight is added to its clipped gradient."""
    start: NonNegativeInt = 0
    """The first so many steps are dense."""
    end: PositiveInt | None = None
    """After this step a mask of blocks is fixed, and 2:4 gives way to dense. null takes a half of the learning rate's
    schedule for blocks, and five sixths for 2:4."""
    every: PositiveInt = 40
    """Steps between new masks."""

    @property
    def pattern(self) -> int | str | None:
        """The `sparsity` argument of `layers.MLP`."""
        return "2:4" if self.two_four else self.block if self.target else None

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        check_block(self.block)
        if self.two_four and self.target:
            raise ValueError("two_four removes half of the weights by itself, so it takes no target")
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"end = {self.end} must come after start = {self.start}")
        return self
