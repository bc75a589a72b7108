"""The box that background noise would fill, and the tests of samples against it.

A discrete feature, such as a one-hot column or a rating, has no range to fill. Noise is assumed to
have its values as often as the other samples do.
"""

from typing import NamedTuple

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_bounding_box,
    generate_row_chunks,
    sample_uniform_box,
    to_dense,
)
from skdtm._utils.deduplication import hash_rows
from skdtm._utils.stats import compute_column_quantiles
from skdtm.outliers._robust_stats import (
    MAX_MASS,
    MIN_NEIGHBORS,
    RARE_FRACTION,
    compute_sqrt_weights,
)


def compute_inlier_bounds(measure: EmpiricalMeasure, is_inlier: Array) -> Array | None:
    """Return the bounding box of the points where `is_inlier`, or None without coordinates."""
    if measure.points is None:
        return None
    return compute_bounding_box(
        measure.points, None if is_inlier.all() else np.flatnonzero(is_inlier)
    )


def _draw_uniform_samples(measure: EmpiricalMeasure, bounds: Array) -> Array:
    """Return uniform points in `bounds`. The draws do not depend on the order of the features."""
    # Features are drawn in the order of their bounds, with ties broken by one sample.
    last_point = to_dense(measure.rows[measure.geometric_order[-1:]])[0]
    columns = np.lexsort((last_point, *bounds))
    uniform_samples = sample_uniform_box(bounds[:, columns], measure.space.is_binary)
    return uniform_samples[:, np.argsort(columns)]


def _get_min_frequent_count(n_points: int) -> int:
    return max(int(RARE_FRACTION * n_points), MIN_NEIGHBORS)


def _find_discrete_features(sorted_values: Array) -> Array:
    """Return which columns have so few values that the average one is frequent, unless all do."""
    n_points = len(sorted_values)
    n_values = 1 + np.count_nonzero(sorted_values[1:] > sorted_values[:-1], axis=0)
    is_discrete = n_values * _get_min_frequent_count(n_points) <= n_points
    return is_discrete & ~is_discrete.all()


def _is_on_edge(points: Matrix, rows: Array, bounds: Array) -> Array:
    """Return which of `rows` are on or outside `bounds`, in a feature that varies within them."""
    low, high = bounds
    is_on_edge = np.empty(len(rows), dtype=bool)
    for chunk in generate_row_chunks(len(rows), len(low)):
        block = to_dense(points[rows[chunk]])
        at_bound = (block <= low) | (block >= high)
        is_on_edge[chunk] = (at_bound & (low < high)).any(axis=1)
    return is_on_edge


class NoiseBox(NamedTuple):
    measure: EmpiricalMeasure
    bounds: Array  # both 0 in a discrete feature, which exempts it from every test
    is_discrete: Array
    uniform_samples: Array
    sorted_values: Array  # each feature's values in a subsample of the points

    @classmethod
    def from_bounds(cls, measure: EmpiricalMeasure, bounds: Array) -> NoiseBox:
        uniform_samples = _draw_uniform_samples(measure, bounds)
        step = len(measure.weights) // len(uniform_samples) + 1
        subsample = to_dense(measure.rows[measure.geometric_order[::step]])
        sorted_values = np.sort(subsample, axis=0)

        is_discrete = _find_discrete_features(sorted_values)
        discrete_values = subsample[:, is_discrete].clip(*bounds[:, is_discrete])
        rng = np.random.default_rng(0)
        uniform_samples[:, is_discrete] = rng.choice(discrete_values, len(uniform_samples))
        continuous_bounds = np.where(is_discrete, 0, bounds)
        return cls(measure, continuous_bounds, is_discrete, uniform_samples, sorted_values)

    def find_points_without_frequent_values(self) -> Array:
        """Return the indices of the points with no frequent value, such as 0, in any feature.

        Uniform noise has none. A value is frequent if many distinct points have it. Only the
        smallest such value of each continuous feature is used.
        """
        # A value is frequent if it starts a long run in its sorted column.
        sorted_values = self.sorted_values
        run_length = _get_min_frequent_count(len(sorted_values))
        is_variable = self.bounds[0] < self.bounds[1]
        starts_run = (sorted_values[run_length:] == sorted_values[:-run_length]) & is_variable

        rows = np.arange(len(self.measure.weights))
        for column in np.flatnonzero(starts_run.any(axis=0)):
            frequent_value = sorted_values[starts_run[:, column].argmax(), column]
            values = to_dense(self.measure.rows[rows[:, None], [column]]).ravel()
            rows = rows[values != frequent_value]
            if len(rows) == 0:
                break
        return rows

    def is_on_edge(self, rows: Array) -> Array:
        return _is_on_edge(self.measure.rows, rows, self.bounds)

    def surrounds_inliers(self, noise_rows: Array, inlier_rows: Array) -> bool:
        """Return whether all but `MAX_MASS` of `inlier_rows` are in the range of `noise_rows`."""
        quantile_levels = [RARE_FRACTION / 2, 1 - RARE_FRACTION / 2]
        noise_points = to_dense(self.measure.rows[noise_rows])
        noise_bounds = compute_column_quantiles(noise_points, quantile_levels)
        noise_bounds[:, self.is_discrete] = 0
        is_outside = _is_on_edge(self.measure.rows, inlier_rows, noise_bounds)
        weights = compute_sqrt_weights(self.measure)[inlier_rows]
        return bool(weights @ is_outside <= MAX_MASS * weights.sum())

    def has_inlier_categories(self, noise_rows: Array, inlier_rows: Array) -> bool:
        """Return whether all but `MAX_MASS` of `noise_rows` have an inlier's discrete values."""
        if not self.is_discrete.any():
            return True
        hashes = hash_rows(self.measure.rows[:, np.flatnonzero(self.is_discrete)])
        is_shared = np.isin(hashes[noise_rows], np.unique(hashes[inlier_rows]))
        return bool(is_shared.mean() >= 1 - MAX_MASS)
