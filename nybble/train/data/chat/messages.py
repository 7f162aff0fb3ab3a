"""Brings the messages and tools of OpenAI's, ShareGPT's and Alpaca's layouts into the one form that templates get.

In that form a role has its usual name, content is text, reasoning stands under all of its names, and a tool call is
`{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
"""

import difflib
import functools
import json
import unicodedata
from collections.abc import Mapping
from typing import Any

from nybble.train.data.chat.template import Message

REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}


class BadValue(ValueError):
    """A fault in a record, before its place in the file is known."""


def describe(value: object) -> str:
    return "null" if value is None else getattr(value, "description", f"a value of type {type(value).__name__}")


def as_text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise BadValue(f"{field!r} must be a string, but is {describe(value)}")
    return value


def from_json(value: Any, field: str) -> Any:
    """Parses a value that is given as a string of JSON, as in a table's cell or in OpenAI's tool calls."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadValue(f"{field!r} is a string, but not valid JSON: {error}") from error


def read_messages(value: object, field: str) -> list[Message]:
    listed = from_json(value, field)
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise BadValue(f"{field!r} must be a list of objects, each with a 'role' and a 'content'")
    messages = []
    for number, given in enumerate(listed, start=1):
        try:
            messages.append(_read_message(given))
        except BadValue as error:
            raise BadValue(f"message {number}: {error}") from error
    return messages


def read_alpaca(record: Mapping[str, Any]) -> list[Message]:
    history = from_json(record.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadValue("'history' must be a list of pairs, each an instruction and its output")
    request = [as_text(record[name], name) for name in ("instruction", "input") if record.get(name) not in (None, "")]
    exchanges = [*history, ("\n\n".join(request), as_text(record["output"], "output"))]
    return [
        {"role": role, "content": as_text(text, "history")}
        for exchange in exchanges
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def read_tools(value: object) -> list[dict[str, Any]]:
    """Wraps bare function schemas, which ShareGPT and OpenAI's older `functions` have, as servers receive them."""
    tools = [from_json(tool, "tools") for tool in _as_list(from_json(value, "tools"))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadValue("'tools' must be a list of objects")
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def _read_message(given: Message) -> Message:
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message |= {"role": message.pop("from"), "content": message.pop("value", None)}
    role = as_text(message.get("role"), "role")
    message["role"] = _read_role(role)
    if role.lower() == "function_call":
        message["tool_calls"] = message.pop("content", None)

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls := _as_list(from_json(calls or [], "tool_calls")):
        message["tool_calls"] = [_read_call(call) for call in calls]

    names = [name for name in REASONING if name in message]
    reasoning = next(filter(None, [as_text(message.pop(name), name) for name in names]), "")
    content = message.get("content")
    if content is None:
        content = message.get("refusal", "" if calls or reasoning else None)
    if isinstance(content, list) and (message["role"] != "tool" or all(map(_is_part, content))):
        content, thought = _join_parts(content)
        reasoning += thought
    elif message["role"] == "tool" and isinstance(content, dict | list | int | float):
        content = json.dumps(content, ensure_ascii=False, default=_refuse_value)
    message["content"] = as_text(content, "content")
    if reasoning:
        message |= dict.fromkeys(REASONING, reasoning)
    if message.get("weight", 1) not in (0, 1):
        raise BadValue(f"'weight' must be 0 or 1, but is {message['weight']!r}")
    return message


@functools.lru_cache(maxsize=256)
def _read_role(role: str) -> str:
    """Returns a role's usual name. A custom role is kept, but a near miss is refused, or it would go unlearnt."""
    plain = unicodedata.normalize("NFKC", role).strip().lower()
    if plain not in _ROLES and (near := difflib.get_close_matches(plain, _ROLES, n=1, cutoff=0.85)):
        raise BadValue(f"unknown role {role!r}; it may be a slip for {near[0]!r}")
    return _ROLES.get(plain, role)


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and isinstance(kind := value.get("type"), str) and kind in value


def _join_parts(parts: list[Any]) -> tuple[str, str]:
    """Returns the text and the reasoning that a content in parts holds."""
    text, reasoning = [], []
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if isinstance(part, str):
            text.append(part)
        elif kind in ("text", "input_text", "output_text", "refusal"):
            text.append(as_text(part.get("refusal" if kind == "refusal" else "text"), "text"))
        elif kind in ("thinking", "reasoning"):
            reasoning.append(as_text(part.get(kind) or part.get("text"), kind))
        else:
            raise BadValue(f"'content' has a part of type {kind!r}, but only text can be trained on")
    return "".join(text), "".join(reasoning)


def _read_call(given: object) -> dict[str, Any]:
    call = from_json(given, "tool_calls")
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadValue("each tool call must be an object with a function's 'name' and 'arguments'")
    arguments = from_json(function.get("arguments") or function.get("parameters") or {}, "arguments")
    arguments = from_json(arguments, "arguments")  # Some exports encode the arguments as JSON twice.
    if not isinstance(arguments, dict):
        raise BadValue(f"a tool call's 'arguments' must be an object, but is {describe(arguments)}")
    identifier = {} if call.get("id") is None else {"id": call["id"]}
    return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _refuse_value(value: object) -> None:
    raise BadValue(f"holds {describe(value)}, which JSON has no spelling for; store it as a string")
