"""The unsupervised score of a clustering: its agreement with the clusters of the DTM.

The *reference* is the default clustering of `DTMClustering`, on the training and held-out samples
together. The score is the adjusted Rand index between the two, with the outliers as one more class.
The reference may miss weakly separated clusters, so the best index over its plausible finer cuts
counts. If it is one cluster, the index is 0 for every candidate, so the score is the Rand index
minus 1: about 0 for one cluster, and negative for more.

Consecutive folds of sorted data hold out whole clusters, which no candidate could find. If the
reference clusters differ that much between the two parts, the candidate is refitted on both.
"""

from collections.abc import Callable
from typing import NamedTuple

import joblib
import numpy as np
from scipy import sparse
from scipy.stats import chi2_contingency

from skdtm._measure.imputation import enable_imputation
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric
from skdtm._measure.mode_seeking import (
    build_dtm_merge_tree,
    list_plausible_cuts,
    select_graph_points,
)
from skdtm._utils.arrays import Array, Matrix, stack_rows, to_float
from skdtm._utils.deduplication import compute_canonical_order, merge_duplicate_rows
from skdtm._utils.parallel import SERIAL
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import sample_systematic
from skdtm.outliers._robust_stats import compute_effective_size
from skdtm.outliers._scorer import DTMOutlierScorer

_MAX_SAMPLE_SIZE = 8192  # bounds the size of a fitted filter, and the time of its score
_SORTED_FOLD_ALPHA = 1e-3

# A search scores every candidate on the same folds, so the latest references are kept.
_MAX_CACHED_REFERENCES = 32
_cached_references: dict[tuple, Array] = {}


@serializable
class LabeledSample(NamedTuple):
    """Distinct samples in a canonical order, as the clusterer receives them, with its labels."""

    points: Matrix
    weights: Array
    labels: Array
    inlier_mask: Array  # from the detector. A clusterer may label further samples -1.

    @classmethod
    def draw_subsample(
        cls, X: Matrix, weights: Array, labels: Array, inlier_mask: Array
    ) -> LabeledSample:
        rows, row_weights = _draw_rows(X, weights)
        return cls(to_float(X[rows]), row_weights, labels[rows], inlier_mask[rows])


def _draw_rows(X: Matrix, weights: Array) -> tuple[Array, Array]:
    """Return the indices and weights of at most `_MAX_SAMPLE_SIZE` distinct rows."""
    rows, row_weights = merge_duplicate_rows(X, weights)
    order = compute_canonical_order(X, rows)
    positions, drawn_weights = sample_systematic(row_weights[order], _MAX_SAMPLE_SIZE)
    return rows[order[positions]], drawn_weights


def compute_reference_labels(X: Matrix, weights: Array, metric: Metric, params: dict) -> Array:
    """Return a row of labels for each cut. The first is the default of `DTMClustering`.

    That estimator imports this subpackage, so its steps are called directly.
    """
    if len(weights) == 1:
        return np.zeros((1, 1), np.intp)
    detector = DTMOutlierScorer("local", metric=metric, metric_params=params)
    is_inlier = detector.fit_predict(X, sample_weight=weights) == 1
    measure, _ = EmpiricalMeasure.from_samples(X, weights * is_inlier, metric, params)
    measure = select_graph_points(enable_imputation(measure))
    tree = build_dtm_merge_tree(measure, compute_effective_size(measure), None, None, SERIAL)
    cuts = np.array([tree.cut(n_clusters) for n_clusters in list_plausible_cuts(tree)], np.int32)
    nodes = np.searchsorted(np.flatnonzero(measure.weights), measure.find_nearest_point(X))
    return np.where(is_inlier, cuts.take(nodes, axis=1, mode="clip"), -1)


def _get_reference_labels(X: Matrix, weights: Array, metric: Metric, params: dict) -> Array:
    key = joblib.hash((X, weights, params)), metric
    labels = _cached_references.get(key)
    if labels is None:
        labels = compute_reference_labels(X, weights, metric, params)
        if len(_cached_references) >= _MAX_CACHED_REFERENCES:
            _cached_references.clear()
        _cached_references[key] = labels
    return labels


def _count_label_pairs(
    first_labels: Array, second_labels: Array, weights: Array
) -> sparse.csr_array:
    """Return the contingency table of two labelings."""
    rows = np.unique(first_labels, return_inverse=True)[1]
    columns = np.unique(second_labels, return_inverse=True)[1]
    return sparse.csr_array((weights, (rows, columns)))


def _compute_cut_agreement(labels: Array, reference_labels: Array, weights: Array) -> float:
    """Return the score against one cut. scikit-learn's Rand indices take no `weights`.

    Pairs are counted with replacement, so the scale of the weights has no effect.
    """
    table = _count_label_pairs(labels, reference_labels, weights / weights.sum())
    # The fractions of pairs that share a cluster in both labelings, and in each.
    joint_fraction = np.sum(table.data**2)
    label_fraction = np.sum(table.sum(axis=1) ** 2)
    reference_fraction = np.sum(table.sum(axis=0) ** 2)
    disagreement = label_fraction + reference_fraction - 2 * joint_fraction
    if reference_labels.max() < 1:
        return float(-disagreement)
    chance_fraction = label_fraction * reference_fraction
    return float(1 - disagreement / (label_fraction + reference_fraction - 2 * chance_fraction))


def compute_agreement(labels: Array, reference_labels: Array, weights: Array) -> float:
    """Return the best score of `labels` against a row of `reference_labels`."""
    return max(_compute_cut_agreement(labels, cut, weights) for cut in reference_labels)


def _is_sorted_fold(reference_labels: Array, is_held_out: Array) -> bool:
    """Return whether the held-out samples are significantly concentrated in some clusters."""
    table = _count_label_pairs(reference_labels, is_held_out, np.ones(len(is_held_out)))
    return bool(chi2_contingency(table.toarray()).pvalue < _SORTED_FOLD_ALPHA)


def score_clustering(
    training: LabeledSample | None,
    held_out: LabeledSample,
    metric: Metric,
    params: dict,
    refit: Callable[[Matrix, Array], Array] | None,
) -> float:
    """Score the labels of both samples. `refit` maps points and weights to a new fit's labels."""
    samples = [held_out] if training is None else [held_out, training]
    points = stack_rows([sample.points for sample in samples])
    rows, weights = _draw_rows(points, np.concatenate([sample.weights for sample in samples]))
    points = points[rows]
    labels = np.concatenate([sample.labels for sample in samples])[rows]
    reference_labels = _get_reference_labels(points, weights, metric, params)

    is_held_out = rows < len(held_out.weights)
    if refit is not None and _is_sorted_fold(reference_labels[0], is_held_out):
        # The fitted detector takes a held-out cluster for outliers.
        is_inlier = np.concatenate([sample.inlier_mask for sample in samples])[rows]
        is_inlier = np.where(is_held_out, reference_labels[0] >= 0, is_inlier)
        labels = np.full(len(rows), -1)
        labels[is_inlier] = refit(points[is_inlier], weights[is_inlier])
    return compute_agreement(labels, reference_labels, weights)
