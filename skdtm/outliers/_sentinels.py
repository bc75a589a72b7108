"""Detection of sentinel values, such as -9999 for a missing measurement.

Samples that share a sentinel form a dense group, which no distance tells from a small cluster once
the features are standardized. But a cluster varies in the feature that sets it apart, and they do
not. A sentinel is the minimum or the maximum of a feature, repeated in a rare fraction of the
samples, and separated from the next value by a gap of many times the feature's central range.
"""

from typing import NamedTuple

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array, Matrix, compute_bounding_box, to_dense
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import compute_column_quantiles
from skdtm.outliers._robust_stats import MIN_CLUSTER_FRACTION, MIN_NEIGHBORS, RARE_FRACTION

# In central ranges, which is 23 standard deviations of a Gaussian. A smaller ratio detects -99
# among wider values, and flags more discrete features.
_MIN_GAP_RATIO = 10


def _compute_central_ranges(sample: Matrix) -> Array:
    """Return each feature's range in `sample`, without `MIN_CLUSTER_FRACTION` at either end."""
    features = np.flatnonzero((sample != 0).sum(axis=0))  # few, in wide sparse data
    quantile_levels = [MIN_CLUSTER_FRACTION, 1 - MIN_CLUSTER_FRACTION]
    low, high = compute_column_quantiles(to_dense(sample[:, features]), quantile_levels)
    ranges = np.zeros(sample.shape[1])
    ranges[features] = high - low
    return ranges


@serializable
class SentinelValues(NamedTuple):
    features: Array = np.empty(0, np.intp)
    values: Array = np.empty(0)
    ratios: Array = np.empty(0)  # each gap over the minimum gap, so above 1

    @classmethod
    @np.errstate(over="ignore")
    def from_measure(cls, measure: EmpiricalMeasure, subsample: EmpiricalMeasure) -> SentinelValues:
        """Find the sentinels of `measure`, given a `subsample` of it."""
        if measure.points is None or measure.space.is_binary:
            return cls()
        bounds = compute_bounding_box(measure.points)
        min_gaps = _MIN_GAP_RATIO * _compute_central_ranges(subsample.points)
        is_candidate = (min_gaps > 0) & (bounds[1] - bounds[0] > min_gaps)
        max_weight = RARE_FRACTION * measure.weights.sum()

        features = []
        values = []
        ratios = []
        for feature in np.flatnonzero(is_candidate):
            column = to_dense(measure.points[:, [feature]]).ravel()
            for value in bounds[:, feature]:
                has_value = column == value
                if has_value.sum() < MIN_NEIGHBORS or measure.weights @ has_value > max_weight:
                    continue
                gap = np.nanmin(np.abs(column[~has_value] - value))
                if gap > min_gaps[feature]:
                    features.append(feature)
                    values.append(value)
                    ratios.append(min(gap / min_gaps[feature], 1e100))
        return cls(np.array(features, np.intp), np.array(values), np.array(ratios))

    def compute_threshold_ratios(self, X: Matrix) -> Array:
        """Return, for each row of `X`, the largest ratio of its sentinels, or 0."""
        if len(self.features) == 0:
            return np.zeros(X.shape[0])
        has_value = to_dense(X[:, self.features]) == self.values
        return (has_value * self.ratios).max(axis=1)
