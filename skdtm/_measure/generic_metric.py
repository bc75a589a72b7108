"""DTM search under a metric that is not a norm, on a distance matrix, or on a neighbor graph.

Such a metric can be zero between different samples, so the weight to exclude is derived from the
distances: a query coincides with the points that are within their `radii` of it.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from skdtm._search.brute_force import BlockSearch
from skdtm._search.reduction import compute_dtm_from_neighbors
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks


@dataclass
class MatrixColumns:
    """Precomputed distances: selects the `columns` of the points with positive weight."""

    columns: Array

    def __call__(self, queries: Array) -> Array:
        return queries.take(self.columns, axis=1).astype(np.float64, copy=False)


def convert_graph_to_kneighbors(
    graph: Matrix, self_columns: Array | None = None, min_width: int = 0
) -> tuple[Array, Array]:
    """Return the sorted distances and column indices of each row of `graph`, padded with inf.

    Each row's entry of `self_columns`, unless it is -1, comes first at distance zero, whether or
    not `graph` stores it.
    """
    counts = np.diff(graph.indptr)
    is_stored = np.arange(max(counts.max() + 2, min_width)) < counts[:, None]
    distances = np.full(is_stored.shape, np.inf)
    columns = np.zeros(is_stored.shape, np.intp)
    distances[is_stored] = graph.data
    columns[is_stored] = graph.indices
    if self_columns is not None:
        # The extra last column replaces any stored self entry, and -1 sorts it first.
        distances[is_stored & (columns == self_columns[:, None])] = np.inf
        distances[:, -1] = np.where(self_columns < 0, np.inf, -1)
        columns[:, -1] = self_columns
    order = distances.argsort(axis=1, kind="stable")
    distances = np.take_along_axis(distances, order, axis=1)
    columns = np.take_along_axis(columns, order, axis=1)
    return distances.clip(0), columns


def compute_duplicate_weights(matrix: Matrix, weights: Array) -> Array:
    """Return the weight of each training sample plus that of the samples at distance zero."""
    totals = weights.copy()
    for rows in generate_row_chunks(len(weights), matrix.size // len(weights)):
        block = matrix[rows]
        if sparse.issparse(block):
            block = block.tocoo()
            row_indices = block.row[block.data == 0]
            columns = block.col[block.data == 0]
        else:
            row_indices, columns = np.nonzero(block == 0)
        other_weights = weights[columns] * (columns != row_indices + rows.start)
        totals[rows] += np.bincount(row_indices, other_weights, rows.stop - rows.start)
    return totals


def mask_duplicates(matrix: Matrix, rows: Array) -> Matrix:
    """Return `matrix[rows]` with inf for each sample's distance to itself and to its duplicates."""
    block = matrix[rows].astype(np.float64)
    if sparse.issparse(block):
        row_of_entry = rows.repeat(np.diff(block.indptr))
        is_diagonal = block.indices == row_of_entry
        block.data[is_diagonal | (block.data == 0)] = np.inf
    else:
        block[np.arange(len(rows)), rows] = 0
        block[block == 0] = np.inf
    return block


@dataclass
class MetricSearch(BlockSearch):
    """Computes the DTM, leave-one-out if `radii` and `excluded_weights` are set."""

    radii: Array | None = None
    excluded_weights: Array | None = None
    fill_distance: float = np.inf  # minimum distance imputed for missing neighbors

    def _exclude_coincident(
        self, block: Array, columns: Array | slice, self_columns: Array | None
    ) -> Array:
        """Zero the distances to coincident points in `block`, and return the weight to exclude."""
        if self.radii is None or self.excluded_weights is None:
            return np.zeros(len(block))
        is_coincident = block <= self.radii[columns]
        if self_columns is not None:  # ignore rounding errors on the diagonal
            training_rows = np.flatnonzero(self_columns >= 0)
            is_coincident[training_rows, self_columns[training_rows]] = True
        block[is_coincident] = 0
        weights = self.spec.weights
        coincident_weight = np.vecdot(is_coincident, weights.values[columns]) * weights.scale
        mean_excluded_weight = np.vecdot(
            is_coincident, self.excluded_weights[columns]
        ) / is_coincident.sum(axis=1).clip(1)
        return np.minimum(coincident_weight, mean_excluded_weight)

    def _compute_graph_dtm(self, graph: Matrix, self_columns: Array | None) -> Array:
        distances, columns = convert_graph_to_kneighbors(graph, self_columns)
        excluded = self._exclude_coincident(distances, columns, None)
        weights = self.spec.weights.values[columns]
        return compute_dtm_from_neighbors(
            distances, weights, excluded, self.spec, self.fill_distance
        )

    def __call__(self, queries: Matrix, self_columns: Array | None = None) -> Array:  # type: ignore[override]
        values = np.empty((queries.shape[0], len(self.spec.masses)))
        precomputed = self.distances if isinstance(self.distances, MatrixColumns) else None
        is_graph = precomputed is not None and sparse.issparse(queries)
        chunks = self._make_chunks(len(values))
        if precomputed is not None and is_graph:
            queries = queries[:, precomputed.columns]
            chunks = list(generate_row_chunks(len(values), np.diff(queries.indptr).max()))
        for rows in chunks:
            chunk_self_columns = None if self_columns is None else self_columns[rows]
            if is_graph:
                values[rows] = self._compute_graph_dtm(queries[rows], chunk_self_columns)
                continue
            block = self.distances(queries[rows])
            if self.fill_distance < np.inf:
                max_distances = block.max(
                    axis=1, keepdims=True, where=block < np.inf, initial=self.fill_distance
                )
                block = np.minimum(block, max_distances)
            excluded = self._exclude_coincident(block, slice(None), chunk_self_columns)
            with np.errstate(invalid="ignore"):  # an infinite radius raises an error below
                values[rows] = self.spec.compute_power_mean(
                    *self._reduce_block(block, self.spec.compute_target_mass(excluded)), excluded
                )
        if precomputed is not None and not np.isfinite(values).all():
            n_required = math.ceil(self.spec.masses[-1] * (self.spec.weights.total - 1) - 1e-9)
            raise ValueError(
                f"m={self.spec.masses[-1]:g} needs about {n_required} neighbors for each sample of "
                "X, excluding itself, but some have fewer at a stored, finite distance. "
                "Lower m, or build the graph with more neighbors."
            )
        return values
