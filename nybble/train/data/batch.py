"""What the input pipeline hands to a training step."""

from typing import NamedTuple

import numpy as np

NO_TARGET = -1


class Batch(NamedTuple):
    """Rows of packed documents. Every array is int32 [rows, seq_len]: a whole batch, or one process's share.

    Attributes:
        inputs: Token ids.
        targets: The next token, or -1 where there is nothing to predict: in padding, in prompts and, when
            documents are masked, at a document's last token.
        segment_ids: Numbers each row's documents from 1; padding is -1. None when documents are not masked.
        positions: Counts from 0 in each segment; padding is 0. None when documents are not masked.
    """

    inputs: np.ndarray
    targets: np.ndarray
    segment_ids: np.ndarray | None = None
    positions: np.ndarray | None = None

    @property
    def is_token(self) -> np.ndarray:
        """False for padding."""
        return self.targets != NO_TARGET if self.segment_ids is None else self.segment_ids > 0
