"""The k-PDTM of Brécheteau and Levrard (2020): the DTM compressed to K points.

A *component* is a submeasure of mass m. With mean b and variance v, its mean squared distance from
x is |x - b|^2 + v. The squared DTM is the minimum of this over all components, so K components
bound it from above. Each is the mass nearest to a center c, which is the optimal component for
samples whose mean is c. An iteration of Lloyd's algorithm assigns each sample to its nearest
component and moves each center to the mean of its samples. Neither step increases the mean of the
bound.

A component is stored as the point (b, sqrt v), whose distance from (x, 0) is the power distance.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.cluster import kmeans_plusplus

from skdtm._measure.barycenters import compute_mean_offsets
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array, Matrix, compute_max_abs, compute_power_of_two_scale, to_dense
from skdtm._utils.deduplication import compute_canonical_order
from skdtm._utils.parallel import SERIAL, Workers, limit_blas_threads
from skdtm._utils.stats import compute_weighted_quantile, draw_canonical_sample

# The iterations run on a subsample with this many samples per center, and per mass m. More samples
# cost proportional time, and barely reduce the error against the DTM. See `bench_kpdtm_error`.
_SAMPLES_PER_COMPONENT = 40
_MIN_SAMPLE_SIZE = 5000
# The initial components are selected among this many candidates per center.
_CANDIDATES_PER_COMPONENT = 4
_MIN_CANDIDATES = 500
# Squared distances, accurate to 1e-10, still rank the components from this many times their extent.
_MAX_DISTANCE_RATIO = 1e6


class KPDTMResult(NamedTuple):
    components: Array
    n_iter: int
    converged: bool


def _compute_moments(
    measure: EmpiricalMeasure, centers: Array, m: float, workers: Workers
) -> Array:
    dtm = measure.compute_dtm(centers, np.array([m]), 2, workers)[:, 0]
    offsets = compute_mean_offsets(measure, centers, m, None, workers)
    offset_norms = np.hypot.reduce(offsets, axis=1, initial=0)
    standard_deviations = np.sqrt((dtm - offset_norms).clip(0)) * np.sqrt(dtm + offset_norms)
    return np.column_stack([centers - offsets, standard_deviations])


def compute_components(
    measure: EmpiricalMeasure, centers: Array, m: float, workers: Workers
) -> Array:
    """Return the mean and standard deviation of the mass `m` nearest to each of `centers`."""
    components = _compute_moments(measure, centers, m, workers)
    # Far from the center the variance is lost to cancellation, so recompute it from the mean.
    needs_recompute = 100 * components[:, -1] < np.abs(components[:, :-1] - centers).max(axis=1)
    if needs_recompute.any():
        components[needs_recompute] = _compute_moments(
            measure, components[needs_recompute, :-1], m, workers
        )
    return components


def find_nearest_components(components: Array, X: Matrix, workers: Workers) -> tuple[Array, Array]:
    """Return each row's minimum power distance, and the index of the component that attains it."""
    zeros = np.zeros((X.shape[0], 1))
    lifted = sparse.hstack([X, zeros], "csr") if sparse.issparse(X) else np.hstack([X, zeros])
    distances, labels = EmpiricalMeasure(components, np.ones(len(components))).kneighbors(
        lifted, 1, workers
    )
    return distances[:, 0], labels[:, 0]


def trim_weights(distances: Array, weights: Array, trim: float) -> Array:
    """Return `weights` with the fraction `trim` of their sum removed at the largest `distances`."""
    if trim == 0:
        return weights
    order = np.argsort(distances, kind="stable")
    kept_weights = np.empty(len(weights))
    preceding_weights = np.cumsum(weights[order]) - weights[order]
    kept_weights[order] = ((1 - trim) * weights.sum() - preceding_weights).clip(0, weights[order])
    return kept_weights


def _subsample_measure(
    measure: EmpiricalMeasure, size: float, random_state: np.random.RandomState
) -> EmpiricalMeasure:
    """Return a subsample of at most `size` points, invariant to the order of those of `measure`."""
    points: Matrix = measure.points
    if len(measure.weights) <= size:
        order = compute_canonical_order(points, np.arange(points.shape[0]))
        return EmpiricalMeasure(
            points[order], measure.weights[order] / measure.weights[order].sum()
        )
    sampled_indices = draw_canonical_sample(
        points, measure.weights, int(size), random_state.random_sample()
    )
    starts = np.flatnonzero(np.diff(sampled_indices, prepend=-1))
    return EmpiricalMeasure(
        points[sampled_indices[starts]],
        np.diff(starts, append=len(sampled_indices)) / len(sampled_indices),
    )


class _CandidateComponents:
    """Components at untrimmed samples, used to initialize and to relocate empty clusters."""

    def __init__(self, measure: EmpiricalMeasure, components: Array, trim: float) -> None:
        points = to_dense(measure.points)
        dtm = np.hypot.reduce(
            np.column_stack([points - components[:, :-1], components[:, -1]]), axis=1
        )
        weights = trim_weights(dtm, measure.weights, trim)
        is_kept = weights > 0
        self.points = points[is_kept]
        self.components = components[is_kept]
        self.dtm = dtm[is_kept]
        self.weights = weights[is_kept]

    def select_kmeans_plusplus(
        self, n_components: int, random_state: np.random.RandomState
    ) -> Array:
        means = self.components[:, :-1] - np.median(self.components[:, :-1], axis=0)
        means /= compute_power_of_two_scale(compute_max_abs(means))
        size = min(n_components, len(means))
        selected = kmeans_plusplus(
            means, size, sample_weight=self.weights, random_state=random_state
        )[1]
        return np.resize(selected, n_components)

    def find_relocation_points(self, components: Array, max_points: int) -> Array:
        """Return up to `max_points` points at which the bound most exceeds the DTM."""
        excess = find_nearest_components(components, self.points, SERIAL)[0] - self.dtm * (1 + 1e-6)
        top_indices = np.argsort(-excess * self.weights, kind="stable")[:max_points]
        return self.points[top_indices[excess[top_indices] > 0]]


def _compute_cluster_means(
    points: Matrix, weights: Array, labels: Array, centers: Array
) -> tuple[Array, Array]:
    """Return each cluster's mean, and the indices of the empty ones, which keep their centers."""
    cluster_weights = np.bincount(labels, weights, len(centers))
    rows = np.flatnonzero(weights)
    entries = weights[rows] / cluster_weights[labels[rows]], (labels[rows], rows)
    means = to_dense(sparse.csr_array(entries, shape=(len(centers), len(labels))) @ points)
    empty_clusters = np.flatnonzero(cluster_weights == 0)
    means[empty_clusters] = centers[empty_clusters]
    return means, empty_clusters


def fit_components(
    measure: EmpiricalMeasure,
    n_components: int,
    m: float,
    trim: float,
    *,
    max_iter: int,
    tol: float,
    random_state: np.random.RandomState,
    workers: Workers,
    advance: Callable[[], object],
) -> KPDTMResult:
    """Fit the centers on a subsample, then compute their components from the whole `measure`."""
    sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLES_PER_COMPONENT * max(n_components, 1 / m))
    sample = _subsample_measure(measure, sample_size, random_state)

    # Initialize by k-means++ on the components of a subsample.
    n_candidates = max(_MIN_CANDIDATES, _CANDIDATES_PER_COMPONENT * n_components)
    candidate_measure = _subsample_measure(sample, n_candidates, random_state)
    candidates = _CandidateComponents(
        candidate_measure,
        compute_components(sample, to_dense(candidate_measure.points), m, workers),
        trim,
    )
    with limit_blas_threads():
        selected = candidates.select_kmeans_plusplus(n_components, random_state)
    centers = candidates.points[selected]
    components = candidates.components[selected]

    n_iter = 0
    converged = False
    seen_partitions = set()
    while n_iter < max_iter and not converged:
        # Assign each sample to its nearest component.
        distances, labels = find_nearest_components(components, sample.points, workers)
        extent = max(np.ptp(components, axis=0).max(), components[:, -1].max())
        # Ignore samples too distant to rank the components, which would displace a different center
        # at each iteration.
        weights = trim_weights(distances, sample.weights, trim) * (
            distances / _MAX_DISTANCE_RATIO <= extent
        )

        # Move each center to the mean of its samples, or relocate it if its cluster is empty.
        centers, empty_clusters = _compute_cluster_means(sample.points, weights, labels, centers)
        if len(empty_clusters):
            new_centers = candidates.find_relocation_points(components, len(empty_clusters))
            centers[empty_clusters[: len(new_centers)]] = new_centers
        previous_components = components
        components = compute_components(sample, centers, m, workers)

        shifts = np.hypot.reduce(components - previous_components, axis=1)
        median_distance = compute_weighted_quantile(distances, sample.weights, 0.5)
        # Rounding can make tied samples cycle between clusters indefinitely.
        partition_hash = hash((labels.tobytes(), weights.tobytes()))
        converged = shifts.mean() <= tol * median_distance or partition_hash in seen_partitions
        seen_partitions.add(partition_hash)
        n_iter += 1
        advance()
    return KPDTMResult(compute_components(measure, centers, m, workers), n_iter, converged)
