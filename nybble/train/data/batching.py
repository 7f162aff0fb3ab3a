"""Shuffles, mixes and batches rows with Grain, so that batch n is a pure function of the data, the seed and n."""

import hashlib
import math
import sys
from collections.abc import Generator, Sequence
from contextlib import closing

import grain
import numpy as np

from nybble.train.data.rows import Batch, MarkedRow, Packer, ProcessRows, Rows

# Packing holds the interpreter lock, so more threads would only take it from the training loop.
_READ_OPTIONS = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


def shuffled_batches(
    sources: Sequence[Rows], weights: Sequence[float], packer: Packer, process_rows: ProcessRows, seed: int, start: int
) -> Generator[Batch]:
    """Interleaves the sources evenly and without end, while each runs through its own epochs."""
    # Grain scales the least weight to 100 and truncates the rest, which would turn 0.1 : 0.3 into 100 : 299.
    proportions = [round(100 * weight / min(weights)) for weight in weights]
    endless = [_epochs(rows, key=f"{seed} {number}") for number, rows in enumerate(sources)]
    return _prefetch(grain.MapDataset.mix(endless, proportions), packer, process_rows, start)


def ordered_batches(
    sources: Sequence[Rows], indices: Sequence[Sequence[int]], packer: Packer, process_rows: ProcessRows
) -> Generator[Batch]:
    """Passes once over the rows of each source that `indices` lists for it."""
    if sources:
        chosen = [
            grain.MapDataset.source(each).map(rows.__getitem__) for rows, each in zip(sources, indices, strict=True)
        ]
        yield from _prefetch(grain.MapDataset.concatenate(chosen), packer, process_rows, start=0)


def _epochs(rows: Rows, key: str) -> grain.MapDataset[np.ndarray | MarkedRow]:
    def row_at(position: int) -> np.ndarray | MarkedRow:
        index = shuffled_index(position, len(rows), key)
        # A row of nothing but documents' ends is rare, and finding them all beforehand would read the whole corpus.
        while not rows.has_target(index):
            index = (index + 1) % len(rows)
        return rows[index]

    return grain.MapDataset.range(sys.maxsize).map(row_at)


def _prefetch(
    rows: grain.MapDataset[np.ndarray | MarkedRow], packer: Packer, process_rows: ProcessRows, start: int
) -> Generator[Batch]:
    row_count = len(rows)

    def batch_from(first: int) -> Batch:
        # A process's rows of the last batch may be all padding. They are still yielded, since all must take the step.
        positions = (first + row for row in process_rows.rows)
        return packer.pack([rows[position] for position in positions if position < row_count])

    batches = grain.MapDataset.range(start * process_rows.batch_size, row_count, process_rows.batch_size).map(
        batch_from
    )
    with closing(iter(batches.to_iter_dataset(_READ_OPTIONS))) as iterator:
        yield from iterator


_ROUNDS = 6


def shuffled_index(position: int, length: int, key: str) -> int:
    """Returns the row at `position` of an endless series of epochs, each a new permutation of `range(length)`.

    It takes constant time and memory. Grain's own shuffle does not serve (as of 0.2.19): at lengths such as 65,537 it
    repeats one row and drops another, and at lengths of a few rows it takes milliseconds a row. Owning the order also
    keeps it fixed across Grain's versions.
    """
    epoch, index = divmod(position, length)
    # A Feistel network permutes the smallest square that holds the range; results beyond the range are fed back in.
    side = math.isqrt(length - 1) + 1
    while True:
        left, right = divmod(index, side)
        for round_number in range(_ROUNDS):
            left, right = right, (left + _hash(f"{key} {epoch} {round_number} {right}")) % side
        index = left * side + right
        if index < length:
            return index


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
