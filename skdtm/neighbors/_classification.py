"""Classification by the DTM to each class, and detection of label errors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, TransformerMixin
from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d

from skdtm._base import atomic
from skdtm._measure.base import MetricEstimator
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric
from skdtm._measure.near_duplicates import estimate_sparse_spacing, merge_near_duplicates
from skdtm._measure.row_matching import compute_noise_rtol
from skdtm._tabular.column import is_missing_value
from skdtm._utils.arrays import Array, Matrix, generate_slices
from skdtm._utils.validation import (
    check_mass,
    check_option,
    check_order,
    check_output_size,
    check_weights,
)
from skdtm.neighbors._class_distances import ClassDistances, ClassMeasures
from skdtm.neighbors._frequent_points import fit_frequent_point_model
from skdtm.neighbors._label_noise import ClassEvidence, select_label_model

_MAX_CLASSES = 5000  # the transition matrix then takes 200 MB
_MAX_CHUNK_ENTRIES = 1 << 23  # DTM values held in memory at a time


def _find_unique_labels(y: Any) -> tuple[Array, Array]:
    if y is None:
        raise ValueError("DTMClassifier requires y to be passed, but the target y is None.")
    labels = column_or_1d(y, warn=True)
    if labels.dtype.kind == "f":
        assert_all_finite(labels, input_name="y")
        if (labels != labels.round()).any():
            raise ValueError(
                "Unknown label type: y is continuous, but a classifier requires discrete classes."
            )
    if labels.dtype == object and any(map(is_missing_value, labels)):
        raise ValueError("y has missing labels, such as NaN or None. Remove those samples.")
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:
        type_names = sorted({type(label).__name__ for label in labels})
        raise ValueError(
            f"y mixes the types {', '.join(type_names)}. Convert the labels to one type."
        ) from None


def encode_labels(y: Any, classes: Array) -> Array:
    """Return the index in `classes` of each label of `y`."""
    unique_labels, codes = _find_unique_labels(y)
    class_indices = {label: index for index, label in enumerate(classes.tolist())}
    unknown = [label for label in unique_labels.tolist() if label not in class_indices]
    if unknown:
        raise ValueError(f"y has labels that were not seen in fit, such as {unknown[0]!r}.")
    return np.array([class_indices[label] for label in unique_labels.tolist()], dtype=np.intp)[
        codes
    ]


def check_labels(y: Any, weights: Array) -> tuple[Array, Array]:
    """Return the classes with positive weight, and the class index of each label of those."""
    unique_labels, codes = _find_unique_labels(y)
    check_consistent_length(codes, weights)
    has_weight = np.bincount(codes, weights) > 0
    classes = unique_labels[has_weight]
    if len(classes) < 2:
        raise ValueError(
            "y has 1 class among the samples with positive sample_weight; expected at least 2."
        )
    if len(classes) > _MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} classes, past the limit of {_MAX_CLASSES:,}, set to bound "
            "memory. Merge the rare classes."
        )
    return classes, (np.cumsum(has_weight) - 1)[codes]


class DTMClassifier(ClassifierMixin, TransformerMixin, MetricEstimator):
    """Classify samples by their distance to the measure of each class, and find label errors.

    The DTM to each class uses the same mass `m` of its nearest samples. The nearer a class is, the
    more probable it is. The rate of that decay, and the probability of each wrong label for each
    class, are fitted to the training labels. A query that coincides with a training sample excludes
    that sample and its duplicates, so its features do not leak its label, and the label is assessed
    from the other samples. Where many training samples are equal, such as all-zero rows, the
    frequencies of their labels enter the probabilities. A hub, which is a point that is among the
    nearest neighbors of many samples, is excluded from every DTM if that predicts the labels
    better. In high dimensions, the all-zero row is a hub.

    Parameters
    ----------
    m : "auto" or float, default="auto"
        The mass to use from each class, as a fraction of the total training weight. A smaller class
        is used entirely. ``"auto"`` selects among 1, 2, 4 ... 128 samples by likelihood.
    q : float, default=2
        Order of the power mean, at least 1.
    metric : str or callable, default="euclidean"
        As in :class:`DTMTransformer`.
    metric_params : dict, default=None
        Arguments of the metric.
    n_jobs : int, default=None
        Number of joblib workers.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels with positive weight, sorted. There are at most 5,000.
    mass_ : float
        The `m` in use.
    label_noise_ : ndarray of shape (n_classes, n_classes)
        Entry (i, j) is the probability that a sample of class i has the label j.
    points_ : ndarray or sparse array of shape (n_points, n_features), or None
        The unique training samples with positive weight. None if the metric is precomputed.
    weights_ : ndarray of shape (n_points,)
        Total weight of each point.
    effective_metric_params_ : dict
        `metric_params`, with the parameters estimated from the training samples.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Names of the features seen in `fit`, if `X` had any.

    See Also
    --------
    OutlierFilter : With this as its detector, it trains a model without mislabeled samples.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skdtm import DTMClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> y[0] = 7  # it is a zero
    >>> model = DTMClassifier().fit(X, y)
    >>> int(model.label_errors(X, y).argmax())
    0
    >>> model.predict(X[:3])
    array([0, 1, 2])
    """

    def __init__(
        self,
        m: float | str = "auto",
        *,
        q: float = 2,
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.m = m
        self.q = q
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _check_mass(self) -> float | None:
        if isinstance(self.m, str):
            check_option(self.m, "m", ["auto"])
            return None
        return check_mass(self.m)

    @atomic
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Store the classes, and fit the probabilities.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples, or their square matrix of distances.
        y : array-like of shape (n_samples,)
            Their labels, some of which may be wrong.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights, interpreted as repetition counts.

        Returns
        -------
        DTMClassifier
            This estimator.
        """
        mass = self._check_mass()
        self._q_ = check_order(self.q)
        X, weights = self._check_training(X, sample_weight)
        self.classes_, codes = check_labels(y, weights)

        workers = self._get_workers()
        measure, inverse = EmpiricalMeasure.from_samples(
            X, weights, self.metric, self.metric_params
        )
        measure, merged_inverse = merge_near_duplicates(measure, workers)
        rows = np.flatnonzero(weights)
        class_measures = ClassMeasures(
            measure,
            class_indices=codes[rows],
            point_indices=merged_inverse[inverse[rows]],
            weights=weights[rows],
            spacing=estimate_sparse_spacing(measure, workers),
            noise_rtol=compute_noise_rtol(X.shape[1]),
            hub_indices=np.empty(0, np.intp),
        )

        class_measures, masses, self._label_model_, _ = select_label_model(
            class_measures, mass, self._q_, workers
        )
        self.mass_ = float(masses[-1])
        self._masses_ = masses * measure.weights.sum()
        self._frequent_point_model_ = fit_frequent_point_model(
            class_measures, self._label_model_, self._masses_, self._q_, workers
        )
        self._store_measure(measure, X)
        self._class_measures_ = replace(class_measures, measure=self._measure_)
        return self

    @property
    def label_noise_(self) -> Array:
        return self._label_model_.transition_matrix

    def _generate_distances(self, X: Matrix) -> Iterator[tuple[slice, ClassDistances]]:
        masses = self._masses_
        for rows in generate_slices(
            X.shape[0], _MAX_CHUNK_ENTRIES // (len(masses) * len(self.classes_))
        ):
            yield (
                rows,
                self._class_measures_.compute_distances(
                    X[rows], masses, self._q_, self._get_workers()
                ),
            )

    def _generate_evidence(
        self, X: Matrix, labels: Array | None = None
    ) -> Iterator[tuple[slice, ClassEvidence]]:
        for rows, class_distances in self._generate_distances(X):
            counts = np.zeros(1)
            if self._label_model_.duplicate_weight > 0:
                chunk_labels = None if labels is None else labels[rows]
                counts = self._class_measures_.count_labels(
                    self._class_measures_.find_equal_points(X[rows]), chunk_labels
                )
            yield rows, ClassEvidence.from_distances(class_distances, self._masses_, counts)

    def _compute_label_proba(self, evidence: ClassEvidence) -> Array:
        return self._frequent_point_model_.compute_label_proba(self._label_model_, evidence)

    def _allocate_output(self, X: Matrix) -> Array:
        check_output_size(X.shape[0], len(self.classes_), "Pass fewer samples at a time.")
        return np.empty((X.shape[0], len(self.classes_)))

    def transform(self, X: ArrayLike) -> Array:
        """Compute the DTM to each class, excluding the training samples that match a query.

        `fit_transform` therefore gives the same result. A class that is excluded entirely gets the
        largest distance among the other classes.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            One column for each of `classes_`.
        """
        queries = self._check_queries(X)
        distances = self._allocate_output(queries)
        for rows, class_distances in self._generate_distances(queries):
            values = class_distances.values[-1]
            max_distances = values.max(axis=1, keepdims=True)
            distances[rows] = np.where(class_distances.available_weights > 0, values, max_distances)
        return distances

    def predict_proba(self, X: ArrayLike) -> Array:
        """Compute the probability of each label, under the label noise of the training set.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            One column for each of `classes_`.
        """
        queries = self._check_queries(X)
        probabilities = self._allocate_output(queries)
        for rows, evidence in self._generate_evidence(queries):
            probabilities[rows] = self._compute_label_proba(evidence)
        return probabilities

    def predict(self, X: ArrayLike) -> Array:
        """Predict the most probable label.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries,)
            Labels.
        """
        queries = self._check_queries(X)
        codes = np.empty(queries.shape[0], dtype=np.intp)
        for rows, evidence in self._generate_evidence(queries):
            codes[rows] = self._compute_label_proba(evidence).argmax(axis=1)
        return self.classes_[codes]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`, for labels of any type.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.
        y : array-like of shape (n_queries,)
            Their labels.
        sample_weight : array-like of shape (n_queries,), default=None
            Sample weights, interpreted as repetition counts.

        Returns
        -------
        float
            The weighted fraction of samples that are classified correctly.
        """
        predictions = self.predict(X)
        labels = column_or_1d(y)
        check_consistent_length(predictions, labels)
        is_correct = predictions.astype(object) == labels.astype(object)
        return float(np.average(is_correct, weights=check_weights(sample_weight, len(labels))))

    def label_errors(self, X: ArrayLike, y: ArrayLike) -> Array:
        """Compute the probability that each sample's label is wrong.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Training samples or new ones, or their distances to the training samples.
        y : array-like of shape (n_queries,)
            Their labels, which must be among `classes_`.

        Returns
        -------
        ndarray of shape (n_queries,)
            Above 0.5, the label is more likely wrong than right.
        """
        queries = self._check_queries(X)
        labels = encode_labels(y, self.classes_)
        check_consistent_length(queries, labels)
        errors = np.empty(len(labels))
        for rows, evidence in self._generate_evidence(queries, labels):
            errors[rows] = self._frequent_point_model_.compute_error_proba(
                self._label_model_, evidence, labels[rows]
            )
        return errors

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Name the columns after the classes, as in ``dtm_setosa``.

        Parameters
        ----------
        input_features : array-like of str, default=None
            Only checked against the names seen in `fit`.

        Returns
        -------
        ndarray of str
            One name for each of `classes_`.
        """
        self._check_input_features(input_features)
        return np.array([f"dtm_{label}" for label in self.classes_], dtype=object)
