"""Turns a source's records into chunks of tokens."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nybble.train.data.cache import Chunk
from nybble.train.data.chat import CHATML, ChatTemplate, TemplateFault
from nybble.train.data.records import BadRecord, Completion, Conversation, Piece, Record
from nybble.train.data.tokenizer import Tokenizer
from nybble.train.errors import UserError

# One call of the tokenizer takes this much: enough to occupy every core, and the bound on memory.
_GROUP_CHARACTERS = 1 << 21
_GROUP_PIECES = 1 << 13

_log = logging.getLogger(__name__)


class _Example(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """Spans of the text. The last reaches its end."""


def encode(
    records: Iterable[Record], tokenizer: Tokenizer, name: str, reject: Callable[[BadRecord], None]
) -> Iterator[Chunk]:
    """The first record says whether the source `name` holds documents or examples."""
    records = iter(records)
    if (first := next(records, None)) is None:
        return

    def of_one_kind() -> Iterator:
        for record in itertools.chain([first], records):
            if isinstance(record, Piece) != isinstance(first, Piece):
                raise UserError(
                    f"{name}: holds both plain text and examples with answers; make them two sources, "
                    "as in [{path: a.jsonl}, {path: b.jsonl}]"
                )
            yield record

    if isinstance(first, Piece):
        yield from (_encode_text(group, tokenizer) for group in _groups(of_one_kind()))
    else:
        own = tokenizer.templates.get("default")
        examples = _lay_out(of_one_kind(), own and ChatTemplate(own.source, own.special_tokens), name, reject)
        yield from (_encode_examples(group, tokenizer) for group in _groups(examples))


def _lay_out(
    records: Iterable[Completion | Conversation],
    template: ChatTemplate | None,
    name: str,
    reject: Callable[[BadRecord], None],
) -> Iterator[_Example]:
    for record in records:
        if isinstance(record, Completion):
            yield _Example(text := record.prompt + record.answer, [(len(record.prompt), len(text))])
            continue
        if template is None:
            _log.warning(
                "%s: the tokenizer has no chat template, so this takes ChatML's; with data.chat_template=chatml, "
                "an exported model has it too",
                name,
            )
            template = ChatTemplate(CHATML, {})
        try:
            yield _Example(*template.lay_out(record.messages, record.first, record.tools))
        except TemplateFault as error:
            reject(BadRecord(f"{record.place}: {error}"))


def _groups[T: (Piece, _Example)](items: Iterable[T]) -> Iterator[list[T]]:
    group: list[T] = []
    characters = 0
    for item in items:
        group.append(item)
        characters += len(item.text)
        if characters >= _GROUP_CHARACTERS or len(group) >= _GROUP_PIECES:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _encode_text(group: list[Piece], tokenizer: Tokenizer) -> Chunk:
    encoded = tokenizer.encode_batch([piece.text for piece in group])
    ends = np.cumsum([len(ids) for ids in encoded])[[piece.ends_document for piece in group]]
    return Chunk(np.insert(np.concatenate(encoded), ends, tokenizer.end_token), len(ends))


def _encode_examples(group: list[_Example], tokenizer: Tokenizer) -> Chunk:
    """A text is tokenised whole. A span's edge is where those tokens part from the tokens of the text before it."""
    tokens, answers = [], []
    for example, ids in zip(group, tokenizer.encode_batch([example.text for example in group]), strict=True):
        if not len(ids) or ids[-1] != tokenizer.end_token:
            ids = np.append(ids, tokenizer.end_token)
        *inner, _ = itertools.chain.from_iterable(example.answers)
        edges = [_shared_length(ids, head) for head in tokenizer.encode_batch([example.text[:cut] for cut in inner])]
        is_answer = np.zeros(len(ids), bool)
        for start, end in itertools.batched([*edges, len(ids)], 2):
            is_answer[start:end] = True
        tokens.append(ids)
        answers.append(is_answer)
    return Chunk(np.concatenate(tokens), len(group), np.cumsum([len(ids) for ids in tokens]), np.concatenate(answers))


def _shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.argmax(np.append(a[:length] != b[:length], True)))
