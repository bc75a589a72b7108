"""Euclidean distances between samples with missing values.

As in scikit-learn, the sum of squared differences over the features observed in both samples is
scaled up to all the features. Two samples with no such feature are at the root mean square distance
between two random training samples.

That can mask an erroneous value, since the points in which its feature is missing become its
neighbors. Given the features' `moments` (see `imputation`), each value missing from a point instead
contributes the expected squared difference. Values missing from the query still contribute nothing.
"""

import numpy as np

from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_power_of_two_scale,
    generate_row_chunks,
    get_stored_values,
    to_dense,
)

# Scaled values are clipped to this, so that their squares do not overflow.
_MAX_SCALED_VALUE = 1e140


def has_nan(X: Matrix) -> bool:
    return X.dtype.kind == "f" and bool(np.isnan(get_stored_values(X).min(initial=0)))


class NanDistances:
    """Computes distances to fixed `points` with one matrix product.

    With missing values set to zero, and a and b the masks of observed values in a query x and a
    point y, the sum over the features observed in both is x^2.b - 2 x.y + a.y^2.
    """

    def __init__(self, points: Matrix, weights: Array, moments: Array | None = None) -> None:
        self.points = to_dense(points)
        self.moments = moments
        self.pair_cost = 10 + 2 * points.shape[1]  # the estimated nanoseconds per distance
        is_observed = ~np.isnan(self.points)
        normalized_weights = is_observed * (weights / weights.sum())[:, None]
        normalized_weights /= np.maximum(normalized_weights.sum(axis=0), 1e-300)

        # Center the points, and scale them by their median magnitude.
        self.origin = (
            self._compute_means(is_observed, normalized_weights) if moments is None else moments[0]
        )
        magnitudes = np.abs(np.nan_to_num(self.points - self.origin)).max(axis=1)
        median_magnitude = (
            np.quantile(magnitudes[magnitudes > 0], 0.5, method="lower") if magnitudes.any() else 0
        )
        self.scale = compute_power_of_two_scale(median_magnitude)
        centered = self._center_and_scale(self.points)
        squares = centered**2

        if moments is None:
            variances = (normalized_weights * squares).sum(axis=0)
            self.feature_mask = is_observed * 1.0
        else:
            variances = (moments[1] / self.scale).clip(max=_MAX_SCALED_VALUE) ** 2
            squares = np.where(is_observed, squares, variances)
            self.feature_mask = np.ones(is_observed.shape)
        self.expected_squared_differences = 2 * variances  # per feature, between two random samples
        self.factors = np.hstack([self.feature_mask, -2 * centered, squares])

    def _compute_means(self, is_observed: Array, normalized_weights: Array) -> Array:
        """Return the feature means, computed about an observed value to avoid cancellation."""
        first_rows = is_observed.argmax(axis=0)
        first_values = np.nan_to_num(self.points[first_rows, np.arange(len(first_rows))])
        return first_values + (normalized_weights * np.nan_to_num(self.points - first_values)).sum(
            axis=0
        )

    def _center_and_scale(self, rows: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.nan_to_num((rows - self.origin) / self.scale).clip(
                -_MAX_SCALED_VALUE, _MAX_SCALED_VALUE
            )

    def compute_differences(self, queries: Array, points: Array) -> Array:
        """Return the absolute difference per pair and feature, or NaN where it is ignored."""
        abs_differences = np.abs(queries - points)
        if self.moments is None:
            return abs_differences
        centers, deviations = self.moments
        expected = np.hypot(queries - centers, deviations)
        return np.where(np.isnan(points), expected, abs_differences)

    def _compute_partial_distances(self, queries: Array, is_observed: Array) -> Array:
        centered = self._center_and_scale(queries)
        squares = centered**2
        block = np.hstack([squares, centered, is_observed]) @ self.factors.T

        # As in `_utils.pairwise`, recompute the entries at risk of cancellation.
        tolerances = 1e-5 * squares.sum(axis=1, keepdims=True)
        needs_recompute = (block <= tolerances) | (block > _MAX_SCALED_VALUE**2 / 4)
        rows, columns = np.divmod(np.flatnonzero(needs_recompute), block.shape[1])
        with np.errstate(over="ignore", invalid="ignore"):
            np.sqrt(block, out=block)
            block *= self.scale
            for chunk in generate_row_chunks(len(rows), queries.shape[1]):
                abs_differences = self.compute_differences(
                    queries[rows[chunk]], self.points[columns[chunk]]
                )
                block[rows[chunk], columns[chunk]] = np.hypot.reduce(
                    np.nan_to_num(abs_differences), axis=1
                )
        return block

    def __call__(self, queries: Matrix) -> Array:
        queries = to_dense(queries)
        is_observed = ~np.isnan(queries)
        block = self._compute_partial_distances(queries, is_observed)

        if self.moments is None:
            n_common_features = is_observed @ self.feature_mask.T
        else:
            n_common_features = is_observed.sum(axis=1, keepdims=True)
        with np.errstate(over="ignore"):
            block *= np.sqrt(queries.shape[1] / np.maximum(n_common_features, 1))
        if not n_common_features.all():
            rms_distance = np.sqrt(self.expected_squared_differences.sum()) * self.scale
            np.copyto(block, rms_distance, where=n_common_features == 0)
        return np.minimum(block, 1e307, out=block)
