"""Statistics of weighted points that are robust to heavily duplicated samples.

Duplicates do not prove that a sample is an inlier: they may come from a sentinel value or from
oversampling. A point is therefore scored without its duplicates, unless it is frequent. Quantiles
weight each point by the square root of its weight. With the full weight, many zeros would make
every other value an outlier; with equal weights, a few outliers would dominate the frequent
values. Both rules are invariant to the scale of the weights, so they apply to counts and to
importance weights.
"""

import numpy as np

from skdtm._measure.kneighbors import find_training_kneighbors
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.row_matching import compute_noise_rtol
from skdtm._utils.arrays import Array, generate_row_chunks
from skdtm._utils.parallel import Workers, concatenate_chunks
from skdtm._utils.stats import compute_upper_quantile

# The constants of this package were tuned on `bench_filter_quality`,
# `bench_high_dimensional_noise`, `bench_outlier_ranking` and `bench_false_positives`.

# Neighbors at the smallest mass: fewer are noisy, and more blur the cluster boundaries.
MIN_NEIGHBORS = 6
# Neighbors per k-NN search: more detect larger groups of outliers, and take longer.
MAX_NEIGHBORS = 20
RARE_FRACTION = 0.05  # flagging a larger fraction of the samples needs additional evidence
MAX_MASS = 0.25  # a group with more mass is a cluster, at any distance
MIN_CLUSTER_FRACTION = 0.125  # sparse samples are a cluster from this fraction on
MIN_CLUSTER_MASS = 0.01  # a compact group is a cluster from this mass on, at any distance
# The DTM of an extreme outlier exceeds this multiple of the upper quartile. A smaller value would
# flag more than `RARE_FRACTION` of clean, heavy-tailed data.
EXTREME_DTM_RATIO = 20
# Minimum ratio of the inlier density to an outlier's. A lattice's boundary stays below it.
MIN_DENSITY_RATIO = 7


def _get_duplicate_weights_or_one(measure: EmpiricalMeasure) -> Array:
    return np.where(measure.weights > 0, measure.duplicate_weights, 1)


def compute_sqrt_weights(measure: EmpiricalMeasure) -> Array:
    """Return the square root of each point's weight.

    Identical rows of a distance matrix split one such value between them.
    """
    return measure.weights / np.sqrt(_get_duplicate_weights_or_one(measure))


def compute_effective_size(measure: EmpiricalMeasure) -> float:
    """Return the total weight divided by the squared mean of the distinct points' root weights."""
    n_distinct = (measure.weights / _get_duplicate_weights_or_one(measure)).sum()
    reference_weight = (compute_sqrt_weights(measure).sum() / n_distinct) ** 2
    return float(measure.weights.sum() / reference_weight)


def exclude_duplicates(measure: EmpiricalMeasure) -> EmpiricalMeasure:
    """Return `measure` with each point's duplicates excluded from its leave-one-out DTM.

    The excluded weight is capped near `RARE_FRACTION` of the total weight.
    """
    max_fraction = min(RARE_FRACTION + 1 / np.count_nonzero(measure.weights), MAX_MASS)
    return measure.replace(
        excluded_weights=np.minimum(measure.duplicate_weights, max_fraction * measure.weights.sum())
    )


def cap_neighbor_weights(measure: EmpiricalMeasure, mass: float) -> Array | None:
    """Return the weight that each point supplies as a neighbor, or None if that is all of it.

    A point and its duplicates supply at most 2 of the `MIN_NEIGHBORS` samples in `mass`. Otherwise
    a few empty documents, which are nearest to every other one, would give all the same DTM.
    """
    max_weight = 2 / MIN_NEIGHBORS * mass * measure.weights.sum()
    factors = np.minimum(max_weight / _get_duplicate_weights_or_one(measure), 1)
    return None if factors.min() == 1 else factors * measure.weights


def clip_duplicate_dtm(measure: EmpiricalMeasure, dtm: Array, workers: Workers) -> Array:
    """Return `dtm`, raised at each frequent point to the distance to its nearest neighbor.

    Duplicates would otherwise make that DTM 0. That distance is the step of a discrete feature only
    if other samples confirm it. So it is scaled down if these, less the one that is being scored,
    hold under `RARE_FRACTION` of the weight.
    """
    keeps_duplicates = measure.duplicate_weights > measure.excluded_weights
    frequent = np.flatnonzero(keeps_duplicates & (measure.weights > 0))
    if len(frequent) == 0 or len(measure.weights) == 1:
        return dtm
    nearest_distances, _ = find_training_kneighbors(measure, 1, workers, frequent)
    min_dtm = np.nan_to_num(nearest_distances, posinf=0)
    other_fraction = 1 - measure.duplicate_weights[frequent, None] / measure.weights.sum()
    n_others = measure.n_observations - measure.duplicate_weights[frequent, None].clip(1)
    other_fraction *= 1 - 1 / n_others.clip(1)
    min_dtm *= (other_fraction / RARE_FRACTION).clip(1e-8, 1) ** 2
    clipped_dtm = dtm.copy()
    clipped_dtm[frequent] = np.maximum(dtm[frequent], min_dtm)
    return clipped_dtm


def compute_positive_median(values: Array, weights: Array) -> float:
    """Return the weighted median of the positive `values`.

    If there are none, return 1e-300, so that any positive value has a large ratio to it.
    """
    weights = weights * (values > 0)
    return float(compute_upper_quantile(values, weights, 0.5)) if weights.any() else 1e-300


def get_n_neighbors(point_weights: Array) -> int:
    return max(1, min(MAX_NEIGHBORS, int(np.count_nonzero(point_weights)) - 1))


def estimate_min_distance_ratio(
    measure: EmpiricalMeasure, knn_distances: Array | None, workers: Workers
) -> float:
    """Return the ratio of k-NN distances that corresponds to `MIN_DENSITY_RATIO`.

    This is ``MIN_DENSITY_RATIO ** (1 / d)`` for the intrinsic dimension d, which is estimated from
    the growth of the mean distance when the number of neighbors doubles. The estimate uses all of
    `knn_distances`, or a strided subset of the points if that is None.
    """
    point_indices: Array | slice = slice(None)
    if knn_distances is None:
        point_indices = measure.geometric_order
        if measure.points is not None:
            point_indices = point_indices[
                :: len(point_indices) // (MAX_NEIGHBORS * MIN_NEIGHBORS) + 1
            ]
        knn_distances, _ = find_training_kneighbors(
            measure, get_n_neighbors(measure.weights), workers, point_indices
        )

    # Distances grow as a power of the number of neighbors. In one dimension the exponent is 1, or 2
    # for a squared metric.
    max_exponent = measure.space.degree
    k = knn_distances.shape[1]
    if np.isinf(knn_distances[:, -1]).any():
        k = int(np.median(np.isfinite(knn_distances).sum(axis=1)))
    if k < 2:
        return MIN_DENSITY_RATIO**max_exponent

    def compute_log_growths(rows: slice) -> Array:
        distances = knn_distances[rows, :k]
        return np.log(distances.mean(axis=1) / distances[:, : k // 2].mean(axis=1))

    with np.errstate(all="ignore"):
        chunks = generate_row_chunks(*knn_distances.shape)
        log_growths = concatenate_chunks(compute_log_growths, chunks)
    exponents = log_growths / np.log(k / (k // 2))

    # The dimension is at least 1. In a distance matrix, duplicates fill the k nearest neighbors and
    # hide the dimension.
    is_unique = (measure.duplicate_weights == measure.weights)[point_indices]
    exponents = np.where(np.isfinite(log_growths) & is_unique, exponents, max_exponent)
    return float(MIN_DENSITY_RATIO ** exponents.clip(0, max_exponent).mean())


def compute_duplicate_match_rtol(measure: EmpiricalMeasure, min_distance_ratio: float) -> float:
    """Return the fraction of a point's DTM within which a query is a near duplicate of it.

    `min_distance_ratio` comes from `estimate_min_distance_ratio`. It encodes the intrinsic
    dimension, which determines the probability that an independent sample is that close.
    """
    degree = measure.space.degree
    dimension = degree * np.log(MIN_DENSITY_RATIO) / max(np.log(min_distance_ratio), 1e-300)
    return compute_noise_rtol(dimension, is_intrinsic=True) ** degree
