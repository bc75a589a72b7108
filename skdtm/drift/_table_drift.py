"""A drift test for mixed-type data frames."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import ClassifierTags, Tags, _safe_indexing
from sklearn.utils.validation import check_is_fitted

from skdtm._base import VersionedEstimator, atomic
from skdtm._tabular.frame import Frame, make_frame
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm._utils.stats import check_test_params
from skdtm._utils.validation import Seed, check_count, check_output_size, draw_seed
from skdtm.drift._column_statistics import BinnedColumn
from skdtm.drift._dependence import DependenceStatistic, ScoreMatrix
from skdtm.drift._exchangeability import check_groups, make_permutation_blocks
from skdtm.drift._permutation import MaxTTest
from skdtm.drift._report import (
    NUMERIC_REPORT_COLUMNS,
    REPORT_COLUMNS,
    make_report_record,
    summarize_columns,
)
from skdtm.drift._validation import split_by_label

_MAX_COLUMNS = 5000
# These trade time against power, which `bench_drift_power` measures.
_MAX_BLOCKS = 256
_N_PILOT_DRAWS = 1000


def _make_autocorrelation_features(columns: list[BinnedColumn]) -> Array:
    """Combine `columns` into at most 64 features, to test for autocorrelation."""
    features = np.zeros((min(len(columns), 64), len(columns[0].bin_indices)), np.float32)
    for index, column in enumerate(columns):
        features[index % len(features)] += column.compute_row_scores()
    return features.T


class DriftTest(VersionedEstimator):
    """Test whether a table has changed, in which columns, and by how much.

    It accepts data frames without preprocessing: numbers in any units, text, booleans, dates and
    missing values. One set of permutations tests the location, dispersion, shape, categories and
    missing values of each column, and the dependence between columns. The family-wise error rate
    is at most `alpha`.

    Identifiers and timestamps always differ, so only their missing values are compared. A warning
    names each column that is classified as such from its values. Column names have no effect.

    Parameters
    ----------
    ignore : list of str, default=None
        Columns to exclude, such as a row number or the month. The columns of an array are named
        ``"x0"``, ``"x1"`` and so on. Excluded columns get a p-value of 1 and no row in the report.
    n_resamples : int, default=999
        Number of permutations. The minimum p-value is ``1 / (1 + n_resamples)``.
    alpha : float, default=0.05
        Significance level, in (0, 1).
    n_jobs : int, default=None
        Number of joblib workers. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Seed of the permutations.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    pvalue_ : float
        For a change of any kind: the minimum of `column_pvalues_` and `joint_pvalue_`.
    reject_ : bool
        Whether ``pvalue_ <= alpha``.
    column_pvalues_ : ndarray of shape (n_features,)
        For the marginal of each column, in the order of `X`, adjusted for multiple testing.
    joint_pvalue_ : float
        For the joint distribution, also adjusted. If only this p-value is small, the dependence
        between the columns changed, or many columns changed slightly.
    joint_columns_ : list
        The two columns whose correlation changed most, if both that change and `joint_pvalue_` are
        significant.
    n_features_in_ : int
        Number of columns, at most 5,000.
    feature_names_in_ : ndarray of str
        Column names, if `X` has any.

    See Also
    --------
    EnergyTest : For rows that are points in one space, such as images or embeddings.

    References
    ----------
    P. Westfall and S. Young, *Resampling-Based Multiple Testing*, Wiley, 1993.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skdtm import DriftTest
    >>> patients = load_diabetes(as_frame=True, scaled=False).data
    >>> old, new = patients[::2], patients[1::2]
    >>> test = DriftTest(random_state=0).fit(old, new.assign(bp=new["bp"] + 15))
    >>> test.pvalue_
    0.001
    >>> test.report().loc[0, ["column", "change", "measure"]].tolist()
    ['bp', 'centre', 'median']
    """

    def __init__(
        self,
        *,
        ignore: Sequence | None = None,
        n_resamples: int = 999,
        alpha: float = 0.05,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.ignore = ignore
        self.n_resamples = n_resamples
        self.alpha = alpha
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @atomic
    def fit(self, X: Any, Y: Any, groups: ArrayLike | None = None) -> Self:
        """Run the test.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_x, n_features)
            The reference data: a pandas, polars or Arrow frame, or an array.
        Y : data frame, array-like or sparse matrix of shape (n_y, n_features)
            The new data. Columns are matched by name if both inputs are frames. Or a binary label
            for each row of `X`, which then contains both samples. The new data has the label that
            sorts last, or the last category of an ordered categorical.
        groups : array-like of shape (n_x + n_y,), default=None
            A group label, such as a day or a subject, for each row of `X` and then of the second
            table. Groups are permuted whole, and a group present in both samples swaps its two
            parts. If None, autocorrelated rows are permuted in blocks, with a warning, and
            duplicate rows, such as those that a join creates, are permuted together.

        Returns
        -------
        DriftTest
            This estimator.
        """
        check_test_params(self, Y)
        frame = Frame.from_input(X, "X")
        x, y, groups = self._check_frames(frame, X, Y, groups)
        group_indices = None if groups is None else check_groups(groups, len(x) + len(y))
        rng = np.random.default_rng(draw_seed(self.random_state))
        workers = Workers(self.n_jobs, self.verbose)

        # Bin each column, and partition the rows into permutation blocks.
        summaries, hashes = summarize_columns(x, y, groups)
        columns = [summary.binned for summary in summaries]
        blocks = make_permutation_blocks(
            group_indices,
            _make_autocorrelation_features(columns),
            [summary.sort_key for summary in summaries if summary.sort_key is not None],
            hashes,
            len(x),
            self.alpha,
            _MAX_BLOCKS,
            rng,
        )

        # One set of statistics for each column, and one for their dependence.
        pilot_weights = blocks.draw_contrast_weights(_N_PILOT_DRAWS, rng)
        tables = [column.build_contingency_table(blocks) for column in columns]
        statistics = [table.compute_statistics for table in tables]
        scores = ScoreMatrix.from_columns(columns, blocks)
        if len(set(scores.column_indices)) > 1:
            statistics.append(
                DependenceStatistic.from_scores(scores, blocks, rng, workers).compute_statistics
            )
        max_t = MaxTTest.fit(statistics, pilot_weights, workers)
        pvalues = max_t.compute_pvalues(blocks, self.n_resamples, rng, workers)

        column_pvalues, joint_pvalues = np.split(pvalues, [len(columns)])
        self.pvalue_ = float(pvalues.min())
        self.reject_ = bool(self.pvalue_ <= self.alpha)
        compared_names = set(x.names)
        self.column_pvalues_ = np.ones(len(frame.names))
        self.column_pvalues_[[name in compared_names for name in frame.names]] = column_pvalues
        self.joint_pvalue_ = float(joint_pvalues.min(initial=1))
        self.joint_columns_ = []
        if self.joint_pvalue_ <= self.alpha:
            pair = scores.find_changed_pair(blocks, self.alpha)
            self.joint_columns_ = [x.names[index] for index in pair]

        records = []
        for i, pvalue in enumerate(column_pvalues.tolist()):
            is_significant = pvalue <= self.alpha
            record = make_report_record(
                summaries[i], tables[i], max_t.statistics[i], is_significant, blocks, pilot_weights
            )
            records.append(record | {"pvalue": pvalue})
        self._report_records_ = sorted(
            records, key=lambda record: (record["pvalue"], -record["size"])
        )
        self._library_ = x.library
        return self

    def _check_frames(self, frame: Frame, X: Any, Y: Any, groups: Any) -> tuple[Frame, Frame, Any]:
        """Return both samples without the ignored columns, and `groups`. `frame` wraps `X`."""
        n_columns = len(frame.names)
        self.n_features_in_ = check_count(n_columns, "The number of columns", limit=_MAX_COLUMNS)
        if frame.has_names:
            self.feature_names_in_ = np.array(frame.names, dtype=object)
        ignored_names = frame.check_ignored_names(self.ignore)
        x = frame.drop_columns(ignored_names)
        if split := split_by_label(X, Y, (len(x), n_columns)):
            if np.shape(groups)[:1] == (len(x),):
                groups = _safe_indexing(groups, np.r_[split])
            x, y = map(x.take, split)
        else:
            y = Frame.from_input(Y, "Y").align_columns(
                frame.names, bool(x.library), "Y", "X", ignored_names
            )
            y = y.drop_columns(ignored_names)
        check_output_size(len(x) + len(y), n_columns, "Use fewer rows or columns.")
        check_output_size(self.n_resamples, n_columns, "Lower n_resamples.")
        return x, y, groups

    def report(self) -> Any:
        """Describe the change in each column, the most significant first.

        Returns
        -------
        data frame
            From the same library as `X`, or from pandas for an array. Its columns are:

            - ``column``: the name.
            - ``kind``: "number", "category", "identifier" or "time stamp".
            - ``pvalue``: as in `column_pvalues_`.
            - ``size``: the effect size, which is the fraction of rows that moved into or out of
              some range or set of categories, minus its mean under the null hypothesis. It is
              near 0 without drift, and at most 1.
            - ``change``: "centre", "spread", "shape", "categories", "gaps" for missing values, or
              "text" for values that cannot be parsed as numbers or dates. It is "none" if the
              p-value is above `alpha`.
            - ``measure``, ``before``, ``after``: a statistic that shows the change, such as the
              median, and its values in `X` and in `Y`.
        """
        check_is_fitted(self)
        columns: dict[str, Any] = {
            key: [record[key] for record in self._report_records_] for key in REPORT_COLUMNS
        }
        for key in NUMERIC_REPORT_COLUMNS:
            columns[key] = np.array(columns[key], dtype=np.float64)
        return make_frame(columns, self._library_)

    def histograms(self) -> list[dict[str, Any]]:
        """Return the histogram of each column in both samples, in the order of `report`.

        Returns
        -------
        list of dict
            Each has the entries of a row of the report, and two more:

            - ``marks``: the bin labels. Each is a category, None for the pooled rare categories,
              or a list of the minimum and maximum of a range.
            - ``shares``: an array of shape (2, n_bins + 1), with the relative frequency of each
              bin and then of missing values, in `X` and in `Y`.
        """
        check_is_fitted(self)
        return copy.deepcopy(self._report_records_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.input_tags.string = tags.input_tags.categorical = True
        tags.classifier_tags = ClassifierTags(multi_class=False)  # binary labels define X and Y
        return tags
