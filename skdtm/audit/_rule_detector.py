"""Rule-based detector: the checks that need no neighbor search.

It flags typos, rare formats, unparsable numbers and dates, sentinel values, and violations of
functional dependencies. A flagged cell is corrected or masked, so that it does not inflate the
scores of the other cells in its row.
"""

import itertools
import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from skdtm._tabular.column import CATEGORICAL, NUMERIC, Column
from skdtm._tabular.dates import are_dates
from skdtm._utils.arrays import Array
from skdtm._utils.serialization import serializable
from skdtm.audit._cell_scores import DEFAULT_THRESHOLD
from skdtm.audit._flags import (
    NOT_A_DATE,
    NOT_A_NUMBER,
    RARE_FORMAT,
    SENTINEL_VALUE,
    CellFlags,
    FlagReason,
)
from skdtm.audit._functional_dependencies import (
    MISSING_ID,
    UNKNOWN_ID,
    FunctionalDependency,
    encode_numeric_ids,
    find_dependencies,
    find_discrete_values,
    localize_errors,
    to_shortest_decimal,
)
from skdtm.audit._typos import CategoryAssociationTest
from skdtm.audit._value_checks import (
    RARE_FRACTION,
    TextFormat,
    find_sentinel_values,
    infer_fixed_length,
)
from skdtm.audit._vocabulary import Vocabulary

_MIN_TOKEN_COUNT = 10  # for an alphabetic token in a numeric column to be valid
# A table has a high typo rate if its singleton typos reach this count and this fraction of rows.
_HIGH_TYPO_COUNT = 8
_HIGH_TYPO_FRACTION = 0.02
_ZERO_PADDED_DATE = re.compile(r"(\d+[-/.])*0\d[-/.\d]*")

type Columns = dict[int, Column]  # by column index


class RuleResult(NamedTuple):
    flags: dict[int, CellFlags]
    cleaned: Columns  # with typos corrected and other flagged cells masked
    ids: dict[int, Array]  # input to the functional dependencies


def _mask_rows(column: Column, rows: Array) -> Column:
    if len(rows) == 0:
        return column
    values = column.values.copy()
    values[rows] = np.nan
    return replace(column, values=values)


def _find_valid_tokens(column: Column) -> list[str]:
    """Return the frequent alphabetic tokens, such as "none", of the numeric `column`."""
    if column.unparsed is None:
        return []
    is_frequent = column.unparsed.count_categories() >= max(
        _MIN_TOKEN_COUNT, RARE_FRACTION * len(column.values)
    )
    return [
        text
        for text in itertools.compress(column.unparsed.categories, is_frequent)
        if text.isalpha()
    ]


def _infer_date_length(dates: Column) -> int | None:
    """Return the fixed text length of `dates`, or None. Only zero-padded dates have one."""
    if any(map(_ZERO_PADDED_DATE.fullmatch, dates.categories)):
        return infer_fixed_length(dates.categories, dates.count_categories())
    return None


def _fit_vocabularies(columns: Columns, column_indices: list[int]) -> dict[int, Vocabulary]:
    vocabularies = {j: Vocabulary.from_column(columns[j]) for j in column_indices}
    if not vocabularies:
        return {}
    n_typos = sum(vocabulary.n_singleton_typos for vocabulary in vocabularies.values())
    n_rows = len(columns[column_indices[0]].values)
    has_high_typo_rate = n_typos >= max(_HIGH_TYPO_COUNT, _HIGH_TYPO_FRACTION * n_rows)
    association_test = CategoryAssociationTest(columns)
    return {
        j: vocabulary.add_table_context(
            n_typos // len(vocabularies),
            has_high_typo_rate,
            partial(association_test.is_distinct_category, j),
        )
        for j, vocabulary in vocabularies.items()
    }


@serializable
class RuleDetector(NamedTuple):
    """The dictionaries are keyed by column index."""

    vocabularies: dict[int, Vocabulary]
    sentinel_values: dict[int, list[float]]
    valid_tokens: dict[int, list[str]]  # frequent in a numeric column, and therefore not errors
    date_lengths: dict[int, int | None]  # length of the text, if it is fixed
    discrete_values: dict[int, Array]  # of the numeric columns that are eligible for dependencies
    id_columns: list[int]  # maps the column indices of `dependencies` to those of the table
    dependencies: list[FunctionalDependency]
    # Of a cell that violates a rule: it is reported, but after the most extreme numeric outliers.
    rule_score: float = 3.5
    threshold: float = DEFAULT_THRESHOLD  # above it, a cell is the preferred error of a violation

    @classmethod
    def fit(cls, columns: Columns, date_indices: list[int], names: list) -> RuleDetector:
        sentinel_values = {}
        valid_tokens = {}
        discrete_values = {}
        for j, column in columns.items():
            if column.kind == NUMERIC:
                sentinel_values[j] = find_sentinel_values(column.values)
                valid_tokens[j] = _find_valid_tokens(column)
                if (unique_values := find_discrete_values(column)) is not None:
                    discrete_values[j] = unique_values
        date_lengths = {j: _infer_date_length(columns[j]) for j in date_indices}
        categorical = [j for j in columns if j not in valid_tokens and j not in date_indices]
        vocabularies = _fit_vocabularies(columns, categorical)
        detector = cls(
            vocabularies,
            sentinel_values,
            valid_tokens,
            date_lengths,
            discrete_values,
            id_columns=[],
            dependencies=[],
        )

        # Ties are broken by column name, so that the result is independent of column order.
        ids = detector._check_each_column(columns, False).ids
        id_columns = sorted(ids, key=lambda j: str(names[j]))
        if len(id_columns) < 2:
            return detector._replace(discrete_values={})
        id_matrix = np.column_stack([ids[j] for j in id_columns])
        is_text = [columns[j].has_text for j in id_columns]
        has_format = [
            j in vocabularies and vocabularies[j].text_format.is_defined for j in id_columns
        ]
        dependencies = find_dependencies(id_matrix, is_text, has_format)
        return detector._replace(id_columns=id_columns, dependencies=dependencies)

    @property
    def has_high_typo_rate(self) -> bool:
        """Whether unambiguous typos are so frequent that ambiguous values count as typos too."""
        return any(vocabulary.has_high_typo_rate for vocabulary in self.vocabularies.values())

    def _flag_invalid(self, column: Column, is_valid: Any, message: str, flags: CellFlags) -> None:
        """Flag the rows of `column` whose category is false in the mask `is_valid`."""
        rows = np.flatnonzero(column.map_categories(is_valid) == 0)
        flags.flag_rows(rows, self.rule_score, FlagReason(message))

    def _check_numbers(self, index: int, column: Column, flags: CellFlags) -> Column:
        if column.unparsed is not None:
            is_valid = [text in self.valid_tokens[index] for text in column.unparsed.categories]
            self._flag_invalid(column.unparsed, is_valid, NOT_A_NUMBER, flags)
        rows = np.flatnonzero(np.isin(column.values, self.sentinel_values[index]))
        flags.flag_rows(rows, self.rule_score, FlagReason(SENTINEL_VALUE))
        return _mask_rows(column, rows)

    def _check_dates(self, index: int, column: Column, flags: CellFlags) -> Column:
        text_format = TextFormat(length=self.date_lengths[index])
        is_match = list(map(text_format.is_match, column.categories))
        self._flag_invalid(column, is_match, RARE_FORMAT, flags)
        self._flag_invalid(column, are_dates(column.categories), NOT_A_DATE, flags)
        return column

    def _check_categories(
        self, index: int, column: Column, flags: CellFlags, exclude_self: bool
    ) -> Column:
        """Return `column` recoded to the vocabulary's categories, with NaN for unknown ones."""
        vocabulary = self.vocabularies[index]
        result = vocabulary.check_categories(column.categories, self.rule_score, exclude_self)
        rows = np.flatnonzero(~column.is_missing)
        flags.add_flags(rows, column.values[rows].astype(np.intp), result.scores, result.reasons)
        codes = np.where(result.indices >= 0, result.indices, np.nan)
        return Column(CATEGORICAL, column.map_categories(codes), vocabulary.categories)

    def _check_each_column(self, columns: Columns, exclude_self: bool) -> RuleResult:
        result = RuleResult({}, {}, {})
        for j, column in columns.items():
            flags = result.flags[j] = CellFlags.make_empty(len(column.values))
            if j in self.date_lengths:
                cleaned = self._check_dates(j, column, flags)
            elif j in self.vocabularies:
                cleaned = self._check_categories(j, column, flags, exclude_self)
                ids = np.where(
                    column.is_missing, MISSING_ID, np.nan_to_num(cleaned.values, nan=UNKNOWN_ID)
                )
                result.ids[j] = ids.astype(np.int32)
            else:
                cleaned = self._check_numbers(j, column, flags)
                if j in self.discrete_values:
                    ids = encode_numeric_ids(cleaned, self.discrete_values[j])
                    result.ids[j] = ids.astype(np.int32)
            result.cleaned[j] = cleaned
        return result

    def _decode_id(self, index: int, value_id: int) -> Any:
        if value_id < 0:
            return None
        if index in self.vocabularies:
            return self.vocabularies[index].categories[value_id]
        return to_shortest_decimal(float(self.discrete_values[index][value_id]))

    def check_cells(self, columns: Columns, names: list, exclude_self: bool = False) -> RuleResult:
        """Apply every rule to `columns`. With `exclude_self`, score training rows as new rows."""
        result = self._check_each_column(columns, exclude_self)
        if not self.dependencies:
            return result
        ids = np.column_stack([result.ids[j] for j in self.id_columns])
        is_flagged = np.column_stack(
            [result.flags[j].scores > self.threshold for j in self.id_columns]
        )
        for dependency in self.dependencies:
            if dependency.is_strong and self.id_columns[dependency.dependent] in self.vocabularies:
                flags = result.flags[self.id_columns[dependency.dependent]]
                flags.is_supported |= dependency.is_supported(ids)
        for rows, error_column, contradicted_column, expected_ids in localize_errors(
            self.dependencies, ids, is_flagged, exclude_self
        ):
            j = self.id_columns[error_column]
            message = f"contradicts {names[self.id_columns[contradicted_column]]}"
            unique_ids, inverse = np.unique(expected_ids, return_inverse=True)
            reasons = [
                FlagReason(message, self._decode_id(j, value_id))
                for value_id in unique_ids.tolist()
            ]
            scores = np.full(len(reasons), self.rule_score)
            result.flags[j].add_flags(rows, inverse, scores, reasons)
            result.cleaned[j] = _mask_rows(result.cleaned[j], rows)
        return result
