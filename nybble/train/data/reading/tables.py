"""Streams the rows of CSV, Parquet and Arrow files as the objects that JSON would hold."""

import contextlib
import csv
import io
import itertools
import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

from nybble.train.data.reading.decoding import File, check_text
from nybble.train.data.reading.json_files import Found
from nybble.train.data.reading.records import BadRecord, columns_to_read
from nybble.train.errors import UserError

if TYPE_CHECKING:
    import pyarrow

MAX_CELL_CHARACTERS = 1 << 24
_BATCH_ROWS = 256
_SEPARATORS = ",;\t"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_END = b"\xff" * 4 + bytes(4)


def read_csv(stream: TextIO, path: File, text_field: str, usual_separator: str) -> Iterator[Found]:
    """Yields the rows after the first, which names the columns. `stream` must leave line endings as they are."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines = _lines(stream, path)
    first, names = next(
        ((n, line) for n, line in enumerate(lines, start=1) if line.strip(f"{_SEPARATORS} \r\n")), (0, "")
    )
    if not first:
        return
    line = first
    try:
        header, separator, is_spaced = _read_header(names, text_field, f"{path}, line {line}", usual_separator)
        reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True), line + 1
        for cells in reader:
            place, line = f"{path}, line {line}", first + reader.line_num + 1
            # Files joined by `cat` repeat the header.
            if not any(cell.strip() for cell in cells) or _names(cells, text_field) == header:
                continue
            if len(cells) == len(header):
                yield place, _with_chats(dict(zip(header, cells, strict=True)))
            else:
                advice = "a cell that holds the separator or a line break needs double quotes around it"
                yield place, BadRecord(f"{place}: has {len(cells)} cells, where the header has {len(header)}; {advice}")
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: not valid CSV: {error}") from error


def _lines(stream: TextIO, path: File) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_CELL_CHARACTERS + 1), ""), start=1):
        check_text(line, path, number)
        if len(line) > MAX_CELL_CHARACTERS:
            raise UserError(f"{path}, line {number}: a line may have at most {MAX_CELL_CHARACTERS:,} characters")
        yield line.removeprefix("\ufeff")


def _read_header(line: str, text_field: str, place: str, usual_separator: str) -> tuple[list[str], str, bool]:
    """Returns the columns' names, the separator that gives the columns needed, and whether a space follows it."""
    faults = []
    for separator in (usual_separator, *_SEPARATORS):
        header = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True)), text_field)
        try:
            columns = columns_to_read(header, text_field, place)
        except BadRecord as fault:
            faults.append(fault)
            continue
        if any(header.count(name) > 1 for name in columns):
            raise UserError(f"{place}: two columns have the same name")
        return header, separator, line.count(f"{separator} ") >= len(header) - 1 > 0
    raise UserError(f"{faults[0]}; the first row must name the columns")


def _names(cells: list[str], text_field: str) -> list[str]:
    """Normalises the case of a header's cells, since spreadsheets often have them in capitals."""
    return [text_field if (name := cell.strip().lower()) == text_field.lower() else name for cell in cells]


def _with_chats(row: dict[str, Any]) -> dict[str, Any]:
    """Parses a prompt and a completion that are both lists of messages in JSON. Any others are text."""
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        parsed = {name: json.loads(row[name]) for name in ("prompt", "completion")}
        if all(isinstance(chat, list) and chat and "role" in str(chat[0]) for chat in parsed.values()):
            return row | parsed
    return row


def read_parquet(file: io.BufferedReader, path: File, text_field: str) -> Iterator[Found]:
    def batches() -> Iterator["pyarrow.RecordBatch"]:
        import pyarrow.parquet

        # With these settings Arrow reads a page at a time, and not a whole row group, which may be gigabytes.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        columns = columns_to_read(table.schema_arrow.names, text_field, str(path))
        return table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)

    return _read_batches(batches, path, "Parquet")


def read_arrow(file: io.BufferedReader, path: File, text_field: str) -> Iterator[Found]:
    """Reads both of Arrow's layouts: the stream, which Hugging Face's `datasets` writes, and the file."""

    def batches() -> Iterator["pyarrow.RecordBatch"]:
        import pyarrow.ipc

        if file.peek(len(_ARROW_FILE_MAGIC)).startswith(_ARROW_FILE_MAGIC):
            table = pyarrow.ipc.open_file(file)
            stored = map(table.get_batch, range(table.num_record_batches))
        else:
            # Arrow itself would take a stream that is cut between two batches for a whole one.
            file.seek(-len(_ARROW_STREAM_END), io.SEEK_END)
            if file.read() != _ARROW_STREAM_END:
                raise OSError("the stream has no end marker")
            file.seek(0)
            stored = table = pyarrow.ipc.open_stream(file)
        columns = columns_to_read(table.schema.names, text_field, str(path))
        for batch in stored:
            batch.validate(full=True)
            yield from (batch.select(columns).slice(row, _BATCH_ROWS) for row in range(0, len(batch), _BATCH_ROWS))

    return _read_batches(batches, path, "Arrow")


def _read_batches(batches: Callable[[], Iterator["pyarrow.RecordBatch"]], path: File, kind: str) -> Iterator[Found]:
    try:
        import pyarrow
    except ModuleNotFoundError as error:
        raise UserError(f"{path}: reading {kind} needs pyarrow; install it, or nybble's `parquet` extra") from error

    numbers = itertools.count(1)
    try:
        for batch in batches():
            types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for row in batch.to_pylist():
                yield f"{path}, row {next(numbers)}", {name: _as_written(row[name], types[name]) for name in row}
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise UserError(f"{path}: truncated, damaged or not {kind}: {error}") from error


def _as_written(value: Any, kind: "pyarrow.DataType") -> Any:
    """Undoes what a column's one type did to values that differed from row to row.

    A struct has the fields of every row, with null where a row had none, and one fraction makes all its column floats.
    """
    if isinstance(value, str):
        return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, dict):
        return {name: _as_written(each, kind.field(name).type) for name, each in value.items() if each is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # A map comes as a list of pairs.
        return {name: _as_written(each, kind.item_type) for name, each in value}
    if isinstance(value, list):
        return [_as_written(each, kind.value_type) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
