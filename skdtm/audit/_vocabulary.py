"""The categories of a column, and the checks that flag a category regardless of its row."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import OSA

from skdtm._tabular.column import Column, parse_boolean_text, to_canonical_text
from skdtm._utils.arrays import Array
from skdtm._utils.serialization import serializable
from skdtm.audit._cell_scores import DEFAULT_THRESHOLD
from skdtm.audit._flags import (
    RARE_FORMAT,
    SENTINEL_VALUE,
    TYPO,
    UNSEEN_CATEGORY,
    FlagReason,
)
from skdtm.audit._typos import (
    CanonicalValues,
    TokenCorrector,
    TypoParams,
    compute_min_canonical_counts,
    get_max_typo_count,
    is_clean_text,
    is_equal_ignoring_digits,
    is_spelling_variant,
    normalize_text,
)
from skdtm.audit._value_checks import TextFormat

_SENTINEL_TEXT = re.compile(r"([*?#._-])\1\1+")  # such as "???"
# Score per factor of 10 in probability, so that the threshold is at a probability of 0.01.
_SCORE_PER_DECADE = DEFAULT_THRESHOLD / 2
_MIN_NOISE_RATIO = 8  # singletons per category with two or three rows
_MAX_NOISE_FRACTION = 0.25  # of the rows


def _make_lookup_key(category: Any) -> Any:
    """Return one key for a `category` of 0.1 as float64, float32 or text, or of True or "True"."""
    with suppress(ValueError):
        return float(category) if float(category).is_integer() else float(f"{float(category):.6g}")
    return parse_boolean_text(category)


def sort_categories_by_count(column: Column) -> tuple[list, Array]:
    """Return the categories of `column` and their counts, by descending count."""
    counts = column.count_categories()
    sort_keys = [
        (-count, str(category).casefold(), str(category))
        for count, category in zip(counts.tolist(), column.categories, strict=True)
    ]
    order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
    return [column.categories[i] for i in order], counts[order]


def find_category_indices(categories: list, values: list) -> Array:
    """Return the index in `categories` of each of `values`, matched across types, or -1."""
    index_by_value = {category: i for i, category in enumerate(categories)}
    indices = np.array([index_by_value.get(value, -1) for value in values], dtype=np.intp)
    # Different strings are different categories, except for the spellings of a boolean.
    has_text = any(isinstance(category, str) for category in categories)
    is_text = [isinstance(value, str) and parse_boolean_text(value) is value for value in values]
    unmatched = [i for i in np.flatnonzero(indices < 0) if not (has_text and is_text[i])]
    if unmatched:
        index_by_key = {
            _make_lookup_key(category): i for i, category in reversed(list(enumerate(categories)))
        }
        indices[unmatched] = [index_by_key.get(_make_lookup_key(values[i]), -1) for i in unmatched]
    return indices


class CategoryCheckResult(NamedTuple):
    """Each field has one entry per category of the checked column."""

    indices: Array  # into the vocabulary's categories after typo correction, or -1
    scores: Array
    reasons: list[FlagReason | None]


@serializable
class Vocabulary(NamedTuple):
    categories: list  # by descending count
    counts: Array
    text_format: TextFormat = TextFormat()
    has_typos: bool = True  # whether rare values match canonical values above the null rate
    n_singleton_typos: int = 0
    distinct_categories: Sequence = ()  # match a canonical value, but differ in other columns
    extra_typo_count: int = 0  # added to the maximum count of a typo; grows with the typo rate
    token_corrector: TokenCorrector | None = None  # only if the typo rate is high
    matches: Array | None = None  # canonical index of each category, or -1; caches a slow search
    typo_params: TypoParams = TypoParams()
    unseen_score: float = 0  # of a category that no other row has

    @classmethod
    def from_column(cls, column: Column) -> Vocabulary:
        """Build the vocabulary from `column` alone. `add_table_context` completes it."""
        categories, counts = sort_categories_by_count(column)
        if not column.has_text:
            return cls(categories, counts, has_typos=False)
        vocabulary = cls(categories, counts, TextFormat.fit(categories, counts))
        normalized = list(map(normalize_text, categories))
        canonical = vocabulary._select_canonical_values(normalized)
        matches = vocabulary._find_matches(canonical, normalized, counts)
        has_match = matches >= 0
        is_rare = compute_min_canonical_counts(counts, vocabulary.typo_params) <= counts[0]
        if has_match.any() and has_match[is_rare].mean() < canonical.compute_min_match_rate():
            return vocabulary._replace(has_typos=False)
        return vocabulary._replace(
            n_singleton_typos=int(np.sum(has_match & (counts == 1))), matches=matches
        )

    @property
    def has_text(self) -> bool:
        return isinstance(self.categories[0], str)

    @property
    def has_high_typo_rate(self) -> bool:
        return self.token_corrector is not None

    @property
    def _can_have_typos(self) -> bool:
        """At a high typo rate, single edits are typos even if the categories are all similar."""
        return self.has_typos or self.has_high_typo_rate

    def add_table_context(
        self,
        mean_typo_count: int,
        has_high_typo_rate: bool,
        is_distinct_category: Callable[[Any, Any], bool],
    ) -> Vocabulary:
        """Return a copy that is updated with statistics of the whole table.

        `mean_typo_count` is the number of singleton typos per column. `is_distinct_category` tests
        a category against its canonical value.
        """
        # A short value has few possible typos, so they recur when other values have many.
        result = self._replace(
            extra_typo_count=max(mean_typo_count, self.n_singleton_typos),
            unseen_score=self._compute_unseen_score(),
        )
        if has_high_typo_rate and self.has_text:
            result = result._replace(
                token_corrector=TokenCorrector.fit(self.categories, self.counts)
            )
            normalized = list(map(normalize_text, self.categories))
            matches = result._find_matches(
                self._select_canonical_values(normalized), normalized, self.counts
            )
            result = result._replace(matches=matches)
        if result.matches is None:
            return result
        recurring = np.flatnonzero((result.matches >= 0) & (self.counts > 1))
        pairs = [(self.categories[i], self.categories[result.matches[i]]) for i in recurring]
        return result._replace(
            distinct_categories=[
                category
                for category, canonical in pairs
                if is_distinct_category(category, canonical)
            ]
        )

    def _select_canonical_values(self, normalized_categories: list[str]) -> CanonicalValues:
        return CanonicalValues.from_counts(normalized_categories, self.counts, self.typo_params)

    def _find_matches(self, canonical: CanonicalValues, texts: list[str], counts: Array) -> Array:
        matches = canonical.find_matches(texts, counts)
        for i in np.flatnonzero(matches >= 0):
            matched_text = canonical.texts[matches[i]]
            if texts[i] != matched_text and is_equal_ignoring_digits(texts[i], matched_text):
                min_count = self.typo_params.min_dominant_fraction * self.counts.sum()
                is_dominant = canonical.counts[matches[i]] >= min_count
                if not (self.has_high_typo_rate and is_dominant):
                    matches[i] = -1
            if not self.has_typos and OSA.distance(texts[i], matched_text) > 1:
                matches[i] = -1
        return matches

    def _find_corrections(self, texts: list[str], indices: Array, counts: Array) -> Array:
        """Return the index of the category that each of `texts` is a typo of, or -1."""
        normalized_categories = [normalize_text(category) for category in self.categories]
        normalized_texts = list(map(normalize_text, texts))
        corrections = np.full(len(texts), -1)
        needs_search = np.full(len(texts), self._can_have_typos)
        if self.matches is not None:
            needs_search = (indices < 0) | (counts != self.counts[indices])
            corrections[~needs_search] = self.matches[indices[~needs_search]]
        queries = list(itertools.compress(normalized_texts, needs_search))
        corrections[needs_search] = self._find_matches(
            self._select_canonical_values(normalized_categories),
            queries,
            counts[needs_search],
        )
        distinct_categories = set(self.distinct_categories)
        for i in np.flatnonzero(corrections >= 0):
            canonical = normalized_categories[corrections[i]]
            max_count = get_max_typo_count(normalized_texts[i], canonical, self.typo_params)
            if counts[i] > max_count + self.extra_typo_count or texts[i] in distinct_categories:
                corrections[i] = -1

        return self._add_spelling_variants(
            corrections, texts, normalized_texts, counts, normalized_categories
        )

    def _add_spelling_variants(
        self,
        corrections: Array,
        texts: list[str],
        normalized_texts: list[str],
        counts: Array,
        normalized_categories: list[str],
    ) -> Array:
        """Update and return `corrections` for `texts` that normalize to a preferred spelling.

        Such a variant is a typo regardless of the maximum typo count.
        """
        preferred: dict[str, int] = {}
        for index, key in enumerate(normalized_categories):
            is_replaceable = key in preferred and not is_clean_text(self.categories[preferred[key]])
            if key not in preferred or (is_replaceable and is_clean_text(self.categories[index])):
                preferred[key] = index
        for i, text in enumerate(texts):
            index = preferred.get(normalized_texts[i], -1)
            if index < 0:
                continue
            spelling = self.categories[index]
            if spelling == text:
                if (
                    corrections[i] >= 0
                    and normalized_categories[corrections[i]] == normalized_categories[index]
                ):
                    corrections[i] = -1  # the preferred spelling is not a typo of its variant
            elif is_spelling_variant(
                text, spelling, counts[i] / self.counts[index], self.typo_params
            ):
                corrections[i] = index
        return corrections

    def _compute_unseen_score(self) -> float:
        """Score an unseen category by its Good-Turing probability: the fraction of singletons.

        In a long tail of valid categories, others occur two or three times. Singletons that far
        outnumber those are noise, so their number is estimated from the others instead.
        """
        n_rows = self.counts.sum()
        n_singletons = max(1, int(np.sum(self.counts == 1)) - self.n_singleton_typos)
        n_tail_categories = 1 + int(np.isin(self.counts, (2, 3)).sum())
        if _MIN_NOISE_RATIO * n_tail_categories <= n_singletons <= _MAX_NOISE_FRACTION * n_rows:
            n_singletons = n_tail_categories
        return -_SCORE_PER_DECADE * math.log10(n_singletons / (n_rows + 1))

    def _find_malformed_texts(
        self, texts: list[str], counts: Array, exclude_self: bool
    ) -> dict[int, FlagReason]:
        """Return the rare formats, sentinel strings and token typos in `texts`, by index."""
        reasons = {}
        # A value with a count comparable to the others is valid, whatever its format.
        mean_count = np.average(self.counts, weights=self.counts)
        for i in np.flatnonzero(counts <= max(2, mean_count / 10)).tolist():
            if not self.text_format.is_match(texts[i]):
                reasons[i] = FlagReason(RARE_FORMAT)
        for i, text in enumerate(texts):
            if _SENTINEL_TEXT.fullmatch(text) and text != self.categories[0]:
                reasons[i] = FlagReason(SENTINEL_VALUE)
        if self.token_corrector is not None:
            corrections = self.token_corrector.correct_texts(texts, self.typo_params, exclude_self)
            for i, corrected in enumerate(corrections):
                if corrected != texts[i]:
                    reasons[i] = FlagReason(TYPO, corrected)
        return reasons

    def check_categories(
        self, categories: list, rule_score: float, exclude_self: bool
    ) -> CategoryCheckResult:
        """Score and correct `categories`. One that violates a rule scores at least `rule_score`.

        The counts include each training row. `exclude_self` subtracts 1, to score it as a new row.
        """
        indices = find_category_indices(self.categories, categories)
        counts = np.where(indices >= 0, self.counts[indices] - exclude_self, 0)
        scores = self.unseen_score * (counts <= 1)
        reasons = [FlagReason(UNSEEN_CATEGORY) if count <= 1 else None for count in counts]
        if not self.has_text:
            return CategoryCheckResult(indices, scores, reasons)

        texts = list(map(to_canonical_text, categories))
        for i, reason in self._find_malformed_texts(texts, counts, exclude_self).items():
            scores[i] = max(scores[i], rule_score)
            reasons[i] = reason
        corrections = self._find_corrections(texts, indices, counts.clip(1))
        for i in np.flatnonzero(corrections >= 0).tolist():
            count_ratio = self.counts[corrections[i]] / max(1, counts[i])
            scores[i] = max(self.unseen_score + math.log10(count_ratio), rule_score)
            reasons[i] = FlagReason(TYPO, self.categories[corrections[i]])
        return CategoryCheckResult(
            np.where(corrections >= 0, corrections, indices), scores, reasons
        )
