"""Finds the prompt that a server would send for an answer, and the text that the model should then write."""

import functools
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nybble.train.data.chat.messages import REASONING
from nybble.train.data.chat.template import CALL, MARK, QUESTION, ChatTemplate, Message, TemplateFault, shared_length

_OPEN, _CLOSE = "<think>", "</think>"
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TO_THINK = "if it has a switch for that, set it, as in data.chat_template_kwargs={enable_thinking: true}"

_log = logging.getLogger(__name__)


class Turn(NamedTuple):
    """An answer as text, after its prompt."""

    prompt: str
    answer: str
    trailer: str
    """What the template writes after the answer's closing marker only when no turn follows, such as an end token."""


def find_turn(template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]) -> Turn:
    """Lays out the last of `messages`, and refuses it if the template loses any part of it."""
    *history, message = messages
    prompt, whole = template.render(history, variables, to_answer=True), template.render(messages, variables)
    reasoning, content = _split_reasoning(message)
    if whole.startswith(prompt):
        answer = whole[len(prompt) :]
    else:
        prefill, answer = _after_prefill(*_last_turns(template, messages, variables, prompt, whole))
        if reasoning and prefill.strip() and not prefill.rstrip().endswith(_OPEN):
            raise TemplateFault(f"the chat template's prompt leaves no room for this answer's reasoning; {_TO_THINK}")
    if reasoning and REASONING[0] not in message and answer.count(_CLOSE) > message["content"].count(_CLOSE):
        # The template has written an empty block of its own, since it looks for reasoning only in a field.
        message = message | dict.fromkeys(REASONING, reasoning) | {"content": content.lstrip()}
        return find_turn(template, [*history, message], variables)

    answer = _with_reasoning(answer.rstrip(), message, prompt, template)
    if not _shows(answer, reasoning):
        raise TemplateFault(f"the chat template leaves out this answer's reasoning; {_TO_THINK}")
    for name, text in (("content", content), *_call_parts(message)):
        if not _shows(answer, text):
            raise TemplateFault(f"the chat template leaves out this answer's {name}")
    ending = template.ending
    if not answer.endswith(ending.trailer):
        return Turn(prompt, answer, "")
    return Turn(prompt, answer.removesuffix(ending.trailer), "" if ending.is_header else ending.trailer)


def check_prompt(template: ChatTemplate, history: Sequence[Message], new: int, variables: Mapping[str, Any]) -> None:
    """Refuses a prompt that lacks the tools, the documents, or any of the last `new` messages.

    Each of them is replaced by a mark, since its own text might occur elsewhere in the prompt by chance.
    """
    marked, variables, names = list(history), dict(variables), dict[str, str]()

    def mark(name: str) -> str:
        names[text := f"{MARK}{len(names)}z"] = name
        return text

    for index in range(len(history) - new, len(history)):
        message = marked[index] = dict(history[index])
        if message["content"].strip():
            message["content"] = mark(f"a message of the role {message['role']!r} before this answer")
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": mark("a tool call before this answer")}}
                for call in message["tool_calls"]
            ]
    if variables.get("tools") and not _calls_unlisted_tools(template):
        schema = {"name": mark("the record's tools"), "description": "", "parameters": _NO_PARAMETERS}
        variables["tools"] = [{"type": "function", "function": schema}]
    if variables.get("documents"):
        variables["documents"] = [dict.fromkeys(variables["documents"][0], mark("the record's documents"))]
    found = set(re.findall(rf"{MARK}\d+z", template.render(marked, variables, to_answer=True)))
    for text, name in names.items():
        if text not in found:
            raise TemplateFault(f"the chat template leaves out {name}")


@functools.lru_cache(maxsize=8)
def _calls_unlisted_tools(template: ChatTemplate) -> bool:
    """Whether a template has tool calls but no list of tools, as DeepSeek's do. A server sends none either, then."""
    if re.search(r"\btools\b", template.source) or MARK not in template.probe([QUESTION, CALL]):
        return False
    _log.warning("the chat template has no place for a record's tools; describe them in the system message")
    return True


def _last_turns(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any], prompt: str, whole: str
) -> tuple[str, str]:
    """Returns what follows the message before the answer, in the prompt and in the whole chat.

    What comes earlier may differ between the two. Mistral's templates, for one, move the system message.
    """
    *earlier, previous, message = messages
    history = [*earlier, previous | {"content": MARK}]
    marked = template.render(history, variables, to_answer=True), template.render([*history, message], variables)
    if all(MARK in text for text in marked):
        return marked[0].rpartition(MARK)[2], marked[1].rpartition(MARK)[2]
    return prompt, whole


def _after_prefill(prompt: str, whole: str) -> tuple[str, str]:
    """Returns what only the generation prompt has, and the answer, where the finished chat opens it in another way."""
    shared = shared_length(prompt, whole)
    prefill, answer = prompt[shared:], whole[shared:]
    if _OPEN in prefill:
        answer = re.sub(rf"^\s*{_OPEN}\n?", "", answer)
    if _CLOSE in prefill:
        answer = re.sub(rf"^\s*{_CLOSE}\s*", "", answer)
    return prefill, answer


def _with_reasoning(answer: str, message: Message, prompt: str, template: ChatTemplate) -> str:
    """Puts back the reasoning that a template strips from every finished answer, and closes one that it prefills."""
    if _CLOSE not in template.source and _OPEN not in template.source:
        return answer
    is_open, is_closed = (prompt[-64:].rstrip().endswith(tag) for tag in (_OPEN, _CLOSE))
    reasoning, _ = _split_reasoning(message)
    if is_open and not (reasoning and answer.lstrip().startswith(reasoning)):
        answer = re.sub(rf"^\s*{_OPEN}\n?", "", answer)
    if is_closed or (_shows(answer, reasoning) and (_CLOSE in answer or not (reasoning or is_open))):
        return answer
    if not is_open and REASONING[0] in message and _shows(answer, reasoning):
        return answer
    before, closing, after = message["content"].partition(_CLOSE)
    if closing:
        block = before.lstrip().removeprefix(_OPEN) + closing + after[: len(after) - len(after.lstrip())]
    else:
        block = "\n" + f"{reasoning}\n" * bool(reasoning) + f"{_CLOSE}\n\n"
    if not is_open:
        block = _OPEN + block
    elif prompt.endswith("\n"):
        block = block.lstrip("\n")
    rest = re.sub(rf"^\s*({_OPEN}\s*)?({_CLOSE}\s*)?", "", answer)
    # A template that has kept a part of the reasoning cannot be mended, and the caller will refuse the answer.
    return answer if rest.count(_CLOSE) > after.count(_CLOSE) else block + rest


def _split_reasoning(message: Message) -> tuple[str, str]:
    """Returns a message's reasoning and the rest of its content."""
    before, closing, after = message["content"].partition(_CLOSE)
    if REASONING[0] in message or not closing:
        return message.get(REASONING[0], "").strip(), message["content"]
    return before.strip().removeprefix(_OPEN).strip(), after


def _call_parts(message: Message) -> Iterator[tuple[str, str]]:
    """Yields the texts that a message's tool calls must leave in its answer, each after a name for it."""
    for call in message.get("tool_calls", ()):
        name = call["function"]["name"]
        yield f"tool call {name!r}", name
        yield from ((f"arguments of the tool call {name!r}", word) for word in _words(call["function"]["arguments"]))


def _words(value: object) -> Iterator[str]:
    """Yields the words in a tool call's arguments, which stay the same however a template quotes and escapes them."""
    if isinstance(value, dict | list):
        for each in itertools.chain(*value.items()) if isinstance(value, dict) else value:
            yield from _words(each)
    elif isinstance(value, str):
        yield from re.findall(r"[A-Za-z0-9]+", value)[:8]


def _shows(text: str, part: str) -> bool:
    """Whether `text` contains `part`, allowing for a template that changes white space or quotes it as JSON."""
    if (part := part.strip()) in text or json.dumps(part, ensure_ascii=False)[1:-1] in text:
        return True
    return "".join(part.split()) in "".join(text.split())
