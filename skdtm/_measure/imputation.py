"""Imputation of missing values, and of the distances that a neighbor graph omits.

The exact DTM imputes nothing. It compares samples on the features observed in both, and rejects a
graph with too few neighbors. Estimators that select their masses call `enable_imputation` instead.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from skdtm._measure.generic_metric import convert_graph_to_kneighbors
from skdtm._measure.measure import EmpiricalMeasure, PrecomputedMeasure
from skdtm._measure.metric_space import Imputation
from skdtm._measure.nan_euclidean import has_nan
from skdtm._utils.arrays import Matrix, generate_row_chunks, to_dense
from skdtm._utils.stats import compute_column_quantiles


def _fit_value_imputation(points: Matrix) -> Imputation:
    """Estimate each feature's center and deviation from quantiles, which are robust to outliers."""
    center, low, high = np.nan_to_num(compute_column_quantiles(to_dense(points), [0.5, 0.16, 0.84]))
    return Imputation(column_moments=np.array([center, high / 2 - low / 2]))


def _fit_distance_imputation(matrix: Matrix) -> Imputation:
    """Estimate the distance to impute for the neighbors that are missing from `matrix`.

    In a k-NN graph it is the largest distance in the same row. In a radius graph, whose rows differ
    in length, it is the largest distance in the whole graph.
    """
    n_rows = matrix.shape[0]
    counts = np.empty(n_rows)
    max_distance = 0.0
    for rows in generate_row_chunks(n_rows, matrix.size // n_rows):
        block = matrix[rows]
        if sparse.issparse(block):
            block, _ = convert_graph_to_kneighbors(block, np.arange(rows.start, rows.stop))
        is_finite = np.isfinite(block)
        counts[rows] = is_finite.sum(axis=1) - 1  # excluding the sample itself
        max_distance = max(max_distance, float(block.max(where=is_finite, initial=0)))

    n_graph_neighbors = max(1.0, float(np.median(counts)))
    is_radius_graph = counts.min() < n_graph_neighbors / 2
    return Imputation(
        fill_distance=max_distance if is_radius_graph else 0.0, n_graph_neighbors=n_graph_neighbors
    )


def enable_imputation(measure: EmpiricalMeasure) -> EmpiricalMeasure:
    """Return `measure` with missing values or neighbors imputed by their expected distances."""
    if isinstance(measure, PrecomputedMeasure):
        imputation = _fit_distance_imputation(measure.matrix)
    elif measure.space.allows_nan and has_nan(measure.points):
        imputation = _fit_value_imputation(measure.points)
    else:
        return measure
    return measure.replace(space=replace(measure.space, imputation=imputation))
