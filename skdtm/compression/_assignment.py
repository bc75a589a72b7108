"""Assignment of rows to their nearest center.

One matrix product decides nearly every row. The rows for which its rounding error could change the
result go to the exact search.
"""

import math

import numpy as np
from scipy import sparse

from skdtm._energy.weighted_sample import is_wide
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import (
    CHUNK_ENTRIES,
    Array,
    Matrix,
    compute_squared_norms,
    generate_slices,
    to_dense,
)
from skdtm._utils.parallel import SERIAL, Workers

_DISTANCE_RTOL = 1e-9
_MAX_CENTERS_PER_FEATURE = 8  # with more centers, a search index is faster than the product


def _search_exactly(X: Matrix, centers: Array, workers: Workers) -> tuple[Array, Array]:
    points = sparse.csr_array(centers) if is_wide(X) else centers
    measure = EmpiricalMeasure(points, np.ones(len(centers)))
    row_size = X.nnz // X.shape[0] + 1 if is_wide(X) else X.shape[1]
    chunks = (X[rows] for rows in generate_slices(X.shape[0], (1 << 20) // row_size))
    neighbors = [
        measure.kneighbors(chunk if is_wide(X) else to_dense(chunk), 1, workers) for chunk in chunks
    ]
    distances, labels = zip(*neighbors, strict=True)
    return np.concatenate(distances)[:, 0], np.concatenate(labels)[:, 0]


def _compute_products(rows: Matrix, factors: Array) -> tuple[Array, Array]:
    """Return `factors @ rows.T` and the squared norms of `rows`, reading memory only once."""
    if sparse.issparse(rows):
        return np.ascontiguousarray(factors @ rows.T), compute_squared_norms(rows)
    products = np.empty((len(factors), len(rows)), factors.dtype)
    squared_norms = np.empty(len(rows), factors.dtype)
    for chunk in generate_slices(len(rows), 2 * CHUNK_ENTRIES // rows.shape[1]):
        queries = rows[chunk].astype(factors.dtype, copy=False)
        np.matmul(factors, queries.T, out=products[:, chunk])
        # `vecdot` calls BLAS once per row, which is the faster way only for long rows.
        is_long = rows.shape[1] > 64
        squared_norms[chunk] = (
            np.vecdot(queries, queries) if is_long else compute_squared_norms(queries)
        )
    return products, squared_norms


@np.errstate(all="ignore")  # a row that overflows is left undecided
def _assign_by_product(shared: tuple[Matrix, Array, bool], block: slice) -> tuple[Array, Array]:
    """Return the distances and labels of the rows in `block`. An undecided row has label -1."""
    X, centers, needs_distances = shared
    limits = np.finfo(np.float32 if X.dtype == np.float32 and not needs_distances else np.float64)
    rtol = 4 * (math.sqrt(X.shape[1]) + 2) * limits.eps
    center_norms = compute_squared_norms(centers).astype(limits.dtype)[:, None]
    factors = (-2 * centers).astype(limits.dtype, order="F")
    counters = np.array([np.ones(len(centers)), np.arange(len(centers))], np.float32)
    results = []
    for chunk in generate_slices(block.stop - block.start, max(256, CHUNK_ENTRIES // len(centers))):
        scores, norms = _compute_products(
            X[block.start + chunk.start : block.start + chunk.stop], factors
        )
        scores += center_norms  # the squared distances, minus `norms`
        best_scores = scores.min(axis=0)
        errors = rtol * (norms + center_norms.max()) + limits.smallest_normal
        # The number of centers that may be the nearest, and the sum of their indices.
        counts, labels = counters @ (scores <= best_scores + errors)
        squared_distances = best_scores + norms
        is_decided = (counts == 1) & np.isfinite(errors)
        if needs_distances:
            is_decided &= errors < _DISTANCE_RTOL * squared_distances
        results.append((np.sqrt(squared_distances), np.where(is_decided, labels, -1)))
    distances, labels = map(np.concatenate, zip(*results, strict=True))
    return distances, labels.astype(np.intp)


def find_nearest_centers(
    X: Matrix, centers: Array, workers: Workers = SERIAL, *, needs_distances: bool = True
) -> tuple[Array, Array]:
    """Return the distance from each row of `X` to its nearest center, and that center's index.

    With `needs_distances=False`, only the indices are accurate.
    """
    if len(centers) > _MAX_CENTERS_PER_FEATURE * X.shape[1]:
        return _search_exactly(X, centers, workers)
    block_size = (1 << 22) // (len(centers) + X.size // X.shape[0])
    tasks = [(block,) for block in generate_slices(X.shape[0], block_size)]
    results = workers.map(_assign_by_product, (X, centers, needs_distances), tasks, "Labels")
    distances, labels = map(np.concatenate, zip(*results, strict=True))
    undecided = np.flatnonzero(labels < 0)
    for chunk in generate_slices(len(undecided), 4 * block_size):
        rows = undecided[chunk]
        distances[rows], labels[rows] = _search_exactly(X[rows], centers, workers)
    return distances, labels
