"""Turns a chat, or a prompt and its completion, into examples: tokens, of which only the answers are learnt.

Each answer comes after the very tokens that a server would send for it. Successive answers of a chat share an example
for as long as the next prompt extends the tokens so far.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nybble.train.data.chat.answers import check_prompt, find_turn
from nybble.train.data.chat.template import TemplateFault
from nybble.train.data.reading.records import Completion, Conversation
from nybble.train.data.tokenizer import Tokenizer, starts_with

# Each example of a chat repeats all that came before it, so their number times the chat's size needs a limit.
MAX_REPEATED_CHARACTERS = 1 << 30
MAX_REPEATED_MESSAGES = 1 << 22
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


class _Stretch(NamedTuple):
    """An answer's tokens, and those up to the next answer of the same example."""

    turn: int
    tokens: np.ndarray
    learnt: int


def completion_examples(records: Sequence[Completion], tokenizer: Tokenizer) -> Iterator[Example]:
    for prompt, answer in _encode_pairs(records, tokenizer):
        tokens = tokenizer.with_start(np.concatenate([prompt, answer]))
        start = len(tokenizer.with_start(prompt))
        yield _finish(tokens, [(start, len(tokens))], tokenizer)


def chat_examples(chat: Conversation, tokenizer: Tokenizer) -> Iterator[Example]:
    """Yields a chat's examples.

    It raises `TemplateFault`, maybe after some, if the chat cannot be trained as written.
    """
    turns = _answerable_turns(chat, tokenizer)
    if len(turns) > 2 * _WINDOW_ANSWERS:
        yield from _long_chat_examples(chat, turns, tokenizer)
    else:
        yield from (_finish(*each, tokenizer) for each in _merge(_answers(chat, turns, tokenizer)))


def _answerable_turns(chat: Conversation, tokenizer: Tokenizer) -> list[int]:
    """Returns the turns to learn. A greeting before the user's first message counts only if it can have a prompt."""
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
    """Yields the tokens of each answer in `turns`.

    The messages up to index `checked` are known to survive rendering.
    """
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


def _long_chat_examples(chat: Conversation, turns: list[int], tokenizer: Tokenizer) -> Iterator[Example]:
    """Avoids rendering the whole chat for every answer, which would take quadratic time.

    Short windows of the chat show which answers share an example, and what lies between them. Only the first and the
    last prompt of each example are then rendered in full, and the windows' tokens must lead from the one to the other.
    """
    characters = sum(len(str(message)) for message in chat.messages)
    limit = max(1, min(MAX_REPEATED_CHARACTERS // characters, MAX_REPEATED_MESSAGES // len(chat.messages)))
    template = tokenizer.template(tools="tools" in chat.variables)

    def prompt(turn: int) -> np.ndarray:
        text = template.render(chat.messages[:turn], chat.variables, to_answer=True)
        return tokenizer.with_start(tokenizer.encode_batch([text])[0])

    def one_by_one(some: list[int]) -> Iterator[Example]:
        if len(turns) > limit:
            raise _too_long(limit)
        checked = max((turn for turn in turns if turn < some[0]), default=-1)
        return (_finish(*each, tokenizer) for each in _merge(_answers(chat, some, tokenizer, checked)))

    try:
        groups = list(itertools.islice(_through_windows(chat, turns, tokenizer), limit + 1))
    except TemplateFault:
        yield from one_by_one(turns)  # Either a window or the chat is at fault, and this will tell which.
        return
    if len(groups) > limit:
        raise _too_long(limit)
    for group in groups:
        parts = [prompt(group[0].turn), *(stretch.tokens for stretch in group)]
        tokens, starts = np.concatenate(parts), np.cumsum([len(part) for part in parts[:-1]]).tolist()
        if len(group) == 1 or np.array_equal(prompt(group[-1].turn), tokens[: starts[-1]]):
            yield _finish(tokens, [(at, at + each.learnt) for at, each in zip(starts, group, strict=True)], tokenizer)
        else:
            yield from one_by_one([stretch.turn for stretch in group])


def _through_windows(chat: Conversation, turns: list[int], tokenizer: Tokenizer) -> Iterator[list[_Stretch]]:
    """Yields the answers of each example.

    A window is laid out as a chat of its own: the system messages, the latest question and a few answers. It overlaps
    its neighbours by an answer on each side, so that every answer is seen with what really surrounds it.
    """
    roles = [message["role"] for message in chat.messages]
    head = len(list(itertools.takewhile(("system", "developer").__contains__, roles)))
    questions = [index for index, role in enumerate(roles) if role == "user"]
    group: list[_Stretch] = []
    for first in range(0, len(turns), _WINDOW_ANSWERS):
        wanted, window = turns[first : first + _WINDOW_ANSWERS], turns[max(first - 1, 0) : first + _WINDOW_ANSWERS + 1]
        asked = bisect.bisect_left(questions, window[0])
        before = [*range(head), *questions[max(asked - 1, 0) : asked]] if first else range(window[0])
        messages = [chat.messages[index] for index in (*before, *range(window[0], window[-1] + 1))]
        inner = [turn - window[0] + len(before) for turn in window]
        remaining = iter(window)
        for tokens, spans in _merge(_answers(chat._replace(messages=messages), inner, tokenizer)):
            for (start, end), following in itertools.zip_longest(spans, (start for start, _ in spans[1:])):
                if (turn := next(remaining)) in wanted:
                    group.append(_Stretch(turn, tokens[start:following], end - start))
                    if following is None:
                        yield group
                        group = []


def _too_long(limit: int) -> TemplateFault:
    return TemplateFault(
        f"the chat template does not simply add each turn to those before, so each answer may need all of the chat "
        f"rendered again; the limit for a chat of this size is {limit:,} times, so split it"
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
        tokens = np.hstack([tokens, tokenizer.end_token])
    is_answer = np.zeros(len(tokens), bool)
    for start, end in [*spans[:-1], (spans[-1][0], len(tokens))]:
        is_answer[start:end] = True
    return Example(tokens, is_answer)
