"""Validation of the arguments X and Y of a two-sample test."""

from typing import Any

import numpy as np
from scipy import sparse

from skdtm._tabular.column import is_missing_value
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.dataframe import get_category_order, get_column_names


def is_vector(X: Any) -> bool:
    shape = X.shape if hasattr(X, "shape") else np.asarray(X, dtype=object).shape
    return len(shape) == 1 and not sparse.issparse(X)


def split_by_label(X: Any, Y: Any, shape: tuple[int, int]) -> tuple[Array, Array] | None:
    """Return the row indices of both samples if `Y` labels the rows of `X`, or else None.

    `shape` is the shape of `X` as a matrix.
    """
    if not is_vector(Y):
        return None
    labels = np.asarray(Y)
    classes = set(labels.tolist())
    is_binary_target = (
        len(labels) == shape[0] and len(classes) == 2 and not any(map(is_missing_value, classes))
    )
    if shape[1] == 1:
        # Two vectors with the same two values are two samples of a binary feature.
        if is_binary_target and not (is_vector(X) and set(np.asarray(X).tolist()) <= classes):
            raise ValueError(
                "X has 1 feature(s), so Y could be a second sample or labels of the rows of X. "
                "Pass two samples, each of shape (n_samples, 1)."
            )
        return None
    if not is_binary_target:
        raise ValueError(
            f"Y must be 2-D with the {shape[1]} columns of X, or contain one of two labels for "
            f"each of its {shape[0]} sample(s), none missing; got {len(labels)} values of "
            f"{len(classes)} class(es)."
        )
    class_order = get_category_order(Y) or sorted(classes)
    y_label = max(classes, key=class_order.index)
    y_mask = np.array([label == y_label for label in labels.tolist()])
    return np.flatnonzero(~y_mask), np.flatnonzero(y_mask)


def check_same_columns(X: Any, Y: Any, x: Matrix, y: Matrix) -> None:
    """Check that the inputs `X` and `Y`, validated as `x` and `y`, have the same columns."""
    x_names = get_column_names(X)
    y_names = get_column_names(Y)
    if x_names is not None and y_names is not None and x_names != y_names:
        unmatched_names = sorted(set(x_names) ^ set(y_names), key=str)
        hint = (
            f"Only one of them has {unmatched_names[:5]}."
            if unmatched_names
            else "Use Y[X.columns]."
        )
        raise ValueError(f"X and Y must have the same columns in the same order. {hint}")
    if x.shape[1] != y.shape[1]:
        raise ValueError(
            f"X has {x.shape[1]} columns and Y has {y.shape[1]}; the numbers must be equal."
        )
