"""The DTM from queries to each class, excluding the training samples that they coincide with.

Each class is a submeasure of one measure, and a query accumulates the same weight from each. A
class with less weight contributes all of it. Hubs (see `_hubs`) may be excluded for every query.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from skdtm._measure.measure import EmpiricalMeasure, Subsample
from skdtm._measure.row_matching import get_rounding_rtol
from skdtm._search.incremental import query_until_covered
from skdtm._search.reduction import MASS_RTOL, MassSpec, NormalizedWeights, reduce_sorted_neighbors
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks, to_dense
from skdtm._utils.parallel import Workers
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import compute_weighted_quantile

# A feature with at most this many values is discrete, even if no two points have the same value.
_MAX_DISCRETE_VALUES = 16
_MIN_EXPECTED_FRACTION = 1e-6
# Equal samples above this fraction of the total weight are not copies of one mislabeled sample.
MAX_COPY_FRACTION = 0.1


class ClassDistances(NamedTuple):
    values: Array  # (n_masses, n_queries, n_classes); zero if a class has no available weight
    available_weights: Array  # (n_queries, n_classes): class weight minus excluded weight
    matched_weights: Array  # (n_queries, n_classes): the weight that coincides with the query


def has_mixed_labels(matched_weights: Array) -> Array:
    """Return whether each query coincides with samples of several classes."""
    return np.count_nonzero(matched_weights, axis=1) > 1


def _compute_max_finite_distances(matrix: Matrix) -> Array:
    """Return each row's largest finite distance, a lower bound on those that `matrix` omits."""
    if sparse.issparse(matrix):
        finite = matrix.copy()
        finite.data[np.isinf(finite.data)] = 0
        return finite.max(axis=1).toarray().ravel()
    blocks = (matrix[rows] for rows in generate_row_chunks(*matrix.shape))
    return np.concatenate([block.max(axis=1, where=block < np.inf, initial=0) for block in blocks])


def _compute_power_means(distances: Array, weights: Array, masses: Array, q: float) -> Array:
    """Return the power means of the sorted `distances`, of shape (n_queries, n_masses)."""
    totals = weights.sum(axis=1, keepdims=True)
    targets = np.minimum(masses, totals) * (1 - MASS_RTOL)
    spec = MassSpec(NormalizedWeights.from_weights(np.ones(1)), masses, q)
    normalized_power_sum, radius = reduce_sorted_neighbors(distances, weights, targets, spec)
    means = np.divide(normalized_power_sum, targets, out=np.zeros(targets.shape), where=targets > 0)
    return np.where(targets > 0, radius * means ** (1 / q), 0)


@serializable
@dataclass(frozen=True)
class ClassMeasures:
    """The classes of `measure`: `class_indices[i]` has `weights[i]` on `point_indices[i]`."""

    measure: EmpiricalMeasure
    class_indices: Array
    point_indices: Array
    weights: Array
    spacing: float  # from `estimate_sparse_spacing`
    noise_rtol: float  # from `compute_noise_rtol`
    hub_indices: Array  # points that queries can match, but that supply no weight as neighbors

    @cached_property
    def class_weights(self) -> Matrix:
        """Each class's weight on each point, as a sparse array of shape (n_classes, n_points)."""
        shape = self.class_indices.max() + 1, len(self.measure.weights)
        return sparse.csr_array((self.weights, (self.class_indices, self.point_indices)), shape)

    @cached_property
    def class_measures(self) -> list[Subsample]:
        matrix = self.class_weights
        entries = map(slice, matrix.indptr[:-1], matrix.indptr[1:], strict=True)
        return [self.measure.restrict(matrix.indices[row], matrix.data[row]) for row in entries]

    def _get_distinct_point_weights(self) -> tuple[Array, Array]:
        """Return the weight of each point with its duplicates, and its share of that weight."""
        has_weight = self.measure.weights > 0
        duplicate_weights = self.measure.duplicate_weights[has_weight]
        return duplicate_weights, self.measure.weights[has_weight] / duplicate_weights

    def count_distinct_points(self) -> float:
        return float(self._get_distinct_point_weights()[1].sum())

    def compute_median_point_weight(self) -> float:
        """Return the median weight of the distinct points, which a matrix does not merge."""
        return float(compute_weighted_quantile(*self._get_distinct_point_weights(), 0.5))

    def find_equal_points(self, X: Matrix) -> Array:
        """Return the index of the point equal to each row of `X`, or -1."""
        return self.measure.match_points(X, np.zeros(len(self.measure.weights)))

    def count_labels(self, point_indices: Array, labels: Array | None) -> Array:
        """Return each class's weight on `point_indices`, with zeros for the index -1.

        If `labels` is given, one observation of each row's label is subtracted.
        """
        counts = to_dense(self.class_weights[:, point_indices].T) * (point_indices >= 0)[:, None]
        if labels is not None:
            rows = np.arange(len(point_indices))
            counts[rows, labels] = (counts[rows, labels] - 1).clip(0)
        return counts

    def _compute_match_radii(self, X: Matrix, workers: Workers) -> Array:
        """Return the distance within which a point is a row of `X` or a near duplicate of it."""
        measure = self.measure
        space = self.measure.space
        if measure.points is None:
            return np.full(X.shape[0], get_rounding_rtol(X, precomputed=True) * self.spacing)
        distances, _ = measure.kneighbors(X, min(2, len(measure.weights)), workers)
        rtol = max(get_rounding_rtol(X, precomputed=False), self.noise_rtol)
        second_neighbor_norms = np.minimum(space.to_norm(distances[:, -1]), self.spacing)
        radii = space.from_norm(rtol * second_neighbor_norms)
        # Under some metrics the distance from a sample to itself is positive.
        is_training_point = self.find_equal_points(X) >= 0
        return np.where(is_training_point, np.maximum(radii, distances[:, 0] * (1 + 1e-9)), radii)

    def compute_distances(
        self, X: Matrix, masses: Array, q: float, workers: Workers
    ) -> ClassDistances:
        """Compute the DTM from `X` to each class. `masses` are absolute weights, ascending."""
        radii = self._compute_match_radii(X, workers)
        fill_distances = np.full(X.shape[0], np.inf)
        if self.measure.points is None:
            fill_distances = _compute_max_finite_distances(X)
        search = _ClassSearch(X, radii, fill_distances, masses, q, workers)

        values = np.empty((len(masses), X.shape[0], len(self.class_measures)))
        available_weights = np.empty((X.shape[0], len(self.class_measures)))
        matched_weights = np.empty(available_weights.shape)
        with workers.track_progress("Classes", len(self.class_measures)) as advance:
            for class_index, (class_measure, point_indices) in enumerate(self.class_measures):
                is_hub = np.isin(point_indices, self.hub_indices)
                means, available_weights[:, class_index], matched_weights[:, class_index] = (
                    search.compute_class_dtm(class_measure, is_hub)
                )
                values[:, :, class_index] = means.T
                advance()
        return ClassDistances(values, available_weights, matched_weights)


@dataclass(frozen=True)
class _ClassSearch:
    X: Matrix
    radii: Array
    fill_distances: Array
    masses: Array
    q: float
    workers: Workers

    def _find_neighbors(
        self, class_measure: EmpiricalMeasure, is_hub: Array, rows: Array, k: int
    ) -> tuple[tuple[Array, Array, Array, Array], Array]:
        """Return the neighbors' distances and remaining weights, and each row's matched weight.

        That is given with and without the hubs. Also return whether the neighbors of each row cover
        the largest mass.
        """
        queries = self.X if len(rows) == self.X.shape[0] else self.X[rows]
        distances, indices = class_measure.kneighbors(queries, k, Workers(self.workers.n_jobs))
        is_match = distances <= self.radii[rows, None]
        weights = np.where(distances < np.inf, class_measure.weights[indices], self.masses[-1])
        matched_weights = np.vecdot(weights, is_match)
        weights *= ~is_hub[indices] | (distances == np.inf)
        excluded_weights = np.vecdot(weights, is_match)
        weights *= ~is_match
        distances = np.minimum(distances, self.fill_distances[rows, None])
        is_covered = weights.sum(axis=1) >= self.masses[-1] * (1 - MASS_RTOL)
        return (distances, weights, matched_weights, excluded_weights), is_covered

    def compute_class_dtm(
        self, class_measure: EmpiricalMeasure, is_hub: Array
    ) -> tuple[Array, Array, Array]:
        """Return the fields of `ClassDistances` for `class_measure`."""
        n_queries = self.X.shape[0]
        n_points = int(np.count_nonzero(class_measure.weights))
        total_weight = class_measure.weights[~is_hub].sum()
        values = np.empty((n_queries, len(self.masses)))
        available_weights = np.empty(n_queries)
        matched_weights = np.empty(n_queries)
        n_hubs = int(np.count_nonzero(class_measure.weights[is_hub]))
        mass_fraction = self.masses[-1] / (total_weight or self.masses[-1])
        initial_k = math.ceil(mass_fraction * (n_points - n_hubs)) + n_hubs + 1
        for rows, (distances, weights, matched, excluded_weights), _ in query_until_covered(
            partial(self._find_neighbors, class_measure, is_hub), n_queries, initial_k, n_points
        ):
            values[rows] = _compute_power_means(distances, weights, self.masses, self.q)
            # Subtracting a large excluded weight can lose the remainder to rounding.
            neighbor_weight = weights.sum(axis=1)
            remaining_weight = np.maximum(total_weight - excluded_weights, neighbor_weight)
            available_weights[rows] = remaining_weight * (neighbor_weight > 0)
            matched_weights[rows] = matched
        return values, available_weights, matched_weights


def _compute_value_frequencies(points: Matrix, column: int, normalized_weights: Array) -> Array:
    """Return the weighted frequency of each unique value in `points[:, column]`."""
    if not sparse.issparse(points):
        return np.bincount(np.unique(points[:, column], return_inverse=True)[1], normalized_weights)
    entries = slice(points.indptr[column], points.indptr[column + 1])
    _, inverse = np.unique(points.data[entries], return_inverse=True)
    frequencies = np.bincount(inverse, normalized_weights[points.indices[entries]])
    return np.append(frequencies, 1 - frequencies.sum())


def estimate_expected_duplicate_fraction(measure: EmpiricalMeasure) -> float:
    """Estimate the fraction of duplicate pairs that independent features would produce.

    Equal samples are either repeats of one observation, or independent observations that coincide.
    Repeats are no evidence for a label. But with a few categorical features, nearly all the
    evidence on a sample comes from the samples equal to it. The features distinguish the two cases:
    independent samples agree in all of them with about the product of the per-feature
    probabilities.
    """
    total_weight = measure.weights.sum()
    if measure.points is None or len(measure.weights) == 1 or measure.weights.max() <= 1:
        return 0.0
    normalized_weights = measure.weights / total_weight
    same_point_probability = normalized_weights @ normalized_weights
    duplicate_probability = normalized_weights @ (measure.weights - 1).clip(0) / total_weight
    points = measure.points.tocsc() if sparse.issparse(measure.points) else measure.points

    expected_fraction = 1 / duplicate_probability
    for column in range(points.shape[1]):
        frequencies = _compute_value_frequencies(points, column, normalized_weights)
        agreement_probability = frequencies @ frequencies
        if len(frequencies) > _MAX_DISCRETE_VALUES:  # then estimate it from distinct points only
            agreement_probability = (agreement_probability - same_point_probability) / max(
                1 - same_point_probability, 1e-12
            )
        expected_fraction *= agreement_probability
        if expected_fraction < _MIN_EXPECTED_FRACTION:
            return 0.0
    return min(expected_fraction, 1.0)
