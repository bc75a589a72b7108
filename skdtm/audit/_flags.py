"""Per-cell scores and reasons that the rule-based checks assign in one column."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from skdtm._utils.arrays import Array

# Documented values of the report's `reason` column.
TYPO = "a slip of a commoner value"
RARE_FORMAT = "a rare format"
UNSEEN_CATEGORY = "a category that no other row has"
NOT_A_NUMBER = "not a number"
NOT_A_DATE = "not a date"
SENTINEL_VALUE = "a placeholder"
CONDITIONAL_OUTLIER = "unlike similar rows"


class FlagReason(NamedTuple):
    message: str
    expected: Any = None


@dataclass
class CellFlags:
    scores: Array
    reason_indices: Array  # per row, an index into `reasons`, whose first entry is None
    is_supported: Array  # by a functional dependency, which overrides the neighbor-based score
    reasons: list[FlagReason | None] = field(default_factory=lambda: [None])

    @classmethod
    def make_empty(cls, n_rows: int) -> CellFlags:
        return cls(np.zeros(n_rows, np.float32), np.zeros(n_rows, np.int32), np.zeros(n_rows, bool))

    def add_flags(self, rows: Array, indices: Array, scores: Array, reasons: list) -> None:
        """Assign `scores[indices]` and `reasons[indices]` to `rows`.

        A row keeps its previous score if that is higher. Its previous reason is replaced.
        """
        self.scores[rows] = np.maximum(self.scores[rows], scores[indices])
        self.reason_indices[rows] = len(self.reasons) + indices
        self.reasons += reasons

    def flag_rows(self, rows: Array, score: float, reason: FlagReason) -> None:
        self.add_flags(rows, np.zeros(len(rows), np.intp), np.array([score]), [reason])

    def get_reason(self, row: int) -> FlagReason | None:
        return self.reasons[self.reason_indices[row]]
