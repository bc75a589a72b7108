"""Introspection of estimators nested in Pipelines, searches and frozen estimators."""

from annotationlib import Format
from collections.abc import Mapping
from inspect import Parameter, signature
from typing import Any

from sklearn.base import BaseEstimator, is_classifier, is_clusterer, is_regressor
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import get_tags

from skdtm._utils.arrays import Array


def get_fit_parameters(estimator: Any) -> Mapping[str, Parameter]:
    """Return the parameters of `estimator.fit`, even if an annotation names an undefined type."""
    return signature(estimator.fit, annotation_format=Format.FORWARDREF).parameters


def is_search(estimator: Any) -> bool:
    # scikit-learn exports no base class for its searches. Other estimators that tune something by
    # cross-validation, such as a threshold, have no `error_score`: they have no candidates to fail.
    names = "estimator", "scoring", "refit", "cv", "error_score"
    return all(hasattr(estimator, name) for name in names)


def _get_active_steps(pipeline: Pipeline) -> list[tuple[str, Any]]:
    return [(name, step) for name, step in pipeline.steps if step not in (None, "passthrough")]


def flatten_steps(estimator: Any) -> list[Any]:
    """Return the estimators that `estimator` applies to a sample, in order. The last predicts."""
    if isinstance(estimator, FrozenEstimator):
        return flatten_steps(estimator.estimator)
    if is_search(estimator):
        return flatten_steps(getattr(estimator, "best_estimator_", estimator.estimator))
    if isinstance(estimator, Pipeline) and _get_active_steps(estimator):
        return [inner for _, step in _get_active_steps(estimator) for inner in flatten_steps(step)]
    return [estimator]


def is_frozen(estimator: Any) -> bool:
    """Return whether `fit` leaves the final step of `estimator` unchanged."""
    if isinstance(estimator, Pipeline) and _get_active_steps(estimator):
        return is_frozen(_get_active_steps(estimator)[-1][1])
    return isinstance(estimator, FrozenEstimator)


def is_clustering_estimator(estimator: Any) -> bool:
    """Return whether `estimator` labels samples without targets, as clusterers and mixtures do."""
    final_step = flatten_steps(estimator)[-1]
    is_supervised = is_classifier(final_step) or is_regressor(final_step)
    return not is_supervised and (
        hasattr(final_step, "fit_predict")
        or (is_clusterer(final_step) and hasattr(final_step, "predict"))
    )


def list_nested_estimators(estimator: Any) -> list[Any]:
    """Return `estimator` and its sub-estimators, at any depth."""
    param_values = estimator.get_params(deep=True).values()
    return [estimator, *(value for value in param_values if isinstance(value, BaseEstimator))]


def _is_supervised(estimator: Any) -> bool:
    if isinstance(estimator, SelectorMixin):  # a selector may use y, regardless of its tags
        return True
    if (
        is_classifier(estimator)
        or is_regressor(estimator)
        or get_tags(estimator).target_tags.required
    ):
        return True
    # User-defined transformers rarely set tags.
    y_parameter = get_fit_parameters(estimator).get("y")
    return y_parameter is not None and y_parameter.default is y_parameter.empty


def uses_targets(estimator: Any) -> bool:
    """Return whether `estimator` or any of its sub-estimators uses `y` in `fit`."""
    return any(
        _is_supervised(sub_estimator)
        for sub_estimator in list_nested_estimators(estimator)
        if hasattr(sub_estimator, "fit")
    )


def accepts_nan(estimator: Any) -> bool:
    """Return whether `estimator` may accept missing values.

    ColumnTransformer and FeatureUnion have no reliable tag, so they are assumed to.
    """
    first_step = flatten_steps(estimator)[0]
    return (
        isinstance(first_step, ColumnTransformer | FeatureUnion)
        or get_tags(first_step).input_tags.allow_nan
    )


def make_weight_params(estimator: Any, weights: Array) -> dict[str, Array] | None:
    """Return the `fit` arguments that pass `weights` without routing, or None if there are none."""
    if isinstance(estimator, FrozenEstimator):
        return {}
    if is_search(estimator):
        return make_weight_params(estimator.estimator, weights)
    if isinstance(estimator, Pipeline) and _get_active_steps(estimator):
        params_by_step = {
            name: make_weight_params(step, weights) for name, step in _get_active_steps(estimator)
        }
        if list(params_by_step.values())[-1] is None:
            return None
        return {
            f"{name}__{key}": weights for name, keys in params_by_step.items() for key in keys or ()
        }
    has_parameter = hasattr(estimator, "fit") and "sample_weight" in get_fit_parameters(estimator)
    accepts_weights = has_parameter or getattr(estimator, "_passes_weights", False)
    return {"sample_weight": weights} if accepts_weights else None


def fit_cluster_labels(estimator: Any, X: Any, y: Any, params: dict[str, Any]) -> Array:
    """Fit `estimator`, which satisfies `is_clustering_estimator`, and return the labels of `X`."""
    if hasattr(estimator, "fit_predict") and not is_frozen(estimator):
        return estimator.fit_predict(X, y, **params)
    estimator.fit(X, y, **params)
    if hasattr(estimator, "predict"):
        return estimator.predict(X)
    if is_frozen(estimator):
        raise TypeError(
            f"A frozen {type(flatten_steps(estimator)[-1]).__name__} has no predict, so it "
            "cannot label X. Pass it without FrozenEstimator."
        )
    return flatten_steps(estimator)[-1].labels_
