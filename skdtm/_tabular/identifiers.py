"""Detection of identifier columns, from their values and never from their names."""

import math
from typing import Any

import numpy as np

from skdtm._tabular.column import CATEGORICAL, DATETIME, NUMERIC, Column
from skdtm._utils.arrays import Array

_MAX_STEP_RATIO = 1.5  # between the mean steps of two samples of the same counter
_MIN_RUN_LENGTH = 20  # consecutive values; random draws covering them would repeat more often
# Of the steps between sorted values. Random draws give 1, with a standard error of 1 / sqrt(n).
_MAX_STEP_VARIATION = 0.7


def _compute_mean_step(unique_values: Array) -> float:
    return float(unique_values[-1] - unique_values[0]) / (len(unique_values) - 1)


def _are_integers(unique_values: Array) -> bool:
    is_integer = (unique_values == np.rint(unique_values)) & (np.abs(unique_values) <= 1e19)
    return len(unique_values) >= 3 and bool(is_integer.all())


def _is_evenly_spread(unique_values: Array, n_rows: int) -> bool:
    """Return whether `unique_values` are near uniform, with few duplicates in `n_rows`."""
    positions = (unique_values - unique_values[0]) / np.ptp(unique_values)
    max_deviation = np.abs(positions - np.linspace(0, 1, len(unique_values))).max()
    return bool(max_deviation < 0.1 and len(unique_values) >= 0.9 * n_rows)


def is_counter(values: Array) -> bool:
    """Return whether `values`, in any order, are integers that count the rows in any step."""
    unique_values = np.unique(values)
    if not _are_integers(unique_values):
        return False
    steps = np.diff(unique_values)
    if np.ptp(steps) == 0 and len(unique_values) >= max(_MIN_RUN_LENGTH, len(values) / 2):
        return True
    if not _is_evenly_spread(unique_values, len(values)):
        return False
    # Measurements that cover half of the possible values would have duplicates.
    resolution = math.gcd(*map(int, np.unique(steps))) if len(steps) >= _MIN_RUN_LENGTH else 1
    if steps.mean() < 2 * resolution:
        return True
    max_variation = min(_MAX_STEP_VARIATION, 1 - 4 / math.sqrt(len(steps)))
    return bool(steps.std() < max_variation * steps.mean())


def _is_sorted(values: Array) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_sampled_counter(x: Array, y: Array) -> bool:
    """Return whether `x` and `y` are consecutive sparse samples of a counter, in its order.

    Either alone is indistinguishable from sorted uniform measurements.
    """
    x_unique = np.unique(x)
    y_unique = np.unique(y)
    for values, unique_values in ((x, x_unique), (y, y_unique)):
        if not (_is_sorted(values) and _are_integers(unique_values)):
            return False
        if not _is_evenly_spread(unique_values, len(values)):
            return False
    min_step, max_step = sorted([_compute_mean_step(x_unique), _compute_mean_step(y_unique)])
    are_disjoint = x_unique[-1] < y_unique[0] or y_unique[-1] < x_unique[0]
    return bool(are_disjoint and max_step < _MAX_STEP_RATIO * min_step)


def _is_numeric_identifier(x: Array, y: Array) -> bool:
    if is_counter(x) and is_counter(y):
        return True
    # A random split of a counter is dense only when pooled.
    are_unique = all(len(np.unique(values)) == len(values) for values in (x, y))
    return (are_unique and is_counter(np.concatenate([x, y]))) or _is_sampled_counter(x, y)


def _is_text_identifier(x: Array, y: Array) -> bool:
    """Return whether most categories of `y` are absent from `x`, and both have few duplicates."""
    for sample in (x, y):
        _, counts = np.unique(sample, return_counts=True)
        # A frequent category indicates a data error, such as an identifier that stopped changing.
        if counts.mean() > 2 or counts.max() > max(1, len(sample) / 10):
            return False
    return bool(np.isin(y, x).mean() < 0.5)


def is_identifier(column: Column, n_x: int) -> bool:
    """Return whether `column`, two concatenated samples split at row `n_x`, is an identifier."""
    x, y = (values[~np.isnan(values)] for values in np.split(column.values, [n_x]))
    if len(x) == 0 or len(y) == 0:
        return False
    if column.kind == CATEGORICAL:
        return column.has_text and _is_text_identifier(x, y)
    return column.kind == NUMERIC and _is_numeric_identifier(x, y)


def matches_groups(column: Column, groups: Any) -> bool:
    if column.kind == DATETIME or column.is_missing.any():
        return False
    values = column.values
    if column.categories:
        values = np.array(column.categories, object)[values.astype(np.intp)]
    return np.array_equal(values, groups)
