"""cuDNN's interface for documents of varying length. `test_attention.py` has the other masks."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import by_definition, documents, inputs, with_gradients
from helpers import assert_trees_close

import nybble
from nybble.framework.masks import Band, visible
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.attention import cudnn
from nybble.pallas_kernels.attention.cudnn_documents import Documents

exhaustive = pytest.mark.exhaustive


def packed(length, *rows):
    """Each row's last document fills it."""
    return documents(*([*row, (1000, length - sum(size for _, size in row))] for row in rows))


def short(count, size):
    return [(index, size) for index in range(count)]


def cases(length):
    """Segment ids, and the calls that they need. Up to 2,048 tokens there are two tiers, and three means a mask."""
    return {
        "whole": (packed(length, short(11, 7), [(3, 101)]), 1),
        "padded": (packed(length, [(4, 1), (2, 99), (-1, 9), (7, 2), (0, 129), (-3, 11)], []), 1),
        "empty": (np.full((2, length), -1, np.int32), 1),
        "many": (packed(length, short(80, 3), [(-1, 5), *short(7, 33)]), 2),
        "even": (np.tile(np.arange(length, dtype=np.int32) * 9 // length, (2, 1)), 2),
        "too_many": (packed(length, short(150, 1), []), 3),
        "resumed": (packed(length, [], [(1, 100), (2, 12), (1, 100)]), 3),
    }


def stand_in(arrays, *, scale, causal, window, mask=None, documents=None):
    """Plain JAX that addresses memory as cuDNN does. What cuDNN would not write is NaN, and so are the gradients if
    the statistics or the output are not those of the forward pass."""
    q, k, v = arrays[:3]

    def attend(q, k, v, mask):
        mask &= visible(Band(causal, window), k.shape[1], None, jnp.arange(q.shape[1]))[:, None]
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = jnp.where(mask, jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale, -1e30)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, -1)

    likes = [q, k, v, jnp.zeros((*q.shape[:3], v.shape[3]))]
    read, write = (lambda index, x: x), (lambda index, x: x)
    if documents is not None:
        lengths, *offsets = (each.ravel()[: documents[0].size, None, None, None] for each in documents)
        assert documents[0].shape[1] > 1 and documents[1].shape == (len(q), documents[0].shape[1] + 1)
        is_token = jnp.arange(q.shape[1])[:, None, None] < lengths
        mask = is_token[:, None, None, :, 0, 0]
        places = [
            jnp.where(is_token, offsets[side] + jnp.arange(math.prod(x.shape[1:])).reshape(x.shape[1:]), x.size)
            for x, side in zip(likes, (0, 1, 1, 0), strict=True)
        ]

        def read(index, x):
            return jnp.where(is_token, x.ravel().at[places[index]].get(mode="fill"), 0)

        def write(index, x):
            return (
                jnp.full(likes[index].size, jnp.nan).at[places[index]].set(x, mode="drop").reshape(likes[index].shape)
            )

    function = functools.partial(attend, mask=True if mask is None else mask)
    out, pull_back, statistics = jax.vjp(function, *map(read, range(3), arrays), has_aux=True)
    if len(arrays) == 3:
        return [write(3, out), statistics]
    dout = read(3, arrays[5])
    is_same = jnp.allclose(statistics, arrays[3], 1e-4, 1e-4) & jnp.allclose(
        out * dout, read(3, arrays[4]) * dout, 0, 1e-3
    )
    return list(map(write, range(3), pull_back(jnp.where(is_same, dout, jnp.nan))))


@pytest.fixture
def attention(monkeypatch):
    monkeypatch.setattr(cudnn, "cudnn_attention", stand_in)
    monkeypatch.setattr(cudnn, "unsupported_reason", lambda *_: None)
    monkeypatch.setattr(devices, "current", lambda: devices.Device("B200", (10, 0)))
    return functools.partial(nybble.attention, backend="cudnn")


def check_documents(attention, arguments, every_ids, tolerance, **options):
    def run(ids):
        return with_gradients(functools.partial(attention, segment_ids=ids, **options), *arguments)

    def define(ids):
        function = functools.partial(by_definition, segment_ids=ids, **options)
        return with_gradients(lambda *qkv: function(*qkv)[0], *(x.astype(np.float32) for x in arguments))

    run, define = jax.jit(run), jax.jit(define)
    for ids in every_ids:
        if (ids < 0).all():
            assert not any(np.any(np.asarray(x, np.float32)) for x in jax.tree.leaves(run(ids)))
        else:
            assert_trees_close(run(ids), define(ids), tolerance)


def test_the_longest_documents_take_the_first_call():
    of = jax.jit(Documents.of)
    assert {name: of(ids).calls for name, (ids, _) in cases(272).items()} == {n: c for n, (_, c) in cases(272).items()}
    found = of(cases(272)["many"][0])
    assert found.lengths[78:90].tolist() == [3, 3, 32, *[33] * 7, 36, 0]
    assert found.starts[80:83].tolist() == [240, 277, 310]
    assert np.flatnonzero(found.tier == 0).tolist() == [*range(7), *range(80, 89)]


@pytest.mark.parametrize(
    ("sizes", "options", "most_elements"),
    [
        pytest.param((12, 8), {}, None, marks=pytest.mark.slow),
        pytest.param((8, 8), {"window": 40}, None, marks=exhaustive),
        pytest.param((8, 8), {"causal": False}, 1, marks=exhaustive),
    ],
    ids=["latent", "window", "in_chunks"],
)
def test_documents_reach_each_row_and_head(attention, sizes, options, most_elements, monkeypatch):
    if most_elements:
        monkeypatch.setattr(cudnn, "_PACKED_ELEMENTS", most_elements)
        monkeypatch.setattr(cudnn, "_MASK_ELEMENTS", most_elements)
    arguments = inputs(267, heads=(2, 1), sizes=sizes)
    check_documents(attention, arguments, [ids for ids, _ in cases(267).values()], 1e-5, **options)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        ((31, 20), {}),
        pytest.param((20, 31), {"causal": False}, marks=exhaustive),
        pytest.param(
            30, {"segment_ids": packed(30, [], []), "kv_segment_ids": packed(30, short(2, 3), [])}, marks=exhaustive
        ),
    ],
    ids=["fewer_keys", "cross", "own_ids"],
)
def test_other_keys_take_a_mask(attention, length, options):
    arguments = inputs(length, sizes=(8, 8))
    wanted = with_gradients(lambda *qkv: by_definition(*qkv, **options)[0], *arguments)
    assert_trees_close(with_gradients(functools.partial(attention, **options), *arguments), wanted, 1e-5)


@exhaustive
@pytest.mark.parametrize("ids", [None, packed(30, short(2, 3), [])], ids=["causal", "packed"])
def test_under_vmap(attention, ids):
    q, k, v = inputs(30, sizes=(8, 8))
    functions = attention, lambda *qkv, **options: by_definition(*qkv, **options)[0]
    batched = (jax.vmap(functools.partial(each, segment_ids=ids), (0, None, None)) for each in functions)
    assert_trees_close(*(with_gradients(each, jnp.stack([q, -q, q / 2]), k, v) for each in batched), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "sizes", "options"),
    [
        (2100, (128, 128), {}),
        (267, (64, 64), {"causal": False}),
        (512, (64, 64), {"window": 70}),
        (2100, (192, 128), {}),
    ],
)
def test_documents_on_a_gpu(length, sizes, options):
    ours, arguments = functools.partial(nybble.attention, backend="cudnn"), inputs(length, jnp.bfloat16, sizes=sizes)
    check_documents(ours, arguments, [ids for ids, _ in cases(length).values()], 6e-3, **options)
