"""From a sparse matrix on the host to few, dense blocks. Nothing here makes the matrix dense."""

import os
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.io
import scipy.sparse
from jax.typing import DTypeLike
from scipy.sparse import csr_array


def read(path: str | os.PathLike[str]) -> csr_array:
    try:
        return csr_array(scipy.io.mmread(os.fspath(path), spmatrix=False))
    except FileNotFoundError:
        raise
    except (ValueError, OSError, EOFError, OverflowError, zlib.error) as error:
        raise ValueError(f"{os.fspath(path)} cannot be read as a Matrix Market file: {error}") from error


def checked(matrix: Any, dtype: DTypeLike) -> csr_array:
    """Validates the matrix and returns a copy, with repeated entries summed and stored zeros dropped."""
    if not scipy.sparse.issparse(matrix):
        raise TypeError(f"from_scipy takes a SciPy sparse matrix, not {type(matrix).__name__}. Try from_dense.")
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"A BlockSparse is a non-empty matrix, so it cannot have shape {matrix.shape}.")
    if matrix.dtype.kind == "c":
        raise TypeError("A BlockSparse holds real numbers, and this matrix is complex.")
    matrix = csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    largest = np.abs(matrix.data).max(initial=0, where=np.isfinite(matrix.data))
    if largest > float(jnp.finfo(dtype).max):
        raise ValueError(f"The matrix holds {largest:g}, which is beyond {jnp.dtype(dtype)}.")
    return matrix


def blocks_of(matrix: csr_array, block: int, dtype: DTypeLike) -> tuple[Any, np.ndarray, np.ndarray]:
    """Returns the blocks that hold an entry, and the row and column of each."""
    entries = matrix.tocoo()
    keys = entries.row.astype(np.int64) // block * matrix.shape[1] + entries.col // block
    keys, slots = np.unique(keys, return_inverse=True)
    blocks = np.zeros((len(keys), block, block), dtype)
    blocks[slots, entries.row % block, entries.col % block] = entries.data
    return blocks, *np.divmod(keys, matrix.shape[1])


def row_order(matrix: csr_array, block: int) -> np.ndarray | None:
    """Returns an order of the rows that needs fewer blocks than the given one, or None if the search finds none."""
    height, width = matrix.shape
    needs = _merged(matrix, (1, block), (height, -(-width // block)))
    order = _gather_like_rows(needs, block)
    before, after = (_merged(each, (block, 1), needs.shape).nnz for each in (needs, needs[order]))
    return order if after < before else None


def _merged(matrix: csr_array, cell: tuple[int, int], shape: tuple[int, int]) -> csr_array:
    """Marks the cells, each `cell` rows by columns, that hold an entry."""
    entries = matrix.tocoo()
    return csr_array((np.ones(entries.nnz, bool), (entries.row // cell[0], entries.col // cell[1])), shape)


def _gather_like_rows(needs: csr_array, block: int) -> np.ndarray:
    """Orders the rows greedily, so that rows with entries in the same columns of blocks come together.

    `needs` marks those columns for each row. Each row of blocks starts from the fullest row that is left, and then
    takes the rows that add the fewest blocks to it. Of these the fullest go first, since the others will fit elsewhere
    too.
    """
    sizes, by_column = np.diff(needs.indptr), needs.tocsc()
    seeds, is_free = iter(np.argsort(-sizes, kind="stable")), sizes > 0
    missing, order = sizes.copy(), list[int]()
    while len(order) < np.count_nonzero(sizes):
        opened: set[int] = set()
        near, room = np.zeros(0, np.int64), block
        while room:
            # Only rows that share a block with this group are weighed, so the cost follows the entries.
            near = near[is_free[near]]
            if len(near):
                fewest = near[missing[near] == missing[near].min()]
                chosen = fewest[np.argsort(-sizes[fewest], kind="stable")][: 1 if missing[fewest[0]] else room]
            elif (seed := next((row for row in seeds if is_free[row]), None)) is not None:
                chosen = np.array([seed])
            else:
                break
            is_free[chosen], room = False, room - len(chosen)
            order += chosen.tolist()
            for column in set(_line(needs, chosen[0]).tolist()) - opened:
                rows = _line(by_column, column)
                near = np.concatenate([near, rows[missing[rows] == sizes[rows]]])
                missing[rows] -= 1
                opened.add(column)
        missing[near] = sizes[near]
    return np.concatenate([np.array(order, np.int64), np.flatnonzero(sizes == 0)])


def _line(matrix: csr_array | scipy.sparse.csc_array, index: int) -> np.ndarray:
    """Returns the indices of the entries in one compressed row or column."""
    return matrix.indices[matrix.indptr[index] : matrix.indptr[index + 1]]
