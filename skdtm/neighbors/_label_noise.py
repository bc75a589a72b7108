"""The label-noise model: class and label probabilities from the DTM to each class, and its fit.

Let d_c be the geometric mean of the DTMs to class c at the masses m, m / 2, m / 4 and so on. It has
less variance than at a small mass, and less bias than at a large one. With s_c the geometric mean
of the fractions of those masses that the class can supply,

    P(true class c) is proportional to s_c / d_c^b,
    P(label l) = sum over c of P(true class c) T[c, l].

The first line is a density estimate, in which the inverse temperature b acts as the dimension. T is
the transition matrix. If independent samples are expected to coincide, the label of each duplicate
is added to the first line, with the weight g.

The model is fitted by maximum likelihood on a subsample, which also selects the mass. First b, g
and a symmetric noise rate are fitted jointly. Then T is fitted by EM, alternating with b. T has
many entries, so each of its rows is shrunk towards the symmetric noise, by an amount chosen by
leave-one-out likelihood.

Systematic label errors can also be explained as overlapping classes, with a small b and no noise.
That is a worse local maximum, but starting from symmetric noise converges to it. So a second
initialization has a large b.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import minimize, minimize_scalar
from scipy.special import softmax

from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers, limit_blas_threads
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import sample_systematic
from skdtm.neighbors._class_distances import (
    MAX_COPY_FRACTION,
    ClassDistances,
    ClassMeasures,
    estimate_expected_duplicate_fraction,
    has_mixed_labels,
)
from skdtm.neighbors._hubs import find_hubs

_MIN_LOG_ARGUMENT = 1e-300


class ClassEvidence(NamedTuple):
    """The inputs of `LabelModel`. Each array has shape (n_queries, n_classes)."""

    log_distances: Array  # minus each row's minimum
    log_mass_fractions: Array
    counts: Array  # weight of the training samples equal to the query, without its own label
    matched_weights: Array  # as in `ClassDistances`

    @classmethod
    def from_distances(
        cls, class_distances: ClassDistances, masses: Array, counts: Array
    ) -> ClassEvidence:
        log_distances = np.log(class_distances.values.clip(_MIN_LOG_ARGUMENT)).mean(axis=0)
        mass_fractions = (class_distances.available_weights / masses[:, None, None]).clip(
            _MIN_LOG_ARGUMENT, 1
        )
        log_mass_fractions = np.log(mass_fractions).mean(axis=0)

        # A class whose whole weight coincides with the query has no distance. It is accepted,
        # unless the same point also has the label of a class that does have one. A class of hubs
        # has no distance either, and is ruled out for the queries that it does not match.
        is_fully_excluded = class_distances.available_weights == 0
        has_match = class_distances.matched_weights > 0
        has_competing_class = (has_match & ~is_fully_excluded).any(axis=1, keepdims=True)
        is_fully_matched = is_fully_excluded & has_match
        is_accepted = is_fully_matched.any(axis=1, keepdims=True) & ~has_competing_class
        is_ruled_out = np.where(is_accepted, ~is_fully_matched, is_fully_excluded)
        log_mass_fractions[is_fully_excluded] = 0
        log_mass_fractions[is_ruled_out] = -np.inf
        log_distances = np.where(
            is_fully_excluded, log_distances.max(axis=1, keepdims=True), log_distances
        )
        log_distances -= log_distances.min(axis=1, keepdims=True)
        return cls(log_distances, log_mass_fractions, counts, class_distances.matched_weights)


@serializable
@dataclass(frozen=True)
class LabelModel:
    inverse_temperature: float  # b
    duplicate_weight: float  # g
    transition_matrix: Array  # T

    def compute_class_proba(self, evidence: ClassEvidence) -> Array:
        probabilities = softmax(
            evidence.log_mass_fractions - self.inverse_temperature * evidence.log_distances, axis=1
        )
        if self.duplicate_weight == 0:
            return probabilities
        probabilities += self.duplicate_weight * evidence.counts
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def compute_label_proba(self, evidence: ClassEvidence) -> Array:
        return self.compute_class_proba(evidence) @ self.transition_matrix

    def compute_joint_proba(self, evidence: ClassEvidence, labels: Array) -> Array:
        """Return P(true class c, observed label) for each of `labels` and each class c."""
        return self.compute_class_proba(evidence) * self.transition_matrix.T[labels]


_PRIOR_COUNTS = (8, 32, 128)  # candidate pseudo-counts of symmetric noise, per class
_RESTART_FACTOR = 4  # ratio of b in the second initialization to b in the first
_N_ALTERNATIONS = 2
_MAX_EM_ITER = 20
_EM_TOL = 1e-5  # EM stops when the loss changes by less than this
_LOG_INVERSE_TEMPERATURE_BOUNDS = (-3.0, 9.0)


class FitResult(NamedTuple):
    loss: float
    model: LabelModel


def _make_symmetric_noise(noise_rate: float, n_classes: int) -> Array:
    transition_matrix = np.full((n_classes, n_classes), noise_rate / (n_classes - 1))
    np.fill_diagonal(transition_matrix, 1 - noise_rate)
    return transition_matrix


@dataclass(frozen=True)
class LabelLikelihood:
    """The likelihood of `labels`, whose `weights` count independent observations."""

    evidence: ClassEvidence
    labels: Array
    weights: Array

    @property
    def _noise_rate_bounds(self) -> tuple[float, float]:
        """The noise rate's range. Half an error cannot be ruled out, so no probability is 0."""
        return 0.5 / (self.weights.sum() + 1), 0.5

    def _compute_mean_loss(self, joint: Array) -> float:
        return -float(np.average(np.log(joint.sum(axis=1)), weights=self.weights))

    def _compute_loss(self, model: LabelModel) -> float:
        return self._compute_mean_loss(model.compute_joint_proba(self.evidence, self.labels))

    def _fit_symmetric_noise(self, max_duplicate_weight: float) -> LabelModel:
        n_classes = self.evidence.log_distances.shape[1]

        def build_model(log_params: Array) -> LabelModel:
            inverse_temperature, noise_rate, duplicate_fraction = np.exp(log_params)
            return LabelModel(
                inverse_temperature,
                duplicate_fraction * max_duplicate_weight,
                _make_symmetric_noise(noise_rate, n_classes),
            )

        log_rates = np.log(self._noise_rate_bounds)
        result = minimize(
            lambda log_params: self._compute_loss(build_model(log_params)),
            x0=[1.5, log_rates.mean(), -1],
            bounds=[_LOG_INVERSE_TEMPERATURE_BOUNDS, log_rates, (-12, 0)],
            options={"ftol": 1e-7},
        )
        return build_model(result.x)

    def _fit_transition_matrix(self, model: LabelModel, prior: Array) -> FitResult:
        """Fit T by EM from `model`. `prior` holds the pseudo-counts per class and label."""
        class_proba = model.compute_class_proba(self.evidence)
        rows = np.arange(len(self.labels))
        label_weights = sparse.csr_array(
            (self.weights, (self.labels, rows)), (len(prior), len(rows))
        )
        transition_matrix = model.transition_matrix
        previous_loss = np.inf
        for _ in range(_MAX_EM_ITER):
            posteriors = class_proba * transition_matrix.T[self.labels]
            loss = self._compute_mean_loss(posteriors)
            posteriors /= posteriors.sum(axis=1, keepdims=True)
            counts = (label_weights @ posteriors).T + prior
            transition_matrix = counts / counts.sum(axis=1, keepdims=True)
            if abs(previous_loss - loss) < _EM_TOL:
                break
            previous_loss = loss

        # The correct label must be more frequent than any other one. Otherwise T would permute the
        # classes.
        is_diagonal_max = transition_matrix.argmax(axis=1) == np.arange(len(transition_matrix))
        if np.average(is_diagonal_max[self.labels], weights=self.weights) <= 0.5:
            return FitResult(self._compute_loss(model), model)

        self_counts = posteriors * self.weights[:, None]
        leave_one_out_counts = np.maximum(counts.T[self.labels] - self_counts, prior.T[self.labels])
        loss = self._compute_mean_loss(
            class_proba * leave_one_out_counts / (counts.sum(axis=1) - self_counts)
        )
        return FitResult(loss, replace(model, transition_matrix=transition_matrix))

    def _fit_inverse_temperature(self, model: LabelModel) -> LabelModel:
        def compute_loss(log_inverse_temperature: float) -> float:
            return self._compute_loss(
                replace(model, inverse_temperature=np.exp(log_inverse_temperature))
            )

        result = minimize_scalar(
            compute_loss, bounds=_LOG_INVERSE_TEMPERATURE_BOUNDS, options={"xatol": 1e-3}
        )
        return replace(model, inverse_temperature=np.exp(result.x))

    def _make_restart_model(self, model: LabelModel) -> LabelModel:
        """Return an initialization with a larger b, and its error rate as the noise rate."""
        restart_model = replace(
            model, inverse_temperature=_RESTART_FACTOR * model.inverse_temperature
        )
        is_misclassified = (
            restart_model.compute_class_proba(self.evidence).argmax(axis=1) != self.labels
        )
        noise_rate = np.clip(
            np.average(is_misclassified, weights=self.weights), *self._noise_rate_bounds
        )
        return replace(
            restart_model,
            transition_matrix=_make_symmetric_noise(noise_rate, len(model.transition_matrix)),
        )

    def _fit_alternating(self, model: LabelModel) -> FitResult:
        symmetric_noise = model.transition_matrix
        for _ in range(_N_ALTERNATIONS):
            fits = [
                self._fit_transition_matrix(model, prior_count * symmetric_noise)
                for prior_count in _PRIOR_COUNTS
            ]
            best = min(fits, key=lambda fit: fit.loss)
            model = self._fit_inverse_temperature(best.model)
        return FitResult(best.loss, model)

    def fit(self, max_duplicate_weight: float) -> FitResult:
        symmetric_model = self._fit_symmetric_noise(max_duplicate_weight)
        fits = (
            self._fit_alternating(symmetric_model),
            self._fit_alternating(self._make_restart_model(symmetric_model)),
        )
        return min(fits, key=lambda fit: fit.loss)


_MAX_NEIGHBORS = 128  # maximum mass for m="auto", in samples. Each doubling slows the search.
# Masses per model. More oversmooth the classes of a large data set, and fewer flag correct labels.
_MAX_MASSES = 5
_MAX_WEIGHT_RATIO = 10  # cap on a point's weight, relative to the median
_MAX_SAMPLE_SIZE = 8192  # more samples barely change so few parameters
_MAX_SAMPLE_ENTRIES = 1 << 21  # maximum n_samples * n_classes, to bound memory
_LOSS_ATOL = 1e-6  # losses within this are tied, and the smallest mass is selected
_MIN_HUB_GAIN = 3  # in log-likelihood, to exclude the hubs


class ModelSelection(NamedTuple):
    measures: ClassMeasures
    masses: Array  # fractions of the total weight, ascending to `m`
    model: LabelModel
    log_likelihood: float


def _sample_labeled_points(
    measures: ClassMeasures, weight_cap_factor: Array
) -> tuple[Array, Array, Array]:
    """Return sampled point indices, their labels, and the weight that each represents.

    Rare classes are oversampled. `weight_cap_factor` multiplies each point's weight.
    """
    order = measures.measure.geometric_order
    pairs = sparse.coo_array(measures.class_weights[:, order].sorted_indices())
    point_indices = order[pairs.col]
    weights = pairs.data * weight_cap_factor[point_indices]
    size = min(_MAX_SAMPLE_SIZE, _MAX_SAMPLE_ENTRIES // measures.class_weights.shape[0])
    oversampling_factors = np.bincount(pairs.row, weights)[pairs.row] ** -0.5
    selected, sample_weights = sample_systematic(weights * oversampling_factors, size)
    return (
        point_indices[selected],
        pairs.row[selected],
        sample_weights / oversampling_factors[selected],
    )


def _make_mass_grid(mass: float, min_mass: float) -> Array:
    """Return `mass`, `mass / 2` and so on down to `min_mass`, in ascending order."""
    n_halvings = max(0, int(np.log2(mass / min_mass) + 1e-9))
    return mass / 2.0 ** np.arange(n_halvings, -1, -1)


def _select_mass(
    measures: ClassMeasures, mass: float | None, q: float, workers: Workers
) -> ModelSelection:
    """Return the maximum-likelihood model at `mass`, or at the best mass if it is None."""
    measure = measures.measure
    total_weight = measure.weights.sum()
    n_distinct = measures.count_distinct_points()
    # Repeats of an observation add no evidence, but independent samples that coincide do.
    expected_duplicate_fraction = estimate_expected_duplicate_fraction(measure)
    n_coincident = expected_duplicate_fraction * max(total_weight - n_distinct, 0)

    # Cap the weights, so that one point dominates neither the mass of a sample nor the likelihood.
    max_weight = _MAX_WEIGHT_RATIO * measures.compute_median_point_weight()
    weight_cap_factor = max_weight / np.maximum(measure.duplicate_weights, max_weight)
    sample_mass = measure.weights @ weight_cap_factor / n_distinct / total_weight
    if mass is None:
        masses = _make_mass_grid(_MAX_NEIGHBORS * sample_mass, sample_mass)
        max_class_mass = measures.class_weights.sum(axis=1).max() / total_weight
        masses = masses[masses <= max(max_class_mass, sample_mass) * (1 + 1e-9)]
        windows = [slice(max(0, end - _MAX_MASSES), end) for end in range(1, len(masses) + 1)]
    else:
        masses = _make_mass_grid(mass, sample_mass)[-_MAX_MASSES:]
        windows = [slice(None)]

    point_factors = weight_cap_factor + expected_duplicate_fraction * (1 - weight_cap_factor)
    point_indices, labels, weights = _sample_labeled_points(measures, point_factors)
    class_distances = measures.compute_distances(
        measure.rows[point_indices], masses * total_weight, q, workers
    )

    # The labels of a frequent point predict each other (see `_frequent_points`), and would look
    # like noise to this model. Keep only the fraction that g accounts for.
    matched_weights = class_distances.matched_weights
    matched_totals = matched_weights.sum(axis=1)
    is_independent = has_mixed_labels(matched_weights) | (
        matched_totals >= MAX_COPY_FRACTION * total_weight
    )
    is_frequent = is_independent & (matched_totals > max_weight)
    if not is_frequent.all():
        weights[is_frequent] *= (
            expected_duplicate_fraction / point_factors[point_indices[is_frequent]]
        )
    weights *= (min(n_distinct, len(point_indices)) + n_coincident) / weights.sum()
    counts = measures.count_labels(point_indices, labels)

    def fit_window(window: slice) -> FitResult:
        window_distances = class_distances._replace(values=class_distances.values[window])
        evidence = ClassEvidence.from_distances(
            window_distances, masses[window] * total_weight, counts
        )
        return LabelLikelihood(evidence, labels, weights).fit(expected_duplicate_fraction)

    with limit_blas_threads():
        fits = [fit_window(window) for window in windows]
    losses = np.array([loss for loss, _ in fits])
    best = int(np.argmax(losses <= losses.min() + _LOSS_ATOL))
    log_likelihood = -losses[best] * weights.sum()
    return ModelSelection(measures, masses[windows[best]], fits[best].model, log_likelihood)


def select_label_model(
    measures: ClassMeasures, mass: float | None, q: float, workers: Workers
) -> ModelSelection:
    """Return the model of `_select_mass`, without the hubs if that predicts the labels better.

    With discrete features, a frequent point is a hub that does predict its neighbors' labels.
    """
    selection = _select_mass(measures, mass, q, workers)
    hub_indices = find_hubs(measures.measure, measures.compute_median_point_weight(), workers)
    if len(hub_indices) == 0:
        return selection
    without_hubs = _select_mass(replace(measures, hub_indices=hub_indices), mass, q, workers)
    gain = without_hubs.log_likelihood - selection.log_likelihood
    return without_hubs if gain > _MIN_HUB_GAIN else selection
