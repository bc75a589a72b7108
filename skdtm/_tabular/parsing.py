"""Parsing of numbers stored as text.

All numbers of a column are parsed in one format, which is inferred from the column. A column stays
text if its values are codes, or if parsing would merge values such as the versions 3.1 and 3.10.
"""

import re
import warnings
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from skdtm._tabular.column import NUMERIC, Column
from skdtm._utils.arrays import Array
from skdtm._utils.serialization import serializable

_NUMERAL_PATTERN = re.compile(
    r"(?P<prefix>\D*?)"
    r"(?P<digits>(?:(?<![^\W\d])[.,])?\d(?:[\d.,' ]*\d)?)(?P<exponent>[eE][-+]?\d+)?"
    r"(?P<suffix>\D*| [^\W\d]+[23])"  # as in "12 m2"
)
_DIGIT_PATTERNS = {
    decimal_mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{separator}' ]\d\d\d?)*[{separator}' ]\d{{3}})(\{decimal_mark}\d+)?"
    )
    for decimal_mark, separator in (".,", ",.")
}
# The minus sign, the en dash, the typographic apostrophe, and the no-break and thin spaces.
_TO_ASCII = str.maketrans("\u2212\u2013\u2019\u00a0\u202f\u2009", "--'   ")
_DELETE_SIGNS = str.maketrans("", "", "+-()")
_DELETE_SEPARATORS = str.maketrans("", "", ".,' ")
_MAX_EXACT_DIGITS = 15  # decimal digits that float64 represents exactly
_MAX_TYPO_FRACTION = 0.01  # values this rare may be typos, and do not affect format inference
_MIN_PARSED_CATEGORY_FRACTION = 0.9
# For a column that also has non-numeric text. Fewer are categories, as in "1", "2", "more".
_MIN_UNIQUE_NUMBERS = 10
# With so few unique values, numeric and categorical treatment give similar results.
MAX_FEW_CATEGORIES = 32
_ANY_DIGIT_PATTERN = re.compile(r"\d")
_VERSION_PATTERN = re.compile(r"\d+(\.(0|[1-9]\d*))+")  # no leading zeros, unlike a fraction


@serializable
class NumberFormat(NamedTuple):
    prefix: str
    suffix: str
    decimal_mark: str


class Numeral(NamedTuple):
    prefix: str
    digits: str
    exponent: str
    suffix: str
    is_negative: bool

    @classmethod
    def from_text(cls, text: str) -> Numeral | None:
        match = _NUMERAL_PATTERN.fullmatch(text.translate(_TO_ASCII))
        if match is None:
            return None
        prefix, digits, exponent, suffix = match.groups("")
        # Accounting formats write a negative number in parentheses, or with a trailing sign.
        is_negative = (
            "-" in prefix or suffix.split()[:1] == ["-"] or ("(" in prefix and ")" in suffix)
        )
        prefix = prefix.translate(_DELETE_SIGNS).strip()
        suffix = suffix.translate(_DELETE_SIGNS).strip() if is_negative else suffix.strip()
        return cls(prefix, digits, exponent, suffix, is_negative)

    def to_float(self, number_format: NumberFormat) -> float:
        """Return the value, or NaN if the numeral does not match `number_format`."""
        is_singular = self.digits == "1" and f"{self.suffix}s" == number_format.suffix  # "1 day"
        has_suffix = is_singular or self.suffix == number_format.suffix
        if self.prefix != number_format.prefix or not has_suffix:
            return np.nan
        if not _DIGIT_PATTERNS[number_format.decimal_mark].fullmatch(self.digits):
            return np.nan
        integer_part, _, fraction = self.digits.partition(number_format.decimal_mark)
        magnitude = float(f"{integer_part.translate(_DELETE_SEPARATORS)}.{fraction}{self.exponent}")
        return -magnitude if self.is_negative else magnitude


class NumeralColumn:
    """The unique strings of a column as numerals, with the row count of each."""

    def __init__(self, texts: list[str], counts: Array) -> None:
        self.texts = texts
        self.counts = counts
        self.numerals = [Numeral.from_text(text) for text in texts]

    def to_floats(self, number_format: NumberFormat) -> Array:
        return np.array(
            [
                np.nan if numeral is None else numeral.to_float(number_format)
                for numeral in self.numerals
            ]
        )

    def to_floats_ignoring_affixes(self, decimal_mark: str) -> Array:
        values = np.full(len(self.numerals), np.nan)
        for index, numeral in enumerate(self.numerals):
            if numeral is not None:
                numeral_format = NumberFormat(numeral.prefix, numeral.suffix, decimal_mark)
                values[index] = numeral.to_float(numeral_format)
        return values

    def _find_common_affixes(self) -> tuple[str, str]:
        """Return the most frequent (prefix, suffix) pair."""
        totals: Counter[tuple[str, str]] = Counter({("", ""): 0})
        for numeral, count in zip(self.numerals, self.counts.tolist(), strict=True):
            if numeral is not None:
                totals[numeral.prefix, numeral.suffix] += count
        return max(sorted(totals), key=totals.__getitem__)

    def select_format(self) -> tuple[NumberFormat, str | None]:
        """Return the format that parses the most cells, and an ambiguous string or None."""
        affixes = self._find_common_affixes()
        point_format = NumberFormat(*affixes, ".")
        comma_format = NumberFormat(*affixes, ",")
        point_values = self.to_floats(point_format)
        comma_values = self.to_floats(comma_format)
        point_margin = self.counts @ np.isnan(comma_values) - self.counts @ np.isnan(point_values)
        ambiguous_indices = np.flatnonzero(
            ~np.isnan(point_values) & ~np.isnan(comma_values) & (point_values != comma_values)
        )
        ambiguous_text = None
        if (
            len(ambiguous_indices)
            and abs(point_margin) <= _MAX_TYPO_FRACTION * self.counts[ambiguous_indices].sum()
        ):
            ambiguous_text = self.texts[ambiguous_indices[0]]
        return (point_format if point_margin >= 0 else comma_format), ambiguous_text

    def are_codes(self, number_format: NumberFormat) -> bool:
        """Return whether these are codes ("Room 12", "02134"), unlike "R$ 12" or "EUR 12.50"."""
        digits = [
            n.digits for n in self.numerals if n is not None and n.prefix == number_format.prefix
        ]
        if not digits or np.mean([not text.isdigit() for text in digits]) > _MAX_TYPO_FRACTION:
            return False
        has_leading_zeros = (
            np.mean([text[0] == "0" and len(text) > 1 for text in digits]) > _MAX_TYPO_FRACTION
        )
        has_word_prefix = re.fullmatch(r"[\w .:/#]+", number_format.prefix) is not None
        is_too_long = max(map(len, digits)) > _MAX_EXACT_DIGITS
        return bool(has_leading_zeros or has_word_prefix or is_too_long)

    def merges_distinct_values(self, number_format: NumberFormat) -> bool:
        """Return whether strings that parse to the same number may be different values.

        Among many unique values, "12.5" and "12.50" are one measurement, unless all are versions.
        """
        values = self.to_floats(number_format)
        counts_by_value: defaultdict[float, Counter[str]] = defaultdict(Counter)
        for index in np.flatnonzero(~np.isnan(values)):
            counts_by_value[values[index]][self.texts[index].strip()] += self.counts[index]
        # The rows that do not have the most frequent spelling of their value.
        n_merged = sum(counts.total() - max(counts.values()) for counts in counts_by_value.values())
        if len(self.texts) <= MAX_FEW_CATEGORIES:
            return bool(n_merged > 0)
        if n_merged < max(2, self.counts.mean() / 4):  # as rare as a typo
            return False
        digits = [numeral.digits for numeral in self.numerals if numeral is not None]
        is_version = [_VERSION_PATTERN.fullmatch(text) is not None for text in digits]
        return bool(np.mean(is_version) >= 1 - _MAX_TYPO_FRACTION)


def has_digit(text: str) -> bool:
    return _ANY_DIGIT_PATTERN.search(text) is not None


def is_mostly_parsed(column: Column, is_parsed: Array) -> bool:
    """Return whether the mask `is_parsed` covers most rows or nearly all categories.

    The second condition is needed because one sentinel value may fill most rows.
    """
    row_fraction = np.average(is_parsed, weights=column.count_categories())
    return bool(row_fraction > 0.5 or is_parsed.mean() >= _MIN_PARSED_CATEGORY_FRACTION)


def is_parsable_text(column: Column) -> bool:
    return column.has_text and not column.categorical


def _check_unambiguous(ambiguous_text: str | None, name: Any) -> None:
    if ambiguous_text is not None:
        raise ValueError(
            f"Column {name!r} holds numbers as text, but {ambiguous_text!r} is ambiguous: "
            "it may have a decimal mark or a thousands separator. Convert the column, for example "
            "with the `decimal`, `thousands` and `na_values` parameters of pandas.read_csv."
        )


def infer_number_format(
    column: Column, name: Any, force_numeric: bool = False
) -> NumberFormat | None:
    """Return the number format of a text `column`, or None if it is not numeric.

    If `force_numeric` is true, skip the checks for codes, merged values and too few unique numbers.
    """
    if not is_parsable_text(column):
        return None
    numerals = NumeralColumn(column.categories, column.count_categories())
    number_format, ambiguous_text = numerals.select_format()
    is_parsed = ~np.isnan(numerals.to_floats(number_format))
    if not is_mostly_parsed(column, is_parsed):
        return None
    has_enough_numbers = is_parsed.all() or is_parsed.sum() >= _MIN_UNIQUE_NUMBERS
    if not force_numeric and (
        not has_enough_numbers
        or numerals.are_codes(number_format)
        or numerals.merges_distinct_values(number_format)
    ):
        return None
    _check_unambiguous(ambiguous_text, name)
    return number_format


def select_number_format(column: Column, name: Any) -> NumberFormat:
    """Return the format that parses the most cells of `column`, which must be numeric text."""
    numerals = NumeralColumn(column.categories, column.count_categories())
    number_format, ambiguous_text = numerals.select_format()
    _check_unambiguous(ambiguous_text, name)
    return number_format


def parse_numbers(column: Column, number_format: NumberFormat) -> Column:
    numerals = NumeralColumn(column.categories, column.count_categories())
    return column.convert_categories(NUMERIC, numerals.to_floats(number_format))


def parse_if_all_numeric(column: Column) -> Column:
    """Parse `column` as numbers if every string has one, even possible codes such as "USD 12"."""
    if not is_parsable_text(column):
        return column
    numerals = NumeralColumn(column.categories, column.count_categories())
    number_format, _ = numerals.select_format()
    values = numerals.to_floats(number_format)
    if np.isnan(values).any():
        magnitudes = numerals.to_floats_ignoring_affixes(number_format.decimal_mark)
        are_integers = (magnitudes == np.rint(magnitudes)).all()  # codes with several prefixes
        if are_integers or np.isnan(magnitudes).any():
            return column
    # Numbers in other units stay unparsed: "1.2M" is not "1.2K".
    return column.convert_categories(NUMERIC, values)


def warn_numeric_text(column: Column, name: Any) -> None:
    if len(column.categories) <= MAX_FEW_CATEGORIES:
        return
    warnings.warn(
        f"Column {name!r} holds numbers as text, and is parsed as numeric. Convert it to a "
        "numeric dtype, or to a categorical dtype if the values are codes.",
        stacklevel=2,
    )
