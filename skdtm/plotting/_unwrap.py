"""Extraction of a fitted estimator from the Pipelines, searches and filters around it."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import check_is_fitted

from skdtm._meta.introspection import flatten_steps
from skdtm._utils.arrays import Array
from skdtm.cluster import DTMClustering
from skdtm.outliers import OutlierFilter
from skdtm.plotting._base import get_feature_names


class UnwrappedEstimator(NamedTuple):
    estimator: Any
    preceding_steps: list[Any]

    def transform(self, X: Any) -> Any:
        """Return `X` as `estimator` receives it."""
        for step in self.preceding_steps:
            X = step.transform(X)
        return X

    def restore_units(self, X: Array) -> tuple[Array, list[str]]:
        """Invert the last steps that map each feature to itself. Return `X` and its names.

        Inverting a step that mixes features would give values that no contribution belongs to.
        """
        steps = [*self.preceding_steps, self.estimator]
        while len(steps) > 1 and _is_invertible_per_feature(steps[-2]):
            steps.pop()
            X = np.asarray(steps[-1].inverse_transform(X))
        return X, _get_input_names(steps)


def _is_invertible_per_feature(step: Any) -> bool:
    if isinstance(step, FunctionTransformer):
        return step.inverse_func is not None and step.feature_names_out in (None, "one-to-one")
    return isinstance(step, OneToOneFeatureMixin) and hasattr(step, "inverse_transform")


def _get_input_names(steps: list[Any]) -> list[str]:
    """Return the names of the features that the last of `steps` receives."""
    if hasattr(steps[-1], "feature_names_in_") or len(steps) == 1:
        return get_feature_names(steps[-1])
    if not hasattr(steps[-2], "get_feature_names_out"):
        return get_feature_names(steps[-1])
    return list(steps[-2].get_feature_names_out(_get_input_names(steps[:-1])))


def unwrap_estimator(estimator: Any, *classes: type) -> UnwrappedEstimator:
    """Return the first step of `estimator`, or of its detector, that is one of `classes`."""
    steps = flatten_steps(estimator)
    if not isinstance(steps[-1], classes) and isinstance(steps[-1], OutlierFilter | DTMClustering):
        check_is_fitted(steps[-1])
        steps[-1:] = flatten_steps(steps[-1].detector_)
    for index, step in enumerate(steps):
        if isinstance(step, classes):
            check_is_fitted(step)
            return UnwrappedEstimator(step, steps[:index])
    raise TypeError(
        f"estimator must be a {' or '.join(cls.__name__ for cls in classes)}, or contain one in a "
        f"Pipeline or a search; got {type(steps[-1]).__name__}."
    )
