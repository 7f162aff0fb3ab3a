"""`nybble prepare --show`: examples as they are trained, with the learnt tokens marked."""

import itertools
from collections.abc import Iterator

import numpy as np

from nybble.train.data.config import DataConfig
from nybble.train.data.preparation import prepare_with
from nybble.train.data.rows import NO_TARGET, Packer, Rows
from nybble.train.data.tokenizer import Tokenizer, open_tokenizer

_OPENING, _CLOSING = "⟦", "⟧"


def show(config: DataConfig, count: int) -> Iterator[str]:
    """Yields the first `count` examples of each training source. As in training, a document ends with its row."""
    tokenizer = open_tokenizer(config)
    packer = Packer(1, config.seq_len, tokenizer.end_token, mask_documents=True, start_token=tokenizer.start_token)
    for source in prepare_with(config.model_copy(update={"valid": ()}), tokenizer):
        for number, (tokens, learnt) in enumerate(itertools.islice(_segments(source.rows, packer), count), start=1):
            counts = f"{len(tokens):,} tokens, of which the {sum(learnt):,} within {_OPENING} {_CLOSING} are learnt"
            yield f"--- {source.source}, example {number}: {counts}\n{_marked(tokens, learnt, tokenizer)}"


def _segments(rows: Rows, packer: Packer) -> Iterator[tuple[list[int], list[bool]]]:
    for index in range(len(rows)):
        batch = packer.pack([rows[index]])
        for segment in range(1, np.max(np.asarray(batch.segment_ids)) + 1):
            inputs, targets = (array[batch.segment_ids == segment].tolist() for array in (batch.inputs, batch.targets))
            tokens = inputs if targets[-1] == NO_TARGET else [*inputs, targets[-1]]
            if any(learnt := [False, *(target != NO_TARGET for target in targets)][: len(tokens)]):
                yield tokens, learnt


def _marked(tokens: list[int], learnt: list[bool], tokenizer: Tokenizer) -> str:
    """Decodes tokens and brackets the learnt ones.

    Each stretch is decoded with the token before it, since a decoder may drop a text's first space.
    """
    parts, start = [], 0
    for is_learnt, stretch in itertools.groupby(learnt):
        end, context = start + len(list(stretch)), max(start - 1, 0)
        before, text = (tokenizer.decode(tokens[context:stop], special=True) for stop in (start, end))
        if "\ufffd" in before:  # That token is only a part of a character.
            before, text = "", tokenizer.decode(tokens[start:end], special=True)
        text = text.removeprefix(before)
        parts.append(f"{_OPENING}{text}{_CLOSING}" if is_learnt else text)
        start = end
    return "".join(parts)
