"""The `TableAuditor` estimator, which detects erroneous cells in a raw table."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, OutlierMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdtm._base import VersionedEstimator, atomic
from skdtm._tabular.column import NUMERIC
from skdtm._tabular.frame import Frame, make_frame
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm._utils.validation import check_count, check_output_size
from skdtm.audit._cell_scores import DEFAULT_THRESHOLD, MIN_THRESHOLD
from skdtm.audit._model import AuditModel, AuditResult, build_report_records, get_cell_value
from skdtm.outliers._threshold import (
    center_threshold,
    check_contamination,
    compute_calibration,
    compute_p_values,
    compute_threshold_for_fraction,
    compute_top_score_threshold,
)

_MAX_COLUMNS = 1000


class TableAuditor(OneToOneFeatureMixin, OutlierMixin, TransformerMixin, VersionedEstimator):
    """Detect erroneous cells in a raw table, and suggest their expected values.

    It accepts data frames without preprocessing: numbers in any units, text, booleans and missing
    values. A cell's score is its distance to the values of similar rows, divided by a baseline for
    its column. So a rare value that is consistent with its row is not flagged, and a frequent value
    that is inconsistent is. A cell is also flagged if it is a typo of a more frequent value, has a
    rare format, is a sentinel value such as -999, or violates a functional dependency such as
    postcode to town. A row's score is its maximum cell score.

    Training rows are scored leave-one-out, so their scores are comparable to those of new rows.

    Parameters
    ----------
    contamination : "auto" or float, default="auto"
        ``"auto"`` flags the rows with a score above 2.8. If no training row exceeds 2.8, the
        threshold is just below the highest training score, but at least 1.25. A float in (0, 0.5]
        flags that fraction of the training rows.
    ignore : list of str, default=None
        Columns to exclude. The columns of an array are named ``"x0"``, ``"x1"`` and so on.
    n_jobs : int, default=None
        Number of joblib workers. The result does not depend on it.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    skipped_ : dict
        The columns that are not audited, each with its reason: "constant", "nearly empty",
        "time stamp", "identifier", "ignored", or "too many categories" for free text. Unparsable
        text in a skipped numeric or date column is still reported.
    offset_ : float
        Rows whose `score_samples` is lower are flagged.
    n_features_in_ : int
        Number of columns, at most 1,000.
    feature_names_in_ : ndarray of str
        Column names seen in `fit`, if `X` had any.

    See Also
    --------
    DTMOutlierScorer : Detects whole rows that are outliers in a metric space.

    References
    ----------
    F. Chazal, D. Cohen-Steiner and Q. Mérigot, "Geometric inference for probability measures",
    Foundations of Computational Mathematics 11, 2011.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skdtm import TableAuditor
    >>> patients = load_diabetes(as_frame=True, scaled=False).data
    >>> patients.loc[7, "bmi"] *= 10
    >>> report = TableAuditor().fit(patients).report(patients)
    >>> print(*report.loc[0, ["row", "column", "value"]])
    7 bmi 262.0
    """

    def __init__(
        self,
        *,
        contamination: str | float = "auto",
        ignore: Sequence | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.contamination = contamination
        self.ignore = ignore
        self.n_jobs = n_jobs
        self.verbose = verbose

    @atomic
    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the detectors on a table, which may contain errors.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            A frame of pandas, polars or Arrow, or an array.
        y : None
            Ignored.

        Returns
        -------
        TableAuditor
            This estimator.
        """
        check_contamination(self.contamination)
        frame = Frame.from_input(X, "X", allow_1d=False)
        self.n_features_in_ = check_count(
            len(frame.names), "The number of columns", limit=_MAX_COLUMNS
        )
        check_output_size(len(frame), len(frame.names), "Fit on fewer rows.")
        self._column_names_ = frame.names
        self._matches_by_name_ = bool(frame.library)
        if frame.has_names:
            self.feature_names_in_ = np.array(frame.names, dtype=object)

        ignored = frame.check_ignored_names(self.ignore)
        self._model_, training, self.skipped_ = AuditModel.fit(frame, ignored, self._get_workers())
        self._calibration_ = compute_calibration(
            training.held_out_scores, training.weights, np.ones(1)
        )
        threshold = DEFAULT_THRESHOLD
        if self.contamination != "auto":
            threshold = compute_threshold_for_fraction(
                training.scores, training.weights, float(self.contamination)
            )
        elif training.scores.max() <= DEFAULT_THRESHOLD:
            top_threshold = compute_top_score_threshold(
                training.scores, training.weights, MIN_THRESHOLD
            )
            threshold = center_threshold(top_threshold, training.scores)
        self.offset_ = -threshold
        return self

    def _get_workers(self) -> Workers:
        return Workers(self.n_jobs, self.verbose)

    def _validate_frame(self, X: Any) -> Frame:
        check_is_fitted(self)
        frame = Frame.from_input(X, "X", allow_1d=False)
        name = type(self).__name__
        # These messages are scikit-learn's, so that users' warning filters match them.
        if hasattr(self, "feature_names_in_") and not frame.library:
            message = (
                f"X does not have valid feature names, but {name} was fitted with feature names"
            )
            warnings.warn(message, stacklevel=4)
        if frame.has_names and not self._matches_by_name_:
            message = f"X has feature names, but {name} was fitted without feature names"
            warnings.warn(message, stacklevel=4)
        ignored = [column for column, reason in self.skipped_.items() if reason == "ignored"]
        frame = frame.align_columns(self._column_names_, self._matches_by_name_, "X", name, ignored)
        check_output_size(len(frame), len(frame.names), "Audit fewer rows at a time.")
        return frame

    def _audit_frame(self, frame: Frame) -> AuditResult:
        return self._model_.audit_frame(frame, self._get_workers())

    def _compute_cell_scores(self, X: Any) -> Array:
        return self._audit_frame(self._validate_frame(X)).scores

    def report(self, X: Any) -> Any:
        """List the flagged cells, by descending score.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Training samples or new samples. A frame's columns are matched by name.

        Returns
        -------
        data frame
            From the same library as `X`, or pandas for an array. Its columns are:

            - ``row``, ``column``: the labels of the cell. Only pandas has row labels; for other
              inputs, ``row`` is the integer index.
            - ``value``: the value of the cell. A duration is in seconds.
            - ``expected``: the value predicted from the rest of its row, if any.
            - ``low``, ``high``: a plausible range for a number, and NaN for a category.
            - ``score``: as in `cell_scores`.
            - ``reason``: a description of why the cell is flagged.

            If the table has any audited text or categories, polars and Arrow store ``value`` and
            ``expected`` as text.
        """
        frame = self._validate_frame(X)
        result = self._audit_frame(frame)
        rows, column_indices = np.nonzero(result.scores > -self.offset_)
        order = np.argsort(-result.scores[rows, column_indices], kind="stable")
        rows = rows[order]
        column_indices = column_indices[order]
        records = build_report_records(
            self._model_.neighbor_detector, result, rows, column_indices, self._get_workers()
        )

        def collect_field(key: str, dtype: type) -> Array:
            return np.array([record[key] for record in records], dtype=dtype)

        columns = result.columns.values()
        is_all_numeric = all(column.kind == NUMERIC and not column.unparsed for column in columns)
        value_type = float if is_all_numeric else object
        report = {
            "row": frame.get_row_labels(rows),
            "column": [self._column_names_[j] for j in column_indices],
            "value": collect_field("value", value_type),
            "expected": collect_field("expected", value_type),
            "low": collect_field("low", float),
            "high": collect_field("high", float),
            "score": result.scores[rows, column_indices],
            "reason": [record["reason"] for record in records],
        }
        return make_frame(report, frame.library)

    def row_report(self, X: Any, row: Any) -> list[dict[str, Any]]:
        """Describe every audited cell of one row and its neighbors, by descending score.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            The table that contains the row.
        row : label
            The row to describe, as in `report`: its label in pandas, or else its integer index.

        Returns
        -------
        list of dict
            One record per non-missing cell, with the columns of `report` except ``row``. The key
            ``similar`` holds the values of the nearest training rows in that column.
        """
        frame = self._validate_frame(X)
        labels = list(frame.get_row_labels(np.arange(len(frame))))
        if row not in labels:
            raise ValueError(f"row={row!r} is not a row label of X.")
        result = self._audit_frame(frame.take(np.array([labels.index(row)])))
        (scores,) = result.scores

        non_missing = [
            j for j, column in result.columns.items() if get_cell_value(column, 0) is not None
        ]
        column_indices = np.array(sorted(non_missing, key=lambda j: -scores[j]), dtype=np.intp)
        rows = np.zeros_like(column_indices)
        detector = self._model_.neighbor_detector
        records = build_report_records(
            detector, result, rows, column_indices, self._get_workers(), include_neighbors=True
        )
        for j, record in zip(column_indices, records, strict=True):
            record["column"] = frame.names[j]
            record["score"] = float(scores[j])
        return records

    def transform(self, X: Any) -> Any:
        """Compute `cell_scores`, as a step of a Pipeline.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Samples to score.

        Returns
        -------
        array-like of shape (n_samples, n_features)
            The scores.
        """
        return self._compute_cell_scores(X)

    def cell_scores(self, X: Any) -> Any:
        """Score every cell. If one cell explains an anomalous row, only that cell scores high.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Samples to score.

        Returns
        -------
        array-like of shape (n_samples, n_features)
            Higher is more anomalous, and most cells score below 1. Missing values and skipped
            columns score 0. The columns are ordered as in `fit`, and `set_output` selects the
            container.
        """
        return self.transform(X)

    def score_samples(self, X: Any) -> Array:
        """Compute the negative of each row's largest cell score.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Samples to score.

        Returns
        -------
        ndarray of shape (n_samples,)
            Lower is more anomalous.
        """
        return -self._compute_cell_scores(X).max(axis=1)

    def decision_function(self, X: Any) -> Array:
        """Compute `score_samples` minus `offset_`.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Samples to score.

        Returns
        -------
        ndarray of shape (n_samples,)
            Negative for the rows that `report` lists.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """Label training rows or new rows as inliers or outliers.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Samples to score.

        Returns
        -------
        ndarray of shape (n_samples,)
            -1 for a row with a flagged cell, and 1 for the others.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def p_values(self, X: Any) -> Array:
        """Compute the probability that a new inlier row scores at least as high.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Samples to score.

        Returns
        -------
        ndarray of shape (n_samples,)
            The fraction of training rows that score at least as high, counting the new row too.
        """
        return compute_p_values(-self.score_samples(X), self._calibration_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.input_tags.string = tags.input_tags.categorical = True
        return tags
