"""Approximate k-nearest neighbors with exact re-checks, for large data sets.

A search within one inverted list can only overestimate a point's *mean k-NN distance*, the mean
distance to its first few neighbors. The error is small for most points, and large for a small
cluster whose points are scattered over several lists. It is corrected as follows:

1. The points are ranked by decreasing mean k-NN distance, and split into rank buckets that double
   in size.
2. The first bucket, and a pilot sample of each other one, are searched exactly. A point is
   *inaccurate* if its mean k-NN distance falls by far more than that of an inlier.
3. In a bucket with a high error rate the sample grows, until the rate is acceptable or the whole
   bucket is searched. The top-ranked unchecked points are then searched in the same way.
4. So are the exact neighbors of an inaccurate point, if their distances appear equally
   overestimated. That corrects its cluster.
5. The remaining distances are multiplied by the median ratio of exact to approximate distance among
   inliers. A single factor preserves their dispersion, from which thresholds are computed.

A query is searched exactly if its mean k-NN distance exceeds that of every unchecked point, and is
rescaled by the same factor otherwise. So its result does not depend on the other queries.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from skdtm._measure.ivf_index import EMPTY_IVF_INDEX, IVFIndex
from skdtm._measure.kneighbors import (
    compute_dtm_from_kneighbors,
    count_sufficient_neighbors,
    find_training_kneighbors,
)
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array, Matrix, argsort_stably
from skdtm._utils.parallel import Workers
from skdtm._utils.serialization import serializable

# `bench_approximate_search` and `bench_scorer_scaling` measure the accuracy and time that these
# constants give.
_MEAN_DISTANCE_NEIGHBORS = 6
_MIN_BUCKET_SIZE = 128
_LARGE_N_POINTS = 160_000  # number of points from which the first bucket has the minimum size
_PILOT_SIZE = 32
_MIN_RATIO_BOUNDS = 0.75, 0.95  # bounds on `_ExactRefinement.min_ratio`
# Maximum fraction of inaccurate points in a bucket. It reaches 0.1 where low-dimensional clusters
# span several inverted lists.
_MAX_ERROR_RATE = 0.2


def _compute_mean_knn_distance(distances: Array) -> Array:
    return distances[:, :_MEAN_DISTANCE_NEIGHBORS].mean(axis=1)


def _compute_first_bucket_size(n_points: int) -> int:
    """Return the number of top-ranked points, out of `n_points`, that are always searched exactly.

    In data without outliers, noise decides the top of the ranking, so all of it is searched while
    that is cheap.
    """
    size_within_budget = int(_MIN_BUCKET_SIZE * (_LARGE_N_POINTS / n_points) ** 2)
    return max(_MIN_BUCKET_SIZE, min(size_within_budget, n_points // 8))


def _select_strided(bucket: Array, n_rows: int) -> Array:
    """Return at least `n_rows` evenly spaced entries of `bucket`, or all if it has fewer."""
    return bucket[:: max(1, len(bucket) // n_rows)]


class _ExactNeighbors(NamedTuple):
    rows: Array
    distances: Array
    indices: Array

    @classmethod
    def concatenate(cls, parts: list[_ExactNeighbors]) -> _ExactNeighbors:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class _ExactRefinement:
    """Selects points by their approximate mean k-NN distances, and searches them exactly."""

    def __init__(
        self, measure: EmpiricalMeasure, k: int, approximate_means: Array, workers: Workers
    ):
        self.measure = measure
        self.k = k
        self.workers = workers
        self.approximate_means = approximate_means
        self.exact_means = np.full(len(approximate_means), np.nan)
        self.searches: list[_ExactNeighbors] = []
        # A point is inaccurate if its ratio of exact to approximate mean distance is below this.
        self.min_ratio = 0.0

    def select_unchecked(self, rows: Array) -> Array:
        return rows[np.isnan(self.exact_means[rows])]

    def is_inaccurate(self, rows: Array) -> Array:
        return self.exact_means[rows] < self.min_ratio * self.approximate_means[rows]

    def search_exactly(self, rows: Array) -> None:
        if len(rows) == 0:
            return
        distances, indices = find_training_kneighbors(self.measure, self.k, self.workers, rows)
        self.exact_means[rows] = _compute_mean_knn_distance(distances)
        self.searches.append(_ExactNeighbors(rows, distances, indices))

    def find_inaccurate_neighbors(self, search: _ExactNeighbors) -> Array:
        """Return the unchecked neighbors of inaccurate rows that appear equally overestimated."""
        is_inaccurate = self.is_inaccurate(search.rows)
        rows = search.rows[is_inaccurate]
        neighbors = search.indices[is_inaccurate]
        is_overestimated = (
            self.exact_means[rows, None] < self.min_ratio * self.approximate_means[neighbors]
        )
        return self.select_unchecked(np.unique(neighbors[is_overestimated]))

    def _refine_buckets(self, buckets: list[Array]) -> None:
        """Search a growing sample of each bucket while its error rate exceeds the maximum."""
        n_rows = _PILOT_SIZE
        while buckets := [bucket for bucket in buckets if self._needs_more_rows(bucket, n_rows)]:
            n_rows *= 8
            samples = [_select_strided(bucket, n_rows) for bucket in buckets]
            self.search_exactly(self.select_unchecked(np.concatenate(samples)))

    def _needs_more_rows(self, bucket: Array, n_rows: int) -> bool:
        error_rate = self.is_inaccurate(_select_strided(bucket, n_rows)).mean()
        return bool(error_rate > _MAX_ERROR_RATE) and n_rows < len(bucket)

    def _refine_top_ranked(self, ranking: Array) -> None:
        """Search the first unchecked rows of `ranking` while their error rate is too high."""
        n_rows = 2 * _PILOT_SIZE
        while len(rows := self.select_unchecked(ranking)[:n_rows]):
            self.search_exactly(rows)
            if self.is_inaccurate(rows).mean() <= _MAX_ERROR_RATE:
                return
            n_rows *= 2

    def refine_neighbors(self) -> float:
        """Run steps 1 to 4. Return the inliers' median ratio of exact to approximate distance."""
        ranking = argsort_stably(-self.approximate_means)
        boundaries = _compute_first_bucket_size(len(ranking)) * 2 ** np.arange(32)
        buckets = np.split(ranking, boundaries[boundaries < len(ranking) / 2])
        pilot_samples = [_select_strided(bucket, _PILOT_SIZE) for bucket in buckets[1:]]
        self.search_exactly(np.concatenate([buckets[0], *pilot_samples]))

        inliers = _select_strided(buckets[-1], _PILOT_SIZE)
        inliers = inliers[self.approximate_means[inliers] > 0]
        correction_factor = 1.0
        if len(inliers):
            correction_factor = float(
                np.median(self.exact_means[inliers] / self.approximate_means[inliers])
            )
        # Where distances concentrate, as in high dimension, a smaller error makes a point look
        # anomalous.
        median, upper_octile = self.approximate_means[
            ranking[[len(ranking) // 2, len(ranking) // 8]]
        ]
        concentration = (median / upper_octile) ** 2 if upper_octile > 0 else 0
        self.min_ratio = correction_factor * np.clip(concentration, *_MIN_RATIO_BOUNDS)

        self._refine_buckets(buckets)
        self._refine_top_ranked(ranking)
        n_followed = 0
        while new_searches := self.searches[n_followed:]:
            n_followed = len(self.searches)
            search = _ExactNeighbors.concatenate(new_searches)
            self.search_exactly(self.find_inaccurate_neighbors(search))
        return correction_factor


@serializable
class NeighborSearch(NamedTuple):
    """The fitted k-NN search of a measure, exact or approximate."""

    ivf_index: IVFIndex
    correction_factor: float  # ratio of exact to approximate mean k-NN distance, for an inlier
    max_unchecked_distance: float  # maximum approximate mean k-NN distance of an unchecked point
    n_mean_neighbors: int = _MEAN_DISTANCE_NEIGHBORS  # in that mean

    @classmethod
    def _refine(
        cls, measure: EmpiricalMeasure, ivf_index: IVFIndex, k: int, means: Array, workers: Workers
    ) -> tuple[NeighborSearch, _ExactNeighbors]:
        """Return the search and the exact results, given the approximate mean k-NN distances."""
        refinement = _ExactRefinement(measure, k, means, workers)
        correction_factor = refinement.refine_neighbors()
        max_unchecked_distance = means.max(where=np.isnan(refinement.exact_means), initial=0)
        search = cls(ivf_index, correction_factor, float(max_unchecked_distance))
        return search, _ExactNeighbors.concatenate(refinement.searches)

    @classmethod
    def fit(
        cls, measure: EmpiricalMeasure, k: int, exact: bool, workers: Workers
    ) -> tuple[NeighborSearch, Array, Array]:
        """Return the search, and the distances and indices as in `find_training_kneighbors`."""
        ivf_index = EMPTY_IVF_INDEX if exact else IVFIndex.build(measure, k, workers)
        distances, indices = ivf_index.kneighbors(measure, None, k, workers)
        if ivf_index is EMPTY_IVF_INDEX:
            return EXACT_SEARCH, distances, indices

        means = _compute_mean_knn_distance(distances)
        search, checked = cls._refine(measure, ivf_index, k, means, workers)
        distances *= search.correction_factor
        distances[checked.rows] = checked.distances
        indices[checked.rows] = checked.indices
        return search, distances, indices

    @classmethod
    def fit_dtm(
        cls, measure: EmpiricalMeasure, k: int, masses: Array, q: float, workers: Workers
    ) -> tuple[NeighborSearch, Array]:
        """Return the search of `fit`, and the leave-one-out DTM from its neighbors.

        Only the neighbors that `masses` need are listed, and they are freed before an exact index
        is built. That lowers the peak memory.
        """
        compute_dtm = partial(
            compute_dtm_from_kneighbors, measure, masses=masses, q=q, leave_one_out=True
        )
        ivf_index = IVFIndex.build(measure, k, workers)
        n_listed = count_sufficient_neighbors(measure, masses[-1], k)
        distances, indices = ivf_index.kneighbors(measure, None, n_listed, workers)
        dtm = compute_dtm(distances, indices)
        if ivf_index is EMPTY_IVF_INDEX:
            return EXACT_SEARCH, dtm

        means = _compute_mean_knn_distance(distances)
        del distances, indices
        search, checked = cls._refine(measure, ivf_index, k, means, workers)
        dtm *= search.correction_factor
        dtm[checked.rows] = compute_dtm(
            checked.distances, checked.indices, point_indices=checked.rows
        )
        return search, dtm

    def reindex_points(self, new_indices: Array) -> NeighborSearch:
        """Return the search for a measure in which point `i` has the index `new_indices[i]`."""
        return self._replace(ivf_index=self.ivf_index.reindex_points(new_indices))

    @property
    def is_exact(self) -> bool:
        return len(self.ivf_index.centroids) == 0

    def kneighbors(
        self, measure: EmpiricalMeasure, X: Matrix, k: int, workers: Workers
    ) -> tuple[Array, Array]:
        """Return the `k` nearest points to each row of `X`, as `EmpiricalMeasure.kneighbors`."""
        distances, indices = self.ivf_index.kneighbors(measure, X, k, workers)
        if self.is_exact:
            return distances, indices
        mean_distances = distances[:, : self.n_mean_neighbors].mean(axis=1)
        distances *= self.correction_factor
        anomalous = np.flatnonzero(mean_distances > self.max_unchecked_distance)
        if len(anomalous):
            distances[anomalous], indices[anomalous] = measure.kneighbors(X[anomalous], k, workers)
        return distances, indices


EXACT_SEARCH = NeighborSearch(EMPTY_IVF_INDEX, 1.0, np.inf)
