"""Rows by index, and their packing into batches.

A row is `seq_len + 1` tokens, since its last input needs a target. Nothing is decided ahead of time, so any row of any
`seq_len` comes straight from the same cache.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nybble.train.data.batch import NO_TARGET, Batch
from nybble.train.data.cache import Entry, Joined

_PADDING = -1


@dataclasses.dataclass(frozen=True, eq=False)
class StreamRows:
    """A token stream cut so that every token but the first is a target once. The last row may be short."""

    tokens: np.ndarray | Joined
    seq_len: int

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.seq_len)

    def __getitem__(self, index: int) -> np.ndarray:
        start = index * self.seq_len
        return self.tokens[start : start + self.seq_len + 1]


class Marked(NamedTuple):
    """A row in which end tokens mean nothing."""

    tokens: np.ndarray
    lasts: np.ndarray
    """Where the last token of each document is."""
    answers: np.ndarray | None
    """Which tokens are targets, if not all."""


class MarkedRows:
    """The rows of an entry that lists its documents' ends.

    Examples with answers are kept whole: a row takes as many as fit, and only one that fills a row goes on in the next.
    """

    def __init__(self, entry: Entry, seq_len: int) -> None:
        assert entry.ends is not None
        self._entry, self._ends, self._size = entry, entry.ends, seq_len + 1
        self._starts: Sequence[int] = range(0, len(entry.tokens) - 1, seq_len)
        if entry.answers is not None:
            self._starts, start = [], 0
            while start < len(entry.tokens):
                self._starts.append(start)
                ends = self._ends_within(start)
                start = int(ends[-1]) if len(ends) else start + seq_len

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Marked:
        start, answers = self._starts[index], self._entry.answers
        ends = self._ends_within(start)
        span = slice(start, ends[-1] if answers is not None and len(ends) else start + self._size)
        return Marked(self._entry.tokens[span], ends - start - 1, None if answers is None else answers[span])

    def _ends_within(self, start: int) -> np.ndarray:
        return self._ends[slice(*np.searchsorted(self._ends, [start, start + self._size], side="right"))]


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


type Rows = StreamRows | MarkedRows | RandomRows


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

    def pack(self, rows: Sequence[np.ndarray | Marked]) -> Batch:
        """Pads short and missing rows, and marks the documents."""
        tokens = np.full((self.batch_size, self.seq_len + 1), _PADDING, np.int32)
        is_last, is_target = np.zeros(tokens.shape, bool), np.ones(tokens.shape, bool)
        for index, row in enumerate(rows):
            if isinstance(row, Marked):
                tokens[index, : len(row.tokens)], is_last[index, row.lasts] = row.tokens, True
                if row.answers is not None:
                    is_target[index, : len(row.tokens)] = row.answers
            else:
                tokens[index, : len(row)] = row
                is_last[index, : len(row)] = self.end_token is not None and row == self.end_token
        real = tokens[:, 1:] != _PADDING
        inputs = tokens[:, :-1] * real
        targets = np.where(real & is_target[:, 1:], tokens[:, 1:], NO_TARGET)
        if not self.mask_documents:
            return Batch(inputs, targets)

        ends = is_last[:, :-1]
        targets[ends] = NO_TARGET
        starts = np.ones_like(ends)
        starts[:, 1:] = ends[:, :-1]
        columns = np.arange(self.seq_len, dtype=np.int32)
        segment_ids = np.cumsum(starts, axis=1, dtype=np.int32)
        positions = columns - np.maximum.accumulate(columns * starts, axis=1)
        return Batch(inputs, targets, segment_ids * real, positions * real)
