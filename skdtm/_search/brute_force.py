"""Brute-force search over chunks of pairwise distances, for many features or any metric.

Euclidean distances use a matrix product, and other norms use `NormDistances`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances

from skdtm._search.reduction import MassSpec, reduce_distance_block, select_k_smallest
from skdtm._utils.arrays import Array, Matrix, generate_slices, to_dense
from skdtm._utils.pairwise import SquaredDistances, compute_hypot_distances

_CHUNK_ENTRIES = 1 << 19
_MAX_REUSED_ENTRIES = 4_000_000  # above 32 MB, glibc maps new pages for every block
_DENSE_TILE_ENTRIES = 1 << 22


def compute_product_chunk_size(points: Matrix) -> int:
    """Return the number of queries per matrix product: enough to amortize reading `points`."""
    n_points, n_features = points.shape
    preferred_size = 2 * n_features + n_features**2 // 100
    # Above `_MAX_REUSED_ENTRIES`, a minimum number of rows is still worth mapping new pages.
    max_size = max(_MAX_REUSED_ENTRIES // n_points, min(128, 4 * _MAX_REUSED_ENTRIES // n_points))
    return max(1, _CHUNK_ENTRIES // n_points, min(preferred_size, max_size))


@dataclass
class BlockSearch:
    """Brute-force search under any `distances` function."""

    distances: Callable[[Matrix], Array]
    spec: MassSpec
    compiled: bool

    def _make_chunks(self, n_queries: int) -> list[slice]:
        return list(generate_slices(n_queries, _CHUNK_ENTRIES // len(self.spec.weights.values)))

    def _query_chunk(self, queries: Matrix, k: int) -> tuple[Array, Array]:
        return select_k_smallest(self.distances(queries), k)

    def kneighbors(self, queries: Matrix, k: int) -> tuple[Array, Array]:
        results = [
            self._query_chunk(queries[rows], k) for rows in self._make_chunks(queries.shape[0])
        ]
        return np.vstack([result[0] for result in results]), np.vstack(
            [result[1] for result in results]
        )

    def _reduce_block(self, block: Array, targets: Array) -> tuple[Array, Array]:
        return reduce_distance_block(block, targets, self.spec, self.compiled)

    def __call__(self, queries: Matrix, excluded_weight: Array) -> Array:
        targets = self.spec.compute_target_mass(excluded_weight)
        power_sum, radius = np.empty((2, *targets.shape))
        for rows in self._make_chunks(len(targets)):
            power_sum[rows], radius[rows] = self._reduce_block(
                self.distances(queries[rows]), targets[rows]
            )
        return self.spec.compute_power_mean(power_sum, radius, excluded_weight)


@dataclass
class EuclideanBlockSearch(BlockSearch):
    """Brute-force search on squared Euclidean distances, computed by matrix product."""

    distances: SquaredDistances

    def _make_chunks(self, n_queries: int) -> list[slice]:
        return list(generate_slices(n_queries, compute_product_chunk_size(self.distances.points)))

    def _query_chunk(self, queries: Matrix, k: int) -> tuple[Array, Array]:
        block, thresholds = self.distances.compute_product_form(queries)
        values, indices = select_k_smallest(block, k)
        # A single entry at risk of cancellation, such as a self-distance, is the nearest neighbor
        # regardless of its exact value.
        rows = np.flatnonzero(values[:, 0] < thresholds)
        values[rows, 0] = self.distances.compute_entries(queries, rows, indices[rows, 0])
        if k > 1:
            rows = rows[values[rows, 1] < thresholds[rows]]
        if len(rows):
            values[rows], indices[rows] = super()._query_chunk(queries[rows], k)
        return values, indices

    def __call__(self, queries: Matrix, excluded_weight: Array) -> Array:
        spec = self.spec
        targets = self.spec.compute_target_mass(excluded_weight)
        chunks = self._make_chunks(len(targets))
        buffer = np.empty((chunks[0].stop, len(spec.weights.values)))
        power_sum, radius = np.empty((2, *targets.shape))
        try_unchecked_product = spec.power in (1, np.inf)
        for chunk in chunks:
            rows = np.arange(chunk.start, chunk.stop)

            # Entries of the product below `thresholds` are inaccurate, due to cancellation. A mean
            # or a maximum above the threshold is accurate even if it includes such entries.
            if try_unchecked_product:
                block, thresholds = self.distances.compute_product_form(
                    queries[chunk], buffer[: len(rows)]
                )
                power_sum[chunk], radius[chunk] = self._reduce_block(block, targets[chunk])
                values = radius[chunk]
                if spec.power == 1:
                    values = values * np.minimum(power_sum[chunk] / targets[chunk], 1)
                rows = rows[(values <= thresholds[:, None]).any(axis=1)]
                try_unchecked_product = 4 * len(rows) <= len(block)

            # For the other rows, use distances whose inaccurate entries are recomputed.
            if len(rows):
                block = self.distances(queries[rows], buffer[: len(rows)])
                power_sum[rows], radius[rows] = self._reduce_block(block, targets[rows])
        return spec.compute_power_mean(power_sum, radius, excluded_weight)


def apply_in_dense_tiles(
    function: Callable[[Array, Array], Array], queries: Matrix, points: Matrix
) -> Array:
    """Return `function(queries, points)`, densifying sparse inputs one tile at a time."""
    if not (sparse.issparse(points) or sparse.issparse(queries)):
        return function(queries, points)
    tile_size = _DENSE_TILE_ENTRIES // points.shape[1]
    row_slices, column_slices = (
        list(generate_slices(X.shape[0], tile_size)) for X in (queries, points)
    )
    return np.block(
        [
            [function(to_dense(queries[i]), to_dense(points[j])) for j in column_slices]
            for i in row_slices
        ]
    )


def _to_int32_indices(X: Matrix) -> Matrix:
    """Return `X` with the 32-bit indices that scikit-learn's sparse Manhattan distance requires."""
    return sparse.csr_array((X.data, *sparse.safely_cast_index_arrays(X)), shape=X.shape)


@dataclass
class NormDistances:
    points: Matrix
    norm: float

    def __call__(self, queries: Matrix) -> Array:
        if self.norm == 1 and sparse.issparse(self.points):
            matrices = map(_to_int32_indices, (queries, self.points))
            return pairwise_distances(*matrices, metric="manhattan")
        return apply_in_dense_tiles(self._compute_tile, queries, self.points)

    def _compute_tile(self, queries: Array, points: Array) -> Array:
        if self.norm == 2:
            return compute_hypot_distances(queries, points)
        if self.norm == 1:
            return cdist(queries, points, "cityblock")
        block = cdist(queries, points, "chebyshev")
        if self.norm < np.inf:  # scaling by the largest term keeps any power in range
            for query, row in zip(queries, block, strict=True):
                ratios = np.abs(points - query) / np.where(row > 0, row, 1)[:, None]
                row *= (ratios**self.norm).sum(axis=1) ** (1 / self.norm)
        return block
