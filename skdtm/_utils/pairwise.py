"""Squared Euclidean distances at the speed of a matrix product, without its cancellation.

The product form |y|^2 - 2 y.x + |x|^2 has an error of about eps sqrt(d) (|y|^2 + |x|^2). That
matters only for an entry far below |y|^2, where |x| is close to |y|. Such entries are detected
by one comparison and recomputed: from differences in a row that has few, and by another product
centered on a nearby origin in a row that has many. Every entry then has a relative error of about
1e-10, and equal rows are at distance zero.
"""

import numpy as np
from scipy import sparse

from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_max_abs,
    compute_power_of_two_scale,
    compute_squared_norms,
    generate_row_chunks,
    generate_slices,
    get_stored_values,
    to_dense,
)
from skdtm._utils.sparse_product import SparseProduct

_CANCELLATION_RTOL = 2e-6
# Values this many times larger or smaller than the scale could overflow or underflow when squared.
_MAX_SCALE_RATIO = 1e120


class SquaredDistances:
    """Squared distances to fixed float64 points, whose squares must be within range."""

    def __init__(self, points: Matrix, origin: Array | None = None) -> None:
        self.points = points
        n_points, n_features = points.shape
        if sparse.issparse(points):
            self.origin = np.zeros(n_features)
            self.centered = points
            self.sparse_product = SparseProduct(points)
            self.squared_norms = compute_squared_norms(points)
            return
        if origin is None:
            subsample = points[:: n_points // 15 + 1]
            origin = np.sort(subsample, axis=0)[len(subsample) // 2]
        self.origin = origin
        # With two extra columns, one matrix product computes all three terms.
        # BLAS reads this factor faster in column-major order.
        self.augmented = np.empty(
            (n_points, n_features + 2), order="F" if n_features < 256 else "C"
        )
        self.centered = np.subtract(points, origin, out=self.augmented[:, :-2])
        self.augmented[:, -2] = 1
        self.augmented[:, -1] = compute_squared_norms(self.centered)

    def __call__(self, queries: Matrix, out: Array | None = None) -> Array:
        """Return the squared distances, of shape (n_queries, n_points)."""
        queries = queries if sparse.issparse(self.points) else to_dense(queries)
        squared_distances, thresholds = self.compute_product_form(queries, out)
        self._recompute_entries(squared_distances, queries, squared_distances < thresholds[:, None])
        return squared_distances

    def compute_product_form(
        self, queries: Matrix, out: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the product form, and per row the threshold below which it may be inaccurate."""
        if sparse.issparse(self.points):
            query_squared_norms = compute_squared_norms(queries)
            squared_distances = self.sparse_product(-2 * queries, out)
            squared_distances += self.squared_norms
            squared_distances += query_squared_norms[:, None]
        else:
            queries = to_dense(queries)
            augmented_queries = np.ones((len(queries), queries.shape[1] + 2))
            centered = np.subtract(queries, self.origin, out=augmented_queries[:, :-2])
            augmented_queries[:, -2] = query_squared_norms = compute_squared_norms(centered)
            centered *= -2
            squared_distances = np.matmul(augmented_queries, self.augmented.T, out=out)
        return squared_distances, _CANCELLATION_RTOL * np.sqrt(
            queries.shape[1] + 2
        ) * query_squared_norms

    def _recompute_entries(
        self, squared_distances: Array, queries: Matrix, needs_recompute: Array
    ) -> None:
        """Recompute in place the entries of `squared_distances` where `needs_recompute` is set."""
        flat_indices = np.flatnonzero(needs_recompute)
        n_points = squared_distances.shape[1]
        if len(flat_indices) > 2000 and not sparse.issparse(self.points):
            counts = np.diff(
                np.searchsorted(flat_indices, np.arange(len(squared_distances) + 1) * n_points)
            )
            self._recompute_recentered(
                squared_distances, queries, needs_recompute, np.flatnonzero(counts > 16)
            )
            flat_indices = np.flatnonzero(needs_recompute)
        rows, columns = np.divmod(flat_indices, n_points)
        squared_distances[rows, columns] = self.compute_entries(queries, rows, columns)

    def compute_entries(self, queries: Matrix, rows: Array, columns: Array) -> Array:
        """Return the entries at (`rows`, `columns`), computed from differences."""
        queries = queries if sparse.issparse(self.points) else to_dense(queries)
        squared_distances = np.empty(len(rows))
        row_size = queries.size // queries.shape[0] + self.points.size // self.points.shape[0]
        for chunk in generate_row_chunks(len(rows), row_size):
            squared_distances[chunk] = compute_squared_norms(
                queries[rows[chunk]] - self.points[columns[chunk]]
            )
        return squared_distances

    def _recompute_recentered(
        self, squared_distances: Array, queries: Array, needs_recompute: Array, pending_rows: Array
    ) -> None:
        """Recompute `pending_rows` by one product per neighborhood, where that is faster.

        The other rows keep `needs_recompute` set, and are left to direct differences.
        """
        while len(pending_rows):
            origin_row = pending_rows[0]
            is_nearby = needs_recompute[pending_rows, needs_recompute[origin_row].argmax()]
            rows = pending_rows[is_nearby]
            pending_rows = pending_rows[~is_nearby]
            columns = np.flatnonzero(needs_recompute[rows].any(axis=0))
            if len(rows) * len(columns) > 500:
                local_distances = SquaredDistances(self.points[columns], origin=queries[origin_row])
                squared_distances[np.ix_(rows, columns)] = local_distances(queries[rows])
                needs_recompute[rows] = False


def compute_safe_scale(*matrices: Matrix) -> float:
    """Return a power of two near the maximum absolute value, or 1 if no scaling is needed."""
    max_abs = compute_max_abs(*matrices)
    return 1.0 if 2.0**-12 < max_abs < 2.0**40 else compute_power_of_two_scale(max_abs)


def can_square_safely(X: Matrix, scale: float) -> bool:
    """Return whether `X / scale` and its differences square without overflow or underflow."""
    values = get_stored_values(X).reshape(-1)
    for chunk in generate_slices(len(values), 1 << 17):
        magnitudes = np.abs(values[chunk])
        if (
            magnitudes.max() / _MAX_SCALE_RATIO > scale
            or magnitudes[magnitudes < scale / _MAX_SCALE_RATIO].any()
        ):
            return False
    return True


def rescale_to_safe_range(points: Matrix, queries: Matrix) -> tuple[Matrix, Matrix, float, bool]:
    """Return `points` and `queries` rescaled, the scale, and whether squaring them is safe.

    They are scaled only if necessary. If `points` is sparse, `queries` is made sparse too.
    """
    is_same = queries is points
    if sparse.issparse(points):
        queries = sparse.csr_array(queries)
    matrices = [points] if is_same else [points, queries]
    scale = compute_safe_scale(*matrices)
    is_safe = all(can_square_safely(matrix, scale) for matrix in matrices)
    if not is_safe:  # scale only enough that a sum of differences cannot overflow
        scale = compute_power_of_two_scale(8.0 * points.shape[1]) if scale > 1e290 else 1.0
    if scale != 1:
        points = points / scale
        queries = points if is_same else queries / scale
    return points, points if is_same else queries, scale, is_safe


def compute_hypot_distances(queries: Array, points: Array) -> Array:
    """Return Euclidean distances without squaring any value. This is slow."""
    return np.array([np.hypot.reduce(points - query, axis=1, initial=0) for query in queries])


def compute_euclidean_distances(queries: Matrix, points: Array) -> Array:
    """Return the distances between small float64 matrices `queries` and `points`, at any scale."""
    if sparse.issparse(queries):
        scaled_queries, _, scale, is_safe = rescale_to_safe_range(queries, points)
        if is_safe:  # SquaredDistances preserves sparsity only if its fixed points are sparse
            return np.sqrt(SquaredDistances(scaled_queries)(points / scale)).T * scale
        queries = to_dense(queries)
    points, queries, scale, is_safe = rescale_to_safe_range(points, queries)
    if not is_safe:
        return compute_hypot_distances(queries, points) * scale
    return np.sqrt(SquaredDistances(points)(queries)) * scale
