"""The Hopper attention kernels' schedule, against the whole mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import allowed, documents

from nybble.framework.masks import Band
from nybble.pallas_kernels.attention.hopper.scheduler import Item, plan

UNEVEN = list(enumerate((3000, 200, 1500, 92, 700, 2100, 600), 1))


def dealt(shape, band, ids, step, workers, block_mask=None, **options):
    """Each worker's items."""
    ids, limits = None if ids is None else (ids, ids), band.limits(shape[1])
    worklist = jax.jit(lambda ids, block_mask: plan(shape, limits, ids, block_mask, step, workers, **options))(
        ids, block_mask
    )
    lists = None if block_mask is None else np.array(worklist.lists)

    def item(row):
        return Item(*row, None if lists is None else lists[row[0], row[1] // worklist.heads_per_mask, row[2] // 128])

    return [list(map(item, rows[:n])) for rows, n in zip(np.array(worklist.items), worklist.counts, strict=True)]


@pytest.mark.parametrize("seed", range(12))
def test_items_cover_the_mask_and_clear_steps_need_none(seed):
    random, length = np.random.default_rng(seed), 1024
    band, step = Band(bool(seed % 2), [None, 1, 129, 500][seed % 4]), [32, 64, 128][seed % 3]
    ids = None
    if seed > 3:  # Unsorted, with repeats and padding.
        runs = np.cumsum(random.random((2, length)) < 0.003, 1)
        ids = random.integers(-1, 4, length).astype(np.int32)[runs]
    mask = np.broadcast_to(allowed(length, band.causal, ids, band.window)[:, 0], (2, length, length))
    items = [item for items in dealt((2, length, 3), band, ids, step, workers=5) for item in items]
    assert sorted((item.batch, item.head, item.start // 128) for item in items) == list(np.ndindex(2, 3, 8))
    for item in items:
        tiles = mask[item.batch, item.start : item.start + 128].reshape(128, -1, step)
        assert item.steps > 0 and tiles[:, item.first : item.first + item.steps].sum() == tiles.sum()
        assert tiles[:, item.first_clear : item.first_clear + item.clear_steps].all()


@pytest.mark.parametrize("row", [[(1, 8192)], UNEVEN, [*UNEVEN[:-1], (0, 600)]], ids=["one", "uneven", "padded"])
def test_masked_tiles_are_skipped_and_the_rest_shared_evenly(row):
    ids = documents(row, row)
    loads = [sum(item.steps for item in items) for items in dealt((2, 8192, 32), Band(True, None), ids, 128, 132)]
    first_keys = np.array([np.argmax(ids[0] == ids[0, start]) for start in range(0, 8192, 128)])
    assert sum(loads) == 2 * 32 * np.sum(np.arange(1, 65) - first_keys // 128)
    assert max(loads) < 1.04 * np.mean(loads)


@pytest.mark.parametrize("row", [None, UNEVEN], ids=["one", "uneven"])
def test_resident_keys_are_shared_evenly_and_those_in_flight_stream_few_queries(row):
    ids = row and (jnp.asarray(documents(row, row)),) * 2
    least, greatest = Band(True, None).limits(8192)
    worklist = jax.jit(lambda ids: plan((2, 8192, 8), (-greatest, -least), ids, None, 64, 132, keys_resident=True))(ids)
    table, is_dealt = np.array(worklist.items), np.arange(8) < np.array(worklist.counts)[:, None]
    items = Item(*table[is_dealt].T)
    assert sorted(zip(items.batch, items.head, items.start // 128, strict=True)) == list(np.ndindex(2, 8, 64))
    loads = np.sum(Item(*np.moveaxis(table, -1, 0)).steps * is_dealt, 1)
    assert loads.max() < 1.04 * loads.mean()
    first = Item(*table[:, 0].T)
    assert len(set(zip(first.batch, first.head, first.first + first.steps, strict=True))) <= 12


@pytest.mark.parametrize(("step", "own"), [(32, True), (128, False)])
def test_hidden_blocks_are_skipped_and_the_rest_shared_evenly(step, own):
    random = np.random.default_rng(0)
    mask = random.random((2, 8, 64, 64)) < random.random((64, 1)) / 2
    workers = dealt((2, 8192, 32), Band(False, None), None, step, 132, mask, visits_own_block=own)
    for item in workers[0] + workers[-1]:
        row, turns = mask[item.batch, item.head // 4, item.start // 128], np.arange(item.steps)
        blocks = item.step(turns) * step // 128
        visited = np.union1d(np.flatnonzero(row), [item.start // 128] * int(own or not row.any()))
        assert list(blocks) == list(np.repeat(visited, 128 // step))
        assert list(item.is_clear(turns)) == list(row[blocks])
        assert not own or item.step(item.listed[-1]) * step == item.start
    loads = [sum(item.steps for item in items) for items in workers]
    assert max(loads) < 1.04 * np.mean(loads)


@pytest.mark.parametrize("descends", [0, 1])
@pytest.mark.parametrize(
    ("first", "steps", "expected"),
    [(4, 2, [(4, 2)]), (4, 5, [(4, 2), (6, 3)]), (1, 5, [(1, 3), (4, 2)]), (0, 7, [(0, 4), (4, 2), (6, 1)])],
)
def test_an_item_is_cut_around_its_own_block(first, steps, expected, descends):
    item = Item(*map(jnp.int32, (0, 0, 256, first, steps, 0, 0, descends)))
    with jax.disable_jit():
        parts = item.fold_around_own_block(64, lambda part, seen: [*seen, (part.first, part.steps)], [])
    assert parts == (expected[::-1] if descends else expected)
