"""The log-probabilities of continuations under a Transformer, on one device."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nybble.framework.masks import PADDING
from nybble.layers.transformer import Transformer

_LEAST_LENGTH = 128
_TOKENS_AT_ONCE = 256
"""The logits of only so many tokens exist at a time."""


class Score(NamedTuple):
    log_probability: float
    is_greedy: bool
    """Whether every token of the continuation is the likeliest."""


def score(
    model: Transformer, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], batch_size: int, max_length: int
) -> Iterator[tuple[int, Score]]:
    """Yields the index and the score of each pair of a context and a continuation, the longest first.

    A context loses its beginning where the model would read more than `max_length` tokens. Pairs that differ only in
    their last token share one pass. Sequences are padded to a power of two, so that few programs are compiled.
    """
    sharing = collections.defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        if not context or len(continuation) > max_length:
            raise ValueError(
                f"A context needs a token, and a continuation may have at most {max_length}, but pair {index} has "
                f"{len(context)} and {len(continuation)}."
            )
        sharing[(*context, *continuation)[-max_length - 1 : -1]].append(index)

    graph, state = nnx.split(model)
    for batch in itertools.batched(sorted(sharing, key=len, reverse=True), batch_size):
        length = max(1 << (len(batch[0]) - 1).bit_length(), _LEAST_LENGTH)
        inputs, segment_ids = np.zeros((batch_size, length), np.int32), np.full((batch_size, length), PADDING, np.int32)
        wanted: list[tuple[int, int, int]] = []
        for row, tokens in enumerate(batch):
            inputs[row, : len(tokens)], segment_ids[row, : len(tokens)] = tokens, 1
            for targets in (pairs[index][1] for index in sharing[tokens]):
                wanted += [(row, at, target) for at, target in enumerate(targets, len(tokens) - len(targets))]

        x = _features(graph, state, inputs, segment_ids)
        chunks = np.array(wanted + [(0, 0, 0)] * (-len(wanted) % _TOKENS_AT_ONCE), np.int32)
        results = jax.device_get(
            [_of_targets(graph, state, x, *each.T) for each in chunks.reshape(-1, _TOKENS_AT_ONCE, 3)]
        )
        of_tokens = itertools.chain.from_iterable(zip(*each, strict=True) for each in results)
        for index in (index for tokens in batch for index in sharing[tokens]):
            own = list(itertools.islice(of_tokens, len(pairs[index][1])))
            yield index, Score(sum(float(each) for each, _ in own), all(is_best for _, is_best in own))


@jax.jit(static_argnums=0)
def _features(
    graph: nnx.GraphDef[Transformer], state: nnx.State, inputs: jax.Array, segment_ids: jax.Array
) -> jax.Array:
    return nnx.merge(graph, state, copy=True).features(inputs, segment_ids)[0]


@jax.jit(static_argnums=0)
def _of_targets(
    graph: nnx.GraphDef[Transformer],
    state: nnx.State,
    x: jax.Array,
    rows: jax.Array,
    places: jax.Array,
    targets: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the log-probability of each target after its place in `x`, and whether it is the likeliest token."""
    logits = nnx.merge(graph, state, copy=True).logits(x[rows, places][None])[0].astype(jnp.float32)
    return jax.nn.log_softmax(logits)[jnp.arange(len(targets)), targets], jnp.argmax(logits, -1) == targets
