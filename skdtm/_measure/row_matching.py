"""When two rows are the same sample, and the matching of queries to the points of a measure.

Two rows are the same if their distance is at most a tolerance times the local spacing of the
samples, such as a DTM, so that the decision is scale-invariant. There are two tolerances.

- Rounding, from `get_rounding_rtol`: `PCA.fit_transform(X)` and `PCA.transform(X)` differ in the
  last digits. It depends only on the number format. A query that matches a point within it has that
  point's weight excluded, and gets the leave-one-out DTM that `fit` computed.
- Noise, from `compute_noise_rtol`: embeddings of one text from two batches differ by more, and so
  do the two outputs of a randomized PCA. Such rows are *near duplicates*. An independent sample
  falls within a fraction r of the spacing with a probability of about r^dimension, so the tolerance
  is the r that makes this improbable, up to a limit. `fit` stores it.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from skdtm._search.index import NeighborIndex
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_bounding_box,
    generate_row_chunks,
    get_stored_values,
    to_dense,
)
from skdtm._utils.deduplication import build_hash_index, find_unequal_rows, query_hash_index

# Limits of the noise tolerance. A randomized PCA moves a query by up to a third of the first. The
# second is lower since merging training samples changes the measure.
MAX_QUERY_RTOL = 0.15
MAX_MERGE_RTOL = 1e-3
# Probability that an independent sample is taken for a near duplicate.
_FALSE_MATCH_PROBABILITY = 1e-6
# Factor on that probability if the number of features stands for the dimension, which may be lower.
_AMBIENT_DIMENSION_MARGIN = 1e-3
_N_PROJECTIONS = 4


def _is_single_precision(X: Matrix) -> bool:
    """Return whether `X` holds float32 values. Its dtype is ignored, as containers may upcast."""
    values = get_stored_values(X[:256])
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float32) == values).all())


def get_rounding_rtol(X: Matrix, precomputed: bool) -> float:
    """Return the fraction of the spacing by which rounding may have moved a row of `X`."""
    if precomputed:  # the dot-product formula gives about sqrt(eps) for a zero distance
        return 1e-3 if _is_single_precision(X) else 1e-6
    # With one feature, an independent sample falls within the larger tolerance too often.
    return 1e-4 if X.shape[1] > 1 and _is_single_precision(X) else 1e-9


def compute_noise_rtol(
    dimension: float, max_rtol: float = MAX_QUERY_RTOL, *, is_intrinsic: bool = False
) -> float:
    """Return the fraction of the spacing, in units of the norm, that near duplicates are within.

    `dimension` is the number of features, or with `is_intrinsic=True` that of the samples' support.
    """
    probability = _FALSE_MATCH_PROBABILITY * (1 if is_intrinsic else _AMBIENT_DIMENSION_MARGIN)
    return float(min(max_rtol, probability ** (1 / dimension)))


class ExactMatcher:
    """Finds the point that equals each query."""

    def __init__(self, points: Matrix) -> None:
        self.points = points
        self.hash_index = build_hash_index(points)

    def __call__(self, queries: Matrix) -> Array:
        """Return the index of the point equal to each of `queries`, or -1."""
        rows, candidates = query_hash_index(self.hash_index, queries)
        matches = np.full(queries.shape[0], -1)
        if len(rows):
            is_collision = find_unequal_rows(queries, rows, self.points, candidates)
            matches[rows] = np.where(is_collision, -1, candidates)
        return matches


class ToleranceMatcher:
    """Finds a point from which each query differs by at most `rtol` times that point's DTM."""

    def __init__(self, index: NeighborIndex) -> None:
        self.index = index
        n_features = index.points.shape[1]
        # Rows equal up to rounding also agree in a few projections, where a k-d tree is fast.
        shape = n_features, min(n_features, _N_PROJECTIONS)
        self.directions = np.random.default_rng(0).uniform(-1, 1, shape) / n_features

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(
            self.index.scaled_points @ self.directions, balanced_tree=False, compact_nodes=False
        )

    @cached_property
    def sorted_projections(self) -> Array:
        return np.r_[-np.inf, np.sort(self.index.scaled_points @ self.directions[:, 0]), np.inf]

    @cached_property
    def max_distance(self) -> float:
        """An upper bound on the scaled distances between the points, and so on their DTM."""
        ranges = np.ptp(compute_bounding_box(self.index.scaled_points), axis=0)
        return 2 * float(np.linalg.norm(ranges, min(self.index.norm, 2)))  # twice, for arcs

    def __call__(self, queries: Matrix, get_dtm: Callable[[Array], Array], rtol: float) -> Array:
        """Return the index of a point that matches each of `queries`, or -1.

        `get_dtm` maps point indices to their DTM, in units of the norm.
        """
        points = self.index.points
        scale = self.index.scale
        matches = np.full(queries.shape[0], -1)
        with np.errstate(over="ignore"):
            projections = (to_dense(queries @ self.directions) / scale).clip(-1e300, 1e300)

        # One projection rejects most new samples, much faster than the tree.
        first_projections = projections[:, 0]
        upper_indices = np.searchsorted(self.sorted_projections, first_projections)
        min_distances = np.minimum(
            self.sorted_projections[upper_indices] - first_projections,
            first_projections - self.sorted_projections[upper_indices - 1],
        )
        atol = 1e-13 * max(-self.sorted_projections[1], self.sorted_projections[-2])
        close_rows = np.flatnonzero(min_distances <= rtol * self.max_distance + atol)

        # Compare each remaining query with its nearest point in all the projections.
        for chunk in generate_row_chunks(len(close_rows), points.shape[1]):
            rows = close_rows[chunk]
            _, candidates = self.tree.query(projections[rows], p=np.inf)
            differences = np.abs(to_dense(queries[rows]) - to_dense(points[candidates])).max(axis=1)
            matches[rows] = np.where(differences <= rtol * get_dtm(candidates), candidates, -1)
        return matches
