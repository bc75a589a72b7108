"""Ridge regression of every column on the others, from one precision matrix P.

For a centered row x, the residual of column j is (Px)_j / P_jj. The missing values m are
marginalized exactly, given the observed ones o: they are imputed with their conditional means,
-(P_mm)^-1 P_mo x_o, and P_jm (P_mm)^-1 P_mj is subtracted from P_jj. So a missing value neither
causes a residual nor masks one.
"""

from collections.abc import Iterator

import numpy as np

from skdtm._utils.arrays import Array, generate_row_chunks, group_indices_by_label
from skdtm._utils.deduplication import find_unique_rows

_RIDGE = 0.01  # a fit that leaves less of a normal score's variance seldom generalizes
_N_EM_STEPS = 3
_MIN_PATTERN_COUNT = 8  # rows with the same missingness pattern that justify a separate batch


def _invert_submatrices(precision: Array, indices: Array) -> Array:
    """Return (P_mm)^-1 for each row m of `indices`."""
    return np.linalg.inv(precision[indices[:, :, None], indices[:, None, :]])


def _group_by_missingness(
    is_missing: Array, precision: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield batches of rows with equally many missing values, their indices m, and (P_mm)^-1.

    The last two have one entry per row, or a single entry if all rows have the same pattern.
    """
    if not is_missing.any():
        return
    _, pattern_indices = find_unique_rows(is_missing)
    is_frequent = np.bincount(pattern_indices) >= _MIN_PATTERN_COUNT
    for rows in group_indices_by_label(pattern_indices, np.flatnonzero(is_frequent)):
        indices = np.flatnonzero(is_missing[rows[0]])[None]
        if indices.size:
            yield rows, indices, _invert_submatrices(precision, indices)

    missing_counts = is_missing.sum(axis=1)
    missing_counts[is_frequent[pattern_indices]] = 0
    for n_missing in np.unique(missing_counts[missing_counts > 0]):
        group = np.flatnonzero(missing_counts == n_missing)
        for chunk in generate_row_chunks(len(group), n_missing * len(precision) // 8):
            rows = group[chunk]
            indices = np.nonzero(is_missing[rows])[1].reshape(-1, n_missing)
            yield rows, indices, _invert_submatrices(precision, indices)


def marginalize_missing(points: Array, precision: Array) -> tuple[Array, Array]:
    """Return `points` with missing values imputed, and each row's marginal precision diagonal."""
    is_missing = np.isnan(points)
    imputed = np.where(is_missing, 0, points)
    diagonals = np.tile(precision.diagonal(), (len(points), 1))
    for rows, indices, inverses in _group_by_missingness(is_missing, precision):
        products = np.take_along_axis(imputed[rows] @ precision, indices, axis=1)  # P_mo x_o
        imputed[rows[:, None], indices] = -np.vecdot(inverses, products[:, None])
        diagonals[rows] -= (inverses @ precision[indices] * precision[indices]).sum(axis=1)
    return imputed, diagonals.clip(1e-9)


def _compute_precision(scatter: Array, total_weight: float) -> Array:
    covariance = scatter / max(total_weight, 1)
    return np.linalg.inv(covariance + _RIDGE * np.eye(len(scatter)))


def _compute_missing_scatter(is_missing: Array, weights: Array, precision: Array) -> Array:
    """Return the scatter of the missing values: the sum of `weights` x covariance (P_mm)^-1."""
    scatter = np.zeros_like(precision)
    for rows, indices, inverses in _group_by_missingness(is_missing, precision):
        pattern_weights = weights[rows].reshape(len(indices), 1, -1).sum(axis=2, keepdims=True)
        np.add.at(scatter, (indices[:, :, None], indices[:, None, :]), pattern_weights * inverses)
    return scatter


def estimate_precisions(points: Array, weights: Array, n_folds: int) -> Array:
    """Return `n_folds + 1` matrices P: one for each fold, then one for all `points`.

    The matrix of a fold leaves out one duplicate (a weight of 1) of each point in that fold.
    """
    total_weight = weights.sum()
    is_missing = np.isnan(points)
    imputed = np.where(is_missing, 0, points)
    missing_scatter = np.diag(weights @ is_missing / 4)  # initial estimate
    scatter = imputed.T * weights @ imputed + missing_scatter

    if is_missing.any():
        for _ in range(_N_EM_STEPS):
            precision = _compute_precision(scatter, total_weight)
            imputed = marginalize_missing(points, precision)[0]
            missing_scatter = _compute_missing_scatter(is_missing, weights, precision)
            scatter = imputed.T * weights @ imputed + missing_scatter

    precisions = []
    for fold in range(n_folds):
        held_out = imputed[fold::n_folds]
        precisions.append(
            _compute_precision(scatter - held_out.T @ held_out, total_weight - len(held_out))
        )
    precisions.append(_compute_precision(scatter, total_weight))
    return np.array(precisions)
