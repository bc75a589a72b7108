"""A column of any dtype encoded as floats, with NaN for missing values.

The encoding depends only on the type of the values.
"""

import datetime
import numbers
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np

from skdtm._utils.arrays import Array

NUMERIC = "number"
CATEGORICAL = "category"
DATETIME = "time stamp"
IDENTIFIER = "identifier"
_NESTED_TYPES = list, tuple, dict, np.ndarray


def to_category_indices(codes: Array) -> Array:
    """Return `codes` as integers. NaN becomes -1, the entry of a lookup table reserved for it."""
    return np.nan_to_num(codes, nan=-1).astype(np.intp)


def is_missing_value(value: Any) -> bool:
    # NaN differs from itself, and pandas' NA has no truth value.
    return value is None or str(value == value) != "True"


def _is_present(value: Any) -> bool:
    """Return False for a missing value or its string form, such as "" or "nan"."""
    if isinstance(value, str):
        return value.strip() not in ("", "nan", "NaN")
    return isinstance(value, _NESTED_TYPES) or not is_missing_value(value)


def _normalize_nested(value: Any) -> Any:
    """Convert lists and records to builtins, whose `str` is complete and library-independent."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _normalize_nested(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalize_nested(item) for item in value]
    return None if is_missing_value(value) else _to_int_if_integral(value)


def _to_int_if_integral(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def to_canonical_text(category: Any) -> str:
    """Return a string that is the same for 7, 7.0 and "7"."""
    return str(_to_int_if_integral(category))


def parse_boolean_text(text: str) -> Any:
    return {"true": True, "false": False}.get(text.strip().casefold(), text)


def encode_categories(values: Array) -> tuple[list, Array]:
    """Return the unique `values` in order of first occurrence, and the code of each row."""
    code_by_value: dict[Any, int] = {}
    try:
        codes = [code_by_value.setdefault(value, len(code_by_value)) for value in values.tolist()]
    except TypeError:  # nested values are unhashable, so their strings are encoded instead
        nested = map(_normalize_nested, values)
        return encode_categories(
            np.array([None if v is None else str(v) for v in nested], dtype=object)
        )
    return list(code_by_value), np.array(codes, dtype=np.intp)


def _to_builtin(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float) else str(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool)


def _is_datetime(value: Any) -> bool:
    return hasattr(value, "year") or isinstance(value, datetime.time | np.datetime64)


@dataclass(frozen=True)
class Column:
    """An encoded column. `values` are category codes if it is categorical, and 0 if datetime."""

    kind: str
    values: Array
    categories: list = field(default_factory=list)
    categorical: bool = False  # declared by the dtype, so the categories are never parsed
    unparsed: Column | None = None  # text that failed to parse, in rows where `values` is NaN

    @classmethod
    def from_values(cls, values: Array, categorical: bool = False) -> Column:
        if values.dtype.kind == "M":
            return cls(DATETIME, np.where(np.isnat(values), np.nan, 0))
        if values.dtype.kind == "m":
            return cls(NUMERIC, values / np.timedelta64(1, "s"))
        if values.dtype.kind in "fiu" and not categorical:
            return cls(NUMERIC, values.astype(np.float64))

        unique_values, codes = encode_categories(values)
        categorical |= isinstance(next(filter(_is_present, values), None), _NESTED_TYPES)
        column = cls(CATEGORICAL, codes.astype(np.float64), unique_values, categorical)
        column = column.keep_categories(list(map(_is_present, unique_values)))
        categories = column.categories
        if not categorical:
            if all(map(_is_number, categories)):
                return cls(NUMERIC, column.map_categories(categories))
            if all(isinstance(value, datetime.timedelta) for value in categories):
                return cls(
                    NUMERIC, column.map_categories([value.total_seconds() for value in categories])
                )
            if all(map(_is_datetime, categories)):
                return column.keep_missing_mask(DATETIME)
        column = replace(column, categories=list(map(_to_builtin, categories)))
        return (
            column.rename_categories(list(map(to_canonical_text, column.categories)))
            if column.has_text
            else column
        )

    @property
    def is_padded(self) -> bool:
        """Whether most strings have surrounding whitespace, which is then padding from the file."""
        if not self.has_text:
            return False
        has_spaces = [text != text.strip() for text in self.categories]
        return bool(np.average(has_spaces, weights=self.count_categories()) > 0.5)

    def strip_whitespace(self) -> Column:
        return (
            self.rename_categories([text.strip() for text in self.categories])
            if self.has_text
            else self
        )

    @property
    def is_missing(self) -> Array:
        """Mask of the rows that have no value of type `kind`."""
        return np.isnan(self.values)

    @property
    def is_unparsed(self) -> Array:
        return (
            np.zeros(len(self.values), bool) if self.unparsed is None else ~self.unparsed.is_missing
        )

    @property
    def has_text(self) -> bool:
        return any(isinstance(category, str) for category in self.categories)

    def map_categories(self, category_values: Any) -> Array:
        """Return the entry of `category_values` for each row, or NaN for a missing value."""
        lookup_table = np.append(np.asarray(category_values, dtype=np.float64), np.nan)
        return lookup_table[to_category_indices(self.values)]

    def count_categories(self) -> Array:
        return np.bincount(
            self.values[~self.is_missing].astype(np.intp), minlength=len(self.categories)
        )

    def keep_categories(self, is_kept: Any) -> Column:
        """Return a column in which the categories where `is_kept` is false are missing values."""
        new_codes = np.where(is_kept, np.cumsum(is_kept) - 1, np.nan)
        categories = [
            category for category, kept in zip(self.categories, is_kept, strict=True) if kept
        ]
        return replace(self, values=self.map_categories(new_codes), categories=categories)

    def rename_categories(self, names: list) -> Column:
        """Return a column with the categories renamed to `names`. Equal names are merged."""
        categories, new_codes = encode_categories(np.fromiter(names, object))
        return replace(self, values=self.map_categories(new_codes), categories=categories)

    def take(self, indices: Array) -> Column:
        """Return the rows at `indices`, without the unused categories."""
        unparsed = None if self.unparsed is None else self.unparsed.take(indices)
        subset = replace(self, values=self.values[indices], unparsed=unparsed)
        return subset.keep_categories(subset.count_categories() > 0) if self.categories else subset

    def convert_categories(self, kind: str, category_values: Array) -> Column:
        """Return a `kind` column of `category_values`. Categories mapped to NaN are `unparsed`."""
        is_unparsed = np.isnan(category_values)
        unparsed = self.keep_categories(is_unparsed) if is_unparsed.any() else None
        return Column(kind, self.map_categories(category_values), unparsed=unparsed)

    def to_categorical(self) -> Column:
        return (
            self if self.kind == CATEGORICAL else Column.from_values(self.values, categorical=True)
        )

    def keep_missing_mask(self, kind: str) -> Column:
        return Column(kind, np.where(self.is_missing, np.nan, 0), unparsed=self.unparsed)
