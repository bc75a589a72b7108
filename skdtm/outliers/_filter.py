"""A meta-estimator that fits an estimator on the samples that a detector keeps."""

from contextlib import suppress
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.callback import with_callbacks
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_memory, validate_data

from skdtm._base import atomic
from skdtm._meta.base import (
    BaseMetaEstimator,
    make_inner_attribute_check,
    predicts_as_clusterer,
    wraps_clusterer,
)
from skdtm._meta.candidate_fits import (
    FitData,
    accepts_only_routed_weights,
    accepts_sample_weight,
    prepare_fit,
)
from skdtm._meta.cluster_assignment import (
    convert_affinities_to_distances,
    expects_distances,
    get_coordinate_metric_spec,
    get_metric_spec,
    get_self_affinities,
    is_pairwise,
    transform_to_coordinates,
)
from skdtm._meta.indexing import (
    build_row_hash_index,
    index_params,
    index_samples,
    interleave_rows,
    match_training_rows,
    strip_step_prefix,
    take_columns,
)
from skdtm._meta.introspection import (
    accepts_nan,
    fit_cluster_labels,
    flatten_steps,
    get_fit_parameters,
    is_frozen,
    make_weight_params,
)
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.callbacks import FitTask, report_fit
from skdtm._utils.validation import NonNumericError, check_sample, check_weights
from skdtm.outliers._cluster_agreement import (
    LabeledSample,
    compute_agreement,
    compute_reference_labels,
    score_clustering,
)
from skdtm.outliers._inlier_detection import detect_inliers
from skdtm.outliers._scorer import DTMOutlierScorer

_NON_NUMERIC_HINT = """ The detector receives X before the estimator's preprocessing, so use:
    OutlierFilter(make_pipeline(encoder, model), detector=TableAuditor())"""
_NAN_HINT = """The filter's default detector accepts NaN if its estimator does, so use:
    OutlierFilter(make_pipeline(SimpleImputer(), model))"""


def _accepts_var_keywords(estimator: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in get_fit_parameters(estimator).values())


def _make_weight_arguments(param_name: str, sub_estimator: Any, weights: Any) -> dict[str, Any]:
    """Return the `fit` arguments that pass `weights` to `sub_estimator`.

    Raise TypeError, naming `param_name`, if the weights would be ignored.
    """
    if weights is None:
        return {}
    arguments = make_weight_params(sub_estimator, weights)
    if arguments is not None:
        return arguments
    # An estimator with **kwargs forwards the weights or raises.
    forwards_weights = not isinstance(sub_estimator, Pipeline) and _accepts_var_keywords(
        sub_estimator
    )
    is_routing_enabled = get_config()["enable_metadata_routing"]
    is_user_routed = is_routing_enabled and isinstance(
        sub_estimator.get_metadata_routing(), MetadataRouter
    )
    if forwards_weights or is_user_routed or accepts_only_routed_weights(sub_estimator):
        return {"sample_weight": weights}
    raise TypeError(
        f"The {param_name} {type(flatten_steps(sub_estimator)[-1]).__name__} takes no "
        f"sample_weight, so the weights would be ignored. Use another {param_name}, or route "
        "them under an alias."
    )


def _can_predict(self: OutlierFilter) -> bool:
    if make_inner_attribute_check("predict")(self):
        return True
    if hasattr(self, "estimator_"):
        return getattr(self, "_metric_spec_", None) is not None
    return get_metric_spec(flatten_steps(self.estimator)[-1]) is not None


class OutlierFilter(BaseMetaEstimator):
    """Fit an estimator on the samples that an outlier detector keeps.

    A Pipeline cannot drop samples, so this wraps its last step. A clusterer labels outliers -1. A
    classifier or regressor is trained without them, and predicts every sample. For a classifier,
    outliers are detected within each class, and no class is dropped entirely.

    Parameters
    ----------
    estimator : estimator
        A clusterer, classifier, regressor or transformer. It is cloned.
    detector : estimator, default=None
        Any scikit-learn outlier detector. None is ``DTMOutlierScorer(m="local")``, whose
        parameters can still be set and searched, as in ``detector__m``. It accepts missing values
        or a precomputed matrix if the estimator does. Around a classifier, a
        :class:`DTMClassifier` drops the samples whose label is probably wrong instead.
    memory : str or joblib.Memory, default=None
        A directory in which to cache the fitted detector, as a Pipeline caches its transformers. A
        search over the estimator's parameters then fits the detector once for each fold.

    Attributes
    ----------
    estimator_ : estimator
        The estimator, fitted on the inliers.
    detector_ : estimator
        The detector, fitted on all samples.
    inlier_mask_ : ndarray of bool of shape (n_samples,)
        The training samples that were kept.
    labels_ : ndarray of shape (n_samples,)
        Around a clusterer, the label of each training sample, -1 for outliers.
    inliers_ : ndarray or sparse array, or None
        Around a clusterer without ``predict``, the inliers as its final step received them.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had any.

    References
    ----------
    F. Chazal, D. Cohen-Steiner and Q. Mérigot, "Geometric inference for probability measures",
    Foundations of Computational Mathematics 11, 2011.

    Examples
    --------
    >>> from sklearn.cluster import KMeans
    >>> from skdtm import OutlierFilter
    >>> X = [[0], [1], [2], [10], [11], [12], [1000]]
    >>> model = OutlierFilter(KMeans(2, random_state=0)).fit(X)
    >>> model.inlier_mask_
    array([ True,  True,  True,  True,  True,  True, False])
    >>> sorted(model.estimator_.cluster_centers_.ravel().tolist())
    [1.0, 11.0]
    """

    _PREPROCESSOR_PARAM = "detector"

    def __init__(self, estimator: Any, *, detector: Any = None, memory: Any = None) -> None:
        self.estimator = estimator
        self.detector = detector
        self.memory = memory

    def _make_default_preprocessor(self) -> DTMOutlierScorer:
        metric = "euclidean"
        if is_pairwise(self.estimator):
            metric = "precomputed"
        elif accepts_nan(self.estimator):
            metric = "nan_euclidean"
        return DTMOutlierScorer("local", metric=metric)

    def _route_fit_params(self, params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split `params` into the fit parameters of the detector and those of the estimator."""
        weights = params.get("sample_weight")
        estimator_params = _make_weight_arguments("estimator", self.estimator, weights)
        detector_params = _make_weight_arguments("detector", self._get_preprocessor(), weights)
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **params)
            return routed.detector.fit, routed.estimator.fit
        other_params = {name: value for name, value in params.items() if name != "sample_weight"}
        return detector_params, other_params | estimator_params

    def _filter_samples(
        self, X: Any, y: Any, params: dict[str, Any], task: FitTask
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Fit the detector, and return `X`, `y` and the estimator's parameters for the inliers."""
        detector_params, estimator_params = self._route_fit_params(params)
        X, y = indexable(X, y)
        validate_data(self, X, y, skip_check_array=True)
        detector = clone(self._get_preprocessor())
        self.estimator_ = clone(self.estimator)
        is_kernel = is_pairwise(self.estimator) and not expects_distances(self.estimator)
        self._self_affinities_ = None
        if is_kernel and expects_distances(detector):
            self._self_affinities_ = get_self_affinities(X)
        detector_input = self._prepare_detector_input(X, training=True)

        classes = None
        is_one_column = np.ndim(y) == 1 or np.shape(y)[1:] == (1,)
        if is_classifier(self.estimator) and is_one_column:
            classes = np.ravel(y)
        cached_detect_inliers = check_memory(self.memory).cache(detect_inliers)
        weights = params.get("sample_weight")
        try:
            with task.create_subtask("fit-detector").report():
                self.detector_, inlier_mask = cached_detect_inliers(
                    detector, detector_input, detector_params, classes, weights
                )
        except NonNumericError as error:
            raise NonNumericError(f"{error}{_NON_NUMERIC_HINT}") from None
        except ValueError as error:
            if "contains NaN" in str(error):
                error.add_note(_NAN_HINT)
            raise
        n_samples = len(inlier_mask)
        if not inlier_mask.any():
            raise ValueError(
                f"The detector flagged all {n_samples} samples. Lower its contamination."
            )
        self.inlier_mask_ = inlier_mask
        inlier_indices = np.flatnonzero(inlier_mask)
        inlier_params = index_params(estimator_params, inlier_indices, n_samples)
        for name, value in inlier_params.items():
            if strip_step_prefix(name) == "X_val" and value is not None:
                # Drop the outliers' columns from a pairwise matrix.
                inlier_params[name] = self._prepare_inner_input(value)
        return (
            self._prepare_inner_input(index_samples(X, inlier_indices, n_samples)),
            index_samples(y, inlier_indices, n_samples),
            inlier_params,
        )

    def _fit_inner(self, X: Any, y: Any, params: dict[str, Any], task: FitTask) -> None:
        is_routing_enabled = get_config()["enable_metadata_routing"]
        if (
            "sample_weight" in params
            and not is_routing_enabled
            and accepts_only_routed_weights(self.estimator)
        ):
            fit = prepare_fit(self.estimator, FitData(X, y, params.pop("sample_weight")), params)
            self.estimator_ = fit.model
            with task.report(self.estimator_):
                fit.run()
        else:
            with task.report(self.estimator_):
                self.estimator_.fit(X, y, **params)

    def _fit_clusterer(self, X: Any, y: Any, params: dict[str, Any], task: FitTask) -> None:
        self.labels_ = np.full(len(self.inlier_mask_), -1)
        with task.report(self.estimator_):
            self.labels_[self.inlier_mask_] = fit_cluster_labels(self.estimator_, X, y, params)
        self.inliers_ = self._fit_cluster_assignment(X)

    def _prepare_detector_input(self, X: Any, training: bool = False) -> Any:
        self_affinities = self._self_affinities_
        return (
            X
            if self_affinities is None
            else convert_affinities_to_distances(X, self_affinities, training)
        )

    def _prepare_inner_input(self, X: Any) -> Any:
        if not is_pairwise(self.estimator_) or is_frozen(self.estimator_):
            return X
        X = take_columns(X, np.flatnonzero(self.inlier_mask_))
        n_neighbors = getattr(flatten_steps(self.estimator_)[0], "n_neighbors", None)
        is_graph = sparse.issparse(X) and expects_distances(self.estimator_)
        if is_graph and n_neighbors and (min_degree := np.diff(X.indptr).min()) < n_neighbors:
            raise ValueError(
                f"Without the outliers, some rows of the graph X have only {min_degree} neighbors, "
                f"but the estimator has n_neighbors={n_neighbors}. Build the graph with more "
                f"neighbors, such as {3 * n_neighbors}."
            )
        return X

    @atomic
    @with_callbacks
    def fit(self, X: ArrayLike, y: ArrayLike | None = None, **params: Any) -> Self:
        """Fit the detector on all samples, then the estimator on the inliers.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            Targets, if the estimator needs them.
        **params : dict
            ``sample_weight`` is passed to the detector and the estimator, and any other parameter
            to the estimator, unless metadata routing specifies otherwise. Per-sample parameters are
            restricted to the inliers, except for ``X_val``, ``y_val`` and ``sample_weight_val``.

        Returns
        -------
        OutlierFilter
            This estimator.
        """
        with report_fit(self, X, y, params, max_subtasks=2) as task:
            X_inliers, y_inliers, inlier_params = self._filter_samples(X, y, params, task)
            subtask = task.create_subtask("fit-estimator")
            if wraps_clusterer(self):
                self._fit_clusterer(X_inliers, y_inliers, inlier_params, subtask)
                self._row_hash_index_ = build_row_hash_index(X)
                self._prepare_score(X, params.get("sample_weight"))
            else:
                self._fit_inner(X_inliers, y_inliers, inlier_params, subtask)
        return self

    @available_if(_can_predict)
    def predict(self, X: ArrayLike, **params: Any) -> Array:
        """Predict every sample.

        Where a clusterer of scikit-learn has no ``predict``, a sample gets the label of the nearest
        inlier, in that clusterer's metric and after the preceding steps. Around any other clusterer
        without ``predict``, this method is absent.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples.
        **params : dict
            Passed to a classifier or regressor.

        Returns
        -------
        ndarray of shape (n_samples,)
            Predictions. Around a clusterer, outliers get -1.
        """
        X = self._check_queries(X)
        if not predicts_as_clusterer(self):
            return self._predict_inner(X, params)
        is_inlier = self.detector_.predict(self._prepare_detector_input(X)) == 1
        labels = self._assign_clusters(
            self._prepare_inner_input(X), self.inliers_, self.labels_[self.inlier_mask_]
        )
        # Detectors and clusterers may label training samples differently from new ones.
        rows, training_indices = match_training_rows(self._row_hash_index_, X)
        is_inlier[rows] = self.inlier_mask_[training_indices]
        if self._metric_spec_ is not None:
            is_training_inlier = self.inlier_mask_[training_indices]
            labels[rows[is_training_inlier]] = self.labels_[training_indices[is_training_inlier]]
        return np.where(is_inlier, labels, -1)

    @available_if(wraps_clusterer)
    def fit_predict(self, X: ArrayLike, y: Any = None, **params: Any) -> Array:
        """Fit a clusterer and return `labels_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples.
        y : None
            Ignored.
        **params : dict
            As in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Cluster labels, -1 for outliers.
        """
        return self.fit(X, y, **params).labels_

    @available_if(
        lambda self: (
            make_inner_attribute_check("transform")(self)
            or make_inner_attribute_check("fit_transform")(self)
        )
    )
    @atomic
    @with_callbacks
    def fit_transform(self, X: ArrayLike, y: ArrayLike | None = None, **params: Any) -> Any:
        """Fit on the inliers, and transform every sample.

        The inliers go through the estimator's own ``fit_transform``. If it has no ``transform``,
        as t-SNE has not, the outliers get NaN.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples.
        y : array-like, default=None
            Targets, if the estimator needs them.
        **params : dict
            As in `fit`.

        Returns
        -------
        array-like
            The inner estimator's result.
        """
        if wraps_clusterer(self) or not hasattr(self.estimator, "fit_transform"):
            return self.fit(X, y, **params).transform(X)
        with report_fit(self, X, y, params, max_subtasks=2) as task:
            X_inliers, y_inliers, inlier_params = self._filter_samples(X, y, params, task)
            with task.create_subtask("fit-estimator").report(self.estimator_):
                result = self.estimator_.fit_transform(X_inliers, y_inliers, **inlier_params)
        inlier_mask = self.inlier_mask_
        if isinstance(result, tuple):  # cross decompositions also transform the targets
            *preceding_steps, final_step = flatten_steps(self.estimator_)
            return final_step.transform(
                reduce(lambda rows, step: step.transform(rows), preceding_steps, X), y
            )
        if inlier_mask.all():
            return result
        if hasattr(self.estimator_, "transform"):
            outlier_result = index_samples(X, np.flatnonzero(~inlier_mask), len(inlier_mask))
            outlier_result = self.estimator_.transform(self._prepare_inner_input(outlier_result))
        else:
            outlier_result = (
                index_samples(result, np.zeros(np.sum(~inlier_mask), np.intp), inlier_mask.sum())
                * np.nan
            )
        result = interleave_rows(result, outlier_result, inlier_mask)
        if hasattr(result, "iloc"):
            result.index = X.index if hasattr(X, "iloc") else range(len(inlier_mask))  # type: ignore[union-attr]
        return result

    @available_if(
        lambda self: predicts_as_clusterer(self) or make_inner_attribute_check("score")(self)
    )
    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Score held-out samples, without labels around a clusterer.

        A clustering scores its adjusted Rand index with the clusters that :class:`DTMClustering`
        finds in the training and held-out samples together, or in a subsample of 8,192. Cuts of its
        hierarchy with up to twice as many clusters are tried too, and the best index counts. If
        `X` holds whole clusters that the training samples lack, a clone of the clusterer is fitted
        on both. With a pairwise matrix, only the training samples are scored. Any other estimator
        returns its own score, on all samples.

        If the data has no separate clusters, one cluster scores about zero, and more score less. So
        **a negative best score means that there are no separate clusters**, and the K that a search
        then picks is only the least bad.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Held-out samples.
        y : array-like, default=None
            Targets, if the estimator needs them.
        sample_weight : array-like of shape (n_samples,), default=None
            Weight of each sample, as a repeat count.

        Returns
        -------
        float
            Larger is better.
        """
        X = self._check_queries(X)
        if not predicts_as_clusterer(self):
            score_params = {} if sample_weight is None else {"sample_weight": sample_weight}
            if get_config()["enable_metadata_routing"]:
                score_params = process_routing(self, "score", **score_params).estimator.score
            return self.estimator_.score(self._prepare_inner_input(X), y, **score_params)
        if self._pairwise_score_ is not None:
            return self._pairwise_score_
        if is_pairwise(self.estimator_) or is_pairwise(self.detector_) or not _can_predict(self):
            raise ValueError(
                "The unsupervised score requires `predict` and coordinates, or a precomputed "
                "distance matrix. Pass another `scoring` to the search. A filter that skdtm 0.4 "
                "or earlier fitted on distances must be refitted."
            )
        labels = self.predict(X)
        weights = check_weights(sample_weight, len(labels))
        coordinates = transform_to_coordinates(self.estimator_, X)
        held_out = LabeledSample.draw_subsample(coordinates, weights, labels, labels >= 0)
        training = self._training_sample_
        matrices = [sample.points for sample in (held_out, training) if sample is not None]
        metric_spec = get_coordinate_metric_spec(self.estimator_, *matrices)
        refit = None if is_frozen(self.estimator_) else self._refit_final_step
        return score_clustering(training, held_out, metric_spec.function, metric_spec.params, refit)

    def _refit_final_step(self, X: Matrix, weights: Array) -> Array:
        """Return the labels that a new fit of the clusterer's final step gives `X`."""
        final_step = flatten_steps(self.estimator_)[-1]
        data = FitData(X, None, weights if accepts_sample_weight(final_step) else None)
        return prepare_fit(final_step, data, {}).run(fit_cluster_labels)

    def _prepare_score(self, X: Any, sample_weight: Any) -> None:
        """Store what `score` needs from the training samples `X`."""
        weights = check_weights(sample_weight, len(self.labels_))
        self._training_sample_ = None
        self._pairwise_score_: float | None = None
        if expects_distances(self.detector_):
            # The distances between held-out samples are unknown, and the matrix is too large to
            # keep.
            distances = check_sample(
                self._prepare_detector_input(X, training=True), "X", "precomputed"
            )
            reference_labels = compute_reference_labels(distances, weights, "precomputed", {})
            self._pairwise_score_ = compute_agreement(self.labels_, reference_labels, weights)
        elif hasattr(self, "predict") and not is_pairwise(self):
            # If the outliers cannot be transformed to numbers, neither can held-out samples.
            with suppress(ValueError, TypeError):
                coordinates = transform_to_coordinates(self.estimator_, X)
                self._training_sample_ = LabeledSample.draw_subsample(
                    coordinates, weights, self.labels_, self.inlier_mask_
                )

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the metadata routing to the detector and the estimator.

        Returns
        -------
        MetadataRouter
            `fit` routes to both, and `score` to the estimator. Around a clusterer, `score` consumes
            the weights itself, as set by ``set_score_request``.
        """
        router = MetadataRouter(owner=type(self).__name__)
        detector_mapping = MethodMapping()
        estimator_mapping = MethodMapping()
        fit_methods = "fit", "fit_predict", "fit_transform"
        for caller in fit_methods:
            detector_mapping.add(caller=caller, callee="fit")
            estimator_mapping.add(caller=caller, callee="fit")
        if wraps_clusterer(self):
            router.add_self_request(self)
        else:
            estimator_mapping.add(caller="score", callee="score").add(
                caller="predict", callee="predict"
            )
        router.add(detector=self._get_preprocessor(), method_mapping=detector_mapping)
        router.add(estimator=self.estimator, method_mapping=estimator_mapping)
        return self._add_callback_routing(router, fit_methods)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = is_pairwise(self.estimator) or is_pairwise(
            self._get_preprocessor()
        )
        return tags
