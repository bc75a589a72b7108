"""The inliers of a training set, from any detector of outliers or of label errors."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.neighbors import LocalOutlierFactor

from skdtm._meta.cluster_assignment import (
    is_pairwise,
)
from skdtm._meta.indexing import (
    compute_row_ids,
    index_params,
    index_samples,
    take_columns,
)
from skdtm._meta.introspection import (
    flatten_steps,
    is_frozen,
)
from skdtm._utils.arrays import Array, group_indices_by_label
from skdtm._utils.validation import check_weights

_MIN_CLASS_SIZE = 10  # fewer distinct samples are too few to detect outliers within a class


def fit_detector(detector: Any, X: Any, params: dict[str, Any]) -> Array:
    """Fit `detector` so that it can predict, and return the inlier mask of `X`."""
    final_step = flatten_steps(detector)[-1]
    # LocalOutlierFactor labels training samples with novelty=False, and new ones with novelty=True.
    has_novelty_param = isinstance(final_step, LocalOutlierFactor) and not is_frozen(detector)
    if has_novelty_param:
        final_step.set_params(novelty=False)
    if hasattr(detector, "fit_predict") and not is_frozen(detector):
        predictions = detector.fit_predict(X, **params)
    else:
        predictions = detector.fit(X, None, **params).predict(X)
    if has_novelty_param:
        final_step.set_params(novelty=True)
    if not np.isin(predictions, (-1, 1)).all():
        raise TypeError(
            "detector must label inliers 1 and outliers -1, as in scikit-learn; "
            f"{type(final_step).__name__} returned other labels."
        )
    return np.asarray(predictions) == 1


def detect_within_classes(
    detector: Any, X: Any, y: Array, weights: Array, params: dict[str, Any], global_mask: Array
) -> Array:
    """Return the mask of the inliers of each class. No class is dropped entirely.

    `global_mask` is the inlier mask over all classes, used if `detector` cannot be refitted.
    """
    has_pairwise_input = is_pairwise(detector)
    row_ids = compute_row_ids(X)
    can_refit = not is_frozen(detector) and not (has_pairwise_input and sparse.issparse(X))
    inlier_mask = global_mask.copy()
    class_indices = np.unique(y, return_inverse=True)[1]
    for rows in group_indices_by_label(class_indices, np.unique(class_indices)):
        if len(np.unique(row_ids[rows[weights[rows] > 0]])) < _MIN_CLASS_SIZE:
            inlier_mask[rows] = True
        elif can_refit:
            X_class = index_samples(X, rows, len(y))
            class_params = index_params(params, rows, len(y))
            X_class = take_columns(X_class, rows) if has_pairwise_input else X_class
            inlier_mask[rows] = fit_detector(clone(detector), X_class, class_params)
        inlier_mask[rows] |= not weights[rows] @ inlier_mask[rows]
    return inlier_mask


def is_label_error_detector(detector: Any) -> bool:
    return hasattr(flatten_steps(detector)[-1], "label_errors")


def find_correct_labels(detector: Any, X: Any, y: Array, weights: Array) -> Array:
    """Return the mask of the labels `y` that the fitted `detector` estimates to be correct.

    No class is dropped entirely.
    """
    *preceding_steps, classifier = flatten_steps(detector)
    for step in preceding_steps:
        X = step.transform(X)
    inlier_mask = np.ones(len(y), dtype=bool)
    weighted_rows = np.flatnonzero(weights)  # a zero-weight sample may have an unseen class
    inlier_mask[weighted_rows] = (
        classifier.label_errors(index_samples(X, weighted_rows, len(y)), y[weighted_rows]) <= 0.5
    )
    _, class_indices = np.unique(y, return_inverse=True)
    inlier_weights = np.bincount(class_indices, weights * inlier_mask)
    return inlier_mask | (inlier_weights[class_indices] == 0)


def detect_inliers(
    detector: Any, X: Any, params: dict[str, Any], classes: Array | None, sample_weight: Any
) -> tuple[Any, Array]:
    """Return a fitted clone of `detector` and the inlier mask. `memory` caches this function."""
    fitted_detector = clone(detector)
    if is_label_error_detector(detector):
        if classes is None:
            raise ValueError(
                "A DTMClassifier as detector finds label errors, so estimator must be a classifier "
                "and y a single column of labels. To detect outliers, set detector=None."
            )
        fitted_detector.fit(X, classes, **params)
        return fitted_detector, find_correct_labels(
            fitted_detector, X, classes, check_weights(sample_weight, len(classes))
        )

    inlier_mask = fit_detector(fitted_detector, X, params)
    if classes is not None:
        weights = check_weights(sample_weight, len(inlier_mask))
        inlier_mask = detect_within_classes(detector, X, classes, weights, params, inlier_mask)
    return fitted_detector, inlier_mask
