"""Distinction between independent rows that are sorted by a column, and a time series.

Both are autocorrelated, and a time series can have a monotone column too, such as the elapsed time
or a cumulative total. But sorted independent rows have two more properties:

- In the pooled order of the key, the rows of X and Y alternate at random, with a probability that
  varies smoothly. Clocks alternate more regularly than that, and bursts or subjects less.
- The other columns depend on the row's position only through the key, which gives a smooth trend.

The arrival times of a Poisson process have both, since they are a sorted uniform sample. So a key
that grows linearly from the same origin in X and in Y is taken for a cumulative total.
"""

import numpy as np
from scipy.special import chdtr, ndtri

from skdtm._utils.arrays import Array, Matrix

_MIN_UNIQUE_VALUES = 16  # in X and in Y. Fewer may be the regimes of a time series.
_INTERLEAVING_ALPHA = 0.002  # false positive rate for independent rows, per tail and window size
_TREND_DEGREE = 3
_ORIGIN_RTOL = 0.1  # of cumulative totals, relative to their range


def is_monotone(values: Matrix, n_x: int) -> Array:
    """Return whether each column only rises or only falls, before row `n_x` and from it on."""
    is_sorted = []
    for rows in values[:n_x], values[n_x:]:
        has_rise = (rows[1:] > rows[:-1]).sum(axis=0) > 0
        has_fall = (rows[1:] < rows[:-1]).sum(axis=0) > 0
        is_sorted.append(has_rise != has_fall)
    return is_sorted[0] & is_sorted[1]


def find_sort_key(values: Array, n_x: int) -> Array | None:
    """Return `values` if they are monotone in X and in Y, with NaN as either infinity, or None."""
    keys = (np.nan_to_num(values, nan=fill_value) for fill_value in (np.inf, -np.inf))
    return next((key for key in keys if is_monotone(key, n_x)), None)


def _compute_index_scores(n_rows: int) -> Array:
    return ndtri((np.arange(n_rows) + 0.5) / n_rows)


def _compute_curvature_terms(y_counts: Array, counts: Array, window_size: int) -> Array:
    """Return the squared second differences of the fraction of Y in windows of unique values.

    Each term has a mean of 1 if X and Y alternate at random. A smooth trend cancels.
    """
    n_values = len(counts) - len(counts) % (3 * window_size)
    y_sizes = y_counts[:n_values].reshape(-1, 3, window_size).sum(axis=2)
    sizes = counts[:n_values].reshape(-1, 3, window_size).sum(axis=2)
    totals = sizes.sum(axis=1)
    y_fractions = y_sizes.sum(axis=1) / totals
    variances = y_fractions * (1 - y_fractions) * totals / (totals - 1) * ((1 / sizes) @ [1, 4, 1])
    differences = (y_sizes / sizes) @ [1, -2, 1]
    return differences[variances > 0] ** 2 / variances[variances > 0]


def _is_randomly_interleaved(key: Array, n_x: int) -> bool:
    """Return whether the first `n_x` values of `key` and the others interleave at random."""
    _, inverse, counts = np.unique(key, return_inverse=True, return_counts=True)
    y_counts = np.bincount(inverse[n_x:], minlength=len(counts))
    if min(np.count_nonzero(y_counts), np.count_nonzero(counts - y_counts)) < _MIN_UNIQUE_VALUES:
        return False
    for exponent in range(int(np.log2(len(counts)) / 2)):
        terms = _compute_curvature_terms(y_counts, counts, 2**exponent)
        if len(terms) < 2:  # the ranges barely overlap
            return False
        if not _INTERLEAVING_ALPHA < chdtr(len(terms), terms.sum()) < 1 - _INTERLEAVING_ALPHA:
            return False
    return True


def _is_linear(sorted_values: Array) -> bool:
    """Return whether `sorted_values` are more like uniform quantiles than like normal ones."""
    n_values = len(sorted_values)
    correlations = np.corrcoef(
        [sorted_values, np.arange(n_values), _compute_index_scores(n_values)]
    )
    return bool(correlations[0, 1] > correlations[0, 2])


def _is_cumulative_total(key: Array, n_x: int) -> bool:
    key = key / np.abs(key[np.isfinite(key)]).max()
    x, y = (np.sort(values[np.isfinite(values)]) for values in np.split(key, [n_x]))
    has_common_origin = abs(x[0] - y[0]) < _ORIGIN_RTOL * max(np.ptp(x), np.ptp(y))
    return has_common_origin and (_is_linear(x) or _is_linear(y))


def is_sorted_sample(key: Array, n_x: int) -> bool:
    """Return whether the monotone `key` is like independent samples, the first `n_x` from X."""
    return _is_randomly_interleaved(key, n_x) and not _is_cumulative_total(key, n_x)


def remove_trend(features: Array) -> Array:
    """Return `features` minus a polynomial in the normal score of the row index."""
    basis, _ = np.linalg.qr(np.vander(_compute_index_scores(len(features)), _TREND_DEGREE + 1))
    features = features - features[0]  # so that a constant column has no rounding error
    return features - basis @ (basis.T @ features)
