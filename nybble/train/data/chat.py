"""Lays a conversation out as a model's chat template does, and finds the answers in the result."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_MARK = "\ue000"

type Message = dict[str, Any]


class TemplateFault(ValueError):
    """The template cannot lay out this conversation."""


class ChatTemplate:
    """A Jinja template, in a sandbox and with the names that transformers gives it. It is compiled at first use."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self.special_tokens = source, dict(special_tokens)

    def render(self, messages: Sequence[Message], tools: Any = None, *, to_answer: bool = False) -> str:
        """With `to_answer`, the text goes on to where the assistant would begin."""
        try:
            return self._compiled.render(
                messages=messages, tools=tools, add_generation_prompt=to_answer, **self.special_tokens
            )
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise TemplateFault(f"the chat template failed: {error}") from error

    def lay_out(self, messages: Sequence[Message], first: int, tools: Any) -> tuple[str, list[tuple[int, int]]]:
        """The text up to the last answer's end, and the span of each answer from message `first` on."""
        turns = [index for index, message in enumerate(messages) if index >= first and message["role"] == "assistant"]
        text = self.render(messages[: turns[-1] + 1], tools)
        spans = list(self._spans(text, messages, turns, tools))
        return text[: spans[-1][1]], spans

    def _spans(self, text: str, messages: Sequence[Message], turns: list[int], tools: Any) -> Iterator[tuple[int, int]]:
        for turn in turns:
            before, through = (
                self.render(messages[:turn], tools, to_answer=True),
                self.render(messages[: turn + 1], tools),
            )
            if text.startswith(before) and text.startswith(through):
                yield len(before), len(through.rstrip())
            # Some templates show reasoning, or an end token, in the last answer alone.
            elif text.startswith(before) and self._closing and (end := text.find(self._closing, len(before))) >= 0:
                yield len(before), end + len(self._closing)
            else:
                raise TemplateFault(
                    f"the chat template rewrites what comes before message {turn + 1}, so that answer cannot be found"
                )

    @functools.cached_property
    def _closing(self) -> str:
        """What ends an answer, whether or not another turn follows."""
        question = {"role": "user", "content": "?"}
        exchange = [question, {"role": "assistant", "content": _MARK}]
        tails = [self.render(messages).partition(_MARK)[2] for messages in (exchange, [*exchange, question])]
        return "".join(os.path.commonprefix(tails).split()[:1])  # noqa: RUF071 - text, not paths

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse
        # transformers' own tag for answers, which must still trim the lines around it.
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], self.source)
        return environment.from_string(source)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
