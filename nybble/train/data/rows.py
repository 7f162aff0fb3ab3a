"""Rows by index, and their packing into batches.

A row is `seq_len + 1` tokens, since its last input needs a target. Nothing is decided ahead of time: documents
are found from the end tokens in the row itself, so any row of any `seq_len` comes straight from the same cache.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from nybble.train.data.batch import NO_TARGET, Batch

_PADDING = -1


@dataclasses.dataclass(frozen=True, eq=False)
class StreamRows:
    """A token stream cut so that every token but the first is a target once. The last row may be short."""

    tokens: np.ndarray
    seq_len: int

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.seq_len)

    def __getitem__(self, index: int) -> np.ndarray:
        start = index * self.seq_len
        return self.tokens[start : start + self.seq_len + 1]


@dataclasses.dataclass(frozen=True)
class RandomRows:
    """Rows of uniform random tokens; each `stream` gives different ones."""

    rows: int
    seq_len: int
    vocab_size: int
    stream: str

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> np.ndarray:
        random = np.random.default_rng([index, *self.stream.encode()])
        return random.integers(self.vocab_size, size=self.seq_len + 1, dtype=np.int32)


type Rows = StreamRows | RandomRows


@dataclasses.dataclass(frozen=True)
class Share:
    """The rows that one process takes of each batch of `batch_size`."""

    rows: tuple[int, ...]
    batch_size: int

    def __post_init__(self) -> None:
        if not self.rows or list(self.rows) != sorted(set(self.rows) & set(range(self.batch_size))):
            raise ValueError(f"rows must be increasing numbers from 0 to {self.batch_size - 1}, but are {self.rows}")


@dataclasses.dataclass(frozen=True)
class Packer:
    """The shape of a batch, or of a share of one. With no `end_token`, each row is one document."""

    batch_size: int
    seq_len: int
    end_token: int | None
    mask_documents: bool

    def pack(self, rows: Sequence[np.ndarray]) -> Batch:
        """Pads short and missing rows, and marks the documents."""
        tokens = np.full((self.batch_size, self.seq_len + 1), _PADDING, np.int32)
        for index, row in enumerate(rows):
            tokens[index, : len(row)] = row
        real = tokens[:, 1:] != _PADDING
        inputs = tokens[:, :-1] * real
        targets = np.where(real, tokens[:, 1:], NO_TARGET)
        if not self.mask_documents:
            return Batch(inputs, targets)

        ends = inputs == self.end_token if self.end_token is not None else np.zeros_like(real)
        targets[ends] = NO_TARGET
        starts = np.ones_like(ends)
        starts[:, 1:] = ends[:, :-1]
        columns = np.arange(self.seq_len, dtype=np.int32)
        segment_ids = np.cumsum(starts, axis=1, dtype=np.int32)
        positions = columns - np.maximum.accumulate(columns * starts, axis=1)
        return Batch(inputs, targets, segment_ids * real, positions * real)
