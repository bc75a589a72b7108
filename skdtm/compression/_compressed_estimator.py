"""A meta-estimator that fits a slow estimator on a compression of the training data."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context, get_config
from sklearn.base import OneToOneFeatureMixin, clone, is_classifier, is_regressor
from sklearn.callback import with_callbacks
from sklearn.compose import ColumnTransformer
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from skdtm._base import atomic
from skdtm._meta.base import (
    BaseMetaEstimator,
    make_inner_attribute_check,
    predicts_as_clusterer,
    wraps_clusterer,
)
from skdtm._meta.candidate_fits import (
    FitData,
    accepts_sample_weight,
    favors_rare_classes,
    get_class_weights,
    is_worse_when_scaled,
    prepare_fit,
    select_best_fit,
)
from skdtm._meta.cluster_assignment import EUCLIDEAN_METRIC_SPEC, is_pairwise
from skdtm._meta.indexing import find_per_sample_params, replace_float_values, requires_row_support
from skdtm._meta.introspection import (
    fit_cluster_labels,
    flatten_steps,
    is_clustering_estimator,
    make_weight_params,
    uses_targets,
)
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.callbacks import FitTask, report_fit
from skdtm._utils.dataframe import take_rows
from skdtm._utils.validation import check_count, check_input, check_weights
from skdtm.compression._compressor import MeasureCompressor
from skdtm.compression._training_set import (
    ClassSamples,
    CompressFunction,
    TrainingSet,
    compute_feature_scales,
    embed_samples,
    scale_features,
)


class TrainingData(NamedTuple):
    """The training data, with conversion of points to the container type of `X`."""

    X: Any  # in the container type that was passed to `fit`
    X_checked: Matrix
    y: Array | None

    def make_fit_data(self, training_set: TrainingSet, weighted: bool) -> FitData:
        X = take_rows(self.X, training_set.source_indices)
        if not training_set.is_subset:
            X = replace_float_values(X, training_set.points)
        y = None if self.y is None else self.y[training_set.source_indices]
        return FitData(X, y, training_set.weights if weighted else None)

    def make_train_validation_pair(
        self, training_set: TrainingSet, validation_set: TrainingSet, scales: Array | None = None
    ) -> tuple[FitData, FitData]:
        """Return training and validation data, with the features divided by `scales` if given."""
        if scales is not None:
            training_set = training_set._replace(
                points=scale_features(training_set.points, scales), is_subset=False
            )
            validation_set = validation_set._replace(
                points=scale_features(validation_set.points, scales), is_subset=False
            )
        return self.make_fit_data(training_set, weighted=False), self.make_fit_data(
            validation_set, weighted=True
        )


_N_SCALING_SAMPLES = 256  # used to test whether the estimator needs unscaled features
_N_VALIDATION_SAMPLES = 2048  # used to compare the candidate fits


class _FitCandidate(NamedTuple):
    training_set: TrainingSet
    uses_weights: bool


def _make_validation_set(classes: ClassSamples) -> TrainingSet:
    """Return weighted validation samples. Rare classes are oversampled so they can be scored."""
    return classes.sample_systematically(_N_VALIDATION_SAMPLES, power=0.5)


def _encode_classes(y: Array) -> Array:
    """Return a class index per sample. For 2-D `y`, each combination of labels is one class."""
    class_indices = np.zeros(len(y), dtype=np.intp)
    for column in y.reshape(len(y), -1).T:
        inverse = np.unique(column, return_inverse=True)[1]
        class_indices = np.unique(class_indices * len(y) + inverse, return_inverse=True)[1]
    return class_indices


class CompressedEstimator(BaseMetaEstimator):
    """Fit an estimator on K weighted points that represent the training data.

    A classifier gets a compression of each class, with points in proportion to the class sizes, or
    equally many if its ``class_weight`` favors rare classes. A regressor gets original samples,
    selected jointly with their targets. Either is fitted with the weights, without them, and on a
    systematic sample, in that order. The first fit that no other clearly outperforms on the
    training data is kept. A clusterer labels every sample. If the columns of a data frame do not
    all have the same float dtype, the points are rows of it, so that each column keeps its dtype.

    Parameters
    ----------
    estimator : estimator
        A classifier, regressor, clusterer or transformer. It is cloned. If it takes no
        ``sample_weight``, the points are given equal weights.
    compressor : MeasureCompressor, default=None
        Its ``n_clusters`` is the total K. None is ``MeasureCompressor(256, random_state=0)``, whose
        parameters can still be set and searched, as in ``compressor__n_clusters``. If
        K >= n_samples, the estimator is fitted on the samples themselves.

    Attributes
    ----------
    estimator_ : estimator
        The estimator, fitted on the points.
    points_ : ndarray or sparse array of shape (n_points, n_features)
        At most K points, within the range of each feature.
    targets_ : ndarray of shape (n_points,) or (n_points, n_targets), or None
        Their classes or targets.
    weights_ : ndarray of shape (n_points,)
        Their weights, which sum to the number of samples, or to the total sample weight. With
        ``class_weight="balanced"``, each class may have an equal fraction of that sum.
    weighted_ : bool
        Whether `estimator_` was fitted with those weights.
    labels_ : ndarray of shape (n_samples,)
        For a clusterer, the label of each training sample.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Names of the features seen in `fit`, if `X` has column names.

    References
    ----------
    G. Turinici, "Measure compression in generative and unsupervised learning", slides, 2021.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn.svm import SVC
    >>> from skdtm import CompressedEstimator
    >>> X, y = load_digits(return_X_y=True)
    >>> model = CompressedEstimator(SVC()).set_params(compressor__n_clusters=60).fit(X, y)
    >>> model.points_.shape, model.score(X, y) > 0.95
    ((60, 64), True)
    """

    _PREPROCESSOR_PARAM = "compressor"

    def __init__(self, estimator: Any, *, compressor: MeasureCompressor | None = None) -> None:
        self.estimator = estimator
        self.compressor = compressor

    def _make_default_preprocessor(self) -> MeasureCompressor:
        return MeasureCompressor(256, random_state=0)

    def _check_params(self) -> None:
        if not isinstance(self._get_preprocessor(), MeasureCompressor):
            raise TypeError(f"compressor must be a MeasureCompressor; got {self.compressor!r}.")
        check_count(self._get_preprocessor().n_clusters, "n_clusters")
        if is_pairwise(self.estimator):
            raise ValueError(
                "CompressedEstimator creates new points, so estimator must accept features, "
                f"not a precomputed matrix; got {self.estimator!r}."
            )

    def _check_targets(self, y: Any, X_checked: Matrix) -> Array | None:
        tags = get_tags(flatten_steps(self.estimator)[-1])
        if y is None and tags.target_tags.required:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        if y is None or not uses_targets(self.estimator):
            return None
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        if y.ndim == 2 and y.shape[1] == 1 and not tags.target_tags.multi_output:
            y = column_or_1d(y, warn=True)
        check_consistent_length(X_checked, y)
        if is_classifier(self.estimator):
            check_classification_targets(y)
        return y

    def _has_continuous_target(self, y: Array | None) -> bool:
        if y is None or is_classifier(self.estimator):
            return False
        # A transformer such as SelectKBest does not declare its target type, so use the dtype.
        return is_regressor(self.estimator) or y.dtype.kind == "f"

    def _needs_row_support(self, data: TrainingData) -> bool:
        return self._has_continuous_target(data.y) or requires_row_support(data.X)

    def _group_by_class(self, data: TrainingData, weights: Array, scaled: bool) -> ClassSamples:
        labels = np.zeros(len(weights))
        targets = None
        if self._has_continuous_target(data.y):
            targets = data.y
        elif data.y is not None:
            labels = _encode_classes(data.y)
        scales = (
            compute_feature_scales(data.X_checked, weights)
            if scaled
            else np.ones(data.X_checked.shape[1])
        )
        embedding = embed_samples(data.X_checked, scales, targets, weights)
        return ClassSamples.from_samples(data.X_checked, scales, embedding, labels, weights)

    def _compute_n_points(self, classes: ClassSamples, weights: Array) -> int:
        # More points than observations would only change the meaning of a count.
        n_observations = max(round(weights.sum()), int((weights > 0).sum()))
        n_points = min(self._get_preprocessor().n_clusters, n_observations)
        if n_points < len(classes.masses):
            raise ValueError(
                f"y has {len(classes.masses)} classes, which need one point each, but "
                f"compressor__n_clusters is {n_points}. Increase it."
            )
        return n_points

    def _make_compress_function(
        self, data: TrainingData, accepts_weights: bool, task: FitTask
    ) -> CompressFunction:
        overrides = {}
        if not accepts_weights:
            overrides["weights"] = "uniform"
        if self._needs_row_support(data):
            overrides["support"] = "rows"

        def compress(X: Matrix, weights: Array, n_points: int) -> tuple[Array, Array, Array | None]:
            compressor = clone(self._get_preprocessor()).set_params(
                n_clusters=n_points, **overrides
            )
            # Clipping unconstrained centers gives a larger D^2, but more accurate classifiers.
            compressor._constrains_centers = False
            with task.create_subtask("compress").report(compressor):
                compressor.fit(X, sample_weight=weights)
            is_active = compressor.weights_ > 0
            indices = (
                compressor.support_indices_[is_active] if compressor.support == "rows" else None
            )
            return compressor.cluster_centers_[is_active], compressor.weights_[is_active], indices

        return compress

    def _group_with_selected_scaling(self, data: TrainingData, weights: Array) -> ClassSamples:
        """Group by class with scaled features, unless the estimator is clearly worse on those."""
        scaled_classes = self._group_by_class(data, weights, scaled=True)
        if scaled_classes.scales.max() <= 2 * scaled_classes.scales.min():
            return scaled_classes
        training_set = scaled_classes.sample_systematically(_N_SCALING_SAMPLES)
        validation_set = _make_validation_set(scaled_classes)
        unscaled_pair = data.make_train_validation_pair(training_set, validation_set)
        scaled_pair = data.make_train_validation_pair(
            training_set, validation_set, scaled_classes.scales
        )
        if is_worse_when_scaled(self.estimator, unscaled_pair, scaled_pair):
            return self._group_by_class(data, weights, scaled=False)
        return scaled_classes

    def _favors_rare_classes(self, data: TrainingData, classes: ClassSamples) -> bool:
        """Return whether a `class_weight` has an effect, as in SVC but not a fully grown tree."""
        if not is_classifier(self.estimator) or not get_class_weights(self.estimator):
            return False
        training_set, validation_set = data.make_train_validation_pair(
            classes.sample_systematically(_N_VALIDATION_SAMPLES), _make_validation_set(classes)
        )
        return favors_rare_classes(self.estimator, training_set, validation_set)

    def _fit_predictor(
        self, data: TrainingData, weights: Array, params: dict[str, Any], task: FitTask
    ) -> _FitCandidate:
        """Fit a classifier or regressor on each candidate training set, and keep the best fit."""
        estimator = self.estimator
        classes = self._group_with_selected_scaling(data, weights)

        # An estimator that favors rare classes would depend on a few points of each. All classes
        # then get equally many points, and equal weight in the validation.
        allocation_classes = classes
        weighting_classes = classes
        weights_are_optional = True
        if self._favors_rare_classes(data, classes):
            allocation_classes = classes.balance_masses()
            if any(isinstance(setting, str) for setting in get_class_weights(estimator)):
                # "balanced" is computed from the class counts, which are already equal.
                weighting_classes = allocation_classes
            else:
                # A dict multiplies the weights, so they must restore the class proportions.
                weights_are_optional = False

        # If a class has few points, a second allocation gives it more, by this power of the class
        # sizes. `predict_proba` may depend on the counts, which must then stay near proportional.
        n_points = self._compute_n_points(classes, weights)
        power = 1 if hasattr(estimator, "predict_proba") else 0.5
        accepts_weights = accepts_sample_weight(estimator)
        compress = self._make_compress_function(data, accepts_weights, task)

        # In order of preference: compressions first, then a systematic sample.
        candidates = []
        for counts in allocation_classes.propose_allocations(n_points, power):
            training_set = weighting_classes.compress_classes(compress, counts)
            if accepts_weights:
                candidates.append(_FitCandidate(training_set, uses_weights=True))
            if weights_are_optional or not accepts_weights:
                candidates.append(_FitCandidate(training_set, uses_weights=False))
        is_unweighted_subset = self._needs_row_support(data) and not accepts_weights
        if not is_unweighted_subset:
            candidates.append(
                _FitCandidate(classes.sample_systematically(n_points), uses_weights=False)
            )

        candidate_data = [
            data.make_fit_data(candidate.training_set, candidate.uses_weights)
            for candidate in candidates
        ]
        validation_set = data.make_fit_data(_make_validation_set(allocation_classes), weighted=True)
        best_index, self.estimator_ = select_best_fit(
            estimator, candidate_data, validation_set, params, task
        )
        return candidates[best_index]

    def _fit_without_validation(
        self, data: TrainingData, weights: Array, params: dict[str, Any], task: FitTask
    ) -> _FitCandidate:
        """Fit a clusterer or a transformer, for which there is no validation score."""
        # Without targets, the estimator relies on distances alone, so keep the feature scales.
        first_step = flatten_steps(self.estimator)[0]
        starts_with_scaler = isinstance(first_step, OneToOneFeatureMixin | ColumnTransformer)
        classes = self._group_by_class(
            data, weights, scaled=starts_with_scaler or data.y is not None
        )

        counts = classes.propose_allocations(self._compute_n_points(classes, weights))[0]
        accepts_weights = accepts_sample_weight(self.estimator)
        training_set = classes.compress_classes(
            self._make_compress_function(data, accepts_weights, task), counts
        )
        self._fit_estimator(data.make_fit_data(training_set, accepts_weights), params, task)
        return _FitCandidate(training_set, accepts_weights)

    def _fit_estimator(self, fit_data: FitData, params: dict[str, Any], task: FitTask) -> None:
        fit = prepare_fit(self.estimator, fit_data, params)
        self.estimator_ = fit.model
        with task.create_subtask("fit-estimator").report(self.estimator_):
            if not is_clustering_estimator(self.estimator):
                fit.run()
                return
            self._point_labels_ = fit.run(fit_cluster_labels)
        # The points approximate the samples in Euclidean distance, whatever the clusterer's metric.
        self._transformed_points_ = self._fit_cluster_assignment(
            fit_data.X, default_metric_spec=EUCLIDEAN_METRIC_SPEC
        )
        self.labels_ = self._point_labels_

    @atomic
    @with_callbacks
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Compress the training data, and fit the estimator on the points.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training data.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Targets, if the estimator needs them.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights. An integer weight is equivalent to repeating the sample.
        **params : dict
            Passed to the estimator, such as ``X_val`` and ``y_val``. A parameter with an entry for
            each training sample is an error, since the estimator is not fitted on those samples.

        Returns
        -------
        CompressedEstimator
            This estimator.
        """
        with report_fit(self, X, y, params | {"sample_weight": sample_weight}) as task:
            self._fit(X, y, sample_weight, params, task)
        return self

    def _route_params(self, params: dict[str, Any], n_samples: int) -> dict[str, Any]:
        """Return the fit parameters of the estimator."""
        if get_config()["enable_metadata_routing"]:
            params = process_routing(self, "fit", **params).estimator.fit
        per_sample_names = find_per_sample_params(params, n_samples)
        if per_sample_names:
            raise ValueError(
                f"The fit parameters {per_sample_names} have an entry for each of the {n_samples} "
                "training samples, but the estimator is fitted on compressed points. Only "
                "sample_weight can be given per sample."
            )
        return params

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, params: dict[str, Any], task: FitTask
    ) -> None:
        self._check_params()
        X_checked = check_input(self, X, reset=True)
        params = self._route_params(params, X_checked.shape[0])
        weights = check_weights(sample_weight, X_checked.shape[0])
        targets = self._check_targets(y, X_checked)

        # At most K samples need no compression, unless weights must be converted to repeats.
        has_weights = sample_weight is not None
        would_lose_weights = has_weights and make_weight_params(self.estimator, weights) is None
        if len(weights) <= self._get_preprocessor().n_clusters and not would_lose_weights:
            self.points_ = X_checked.copy()
            self.weights_ = weights
            self.weighted_ = has_weights
            self.targets_ = None if targets is None else targets.copy()
            self._fit_estimator(
                FitData(X, self.targets_, weights if has_weights else None), params, task
            )
            return

        data = TrainingData(X, X_checked, targets)
        if is_classifier(self.estimator) or is_regressor(self.estimator):
            training_set, self.weighted_ = self._fit_predictor(data, weights, params, task)
        else:
            training_set, self.weighted_ = self._fit_without_validation(data, weights, params, task)
        self.points_ = training_set.points
        self.weights_ = training_set.weights
        self.targets_ = None if targets is None else targets[training_set.source_indices]
        if is_clustering_estimator(self.estimator):
            self.labels_ = self.predict(X)

    @available_if(
        lambda self: predicts_as_clusterer(self) or make_inner_attribute_check("predict")(self)
    )
    def predict(self, X: ArrayLike, **params: Any) -> Array:
        """Predict each sample. A clusterer without ``predict`` uses the nearest point's label.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples.
        **params : dict
            Passed to a classifier or regressor.

        Returns
        -------
        ndarray of shape (n_samples,)
            Predictions.
        """
        X = self._check_queries(X)
        if predicts_as_clusterer(self):
            return self._assign_clusters(X, self._transformed_points_, self._point_labels_)
        return self._predict_inner(X, params)

    @available_if(wraps_clusterer)
    def fit_predict(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Array:
        """Fit a clusterer and return `labels_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training data.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights. An integer weight is equivalent to repeating the sample.
        **params : dict
            As in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The label of each sample.
        """
        return self.fit(X, y, sample_weight, **params).labels_

    @available_if(make_inner_attribute_check("transform"))
    def fit_transform(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **params: Any,
    ) -> Any:
        """Fit on the points, then transform all of `X`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training data.
        y : array-like, default=None
            Targets, if the estimator needs them.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights. An integer weight is equivalent to repeating the sample.
        **params : dict
            As in `fit`.

        Returns
        -------
        array-like
            The inner estimator's result.
        """
        return self.fit(X, y, sample_weight, **params).transform(X)

    @available_if(make_inner_attribute_check("score"))
    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the inner estimator's score on all of `X`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Test samples.
        y : array-like, default=None
            Targets, if the estimator needs them.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights. An integer weight is equivalent to repeating the sample.

        Returns
        -------
        float
            Larger is better.
        """
        X = self._check_queries(X)
        score_params = {} if sample_weight is None else {"sample_weight": sample_weight}
        with config_context(enable_metadata_routing=False):
            return self.estimator_.score(X, y, **score_params)

    def get_metadata_routing(self) -> MetadataRouter:
        """Describe how metadata reaches the estimator.

        Returns
        -------
        MetadataRouter
            `fit` and `predict` route to the estimator. `fit` and `score` take their own weights.
        """
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        mapping = MethodMapping().add(caller="predict", callee="predict")
        fit_methods = "fit", "fit_predict", "fit_transform"
        for caller in fit_methods:
            mapping.add(caller=caller, callee="fit")
        router.add(estimator=self.estimator, method_mapping=mapping)
        return self._add_callback_routing(router, fit_methods)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.categorical = False
        return tags
