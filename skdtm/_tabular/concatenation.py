"""Concatenation of one column of two tables under a common type and format."""

from dataclasses import replace
from typing import Any

import numpy as np

from skdtm._tabular.column import (
    CATEGORICAL,
    DATETIME,
    NUMERIC,
    Column,
    parse_boolean_text,
    to_canonical_text,
)
from skdtm._tabular.dates import contains_dates, parse_datetimes
from skdtm._tabular.notations import find_recurring_notations, mask_notations
from skdtm._tabular.parsing import (
    MAX_FEW_CATEGORIES,
    NumberFormat,
    NumeralColumn,
    has_digit,
    infer_number_format,
    is_parsable_text,
    parse_numbers,
    warn_numeric_text,
)
from skdtm._utils.arrays import Array

# Unparsed cells per parsed cell. Above 1, so that a column that is about half parsed is accepted.
_MAX_UNPARSED_RATIO = 3
# Numbers that agree to this many digits differ only by rounding error, as 3 / 10 and 3 * 0.1 do.
_SIGNIFICANT_DIGITS = 14


def _round_significant_digits(values: Array) -> Array:
    """Round `values` to `_SIGNIFICANT_DIGITS`. Integers are unchanged."""
    is_fraction = (values != np.rint(values)) & (np.abs(values) > 1e-290)
    fractions = values[is_fraction]
    scales = 10.0 ** (_SIGNIFICANT_DIGITS - np.ceil(np.log10(np.abs(fractions))))
    rounded = values.copy()
    rounded[is_fraction] = np.rint(fractions * scales) / scales
    return rounded


def _is_single_precision(values: Array) -> bool:
    """Return whether `values` include non-integers and are all exact in float32."""
    with np.errstate(over="ignore"):
        is_exact = np.array_equal(values, values.astype(np.float32), equal_nan=True)
    return is_exact and bool((values > np.floor(values)).any())


def _concatenate_numbers(x: Array, y: Array) -> Array:
    values = np.concatenate([x, y])
    if _is_single_precision(x) or _is_single_precision(
        y
    ):  # otherwise 0.1 would differ between the two precisions
        with np.errstate(over="ignore"):
            return values.astype(np.float32).astype(np.float64)
    return _round_significant_digits(values)


def _has_non_boolean_text(column: Column) -> bool:
    """Return whether `column` has text that cannot match numbers in the other table."""
    if not is_parsable_text(column):
        return False
    return not all(isinstance(parse_boolean_text(text), bool) for text in column.categories)


def _parse_booleans(column: Column) -> Column:
    """Parse the text of `column` if it is all booleans, so that it matches the numbers 0 and 1."""
    if is_parsable_text(column) and not _has_non_boolean_text(column):
        return column.rename_categories(list(map(parse_boolean_text, column.categories)))
    return column


def _normalize_text_categories(categories: list) -> list:
    # A file reader may have parsed the codes of one table as numbers, dropping leading zeros.
    padded_codes = {
        category.lstrip("0"): category for category in categories if isinstance(category, str)
    }
    texts = []
    for category in categories:
        if not isinstance(category, str):
            category = padded_codes.get(to_canonical_text(category), category)
        # Use one spelling for each boolean.
        texts.append(to_canonical_text(parse_boolean_text(to_canonical_text(category))))
    return texts


def _normalize_numeric_categories(x: Column, y: Column) -> list:
    """Return the categories of `x` and `y` as floats of a common precision. Integers stay exact."""
    categories = x.categories + y.categories
    numbers = _concatenate_numbers(np.array(x.categories, float), np.array(y.categories, float))
    for index, number in enumerate(numbers.tolist()):
        if not isinstance(categories[index], int):
            categories[index] = number
    return categories


def _concatenate_categorical(x: Column, y: Column) -> Column:
    x = _parse_booleans(x)
    y = _parse_booleans(y)
    categories = x.categories + y.categories
    if x.has_text or y.has_text:
        categories = _normalize_text_categories(categories)
    elif any(isinstance(category, float) for category in categories):
        categories = _normalize_numeric_categories(x, y)
    values = np.concatenate([x.values, y.values + len(x.categories)])
    column = Column(
        CATEGORICAL, values, categories, x.categorical or y.categorical
    ).rename_categories(categories)

    # Category order breaks ties, so it must not depend on row order or letter case.
    sort_keys = [
        (to_canonical_text(category).casefold(), to_canonical_text(category))
        for category in column.categories
    ]
    order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
    sorted_categories = [column.categories[index] for index in order]
    return replace(
        column, values=column.map_categories(np.argsort(order)), categories=sorted_categories
    )


def _keep_categorical(column: Column) -> Column:
    """Return `column` if it is categorical, and otherwise a column of missing values."""
    if column.kind == CATEGORICAL:
        return column
    return Column(CATEGORICAL, np.full(len(column.values), np.nan))


def _merges_values(text: Column, number_format: NumberFormat) -> bool:
    """Return whether parsing `text` would hide a change from one valid value to another.

    Unparsed cells, such as "1st" and "2nd" beside "4th", are compared as one value.
    """
    numerals = NumeralColumn(text.categories, text.count_categories())
    if numerals.merges_distinct_values(number_format):
        return True
    if len(text.categories) > MAX_FEW_CATEGORIES:
        return False
    return bool(find_recurring_notations(parse_numbers(text, number_format), number_format))


def _infer_common_format(
    x: Column, y: Column, text: Column, name: Any, force_numeric: bool
) -> NumberFormat | None:
    """Return the number format of `text`, the concatenated text of `x` and `y`.

    If it has none, return the format of `x` or `y`. The other column then fails to parse.
    """
    number_format = infer_number_format(text, name, force_numeric)
    if number_format is None and x.has_text and y.has_text and not text.categorical:
        number_format = infer_number_format(x, name) or infer_number_format(y, name)
    if number_format is None or force_numeric:
        return number_format
    return None if _merges_values(text, number_format) else number_format


def _check_parsed(parsed: Column, name: Any) -> None:
    """Raise if most of `parsed` is in another format. Text without digits is allowed."""
    unparsed = parsed.unparsed
    if unparsed is None:
        return
    n_parsed = np.count_nonzero(~parsed.is_missing)
    n_with_digits = unparsed.count_categories() @ list(map(has_digit, unparsed.categories))
    if n_parsed == 0 or n_with_digits > _MAX_UNPARSED_RATIO * n_parsed:
        raise ValueError(
            f"Column {name!r} has inconsistent formats in X and Y: "
            f"{unparsed.count_categories().sum()} values, such as {unparsed.categories[0]!r}, "
            f"cannot be parsed as {parsed.kind}s. Convert it to the same dtype in both."
        )


def _parse_number_columns(
    x: Column, y: Column, number_format: NumberFormat, name: Any
) -> tuple[Column, Column]:
    x, y = (
        parse_numbers(column, number_format) if column.has_text else column for column in (x, y)
    )
    # A notation that both tables use is consistent, however its frequency changed.
    x_notations = find_recurring_notations(x, number_format)
    y_notations = find_recurring_notations(y, number_format)
    shared_notations = [notation for notation in x_notations if notation in y_notations]
    for column in (x, y):
        _check_parsed(mask_notations(column, number_format, shared_notations), name)
    return x, y


def _parse_text_columns(
    x: Column, y: Column, name: Any, force_numeric: bool
) -> tuple[Column, Column]:
    """Return `x` and `y`, with their text parsed if it represents numbers or dates."""
    text = _concatenate_categorical(_keep_categorical(x), _keep_categorical(y))
    number_format = _infer_common_format(x, y, text, name, force_numeric)
    if number_format is not None:
        warn_numeric_text(text, name)
        return _parse_number_columns(x, y, number_format, name)
    if contains_dates(text, expects_dates=DATETIME in (x.kind, y.kind)):
        x, y = (parse_datetimes(column) if column.has_text else column for column in (x, y))
        _check_parsed(x, name)
        _check_parsed(y, name)
    return x, y


def concatenate_columns(x: Column, y: Column, name: Any) -> Column:
    if x.is_padded or y.is_padded:
        x = x.strip_whitespace()
        y = y.strip_whitespace()
    if x.has_text or y.has_text:
        has_numbers = any(
            column.kind == NUMERIC and not column.is_missing.all() for column in (x, y)
        )
        x, y = _parse_text_columns(x, y, name, force_numeric=has_numbers)

    kinds = {column.kind for column in (x, y) if not column.is_missing.all()} or {NUMERIC}
    has_non_boolean_text = _has_non_boolean_text(x) or _has_non_boolean_text(y)
    # Missing values cast booleans to floats, and files do not preserve categorical dtypes.
    if kinds == {CATEGORICAL} or (kinds == {NUMERIC, CATEGORICAL} and not has_non_boolean_text):
        return _concatenate_categorical(x.to_categorical(), y.to_categorical())
    if len(kinds) > 1:
        raise ValueError(
            f"Column {name!r} is a {x.kind} in one table and a {y.kind} in the other. "
            "Convert it to the same dtype in both."
        )

    unparsed = None
    if x.unparsed or y.unparsed:
        unparsed = _concatenate_categorical(
            *(column.unparsed or _keep_categorical(column) for column in (x, y))
        )
    kind = DATETIME if DATETIME in kinds else NUMERIC
    return Column(kind, _concatenate_numbers(x.values, y.values), unparsed=unparsed)
