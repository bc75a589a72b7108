"""Training scores and the automatic threshold for `m="local"`.

Let d be a sample's DTM at the smallest mass, and r its reference DTM. Any one rule flags it:

    local outlier       d > T r, and d is well above its median     (`_local_scores`)
    isolated sample     see `_global_rules`
    extreme sample      see `_global_rules`
    sentinel value      see `_sentinels`
    background noise    d > noise_dtm                               (`_background_noise`)

A scikit-learn detector has one score and one threshold, so the score is the largest of the rules'
scaled ratios. The local and isolation rules apply above T. The threshold is T, or more if these two
would flag enough samples for a cluster. The other rules are scaled to apply above the threshold.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skdtm._measure.approximate_neighbors import NeighborSearch
from skdtm._measure.kneighbors import count_sufficient_neighbors
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.subsampling import Subsample
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.parallel import Workers
from skdtm._utils.stats import compute_upper_quantile
from skdtm.outliers._background_noise import compute_noise_threshold
from skdtm.outliers._fit import FittedScores
from skdtm.outliers._global_rules import fit_global_rules
from skdtm.outliers._local_scores import LocalScoreModel, compute_capped_dtm, smooth_dtm
from skdtm.outliers._multiscale import (
    MultiscaleDTM,
    compute_ratios,
    make_mass_grid,
)
from skdtm.outliers._noise_box import compute_inlier_bounds
from skdtm.outliers._robust_stats import (
    MAX_MASS,
    MIN_CLUSTER_FRACTION,
    MIN_CLUSTER_MASS,
    MIN_NEIGHBORS,
    cap_neighbor_weights,
    clip_duplicate_dtm,
    compute_positive_median,
    compute_sqrt_weights,
    estimate_min_distance_ratio,
    exclude_duplicates,
    get_n_neighbors,
)
from skdtm.outliers._threshold import compute_fence, compute_tapered_threshold

# A smaller factor flags more noise, and more of the clusters' tails.
_LOCAL_FENCE_FACTOR = 4.5


def _get_min_cluster_fraction(measure: EmpiricalMeasure) -> float:
    """Return `MIN_CLUSTER_FRACTION`, raised so that a cluster has several samples."""
    fraction = MIN_NEIGHBORS / np.count_nonzero(measure.weights)
    return float(np.clip(fraction, MIN_CLUSTER_FRACTION, MAX_MASS))


class _NeighborFit(NamedTuple):
    """All that the rules need from the neighbor search. The arrays cover the training points."""

    multiscale: MultiscaleDTM
    model: LocalScoreModel
    support_indices: Array  # the training points that `multiscale.measure` contains
    dtm: Array
    clipped_dtm: Array  # after `clip_duplicate_dtm`
    reference_dtm: Array
    max_local_ratio: float  # T, before its taper
    min_distance_ratio: float  # see `estimate_min_distance_ratio`
    compute_query_dtm: Callable[[Matrix], Array]


def _fit_neighbors(
    training: EmpiricalMeasure, subsample: Subsample | None, q: float, workers: Workers
) -> _NeighborFit:
    n_points = len(training.weights)
    measure, support_indices = subsample or (training, np.arange(n_points))
    masses = make_mass_grid(measure)[:1]
    n_neighbors = get_n_neighbors(measure.weights)
    is_exact = subsample is not None  # `max_samples` also disables the approximate search
    sorted_measure = exclude_duplicates(measure.sort_points())
    search, distances, indices = NeighborSearch.fit(sorted_measure, n_neighbors, is_exact, workers)
    multiscale = MultiscaleDTM(
        sorted_measure, masses, q, neighbor_search=search, n_neighbors=n_neighbors
    )

    # Smooth the DTM, with the points in the sorted order of the search.
    sqrt_weights = compute_sqrt_weights(sorted_measure)
    neighbor_weights = cap_neighbor_weights(sorted_measure, masses[0])
    sorted_dtm = compute_capped_dtm(
        multiscale, distances, indices, neighbor_weights, leave_one_out=True
    )
    sorted_clipped_dtm = clip_duplicate_dtm(sorted_measure, sorted_dtm, workers)[:, 0]
    median_dtm = compute_positive_median(sorted_clipped_dtm, sqrt_weights)
    sorted_clipped_dtm = np.where(sorted_clipped_dtm > 0, sorted_clipped_dtm, median_dtm)
    smoothed = smooth_dtm(sorted_clipped_dtm, median_dtm, distances, indices, sqrt_weights)
    sorted_model = LocalScoreModel(sqrt_weights, neighbor_weights, smoothed.values)

    min_ratio = estimate_min_distance_ratio(sorted_measure, distances, workers)
    plain_ratios = compute_ratios(sorted_clipped_dtm, smoothed.plain_reference_dtm)
    cluster_fraction = _get_min_cluster_fraction(sorted_measure)
    max_local_ratio = compute_fence(
        plain_ratios, sqrt_weights, cluster_fraction, _LOCAL_FENCE_FACTOR, min_ratio
    )

    def compute_query_dtm(X: Matrix) -> Array:
        # The sorted measure has its index built.
        k = count_sufficient_neighbors(sorted_measure, masses[0], n_neighbors)
        neighbors = search.kneighbors(sorted_measure, X, k, workers)
        query_dtm = compute_capped_dtm(
            multiscale, *neighbors, neighbor_weights, leave_one_out=False
        )
        return query_dtm[:, 0]

    # Training points outside the subsample are scored as new samples.
    dtm, clipped_dtm, reference_dtm = np.empty((3, n_points))
    if len(support_indices) < n_points:
        dtm[:], reference_dtm[:] = sorted_model.compute_dtm_and_reference(
            multiscale, training.rows, workers
        )
        clipped_dtm[:] = dtm
    training_indices = support_indices[measure.geometric_order]
    dtm[training_indices] = sorted_dtm[:, 0]
    clipped_dtm[training_indices] = sorted_clipped_dtm
    reference_dtm[training_indices] = smoothed.reference_dtm

    model = LocalScoreModel(
        sqrt_weights=measure.restore_order(sqrt_weights),
        neighbor_weights=cap_neighbor_weights(measure, masses[0]),
        smoothed_dtm=np.append(measure.restore_order(smoothed.values[:-1]), median_dtm),
    )
    return _NeighborFit(
        multiscale=multiscale.restore_order(measure),
        model=model,
        support_indices=support_indices,
        dtm=dtm,
        clipped_dtm=clipped_dtm,
        reference_dtm=reference_dtm,
        max_local_ratio=max_local_ratio,
        min_distance_ratio=min_ratio,
        compute_query_dtm=compute_query_dtm,
    )


def fit_local_scores(
    training: EmpiricalMeasure, subsample: Subsample | None, q: float, workers: Workers
) -> FittedScores:
    fit = _fit_neighbors(training, subsample, q, workers)
    sqrt_weights = compute_sqrt_weights(training)
    min_ratio = fit.min_distance_ratio

    # Local outliers. However dense its neighbors are, a sample near the median DTM is an inlier.
    min_dtm = min_ratio * compute_positive_median(fit.clipped_dtm, sqrt_weights)
    model = fit.model._replace(min_reference_dtm=min_dtm / fit.max_local_ratio)
    local_ratios = model.compute_local_ratios(fit.dtm, fit.reference_dtm)

    # Isolated samples. Together with the local outliers, they may be enough for a sparse cluster.
    rules, rule_ratios = fit_global_rules(training, fit.dtm, fit.clipped_dtm, min_ratio, q, workers)
    sparse_scores = np.maximum(local_ratios, fit.max_local_ratio * rule_ratios.isolation)
    threshold = compute_tapered_threshold(
        sparse_scores, sqrt_weights, fit.max_local_ratio, _get_min_cluster_fraction(training)
    )
    rules = rules._replace(isolation_scale=fit.max_local_ratio, gross_error_scale=threshold)

    # Background noise, in the box of the samples without the errors and the sparsest outliers.
    is_gross_error = rule_ratios.gross_error > 1
    is_sparsest = fit.dtm > compute_upper_quantile(fit.dtm, sqrt_weights, MIN_CLUSTER_MASS)
    bounds = compute_inlier_bounds(
        training, ~(is_gross_error | (is_sparsest & (local_ratios > threshold)))
    )
    noise_dtm = compute_noise_threshold(
        training, fit.dtm, is_gross_error, bounds, fit.compute_query_dtm
    )
    model = model._replace(max_reference_dtm=noise_dtm / threshold, global_rules=rules)

    local_ratios = model.compute_local_ratios(fit.dtm, fit.reference_dtm)
    scores = np.maximum(local_ratios, rules.convert_to_scores(rule_ratios))
    return FittedScores(
        multiscale=fit.multiscale,
        support_dtm=fit.dtm[fit.support_indices, None],
        median_dtm=np.ones(1),
        bounds=bounds,
        scores=scores,
        deduplicated_scores=scores,
        min_distance_ratio=min_ratio,
        local_model=model._replace(support_scores=scores[fit.support_indices]),
        threshold=threshold,
        rule="background" if noise_dtm < np.inf else "strays",
    )
