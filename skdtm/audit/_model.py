"""The fitted audit model, which combines the rule-based and the neighbor-based detector.

It maps a frame to cell scores, and cells to report records: value, expected value and reason.
"""

from typing import Any, NamedTuple

import numpy as np

from skdtm._tabular.column import NUMERIC, Column
from skdtm._tabular.frame import Frame
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import SERIAL, Workers
from skdtm._utils.serialization import serializable
from skdtm.audit._flags import CONDITIONAL_OUTLIER, FlagReason
from skdtm.audit._neighbor_detector import NeighborDetector, ScoredRows
from skdtm.audit._rule_detector import Columns, RuleDetector, RuleResult
from skdtm.audit._schema import ColumnParser, ColumnSelection

# With fewer rows, the baselines overfit the training rows, so new rows would score higher. The
# calibration scores are then cross-validated.
_MIN_ROWS_WITHOUT_CV = 500
_N_FOLDS = 4


def _combine_scores(
    rule_result: RuleResult,
    column_indices: list[int],
    neighbor_scores: Array,
    n_columns: int,
    rows: Any = slice(None),
) -> Array:
    """Return the cell scores of `rows`, from `rule_result` and `neighbor_scores`.

    `neighbor_scores` covers only `rows` and `column_indices`.
    """
    scores = np.zeros((len(neighbor_scores), n_columns))
    scores[:, column_indices] = neighbor_scores
    for j, flags in rule_result.flags.items():
        scores[:, j] = np.maximum(scores[:, j] * ~flags.is_supported[rows], flags.scores[rows])
    return scores


def _take_rows(columns: Columns, rows: Array) -> Columns:
    return {j: column.take(rows) for j, column in columns.items()}


def _compute_out_of_fold_scores(
    columns: Columns, names: list, column_indices: list[int], scored: ScoredRows
) -> Array:
    """Return the scores of `scored.rows` in `column_indices`, from detectors fit on other folds."""
    scores = np.zeros((len(scored.rows), len(names)))
    folds = np.argsort(np.argsort(scored.ranks, kind="stable")) % _N_FOLDS
    for fold in range(min(_N_FOLDS, len(folds) - 1)):
        train_columns = _take_rows(columns, scored.rows[folds != fold])
        detector, _ = NeighborDetector.fit(train_columns, names, SERIAL)
        if detector is not None:
            test_columns = _take_rows(columns, scored.rows[folds == fold])
            cells = np.ix_(folds == fold, detector.encoder.column_indices)
            scores[cells] = detector.score_columns(test_columns, SERIAL)
    return scores[:, column_indices]


class TrainingScores(NamedTuple):
    """Row scores of a weighted subsample of the training rows."""

    scores: Array
    held_out_scores: Array  # approximate scores, had the rows been excluded from training
    weights: Array


class AuditResult(NamedTuple):
    """The parsed columns and the scores of one frame."""

    columns: Columns
    rule_result: RuleResult
    scores: Array  # (n_rows, n_columns), including the skipped columns


@serializable
class AuditModel(NamedTuple):
    parsers: dict[int, ColumnParser]  # of the checked columns, by column index
    rule_detector: RuleDetector
    neighbor_detector: NeighborDetector | None

    @classmethod
    def fit(
        cls, frame: Frame, ignored: list, workers: Workers
    ) -> tuple[AuditModel, TrainingScores, dict[Any, str]]:
        """Return the model, the training scores, and the reason for each skipped column."""
        selection = ColumnSelection.from_frame(frame, ignored)
        rule_detector = RuleDetector.fit(selection.columns, selection.date_indices, frame.names)
        if rule_detector.has_high_typo_rate and selection.free_text:
            selection.include_free_text()  # to search it for typos too
            rule_detector = RuleDetector.fit(selection.columns, selection.date_indices, frame.names)
        rule_result = rule_detector.check_cells(selection.columns, frame.names)
        cleaned = {
            j: rule_result.cleaned[j] for j in filter(selection.is_audited, rule_result.cleaned)
        }
        neighbor_detector, scored = NeighborDetector.fit(cleaned, frame.names, workers)

        n_columns = len(frame.names)
        indices = [] if neighbor_detector is None else neighbor_detector.encoder.column_indices
        scores = _combine_scores(rule_result, indices, scored.scores, n_columns, scored.rows)

        neighbor_scores = scored.scores
        if neighbor_detector is not None and len(frame) < _MIN_ROWS_WITHOUT_CV:
            neighbor_scores = _compute_out_of_fold_scores(cleaned, frame.names, indices, scored)
        held_out_result = rule_detector.check_cells(
            _take_rows(selection.columns, scored.rows), frame.names, exclude_self=True
        )
        held_out_scores = _combine_scores(held_out_result, indices, neighbor_scores, n_columns)

        weights = scored.weights / scored.weights.max()
        training = TrainingScores(scores.max(axis=1), held_out_scores.max(axis=1), weights)
        return cls(selection.parsers, rule_detector, neighbor_detector), training, selection.skipped

    def audit_frame(self, frame: Frame, workers: Workers) -> AuditResult:
        columns = {
            j: parser.parse_column(frame.read_column(j), frame.names[j])
            for j, parser in self.parsers.items()
        }
        rule_result = self.rule_detector.check_cells(columns, frame.names)
        column_indices = []
        neighbor_scores = np.zeros((len(frame), 0))
        if self.neighbor_detector is not None:
            column_indices = self.neighbor_detector.encoder.column_indices
            neighbor_scores = self.neighbor_detector.score_columns(rule_result.cleaned, workers)
        return AuditResult(
            columns,
            rule_result,
            _combine_scores(rule_result, column_indices, neighbor_scores, len(frame.names)),
        )


def get_cell_value(column: Column, row: int) -> Any:
    """Return the value of `column` at index `row`, or None if it is missing."""
    if not np.isnan(column.values[row]):
        value = float(column.values[row])
        return value if column.kind == NUMERIC else column.categories[int(value)]
    return None if column.unparsed is None else get_cell_value(column.unparsed, row)


def _decode_neighbor_fields(
    detector: NeighborDetector, score_fields: list[Array], row: int, column_index: int
) -> dict[str, Any]:
    """Return the record fields of one cell that come from `score_fields`, in original units."""
    encoder = detector.encoder
    j = encoder.column_indices.index(column_index)
    _, expected, half_width, *neighbors = (field[row, j] for field in score_fields)
    record: dict[str, Any] = {}
    if j < len(encoder.transforms):
        codes = expected + half_width * np.array([0, -1, 1])
        record["expected"], record["low"], record["high"] = encoder.decode_column(j, codes)
    else:
        (record["expected"],) = encoder.decode_column(j, np.array([expected]))
    if neighbors:
        rows = neighbors[0][neighbors[0] >= 0]
        record["similar"] = encoder.decode_column(j, detector.reference.codes[rows, j])
    return record


def build_report_records(
    detector: NeighborDetector | None,
    result: AuditResult,
    rows: Array,
    column_indices: Array,
    workers: Workers,
    include_neighbors: bool = False,
) -> list[dict[str, Any]]:
    """Return a record for each cell `(rows[i], column_indices[i])`.

    With `include_neighbors`, the key "similar" holds the neighbors' values in that column.
    """
    unique_rows, inverse = np.unique(rows, return_inverse=True)
    score_fields = []
    if detector is not None and len(rows):
        codes = detector.encoder.encode_columns(result.rule_result.cleaned)[unique_rows]
        score_fields = detector.score_codes(codes, workers, 4 if include_neighbors else 3)

    records = []
    for row, j, unique_index in zip(rows.tolist(), column_indices.tolist(), inverse, strict=True):
        record: dict[str, Any] = {"expected": None, "low": np.nan, "high": np.nan, "similar": []}
        if detector is not None and j in detector.encoder.column_indices:
            record |= _decode_neighbor_fields(detector, score_fields, unique_index, j)
        flags = result.rule_result.flags[j]
        reason = flags.get_reason(row)
        if reason is None or flags.scores[row] < result.scores[row, j]:
            reason = FlagReason(CONDITIONAL_OUTLIER)
        if reason.expected is not None:
            record["expected"] = reason.expected
        value = get_cell_value(result.columns[j], row)
        if reason.message != CONDITIONAL_OUTLIER and record["expected"] == value:
            record["expected"] = None  # the other columns suggest no correction
        records.append(record | {"value": value, "reason": reason.message})
    return records
