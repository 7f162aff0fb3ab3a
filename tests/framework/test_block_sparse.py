import gzip

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_trees_close, both_passes, normal

import nybble
from nybble import BlockSparse

MASK = np.array([[1, 0, 1], [0, 0, 1]], bool)


def test_only_the_kept_blocks_are_stored():
    w = np.array(normal(60, 70))
    w[:32, 32:64] = np.nan
    sparse = BlockSparse.from_dense(w, MASK, block=32, capacity=5)
    assert sparse.blocks.shape == (5, 32, 32) and sparse.count == 3
    np.testing.assert_array_equal(sparse.to_dense(), np.where(np.kron(MASK, np.ones((32, 32)))[:60, :70], w, 0))


def test_a_traced_mask_that_keeps_too_many_is_not_cut_short_in_silence():
    build = jax.jit(lambda mask: BlockSparse.from_dense(jnp.ones((64, 96)), mask, capacity=3).blocks)
    assert (build(MASK) == 1).all() and jnp.isnan(build(MASK | True)).all()
    with pytest.raises(ValueError, match="needs a capacity"):
        jax.jit(lambda mask: BlockSparse.from_dense(jnp.ones((64, 96)), mask))(MASK)


@pytest.mark.parametrize(
    ("shape", "mask", "options", "error", "message"),
    [
        ((64, 96), MASK, {"capacity": 2}, ValueError, "hold the 3 kept blocks"),
        ((32, 48), MASK, {}, ValueError, "32, 64 or 128, not 16"),
        ((64, 100), MASK, {}, ValueError, "give their side as block"),
        ((64, 100), MASK, {"block": 32}, ValueError, r"has \(2, 4\) blocks"),
        ((64, 96), MASK * 1.0, {}, TypeError, "boolean mask"),
    ],
)
def test_a_mask_that_does_not_fit(shape, mask, options, error, message):
    with pytest.raises(error, match=message):
        BlockSparse.from_dense(np.ones(shape, np.float32), mask, **options)


def shuffled_clusters():
    """Eight kinds of row, 32 of each, which have about half of their entries in each of two blocks. Some are empty."""
    random = np.random.default_rng(0)
    blocks = np.eye(8) + np.eye(8)[::-1] * (np.arange(8) < 4)[:, None] + np.eye(8, k=-1) * (np.arange(8) > 4)[:, None]
    matrix = np.kron(blocks, np.ones((32, 32))) * random.normal(size=(256, 256)) * (random.random((256, 256)) < 0.5)
    return random.permutation(np.pad(matrix, ((0, 13), (0, 0))))[:, :250].astype(np.float32), int(blocks.sum())


def test_reordering_finds_hidden_blocks_and_changes_no_product():
    matrix, blocks = shuffled_clusters()
    plain, sparse = (BlockSparse.from_scipy(scipy.sparse.coo_matrix(matrix), reorder=each) for each in (False, True))
    assert sparse.count == blocks < plain.count / 4
    assert sparse.fill == pytest.approx(np.count_nonzero(matrix) / (blocks * 32 * 32))
    assert str(sparse) == f"269 × 250 in {blocks} of 72 blocks of 32, which are {sparse.fill:.1%} full"
    np.testing.assert_array_equal(sparse.to_dense(), matrix)
    x, dy = np.array(normal(5, 269)), np.array(normal(5, 250, seed=1))
    actual = both_passes(lambda x: nybble.block_sparse_matmul(x, sparse, "bf16"))(dy, x)
    assert_trees_close(actual, (x @ matrix, dy @ matrix.T), 1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_reordering_loses_no_entry_and_adds_no_block(seed):
    matrix = scipy.sparse.random_array((200, 300), density=[0, 0.002, 0.02, 0.5][seed], rng=seed, dtype=np.float32)
    plain, sparse = (BlockSparse.from_scipy(matrix, reorder=each, capacity=70) for each in (False, True))
    assert sparse.count <= plain.count
    np.testing.assert_array_equal(sparse.to_dense(), matrix.toarray())


def test_a_matrix_far_too_large_to_make_dense():
    band = scipy.sparse.diags_array([1.0, 2.0, 3.0], offsets=[-1, 0, 1], shape=(40_000, 40_000)).tocsr()
    sparse = BlockSparse.from_scipy(band[np.random.default_rng(0).permutation(40_000)], dtype=jnp.bfloat16)
    assert sparse.count < 4 * 40_000 / 32


HEADER = "%%MatrixMarket matrix coordinate real symmetric\n% A comment.\n3 3 3\n"


@pytest.mark.parametrize("name", ["é a.mtx", "a.mtx.gz"])
def test_matrix_market(tmp_path, name):
    text = f"{HEADER}1 1 2.5\n3 1 -1e0\n3 3 0".replace("\n", "\r\n").encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    sparse = BlockSparse.from_matrix_market(tmp_path / name, block=64)
    np.testing.assert_array_equal(sparse.to_dense(), [[2.5, 0, -1], [0, 0, 0], [-1, 0, 0]])


@pytest.mark.parametrize("text", ["", "1,2\n3,4\n", f"{HEADER}1 1 2.5\n", f"{HEADER}1 1 1\n2 2 1\n9 1 1\n"])
def test_a_bad_file_is_named(tmp_path, text):
    (tmp_path / "bad.mtx").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.mtx cannot be read"):
        BlockSparse.from_matrix_market(tmp_path / "bad.mtx")


@pytest.mark.parametrize(
    ("matrix", "error", "message"),
    [
        (np.eye(2), TypeError, "Try from_dense"),
        (scipy.sparse.eye_array(2) * 1j, TypeError, "complex"),
        (scipy.sparse.eye_array(2) * 1e300, ValueError, "beyond float32"),
    ],
)
def test_a_matrix_that_would_lose_something(matrix, error, message):
    with pytest.raises(error, match=message):
        BlockSparse.from_scipy(matrix)
