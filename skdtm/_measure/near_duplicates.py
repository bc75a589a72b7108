"""Near duplicates: samples equal up to noise, such as embeddings of one text from two batches.

Two training samples are near duplicates if their distance is a tiny fraction of the spacing in the
sparsest eighth of the data. Fewer extreme outliers than that do not affect the spacing.

A query is a near duplicate of a point if it is closer to it than an independent sample plausibly
would be. For example, a randomized PCA maps a sample to slightly different coordinates in
`fit_transform` and in `transform`.
"""

import numpy as np
from scipy import sparse

from skdtm._measure.ivf_index import IVFIndex
from skdtm._measure.kneighbors import find_training_kneighbors
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.row_matching import MAX_MERGE_RTOL, compute_noise_rtol
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_bounding_box,
    compute_squared_norms,
    generate_row_chunks,
    stack_rows,
    take_matrix_rows,
    to_dense,
)
from skdtm._utils.deduplication import compute_canonical_order
from skdtm._utils.parallel import Workers, concatenate_chunks

_PILOT_SIZE = 128
# The spacing is the distance to this many neighbors, so that small groups of duplicates do not
# affect it.
_SPACING_NEIGHBORS = 20
_SPARSE_FRACTION = 0.125


def _compute_consecutive_distances(points: Array, order: Array) -> Array:
    """Return, for each point of `order[1:]`, its distance to the previous point."""

    def compute_chunk(chunk: slice) -> Array:
        rows = take_matrix_rows(points, order[chunk.start : chunk.stop + 1])
        return np.sqrt(compute_squared_norms(np.diff(rows, axis=0)))

    return concatenate_chunks(compute_chunk, generate_row_chunks(len(order) - 1, points.shape[1]))


def estimate_sparse_spacing(measure: EmpiricalMeasure, workers: Workers) -> float:
    """Estimate an upper quantile of the k-NN distance in `measure`, in units of the norm."""
    positive_indices = measure.geometric_order[measure.weights[measure.geometric_order] > 0]
    pilot_sample = positive_indices[:: len(positive_indices) // _PILOT_SIZE + 1]
    k = min(_SPACING_NEIGHBORS, max(1, len(positive_indices) - 1))
    distances, _ = find_training_kneighbors(measure, k, workers, pilot_sample)
    # A graph may have fewer than `k` neighbors.
    max_distances = distances.max(axis=1, where=distances < np.inf, initial=0)
    spacing = np.quantile(max_distances, 1 - _SPARSE_FRACTION, method="lower")
    return float(measure.space.to_norm(spacing))


def merge_near_duplicates(
    measure: EmpiricalMeasure, workers: Workers
) -> tuple[EmpiricalMeasure, Array]:
    """Return a measure with near duplicates merged, and each point's index in it."""
    unchanged = measure, np.arange(len(measure.weights))
    if measure.points is None or len(measure.weights) <= _SPACING_NEIGHBORS:
        return unchanged
    index = measure.index
    if index is None or sparse.issparse(index.points) or not index.is_in_safe_range:
        return unchanged

    # Near duplicates are adjacent in the projection on any direction.
    order = measure.order
    if measure.coordinates is not measure.points:
        order = order[compute_canonical_order(measure.coordinates, order)]
    distances = _compute_consecutive_distances(index.scaled_points, order)
    rtol = compute_noise_rtol(index.points.shape[1], MAX_MERGE_RTOL)
    # The sum of the ranges bounds the spacing, whose search is rarely needed.
    diameter = np.ptp(compute_bounding_box(index.scaled_points), axis=0).sum()
    is_duplicate = distances <= rtol * diameter
    if is_duplicate.any():
        spacing = estimate_sparse_spacing(measure.sort_points(), workers)  # the scorer reuses it
        is_duplicate &= distances <= rtol * spacing / index.scale
    if not is_duplicate.any():
        return unchanged

    is_first = np.append(True, ~is_duplicate)
    inverse = np.empty_like(order)
    inverse[order] = np.cumsum(is_first) - 1
    weights = np.bincount(inverse, measure.weights)
    return EmpiricalMeasure(measure.points[order[is_first]], weights, measure.space), inverse


def match_near_duplicates(
    measure: EmpiricalMeasure,
    ivf_index: IVFIndex,
    X: Matrix,
    training_dtm: Array,
    rtol: float,
    workers: Workers,
) -> Array:
    """Return `measure.match_points`, with each near duplicate of a point also matched to it.

    A row is a near duplicate if its distance to the nearest point is at most `rtol` times that
    point's `training_dtm`.
    """
    matches = measure.match_points(X, training_dtm)
    unmatched = np.flatnonzero(matches < 0)
    if rtol == 0 or measure.points is None or len(unmatched) == 0:
        return matches
    distances, nearest = ivf_index.kneighbors(measure, X[unmatched], 1, workers)
    is_duplicate = distances[:, 0] <= rtol * training_dtm[nearest[:, 0]]
    if measure.space.allows_nan:  # a sample with few observed values is close to many points
        is_missing = np.isnan(to_dense(X[unmatched]))
        is_missing_in_point = np.isnan(to_dense(measure.points[nearest[:, 0]]))
        is_duplicate &= (is_missing == is_missing_in_point).all(axis=1)
    matches[unmatched[is_duplicate]] = nearest[is_duplicate, 0]
    return matches


def snap_to_points(measure: EmpiricalMeasure, X: Matrix, matches: Array) -> Matrix:
    """Return `X` with each row replaced by the point that it `matches`, unless that is -1."""
    matched = np.flatnonzero(matches >= 0)
    if measure.points is None or len(matched) == 0:
        return X
    rows = np.arange(X.shape[0])
    rows[matched] = len(rows) + np.arange(len(matched))
    return stack_rows([X, measure.points[matches[matched]]])[rows]
