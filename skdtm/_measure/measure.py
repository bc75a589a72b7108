"""The empirical measure: samples are deduplicated and rescaled once, then reused by all queries.

`EmpiricalMeasure` holds points. `PrecomputedMeasure` answers the same queries from distances alone.
"""

from functools import cached_property
from typing import Any, Self, override

import numpy as np
from scipy import sparse

from skdtm._measure.generic_metric import (
    MatrixColumns,
    MetricSearch,
    compute_duplicate_weights,
    convert_graph_to_kneighbors,
)
from skdtm._measure.metric_space import Metric, MetricDistances, MetricSpace, fit_metric_params
from skdtm._measure.nan_euclidean import NanDistances, has_nan
from skdtm._measure.row_matching import ExactMatcher, ToleranceMatcher, get_rounding_rtol
from skdtm._measure.stratification import compute_radial_order
from skdtm._search.cost_model import compute_task_size, estimate_brute_force_costs, select_algorithm
from skdtm._search.index import NeighborIndex, RowTasks, call_search
from skdtm._search.reduction import MassSpec, NormalizedWeights
from skdtm._utils.arrays import Array, Matrix, generate_slices, take_matrix_rows, to_float
from skdtm._utils.deduplication import compute_canonical_order, find_unique_rows
from skdtm._utils.parallel import SERIAL, Workers
from skdtm._utils.serialization import get_fields, serializable

# A measure on some points of another, and the index of each of its points in the other.
type Subsample = tuple[EmpiricalMeasure, Array]


@serializable
class EmpiricalMeasure:
    """Weighted float64 points under a metric.

    Queries are validated matrices in input coordinates. A weight counts observations.
    `excluded_weights` is the maximum weight that a leave-one-out query excludes when it coincides
    with each point: one observation by default.
    """

    def __init__(
        self,
        points: Matrix,
        weights: Array,
        space: MetricSpace | None = None,
        excluded_weights: Array | None = None,
    ) -> None:
        self.points = points
        self.weights = weights
        self.space = space or MetricSpace()
        self.excluded_weights = (
            np.ones(len(weights)) if excluded_weights is None else excluded_weights
        )

    @staticmethod
    def from_samples(
        X: Matrix, weights: Array, metric: Metric = "euclidean", params: dict | None = None
    ) -> tuple[EmpiricalMeasure, Array]:
        """Build the measure on the unique rows of `X` with positive weight.

        Also return each row's point index, or -1. The points may be `X` itself.
        """
        if metric == "precomputed":
            return PrecomputedMeasure(weights, matrix=X), np.arange(len(weights))
        positive_indices = slice(None) if weights.all() else np.flatnonzero(weights)
        X = to_float(X if weights.all() else X[positive_indices])
        space = MetricSpace(metric, fit_metric_params(metric, params, X, weights[positive_indices]))
        # Different rows can be one point of the space, as multiples are under the cosine metric.
        first_indices, positive_inverse = find_unique_rows(space.compute_coordinates(X, X))
        inverse = np.full(len(weights), -1)
        inverse[positive_indices] = positive_inverse
        points = X if len(first_indices) == len(positive_inverse) else X[first_indices]
        point_weights = np.bincount(positive_inverse, weights[positive_indices])
        return EmpiricalMeasure(points, point_weights, space), inverse

    def replace(self, **changes: Any) -> Self:
        """Return a measure on the same points, with the attributes in `changes` replaced."""
        other = type(self)(**get_fields(self) | changes)
        cached_names = ["order", "geometric_order"]
        if changes.keys() == {"excluded_weights"}:
            cached_names += ["coordinates", "index", "duplicate_weights"]
        for name in cached_names:
            if name in vars(self):
                setattr(other, name, getattr(self, name))
        return other

    def restrict(
        self, point_indices: Array, weights: Array, excluded_weights: Array | None = None
    ) -> Subsample:
        """Return the measure with `weights` on the unique `point_indices`, and none elsewhere."""
        points = take_matrix_rows(self.points, point_indices)
        return EmpiricalMeasure(points, weights, self.space, excluded_weights), point_indices

    def detach(self, X: Matrix) -> EmpiricalMeasure:
        """Return the measure to store: it has no cache, and does not reference the input `X`."""
        points = self.points
        if isinstance(points, np.ndarray) and np.may_share_memory(points, X):
            points = points.copy()
        return EmpiricalMeasure(points, self.weights, self.space, self.excluded_weights)

    def sort_points(self) -> EmpiricalMeasure:
        """Return the measure with its points in `geometric_order`. It is cached, with its index.

        In that order, tie-breaking is independent of the order of the samples and of the features.
        """
        return self._sorted_measure

    def restore_order(self, sorted_values: Array) -> Array:
        """Return per-point values of `sort_points()` in the order of this measure."""
        values = np.empty_like(sorted_values)
        values[self.geometric_order] = sorted_values
        return values

    @cached_property
    def _sorted_measure(self) -> EmpiricalMeasure:
        order = self.geometric_order
        other, _ = self.restrict(order, self.weights[order], self.excluded_weights[order])
        other.geometric_order = np.arange(len(order))
        return other

    @property
    def rows(self) -> Matrix:
        """The points in the format of queries."""
        return self.points

    @property
    def n_observations(self) -> float:
        """The total weight, in which a positive weight below 1 counts as 1."""
        return float(np.maximum(self.weights[self.weights > 0], 1).sum())

    @cached_property
    def order(self) -> Array:
        """Point indices in an order determined by their values."""
        return compute_canonical_order(self.points, np.arange(len(self.weights)))

    @cached_property
    def geometric_order(self) -> Array:
        """Point indices by distance from the mean, invariant to the order of the features."""
        return compute_radial_order(self.coordinates, self.order)

    @cached_property
    def duplicate_weights(self) -> Array:
        """Each point's weight plus that of any duplicates that are not merged with it."""
        return self.weights

    @cached_property
    def normalized_weights(self) -> NormalizedWeights:
        return NormalizedWeights.from_weights(self.weights)

    @cached_property
    def coordinates(self) -> Matrix:
        return self.transform(self.rows)

    def transform(self, X: Matrix) -> Matrix:
        """Return `X` in search coordinates."""
        return self.space.compute_coordinates(to_float(X), self.points)

    @cached_property
    def index(self) -> NeighborIndex | None:
        """The neighbor index, or None if the metric is not a norm or the points contain NaN."""
        if self.space.norm is None or has_nan(self.coordinates):
            return None
        return NeighborIndex(self.coordinates, self.weights, self.space.norm, self.space.on_sphere)

    def select_index(self, queries: Matrix) -> NeighborIndex | None:
        return None if self.space.allows_nan and has_nan(queries) else self.index

    @cached_property
    def distances(self) -> Any:
        """A callable from transformed queries to their distances, used when no index applies."""
        if self.space.allows_nan:
            return NanDistances(
                self.coordinates, self.weights, self.space.imputation.column_moments
            )
        return MetricDistances(self.space, self.coordinates)

    def _search_generic_metric(
        self,
        queries: Matrix,
        masses: Array,
        q: float,
        workers: Workers,
        self_indices: Array | slice | None,
        radii: Array | None,
    ) -> Array:
        """Compute `_search_dtm` without an index, over the points with positive weight."""
        positive_indices = np.flatnonzero(self.weights)
        spec = MassSpec(NormalizedWeights.from_weights(self.weights[positive_indices]), masses, q)
        n_queries = queries.shape[0]
        costs = self._estimate_costs(spec, queries)
        algorithm = select_algorithm(costs)

        search = MetricSearch(self.distances, spec, compiled=algorithm == "brute_force_jit")
        search.fill_distance = self.space.imputation.fill_distance
        arrays = [queries]
        if self_indices is not None:
            # Different samples with missing values can be at distance zero.
            radii = np.full(len(self.weights), -1.0 if self.space.allows_nan else 0.0)
            index_among_positive = np.full(len(self.weights), -1)
            index_among_positive[positive_indices] = np.arange(len(positive_indices))
            arrays.append(index_among_positive[self_indices])
        if radii is not None:
            search.radii = radii[positive_indices]
            search.excluded_weights = self.excluded_weights[positive_indices]

        chunks = list(generate_slices(n_queries, compute_task_size(n_queries, costs[algorithm])))
        tasks = RowTasks(chunks, *arrays)
        holds_gil = callable(self.space.metric)
        results = workers.map(call_search, search, tasks, "DTM", threads=not holds_gil)
        return tasks.merge_results(results)

    def _estimate_costs(self, spec: MassSpec, queries: Matrix) -> dict[str, float]:
        """Return the estimated nanoseconds of each algorithm of `_search_generic_metric`."""
        return estimate_brute_force_costs(spec, queries.shape[0], self.distances.pair_cost)

    def _search_dtm(
        self,
        queries: Matrix,
        masses: Array,
        q: float,
        workers: Workers,
        self_indices: Array | slice | None = None,
        radii: Array | None = None,
    ) -> Array:
        """Return the DTM of transformed `queries`; leave-one-out at the points `self_indices`."""
        if (masses[1:] <= masses[:-1]).any():
            masses, inverse = np.unique(masses, return_inverse=True)
            return self._search_dtm(queries, masses, q, workers, self_indices, radii)[:, inverse]
        index = self.select_index(queries)
        if index is None:
            return self._search_generic_metric(
                queries, masses, float(q), workers, self_indices, radii
            )
        excluded = np.zeros(queries.shape[0])
        if self_indices is not None:
            excluded = np.minimum(self.excluded_weights, self.weights)[self_indices]
        power = float(q * self.space.degree)
        norms = index.compute_power_means(queries, excluded, masses, power, workers)
        return self.space.from_norm(norms)

    def _search_unique_queries(
        self, queries: Matrix, masses: Array, q: float, workers: Workers, radii: Array | None = None
    ) -> Array:
        if queries.shape[0] == 1:
            return self._search_dtm(queries, masses, q, workers, radii=radii)
        first_indices, inverse = find_unique_rows(queries)
        if len(first_indices) == len(inverse):
            return self._search_dtm(queries, masses, q, workers, radii=radii)
        return self._search_dtm(queries[first_indices], masses, q, workers, radii=radii)[inverse]

    def _is_training_set(self, X: Matrix) -> bool:
        if X.shape[0] != len(self.weights) or sparse.issparse(X) or sparse.issparse(self.points):
            return False
        return np.array_equal(X, self.points)

    def compute_dtm(self, X: Matrix, masses: Array, q: float, workers: Workers = SERIAL) -> Array:
        """Return the DTM of `X`, with no weight excluded, of shape (n_queries, n_masses)."""
        if X is self.points or self._is_training_set(X):  # avoids a copy
            return self._search_dtm(self.coordinates, masses, q, workers)
        return self._search_unique_queries(self.transform(X), masses, q, workers)

    def compute_training_dtm(
        self, masses: Array, q: float, workers: Workers = SERIAL, point_indices: Array | None = None
    ) -> Array:
        """Return the leave-one-out DTM at `point_indices`, or at all the points if it is None."""
        queries = self.coordinates
        if point_indices is not None:
            return self._search_dtm(
                queries[point_indices], masses, q, workers, self_indices=point_indices
            )
        values = self._search_dtm(queries, masses, q, workers, self_indices=slice(None))
        max_weight_index = self.weights.argmax()
        remaining_weight = np.delete(self.weights, max_weight_index).sum()
        is_fully_excluded = (
            self.excluded_weights[max_weight_index] >= self.weights[max_weight_index]
        )
        is_dominant = (
            remaining_weight > 0 and self.weights[max_weight_index] > 1e3 * remaining_weight
        )
        if is_fully_excluded and is_dominant:
            # Subtracting its weight from the total would lose the others to rounding.
            clipped_measure = self.replace(weights=np.minimum(self.weights, remaining_weight))
            values[max_weight_index] = clipped_measure.compute_training_dtm(
                masses, q, workers, np.array([max_weight_index])
            )[0]
        return values

    @cached_property
    def _exact_matcher(self) -> ExactMatcher:
        return ExactMatcher(self.coordinates)

    @cached_property
    def _tolerance_matcher(self) -> ToleranceMatcher:
        assert self.index is not None
        return ToleranceMatcher(self.index)

    def match_points(self, X: Matrix, training_dtm: Array, queries: Matrix | None = None) -> Array:
        """Return the index of the point that each row of `X` coincides with, or -1.

        The tolerance is relative to `training_dtm`, the leave-one-out DTM of the points.
        """
        queries = self.transform(X) if queries is None else queries
        matches = self._exact_matcher(queries)
        unmatched = np.flatnonzero(matches < 0)
        if len(unmatched) and self.select_index(queries) is not None:
            rtol = get_rounding_rtol(X, precomputed=False)
            matches[unmatched] = self._tolerance_matcher(
                queries[unmatched],
                lambda point_indices: self.space.to_norm(training_dtm[point_indices]),
                rtol,
            )
        return matches

    def compute_leave_one_out_dtm(
        self, X: Matrix, training_dtm: Array, masses: Array, q: float, workers: Workers = SERIAL
    ) -> Array:
        """Return the leave-one-out DTM of `X`, given its values `training_dtm` at the points."""
        queries = self.transform(X)
        min_mass_dtm = training_dtm[:, masses.argmin()]
        radii = None
        if self.space.norm is None:
            radii = get_rounding_rtol(X, precomputed=False) * min_mass_dtm
        matches = self.match_points(X, min_mass_dtm, queries)
        values = training_dtm[matches]
        unmatched = np.flatnonzero(matches < 0)
        if len(unmatched):
            queries = queries if len(unmatched) == len(matches) else queries[unmatched]
            values[unmatched] = self._search_unique_queries(queries, masses, q, workers, radii)
        return values

    def kneighbors(self, X: Matrix, k: int = 1, workers: Workers = SERIAL) -> tuple[Array, Array]:
        """Return the distances and indices of the `k` nearest points with positive weight.

        Both have shape (n_queries, k).
        """
        queries = self.coordinates if X is self.points else self.transform(X)
        index = self.select_index(queries)
        if index is not None:
            norms, indices = index.kneighbors(queries, k, workers)
            return self.space.from_norm(norms), indices
        positive_indices = np.flatnonzero(self.weights)
        weights = NormalizedWeights.from_weights(self.weights[positive_indices])
        search = MetricSearch(self.distances, MassSpec(weights, np.ones(1), 1), compiled=False)
        distances, indices = search.kneighbors(queries, k)
        return distances, positive_indices[indices]

    def find_nearest_point(self, X: Matrix, workers: Workers = SERIAL) -> Array:
        """Return the index of each row's nearest point. An equal point wins under any metric."""
        nearest = self._exact_matcher(self.transform(X))
        unmatched = np.flatnonzero(nearest < 0)
        if len(unmatched):
            nearest[unmatched] = self.kneighbors(X[unmatched], 1, workers)[1][:, 0]
        return nearest


@serializable
class PrecomputedMeasure(EmpiricalMeasure):
    """A measure known by distances alone, so `points` is None.

    A query is a row of distances to the training samples, dense or in a sparse neighbor graph. Each
    sample is a point, even if it has zero weight or duplicates. `matrix`, the distances between
    the training samples, is held only during `fit`.
    """

    def __init__(
        self,
        weights: Array,
        space: MetricSpace | None = None,
        excluded_weights: Array | None = None,
        matrix: Matrix | None = None,
    ) -> None:
        super().__init__(None, weights, space or MetricSpace("precomputed"), excluded_weights)
        self.matrix = matrix

    @override
    def restrict(
        self, point_indices: Array, weights: Array, excluded_weights: Array | None = None
    ) -> Subsample:
        """Keep the other points with zero weight, since queries have a column for each."""
        n_points = len(self.weights)
        other = self.replace(weights=np.bincount(point_indices, weights, n_points))
        if excluded_weights is not None:
            other.excluded_weights = self.excluded_weights.copy()
            other.excluded_weights[point_indices] = excluded_weights
        return other, np.arange(n_points)

    @override
    def detach(self, X: Matrix) -> PrecomputedMeasure:
        return PrecomputedMeasure(self.weights, self.space, self.excluded_weights)

    @override
    def sort_points(self) -> PrecomputedMeasure:
        return self

    @property
    @override
    def rows(self) -> Matrix:
        return self.matrix

    @cached_property
    @override
    def order(self) -> Array:
        return np.arange(len(self.weights))

    @cached_property
    @override
    def geometric_order(self) -> Array:
        return self.order

    @cached_property
    @override
    def duplicate_weights(self) -> Array:
        return compute_duplicate_weights(self.matrix, self.weights)

    @override
    def transform(self, X: Matrix) -> Matrix:
        return X

    @cached_property
    @override
    def distances(self) -> MatrixColumns:
        return MatrixColumns(np.flatnonzero(self.weights))

    @override
    def _estimate_costs(self, spec: MassSpec, queries: Matrix) -> dict[str, float]:
        if sparse.issparse(queries):
            return {"graph": 50 * queries.nnz}
        return estimate_brute_force_costs(spec, queries.shape[0], 2)

    @override
    def compute_dtm(self, X: Matrix, masses: Array, q: float, workers: Workers = SERIAL) -> Array:
        return self._search_dtm(X, masses, q, workers)

    @override
    def match_points(self, X: Matrix, training_dtm: Array, queries: Matrix | None = None) -> Array:
        distances, nearest = self.kneighbors(X)
        radii = get_rounding_rtol(X, precomputed=True) * training_dtm[nearest]
        return np.where(distances <= radii, nearest, -1)[:, 0]

    @override
    def compute_leave_one_out_dtm(
        self, X: Matrix, training_dtm: Array, masses: Array, q: float, workers: Workers = SERIAL
    ) -> Array:
        radii = get_rounding_rtol(X, precomputed=True) * training_dtm[:, masses.argmin()]
        return self._search_dtm(X, masses, q, workers, radii=radii)

    @override
    def kneighbors(self, X: Matrix, k: int = 1, workers: Workers = SERIAL) -> tuple[Array, Array]:
        if not sparse.issparse(X):
            return super().kneighbors(X, k, workers)
        positive_indices = np.flatnonzero(self.weights)
        distances, indices = convert_graph_to_kneighbors(X[:, positive_indices], min_width=k)
        return distances[:, :k], positive_indices[indices[:, :k]]

    @override
    def find_nearest_point(self, X: Matrix, workers: Workers = SERIAL) -> Array:
        return self.kneighbors(X, 1, workers)[1][:, 0]
