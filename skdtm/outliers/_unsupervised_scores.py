"""The unsupervised `score` of `DTMOutlierScorer`.

A detector scores its ROC AUC between the samples and simulated outliers, which are uniform points
in the bounding box. Isolated points favor the smallest mass, which misses clustered outliers, and
real outliers are often clustered. Some of the points are therefore simulated as members of a group.
A group of mass c replaces that much of the mass m at distance 0: the DTM shrinks by the factor
(1 - c / m)^(1 / q), and is 0 if c >= m.
"""

import numpy as np

from skdtm._utils.arrays import Array

# One point in `_GROUP_STRIDE` belongs to a group of mass `_GROUP_MASS`. Larger or more groups favor
# a larger m, which suits tabular data and blurs thin shapes. `bench_mass_selection` covers both
# cases.
_GROUP_STRIDE = 20
_GROUP_MASS = 0.02


def compute_shrinkage_factors(n_points: int, masses: Array, q: float) -> Array:
    """Return the factor on the DTM of each of `n_points` simulated outliers at each of `masses`."""
    remaining_fraction = (1 - _GROUP_MASS / masses).clip(0)
    factors = np.ones((n_points, len(masses)))
    factors[::_GROUP_STRIDE] = np.where(
        remaining_fraction > 0, remaining_fraction ** (1 / q), 0
    )  # 0^0 is not 1 here
    return factors


def compute_roc_auc(scores: Array, weights: Array, outlier_scores: Array) -> float:
    """Return the probability that one of `outlier_scores` exceeds one of `scores`.

    Ties count as one half, and `weights` applies to `scores`. `sklearn.metrics.roc_auc_score`
    gives the same value, and takes at least twice as long.
    """
    outlier_scores = np.sort(outlier_scores)
    n_below = np.searchsorted(outlier_scores, scores, "left")
    n_tied_or_below = np.searchsorted(outlier_scores, scores, "right")
    midranks = (n_below + n_tied_or_below) / 2
    return float(1 - np.average(midranks, weights=weights) / len(outlier_scores))
