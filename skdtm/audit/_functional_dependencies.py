"""Approximate functional dependencies, such as postcode -> town, and their violations.

Columns are encoded as *ids*: the index of each value among the column's unique values, or
`MISSING_ID`, or `UNKNOWN_ID` for a value that is not among them. Numeric columns whose values
repeat, as postcodes and prices do, are encoded too. A *determinant* column determines a *dependent*
column if rows with equal *keys* (determinant ids) agree in the dependent.

Most associations are soft, as that of a car's gearbox with its maker is, and their exceptions are
valid. So a *strong* dependency must be nearly exact, and its exceptions scattered like errors.

A table that is merged from several sources is different. One column identifies the entity, and the
sources may disagree on its attributes in half of the rows. Such *weak* dependencies use a plain
majority vote.

Error localization greedily selects the fewest cells that explain the violations of each row. A
wrong postcode violates the dependencies to both town and county, so the cell in the most violations
is selected first. Between two cells, it prefers one that another rule flags, and then the
dependent.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skdtm._tabular.column import Column
from skdtm._utils.arrays import Array
from skdtm._utils.deduplication import hash_rows
from skdtm._utils.serialization import serializable

MISSING_ID = -1
UNKNOWN_ID = -2
MIN_SUPPORT = 3  # rows with the same key that must agree for a different value to be a violation
_MAX_SCREENING_PAIRS = 2048  # pairs of rows with equal keys, used to screen the columns
_MAX_CANDIDATES = 4  # determinants that are evaluated for each dependent
_MIN_COUNT = 10  # of screening pairs, and of repeated values in a high-cardinality column

# Tuned on `bench_audit_dirty_tables`. Lower strengths report more valid exceptions.
_MIN_TEXT_STRENGTH = 0.9  # this and the next also require scattered exceptions
_MIN_NUMERIC_STRENGTH = 0.97
_SUFFICIENT_STRENGTH = 0.98
_MIN_LOW_CARDINALITY_STRENGTH = 0.99
_MIN_ENTITY_STRENGTH = 0.85
_MIN_WEAK_STRENGTH = 0.3
_MIN_SINGLETON_FRACTION = 0.5
_WEAK_MAJORITY_RATIO = 1.25


def _pack_pairs(keys: Array, values: Array) -> Array:
    return (keys.astype(np.int64) << 32) + values


@serializable
class FunctionalDependency(NamedTuple):
    determinant: int
    dependent: int
    strength: float  # chance-corrected fraction of the rows that agree with their key's mode
    modes: Array  # for each key, the most frequent id of the dependent
    mode_counts: Array
    pairs: Array  # the (key, dependent id) pairs of the training set, packed and sorted
    pair_counts: Array
    is_strong: bool = True  # False for a weak, multi-source dependency
    min_support: int = MIN_SUPPORT
    # Rows with the modal value that are required for each other row that agrees with a cell.
    majority_ratio: float = 5
    # Violation weight of the determinant relative to the dependent. It is below 1, so that a
    # determinant is selected only for several violations.
    determinant_weight: float = 0.9

    @classmethod
    def fit(cls, ids: Array, determinant: int, dependent: int) -> FunctionalDependency:
        keys = ids[:, determinant]
        values = ids[:, dependent]
        is_valid = (keys >= 0) & (values >= 0)
        pairs, pair_counts = np.unique(
            _pack_pairs(keys[is_valid], values[is_valid]), return_counts=True
        )
        pair_keys, pair_values = np.divmod(pairs, 1 << 32)

        # The most frequent pair of each key.
        order = np.lexsort((-pair_counts, pair_keys))
        unique_keys, first_indices = np.unique(pair_keys[order], return_index=True)
        mode_indices = order[first_indices]
        modes = np.full(keys.max() + 2, MISSING_ID)  # the last entry is for any larger key
        modes[unique_keys] = pair_values[mode_indices]
        mode_counts = np.zeros(len(modes), np.intp)
        mode_counts[unique_keys] = pair_counts[mode_indices]

        # The first row of a key agrees only with itself, so it is not counted.
        agreement = (mode_counts.sum() - len(unique_keys)) / max(
            1, int(is_valid.sum()) - len(unique_keys)
        )
        null_agreement = np.bincount(values[is_valid]).max() / is_valid.sum()
        strength = (agreement - null_agreement) / max(1 - null_agreement, 1e-9)
        return cls(determinant, dependent, float(strength), modes, mode_counts, pairs, pair_counts)

    @property
    def singleton_fraction(self) -> float:
        """The fraction of the exceptions whose (key, value) pair occurs once."""
        keys, values = np.divmod(self.pairs, 1 << 32)
        counts = self.pair_counts[self.modes[keys] != values]
        return float((np.sum(counts == 1) + 1) / (counts.sum() + 1))

    def is_violated(self, ids: Array, exclude_self: bool) -> Array:
        """Return, for each row of `ids`, whether a sufficient majority contradicts its dependent.

        `exclude_self` subtracts the row itself from the pair counts.
        """
        keys = ids[:, self.determinant].clip(max=len(self.modes) - 1)
        values = ids[:, self.dependent]
        pairs = _pack_pairs(keys, values)
        indices = np.searchsorted(self.pairs, pairs).clip(max=len(self.pairs) - 1)
        counts = np.where(self.pairs[indices] == pairs, self.pair_counts[indices] - exclude_self, 0)
        min_mode_counts = np.maximum(self.min_support, self.majority_ratio * (counts - 1) + 1)
        is_different = (keys >= 0) & (values != MISSING_ID) & (values != self.modes[keys])
        return is_different & (self.mode_counts[keys] >= min_mode_counts)

    def is_supported(self, ids: Array) -> Array:
        """Return, for each row of `ids`, whether `min_support` other rows confirm its dependent."""
        keys = ids[:, self.determinant].clip(max=len(self.modes) - 1)
        is_mode = (keys >= 0) & (ids[:, self.dependent] == self.modes[keys])
        return is_mode & (self.mode_counts[keys] > self.min_support)

    def predict_keys(self, values: Array) -> Array:
        """Return the most frequent key whose mode is each of `values`, or `MISSING_ID`."""
        order = np.argsort(-self.mode_counts, kind="stable")
        modes, first_indices = np.unique(self.modes[order], return_index=True)
        indices = np.searchsorted(modes, values).clip(max=len(modes) - 1)
        return np.where(modes[indices] == values, order[first_indices[indices]], MISSING_ID)


def _compute_null_agreement(ids: Array) -> float:
    counts = np.bincount(ids[ids >= 0]).astype(np.float64)
    return float(counts @ (counts - 1) / max(1, counts.sum() * (counts.sum() - 1)))


def _estimate_agreements(ids: Array, permutation: Array, determinant: int) -> Array:
    """Return each column's agreement rate over sampled pairs of rows with equal `determinant`."""
    order = permutation[np.argsort(ids[permutation, determinant], kind="stable")]
    keys = ids[order, determinant]
    starts = np.flatnonzero((keys[:-1] == keys[1:]) & (keys[1:] >= 0))
    starts = starts[:: len(starts) // _MAX_SCREENING_PAIRS + 1]
    first = ids[order[starts]]
    second = ids[order[starts + 1]]
    n_valid = np.sum((first >= 0) & (second >= 0), axis=0)
    n_agreeing = np.sum((first >= 0) & (first == second), axis=0)
    return np.where(n_valid >= _MIN_COUNT, n_agreeing / n_valid.clip(1), 0)


def _find_candidates(ids: Array) -> list[FunctionalDependency]:
    n_columns = ids.shape[1]
    permutation = np.argsort(hash_rows(ids), kind="stable")  # independent of the row order
    null_agreements = np.array([_compute_null_agreement(column) for column in ids.T])
    agreements = np.array([_estimate_agreements(ids, permutation, j) for j in range(n_columns)])
    estimated_strengths = (agreements - null_agreements) / (1 - null_agreements).clip(1e-9)
    np.fill_diagonal(estimated_strengths, 0)
    candidates = []
    for dependent, strengths in enumerate(estimated_strengths.T):
        for determinant in np.argsort(-strengths, kind="stable")[:_MAX_CANDIDATES].tolist():
            if strengths[determinant] >= _MIN_WEAK_STRENGTH / 2:
                candidates.append(FunctionalDependency.fit(ids, determinant, dependent))
    return candidates


def _is_strong(
    dependency: FunctionalDependency, is_high_cardinality: list[bool], is_text: list[bool]
) -> bool:
    """Return whether `dependency` is nearly exact.

    Low-cardinality and numeric columns have stricter limits: their exceptions are more often valid.
    """
    if not (
        is_high_cardinality[dependency.determinant] or is_high_cardinality[dependency.dependent]
    ):
        return dependency.strength >= _MIN_LOW_CARDINALITY_STRENGTH
    if dependency.strength >= _SUFFICIENT_STRENGTH:
        return True
    min_strength = _MIN_TEXT_STRENGTH if is_text[dependency.dependent] else _MIN_NUMERIC_STRENGTH
    return (
        dependency.strength >= min_strength
        and dependency.singleton_fraction >= _MIN_SINGLETON_FRACTION
    )


def _count_supported_rows(ids: Array) -> int:
    """Count the entries of `ids` that have at least `MIN_SUPPORT` duplicates."""
    counts = np.bincount(ids[ids >= 0])
    return int(counts[counts > MIN_SUPPORT].sum())


def _select_weak_dependencies(
    ids: Array, candidates: list[FunctionalDependency]
) -> list[FunctionalDependency]:
    """Return the `candidates` from the entity column to its multi-source attributes."""
    # Such an attribute nearly determines its entity too. One that does so exactly is an intrinsic
    # property of the entity.
    dependencies = [
        candidate
        for candidate in candidates
        if candidate.strength >= _MIN_WEAK_STRENGTH
        and _MIN_WEAK_STRENGTH
        <= FunctionalDependency.fit(ids, candidate.dependent, candidate.determinant).strength
        < _MIN_LOW_CARDINALITY_STRENGTH
    ]
    entity_columns = [
        dependency.determinant
        for dependency in dependencies
        if dependency.strength >= _MIN_ENTITY_STRENGTH
    ]
    if not entity_columns:
        return []
    # The attributes have more missing values than the entity column.
    entity_column = max(entity_columns, key=lambda j: _count_supported_rows(ids[:, j]))
    # A source that disagrees in several attributes still identifies the correct entity.
    return [
        dependency._replace(
            is_strong=False, majority_ratio=_WEAK_MAJORITY_RATIO, determinant_weight=0
        )
        for dependency in dependencies
        if dependency.determinant == entity_column
    ]


def _is_high_cardinality(ids: Array) -> bool:
    counts = np.bincount(ids[ids >= 0])
    return bool(np.count_nonzero(counts > 1) >= _MIN_COUNT)


def find_dependencies(
    ids: Array, is_text: list[bool], has_format: list[bool]
) -> list[FunctionalDependency]:
    """Return the dependencies among the columns of `ids`, by descending strength.

    The dependent of a weak dependency must be a column with `has_format`, such as clock times.
    """
    candidates = _find_candidates(ids)
    is_high_cardinality = [_is_high_cardinality(column) for column in ids.T]
    strong_dependencies = []
    weak_candidates = []
    for candidate in candidates:
        if _is_strong(candidate, is_high_cardinality, is_text):
            strong_dependencies.append(candidate)
        if (
            has_format[candidate.dependent]
            and is_high_cardinality[candidate.dependent]
            and is_high_cardinality[candidate.determinant]
        ):
            weak_candidates.append(candidate)
    # A pair of columns that qualifies as both weak and strong is strong.
    by_columns = {
        (dependency.determinant, dependency.dependent): dependency
        for dependency in _select_weak_dependencies(ids, weak_candidates) + strong_dependencies
    }
    return sorted(by_columns.values(), key=lambda dependency: -dependency.strength)


class LocalizedErrors(NamedTuple):
    rows: Array
    error_column: int
    contradicted_column: int
    expected_ids: Array  # `MISSING_ID` where there is no correction


def _compute_violation_weights(dependencies: list[FunctionalDependency], n_columns: int) -> Array:
    weights = np.zeros((len(dependencies), n_columns))
    for i, dependency in enumerate(dependencies):
        weights[i, dependency.dependent] = dependency.strength
        weights[i, dependency.determinant] = dependency.determinant_weight * dependency.strength
    return weights


def _generate_corrections(
    dependency: FunctionalDependency, ids: Array, rows: Array, error_columns: Array
) -> Iterator[LocalizedErrors]:
    dependent_rows = rows[error_columns == dependency.dependent]
    modes = dependency.modes[ids[dependent_rows, dependency.determinant]]
    yield LocalizedErrors(dependent_rows, dependency.dependent, dependency.determinant, modes)
    determinant_rows = rows[error_columns == dependency.determinant]
    keys = dependency.predict_keys(ids[determinant_rows, dependency.dependent])
    yield LocalizedErrors(determinant_rows, dependency.determinant, dependency.dependent, keys)


def localize_errors(
    dependencies: list[FunctionalDependency], ids: Array, is_flagged: Array, exclude_self: bool
) -> Iterator[LocalizedErrors]:
    """Yield the cells of `ids` that explain the violations of `dependencies`.

    `dependencies` are sorted by descending strength. `is_flagged` marks the cells that other rules
    flag. `exclude_self` is as in `FunctionalDependency.is_violated`.
    """
    is_violated = np.column_stack(
        [dependency.is_violated(ids, exclude_self) for dependency in dependencies]
    )
    violation_weights = _compute_violation_weights(dependencies, ids.shape[1])
    dependents = np.array([dependency.dependent for dependency in dependencies])
    rows = np.arange(len(ids))
    while (has_violation := is_violated.any(axis=1)).any():
        rows = rows[has_violation]
        is_violated = is_violated[has_violation]
        cell_weights = is_violated @ violation_weights
        cell_weights += (cell_weights > 0) & is_flagged[rows]
        error_columns = cell_weights.argmax(axis=1)
        is_explained = is_violated & (violation_weights.T[error_columns] > 0)

        # The best correction comes from a dependency whose dependent is the erroneous cell.
        is_dependent = is_explained & (error_columns[:, None] == dependents)
        best_dependencies = np.argmax(is_explained.astype(np.int8) + is_dependent, axis=1)
        for i in np.unique(best_dependencies):
            mask = best_dependencies == i
            yield from _generate_corrections(dependencies[i], ids, rows[mask], error_columns[mask])
        is_violated = is_violated & ~is_explained


def round_to_float32(values: Array) -> Array:
    """Round the non-integer `values` to float32, in which a later table may store them."""
    with np.errstate(over="ignore"):
        return np.where(values == np.rint(values), values, values.astype(np.float32))


def to_shortest_decimal(value: float) -> float:
    """Return the shortest decimal that equals `value` after `round_to_float32`."""
    return value if value.is_integer() else float(str(np.float32(value)))


def find_discrete_values(column: Column) -> Array | None:
    """Return the unique values of `column` if most rows have a repeated value, or else None."""
    unique_values, counts = np.unique(
        round_to_float32(column.values[~column.is_missing]), return_counts=True
    )
    n_repeated = counts[counts >= MIN_SUPPORT].sum()
    return unique_values if n_repeated > counts.sum() / 2 else None


def encode_numeric_ids(column: Column, unique_values: Array) -> Array:
    values = round_to_float32(column.values)
    indices = np.searchsorted(unique_values, values).clip(max=len(unique_values) - 1)
    ids = np.where(unique_values[indices] == values, indices, UNKNOWN_ID)
    return np.where(column.is_missing & ~column.is_unparsed, MISSING_ID, ids)
