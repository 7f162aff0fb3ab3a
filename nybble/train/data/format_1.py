"""How version 0.1 tokenised a source, for the sake of the runs and the token caches that it left.

That version had faults: it lost the end of some archives, read JSON Lines under other names as text, and laid out some
chats wrongly. Repeating them here tells a source that is now read correctly from one that the user has changed.
"""

import bz2
import functools
import io
import itertools
import lzma
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import jinja2
import numpy as np

from nybble.train.data import cache
from nybble.train.data.chat.template import ANSWER, CHATML, MARK, QUESTION, ChatTemplate, Message
from nybble.train.data.config import DataConfig, Source
from nybble.train.data.reading.corpus import open_file, stamp
from nybble.train.data.reading.decoding import File, open_text
from nybble.train.data.reading.files import find_files
from nybble.train.data.reading.json_files import LongString, read_objects
from nybble.train.data.reading.readers import PIECE_CHARACTERS, format_of, holds_records, read_text
from nybble.train.data.reading.records import BadRecord, Piece
from nybble.train.data.tokenizer import Tokenizer
from nybble.train.data.tokenizer_sources import SETTINGS, parse_json, parse_templates
from nybble.train.errors import UserError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".txt", *_JSON_SUFFIXES, ".parquet")
_LENIENT_READERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {b"\xfd7zXZ\x00": lzma.open, b"BZh": bz2.open}


def sound_entry(
    files: Sequence[File], stamps: list[list[object]], config: DataConfig, tokenizer: Tokenizer
) -> Path | None:
    """Returns version 0.1's cache entry for these files, if it has one that none of its faults can have touched."""
    if not (folder := _entry_folder(stamps, config, tokenizer)).exists():
        return None
    manifest = cache.open_entry(folder).manifest
    if manifest.in_place:
        return folder
    if manifest.has_answers or manifest.skipped or tokenizer.start_token is not None or tokenizer.prefixes_space:
        return None
    return folder if all(_reads_as_then(path, config) for path in files) else None


def digest(source: Source, config: DataConfig, tokenizer: Tokenizer) -> str | None:
    """Returns the SHA-256 that version 0.1 gave the source's tokens, or None if it could not have read them."""
    try:
        files = find_files(source, takes=lambda path: _suffix(path) in _SUFFIXES)
        if (folder := _entry_folder([*map(stamp, files)], config, tokenizer)).exists():
            return cache.open_entry(folder).manifest.sha256
        return cache.digest(tokenizer.vocab_size, _chunks(files, config, tokenizer))
    except (UserError, ValueError):
        return None


def _reads_as_then(path: File, config: DataConfig) -> bool:
    if path.name.lower().endswith((".xz", ".bz2")):
        return False
    if _suffix(path) in (*_JSON_SUFFIXES, ".parquet"):
        return True
    with open_file(path) as file, open_text(file, path, config.encoding) as stream:
        return format_of(path) in ("text", None) and not holds_records(
            stream.readline(PIECE_CHARACTERS), config.text_field
        )


def _entry_folder(stamps: list[list[object]], config: DataConfig, tokenizer: Tokenizer) -> Path:
    source = parse_templates(tokenizer.files).get("default")
    template = None if source is None else [source, _special_tokens(tokenizer)]
    key = [tokenizer.identity, tokenizer.end_token, template, config.text_field, config.skip_bad_records, stamps]
    return cache.entry_folder(config.cache_dir, key)


def _special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    settings = parse_json(tokenizer.files, SETTINGS)
    return {name: tokenizer.special_tokens[name] for name in settings if name in tokenizer.special_tokens}


def _suffix(path: File) -> str:
    name = PurePath(path.name.lower())
    return (name.with_suffix("") if name.suffix in (".gz", ".xz", ".zst", ".zstd", ".bz2") else name).suffix


def _chunks(files: Sequence[File], config: DataConfig, tokenizer: Tokenizer) -> Iterator[cache.Chunk]:
    template = _Template(parse_templates(tokenizer.files).get("default", CHATML), _special_tokens(tokenizer))
    for record in itertools.chain.from_iterable(_records(path, config) for path in files):
        if isinstance(record, Piece):
            yield _text(record, tokenizer)
            continue
        try:
            text, spans = template.read(record, config.text_field)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            if not config.skip_bad_records:
                raise ValueError("version 0.1 would have refused this record") from error
            continue
        if spans or text.strip():
            yield _example(text, spans, tokenizer) if spans else _text(Piece(text), tokenizer)


def _text(piece: Piece, tokenizer: Tokenizer) -> cache.Chunk:
    (ids,) = tokenizer.encode_batch([piece.text])
    return cache.Chunk(np.hstack([ids, tokenizer.end_token]) if piece.ends_document else ids, piece.ends_document)


def _records(path: File, config: DataConfig) -> Iterator[Piece | Mapping[str, Any]]:
    """Yields the pieces of a text file, or the objects of any other. An object that cannot be parsed is empty."""
    with open_file(path) as file:
        if _suffix(path) == ".parquet":
            import pyarrow.parquet

            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(256):
                yield from batch.to_pylist()
            return
        lenient = next((read for magic, read in _LENIENT_READERS.items() if file.peek(8).startswith(magic)), None)
        with open_text(io.BufferedReader(lenient(file)) if lenient else file, path, config.encoding) as stream:
            if _suffix(path) in _JSON_SUFFIXES:
                yield from ({} if isinstance(each, BadRecord) else each for _, each in read_objects(stream, path))
            else:
                yield from read_text(stream, path)


def _example(text: str, spans: list[tuple[int, int]], tokenizer: Tokenizer) -> cache.Chunk:
    (ids,) = tokenizer.encode_batch([text])
    if not len(ids) or ids[-1] != tokenizer.end_token:
        ids = np.hstack([ids, tokenizer.end_token])
    *cuts, _ = itertools.chain.from_iterable(spans)
    heads = (tokenizer.encode_batch([text[:cut]])[0][: len(ids)] for cut in cuts)
    edges = [int(np.argmax(np.append(ids[: len(head)] != head, True))) for head in heads]
    is_answer = np.zeros(len(ids), bool)
    for start, end in itertools.batched([*edges, len(ids)], 2):
        is_answer[start:end] = True
    return cache.Chunk(ids, 1, np.array([len(ids)]), is_answer)


class _Template(ChatTemplate):
    """Version 0.1's use of a chat template: it rendered a chat once, and looked for each answer in the result."""

    def read(self, record: Mapping[str, Any], field: str) -> tuple[str, list[tuple[int, int]]]:
        """Returns a record's text and the spans of its answers. Raises what Python does for a malformed one."""
        if field in ("messages", "prompt") or field not in record:
            if "messages" in record and field != "prompt":
                return self._lay_out(record["messages"], 0, record.get("tools"))
            if "prompt" in record and "completion" in record:
                prompt, whole = record["prompt"], record["prompt"] + record["completion"]
                if isinstance(prompt, list):
                    return self._lay_out(whole, len(prompt), record.get("tools"))
                return whole, [(len(prompt), len(whole))]
        text = "".join(record[field]) if isinstance(record[field], LongString) else record[field]
        return text.encode().decode(), []

    def _lay_out(self, given: list[Message], first: int, tools: object) -> tuple[str, list[tuple[int, int]]]:
        messages = [{name: value for name, value in each.items() if value is not None} for each in given]
        messages = [{"content": ""} | each if "tool_calls" in each else each for each in messages]
        if messages[0]["role"] == "assistant" or not all(isinstance(each["content"], str) for each in messages):
            raise ValueError("not a chat")
        turns = [index for index, each in enumerate(messages) if index >= first and each["role"] == "assistant"]
        variables = {"tools": tools, **dict.fromkeys(("documents", "strftime_now"), jinja2.Undefined())}
        text, spans = self.render_verbatim(messages[: turns[-1] + 1], variables), []
        for turn in turns:
            before = self.render_verbatim(messages[:turn], variables, to_answer=True)
            through = self.render_verbatim(messages[: turn + 1], variables)
            if not text.startswith(before) or not (text.startswith(through) or self._closing):
                raise ValueError("the answer cannot be found")
            if text.startswith(through):
                spans.append((len(before), len(through.rstrip())))
            else:
                spans.append((len(before), text.index(self._closing, len(before)) + len(self._closing)))
        return text[: spans[-1][1]], spans

    @functools.cached_property
    def _closing(self) -> str:
        chats = [QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]
        tails = [self.render_verbatim(chat).partition(MARK)[2] for chat in chats]
        return "".join(os.path.commonprefix(tails).split()[:1])  # noqa: RUF071 (These are texts, and not paths.)
