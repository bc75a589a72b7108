"""Training scores and the automatic threshold, for `m="auto"` or numeric masses.

A sample is flagged if its score is in the tail (`compute_tail_threshold`). If the data has
background noise (`compute_noise_threshold`), the threshold is lowered until it flags the fraction
of samples that are noise.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.subsampling import Subsample
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers, map_chunks
from skdtm._utils.stats import compute_upper_quantile
from skdtm.outliers._background_noise import (
    compute_noise_threshold,
)
from skdtm.outliers._local_scores import LocalScoreModel
from skdtm.outliers._multiscale import (
    MultiscaleDTM,
    TrainingDTM,
    combine_dtm_ratios,
    fit_multiscale_dtm,
)
from skdtm.outliers._noise_box import compute_inlier_bounds
from skdtm.outliers._robust_stats import (
    MIN_CLUSTER_MASS,
    compute_positive_median,
    compute_sqrt_weights,
    estimate_min_distance_ratio,
    exclude_duplicates,
)
from skdtm.outliers._threshold import (
    compute_tail_threshold,
    find_extreme_outliers,
)


class FittedScores(NamedTuple):
    multiscale: MultiscaleDTM
    support_dtm: Array  # the DTM at the points of `multiscale.measure`
    median_dtm: Array | None  # at each mass; None if the score is the DTM itself
    bounds: Array | None
    scores: Array  # of the training points
    deduplicated_scores: Array  # with duplicates excluded, as new samples would score
    min_distance_ratio: float = 1.0  # see `estimate_min_distance_ratio`
    local_model: LocalScoreModel | None = None
    threshold: float = np.inf
    rule: str = "tail"


def _compute_deduplicated_dtm(training_dtm: TrainingDTM, workers: Workers) -> Array:
    """Return the DTM without duplicates, except at frequent points, which new samples equal too."""
    multiscale = training_dtm.multiscale
    deduplicated = exclude_duplicates(multiscale.measure)
    is_rare = deduplicated.excluded_weights == deduplicated.duplicate_weights
    has_duplicates = deduplicated.excluded_weights > multiscale.measure.excluded_weights
    changed = np.flatnonzero(is_rare & has_duplicates)
    if len(changed) == 0:
        return training_dtm.dtm
    dtm = training_dtm.dtm.copy()
    dtm[training_dtm.support_indices[changed]] = deduplicated.compute_training_dtm(
        multiscale.masses, multiscale.q, workers, changed
    )
    return dtm


def fit_multiscale_scores(
    training: EmpiricalMeasure,
    subsample: Subsample | None,
    masses: Array | None,
    q: float,
    needs_threshold: bool,
    workers: Workers,
) -> FittedScores:
    """Score `training` at `masses`, or at the masses of `m="auto"` if it is None."""
    training_dtm = fit_multiscale_dtm(training, subsample, masses, q, workers)
    multiscale = training_dtm.multiscale
    weights = training.weights
    sqrt_weights = compute_sqrt_weights(training)
    is_auto = masses is None

    # For one numeric mass the score is the DTM itself. Otherwise it is a ratio to the median DTM.
    compute_median = partial(compute_positive_median, weights=sqrt_weights)
    median_dtm = np.array(list(map_chunks(compute_median, training_dtm.clipped_dtm.T)))
    if is_auto or len(multiscale.masses) > 1:
        score_divisors = median_dtm
        median_score = 1.0
    else:
        score_divisors = None
        median_score = median_dtm[0]

    # The threshold also applies to new samples, which have no duplicates in the training set.
    deduplicated_dtm = _compute_deduplicated_dtm(training_dtm, workers)
    deduplicated_scores = combine_dtm_ratios(deduplicated_dtm, score_divisors)
    max_mass_dtm = training_dtm.clipped_dtm[:, -1]
    is_gross_error = find_extreme_outliers(max_mass_dtm, sqrt_weights, MIN_CLUSTER_MASS)
    fitted = FittedScores(
        multiscale=multiscale,
        support_dtm=training_dtm.support_dtm,
        median_dtm=score_divisors,
        bounds=compute_inlier_bounds(training, ~is_gross_error),
        scores=combine_dtm_ratios(training_dtm.dtm, score_divisors),
        deduplicated_scores=deduplicated_scores,
    )
    if is_auto or needs_threshold:  # "auto" also needs it to match near duplicates
        ratio = estimate_min_distance_ratio(
            multiscale.sampled_measure or multiscale.measure, None, workers
        )
        fitted = fitted._replace(min_distance_ratio=ratio)
    if not needs_threshold:
        return fitted

    # The tail rule. A frequent value scores 0, which must not lower the fence.
    clipped_scores = np.maximum(
        combine_dtm_ratios(training_dtm.clipped_dtm, score_divisors), deduplicated_scores
    )
    is_extreme = find_extreme_outliers(max_mass_dtm, sqrt_weights)
    fence = compute_tail_threshold(clipped_scores, weights, sqrt_weights, is_extreme)
    tail_threshold = max(fence, median_score * fitted.min_distance_ratio)

    # Background noise is detected at the smallest mass. Its fraction sets the threshold.
    min_mass_dtm = deduplicated_dtm[:, 0]
    compute_query_dtm = partial(
        training_dtm.indexed_multiscale.compute_min_mass_dtm, workers=workers
    )
    noise_dtm = compute_noise_threshold(
        training, min_mass_dtm, is_gross_error, fitted.bounds, compute_query_dtm
    )
    noise_fraction = weights @ (min_mass_dtm > noise_dtm) / weights.sum()
    background_threshold = compute_upper_quantile(deduplicated_scores, weights, noise_fraction)
    if noise_dtm < np.inf and background_threshold < tail_threshold:
        return fitted._replace(threshold=background_threshold, rule="background")
    return fitted._replace(threshold=tail_threshold)
