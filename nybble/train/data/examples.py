"""Turns a chat, or a prompt and its completion, into examples: tokens, of which only the answers are learnt.

Each answer comes after the very tokens that a server would send for it. Successive answers of a chat share an example
for as long as the next prompt extends the tokens so far.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nybble.train.data.answers import check_prompt, find_turn
from nybble.train.data.records import Completion, Conversation
from nybble.train.data.template import TemplateFault
from nybble.train.data.tokenizer import Tokenizer, starts_with

MAX_RENDERED_CHARACTERS = 1 << 30
"""A chat whose prompts must be rendered one by one is refused if its length times its answers exceeds this."""
MAX_RENDERED_MESSAGES = 1 << 22
"""The same for its number of messages."""
_WINDOW_ANSWERS = 6


class Example(NamedTuple):
    tokens: np.ndarray
    is_answer: np.ndarray


class _Answer(NamedTuple):
    """An answer's tokens, with its prompt's before them."""

    tokens: np.ndarray
    start: int
    closed: int
    """Where the answer ends if the chat goes on without the template's trailer."""


def completion_examples(records: Sequence[Completion], tokenizer: Tokenizer) -> Iterator[Example]:
    for prompt, answer in _encode_pairs(records, tokenizer):
        tokens = tokenizer.with_start(np.concatenate([prompt, answer]))
        start = len(tokenizer.with_start(prompt))
        yield _finish(tokens, [(start, len(tokens))], tokenizer)


def chat_examples(chat: Conversation, tokenizer: Tokenizer) -> Iterator[Example]:
    """Raises `TemplateFault` for a chat that cannot be trained as it is written, maybe after some of its examples."""
    turns = _answerable_turns(chat, tokenizer)
    if len(turns) > 2 * _WINDOW_ANSWERS:
        if (example := _through_windows(chat, turns, tokenizer)) is not None:
            yield example
            return
        _check_size(chat, len(turns))
    for tokens, spans in _merge(_answers(chat, turns, tokenizer)):
        yield _finish(tokens, spans, tokenizer)


def _answerable_turns(chat: Conversation, tokenizer: Tokenizer) -> list[int]:
    """A greeting before the user's first message is only context, unless the template can make a prompt for it."""
    first_user = next((n for n, message in enumerate(chat.messages) if message["role"] == "user"), len(chat.messages))
    turns, template = list(chat.turns), tokenizer.template(tools="tools" in chat.variables)
    while len(turns) > 1 and turns[0] < first_user:
        try:
            check_prompt(template, chat.messages[: turns[0]], turns[0], chat.variables)
            break
        except TemplateFault:
            turns.pop(0)
    return turns


def _answers(chat: Conversation, turns: Sequence[int], tokenizer: Tokenizer, checked: int = -1) -> Iterator[_Answer]:
    """The messages up to the index `checked` are known to survive rendering."""
    template = tokenizer.template(tools="tools" in chat.variables)
    for previous, turn in itertools.pairwise([checked, *turns]):
        try:
            check_prompt(template, chat.messages[:turn], turn - previous - 1, chat.variables)
            text = find_turn(template, chat.messages[: turn + 1], chat.variables)
        except TemplateFault as error:
            raise TemplateFault(f"message {turn + 1}: {error}") from error
        endings = dict.fromkeys([text.answer, text.answer + text.trailer])
        encoded = _encode_pairs([Completion(text.prompt, ending) for ending in endings], tokenizer)
        prompt = tokenizer.with_start(encoded[0][0])
        if not len(prompt):
            raise TemplateFault(f"message {turn + 1}: the chat template gives this answer an empty prompt")
        yield _Answer(np.concatenate([prompt, encoded[-1][1]]), len(prompt), len(prompt) + len(encoded[0][1]))


def _merge(answers: Iterator[_Answer]) -> Iterator[tuple[np.ndarray, list[tuple[int, int]]]]:
    """Yields the tokens of each example, and the spans of its answers."""
    last, spans = next(answers), list[tuple[int, int]]()
    for answer in answers:
        prompt = answer.tokens[: answer.start]
        if end := next((end for end in (len(last.tokens), last.closed) if starts_with(prompt, last.tokens[:end])), 0):
            spans.append((last.start, end))
        else:
            yield last.tokens, [*spans, (last.start, len(last.tokens))]
            spans = []
        last = answer
    yield last.tokens, [*spans, (last.start, len(last.tokens))]


def _through_windows(chat: Conversation, turns: list[int], tokenizer: Tokenizer) -> Example | None:
    """Lays out a long chat in linear time, or returns None if the template does more than append each turn.

    Each window of a few answers is laid out as a chat of its own, after the system messages. It begins with the last
    answer of the window before, which shows where to join them. The result must equal the whole chat's own tokens.
    """
    roles = [message["role"] for message in chat.messages]
    head = len(list(itertools.takewhile(("system", "developer").__contains__, roles)))
    questions = [head, *(index for index, role in enumerate(roles) if role == "user" and index > head)]
    parts, spans, length = list[np.ndarray](), list[tuple[int, int]](), 0
    for first in range(0, len(turns) - 1, _WINDOW_ANSWERS):
        window = turns[first : first + _WINDOW_ANSWERS + 1]
        # A long run of tool calls is not rendered from its question on: only the question is kept.
        question = questions[max(bisect.bisect_left(questions, window[0]) - 1, 0)]
        kept = [*range(head), *range(question, min(question + 1, window[0]))] if first else list(range(window[0]))
        messages = [chat.messages[index] for index in (*kept, *range(window[0], window[-1] + 1))]
        left_out = window[0] - len(kept)
        answers = _answers(chat._replace(messages=messages), [turn - left_out for turn in window], tokenizer)
        try:
            (tokens, found), *others = _merge(answers)
        except TemplateFault:
            return None  # Either the window or the chat is at fault, and the slow way will tell which.
        if others:
            return None
        start = found[0][0] if first else 0
        is_last = window[-1] == turns[-1]
        end = len(tokens) if is_last else found[-1][0]
        spans += [(a - start + length, b - start + length) for a, b in (found if is_last else found[:-1])]
        parts.append(tokens[start:end])
        length += end - start
    (last,) = _answers(chat, turns[-1:], tokenizer, checked=turns[-2])
    return _finish(last.tokens, spans, tokenizer) if np.array_equal(np.concatenate(parts), last.tokens) else None


def _check_size(chat: Conversation, answers: int) -> None:
    characters = sum(len(str(message)) for message in chat.messages)
    if answers * characters > MAX_RENDERED_CHARACTERS or answers * len(chat.messages) > MAX_RENDERED_MESSAGES:
        raise TemplateFault(
            f"the chat template needs each of the {answers:,} answers rendered with all that comes before it, and the "
            f"limits for that are {MAX_RENDERED_MESSAGES:,} for answers times messages and "
            f"{MAX_RENDERED_CHARACTERS:,} for answers times characters; split the chat"
        )


def _encode_pairs(pairs: Sequence[Completion], tokenizer: Tokenizer) -> list[tuple[np.ndarray, np.ndarray]]:
    """Encodes each prompt alone, as a server does, so that no merge with the answer's first characters changes it."""
    encoded = tokenizer.encode_batch([text for prompt, answer in pairs for text in (prompt, prompt + answer)])
    return [
        (prompt, whole[len(prompt) :] if starts_with(whole, prompt) else tokenizer.encode_continuations([answer])[0])
        for (_, answer), prompt, whole in zip(pairs, encoded[::2], encoded[1::2], strict=True)
    ]


def _finish(tokens: np.ndarray, spans: list[tuple[int, int]], tokenizer: Tokenizer) -> Example:
    """Closes the last answer with the end token, unless it has one."""
    if spans[-1][0] == len(tokens) or tokens[-1] != tokenizer.end_token:
        tokens = np.append(tokens, tokenizer.end_token)
    is_answer = np.zeros(len(tokens), bool)
    for start, end in [*spans[:-1], (spans[-1][0], len(tokens))]:
        is_answer[start:end] = True
    return Example(tokens, is_answer)
