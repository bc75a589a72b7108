"""Detection of dates stored as text.

dateutil reads almost any three small numbers as a date, including the version "3.11.10" and the
formation "4-4-2". So a column without full years, month names or times needs further evidence.
"""

import datetime
import itertools
import re

import numpy as np
from dateutil import parser

from skdtm._tabular.column import DATETIME, Column
from skdtm._tabular.parsing import has_digit, is_mostly_parsed, is_parsable_text
from skdtm._utils.arrays import Array

_TIME_PATTERN = re.compile(r":?(?<![\d+-])\d\d?:\d\d(:\d\d([.,]\d+)?)?")
# A year from 1600 to 2199, a month name or a time of day.
_EXPLICIT_DATE_PATTERN = re.compile(r"(?<!\d)(1[6-9]|2[01])\d\d|[A-Za-z]{3}|\d:\d\d")
_SHORT_DATE_PATTERN = re.compile(r"(\d\d?)([-./])(\d\d?)\2(\d\d?)")
_MIN_CONSISTENT_FRACTION = 0.9  # of short dates with the expected field widths
_MIN_UNIQUE_DAYS = 20
_DATE_SAMPLE_SIZE = 64
# Missing fields are filled from a default, so only a complete date is equal under both defaults.
_DEFAULT_DATES = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 3)


def _is_date(text: str) -> bool:
    try:
        first, second = (
            parser.parse(text, default=default, ignoretz=True) for default in _DEFAULT_DATES
        )
    except ValueError, ArithmeticError:
        return False
    return first == second


def are_dates(texts: list[str]) -> Array:
    """Return a mask of the `texts` that are complete dates."""
    # Parsing is slow, so strings that differ only in the time of day are parsed once.
    date_texts = [_TIME_PATTERN.sub(" 01:00", text) for text in texts]
    is_date_by_text = {text: _is_date(text) for text in set(date_texts)}
    return np.array([is_date_by_text[text] for text in date_texts], dtype=bool)


def _has_date_layout(texts: list[str]) -> bool:
    """Return whether `texts`, which are mostly three short numbers, are written as dates are.

    Dates are zero-padded, or end in a two-digit year and have slashes or most days of a month.
    """
    matches = list(filter(None, map(_SHORT_DATE_PATTERN.fullmatch, texts)))
    if len(matches) <= len(texts) / 2:
        return False
    fields = np.array([match.group(1, 3, 4) for match in matches])
    has_two_digits = np.strings.str_len(fields) == 2
    is_padded = has_two_digits.all(axis=1).mean() >= _MIN_CONSISTENT_FRACTION
    if is_padded and np.strings.startswith(fields, "0").any():
        return True
    if has_two_digits[:, -1].mean() < _MIN_CONSISTENT_FRACTION:
        return False
    n_unique_days = max(len(set(fields[:, 0])), len(set(fields[:, 1])))
    return matches[0][2] == "/" or n_unique_days >= _MIN_UNIQUE_DAYS


def contains_dates(column: Column, expects_dates: bool = False) -> bool:
    """Return whether most strings of `column` specify a day, a month and a year.

    With `expects_dates`, strings that could also be codes count as dates.
    """
    if not is_parsable_text(column):
        return False
    has_digits = np.array(list(map(has_digit, column.categories)))
    if not is_mostly_parsed(column, has_digits):
        return False
    texts = sorted(text.strip() for text in itertools.compress(column.categories, has_digits))
    subsample = texts[:: len(texts) // _DATE_SAMPLE_SIZE + 1]
    if are_dates(subsample).mean() <= 0.5:
        return False
    is_explicit = [
        not text.isdigit() and _EXPLICIT_DATE_PATTERN.search(text) is not None for text in subsample
    ]
    return bool(expects_dates or np.mean(is_explicit) > 0.5 or _has_date_layout(texts))


def parse_datetimes(column: Column) -> Column:
    return column.convert_categories(DATETIME, np.where(are_dates(column.categories), 0, np.nan))
