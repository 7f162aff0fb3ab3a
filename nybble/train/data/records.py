"""What a record of JSON Lines or Parquet stands for: a document, or an example with answers to learn."""

from collections.abc import Collection
from typing import Any, NamedTuple

from nybble.train.data.chat import Message
from nybble.train.data.decoding import find_surrogate
from nybble.train.errors import UserError


class BadRecord(UserError):
    """A fault in one record, which leaves the others readable."""


class Piece(NamedTuple):
    """A document, or a part of one that may be too long to hold in memory."""

    text: str
    ends_document: bool = True


class Completion(NamedTuple):
    prompt: str
    answer: str


class Conversation(NamedTuple):
    messages: list[Message]
    first: int
    """The assistant's messages are answers from this one on."""
    tools: Any
    place: str


type Record = Piece | Completion | Conversation


def choose_fields(present: Collection[str], text_field: str, place: str) -> list[str]:
    """The fields to read, the first of which tells the kind of record."""
    if text_field in present and text_field not in ("messages", "prompt"):
        return [text_field]
    tools = ["tools"] * ("tools" in present)
    if "messages" in present and text_field != "prompt":
        return ["messages", *tools]
    if "prompt" in present and "completion" in present:
        return ["prompt", "completion", *tools]
    if text_field in present:
        return [text_field]
    found = ", ".join(map(repr, present)) or "none"
    raise BadRecord(f"{place}: no field {text_field!r} (found {found}); data.text_field names the one with the text")


def interpret(record: dict[str, Any], text_field: str, place: str) -> Record:
    fields = choose_fields(record, text_field, place)
    if fields[0] == "messages":
        return _conversation(_messages(record["messages"], place, "messages"), 0, record, place)
    if len(fields) == 1:
        return Piece(_string(record[text_field], place, text_field))
    if isinstance(record["prompt"], list):
        prompt, completion = (_messages(record[name], place, name) for name in fields[:2])
        return _conversation(prompt + completion, len(prompt), record, place)
    return Completion(*(_string(record[name], place, name) for name in fields[:2]))


def describe(value: Any) -> str:
    return "null" if value is None else f"a value of type {type(value).__name__}"


def _conversation(messages: list[Message], first: int, record: dict[str, Any], place: str) -> Conversation:
    if not any(message["role"] == "assistant" for message in messages[first:]):
        raise BadRecord(f"{place}: no answer to learn, since no message has the role 'assistant'")
    if messages[0]["role"] == "assistant":
        raise BadRecord(f"{place}: the first message is the assistant's, and so answers nothing")
    return Conversation(messages, first, record.get("tools"), place)


def _messages(value: Any, place: str, field: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(each, dict) and "role" in each for each in value):
        raise BadRecord(f"{place}: {field!r} must be a list of objects, each with a 'role' and a 'content'")
    messages = []
    for number, given in enumerate(value, start=1):
        # Parquet fills in null for the fields that only other messages have.
        message = {name: each for name, each in given.items() if each is not None}
        if "tool_calls" in message:
            message.setdefault("content", "")
        for name in ("role", "content"):
            _string(message.get(name), f"{place}, message {number}", name)
        messages.append(message)
    return messages


def _string(value: Any, place: str, field: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{place}: {field!r} must be a string, but is {describe(value)}")
    if (index := find_surrogate(value)) >= 0:
        raise BadRecord(f"{place}: {field!r} holds {value[index]!a}, which is only half of a Unicode character")
    return value
