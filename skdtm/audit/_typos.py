"""Typo detection: rare values that misspell a much more frequent *canonical value*.

A value that differs from its canonical value only in whitespace or invisible characters is a typo.
So is one that differs only in case, unless it is a short code. A value within a small edit distance
may be either a typo or valid. Three criteria decide:

- Only a few types of typo recur, unless the table has a high typo rate.
- Where frequent values are close to each other, as names and codes are, rare values are also close
  to them under the null hypothesis of no typos.
- The rows of a valid category differ in other columns from those of the canonical value, while
  the rows of a typo are a random sample of them. `CategoryAssociationTest` tests this.

`TokenCorrector` handles typos inside longer text: a token that occurs in one row, one edit from a
frequent token. Names and notes contain many rare and valid tokens, so it is used only if the other
columns show a high typo rate.
"""

import re
import unicodedata
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist
from scipy.special import bdtrc

from skdtm._tabular.column import CATEGORICAL, Column
from skdtm._utils.arrays import Array, generate_slices
from skdtm._utils.serialization import serializable
from skdtm.audit._functional_dependencies import find_discrete_values, round_to_float32

_MAX_PAIRS_PER_CHUNK = 1 << 22
_MIN_MATCH_RATE_RATIO = 2  # match rate of the rare values over that among the canonical values
_SUFFICIENT_MATCH_RATE = 0.75  # except for short codes, which are all close to each other
_MIN_UNWEIGHTED_VALUES = 200
_NO_MATCH = 255  # replaces an edit distance that is too large for a typo; the uint8 maximum
_INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_GRADE = re.compile(r"[ivx]+|(.)\1+")  # a doubled letter is significant in "Stage III" or "AAA"
_REPEATED_CHARACTER = re.compile(r"(.)\1+")
_DIGIT = re.compile(r"\d")

_N_QUANTILE_BINS = 8  # for a continuous column in the association test
_MAX_ROWS_PER_CATEGORY = 512
_ALPHA = 1e-3  # probability that the association test accepts a typo as a valid category

_TOKEN = re.compile(r"[^\W\d_]{4,}")


@serializable
class TypoParams(NamedTuple):
    min_count_ratio: int = 4  # count of a canonical value over that of its typo
    max_edit_fraction: float = 0.25  # of the canonical value's length; one edit is always allowed
    max_canonical_characters: int = 12_000  # over all canonical values; time is linear in it
    max_common_typo_count: int = 30  # above it, a transposition, doubling or deletion is valid
    max_other_typo_count: int = 2  # the same for any other edit, such as "Iraq" for "Iran"
    max_variant_ratio: float = 0.5  # count of a variant in case over that of its canonical value
    max_short_code_length: int = 3
    min_canonical_token_count: int = 3
    # At a high typo rate, a value in this fraction of the rows can have typos in its digits too.
    min_dominant_fraction: float = 0.1


def normalize_text(text: str) -> str:
    if not text.isascii():
        text = _INVISIBLE_CHARACTERS.sub("", unicodedata.normalize("NFKC", text))
    return " ".join(text.casefold().split())


def is_clean_text(text: str) -> bool:
    """Return whether `text` is NFC, with no invisible characters and only single inner spaces."""
    visible_text = _INVISIBLE_CHARACTERS.sub("", unicodedata.normalize("NFC", text))
    return text == " ".join(visible_text.split())


def is_spelling_variant(text: str, canonical: str, count_ratio: float, params: TypoParams) -> bool:
    """Return whether `text` is a typo of `canonical`, which has the same normalized text.

    `count_ratio` is the count of `text` over that of `canonical`.
    """
    if is_clean_text(canonical) and not is_clean_text(text):
        return True
    # Case is significant in a short code, as in "mW" and "MW".
    return count_ratio <= params.max_variant_ratio and len(text) > params.max_short_code_length


def compute_min_canonical_counts(counts: Array, params: TypoParams) -> Array:
    """Return the minimum count of the canonical value, for typos with the given `counts`."""
    return np.where(counts == 1, 2, params.min_count_ratio * counts)


class CanonicalValues(NamedTuple):
    """The most frequent values of a column, as normalized text."""

    texts: list[str]
    counts: Array
    params: TypoParams

    @classmethod
    def from_counts(cls, texts: list[str], counts: Array, params: TypoParams) -> CanonicalValues:
        """Select among `texts`, which must be sorted by descending `counts`."""
        total_lengths = np.cumsum([len(text) for text in texts[: np.count_nonzero(counts > 1)]])
        n_values = np.searchsorted(total_lengths, params.max_canonical_characters)
        return cls(texts[:n_values], counts[:n_values], params)

    def _compute_edit_distances(self, texts: list[str]) -> Array:
        """Return the distances from `texts` to the canonical values; `_NO_MATCH` if too large."""
        max_edits = np.clip(
            [int(self.params.max_edit_fraction * len(text)) for text in self.texts],
            1,
            _NO_MATCH - 2,
        )
        distances = cdist(
            texts, self.texts, scorer=OSA.distance, score_cutoff=max_edits.max(), dtype=np.uint8
        )
        distances[distances > max_edits.astype(np.uint8)] = _NO_MATCH
        return distances

    def find_matches(self, texts: list[str], counts: Array) -> Array:
        """Return the index of the canonical value that each of `texts` may misspell, or -1.

        `counts` is the number of rows with each text.
        """
        matches = np.full(len(texts), -1)
        min_counts = compute_min_canonical_counts(counts, self.params)
        rare_indices = np.flatnonzero(min_counts <= self.counts.max(initial=0))
        for chunk in generate_slices(
            len(rare_indices), _MAX_PAIRS_PER_CHUNK // max(1, len(self.texts))
        ):
            indices = rare_indices[chunk]
            distances = self._compute_edit_distances([texts[i] for i in indices])
            has_candidate = distances.min(axis=1) < _NO_MATCH
            indices = indices[has_candidate]
            distances = distances[has_candidate]
            distances[min_counts[indices, None] > self.counts] = _NO_MATCH
            distances[(distances > 1) & (self.counts < self.params.min_count_ratio)] = _NO_MATCH
            has_match = distances.min(axis=1) < _NO_MATCH
            # A tie goes to the more frequent value.
            matches[indices[has_match]] = distances.argmin(axis=1)[has_match]
        return matches

    def compute_min_match_rate(self) -> float:
        """Return the fraction of rare values that must have a match to indicate typos.

        The null rate is the fraction of canonical values that match another of similar count.
        """
        if not self.texts:
            return 0.0
        ratios = self.counts[:, None] / self.counts
        max_ratio = self.params.min_count_ratio
        has_similar_count = (ratios < max_ratio) & (ratios > 1 / max_ratio)
        distances = self._compute_edit_distances(self.texts)
        has_match = (has_similar_count & (distances > 0) & (distances < _NO_MATCH)).any(axis=1)
        # If the canonical values are few, weight them by count: some may be recurring typos.
        weights = self.counts if len(self.texts) < _MIN_UNWEIGHTED_VALUES else None
        min_rate = _MIN_MATCH_RATE_RATIO * float(np.average(has_match, weights=weights))
        median_length = np.median([len(text) for text in self.texts])
        has_short_codes = median_length <= self.params.max_short_code_length
        return min_rate if has_short_codes else min(min_rate, _SUFFICIENT_MATCH_RATE)


def is_equal_ignoring_digits(first: str, second: str) -> bool:
    """Return whether `first` and `second` differ only in digits, like "Room 13" and "Room 12"."""
    return _DIGIT.sub("", first) == _DIGIT.sub("", second)


def _is_common_typo(typo: str, canonical: str, params: TypoParams) -> bool:
    """Return whether `typo` transposes, doubles or deletes one character of `canonical`.

    Short codes are excluded. Appending or removing a final character gives a different word.
    """
    if OSA.distance(typo, canonical) > 1:
        return False
    differing_tokens = set(typo.split()) ^ set(canonical.split())
    if len(typo) > len(canonical):
        is_doubled = _REPEATED_CHARACTER.sub(r"\1", typo) == _REPEATED_CHARACTER.sub(
            r"\1", canonical
        )
        return is_doubled and not any(map(_GRADE.fullmatch, differing_tokens))
    if any(len(token) <= params.max_short_code_length for token in differing_tokens):
        return False
    if len(typo) == len(canonical):
        return sorted(typo) == sorted(canonical)
    return not canonical.startswith(typo)


def get_max_typo_count(typo: str, canonical: str, params: TypoParams) -> int:
    """Return how often `typo` may occur and still be a typo, in a table with few other typos."""
    is_common = _is_common_typo(typo, canonical, params)
    return params.max_common_typo_count if is_common else params.max_other_typo_count


def _discretize_column(column: Column) -> Array:
    """Return each row's bin in `column`: its category, value or quantile range; -1 if missing."""
    if column.kind == CATEGORICAL:
        return np.nan_to_num(column.values, nan=-1)
    values = round_to_float32(column.values)
    bin_edges = find_discrete_values(column)
    if bin_edges is None:
        sorted_values = np.sort(values[~column.is_missing])
        bin_edges = sorted_values[:: len(sorted_values) // _N_QUANTILE_BINS + 1]
    return np.where(column.is_missing, -1, np.searchsorted(bin_edges, values))


def _compute_association_p_value(bins: Array, reference_bins: Array) -> float:
    """Return the p-value that draws from `reference_bins` concentrate in one bin as `bins` do."""
    bins = bins[bins >= 0]
    if len(bins) < 2:
        return 1.0
    unique_bins, counts = np.unique(bins, return_counts=True)
    reference_counts = (reference_bins[:, None] == unique_bins).sum(axis=0)
    # Laplace smoothing keeps every probability positive.
    probabilities = (reference_counts + 1) / (np.sum(reference_bins >= 0) + 2)
    # The first row of each bin only selects that bin, so the other rows are the trials.
    p_values = bdtrc(counts - 2, len(bins) - 1, probabilities)
    return float(p_values.min() * len(unique_bins))


class CategoryAssociationTest:
    """Binomial test that the rows of a rare category differ from those of a canonical value.

    It caches the bins of each column and the row indices of each category.
    """

    def __init__(self, columns: dict[int, Column]) -> None:
        self.columns = columns
        self._bins: dict[int, Array] = {}
        self._rows: dict[int, dict[Any, Array]] = {}

    def _get_bins(self, index: int) -> Array:
        if index not in self._bins:
            self._bins[index] = _discretize_column(self.columns[index]).astype(np.int32)
        return self._bins[index]

    def _get_category_rows(self, index: int, category: Any) -> Array:
        if index not in self._rows:
            column = self.columns[index]
            groups = np.split(np.argsort(column.values), np.cumsum(column.count_categories()))
            self._rows[index] = dict(zip(column.categories, groups[:-1], strict=True))
        rows = np.sort(self._rows[index][category])
        return rows[:: len(rows) // _MAX_ROWS_PER_CATEGORY + 1]

    def is_distinct_category(self, index: int, category: Any, canonical: Any) -> bool:
        """Return whether any other column separates `category` from `canonical` in `index`."""
        rows = self._get_category_rows(index, category)
        canonical_rows = self._get_category_rows(index, canonical)
        other_columns = [self._get_bins(j) for j in self.columns if j != index]
        alpha = _ALPHA / max(1, len(other_columns))
        return any(
            _compute_association_p_value(bins[rows], bins[canonical_rows]) < alpha
            for bins in other_columns
        )


@serializable
class TokenCorrector(NamedTuple):
    counts: dict[str, int]  # number of rows that contain each token, in descending order

    @classmethod
    def fit(cls, texts: list[str], counts: Array) -> TokenCorrector:
        totals: Counter[str] = Counter()
        for text, count in zip(texts, counts.tolist(), strict=True):
            totals.update(dict.fromkeys(_TOKEN.findall(text), count))
        repeated = [(token, total) for token, total in totals.items() if total > 1]
        return cls(dict(sorted(repeated, key=lambda pair: (-pair[1], pair[0]))))

    def correct_texts(self, texts: list[str], params: TypoParams, exclude_self: bool) -> list[str]:
        """Return `texts` with typos corrected. `exclude_self` subtracts 1 from the token counts."""
        frequent = {
            token: count
            for token, count in self.counts.items()
            if count >= params.min_canonical_token_count
        }
        canonical = CanonicalValues.from_counts(
            list(frequent), np.array(list(frequent.values()), dtype=np.intp), params
        )
        tokens = {token for text in texts for token in _TOKEN.findall(text)}
        singletons = sorted(
            token for token in tokens if self.counts.get(token, 0) - exclude_self <= 1
        )
        matches = canonical.find_matches(singletons, np.ones(len(singletons), np.intp))
        corrections = {
            token: canonical.texts[index]
            for token, index in zip(singletons, matches, strict=True)
            if index >= 0 and _is_token_typo(token, canonical.texts[index])
        }
        return [
            _TOKEN.sub(lambda match: corrections.get(match[0], match[0]), text) for text in texts
        ]


def _is_token_typo(token: str, canonical: str) -> bool:
    """Return whether `token` is one deletion, insertion or transposition from `canonical`.

    A substitution or a plural is treated as a different word.
    """
    if OSA.distance(token, canonical) > 1 or token.rstrip("sS") == canonical.rstrip("sS"):
        return False
    return len(token) != len(canonical) or sorted(token) == sorted(canonical)
