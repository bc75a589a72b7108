"""Detection of hubs: points that supply much of the neighbors' weight of all other points.

In high dimensions, a point at the mean of the data is nearer to every sample than the other samples
are. All-zero rows are such a point for standardized features, and for sparse ones. They then fill
the mass of each class, and the DTM no longer depends on the query's true neighbors.
"""

import math

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm._utils.stats import sample_systematic

_N_NEIGHBORS = 10
_MAX_QUERIES = 512
_MIN_NEIGHBOR_FRACTION = 0.03  # of a hub, in the total weight of all neighbors
_MIN_FRACTION_RATIO = 10  # of a hub to the average point


def _find_first_duplicates(measure: EmpiricalMeasure) -> Array:
    """Return the lowest index among each point and its duplicates, which a matrix leaves apart."""
    first_indices = np.arange(len(measure.weights))
    has_weight = measure.weights > 0
    duplicates = np.flatnonzero(has_weight & (measure.duplicate_weights > measure.weights))
    if len(duplicates):
        max_count = measure.duplicate_weights.max() / measure.weights[duplicates].min()
        k = math.ceil(min(max_count, len(duplicates)))
        distances, indices = measure.kneighbors(measure.rows[duplicates], k)
        first_indices[duplicates] = np.where(distances == 0, indices, duplicates[:, None]).min(1)
    return first_indices


def find_hubs(measure: EmpiricalMeasure, median_weight: float, workers: Workers) -> Array:
    """Return the indices of the hubs of `measure`, whose median point has `median_weight`."""
    n_points = len(measure.weights)
    first_indices = _find_first_duplicates(measure)
    order = measure.geometric_order[measure.weights[measure.geometric_order] > 0]
    distinct_indices = order[first_indices[order] == order]
    k = min(_N_NEIGHBORS + 1, len(distinct_indices))
    distinct_measure = measure
    if len(distinct_indices) < len(order):
        distinct_measure, _ = measure.restrict(distinct_indices, np.ones(len(distinct_indices)))

    positions, _ = sample_systematic(np.ones(len(distinct_indices)), _MAX_QUERIES)
    query_indices = distinct_indices[positions]
    distances, indices = distinct_measure.kneighbors(measure.rows[query_indices], k, workers)
    neighbors = indices[(indices != query_indices[:, None]) & (distances < np.inf)]
    occurrences = np.bincount(neighbors, minlength=n_points)[first_indices]
    fractions = occurrences / max(len(neighbors), 1) * measure.duplicate_weights / median_weight
    min_fraction = max(_MIN_NEIGHBOR_FRACTION, _MIN_FRACTION_RATIO / len(distinct_indices))
    return np.flatnonzero(fractions > min_fraction)
