"""Compiled brute-force k-NN search among a few hundred of an index's points. See `scan_jit`.

An inverted list is too small to amortize a tree, or the setup of a matrix product.
"""

import numpy as np
from scipy import sparse

from skdtm._search.index import NeighborIndex
from skdtm._search.reduction import KEY_OFFSET, compute_key_mask
from skdtm._utils.arrays import Array, Matrix, generate_slices, take_matrix_rows, to_dense
from skdtm._utils.pairwise import can_square_safely
from skdtm._utils.parallel import run_chunks

_MAX_FEATURES = 64  # above this, a matrix product is faster
_CHUNK_QUERIES = 8192


def can_scan(index: NeighborIndex, queries: Matrix | None) -> bool:
    """Return whether `scan_kneighbors` supports `index` and `queries`."""
    if sparse.issparse(index.points) or index.points.shape[1] > _MAX_FEATURES:
        return False
    if index.norm not in (1, 2, np.inf) or index.on_sphere or not index.is_in_safe_range:
        return False
    has_new_queries = queries is not None and queries is not index.points
    if has_new_queries and not can_square_safely(queries, index.scale):
        return False
    from skdtm._utils.jit import can_compile

    return can_compile()


def scan_kneighbors(
    index: NeighborIndex, point_indices: Array, queries: Matrix | None, k: int
) -> tuple[Array, Array]:
    """Return the distances of the `k` nearest of `point_indices`, and their positions in it.

    With `queries=None`, the queries are those points, and none is its own neighbor.
    """
    from skdtm._search.scan_jit import ScanBuffers, pad_columns, scan_points

    points = to_dense(take_matrix_rows(index.scaled_points, point_indices))
    columns = pad_columns(points, k)
    n_queries = len(points) if queries is None else queries.shape[0]
    self_positions = np.arange(n_queries) if queries is None else np.full(n_queries, -1)
    key_mask = compute_key_mask(len(points))
    distances = np.empty((n_queries, k))
    positions = np.empty((n_queries, k), np.intp)

    def scan_chunk(rows: slice) -> None:
        scaled_queries = points[rows] if queries is None else to_dense(queries[rows]) / index.scale
        inputs = columns, scaled_queries, self_positions[rows], float(index.norm)
        buffers = ScanBuffers.allocate(columns.shape[1], k)
        scan_points(*inputs, KEY_OFFSET, key_mask, distances[rows], positions[rows], buffers)

    run_chunks(scan_chunk, generate_slices(n_queries, _CHUNK_QUERIES))
    if index.norm == 2:
        np.sqrt(distances, out=distances)
    distances *= index.scale
    return distances, positions
