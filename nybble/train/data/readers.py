"""Streams the documents of a text, JSON Lines or Parquet file."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from nybble.train.data.decoding import COMPRESSION_SUFFIXES, File, check_text, find_surrogate, open_text
from nybble.train.errors import UserError

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
CORPUS_SUFFIXES = (".txt", *_JSON_LINES_SUFFIXES, ".parquet")

PIECE_CHARACTERS = 1 << 17
MAX_LINE_CHARACTERS = 1 << 28
_PARQUET_BATCH_ROWS = 256

# Tokenizers start a new token at a lone space between words, so a cut there leaves the tokens as they were.
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


class Piece(NamedTuple):
    """A document, or a part of one that may be too long to hold in memory."""

    text: str
    ends_document: bool = True


def format_suffix(path: File) -> str:
    """The suffix that names the format: `.jsonl` for `books.JSONL.gz`."""
    name = PurePath(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSION_SUFFIXES else name).suffix


def read_pieces(file: io.BufferedReader, path: File, text_field: str) -> Iterator[Piece]:
    """Reads `file`, which was opened from `path`, and leaves out blank documents."""
    suffix = format_suffix(path)
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path}: tables are not read; convert it to JSON Lines or Parquet")
    if suffix == ".parquet":
        texts = _read_parquet(file, path, text_field)
    elif suffix in _JSON_LINES_SUFFIXES:
        texts = _read_json_lines(file, path, text_field)
    else:
        return _read_text(file, path)
    return (Piece(text) for text in texts if text.strip())


def _read_text(file: io.BufferedReader, path: File) -> Iterator[Piece]:
    """The whole file is one document."""
    pending, line, blank = "", 1, True
    with open_text(file, path) as stream:
        while chunk := stream.read(PIECE_CHARACTERS):
            check_text(chunk, path, line)
            line += chunk.count("\n")
            blank = blank and chunk.isspace()
            if pending:
                words = _UP_TO_LAST_SPACE.match(pending)
                cut = words.end() if words else len(pending)
                yield Piece(pending[:cut], ends_document=False)
                pending, blank = pending[cut:], False
            pending += chunk
    if not blank:
        yield Piece(pending)


def _read_json_lines(file: io.BufferedReader, path: File, text_field: str) -> Iterator[str]:
    with open_text(file, path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), start=1):
            place = f"{path}, line {number}"
            if len(line) == MAX_LINE_CHARACTERS:
                raise UserError(f"{place}: a line must be shorter than {MAX_LINE_CHARACTERS:,} characters")
            check_text(line, path, number)
            # Files joined by `cat` keep their byte-order marks.
            if line := line.removeprefix("\ufeff").rstrip():
                record = _parse_record(line, place)
                if text_field not in record:
                    raise _missing_field(place, text_field, record)
                yield _checked_string(record[text_field], place, text_field)


def _parse_record(line: str, place: str) -> dict[str, Any]:
    expected = "JSON Lines has one whole object on each line"
    if line.startswith("["):
        raise UserError(f"{place}: found a JSON array; {expected}, which `jq -c '.[]'` makes from an array")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}, column {error.colno}: {error.msg.removesuffix(' at')}; {expected}") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{place}: the JSON is nested too deeply or holds too long a number") from error
    if not isinstance(record, dict):
        raise UserError(f"{place}: found {_describe(record)}; {expected}")
    return record


def _read_parquet(file: io.BufferedReader, path: File, text_field: str) -> Iterator[str]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ModuleNotFoundError as error:
        raise UserError(f"{path}: reading Parquet needs pyarrow; install it, or nybble's `parquet` extra") from error

    try:
        # With these settings Arrow reads a page at a time, and not a whole row group, which may be gigabytes.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        if text_field not in table.schema_arrow.names:
            raise _missing_field(str(path), text_field, table.schema_arrow.names)
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=[text_field], use_threads=False)
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        for number, value in enumerate(values, start=1):
            yield _checked_string(value, f"{path}, row {number}", text_field)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: truncated, damaged or not Parquet: {error}") from error


def _checked_string(value: Any, place: str, text_field: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{place}: {text_field!r} must be a string, but is {_describe(value)}")
    if (index := find_surrogate(value)) >= 0:
        raise UserError(f"{place}: {text_field!r} holds {value[index]!a}, which is only half of a Unicode character")
    return value


def _missing_field(place: str, text_field: str, fields: Iterable[str]) -> UserError:
    found = ", ".join(map(repr, fields)) or "none"
    return UserError(f"{place}: no field {text_field!r} (found {found}); data.text_field names the one with the text")


def _describe(value: Any) -> str:
    return "null" if value is None else f"a value of type {type(value).__name__}"
