"""Validation of input data and parameters."""

import math
import numbers
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state, check_scalar
from sklearn.utils.validation import validate_data

from skdtm._utils.arrays import Array, Matrix, get_stored_values
from skdtm._utils.dataframe import find_non_numeric_column, to_frame, to_series

_MAX_MASSES = 10_000
_MAX_OUTPUT_ENTRIES = 500_000_000  # 4 GB
MAX_CLUSTERS = 5000  # centers that are optimized jointly: a K x K matrix takes 200 MB
MAX_POINTS = 500_000  # centers of a partitioned compression

type Seed = int | np.random.RandomState | None


class NonNumericError(ValueError):
    """The input contains text, categorical or temporal values."""


def _is_non_numeric_text(value: Any) -> bool:
    with suppress(ValueError, TypeError):
        float(value)
        return False
    return isinstance(value, str | bytes)


def _describe_non_numeric(X: Any, name: str) -> str | None:
    """Describe the location and type of non-numeric data in `X`, or return None."""
    if isinstance(X, np.ndarray):
        if X.dtype.kind in "mM":
            return f"{name} has type {X.dtype}"
        if X.dtype.kind in "OUS" and any(map(_is_non_numeric_text, X.flat)):
            return f"{name} has type str"
        return None
    series = to_series(X)
    frame = to_frame(X if series is None else series, name)
    non_numeric_column = None if frame is None else find_non_numeric_column(frame)
    if non_numeric_column is None:
        return None
    column_name, type_name = non_numeric_column
    subject = f"Column {column_name!r} of {name}" if series is None else name
    return f"{subject} has type {type_name}"


def _check_numeric(X: Any, name: str) -> None:
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        raise ValueError(f"{name} has masked entries. Fill them or drop their rows.")
    description = _describe_non_numeric(X, name)
    if description is not None:
        raise NonNumericError(
            f"{description}, but distances require numeric input. Encode it or drop it. "
            "TableAuditor and DriftTest accept non-numeric columns."
        )


def _canonicalize_values(X: Matrix, name: str, metric: Any) -> Matrix:
    """Return `X` in canonical form, and raise on values that `metric` does not support."""
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=np.float64, copy=True)
        X.sum_duplicates()
        if metric != "precomputed":  # in a graph, an explicit zero is a neighbor
            X.eliminate_zeros()
    values = get_stored_values(X)
    if values.dtype.kind != "f" or values.size == 0:
        return X
    with np.errstate(all="ignore"):  # one pass suffices, unless the sum overflows
        if np.isfinite(values.sum(dtype=np.promote_types(values.dtype, np.float32))):
            return X
    min_value = values.min()
    max_value = values.max()
    if np.isnan(min_value) and metric != "nan_euclidean":
        hint = "Impute the missing values or drop their rows."
        if metric not in (None, "precomputed"):
            hint = "Use metric='nan_euclidean', which compares the features present in both rows."
        raise ValueError(f"Input {name} contains NaN. {hint}")
    has_infinity = (
        np.isinf(values).any() if np.isnan(min_value) else np.isinf([min_value, max_value]).any()
    )
    if has_infinity and metric != "precomputed":
        raise ValueError(f"Input {name} contains infinity. Replace it or drop its rows.")
    # NaN has many bit patterns, and rows are hashed by bit pattern.
    return np.where(np.isnan(X), np.nan, X) if np.isnan(min_value) and values is X else X


# Arrays of these dtypes are converted chunk by chunk, so a large one is never copied in full.
_PRESERVED_DTYPES: list[Any] = [
    np.float64,
    np.float32,
    np.float16,
    np.uint8,
    np.int8,
    np.uint16,
    np.int16,
]
_PRESERVED_DTYPES += [np.uint32, np.int32, np.uint64, np.int64, np.bool_]


def _get_check_array_params(X: Any) -> dict[str, Any]:
    dtype = np.float64 if sparse.issparse(X) else _PRESERVED_DTYPES
    return {"accept_sparse": "csr", "dtype": dtype, "ensure_all_finite": False}


def check_input(estimator: Any, X: Any, *, reset: bool, metric: Any = None) -> Matrix:
    """Return `X` as a numeric array or a canonical float64 CSR array.

    The features are recorded in `estimator` if `reset` is true, and checked against it otherwise.
    Pass `metric` only if the caller supports missing values, infinite distances and graphs.
    """
    _check_numeric(X, "X")
    # `check_array` would return such an array unchanged, and takes as long as a query of one row.
    is_valid = type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2 and X.size > 0
    params = _get_check_array_params(X)
    X = validate_data(estimator, X, reset=reset, skip_check_array=is_valid, **params)
    return _canonicalize_values(X, "X", metric)


def check_sample(X: Any, name: str, metric: Any = None) -> Matrix:
    """Validate a function argument as `check_input` does. A 1-D `X` is a single feature."""
    _check_numeric(X, name)
    X = check_array(
        X, ensure_2d=False, ensure_min_samples=0, input_name=name, **_get_check_array_params(X)
    )
    if X.ndim == 0 or 0 in X.shape:
        raise ValueError(f"{name} must have at least one row and column; got shape {X.shape}.")
    return _canonicalize_values(X.reshape(-1, 1) if X.ndim == 1 else X, name, metric)


def check_distance_matrix(X: Matrix, name: str = "X", *, square: bool, graph: bool = False) -> None:
    if sparse.issparse(X) and not graph:
        raise TypeError(
            f"With metric='precomputed', {name} must be dense: a sparse matrix leaves the "
            "distances of its missing entries undefined. "
            "For a graph, use scipy.sparse.csgraph.shortest_path."
        )
    if square and X.shape[0] != X.shape[1]:
        raise ValueError(
            f"With metric='precomputed', {name} must be a square matrix of distances, with inf "
            f"for disconnected samples; got shape {X.shape}."
        )
    if square and sparse.issparse(X) and X.nnz and (X.data == 1).all():
        raise ValueError(
            f"With metric='precomputed', {name} must contain distances, but all entries of this "
            'graph are 1. Build it with mode="distance".'
        )
    if get_stored_values(X).min(initial=0) < 0:
        raise ValueError(
            f"Negative values in data: with metric='precomputed', {name} must contain distances."
        )


def check_weights(weights: Any, n_rows: int, name: str = "sample_weight") -> Array:
    """Return `weights` as a new array of `n_rows` non-negative values, not all zero."""
    if weights is None:
        return np.ones(n_rows)
    if isinstance(weights, numbers.Real):
        weights = np.full(n_rows, weights)
    weights = check_array(
        weights, ensure_2d=False, ensure_min_samples=0, dtype=np.float64, copy=True, input_name=name
    )
    if weights.shape != (n_rows,):
        raise ValueError(
            f"{name} must have shape ({n_rows},), one weight per sample; got {weights.shape}."
        )
    if weights.min() < 0:
        raise ValueError(f"{name} must not be negative; its minimum is {weights.min():g}.")
    if not weights.any():
        raise ValueError(f"Every weight in {name} is zero. At least one must be positive.")
    if weights.max() > 1e300 / n_rows:
        raise ValueError(
            f"The sum of {name} could overflow: its maximum is {weights.max():g}. "
            "Divide the weights by a common factor."
        )
    return weights


def check_number(
    value: Any,
    name: str,
    min_value: float,
    max_value: float = np.inf,
    include_boundaries: str = "left",
) -> float:
    """Return `value` as a float between `min_value` and `max_value`.

    `include_boundaries` names the inclusive bounds: "left", "right", "both" or "neither".
    """
    check_scalar(
        value,
        name,
        numbers.Real,
        min_val=min_value,
        max_val=max_value,
        include_boundaries=include_boundaries,
    )
    if np.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN.")
    return float(value)


def check_count(value: Any, name: str, min_value: int = 1, limit: float = np.inf) -> int:
    check_scalar(value, name, numbers.Integral, min_val=min_value)
    if value > limit:
        raise ValueError(f"{name}={value} is past the limit of {limit:,}, set to bound memory.")
    return int(value)


def check_sample_size(max_samples: Any, n_points: Any, min_size: int) -> int:
    """Return `max_samples` as a count. A float is a fraction of `n_points`."""
    if isinstance(max_samples, numbers.Integral):
        return check_count(max_samples, "max_samples", min_size)
    fraction = check_number(max_samples, "max_samples", 0, 1, include_boundaries="right")
    return max(min_size, math.ceil(fraction * n_points - 1e-9))


def check_option(value: Any, name: str, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def check_masses(m: Any) -> Array:
    """Return `m`, a number or a sequence, as a 1-D array."""
    masses = np.atleast_1d(m)
    if masses.dtype.kind not in "fiu" or masses.ndim != 1 or masses.size == 0:
        raise TypeError(f"m must be a number in (0, 1] or a sequence of them; got {m!r}.")
    if not ((masses > 0) & (masses <= 1)).all():
        hint = " For k neighbors among n samples, use m = k / n." if masses.max() > 1 else ""
        raise ValueError(f"m is a fraction of the mass and must be in (0, 1]; got {m!r}.{hint}")
    check_count(masses.size, "The number of values of m", limit=_MAX_MASSES)
    return masses.astype(np.float64)


def check_output_size(n_rows: int, n_columns: int, hint: str) -> None:
    if n_rows * n_columns > _MAX_OUTPUT_ENTRIES:
        raise ValueError(
            f"A result of {n_rows:,} x {n_columns:,} values is past the limit of "
            f"{_MAX_OUTPUT_ENTRIES:,}, set to bound memory. {hint}"
        )


def check_mass(m: Any) -> float:
    if np.ndim(m) != 0:
        raise TypeError(f"m must be one number in (0, 1] here; got {m!r}.")
    return float(check_masses(m)[0])


def check_order(q: Any) -> float:
    return check_number(q, "q", 1, include_boundaries="both")


def warn_unconverged(max_iter: int) -> None:
    warnings.warn(
        f"The solver did not converge in max_iter={max_iter} iterations. Increase max_iter or tol.",
        ConvergenceWarning,
        stacklevel=2,
    )


def draw_seed(random_state: Seed) -> int:
    return check_random_state(random_state).randint(2**31)
