"""Neighbor-based detector: scores each cell against the nearest rows in the other columns."""

from typing import NamedTuple

import numpy as np

from skdtm._tabular.column import Column
from skdtm._utils.arrays import Array, generate_slices
from skdtm._utils.deduplication import compute_canonical_order, find_unique_rows
from skdtm._utils.parallel import Workers, limit_blas_threads
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import sample_systematic
from skdtm.audit._cell_scores import ColumnBaselines, score_cells
from skdtm.audit._encoding import TableEncoder
from skdtm.audit._reference_set import ReferenceSet

# A larger reference set resolves finer dependencies and rarer groups, and takes longer.
_MAX_REFERENCE_ROWS = 32768
_MAX_BASELINE_ROWS = 4096
_MAX_CELLS_PER_TASK = 1 << 18
_MAX_COORDINATES_PER_TASK = 1 << 22
_NAN_SORT_KEY = -7.5  # replaces NaN codes while rows are deduplicated and sorted


def _score_chunk(model: tuple[ReferenceSet, ColumnBaselines], codes: Array, n_fields: int) -> tuple:
    return tuple(score_cells(*model, codes))[:n_fields]


class ScoredRows(NamedTuple):
    """The training rows that are in the reference set."""

    rows: Array
    scores: Array  # for the encoded columns
    weights: Array  # number of training rows that each represents
    ranks: Array  # in the canonical order, which depends only on the values


@serializable
class NeighborDetector(NamedTuple):
    encoder: TableEncoder
    reference: ReferenceSet
    baselines: ColumnBaselines

    @classmethod
    def fit(
        cls, columns: dict[int, Column], names: list, workers: Workers
    ) -> tuple[NeighborDetector | None, ScoredRows]:
        """Return the detector, or None if no column can be encoded, and the training scores."""
        n_rows = len(next(iter(columns.values())).values)
        encoder = TableEncoder.fit(columns, names, max(1, n_rows / _MAX_REFERENCE_ROWS))
        if not encoder.column_indices:
            rows = np.arange(n_rows)
            return None, ScoredRows(rows, np.zeros((n_rows, 0)), np.ones(n_rows), rows)

        # The reference set is a systematic sample of the unique rows, independent of row order.
        codes = encoder.encode_columns(columns)
        sort_keys = np.nan_to_num(codes, nan=_NAN_SORT_KEY)
        first_indices, inverse = find_unique_rows(sort_keys)
        counts = np.bincount(inverse).astype(np.float64)
        order = compute_canonical_order(sort_keys, first_indices)
        sample_indices, weights = sample_systematic(counts[order], _MAX_REFERENCE_ROWS)
        selected = order[sample_indices]

        cardinalities = [len(categories) for categories in encoder.categories]
        modes = np.array([transform.mode for transform in encoder.transforms], np.float32)
        with limit_blas_threads():
            reference = ReferenceSet.fit(codes[first_indices[selected]], weights, cardinalities)
            baselines = ColumnBaselines.fit(
                reference, modes, *sample_systematic(weights, _MAX_BASELINE_ROWS)
            )

        # A first pass detects the sentinel values. The rows that contain one are then rescored.
        (scores,) = cls(encoder, reference, baselines).score_codes(reference.codes, workers)
        baselines = baselines.fit_sentinels(reference, scores)
        detector = cls(encoder, reference, baselines)
        has_sentinel = np.zeros(len(selected), dtype=bool)
        for column, code, _ in baselines.sentinels:
            has_sentinel |= reference.codes[:, column] == code
        if has_sentinel.any():
            (updated_scores,) = detector.score_codes(reference.codes[has_sentinel], workers)
            scores[has_sentinel] = updated_scores

        # Map the reference rows back to the training rows.
        unique_ranks = np.full(len(first_indices), -1)
        unique_ranks[selected] = np.arange(len(selected))
        row_ranks = unique_ranks[inverse]
        rows = np.flatnonzero(row_ranks >= 0)
        ranks = row_ranks[rows]
        weight_per_duplicate = weights / counts[selected]
        return detector, ScoredRows(rows, scores[ranks], weight_per_duplicate[ranks], ranks)

    def score_codes(self, codes: Array, workers: Workers, n_fields: int = 1) -> list[Array]:
        """Return the first `n_fields` fields of the `CellScores` of `codes`."""
        max_rows_by_cells = _MAX_CELLS_PER_TASK // codes.shape[1]
        max_rows_by_coordinates = _MAX_COORDINATES_PER_TASK // (self.reference.n_coordinates + 128)
        chunk_size = min(max_rows_by_cells, max_rows_by_coordinates)
        tasks = [(codes[rows], n_fields) for rows in generate_slices(len(codes), chunk_size)]
        results = workers.map(_score_chunk, (self.reference, self.baselines), tasks, "Auditing")
        return [np.concatenate(chunks) for chunks in zip(*results, strict=True)]

    def score_columns(self, columns: dict[int, Column], workers: Workers) -> Array:
        """Return the cell scores of `columns`, in the order of `encoder.column_indices`."""
        return self.score_codes(self.encoder.encode_columns(columns), workers)[0]
