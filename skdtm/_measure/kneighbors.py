"""The k nearest neighbors of the training points, and the DTM computed from neighbors."""

import numpy as np

from skdtm._measure.generic_metric import mask_duplicates
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._search.reduction import MassSpec, compute_dtm_from_neighbors
from skdtm._utils.arrays import Array, generate_row_chunks
from skdtm._utils.parallel import Workers, run_chunks


def find_training_kneighbors(
    measure: EmpiricalMeasure, k: int, workers: Workers, point_indices: Array | None = None
) -> tuple[Array, Array]:
    """Return the distances and indices of each point's `k` nearest other points, padded with inf.

    `point_indices` selects the points to query. None selects all.
    """
    self_indices = np.arange(len(measure.weights)) if point_indices is None else point_indices
    if measure.points is None:
        return _find_precomputed_kneighbors(measure, k, self_indices)
    if len(measure.weights) == 1:
        return np.full((1, 1), np.inf), np.zeros((1, 1), np.intp)

    queries = measure.points if point_indices is None else measure.points[point_indices]
    distances, indices = measure.kneighbors(queries, k + 1, workers)
    if (indices[:, 0] == self_indices).all():
        return distances[:, 1:], indices[:, 1:]

    # Under some metrics a point is far from itself. If it is not among its neighbors, drop the last
    # neighbor instead.
    is_kept = indices != self_indices[:, None]
    is_kept[is_kept.all(axis=1), -1] = False
    return distances[is_kept].reshape(-1, k), indices[is_kept].reshape(-1, k)


def _find_precomputed_kneighbors(
    measure: EmpiricalMeasure, k: int, point_indices: Array
) -> tuple[Array, Array]:
    entries_per_row = measure.rows.size // len(measure.weights)
    distances = []
    indices = []
    for rows in generate_row_chunks(len(point_indices), entries_per_row):
        block_distances, block_indices = measure.kneighbors(
            mask_duplicates(measure.rows, point_indices[rows]), k
        )
        distances.append(block_distances)
        indices.append(block_indices)
    return np.vstack(distances), np.vstack(indices)


def count_sufficient_neighbors(measure: EmpiricalMeasure, mass: float, max_count: int) -> int:
    """Return a number of neighbors that supplies `mass` to any query, or `max_count` if lower."""
    with np.errstate(divide="ignore", over="ignore"):
        count = mass * measure.weights.sum() / measure.weights.min()
    return int(min(count + 1, max_count))


def compute_dtm_from_kneighbors(
    measure: EmpiricalMeasure,
    distances: Array,
    indices: Array,
    masses: Array,
    q: float,
    *,
    leave_one_out: bool,
    point_indices: Array | None = None,
    neighbor_weights: Array | None = None,
) -> Array:
    """Compute the DTM from the `distances` and `indices` of `EmpiricalMeasure.kneighbors`.

    With `leave_one_out=True` they come from `find_training_kneighbors` with `point_indices`, and
    the DTM is leave-one-out. Mass that the neighbors do not supply lies at their last distance, or
    at the `fill_distance` of a graph. `neighbor_weights` replaces the weights that the points
    supply.
    """
    spec = MassSpec(measure.normalized_weights, masses, q)
    values = np.empty((len(indices), len(masses)))
    fill_distance = measure.space.imputation.fill_distance
    if fill_distance == np.inf:  # the neighbors are truncated by design, so do not raise
        fill_distance = 0
    supplied_weights = spec.weights.values
    if neighbor_weights is not None:
        supplied_weights = neighbor_weights / spec.weights.scale
    elif spec.weights.is_uniform:  # then the masses determine the number of neighbors
        k = int(spec.neighbor_counts[-1])
        distances = distances[:, :k]
        indices = indices[:, :k]

    def reduce_chunk(rows: slice) -> None:
        chunk_distances = distances[rows]
        weights = supplied_weights.take(indices[rows])
        excluded = np.zeros(len(chunk_distances))
        if leave_one_out:  # prepend the point itself, since some of its duplicates may remain
            chunk_distances = np.column_stack([np.zeros(len(weights)), chunk_distances])
            points = rows if point_indices is None else point_indices[rows]
            own_weights = measure.duplicate_weights[points]
            weights = np.column_stack([own_weights / spec.weights.scale, weights])
            excluded = np.minimum(measure.excluded_weights[points], own_weights)
        values[rows] = compute_dtm_from_neighbors(
            chunk_distances, weights, excluded, spec, fill_distance
        )

    run_chunks(reduce_chunk, generate_row_chunks(*indices.shape))
    return values
