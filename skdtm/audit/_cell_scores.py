"""Cell scores from neighbor statistics, with the anomaly of a row localized to its wrong cells.

For a number, with `baseline` the 90th percentile of the distances in its column,

    score = distance / (baseline + `numeric_offset` + `dispersion_weight` x neighbor dispersion).

For a category, with the median and the first decile of the support over the rows that have it,

    score = (median - support) / (median - first decile + `categorical_offset`).

So a rare category that no other column predicts is never anomalous.

A wrong cell also raises the scores of the other cells in its row, since they are predicted from it.
`score_cells` therefore localizes the error:

1. Each of the row's highest-scoring cells is masked in turn, and the row is rescored.
2. The cell whose masking leaves the smallest sum of squared scores is the error. It gets the row's
   score.
3. The other cells keep their scores from that masked row. If one is still high, the steps repeat.
"""

from typing import Any, NamedTuple

import numpy as np

from skdtm._tabular.column import to_category_indices
from skdtm._utils.arrays import Array, group_indices_by_label
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import compute_upper_quantile
from skdtm.audit._reference_set import Candidates, CellStatistics, ReferenceSet

# Tuned on `bench_audit_quality`.
DEFAULT_THRESHOLD = 2.8
MIN_THRESHOLD = 1.25
# Times the baseline residual. A smaller factor flags the valid tails of independent columns.
_EXTREME_BASELINE_FACTOR = 0.5
_TAIL_FRACTION = 0.1  # of cells beyond the baseline; with fewer, repeated errors would set it
_MIN_ROWS = 5  # to estimate a baseline or to detect a sentinel value


@serializable
class ScoringParams(NamedTuple):
    """The defaults are tuned on `bench_audit_quality`."""

    # Added to the baseline, so that a near-exact dependency flags no rounding error or exception.
    numeric_offset: float = 0.35
    categorical_offset: float = 0.25
    dispersion_weight: float = 1 / 16
    min_best_support: float = 0.7  # below it, a category scores at most `localization_threshold`
    localization_threshold: float = 2  # a row above it costs one search per masked cell
    n_candidate_cells: int = 3  # masked in turn to localize each error
    max_errors_per_row: int = 3
    min_error_score: float = 1.5  # a cell below it is never selected as the error


class CellScores(NamedTuple):
    """Each field has one entry per cell of the query rows."""

    scores: Array
    expected: Array  # as a code
    half_width: Array  # of the plausible interval around an expected number
    neighbors: Array


def _compare_to_modes(codes: Array, modes: Array) -> Array:
    """Return 0 for numeric `codes` below `modes`, 2 above, and 1 if equal or the mode is NaN."""
    numeric_codes = codes[:, : len(modes)]
    sides = np.ones(numeric_codes.shape, np.intp)
    sides += numeric_codes > modes
    sides -= numeric_codes < modes
    return sides


def _compute_tail_quantile(fraction: Any, values: Array, weights: Array) -> Any:
    """Return the value that `fraction` of `values` exceed, or 0 below a weight of `_MIN_ROWS`."""
    is_present = ~np.isnan(values)
    total_weight = weights[is_present].sum()
    if total_weight < _MIN_ROWS:
        return 0
    # Neither one wrong cell nor one cell whose prediction it distorts can set the quantile.
    fraction = np.clip(fraction, 2 / total_weight, 1)
    return compute_upper_quantile(values[is_present], weights[is_present], fraction)


def _compute_distance_baselines(distances: Array, sides: Array, weights: Array) -> Array:
    """Return the baseline of `distances` on each side of the mode, at least the column's baseline.

    If most houses have a pool area of 0, a house with a pool is compared with others that have one.
    """
    baselines = np.zeros(3)
    for side, rows in enumerate(group_indices_by_label(sides, np.arange(3))):
        baselines[side] = _compute_tail_quantile(_TAIL_FRACTION, distances[rows], weights[rows])
    return baselines.clip(_compute_tail_quantile(_TAIL_FRACTION, distances, weights))


def _compute_support_baselines(
    supports: Array, codes: Array, n_categories: int, weights: Array
) -> Array:
    """Return the median and first decile of `supports` per category, then zeros for missing."""
    baselines = np.zeros((2, n_categories + 1))
    for code, rows in enumerate(group_indices_by_label(codes, np.arange(n_categories))):
        baselines[:, code] = _compute_tail_quantile(
            [0.5, 1 - _TAIL_FRACTION], supports[rows], weights[rows]
        )
    return baselines


@serializable
class SentinelCode(NamedTuple):
    column: int
    code: float
    score: float  # minimum for any cell with that code


@serializable
class ColumnBaselines(NamedTuple):
    """Per-column quantiles that normalize the cell statistics."""

    modes: Array  # of each numeric column, or NaN if it has no frequent value
    distances: Array  # (3, n_numeric): baselines below, at and above the mode
    extreme_distances: Array  # baseline of an extreme value, whose neighbors are at its prediction
    supports: list[Array]  # per categorical column, (2, n_categories + 1): median and first decile
    sentinels: list[SentinelCode]
    params: ScoringParams

    @classmethod
    def fit(
        cls, reference: ReferenceSet, modes: Array, rows: Array, weights: Array
    ) -> ColumnBaselines:
        """Estimate the baselines from the subsample `rows` of `reference`."""
        codes = reference.codes[rows]
        values = reference.compute_statistics(codes, reference.find_candidates(codes)).values
        sides = _compare_to_modes(codes, modes)

        distances = np.zeros((3, reference.n_numeric))
        extreme_distances = np.zeros(reference.n_numeric)
        for j in range(reference.n_numeric):
            distances[:, j] = _compute_distance_baselines(values[:, j], sides[:, j], weights)
            absolute_residuals = np.abs(reference.residuals[j, rows])
            absolute_residuals = np.append(absolute_residuals, 0)  # in case all are missing
            extreme_distances[j] = _EXTREME_BASELINE_FACTOR * np.nanquantile(
                absolute_residuals, 1 - _TAIL_FRACTION, method="lower"
            )

        supports = []
        for j, n_categories in enumerate(reference.cardinalities, start=reference.n_numeric):
            supports.append(
                _compute_support_baselines(values[:, j], codes[:, j], n_categories, weights)
            )
        return cls(modes, distances, extreme_distances, supports, [], ScoringParams())

    def fit_sentinels(self, reference: ReferenceSet, scores: Array) -> ColumnBaselines:
        """Return a copy with `sentinels`: repeated extreme codes whose median score is high.

        Such a value is an error in every row that has it.
        """
        codes = reference.codes
        min_score = self.params.localization_threshold
        sentinels = []
        for j, is_extreme in enumerate(reference.is_extreme(codes).T):
            is_candidate = (scores[:, j] > min_score) & is_extreme
            values, counts = np.unique(codes[is_candidate, j], return_counts=True)
            values = values[counts >= _MIN_ROWS]
            for value, rows in zip(
                values, group_indices_by_label(codes[:, j], values), strict=True
            ):
                # Rescaled, so that a median above the localization threshold is reported.
                score = np.median(scores[rows, j]) * DEFAULT_THRESHOLD / min_score
                if score > DEFAULT_THRESHOLD:
                    sentinels.append(SentinelCode(j, float(value), float(score)))
        return self._replace(sentinels=sentinels)

    def _compute_numeric_scales(self, codes: Array, statistics: CellStatistics) -> Array:
        """Return the distance at which each numeric cell of `codes` scores 1."""
        dispersion = statistics.dispersion[:, : len(self.modes)]
        baselines = np.take_along_axis(self.distances, _compare_to_modes(codes, self.modes), axis=0)
        baselines = baselines.clip(self.extreme_distances * statistics.is_extreme)
        return baselines + (self.params.numeric_offset + self.params.dispersion_weight * dispersion)

    def compute_scores(self, codes: Array, statistics: CellStatistics) -> CellScores:
        """Score each cell of `codes` as its deviation divided by its scale."""
        numeric = slice(None, len(self.modes))
        categorical = slice(len(self.modes), None)
        deviations = np.empty(codes.shape)
        scales = np.empty(codes.shape)

        # The deviation is the distance for a number, and the support deficit for a category.
        deviations[:, numeric] = statistics.values[:, numeric]
        scales[:, numeric] = self._compute_numeric_scales(codes, statistics)
        for j, baselines in enumerate(self.supports, start=categorical.start):
            median, first_decile = baselines[:, to_category_indices(codes[:, j])]
            deviations[:, j] = (median - statistics.values[:, j]).clip(0)
            scales[:, j] = median - first_decile + self.params.categorical_offset
        scores = np.nan_to_num(deviations / scales)

        # Neighbors with no dominant category do not contradict any category.
        has_dominant_category = (
            statistics.best_support[:, categorical] >= self.params.min_best_support
        )
        max_scores = np.where(has_dominant_category, np.inf, self.params.localization_threshold)
        scores[:, categorical] = np.minimum(scores[:, categorical], max_scores)

        for j, code, score in self.sentinels:
            is_sentinel = codes[:, j] == code
            scores[is_sentinel, j] = np.maximum(scores[is_sentinel, j], score)

        return CellScores(
            scores=scores,
            expected=statistics.expected,
            half_width=(scales + statistics.dispersion / 2) * statistics.std_inflation,
            neighbors=statistics.neighbors,
        )


class _ScoringPass(NamedTuple):
    """Query rows, possibly with masked cells, and their scores."""

    codes: Array
    candidates: Candidates
    result: CellScores

    @classmethod
    def from_codes(
        cls,
        reference: ReferenceSet,
        baselines: ColumnBaselines,
        codes: Array,
        candidates: Candidates,
    ) -> _ScoringPass:
        statistics = reference.compute_statistics(codes, candidates)
        return cls(codes, candidates, baselines.compute_scores(codes, statistics))

    def take(self, rows: Array) -> _ScoringPass:
        result = CellScores(*(field[rows] for field in self.result))
        return _ScoringPass(self.codes[rows], self.candidates.take(rows), result)


def _find_error_columns(
    reference: ReferenceSet, baselines: ColumnBaselines, previous_pass: _ScoringPass
) -> tuple[Array, _ScoringPass]:
    """Return the error column of each row of `previous_pass`, and the pass with it masked."""
    scores = previous_pass.result.scores
    columns = np.argsort(-scores, kind="stable")[:, : baselines.params.n_candidate_cells]
    n_rows, n_columns = columns.shape

    # Replicate each row once per candidate cell, with that cell masked.
    source_rows = np.arange(n_rows).repeat(n_columns)
    codes, candidates = reference.mask_cells(
        columns.ravel(),
        previous_pass.codes[source_rows],
        previous_pass.candidates.take(source_rows),
    )
    replicas = _ScoringPass.from_codes(reference, baselines, codes, candidates)

    squared_sums = (replicas.result.scores**2).sum(axis=1).reshape(n_rows, n_columns)
    is_ineligible = np.take_along_axis(scores, columns, axis=1) < baselines.params.min_error_score
    squared_sums[is_ineligible] = np.inf
    best_replicas = np.arange(n_rows) * n_columns + squared_sums.argmin(axis=1)
    return columns.ravel()[best_replicas], replicas.take(best_replicas)


def _update_unmasked_cells(result: CellScores, rows: Array, scoring_pass: _ScoringPass) -> None:
    """Copy the scores of the non-missing cells of `scoring_pass` into `rows` of `result`."""
    indices, columns = np.nonzero(~np.isnan(scoring_pass.codes))
    for target, source in zip(result, scoring_pass.result, strict=True):
        target[rows[indices], columns] = source[indices, columns]


def score_cells(reference: ReferenceSet, baselines: ColumnBaselines, codes: Array) -> CellScores:
    current_pass = _ScoringPass.from_codes(
        reference, baselines, codes, reference.find_candidates(codes)
    )
    result = current_pass.result
    rows = np.arange(len(codes))  # indices into `codes` of the rows in `current_pass`
    for _ in range(baselines.params.max_errors_per_row):
        row_scores = current_pass.result.scores.max(axis=1)
        anomalous = np.flatnonzero(row_scores > baselines.params.localization_threshold)
        if len(anomalous) == 0:
            break
        rows = rows[anomalous]
        previous_pass = current_pass.take(anomalous)
        error_columns, current_pass = _find_error_columns(reference, baselines, previous_pass)

        # Masking the error may lower the score of another cell, but must not raise it.
        scores = current_pass.result.scores
        np.minimum(scores, previous_pass.result.scores, out=scores)
        result.scores[rows, error_columns] = row_scores[anomalous]
        _update_unmasked_cells(result, rows, current_pass)
    return result
