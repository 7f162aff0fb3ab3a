"""Tokenises each source once, into the cache."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from nybble.train.data import cache
from nybble.train.data.config import DataConfig, Source
from nybble.train.data.corpus import read_files, stamp
from nybble.train.data.decoding import File
from nybble.train.data.files import find_files, identity
from nybble.train.data.readers import Piece
from nybble.train.data.tokenizer import Tokenizer, load_tokenizer
from nybble.train.errors import UserError

# One call of the tokenizer takes this much: enough to occupy every core, and the bound on memory.
_GROUP_CHARACTERS = 1 << 21
_GROUP_PIECES = 1 << 13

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

    def __str__(self) -> str:
        return (
            f"{self.split}: {self.source}: {self.documents:,} documents and {self.tokens:,} tokens from "
            f"{self.files:,} {'file' if self.files == 1 else 'files'}, "
            f"{'already in' if self.reused else 'written to'} {self.folder}"
        )


def prepare(config: DataConfig) -> list[Prepared]:
    """Brings the cache up to date. Lists the training sources, then the validation ones; random tokens need none."""
    return prepare_with(config, load_tokenizer(config.tokenizer, config.end_token))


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
    stamps = [stamp(path) for path in files]

    def chunks() -> Iterator[cache.Chunk]:
        empty = True
        with closing(read_files(files, config.text_field, source.name)) as pieces:
            for group in _groups(pieces):
                chunk = _encode(group, tokenizer)
                empty = empty and len(chunk.tokens) == chunk.documents
                yield chunk
        if empty:
            raise UserError(f"{source.name}: holds no text")
        for path, before in zip(files, stamps, strict=True):
            if stamp(path) != before:
                raise UserError(f"{path}: changed while it was being read; start again once it is complete")

    folder = cache.entry_folder(config.cache_dir, [tokenizer.identity, tokenizer.end_token, config.text_field, stamps])
    reused = cache.ensure_entry(folder, tokenizer.vocab_size, chunks)
    manifest = cache.open_entry(folder).manifest
    return Prepared(split, source.name, len(files), manifest.documents, manifest.tokens, folder, reused)


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    characters = 0
    for piece in pieces:
        group.append(piece)
        characters += len(piece.text)
        if characters >= _GROUP_CHARACTERS or len(group) >= _GROUP_PIECES:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _encode(group: list[Piece], tokenizer: Tokenizer) -> cache.Chunk:
    encoded = tokenizer.encode_batch([piece.text for piece in group])
    ends = np.cumsum([len(ids) for ids in encoded])[[piece.ends_document for piece in group]]
    return cache.Chunk(np.insert(np.concatenate(encoded), ends, tokenizer.end_token), len(ends))
