"""Row hashing, unique rows, and a row order that depends only on the values."""

import functools

import numpy as np
from scipy import sparse

from skdtm._utils.arrays import (
    Array,
    Matrix,
    argsort_stably,
    compute_power_of_two_scale,
    generate_row_chunks,
    take_matrix_rows,
    to_dense,
)
from skdtm._utils.parallel import concatenate_chunks


def _mix_bits(values: Array, keys: Array) -> Array:
    bits = (values + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
    bits ^= bits >> np.uint64(32)
    bits *= keys
    bits ^= bits >> np.uint64(29)
    bits *= keys
    return bits


@functools.lru_cache(maxsize=4)
def _make_hash_keys(n_features: int, seed: int) -> Array:
    keys = np.random.default_rng(seed).integers(1 << 64, size=n_features, dtype=np.uint64)
    return keys | np.uint64(1)


def hash_rows(X: Matrix, seed: int = 0) -> Array:
    """Return a 64-bit hash of each row of `X` as float64. Zeros do not contribute to it."""
    keys = _make_hash_keys(X.shape[1], seed)
    if sparse.issparse(X):
        cumulative_hashes = np.zeros(X.nnz + 1, dtype=np.uint64)
        np.cumsum(_mix_bits(X.data.astype(np.float64), keys[X.indices]), out=cumulative_hashes[1:])
        return np.diff(cumulative_hashes[X.indptr])
    chunks = generate_row_chunks(*X.shape)
    return concatenate_chunks(
        lambda rows: np.einsum("ij->i", _mix_bits(to_dense(X[rows]), keys)), chunks
    )


def build_hash_index(X: Matrix) -> tuple[Array, Array]:
    """Return the sorted row hashes of `X`, and the row index of each hash."""
    hashes = hash_rows(X)
    order = argsort_stably(hashes)
    return hashes[order], order


def query_hash_index(hash_index: tuple[Array, Array], X: Matrix) -> tuple[Array, Array]:
    """Return the indices of the rows of `X` whose hash is in `hash_index`, and of their matches.

    The caller must rule out hash collisions.
    """
    sorted_hashes, order = hash_index
    hashes = hash_rows(X)
    positions = np.minimum(np.searchsorted(sorted_hashes, hashes), len(order) - 1)
    rows = np.flatnonzero(sorted_hashes[positions] == hashes)
    return rows, order[positions[rows]]


def find_unequal_rows(X: Matrix, x_rows: Array, Y: Matrix, y_rows: Array) -> Array:
    """Return a mask of the rows where `X[x_rows]` differs from `Y[y_rows]`. NaN equals NaN."""
    if sparse.issparse(X) and sparse.issparse(Y):
        return np.diff((X[x_rows] != Y[y_rows]).indptr) > 0
    is_unequal = np.empty(len(x_rows), dtype=bool)
    for chunk in generate_row_chunks(len(x_rows), X.shape[1]):
        x = to_dense(X[x_rows[chunk]])
        y = to_dense(Y[y_rows[chunk]])
        is_unequal[chunk] = ((x != y) & ~(np.isnan(x) & np.isnan(y))).any(axis=1)
    return is_unequal


def find_unique_rows(X: Matrix) -> tuple[Array, Array]:
    """Return the sorted indices of the first occurrence of each unique row, and the inverse map.

    Hashing is several times faster than sorting the rows, and reads `X` in chunks.
    """
    all_indices = np.arange(X.shape[0])
    hashes = hash_rows(X)
    starts = np.flatnonzero(np.r_[True, np.diff(np.sort(hashes)) != 0])
    if len(starts) == len(all_indices):
        return all_indices, all_indices
    order = np.argsort(hashes)
    first_index = np.empty_like(all_indices)
    first_index[order] = np.repeat(
        np.minimum.reduceat(order, starts), np.diff(starts, append=len(order))
    )
    duplicates = np.flatnonzero(first_index != all_indices)
    collisions = duplicates[find_unequal_rows(X, duplicates, X, first_index[duplicates])]
    first_index[collisions] = collisions
    is_first = first_index == all_indices
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[first_index]


def merge_duplicate_rows(X: Matrix, weights: Array) -> tuple[Array, Array]:
    """Return an index and the total weight of each unique row of `X` with a positive weight."""
    unique_indices, inverse = find_unique_rows(X)
    total_weights = np.bincount(inverse, weights)
    if not weights.all():
        nonzero_indices = np.flatnonzero(weights)[::-1]
        unique_indices = unique_indices.copy()
        unique_indices[inverse[nonzero_indices]] = nonzero_indices
    return unique_indices[total_weights > 0], total_weights[total_weights > 0]


def project_rows(X: Matrix, index: Array) -> Array:
    """Return the projections of `X[index]` onto a fixed direction."""
    direction = np.random.default_rng(0).standard_normal(X.shape[1]) / compute_power_of_two_scale(
        X.shape[1] * 8
    )
    if sparse.issparse(X):
        return X[index] @ direction
    chunks = generate_row_chunks(len(index), X.shape[1])
    return concatenate_chunks(
        lambda rows: np.einsum("ij,j->i", to_dense(take_matrix_rows(X, index[rows])), direction),
        chunks,
    )


def compute_canonical_order(X: Matrix, index: Array) -> Array:
    """Return an order of the unique rows `X[index]` that ignores row position, scale and offset.

    Random draws made in this order agree for shuffled, repeated and weighted versions of `X`.
    """
    projections = project_rows(X, index)
    order = np.argsort(projections)
    # Rows with equal or NaN projections are ordered by their hashes.
    ties_with_next = ~(np.diff(projections[order]) > 0)
    is_tied = np.r_[ties_with_next, False] | np.r_[False, ties_with_next]
    if is_tied.any():
        tied_indices = order[is_tied]
        hashes = hash_rows(X[index[tied_indices]])
        order[is_tied] = tied_indices[np.lexsort((hashes, projections[tied_indices]))]
    return order
