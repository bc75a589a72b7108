"""The schema of a training table: which columns are audited, and how each is parsed.

The parsers are inferred during `fit` and applied unchanged to every later table.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from skdtm._tabular.column import CATEGORICAL, DATETIME, NUMERIC, Column
from skdtm._tabular.dates import contains_dates
from skdtm._tabular.frame import Frame
from skdtm._tabular.identifiers import is_counter
from skdtm._tabular.notations import find_recurring_notations, mask_notations
from skdtm._tabular.parsing import (
    NumberFormat,
    infer_number_format,
    parse_numbers,
    select_number_format,
    warn_numeric_text,
)
from skdtm._utils.serialization import serializable
from skdtm.audit._encoding import has_frequent_categories
from skdtm.audit._functional_dependencies import MIN_SUPPORT
from skdtm.audit._value_checks import TextFormat

_MAX_ALL_UNPARSED_ROWS = 10  # up to this many rows, a numeric column may be entirely unparsable
_TOO_MANY_CATEGORIES = "too many categories"
_MIN_PRESENT_VALUES = 10
_MIN_REPEATED_FRACTION = 0.1  # of rows with a repeated value, unless the text has a format


@serializable
class ColumnParser(NamedTuple):
    kind: str
    number_format: NumberFormat | None = None  # of numbers stored as text
    is_padded: bool = False
    notations: Sequence[str] = ()  # of text that is valid although it is not in `number_format`

    @classmethod
    def from_column(cls, column: Column, name: Any) -> ColumnParser:
        number_format = infer_number_format(column, name)
        if number_format is not None:
            warn_numeric_text(column, name)
            numbers = parse_numbers(column, number_format)
            notations = find_recurring_notations(numbers, number_format)
            return cls(NUMERIC, number_format, column.is_padded, notations)
        kind = DATETIME if contains_dates(column) else column.kind
        return cls(kind, is_padded=column.is_padded)

    def parse_column(self, column: Column, name: Any) -> Column:
        """Return `column` as numeric or categorical. Dates stay text, for the format check."""
        if self.is_padded:
            column = column.strip_whitespace()
        if self.kind == NUMERIC:
            return self._parse_numeric(column, name)
        if self.number_format is not None:  # two distinct numbers, which are treated as categories
            return self._parse_numeric(column, name).to_categorical()
        if self.kind == DATETIME and not column.has_text:
            return Column(CATEGORICAL, np.full(len(column.values), np.nan))
        if column.kind == DATETIME and not column.is_missing.all():
            raise ValueError(f"Column {name!r} was categorical during fit, but contains datetimes.")
        return column.to_categorical()

    def _parse_numeric(self, column: Column, name: Any) -> Column:
        if column.kind == NUMERIC or column.is_missing.all():
            return Column(NUMERIC, column.values)
        if column.kind == CATEGORICAL and not column.has_text:
            return Column(NUMERIC, column.map_categories(column.categories))
        if column.kind == CATEGORICAL:
            number_format = self._resolve_number_format(column, name)
            numbers = parse_numbers(column, number_format)
            numbers = mask_notations(numbers, number_format, self.notations)
            has_valid_cell = (~column.is_missing & ~numbers.is_unparsed).any()
            if has_valid_cell or len(column.values) <= _MAX_ALL_UNPARSED_ROWS:
                return numbers
        raise ValueError(f"Column {name!r} was numeric during fit, but has type {column.kind!r}.")

    def _resolve_number_format(self, column: Column, name: Any) -> NumberFormat:
        if self.number_format is not None:
            return self.number_format
        warn_numeric_text(column, name)
        return select_number_format(column, name)


def _is_two_valued(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    return len(values) == 0 or bool(((values == values.min()) | (values == values.max())).all())


def _is_free_text(column: Column) -> bool:
    counts = column.count_categories()
    n_repeated = counts[counts >= MIN_SUPPORT].sum()
    if has_frequent_categories(column) or n_repeated > _MIN_REPEATED_FRACTION * counts.sum():
        return False
    return not (column.has_text and TextFormat.fit(column.categories, counts).is_defined)


def _get_skip_reason(column: Column, parser: ColumnParser) -> str | None:
    values = column.values[np.isfinite(column.values)]
    if len(values) < min(_MIN_PRESENT_VALUES, len(column.values) / 2) and column.unparsed is None:
        return "nearly empty"
    if parser.kind == DATETIME:
        return "time stamp"
    if len(values) == 0 or values.min() == values.max():
        return "constant"
    if column.kind == NUMERIC:
        return "identifier" if is_counter(values) else None
    return _TOO_MANY_CATEGORIES if _is_free_text(column) else None


def _parse_training_column(column: Column, name: Any) -> tuple[ColumnParser, Column]:
    parser = ColumnParser.from_column(column, name)
    if column.kind == DATETIME:
        return parser, column
    column = parser.parse_column(column, name)
    if column.kind == NUMERIC and column.unparsed is None and _is_two_valued(column.values):
        return parser._replace(kind=CATEGORICAL), column.to_categorical()
    return parser, column


@dataclass
class ColumnSelection:
    """`skipped` is keyed by column name, and the other dictionaries by column index."""

    names: list
    parsers: dict[int, ColumnParser] = field(default_factory=dict)
    columns: dict[int, Column] = field(default_factory=dict)
    free_text: dict[int, tuple[ColumnParser, Column]] = field(default_factory=dict)
    skipped: dict[Any, str] = field(default_factory=dict)

    @classmethod
    def from_frame(cls, frame: Frame, ignored: list) -> ColumnSelection:
        selection = cls(frame.names)
        for index, name in enumerate(frame.names):
            if name in ignored:
                selection.skipped[name] = "ignored"
            else:
                selection._add_column(
                    index, *_parse_training_column(frame.read_column(index), name)
                )
        if len(selection.skipped) == len(frame.names):
            raise ValueError(
                f"No column of X with {len(frame)} sample(s) can be audited. "
                f"All are skipped: {selection.skipped}."
            )
        return selection

    def _add_column(self, index: int, parser: ColumnParser, column: Column) -> None:
        reason = _get_skip_reason(column, parser)
        if reason is not None:
            self.skipped[self.names[index]] = reason
        # Text that does not parse as a number or date is reported in a skipped column too.
        has_dates_as_text = reason == "time stamp" and column.has_text
        if reason is None or column.unparsed is not None or has_dates_as_text:
            self.parsers[index] = parser
            self.columns[index] = column
        elif reason == _TOO_MANY_CATEGORIES and column.has_text:
            self.free_text[index] = parser, column

    def include_free_text(self) -> None:
        for index, (parser, column) in self.free_text.items():
            del self.skipped[self.names[index]]
            self.parsers[index] = parser
            self.columns[index] = column

    @property
    def date_indices(self) -> list[int]:
        return [index for index, parser in self.parsers.items() if parser.kind == DATETIME]

    def is_audited(self, index: int) -> bool:
        return self.names[index] not in self.skipped
