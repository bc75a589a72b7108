"""Indexing, interleaving and matching the rows of any supported container."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing, check_array, indexable

from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.dataframe import (
    get_column_names,
    has_one_float_type,
    replace_float_columns,
    take_rows,
    to_frame,
)
from skdtm._utils.deduplication import (
    build_hash_index,
    find_unique_rows,
    hash_rows,
    query_hash_index,
)
from skdtm._utils.serialization import serializable
from skdtm._utils.validation import check_sample

# scikit-learn's names for validation data, which is never indexed with the training samples.
_VALIDATION_PARAMS = ("X_val", "y_val", "sample_weight_val")


def _has_entry_per_sample(value: Any, n_samples: int) -> bool:
    is_array_like = hasattr(value, "__len__") or hasattr(value, "__array__")
    if isinstance(value, str | dict) or not is_array_like:
        return False
    (value,) = indexable(value)
    length = value.shape[:1] if hasattr(value, "shape") else (len(value),)
    return length == (n_samples,)


def strip_step_prefix(name: str) -> str:
    """Return a parameter's name without the ``step__`` prefixes of enclosing Pipelines."""
    return name.rpartition("__")[2]


def find_per_sample_params(params: dict[str, Any], n_samples: int) -> list[str]:
    """Return the names of the fit parameters that have an entry for each training sample."""
    return [
        name
        for name, value in params.items()
        if strip_step_prefix(name) not in _VALIDATION_PARAMS
        and _has_entry_per_sample(value, n_samples)
    ]


def index_params(params: dict[str, Any], rows: Array, n_samples: int) -> dict[str, Any]:
    """Return `params`, with each per-sample parameter restricted to `rows`."""
    names = find_per_sample_params(params, n_samples)
    return params | {name: index_samples(params[name], rows, n_samples) for name in names}


def index_samples(value: Any, rows: Array, n_samples: int) -> Any:
    """Return `value[rows]` if `value` has `n_samples` entries, and otherwise `value` unchanged."""
    return (
        take_rows(indexable(value)[0], rows) if _has_entry_per_sample(value, n_samples) else value
    )


def requires_row_support(X: Any) -> bool:
    """Return whether synthetic points would change the column dtypes of `X`.

    A pipeline may select columns by dtype.
    """
    frame = to_frame(X)
    return frame is not None and not has_one_float_type(frame)


def replace_float_values(X: Any, values: Matrix) -> Any:
    """Return `X` with `values` in its float columns, preserving their names and dtypes.

    An array has one dtype, so all its columns are replaced.
    """
    frame = to_frame(X)
    if frame is not None:
        return replace_float_columns(frame, values)
    dtype = check_array(X, accept_sparse=True, dtype=[np.float64, np.float32]).dtype
    values = values.astype(dtype)
    return sparse.csr_array(values) if sparse.issparse(X) else values


def take_columns(matrix: Any, columns: Array) -> Any:
    """Return `matrix[:, columns]`, preserving a graph's explicit zeros and order within rows."""
    return (matrix.tocsr() if sparse.issparse(matrix) else np.asarray(matrix))[:, columns]


def interleave_rows(kept: Any, dropped: Any, mask: Array) -> Any:
    """Return the rows of `kept` where `mask` is True and those of `dropped` elsewhere.

    The result has the container type of `kept`.
    """
    if sparse.issparse(kept):
        concatenated = sparse.vstack([kept, dropped], format="csr")
    elif hasattr(kept, "iloc"):
        import pandas as pd

        concatenated = pd.concat([kept, dropped])
    elif get_column_names(kept) is not None:
        frames: list[Any] = [to_frame(kept), to_frame(dropped)]
        concatenated = nw.concat(frames).to_native()
    else:
        concatenated = np.concatenate([kept, dropped])
    original_rows = np.argsort(~mask, kind="stable")
    return _safe_indexing(concatenated, np.argsort(original_rows))


def _try_convert_to_matrix(X: Any) -> Matrix | None:
    try:
        return check_sample(X, "X", "precomputed" if sparse.issparse(X) else "nan_euclidean")
    except ValueError, TypeError:  # text, which an inner pipeline encodes
        return None


def compute_row_ids(X: Any) -> Array:
    """Return an integer ID for each row of `X`. Duplicates get the same ID if `X` is numeric."""
    matrix = _try_convert_to_matrix(X)
    return np.arange(np.shape(X)[0]) if matrix is None else find_unique_rows(matrix)[1]


@serializable
class RowHashIndex(NamedTuple):
    """Hashes of the training rows. A second hash verifies matches, so no row is stored."""

    sorted_hashes: Array
    order: Array  # the training index of each sorted hash
    verification_hashes: Array  # by training index
    verification_seed: int


def build_row_hash_index(X: Any) -> RowHashIndex | None:
    """Return a hash index of the rows of `X`, or None if `X` is not numeric."""
    matrix = _try_convert_to_matrix(X)
    if matrix is None:
        return None
    return RowHashIndex(*build_hash_index(matrix), hash_rows(matrix, seed=1), verification_seed=1)


def match_training_rows(index: RowHashIndex | None, X: Any) -> tuple[Array, Array]:
    """Return the indices of the rows of `X` found in `index`, and their training indices."""
    matrix = None if index is None else _try_convert_to_matrix(X)
    if index is None or matrix is None:
        return np.empty(0, np.intp), np.empty(0, np.intp)
    rows, training_indices = query_hash_index((index.sorted_hashes, index.order), matrix)
    hashes = hash_rows(matrix, index.verification_seed)
    is_match = hashes[rows] == index.verification_hashes[training_indices]
    return rows[is_match], training_indices[is_match]
