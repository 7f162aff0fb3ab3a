"""Renders a Jinja chat template with all that transformers gives it."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The real date would give other tokens every day. Llama 3's templates use this one when they have no clock.
TODAY = datetime.datetime(2024, 7, 26)
MARK = "QzMarkzQ"
"""Text that is put into a message to find where, and whether, a template shows it."""
# Renderings are compared tag by tag and word by word, so that they never part in the middle of one.
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)

type Message = dict[str, Any]

QUESTION: Message = {"role": "user", "content": "?"}
ANSWER: Message = {"role": "assistant", "content": MARK}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"key": MARK}}}],
}


class TemplateFault(ValueError):
    """The template cannot lay out this conversation."""


class Ending(NamedTuple):
    """What a template writes after the text of a chat's last answer."""

    closing: str
    trailer: str
    """What follows the closing marker only when no turn does, such as an end token."""
    is_header: bool
    """Whether the trailer is the next answer's header, which some templates write whether they are asked to or not."""


class _Dialect(NamedTuple):
    """The form in which a template wants its messages."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False

    def spell(self, message: Message) -> Message:
        message = dict(message)
        if self.content_in_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        elif self.null_beside_calls and "tool_calls" in message:
            message["content"] = message["content"] or None
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": _to_json(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        return message


class ChatTemplate:
    """One template, run in a sandbox. Messages have text as their content, and objects as their tools' arguments."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self.special_tokens = source, dict(special_tokens)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None, *, to_answer: bool = False
    ) -> str:
        """Renders a chat. `variables` holds `tools` and the like, and `to_answer` adds the generation prompt."""
        if self._dialect != _Dialect():
            messages = [self._dialect.spell(message) for message in messages]
        return self.render_verbatim(messages, variables, to_answer=to_answer)

    def render_verbatim(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None, *, to_answer: bool = False
    ) -> str:
        """Like `render`, but hands the messages to the template exactly as they are."""
        given = {"tools": None, "documents": None, **self.special_tokens, **(variables or {})}
        try:
            return self._compiled.render(given, messages=list(messages), add_generation_prompt=to_answer)
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise TemplateFault(f"the chat template failed: {error}") from error

    def probe(self, messages: Sequence[Message], *, to_answer: bool = False) -> str:
        """Renders a made-up chat to learn the template's habits. A chat that it refuses gives no text."""
        try:
            return self.render(messages, to_answer=to_answer)
        except TemplateFault:
            return ""

    @functools.cached_property
    def ending(self) -> Ending:
        chats = [QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]
        last, earlier = (self.probe(chat).partition(MARK)[2].rstrip() for chat in chats)
        is_header = self.probe([QUESTION]) == self.probe([QUESTION], to_answer=True)
        # The marker ends at white space. Where a header follows at once, it is only the first tag.
        closing = re.match(r"\s*(<[^<>\s]*>|\S+)" if is_header else r"\s*\S+", last[: shared_length(last, earlier)])
        return Ending(closing[0], last[closing.end() :], is_header) if closing else Ending(last, "", False)

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        def shows(dialect: _Dialect, answer: Message) -> bool:
            try:
                text = self.render_verbatim([dialect.spell(QUESTION), dialect.spell(answer)])
            except TemplateFault:
                return False
            return MARK in text and f"': '{MARK}'}}" not in text  # The latter is Python's spelling of an object.

        in_parts = not shows(_Dialect(), ANSWER) and shows(_Dialect(content_in_parts=True), ANSWER)
        choices = (_Dialect(in_parts, *flags) for flags in itertools.product((False, True), repeat=2))
        return next((dialect for dialect in choices if shows(dialect, CALL)), _Dialect(in_parts))

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        return environment.from_string(self.source)


def shared_length(a: str, b: str) -> int:
    """Returns how many characters two renderings have in common at their start."""
    pairs = zip(_UNIT.findall(a), _UNIT.findall(b), strict=False)
    return sum(len(unit) for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, with which transformers marks answers. As there, the block is a scope of its own."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
