"""Streams the objects of a JSON Lines file, a JSON array, or a series of indented objects."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from nybble.train.data.chat.messages import describe
from nybble.train.data.reading.decoding import File, check_text
from nybble.train.data.reading.records import MAX_EXAMPLE_CHARACTERS, BadRecord
from nybble.train.errors import UserError

MAX_LINE_BYTES = 1 << 28
MAX_ARRAY_ITEM_CHARACTERS = 1 << 24
_READ_CHARACTERS = 1 << 20
_LONG_STRING_BYTES = MAX_EXAMPLE_CHARACTERS

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
# A part of a string's inside that ends neither within an escape or a surrogate pair, nor within a character.
_STRING_PART = re.compile(rb"(?:[^\\]{1,64}|\\u[dD][89abAB]..\\u....|\\u....|\\.){1,4096}[\x80-\xbf]*", re.DOTALL)
_STAND_IN = "\udc00"
_SPACE = re.compile(r"[\s\ufeff]*")
_EXPECTED = "JSON Lines has one whole object on each line"

type Found = tuple[str, dict[str, Any] | BadRecord]
"""A record's place in its file, and its fields or its fault."""


@dataclasses.dataclass(frozen=True)
class LongString:
    """A string that stays in its line's bytes, since Python would take up to four bytes for each of its characters."""

    inside: memoryview
    description = f"longer than the {_LONG_STRING_BYTES:,} bytes that an example may have"

    def __iter__(self) -> Iterator[str]:
        for part in _STRING_PART.finditer(self.inside):
            yield json.loads(b'"%s"' % part[0])


def read_objects(stream: TextIO, path: File, start: str = "") -> Iterator[Found]:
    """Yields the objects of a file in any of these layouts. `start` is what has been read of the first line already."""
    for number in itertools.count(1):
        line = start if start.endswith("\n") else start + stream.readline(_READ_CHARACTERS - len(start))
        if not line:
            return
        start = ""
        if opening := line.removeprefix("\ufeff").strip():
            if opening.startswith("[") or opening == "{":
                yield from _Values(stream, path, line, number).objects()
            else:
                yield from _read_lines(stream, path, line, number)
            return


def _read_lines(stream: TextIO, path: File, line: str, first: int) -> Iterator[Found]:
    for number in itertools.count(first):
        place, long_strings = f"{path}, line {number}", dict[str, LongString]()
        # Files joined by `cat` keep their byte-order marks.
        is_whole, line = line.endswith("\n") or len(line) < _READ_CHARACTERS, line.removeprefix("\ufeff")
        if not is_whole:
            line, long_strings = _read_long_line(stream, line, place)
        if line := line.rstrip():
            try:
                yield place, _parse_line(line, long_strings, path, number)
            except BadRecord as fault:
                yield place, fault
        if not (line := stream.readline(_READ_CHARACTERS)):
            return


def _read_long_line(stream: TextIO, start: str, place: str) -> tuple[str, dict[str, LongString]]:
    """Returns the line with a stand-in for each long string, and those strings by their stand-ins."""
    data, part = bytearray(), start
    while part:
        data += part.encode(errors="surrogateescape")
        if len(data) > MAX_LINE_BYTES:
            raise UserError(f"{place}: a line may have at most {MAX_LINE_BYTES:,} bytes")
        part = "" if part.endswith("\n") else stream.readline(_READ_CHARACTERS)
    rest, long_strings, view, done = [], dict[str, LongString](), memoryview(data), 0
    position = data.find(b'"')
    while position >= 0 and (string := _STRING.match(data, position)):
        if string.end() - position > _LONG_STRING_BYTES:
            stand_in = f"{_STAND_IN}{len(long_strings)}"
            long_strings[stand_in] = LongString(view[position + 1 : string.end() - 1])
            rest += [view[done:position], memoryview(json.dumps(stand_in).encode())]
            done = string.end()
        position = data.find(b'"', string.end())
    return b"".join([*rest, view[done:]]).decode(errors="surrogateescape"), long_strings


def _parse_line(line: str, long_strings: dict[str, LongString], path: File, number: int) -> dict[str, Any]:
    place = f"{path}, line {number}"
    try:
        check_text(line, path, number)
    except UserError as error:
        raise BadRecord(str(error)) from error

    def put_back(value: object) -> object:
        if isinstance(value, dict):
            return {name: put_back(each) for name, each in value.items()}
        if isinstance(value, list):
            return [put_back(each) for each in value]
        return long_strings.get(value, value) if isinstance(value, str) else value

    try:
        record = put_back(json.loads(line)) if long_strings else json.loads(line)
        for part in itertools.chain.from_iterable(long_strings.values()):
            part.encode()  # A fault must be found before any of the document is taken.
    except json.JSONDecodeError as error:
        column = "" if long_strings else f", column {error.colno}"
        raise BadRecord(f"{place}{column}: {error.msg.removesuffix(' at')}; {_EXPECTED}") from error
    except UnicodeError as error:
        raise BadRecord(f"{place}: holds a byte or an escape that is no Unicode character") from error
    except (RecursionError, ValueError) as error:
        raise BadRecord(f"{place}: the JSON is nested too deeply or holds too long a number") from error
    if not isinstance(record, dict):
        raise BadRecord(f"{place}: found {describe(record)}; {_EXPECTED}")
    return record


class _Values:
    """Hands `json` one value at a time, so that the memory needed does not grow with the file."""

    def __init__(self, stream: TextIO, path: File, start: str, line: int) -> None:
        check_text(start, path, line)
        self._stream, self._path, self._text, self._position, self._line = stream, path, start, 0, line

    def objects(self) -> Iterator[Found]:
        while self._peek():
            if not self._take("["):
                yield self._object()
            elif not self._take("]"):
                yield self._object()
                while self._take(","):
                    yield self._object()
                if not self._take("]"):
                    raise UserError(f"{self._path}, line {self._line}: the JSON array lacks a ',' or its closing ']'")

    def _object(self) -> Found:
        self._peek()
        place = f"{self._path}, line {self._line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                # An error at the end of what has been read may only mean that the value goes on.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - len("-Infinity ")
                line = self._line + self._text.count("\n", self._position, error.pos)
                if not (may_go_on and self._read_more()):
                    raise UserError(f"{self._path}, line {line}: not valid JSON: {error.msg}") from error
            except (RecursionError, ValueError) as error:
                raise UserError(f"{place}: the JSON is nested too deeply or holds too long a number") from error
        self._advance(end)
        return place, value if isinstance(value, dict) else BadRecord(
            f"{place}: found {describe(value)}, not an object"
        )

    def _peek(self) -> str:
        """Passes over white space, and returns the next character or nothing."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self._position += 1
        return found

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        self._text, self._position = self._text[self._position :], 0
        if len(self._text) > MAX_ARRAY_ITEM_CHARACTERS:
            raise UserError(
                f"{self._path}, line {self._line}: a record may have at most {MAX_ARRAY_ITEM_CHARACTERS:,} characters "
                "here; JSON Lines holds longer documents"
            )
        more = self._stream.read(max(_READ_CHARACTERS, len(self._text)))
        check_text(more, self._path, self._line + self._text.count("\n"))
        self._text += more
        return bool(more)
