"""Tokenises each source once, into the cache."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from nybble.train.data import cache, megatron
from nybble.train.data.config import DataConfig, Source
from nybble.train.data.corpus import read_files, stamp
from nybble.train.data.decoding import File
from nybble.train.data.encoding import encode
from nybble.train.data.files import find_files, identity
from nybble.train.data.records import BadRecord
from nybble.train.data.tokenizer import Tokenizer, open_tokenizer
from nybble.train.errors import UserError

_FAULTS_SHOWN = 5

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A source in the cache. `tokens` counts the end tokens too."""

    split: str
    source: str
    files: int
    documents: int
    tokens: int
    folder: Path
    reused: bool
    skipped: int

    def __str__(self) -> str:
        return (
            f"{self.split}: {self.source}: {self.documents:,} documents and {self.tokens:,} tokens from "
            f"{self.files:,} {'file' if self.files == 1 else 'files'}, "
            f"{'already in' if self.reused else 'written to'} {self.folder}"
        )


def prepare(config: DataConfig) -> list[Prepared]:
    """Brings the cache up to date. Lists the training sources, then the validation ones; random tokens need none."""
    return prepare_with(config, open_tokenizer(config))


def prepare_with(config: DataConfig, tokenizer: Tokenizer) -> list[Prepared]:
    """`prepare`, for a caller that has loaded the tokenizer."""
    # Every path is looked up first, so that a slip in the last does not surface after hours of tokenising.
    found = [
        (split, source, find_files(source))
        for split, sources in (("train", config.train), ("valid", config.valid))
        for source in sources
        if not source.is_random
    ]
    _warn_of_overlap(found)
    return [_prepare_source(split, source, files, config, tokenizer) for split, source, files in found]


def _warn_of_overlap(found: list[tuple[str, Source, list[File]]]) -> None:
    train, valid = (
        {identity(path) for split, _, files in found if split == wanted for path in files}
        for wanted in ("train", "valid")
    )
    if shared := train & valid:
        _log.warning("%s is in both data.train and data.valid, so the validation loss will be too low", min(shared))


def _prepare_source(
    split: str, source: Source, files: list[File], config: DataConfig, tokenizer: Tokenizer
) -> Prepared:
    indices = [index for index in map(megatron.index_of, files) if index]
    if 0 < len(indices) < len(files):
        raise UserError(f"{source.name}: holds both Megatron's files and others; name only the one kind or the other")
    watched = [*files, *(index.with_suffix(".bin") for index in indices)]
    stamps = [stamp(path) for path in watched]

    def chunks() -> Iterator[cache.Chunk]:
        for index in indices:
            yield from megatron.read_chunks(index, tokenizer.vocab_size)
        if not indices:
            yield from _tokenise(files, config, tokenizer, source.name)
        for path, before in zip(watched, stamps, strict=True):
            if stamp(path) != before:
                raise UserError(f"{path}: changed while it was being read; start again once it is complete")

    template = [[each.source, each.special_tokens] for each in tokenizer.templates.values()] or None
    key = [tokenizer.identity, tokenizer.end_token, template, config.text_field, config.skip_bad_records, stamps]
    folder = cache.entry_folder(config.cache_dir, key)
    reused = cache.ensure_entry(folder, tokenizer.vocab_size, chunks, [megatron.token_file(index) for index in indices])
    manifest = cache.open_entry(folder).manifest
    if manifest.skipped:
        _log.warning("%s: bad records skipped: %s", source.name, f"{manifest.skipped:,}")
    return Prepared(
        split, source.name, len(files), manifest.documents, manifest.tokens, folder, reused, manifest.skipped
    )


def _tokenise(files: list[File], config: DataConfig, tokenizer: Tokenizer, name: str) -> Iterator[cache.Chunk]:
    skipped, empty = 0, True

    def reject(fault: BadRecord) -> None:
        nonlocal skipped
        if not config.skip_bad_records:
            raise fault
        if (skipped := skipped + 1) <= _FAULTS_SHOWN:
            _log.warning("skipping %s", fault)

    with closing(read_files(files, config.text_field, name, reject)) as records:
        for chunk in encode(records, tokenizer, name, reject):
            empty = empty and len(chunk.tokens) == chunk.documents
            yield chunk
    if empty:
        raise UserError(f"{name}: holds no text" + f" but for {skipped:,} bad records" * bool(skipped))
    yield cache.Chunk(np.empty(0, int), 0, skipped=skipped)
