"""DTM signatures and the Wasserstein distance between them.

The signature of a point cloud is the distribution of its DTM at its points. W1 between two weighted
signatures is the area between their quantile functions.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.parallel import SERIAL, Workers
from skdtm._utils.validation import check_distance_matrix, check_sample, check_weights


def check_cloud_list(clouds: Any, name: str) -> list:
    cloud_list = [] if getattr(clouds, "ndim", None) == 2 else list(clouds)
    if not cloud_list or any(np.ndim(cloud) != 2 for cloud in cloud_list):
        raise ValueError(
            f"{name} must be a non-empty list of point clouds, each of shape "
            "(n_points, n_features). For one cloud, pass [cloud]."
        )
    return cloud_list


def check_cloud(
    cloud: Any,
    name: str,
    metric: Metric,
    leave_out: bool = True,
    weights: Any = None,
    weights_name: str = "",
) -> tuple[Matrix, Array]:
    """Validate `cloud`, and return its points with non-zero weight and their weights."""
    cloud = check_sample(cloud, name, metric)
    if metric == "precomputed":
        check_distance_matrix(cloud, name, square=True)
    weights = check_weights(weights, cloud.shape[0], weights_name)
    nonzero_indices = np.flatnonzero(weights)
    if leave_out and len(nonzero_indices) < 2:
        raise ValueError(
            f"{name} has 1 point with non-zero weight; the leave-one-out DTM needs at least 2."
        )
    return (cloud if weights.all() else select_samples(cloud, nonzero_indices, metric)), weights[
        nonzero_indices
    ]


def select_samples(X: Matrix, indices: Array, metric: Metric) -> Matrix:
    return X[np.ix_(indices, indices) if metric == "precomputed" else indices]


def compute_signature(
    X: Matrix,
    masses: Array,
    q: float,
    metric: Metric,
    params: dict | None = None,
    *,
    leave_out: bool,
    weights: Array | None = None,
    workers: Workers = SERIAL,
) -> Array:
    """Return the DTM of `X` at its rows, of shape (n_samples, n_masses). `weights` must be > 0."""
    weights = np.ones(X.shape[0]) if weights is None else weights
    measure, inverse = EmpiricalMeasure.from_samples(X, weights, metric, params)
    if leave_out:
        return measure.compute_training_dtm(masses, q, workers)[inverse]
    return measure.compute_dtm(measure.rows, masses, q, workers)[inverse]


class QuantileFunctions(NamedTuple):
    """Step quantile functions with common breakpoints, as for clouds of equal size."""

    levels: Array  # increasing, and ending at 1
    values: Array  # (n_functions, n_levels)

    def evaluate(self, levels: Array) -> Array:
        return self.values.take(np.searchsorted(self.levels, levels), axis=1)


def _compute_areas(a: QuantileFunctions, b: QuantileFunctions) -> Array:
    levels = np.union1d(a.levels, b.levels)
    return cdist(a.evaluate(levels), b.evaluate(levels), "cityblock", w=np.diff(levels, prepend=0))


def _compute_upper_distances(groups: list[QuantileFunctions], group_index: int) -> Array:
    """Return W1 from the functions of `groups[group_index]` to those of `groups[group_index:]`."""
    return np.hstack([_compute_areas(groups[group_index], other) for other in groups[group_index:]])


def compute_pairwise_wasserstein(
    signatures: list[Array], weights: list[Array], workers: Workers
) -> Array:
    values_by_levels: dict[bytes, dict[int, Array]] = defaultdict(dict)
    for i, (values, sample_weight) in enumerate(zip(signatures, weights, strict=True)):
        order = np.argsort(values)
        cumulative_weights = np.cumsum(sample_weight[order])
        values_by_levels[(cumulative_weights / cumulative_weights[-1]).tobytes()][i] = values[order]
    groups = [
        QuantileFunctions(np.frombuffer(levels), np.array(list(members.values())))
        for levels, members in values_by_levels.items()
    ]
    tasks = [(group_index,) for group_index in range(len(groups))]
    remaining_indices = np.array([i for members in values_by_levels.values() for i in members])
    distances = np.empty((len(remaining_indices), len(remaining_indices)))
    for group_distances in workers.map(
        _compute_upper_distances, groups, tasks, "Distances", threads=False
    ):
        group_members = remaining_indices[: len(group_distances)]
        distances[np.ix_(group_members, remaining_indices)] = group_distances
        distances[np.ix_(remaining_indices, group_members)] = group_distances.T
        remaining_indices = remaining_indices[len(group_distances) :]
    return distances
