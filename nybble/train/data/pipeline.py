"""From a `DataConfig` to the batches of a run."""

import dataclasses
import logging
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np

from nybble.train.data import cache
from nybble.train.data.batch import Batch
from nybble.train.data.config import RANDOM, DataConfig
from nybble.train.data.preparation import prepare_with
from nybble.train.data.rows import MarkedRows, Packer, RandomRows, Rows, Share, StreamRows
from nybble.train.data.tokenizer import Tokenizer, open_tokenizer
from nybble.train.errors import UserError

_RANDOM_BATCHES = {"train": 1 << 32, "valid": 4}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Data:
    """The batches of a run.

    Attributes:
        vocab_size: The model's vocabulary: the size given to `load`, or else the tokenizer's.
        fingerprint: All that the training batches depend on, as JSON values. It describes the tokens and not their
            files, so it stays the same when a corpus is moved or recompressed.
        valid_fingerprint: The same for the validation sources.
    """

    vocab_size: int
    fingerprint: dict[str, Any]
    valid_fingerprint: list[str]
    tokenizer: Tokenizer
    _batch_size: int
    _train: Callable[[Share, int], Generator[Batch]]
    _valid: Callable[[Share], Generator[Batch]]

    def train_batches(self, start: int = 0, rows: Iterable[int] | None = None) -> Generator[Batch]:
        """Yields batches `start`, `start + 1` and so on without end. Closing it stops the background threads.

        Given `rows`, in increasing order, it reads and yields only those rows of each batch.
        """
        if start < 0:
            raise ValueError(f"start must not be negative, but is {start}")
        return self._train(self._share(rows), start)

    def valid_batches(self, rows: Iterable[int] | None = None) -> Generator[Batch]:
        """Yields the validation data once, in order, with the last batch padded; or those `rows` of each batch."""
        return self._valid(self._share(rows))

    def summary(self, steps: int) -> list[str]:
        return []

    def corrected(self, saved_fingerprint: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        return saved_fingerprint, []

    def _share(self, rows: Iterable[int] | None) -> Share:
        return Share(tuple(range(self._batch_size) if rows is None else map(int, rows)), self._batch_size)


def load(config: DataConfig, *, seed: int, vocab_size: int | None = None, tokenizer: Tokenizer | None = None) -> Data:
    """Opens the data, and first tokenises whatever the cache lacks. `vocab_size` is the model's, if the user set it."""
    tokenizer = tokenizer or open_tokenizer(config)
    if vocab_size is None:
        vocab_size = tokenizer.vocab_size
    elif vocab_size < tokenizer.vocab_size:
        raise UserError(
            f"the model's vocabulary of {vocab_size:,} is smaller than the {tokenizer.vocab_size:,} tokens of "
            f"data.tokenizer ({config.tokenizer})"
        )
    prepared = prepare_with(config, tokenizer)
    entries = {
        split: [cache.open_entry(source.folder) for source in prepared if source.split == split]
        for split in ("train", "valid")
    }
    rows_of = {
        split: [_cut(entry, source.name, config) for entry, source in zip(each, getattr(config, split), strict=False)]
        for split, each in entries.items()
    }

    def open_split(split: str, share: Share) -> tuple[list[Rows], Packer]:
        packer = Packer(len(share.rows), config.seq_len, tokenizer.end_token, config.mask_documents)
        if not any(source.is_random for source in getattr(config, split)):
            return rows_of[split], packer
        rows = RandomRows(_RANDOM_BATCHES[split] * config.batch_size, config.seq_len, vocab_size, stream=split)
        # End tokens drawn by chance would shorten attention, and so flatter a benchmark.
        return [rows], dataclasses.replace(packer, end_token=None)

    weights = [source.weight for source in config.train]

    fingerprint = {"seed": seed, **config.model_dump(include={"seq_len", "batch_size", "mask_documents"})}
    if config.train[0].is_random:
        fingerprint |= {"train": RANDOM, "vocab_size": vocab_size}
    else:
        contents = [
            {"weight": weight, "tokens": entry.manifest.tokens, "sha256": entry.manifest.sha256}
            for weight, entry in zip(weights, entries["train"], strict=True)
        ]
        fingerprint |= {"train": contents, "tokenizer": tokenizer.identity, "end_token": tokenizer.end_token}

    # Grain takes seconds to import, which checking a config or preparing a corpus should not pay.
    from nybble.train.data.batching import ordered_batches, shuffled_batches

    def train(share: Share, start: int) -> Generator[Batch]:
        sources, packer = open_split("train", share)
        return shuffled_batches(sources, weights, packer, share, seed, start)

    def valid(share: Share) -> Generator[Batch]:
        return ordered_batches(*open_split("valid", share), share)

    valid_fingerprint = [entry.manifest.sha256 for entry in entries["valid"]]
    return Data(vocab_size, fingerprint, valid_fingerprint, tokenizer, config.batch_size, train, valid)


def _cut(entry: cache.Entry, name: str, config: DataConfig) -> Rows:
    if entry.ends is None:
        return StreamRows(entry.tokens, config.seq_len)
    if entry.answers is not None:
        if not config.mask_documents:
            raise UserError(f"{name}: examples with answers need data.mask_documents=true")
        if long := np.count_nonzero(np.diff(entry.ends, prepend=0) > config.seq_len + 1):
            _log.warning(
                "%s: %d of %d examples are longer than data.seq_len; each goes on in a row that does not see its start",
                *(name, long, len(entry.ends)),
            )
    if not len(rows := MarkedRows(entry, config.seq_len)):
        raise UserError(f"{name}: holds a single token, so there is nothing to predict")
    return rows


def show(config: DataConfig, count: int) -> Generator[str]:
    yield from ()
