"""Base class of meta-estimators that fit an inner estimator on preprocessed samples."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin
from sklearn.callback import CallbackSupportMixin
from sklearn.utils import Tags, check_array, get_tags, indexable
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from skdtm._base import VersionedEstimator
from skdtm._meta.cluster_assignment import (
    MetricSpec,
    find_nearest_rows,
    get_metric_spec,
)
from skdtm._meta.introspection import accepts_nan, flatten_steps, is_clustering_estimator
from skdtm._utils.arrays import Array, Matrix, to_float
from skdtm._utils.validation import check_sample


def make_inner_attribute_check(name: str) -> Callable[[Any], bool]:
    return lambda self: hasattr(getattr(self, "estimator_", self.estimator), name)


def wraps_clusterer(self: Any) -> bool:
    return is_clustering_estimator(self.estimator)


def predicts_as_clusterer(self: Any) -> bool:
    """Return `wraps_clusterer` as of the last `fit`, ignoring parameters that were set since."""
    return hasattr(self, "labels_") if hasattr(self, "estimator_") else wraps_clusterer(self)


def _make_delegating_method(name: str, validates_input: bool = True) -> Any:
    def method(self: BaseMetaEstimator, X: ArrayLike, **params: Any) -> Any:
        check_is_fitted(self)
        X = self._prepare_inner_input(self._check_queries(X)) if validates_input else X
        return getattr(self.estimator_, name)(X, **params)

    method.__name__ = name
    method.__doc__ = f"""Call the inner estimator's ``{name}`` on every sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Samples.
        **params : dict
            Passed to the inner estimator.

        Returns
        -------
        array-like
            The inner estimator's result.
        """
    return available_if(make_inner_attribute_check(name))(method)


class BaseMetaEstimator(CallbackSupportMixin, MetaEstimatorMixin, VersionedEstimator):
    """A meta-estimator that delegates its prediction methods to `estimator_`.

    `_PREPROCESSOR_PARAM` names the parameter that holds the preprocessor, the sub-estimator that
    prepares the training samples. If that parameter is None, a default is used.
    """

    _PREPROCESSOR_PARAM: ClassVar[str]
    _passes_weights = True
    estimator: Any
    estimator_: Any
    _metric_spec_: MetricSpec | None  # None if the clusterer has `predict`
    _n_preceding_steps_: int  # applied before the metric

    def _make_default_preprocessor(self) -> Any:
        raise NotImplementedError

    def _get_preprocessor(self) -> Any:
        preprocessor = getattr(self, self._PREPROCESSOR_PARAM)
        return self._make_default_preprocessor() if preprocessor is None else preprocessor

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters, including those of a default sub-estimator.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include the parameters of the sub-estimators.

        Returns
        -------
        dict
            Values by name.
        """
        params = super().get_params(deep)
        if (
            deep
            and getattr(self, self._PREPROCESSOR_PARAM) is None
            and hasattr(self.estimator, "fit")
        ):
            params |= {
                f"{self._PREPROCESSOR_PARAM}__{name}": value
                for name, value in self._get_preprocessor().get_params().items()
            }
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, including those of a default sub-estimator.

        Parameters
        ----------
        **params : dict
            Values by name, as in ``estimator__n_clusters``.

        Returns
        -------
        object
            This estimator.
        """
        prefix = f"{self._PREPROCESSOR_PARAM}__"
        preprocessor_params = {
            name.removeprefix(prefix): params.pop(name)
            for name in list(params)
            if name.startswith(prefix)
        }
        super().set_params(**params)
        if preprocessor_params:
            preprocessor = self._get_preprocessor()
            current_params = preprocessor.get_params()
            if any(
                name not in current_params or current_params[name] is not value
                for name, value in preprocessor_params.items()
            ):
                setattr(
                    self, self._PREPROCESSOR_PARAM, preprocessor.set_params(**preprocessor_params)
                )
        return self

    def _check_queries(self, X: Any) -> Any:
        check_is_fitted(self)
        (X,) = indexable(X)
        if np.ndim(X) != 1:  # the sub-estimators raise a better error for 1-D input
            validate_data(self, X, reset=False, skip_check_array=True)
        return X

    def _prepare_inner_input(self, X: Any) -> Any:
        return X

    def _transform_to_final_step(self, X: Any) -> Matrix:
        """Return `X` transformed by the steps that precede the inner estimator's final step."""
        assert self._metric_spec_ is not None
        for step in flatten_steps(self.estimator_)[: self._n_preceding_steps_]:
            X = step.transform(X)
        if np.ndim(X) == 1:
            check_array(X)  # raises scikit-learn's error for 1-D input
        if self._metric_spec_.is_precomputed:
            return check_sample(X, "X", "precomputed")
        if accepts_nan(flatten_steps(self.estimator_)[-1]):
            return check_sample(X, "X", "nan_euclidean")
        metric = self._metric_spec_.function if self._metric_spec_.kind == "metric" else None
        return check_sample(X, "X", metric)

    def _fit_cluster_assignment(
        self, X: Any, default_metric_spec: MetricSpec | None = None
    ) -> Matrix | None:
        """Set up `_assign_clusters` for the fitted clusterer, and return the rows of `X` it needs.

        `default_metric_spec` is the metric to use if the clusterer has no known metric and no
        `predict`.
        """
        *preceding_steps, final_step = flatten_steps(self.estimator_)
        metric_spec = get_metric_spec(final_step)
        if metric_spec is None and not hasattr(self.estimator_, "predict"):
            metric_spec = default_metric_spec
            preceding_steps = []
        self._metric_spec_ = metric_spec
        self._n_preceding_steps_ = len(preceding_steps)
        return (
            None
            if metric_spec is None or metric_spec.is_precomputed
            else to_float(self._transform_to_final_step(X)).copy()
        )

    def _assign_clusters(self, X: Any, training_rows: Matrix | None, labels: Array) -> Array:
        """Return the clusterer's predictions, or the `labels` of the nearest `training_rows`."""
        if self._metric_spec_ is None:
            return self.estimator_.predict(X)
        nearest = find_nearest_rows(
            self._metric_spec_, training_rows, self._transform_to_final_step(X)
        )
        return np.where(nearest < 0, -1, labels[nearest])

    def _predict_inner(self, X: Any, params: dict[str, Any]) -> Any:
        if params and get_config()["enable_metadata_routing"]:
            params = process_routing(self, "predict", **params).estimator.predict
        return self.estimator_.predict(self._prepare_inner_input(X), **params)

    predict_proba = _make_delegating_method("predict_proba")
    predict_log_proba = _make_delegating_method("predict_log_proba")
    predict_joint_log_proba = _make_delegating_method("predict_joint_log_proba")
    decision_function = _make_delegating_method("decision_function")
    score_samples = _make_delegating_method("score_samples")
    transform = _make_delegating_method("transform")
    inverse_transform = _make_delegating_method("inverse_transform", validates_input=False)

    @available_if(make_inner_attribute_check("get_feature_names_out"))
    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the output feature names of `transform`.

        Parameters
        ----------
        input_features : array-like of str, default=None
            Passed to the inner estimator.

        Returns
        -------
        ndarray of str
            The inner estimator's names.
        """
        check_is_fitted(self)
        return self.estimator_.get_feature_names_out(input_features)

    @available_if(make_inner_attribute_check("set_output"))
    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the container that the inner estimator's ``transform`` returns.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, default=None
            None leaves the configuration unchanged.

        Returns
        -------
        object
            This estimator.
        """
        for inner in (self.estimator, getattr(self, "estimator_", self.estimator)):
            inner.set_output(transform=transform)
        return self

    @property
    def classes_(self) -> Array:
        """The inner classifier's classes."""
        return self.estimator_.classes_

    def __sklearn_tags__(self) -> Tags:
        tags = copy.deepcopy(get_tags(self.estimator))
        input_tags = tags.input_tags
        preprocessor_tags = get_tags(flatten_steps(self._get_preprocessor())[0]).input_tags
        input_tags.positive_only |= preprocessor_tags.positive_only
        input_tags.sparse &= preprocessor_tags.sparse
        input_tags.allow_nan = accepts_nan(self.estimator) and accepts_nan(self._get_preprocessor())
        tags.requires_fit = True
        tags.array_api_support = False
        return tags
