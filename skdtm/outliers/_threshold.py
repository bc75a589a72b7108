"""Decision thresholds and conformal p-values for outlier scores."""

import numpy as np

from skdtm._utils.arrays import Array
from skdtm._utils.stats import compute_upper_quantile
from skdtm._utils.validation import check_number, check_option
from skdtm.outliers._robust_stats import EXTREME_DTM_RATIO, MAX_MASS, RARE_FRACTION

TIE_RTOL = 1e-7  # scores within this relative tolerance are tied
_TUKEY_FACTOR = 1.5  # in interquartile ranges
# A steeper taper flags more near the limit, but one sample then changes more labels.
_TAPER_SLOPE = 4


def compute_fence(
    values: Array, weights: Array, tail_fraction: float, factor: float, min_ratio: float
) -> float:
    """Return ``upper + factor * (upper - median)``, and at least `min_ratio` times the median.

    `upper` is the quantile of `values` at 1 - `tail_fraction`.
    """
    median, upper = compute_upper_quantile(values, weights, [0.5, tail_fraction])
    return float(max(upper + factor * (upper - median), min_ratio * median))


def compute_tapered_threshold(
    scores: Array, weights: Array, threshold: float, cluster_fraction: float
) -> float:
    """Return `threshold`, raised as the fraction of `scores` above it nears `cluster_fraction`.

    A small fraction is flagged in full, and one of `cluster_fraction` is a cluster that is kept.
    The linear taper in between keeps a single sample from changing the label of the whole group.
    """
    fraction = np.average(scores > threshold, weights=weights)
    flagged_fraction = np.clip(_TAPER_SLOPE * (cluster_fraction - fraction), 0, fraction)
    return float(max(threshold, compute_upper_quantile(scores, weights, flagged_fraction)))


def find_extreme_outliers(
    dtm: Array, sqrt_weights: Array, tail_fraction: float = MAX_MASS
) -> Array:
    """Return a mask of the points whose `dtm` is far above its quantile at 1 - `tail_fraction`.

    `dtm` is the DTM at the largest mass.
    """
    return dtm / EXTREME_DTM_RATIO > compute_upper_quantile(dtm, sqrt_weights, tail_fraction)


def compute_tail_threshold(
    scores: Array, weights: Array, sqrt_weights: Array, is_extreme: Array
) -> float:
    """Return Tukey's fence on `scores`, raised to limit the flagged fraction of `weights`.

    The limit is the largest of `RARE_FRACTION`, one point and the fraction where `is_extreme`.
    """
    lower_quartile, upper_quartile = compute_upper_quantile(scores, sqrt_weights, [0.75, 0.25])
    fence = upper_quartile + _TUKEY_FACTOR * (upper_quartile - lower_quartile)
    single_point_fraction = 1 / np.count_nonzero(weights)
    extreme_fraction = weights @ is_extreme / weights.sum()
    max_fraction = max(RARE_FRACTION, single_point_fraction, extreme_fraction)
    return float(max(fence, compute_upper_quantile(scores, weights, max_fraction)))


def compute_top_score_threshold(scores: Array, weights: Array, min_threshold: float) -> float:
    """Return a threshold of at least `min_threshold` that flags the highest of many `scores`."""
    fraction = min(1 / np.count_nonzero(weights), RARE_FRACTION)
    return float(max(min_threshold, compute_upper_quantile(scores, weights, fraction)))


def center_threshold(threshold: float, scores: Array) -> float:
    """Move a `threshold` that equals one of `scores` halfway to the next, at most to its double.

    Rounding errors in the scores then change no label.
    """
    above_ties = threshold * (1 + TIE_RTOL)
    if threshold not in scores or threshold >= scores.max():
        return float(above_ties)
    next_score = scores[scores > above_ties].min(initial=3 * threshold)
    return float((threshold + next_score) / 2)


def compute_threshold_for_fraction(scores: Array, weights: Array, fraction: float) -> float:
    """Return the threshold that flags the fraction of `weights` nearest to `fraction`.

    If two are equally near, return the lower one.
    """
    order = np.argsort(scores)
    scores = scores[order]
    weights = weights[order]

    # Candidates lie between runs of tied scores, or above all scores. A score that is 0 up to
    # rounding error ties with 0.
    tolerances = TIE_RTOL * scores[1:]
    if scores[0] == 0:
        tolerances += 1e-12 * compute_upper_quantile(scores, weights, RARE_FRACTION)
    run_ends = np.flatnonzero(np.diff(scores) > tolerances)
    midpoints = scores[run_ends] / 2 + scores[run_ends + 1] / 2
    thresholds = np.append(midpoints, scores[-1] * (1 + TIE_RTOL))

    tail_weights = np.cumsum(weights[::-1])[::-1]
    weight_above = np.append(tail_weights[run_ends + 1], 0)
    errors = np.abs(weight_above / weights.sum() - fraction)
    is_best = errors <= errors.min() + 1e-12
    return float(thresholds[is_best.argmax()])


def _estimate_query_weight(sample_weight: Array) -> float:
    """Return the weight of a query in a conformal p-value.

    This is the expected weight of a training sample drawn in proportion to `sample_weight`, with
    weights capped at the square of the minimum. If the minimum is 1, the weights may be counts, and
    a query is one observation too. If it is large, they are not counts, and the cap has no effect.
    """
    sample_weight = sample_weight[sample_weight > 0]
    min_weight = min(max(1.0, sample_weight.min()), 1e150)
    return np.minimum(sample_weight, min_weight**2) @ (sample_weight / sample_weight.sum())


def compute_calibration(scores: Array, weights: Array, sample_weight: Array) -> Array:
    """Return two rows: the sorted `scores` followed by inf, and the conformal p-value of each."""
    order = np.argsort(scores)
    tail_weights = np.cumsum(weights[order[::-1]])[::-1]
    with_query = np.append(tail_weights, 0) + _estimate_query_weight(sample_weight)
    p_values = with_query / with_query[0]
    return np.array([np.append(scores[order], np.inf), p_values])


def compute_p_values(scores: Array, calibration: Array) -> Array:
    sorted_scores, p_values = calibration
    # Scores that are equal up to rounding error are tied.
    return p_values[np.searchsorted(sorted_scores, scores * (1 - 1e-9))]


def check_contamination(contamination: str | float) -> None:
    if isinstance(contamination, str):
        check_option(contamination, "contamination", ["auto"])
    else:
        check_number(contamination, "contamination", 0, 0.5, include_boundaries="right")
