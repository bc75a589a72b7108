"""Column names, dtypes and rows of the data frames of any library, through narwhals."""

import numbers
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing, indexable

from skdtm._utils.arrays import Array, Matrix, to_dense


def to_frame(X: Any, name: str = "X") -> nw.DataFrame | None:
    """Return `X` as a data frame (a series becomes one column), or None for an array or list."""
    wrapped = nw.from_native(X, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; expected an eager one. Collect it first.")
    if isinstance(wrapped, nw.DataFrame):
        return wrapped
    if isinstance(wrapped, nw.Series):
        return wrapped.alias(wrapped.name or "x0").to_frame()
    if hasattr(X, "__arrow_c_stream__"):  # such as an Arrow RecordBatch
        return nw.from_arrow(X, backend="pyarrow")
    return None


def to_series(X: Any) -> nw.Series | None:
    """Return `X` as a series if it is one, or a vector such as an Index or a Categorical.

    Return None for any other input.
    """
    wrapped = nw.from_native(X, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.Series):
        return wrapped
    library: Any = type(X).__module__.partition(".")[0]
    if library in ("pandas", "pyarrow") and to_frame(X) is None:
        return nw.new_series("x0", X, backend=library)
    return None


def take_rows(X: Any, indices: Array) -> Any:
    """Return the rows of `X` at `indices`, in a container of the same type."""
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if frame is X:
        return _safe_indexing(indexable(X)[0], indices)
    return frame[indices].to_native()


def get_column_names(X: Any) -> list | None:
    """Return the column names of `X`, or None if it is not a data frame."""
    frame = to_frame(X)
    if frame is None or to_series(X) is not None:
        return None
    return frame.columns


def get_category_order(labels: Any) -> list | None:
    """Return the categories of `labels` in order, or None if it is not an ordered categorical."""
    series = to_series(labels)
    if series is None or not nw.is_ordered_categorical(series):
        return None
    if isinstance(series.dtype, nw.Enum):
        return list(series.dtype.categories)
    return series.cat.get_categories().to_list()


def _get_float_dtypes(frame: nw.DataFrame) -> dict[Any, Any]:
    """Return the dtype of each float column of `frame`, keyed by column name."""
    # narwhals does not distinguish some pandas float dtypes, such as nullable and sparse ones.
    if frame.implementation.is_pandas_like():
        dtypes = frame.to_native().dtypes
        return {name: dtype for name, dtype in dtypes.items() if dtype.kind == "f"}
    return {name: dtype for name, dtype in frame.schema.items() if dtype.is_float()}


def has_one_float_type(frame: nw.DataFrame) -> bool:
    """Return whether all columns have one float dtype, so that an array can represent `frame`."""
    dtypes = _get_float_dtypes(frame)
    return len(dtypes) == len(frame.columns) and len(set(dtypes.values())) == 1


def replace_float_columns(frame: nw.DataFrame, values: Matrix) -> Any:
    """Return a native frame with the schema of `frame`, and its float columns from `values`."""
    library = frame.implementation
    dtypes = _get_float_dtypes(frame)
    if sparse.issparse(values):
        values = values.tocsc()
    columns = {}
    for column_index, name in enumerate(frame.columns):
        if name not in dtypes:
            columns[name] = frame.get_column(name)
            continue
        column = to_dense(values[:, column_index : column_index + 1]).ravel()
        if library.is_pandas_like():
            columns[name] = library.to_native_namespace().array(column, dtype=dtypes[name])
        else:
            columns[name] = nw.new_series(name, column, dtypes[name], backend=library)
    return nw.from_dict(columns, backend=library).to_native()


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, numbers.Number | np.bool_)


def find_non_numeric_column(frame: nw.DataFrame) -> tuple[Any, str] | None:
    """Return the name and type of the first text, categorical or temporal column, or None."""
    schema = frame.schema
    # Sparse numbers and periods are both Unknown to narwhals. One value distinguishes them.
    first_row = {}
    if nw.Unknown in schema.dtypes() and len(frame) > 0:
        first_row = dict(zip(frame.columns, frame.row(0), strict=True))

    for name, dtype in schema.items():
        if dtype.is_numeric():
            continue
        if dtype.is_temporal() or dtype in (nw.Categorical, nw.Enum):
            return name, type(dtype).__name__
        values: Any = []
        if dtype in (nw.String, nw.Binary, nw.Object):  # a pandas object can have any type
            values = frame.get_column(name).drop_nulls()
        elif dtype == nw.Unknown:
            values = [first_row.get(name)]
        for value in values:
            if not _is_number(value):
                return name, type(value).__name__
    return None
