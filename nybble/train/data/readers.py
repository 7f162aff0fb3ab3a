"""Streams the records of a text, JSON Lines or Parquet file."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from nybble.train.data.decoding import COMPRESSION_SUFFIXES, File, check_text, open_text
from nybble.train.data.records import BadRecord, Piece, Record, choose_fields, describe, interpret
from nybble.train.errors import UserError

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
CORPUS_SUFFIXES = (".txt", *_JSON_LINES_SUFFIXES, ".parquet")

PIECE_CHARACTERS = 1 << 17
MAX_LINE_CHARACTERS = 1 << 28
_PARQUET_BATCH_ROWS = 256

# Tokenizers start a new token at a lone space between words, so a cut there leaves the tokens as they were.
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


def format_suffix(path: File) -> str:
    """The suffix that names the format: `.jsonl` for `books.JSONL.gz`."""
    name = PurePath(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSION_SUFFIXES else name).suffix


def read_records(
    file: io.BufferedReader, path: File, text_field: str, reject: Callable[[BadRecord], None]
) -> Iterator[Record]:
    """Reads `file`, which was opened from `path`, less blank documents. `reject` may raise what it is given."""
    suffix = format_suffix(path)
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path}: tables are not read; convert it to JSON Lines or Parquet")
    if suffix in (".bin", ".idx"):
        raise UserError(f"{path}: Megatron's data needs both its .bin and its .idx, side by side on a disk or a mount")
    if suffix not in (".parquet", *_JSON_LINES_SUFFIXES):
        yield from _read_text(file, path)
        return
    entries = _read_parquet(file, path, text_field) if suffix == ".parquet" else _read_lines(file, path)
    for number, entry in entries:
        place = f"{path}, {'line' if isinstance(entry, str) else 'row'} {number}"
        try:
            record = interpret(_parse_line(entry, path, number) if isinstance(entry, str) else entry, text_field, place)
        except BadRecord as fault:
            reject(fault)
            continue
        if not isinstance(record, Piece) or record.text.strip():
            yield record


def _read_text(file: io.BufferedReader, path: File) -> Iterator[Piece]:
    """The whole file is one document, less the line ends that close it, on which editors disagree."""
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
        yield Piece(pending.rstrip("\n"))


def _read_lines(file: io.BufferedReader, path: File) -> Iterator[tuple[int, Any]]:
    with open_text(file, path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), start=1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{path}, line {number}: a line must be shorter than {MAX_LINE_CHARACTERS:,} characters"
                )
            # Files joined by `cat` keep their byte-order marks.
            if line := line.removeprefix("\ufeff").rstrip():
                yield number, line


def _parse_line(line: str, path: File, number: int) -> dict[str, Any]:
    place, expected = f"{path}, line {number}", "JSON Lines has one whole object on each line"
    try:
        check_text(line, path, number)
    except UserError as error:
        raise BadRecord(str(error)) from error
    if line.startswith("["):
        raise BadRecord(f"{place}: found a JSON array; {expected}, which `jq -c '.[]'` makes from an array")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise BadRecord(f"{place}, column {error.colno}: {error.msg.removesuffix(' at')}; {expected}") from error
    except (RecursionError, ValueError) as error:
        raise BadRecord(f"{place}: the JSON is nested too deeply or holds too long a number") from error
    if not isinstance(record, dict):
        raise BadRecord(f"{place}: found {describe(record)}; {expected}")
    return record


def _read_parquet(file: io.BufferedReader, path: File, text_field: str) -> Iterator[tuple[int, Any]]:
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
        columns = choose_fields(table.schema_arrow.names, text_field, str(path))
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: truncated, damaged or not Parquet: {error}") from error
