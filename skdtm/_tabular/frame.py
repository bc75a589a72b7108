"""Column input and result output for arrays and for pandas, polars and Arrow data frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from skdtm._tabular.column import Column
from skdtm._utils.arrays import Array
from skdtm._utils.dataframe import to_frame
from skdtm._utils.optional_dependencies import import_extra


@dataclass(frozen=True)
class Frame:
    """A table that is read one column at a time. The columns of an array are named x0, x1, ..."""

    table: Any
    names: list
    keys: list  # the key in `table` of each column in `names`
    library: str | None = None  # None for an array
    rows: Array | None = None  # selected row indices, applied after a column is read in full

    @classmethod
    def from_input(cls, X: Any, name: str, allow_1d: bool = True) -> Frame:
        """Wrap `X`. If `allow_1d` is true, a 1-D array is accepted as a single column."""
        table: Any = to_frame(X, name)
        if table is not None:
            frame = cls(table, table.columns, table.columns, table.implementation.value)
        else:
            table = _to_2d_array(X, name, allow_1d)
            indices = list(range(table.shape[1]))
            frame = cls(table, [f"x{index}" for index in indices], indices)
        if 0 in table.shape:
            raise ValueError(
                f"{name} must have at least one row and column; got shape {table.shape}."
            )
        return frame

    def __len__(self) -> int:
        return self.table.shape[0] if self.rows is None else len(self.rows)

    @property
    def has_names(self) -> bool:
        return bool(self.library) and all(isinstance(name, str) for name in self.names)

    def get_row_labels(self, rows: Array) -> Any:
        rows = rows if self.rows is None else self.rows[rows]
        index = nw.maybe_get_index(self.table) if self.library else None
        return rows if index is None else index[rows].to_flat_index()

    def take(self, rows: Array) -> Frame:
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def drop_columns(self, names: Sequence) -> Frame:
        indices = [index for index, name in enumerate(self.names) if name not in names]
        kept_names = [self.names[index] for index in indices]
        return replace(self, names=kept_names, keys=[self.keys[index] for index in indices])

    def check_ignored_names(self, ignore: Any) -> list:
        """Validate the parameter `ignore`, and return it as a list of column names."""
        if ignore is None:
            return []
        names = [ignore] if np.ndim(ignore) == 0 and not isinstance(ignore, set) else list(ignore)
        if unknown_names := [name for name in names if name not in self.names]:
            raise ValueError(
                f"ignore names {unknown_names[:5]}, but X has no such column. "
                f"The first columns of X are {self.names[:5]}."
            )
        if set(self.names) <= set(names):
            raise ValueError("ignore names every column of X. At least one column must remain.")
        return names

    def align_columns(
        self,
        names: Sequence,
        by_name: bool,
        input_name: str,
        reference_name: str,
        ignored: Sequence = (),
    ) -> Frame:
        """Return this frame with its columns matched to `names`, the columns of `reference_name`.

        If columns are matched by name, those in `ignored` may be absent.
        """
        if not (by_name and self.library):
            if len(self.names) != len(names):
                raise ValueError(
                    f"{input_name} has {len(self.names)} features, but {reference_name} is "
                    f"expecting {len(names)} features as input."
                )
            return replace(self, names=list(names))
        for table_name, actual_names, expected_names in (
            (input_name, self.names, names),
            (reference_name, names, self.names),
        ):
            if missing_names := sorted(
                set(expected_names) - set(actual_names) - set(ignored), key=str
            ):
                raise ValueError(
                    f"{table_name} is missing the column(s) {missing_names[:5]}. Columns are "
                    f"matched by name: add them to {table_name} or drop them from the other table."
                )
        return replace(self, names=list(names), keys=list(names))

    def read_column(self, column_index: int) -> Column:
        column = self._read_full_column(self.keys[column_index])
        return column if self.rows is None else column.take(self.rows)

    def _read_full_column(self, key: Any) -> Column:
        if sparse.issparse(self.table):
            return Column.from_values(self.table[:, [key]].toarray().ravel())
        if not self.library:
            return Column.from_values(self.table[:, key])
        series = self.table.get_column(key)
        dtype = series.dtype
        is_numpy_compatible = (
            dtype.is_float() or dtype.is_integer() or dtype in (nw.Datetime, nw.Duration)
        )
        if not is_numpy_compatible or dtype in (nw.Int128, nw.UInt128):
            # Every library can convert any of its dtypes to a list, but not compute with all.
            objects = np.fromiter(series.to_list(), object)
            return Column.from_values(objects, categorical=dtype in (nw.Categorical, nw.Enum))
        # Nulls are library-specific, and would change the dtype in the conversion to NumPy.
        column = Column.from_values(series.drop_nulls().to_numpy())
        values = np.full(len(series), np.nan)
        values[~series.is_null().to_numpy()] = column.values
        return replace(column, values=values)


def _to_2d_array(X: Any, name: str, allow_1d: bool) -> Array:
    if isinstance(X, np.ma.MaskedArray):
        X = X.tolist()
    if isinstance(X, list | tuple):  # otherwise one string would cast every number to str
        X = np.array(X, dtype=object)
    X = check_array(
        X,
        accept_sparse="csc",
        dtype=None,
        ensure_all_finite=False,
        ensure_2d=not allow_1d,
        input_name=name,
    )
    if X.dtype.names or (X.ndim == 1 and isinstance(X[0], dict)):
        raise TypeError(f"{name} holds records (dicts or a structured dtype). Pass a data frame.")
    return X.reshape(-1, 1) if X.ndim == 1 else X


def make_frame(columns: dict[str, Any], library: str | None) -> Any:
    """Return `columns` as a data frame of `library`, or of pandas if `library` is None.

    The dtypes do not depend on the number of rows. A list is a column of names or text. An object
    array is a column of mixed types, which only pandas supports.
    """
    backend = import_extra(library or "pandas", "tables")
    if library not in ("polars", "pyarrow"):
        return backend.DataFrame(
            {name: _to_pandas_series(values, backend) for name, values in columns.items()}
        )
    typed_columns = {name: _to_uniform_dtype(values) for name, values in columns.items()}
    # Dtypes cannot be inferred without values, so an empty frame is sliced from a dummy row.
    n_rows = len(next(iter(typed_columns.values())))
    if n_rows == 0:
        typed_columns = {name: _make_dummy_row(values) for name, values in typed_columns.items()}
    string_casts = [
        nw.col(name).cast(nw.String)
        for name in typed_columns
        if isinstance(typed_columns[name], list)
    ]
    return (
        nw.from_dict(typed_columns, backend=backend)
        .with_columns(string_casts)
        .head(n_rows)
        .to_native()
    )


def _to_uniform_dtype(values: Any) -> Any:
    if isinstance(values, list) or values.dtype == object:
        return [None if value is None else str(value) for value in values]
    return values


def _make_dummy_row(empty_values: Any) -> Any:
    return [""] if isinstance(empty_values, list) else np.zeros(1, empty_values.dtype)


def _to_pandas_series(values: Any, pandas: Any) -> Any:
    if not isinstance(values, list):
        return pandas.Series(values, dtype=values.dtype)
    # pandas would not infer a string dtype from an empty list.
    return pandas.Series(values or [""])[: len(values)]
