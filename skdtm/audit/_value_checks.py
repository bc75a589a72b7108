"""Checks on the values of a single column: text formats and sentinel values.

A *format* is the set of patterns, such as "9-a" for "12-AB", and the length that most codes have.

A *sentinel value*, such as -999, encodes a missing value. It recurs and lies outside the
distribution of the other values. A zero or a round number can do both and be valid, as a total of
100% is, so those are left to the neighbor-based detector.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from skdtm._utils.arrays import Array
from skdtm._utils.serialization import serializable

RARE_FRACTION = 0.03  # a pattern in a smaller fraction of the rows is rare
_MIN_FORMAT_COVERAGE = 0.75  # fraction of rows with frequent patterns, for a format to be defined
_MIN_FIXED_LENGTH = 10  # shorter codes, such as counters and times, often vary in length
_WORDS = re.compile(r"[^\W\d_]+(?: [^\W\d_]+)*")
_DIGITS = re.compile(r"\d+")

_MIN_SENTINEL_COUNT = 5
_MIN_OTHER_VALUES = 10  # among fewer unique values, a nearby value may be one more valid code
_MIN_GAP_RATIO = 5  # gap over the range of the other values; a price of 999 can be closer
_MIN_SPIKE_RATIO = 20  # count of the sentinel over the median count
_MAX_TAIL_RATIO = 10  # in a valid tail, count of the second-smallest value over that of the minimum


def _extract_pattern(text: str) -> str:
    """Replace each run of words in `text` with "a", and each run of digits with "9"."""
    return _DIGITS.sub("9", _WORDS.sub("a", text))


def _find_frequent_patterns(texts: list[str], counts: Array) -> list[str] | None:
    """Return the frequent patterns of `texts`, or None for natural text such as "St. John's"."""
    totals: Counter[str] = Counter()
    for text, count in zip(texts, counts.tolist(), strict=True):
        totals[_extract_pattern(text)] += count
    n_rows = counts.sum()
    frequent = sorted(
        pattern for pattern, total in totals.items() if total >= RARE_FRACTION * n_rows
    )
    n_with_digits = sum(totals[pattern] for pattern in frequent if "9" in pattern)
    return frequent if n_with_digits >= _MIN_FORMAT_COVERAGE * n_rows else None


def infer_fixed_length(texts: list[str], counts: Array) -> int | None:
    """Return the dominant length of `texts` if they are long codes with digits, or else None.

    An unpadded counter has no fixed length, since it grows.
    """
    digit_runs = [_DIGITS.findall(text) for text in texts]
    is_counter = [len(runs) == 1 and not runs[0].startswith("0") for runs in digit_runs]
    if np.average(is_counter, weights=counts) > _MIN_FORMAT_COVERAGE:
        return None
    lengths = [len(text) if " " not in text and _DIGITS.search(text) else 0 for text in texts]
    totals = np.bincount(lengths, counts)
    length = int(totals.argmax())
    if length >= _MIN_FIXED_LENGTH and totals[length] >= _MIN_FORMAT_COVERAGE * counts.sum():
        return length
    return None


@serializable
class TextFormat(NamedTuple):
    patterns: list[str] | None = None
    length: int | None = None

    @classmethod
    def fit(cls, texts: list[str], counts: Array) -> TextFormat:
        return cls(_find_frequent_patterns(texts, counts), infer_fixed_length(texts, counts))

    @property
    def is_defined(self) -> bool:
        return self.patterns is not None or self.length is not None

    def is_match(self, text: str) -> bool:
        if self.length is not None and len(text) != self.length:
            return False
        return self.patterns is None or _extract_pattern(text) in self.patterns


def _is_all_nines(value: float) -> bool:
    """Return whether the integer part of `value` is two or more nines: 99, 9999.9, 999.25."""
    digits = str(int(abs(value)))
    return len(digits) > 1 and set(digits) == {"9"}


def _is_isolated_negative(value: float, count: int, other_values: Array, counts: Array) -> bool:
    """Return whether `value` is the only negative one and is not in the tail of `other_values`."""
    if len(other_values) < _MIN_OTHER_VALUES or other_values[0] < 0:
        return False
    is_adjacent = other_values[0] - value <= np.diff(other_values[:_MIN_OTHER_VALUES]).min()
    return not (is_adjacent and counts[0] / _MAX_TAIL_RATIO <= count <= counts[0])


def _is_sentinel(value: float, count: int, other_values: Array, counts: Array) -> bool:
    low, high = np.quantile(other_values, [0.01, 0.99], method="inverted_cdf", weights=counts)
    gap = max(other_values[0] - value, value - other_values[-1])
    if high > low and gap > _MIN_GAP_RATIO * (high - low):
        return True
    if value > 0:
        return False
    if value < -100 and _is_all_nines(value) and count >= _MIN_SPIKE_RATIO * np.median(counts):
        return True
    is_separated = len(other_values) >= _MIN_OTHER_VALUES and gap > high - low
    return bool(is_separated or _is_isolated_negative(value, count, other_values, counts))


def find_sentinel_values(values: Array) -> list[float]:
    unique_values, counts = np.unique(values[np.abs(values) < 1e15], return_counts=True)
    recurring = np.flatnonzero((counts >= _MIN_SENTINEL_COUNT) & (counts < counts.sum() / 2))
    candidates = [i for i in recurring if _is_all_nines(unique_values[i])]
    # The three smallest values are candidates too if they are negative integers, like survey codes.
    for i in recurring[recurring < 3]:
        if unique_values[i] < 0 and unique_values[i] == np.rint(unique_values[i]):
            candidates.append(i)

    is_valid = np.ones(len(unique_values), dtype=bool)
    # Test the largest magnitudes first, or they would mask the other candidates.
    for i in sorted(set(candidates), key=lambda i: -abs(unique_values[i])):
        is_valid[i] = False
        other_values = unique_values[is_valid]
        is_valid[i] = not _is_sentinel(unique_values[i], counts[i], other_values, counts[is_valid])
    return unique_values[~is_valid].tolist()
