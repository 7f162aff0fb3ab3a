"""The Hopper attention kernels' schedule, against the whole mask."""

import heapq

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import documents
from helpers import both_passes

import nybble
from nybble.framework.masks import Band, Segments, visible
from nybble.framework.padding import round_up
from nybble.pallas_kernels import devices
from nybble.pallas_kernels.attention.scheduler import Geometry, Item, plan

UNEVEN = list(enumerate((3000, 200, 1500, 92, 700, 2100, 600), 1))
CAUSAL = Geometry.of(Band(True, None), 8192, 8192)


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    monkeypatch.setattr(devices, "current", lambda: devices.Device("H100", (9, 0), cores=132))


def planned(batch, heads, geometry, ids, step, block_mask=None, **options):
    """The items, in the order in which they start."""
    worklist = jax.jit(lambda *masks: plan(batch, heads, geometry, *masks, step, **options))(ids, block_mask)
    lists = None if worklist.lists is None else np.array(worklist.lists)

    def item(row):
        return Item(
            *row,
            None if lists is None else lists[row[0] % len(lists), row[1] // worklist.heads_per_mask, row[2] // 128],
        )

    return list(map(item, np.array(worklist.items)))


def assert_shared_evenly(items):
    """Each item goes to the first multiprocessor that is free, of all of them and of those that a collective leaves."""
    for multiprocessors in (132, 116):
        loads = [0] * multiprocessors
        for item in items:
            heapq.heapreplace(loads, loads[0] + item.steps)
        assert max(loads) < 1.04 * np.mean(loads)


@pytest.mark.parametrize("seed", range(12))
def test_items_cover_the_mask_and_clear_steps_need_none(seed):
    random, (queries, keys) = np.random.default_rng(seed), [(1024, 1024), (300, 1000), (900, 333)][seed // 2 % 3]
    band, step = Band(bool(seed % 2), [None, 1, 129, 500][seed % 4], keys - queries), [32, 64, 128][seed % 3]
    geometry, ids = Geometry.of(band, round_up(queries, 128), round_up(keys, 128)), None
    if seed > 5:  # Unsorted, with repeats and padding.
        runs = np.cumsum(random.random((2, 1024)) < 0.003, 1)
        every = random.integers(-1, 4, 1024).astype(np.int32)[runs]
        ids = Segments(every[:, -geometry.rows :], every[:, : geometry.columns])
    mask = visible(band, geometry.columns, ids, np.arange(geometry.rows))
    mask = np.broadcast_to(mask, (2, *geometry[:2]))
    items = planned(2, 3, geometry, ids, step)
    places = sorted((item.batch, item.head, item.start // 128) for item in items)
    assert places == list(np.ndindex(2, 3, geometry.rows // 128))
    for item in items:
        tiles = mask[item.batch, item.start : item.start + 128].reshape(128, -1, step)
        visited = np.arange(item.first, item.first + item.steps)
        is_diagonal = abs(visited * step // 128 * 128 - (item.start + band.offset)) < 128
        assert list(visited[is_diagonal]) == list(range(item.diagonal, item.after_diagonal))
        assert item.steps > 0 and tiles[:, item.first : item.first + item.steps].sum() == tiles.sum()
        assert tiles[:, item.first_clear : item.first_clear + item.clear_steps].all()


@pytest.mark.parametrize("row", [[(1, 8192)], UNEVEN, [*UNEVEN[:-1], (0, 600)]], ids=["one", "uneven", "padded"])
def test_masked_tiles_are_skipped_and_the_rest_shared_evenly(row):
    ids = documents(row, row)
    items = planned(2, 32, CAUSAL, (ids, ids), 128)
    first_keys = np.array([np.argmax(ids[0] == ids[0, start]) for start in range(0, 8192, 128)])
    assert sum(item.steps for item in items) == 2 * 32 * np.sum(np.arange(1, 65) - first_keys // 128)
    assert_shared_evenly(items)


@pytest.mark.parametrize("row", [None, UNEVEN], ids=["one", "uneven"])
def test_resident_keys_are_shared_evenly_and_those_in_flight_stream_few_queries(row):
    ids = row and (jnp.asarray(documents(row, row)),) * 2
    items = planned(2, 8, CAUSAL.transposed(), ids, 64, keys_resident=True)
    assert sorted((item.batch, item.head, item.start // 128) for item in items) == list(np.ndindex(2, 8, 64))
    assert_shared_evenly(items)
    assert len({(item.batch, item.head, item.first + item.steps) for item in items[:132]}) <= 12


@pytest.mark.parametrize("step", [32, 128])
def test_hidden_blocks_are_skipped_and_the_rest_shared_evenly(step):
    random = np.random.default_rng(0)
    mask = random.random((2, 8, 64, 64)) < random.random((64, 1)) / 2
    items = planned(2, 32, Geometry.of(Band(False, None), 8192, 8192), None, step, mask)
    for item in items[::37]:
        row, turns = mask[item.batch, item.head // 4, item.start // 128], np.arange(item.steps)
        blocks = item.step(turns) * step // 128
        assert list(blocks) == (list(np.repeat(np.flatnonzero(row), 128 // step)) or [item.start // 128])
        assert list(item.is_clear(turns)) == list(row[blocks])
        assert list(turns[(blocks == item.start // 128) & row[blocks]]) == list(
            range(item.diagonal, item.after_diagonal)
        )
    assert_shared_evenly(items)


def test_rounded_steps_come_first():
    rounded = np.bool([[[1, 1, 1], [1, 0, 1]]])
    geometry = Geometry.of(Band(False, None), 256, 384)
    items = sorted(planned(1, 1, geometry, None, 128, rounded=rounded), key=lambda item: item.start)
    assert [item.rounded_steps for item in items] == [3, 2]
    assert [item.step(np.arange(item.steps)).tolist() for item in items] == [[0, 1, 2], [0, 2, 1]]
    assert all(item.is_clear(np.arange(item.steps)).all() for item in items)


def test_a_cluster_takes_neighbouring_heads():
    items = planned(2, 32, CAUSAL, None, 128, cluster_size=2)
    places = sorted((item.batch, item.head, item.start // 128) for item in items)
    assert places == [(batch, 2 * pair, block) for batch, pair, block in np.ndindex(2, 16, 64)]


@pytest.mark.parametrize("descends", [0, 1])
@pytest.mark.parametrize(
    ("first", "steps", "expected"),
    [(4, 2, [(4, 2)]), (4, 5, [(4, 2), (6, 3)]), (1, 5, [(1, 3), (4, 2)]), (0, 7, [(0, 4), (4, 2), (6, 1)])],
)
def test_an_item_is_cut_around_the_diagonal(first, steps, expected, descends):
    item = Item(*map(jnp.int32, (0, 0, 256, first, steps, 0, 0, 4, 6, 0, descends)))
    with jax.disable_jit():
        parts = item.fold_around_diagonal(lambda part, seen: [*seen, (part.first, part.steps)], [])
    assert parts == (expected[::-1] if descends else expected)


def test_xla_is_told_about_how_long_each_pass_takes():
    q, kv = (jax.ShapeDtypeStruct((2, 8192, heads, 128), jnp.bfloat16) for heads in (32, 8))
    program = both_passes(nybble.attention).trace(q, q, kv, kv).jaxpr
    assert sorted(set(_milliseconds(program))) == pytest.approx([1.84, 5.21], rel=0.1)  # As measured on an H100.


def _milliseconds(program):
    for equation in program.eqns:
        if nanoseconds := (equation.ctx.xla_metadata or {}).get("latency_metadata"):
            yield int(nanoseconds) / 1e6
        else:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _milliseconds(inner)
