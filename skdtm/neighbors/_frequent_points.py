"""Probabilities at a point that many training samples share, such as the all-zero row.

The DTM excludes those samples, yet their labels are better evidence than their neighbors are. With
n_l of them labeled l, n in total, and P the probabilities of the `LabelModel`,

    P(label l | counts) = (n_l + a P(l)) / (n + a).

This is the posterior mean under a Dirichlet prior, whose strength a is fitted by maximum marginal
likelihood. It is large if the neighbors already explain the counts.

Equal samples with mixed labels were labeled independently. Those with one label may instead be
copies of one sample. They still predict the label of the next such row, but they do not show that
it is correct, unless they make up too much of the training set to be one error.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import gammaln

from skdtm._search.reduction import MASS_RTOL
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import sample_systematic
from skdtm.neighbors._class_distances import MAX_COPY_FRACTION, ClassMeasures, has_mixed_labels
from skdtm.neighbors._label_noise import ClassEvidence, LabelModel

_MIN_COUNT = 10  # of a frequent point; the labels of fewer samples are noisier than the neighbors
_MAX_SAMPLE_SIZE = 256  # points on which the one parameter is fitted
_LOG_PRIOR_COUNT_BOUNDS = (0.0, 7.0)


@serializable
@dataclass(frozen=True)
class FrequentPointModel:
    """The minimum weights of a point whose labels are counted, and the prior of the counts."""

    observation_weight: float  # the weight that counts as one sample
    min_weight: float
    min_trusted_weight: float  # for label errors, if the labels of the point are all equal
    prior_count: float = 1.0  # a

    def count_labels(self, matched_weights: Array, min_weight: Array | float) -> Array:
        """Return `matched_weights` in samples, with zeros in the rows below `min_weight`."""
        is_counted = matched_weights.sum(axis=1) >= min_weight * (1 - MASS_RTOL)
        return matched_weights * is_counted[:, None] / self.observation_weight

    def _update_proba(self, prior_proba: Array, counts: Array) -> Array:
        relative_counts = counts / self.prior_count
        return (prior_proba + relative_counts) / (1 + relative_counts.sum(axis=1, keepdims=True))

    def compute_label_proba(self, label_model: LabelModel, evidence: ClassEvidence) -> Array:
        counts = self.count_labels(evidence.matched_weights, self.min_weight)
        return self._update_proba(label_model.compute_label_proba(evidence), counts)

    def compute_error_proba(
        self, label_model: LabelModel, evidence: ClassEvidence, labels: Array
    ) -> Array:
        """Return P(true class != label, given the label) for each of `labels`."""
        entries = np.arange(len(labels)), labels
        is_mixed = has_mixed_labels(evidence.matched_weights)
        min_weights = np.where(is_mixed, self.min_weight, self.min_trusted_weight)
        counts = self.count_labels(evidence.matched_weights, min_weights)
        counts[entries] = (counts[entries] - 1).clip(0)
        class_proba = label_model.compute_class_proba(evidence)
        transitions = label_model.transition_matrix.T[labels]
        label_proba = self._update_proba(class_proba @ label_model.transition_matrix, counts)

        # The label frequencies stand for those of the classes, to first order in the noise rate.
        transitions[entries] = 0
        error_proba = np.vecdot(self._update_proba(class_proba, counts), transitions)
        return np.minimum(error_proba / label_proba[entries], 1)


def _fit_prior_count(counts: Array, prior_proba: Array, weights: Array) -> float:
    """Return the prior count that maximizes the Dirichlet-multinomial likelihood of `counts`."""

    def compute_loss(log_prior_count: float) -> float:
        prior_counts = np.exp(log_prior_count) * prior_proba
        label_terms = gammaln(prior_counts + counts) - gammaln(prior_counts)
        total = np.exp(log_prior_count)
        total_terms = gammaln(total + counts.sum(axis=1)) - gammaln(total)
        return float(np.average(total_terms - label_terms.sum(axis=1), weights=weights))

    return float(np.exp(minimize_scalar(compute_loss, bounds=_LOG_PRIOR_COUNT_BOUNDS).x))


def fit_frequent_point_model(
    measures: ClassMeasures, label_model: LabelModel, masses: Array, q: float, workers: Workers
) -> FrequentPointModel:
    """Fit the model of the labels at frequent points. `masses` are the weights of `label_model`."""
    measure = measures.measure
    median_weight = measures.compute_median_point_weight()
    unit_weight = min(1.0, median_weight)
    order = measure.geometric_order[measure.weights[measure.geometric_order] > 0]
    min_candidate_weight = _MIN_COUNT * unit_weight * (1 - MASS_RTOL)
    candidates = order[measure.duplicate_weights[order] >= min_candidate_weight]
    if len(candidates) == 0:
        return FrequentPointModel(median_weight, np.inf, np.inf)

    positions, sample_weights = sample_systematic(measure.weights[candidates], _MAX_SAMPLE_SIZE)
    point_indices = candidates[positions]
    point_counts = sample_weights / measure.duplicate_weights[point_indices]
    distances = measures.compute_distances(measure.rows[point_indices], masses, q, workers)
    is_mixed = has_mixed_labels(distances.matched_weights)

    # The median point is one sample at any scale of the weights, unless it has several labels.
    is_median_mixed = point_counts @ is_mixed > measures.count_distinct_points() / 2
    observation_weight = unit_weight if is_median_mixed else median_weight
    min_weight = _MIN_COUNT * observation_weight
    model = FrequentPointModel(observation_weight, min_weight, min_weight)
    counts = model.count_labels(distances.matched_weights, min_weight)
    point_counts *= counts.any(axis=1)

    # If most frequent points have mixed labels, the others were labeled independently too.
    if point_counts @ is_mixed <= point_counts.sum() / 2:
        min_trusted_weight = max(min_weight, MAX_COPY_FRACTION * measure.weights.sum())
        model = replace(model, min_trusted_weight=min_trusted_weight)
    if not point_counts.any():
        return model
    equal_point_weights = measures.count_labels(point_indices, None)
    evidence = ClassEvidence.from_distances(distances, masses, equal_point_weights)
    prior_count = _fit_prior_count(counts, label_model.compute_label_proba(evidence), point_counts)
    return replace(model, prior_count=prior_count)
