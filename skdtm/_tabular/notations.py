"""Secondary notations in a column of numbers stored as text.

Valid cells may not have the format of their column, as "1.2M" beside "292.8K" or "117A" beside
"117". They differ from errors in that their *notation*, the text without its particular digits and
short letter codes, recurs.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from skdtm._tabular.column import Column
from skdtm._tabular.parsing import NumberFormat, Numeral, has_digit

_MIN_NOTATION_FRACTION = 0.015  # of the rows
_MIN_NOTATION_COUNT = 3
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?")
_SHORT_CODE_PATTERN = re.compile(r"(?<![^\W\d_])[^\W\d_]{1,2}(?![^\W\d_])")
# A letter in place of a digit, as in "1O5", or a spreadsheet error such as "#DIV/0!".
_ERROR_PATTERN = re.compile(r"\d[^\W\d_][.,]?\d|^#[A-Z]")
_UNIT_SYMBOLS = "%$€£¥"


def _extract_notation(text: str) -> str:
    """Replace each number in `text` with "9", and each word of one or two letters with "a"."""
    return _NUMBER_PATTERN.sub("9", _SHORT_CODE_PATTERN.sub("a", text.strip()))


def _is_misformatted(text: str, number_format: NumberFormat) -> bool:
    """Return whether `text` has the other decimal mark, or a unit symbol that the others omit."""
    numeral = Numeral.from_text(text)
    if numeral is None:
        return False
    values = [numeral.to_float(NumberFormat(numeral.prefix, numeral.suffix, mark)) for mark in ".,"]
    if np.isnan(values).all():
        return False
    affixes = numeral.prefix, numeral.suffix
    stripped_affixes = tuple(affix.strip(_UNIT_SYMBOLS) for affix in affixes)
    return (number_format.prefix, number_format.suffix) in (affixes, stripped_affixes)


def _is_alternative_number(text: str, number_format: NumberFormat) -> bool:
    """Return whether `text`, which is not in `number_format`, may be a valid value."""
    is_error = _ERROR_PATTERN.search(text) or _is_misformatted(text, number_format)
    return has_digit(text) and not is_error


def find_recurring_notations(numbers: Column, number_format: NumberFormat) -> list[str]:
    """Return the notations that recur in the unparsed text of the column `numbers`."""
    if numbers.unparsed is None:
        return []
    totals: Counter[str] = Counter()
    counts = numbers.unparsed.count_categories().tolist()
    for text, count in zip(numbers.unparsed.categories, counts, strict=True):
        if _is_alternative_number(text, number_format):
            totals[_extract_notation(text)] += count
    n_present = sum(counts) + (~numbers.is_missing).sum()
    min_count = max(_MIN_NOTATION_COUNT, _MIN_NOTATION_FRACTION * n_present)
    return sorted(notation for notation, total in totals.items() if total >= min_count)


def mask_notations(
    numbers: Column, number_format: NumberFormat, notations: Sequence[str]
) -> Column:
    """Return `numbers` with its unparsed text in one of `notations` as missing values."""
    if numbers.unparsed is None or not notations:
        return numbers
    is_invalid = [
        not (_extract_notation(text) in notations and _is_alternative_number(text, number_format))
        for text in numbers.unparsed.categories
    ]
    unparsed = numbers.unparsed.keep_categories(is_invalid) if any(is_invalid) else None
    return replace(numbers, unparsed=unparsed)
