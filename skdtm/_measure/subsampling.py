"""Subsamples that approximate a measure whose pairwise distances would cost too much.

The subsample shrinks gradually as the measure grows, so results do not jump at any size.
`bench_scorer_scaling` measures the time that these constants save, and `bench_outlier_ranking`
their cost in quality.
"""

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure, Subsample
from skdtm._measure.separated_clusters import ISOLATED, label_separated_clusters
from skdtm._measure.stratification import draw_stratified_sample
from skdtm._utils.arrays import Array, argsort_labels, group_indices_by_label, take_matrix_rows
from skdtm._utils.parallel import Workers
from skdtm._utils.stats import draw_systematic_indices, sample_systematic

MAX_EXACT_PAIRS = 1 << 24  # all the pairs of 4,096 points
_MIN_SUBSAMPLE_SIZE = 320
_MAX_ISOLATED_FRACTION = 1 / 16  # of a subsample; it is taken from the clusters' share
# Samples drawn per cluster, of which the best is kept. Its error affects all the cluster's queries.
_CLUSTER_TRIALS = 8
_CANDIDATES_PER_DRAW = 8  # in `subsample_by_cell`; more take longer, and lower the error


def compute_subsample_size(n_points: int) -> int:
    """Return the subsample size for `n_points`. It covers them all up to `MAX_EXACT_PAIRS`."""
    return max(int(MAX_EXACT_PAIRS**1.5 / n_points**2), _MIN_SUBSAMPLE_SIZE)


def _draw_points(
    measure: EmpiricalMeasure,
    size: int,
    random_state: np.random.RandomState | None,
    order: Array | None = None,
    n_trials: int = 1,
) -> tuple[Array, Array]:
    """Return up to `size` point indices, and the weight that each represents.

    `order` selects the points to draw from, as a subsequence of `geometric_order`.
    """
    order = measure.geometric_order if order is None else order
    order = order[measure.weights[order] > 0]
    if size >= len(order):
        return order, measure.weights[order]
    if random_state is None:
        random_state = np.random.RandomState(0)
    if measure.points is not None:
        return draw_stratified_sample(
            measure.coordinates, measure.weights, order, size, random_state, n_trials
        )
    order = random_state.permutation(order)  # precomputed: no coordinates to stratify on
    positions, sample_weights = sample_systematic(
        measure.weights[order], size, random_state.uniform()
    )
    return order[positions], sample_weights


def subsample_measure(
    measure: EmpiricalMeasure, size: int, random_state: np.random.RandomState
) -> EmpiricalMeasure:
    """Return a measure of the same total weight on at most `size` points of `measure`."""
    if size >= np.count_nonzero(measure.weights):
        return measure
    return measure.restrict(*_draw_points(measure, size, random_state))[0]


def subsample_by_cell(
    measure: EmpiricalMeasure, size: int, centers: EmpiricalMeasure, workers: Workers
) -> EmpiricalMeasure:
    """Return a measure as `subsample_measure` does, but faster and with coarser strata.

    They are the Voronoi cells of `centers`, each split by the distance from the mean. A compact,
    distant cluster still keeps its weight, since other points rarely share both with it.
    """
    if measure.points is None or size >= np.count_nonzero(measure.weights):
        return subsample_measure(measure, size, np.random.RandomState(0))
    order = measure.geometric_order
    positions, weights = sample_systematic(measure.weights[order], _CANDIDATES_PER_DRAW * size)
    candidates = order[positions]
    _, cells = centers.kneighbors(take_matrix_rows(measure.points, candidates), 1, workers)
    cell_order = argsort_labels(cells[:, 0])
    positions, weights = sample_systematic(weights[cell_order], size)
    return measure.restrict(candidates[cell_order[positions]], weights)[0]


def _draw_points_by_cluster(
    measure: EmpiricalMeasure, size: int, random_state: np.random.RandomState, workers: Workers
) -> tuple[Array, Array]:
    """Return the result of `_draw_points`, drawn within each cluster if gaps separate several."""
    pilot_indices, pilot_weights = _draw_points(measure, size, random_state)
    max_isolated = int(_MAX_ISOLATED_FRACTION * size)
    labels = label_separated_clusters(measure, pilot_indices, max_isolated, workers)
    if labels is None:
        return pilot_indices, pilot_weights

    order = measure.geometric_order
    members = group_indices_by_label(labels[order], np.arange(ISOLATED, labels.max() + 1))
    n_isolated = len(members[0])
    pilot_labels = labels[pilot_indices]
    pilot_sizes = np.bincount(pilot_labels[pilot_labels != ISOLATED])
    cluster_sizes = np.bincount(draw_systematic_indices(pilot_sizes, size - n_isolated))
    draws = [
        _draw_points(measure, cluster_size, random_state, order[positions], _CLUSTER_TRIALS)
        for cluster_size, positions in zip([n_isolated, *cluster_sizes], members, strict=True)
    ]
    indices, weights = map(np.concatenate, zip(*draws, strict=True))
    return indices, weights


def subsample_by_cluster(
    measure: EmpiricalMeasure, size: int, random_state: np.random.RandomState, workers: Workers
) -> EmpiricalMeasure:
    """Return a measure on at most `size` points, in which each separated cluster keeps its weight.

    If a cluster that holds the mass `m` lost any weight, the DTM in it would take that weight from
    across a gap. For the same reason, isolated points are kept with their own weights. A
    leave-one-out query excludes the weight that a point represents, except for its duplicates.
    """
    if size >= np.count_nonzero(measure.weights):
        return measure
    indices, weights = _draw_points_by_cluster(measure, size, random_state, workers)
    duplicate_weights = (measure.weights - measure.excluded_weights)[indices].clip(0)
    return measure.restrict(indices, weights, weights - duplicate_weights)[0]


def subsample_for_leave_one_out(
    measure: EmpiricalMeasure, size: int, random_state: np.random.RandomState | None = None
) -> Subsample:
    """Subsample `measure` for the leave-one-out DTM, with weights that count draws."""
    if size >= np.count_nonzero(measure.weights):
        return measure, np.arange(len(measure.weights))
    selected, sample_weights = _draw_points(measure, size, random_state)
    weights = np.rint(sample_weights / sample_weights.min())
    excluded_weights = np.minimum(measure.excluded_weights, measure.weights)[selected]
    excluded_weights = np.maximum(1, np.rint(excluded_weights / sample_weights.min()))
    return measure.restrict(selected, weights, excluded_weights)
