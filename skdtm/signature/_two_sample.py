"""A two-sample test of shape."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import ClassifierTags, Tags, check_scalar
from sklearn.utils.validation import check_is_fitted

from skdtm._base import VersionedEstimator, atomic
from skdtm._measure.metric_space import Metric, check_metric
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.parallel import Workers
from skdtm._utils.stats import PermutationResult, check_test_params
from skdtm._utils.validation import (
    Seed,
    check_count,
    check_distance_matrix,
    check_input,
    check_masses,
    check_number,
    check_option,
    check_order,
    check_output_size,
    check_sample,
    draw_seed,
)
from skdtm.drift._validation import is_vector, split_by_label
from skdtm.signature._duplicates import remove_repeats
from skdtm.signature._resampling import (
    ResamplingResult,
    SignatureConfig,
    combine_mass_statistics,
    run_split_test,
    run_subsample_test,
)
from skdtm.signature._signature import select_samples
from skdtm.signature._trimming import compute_null_inflation, find_outliers

_MIN_SAMPLES = 5
_MAX_MASSES = 32  # each mass stores about 10 MB of neighbors for each of X and Y


def _split_labeled_rows(X: Any, Y: Any, shape: tuple[int, int]) -> tuple[Array, Array] | None:
    """Return the row indices of both samples if `Y` holds labels, or None if it is a sample."""
    if is_vector(Y):
        values = np.asarray(Y)
        is_continuous = (
            values.dtype.kind == "f" and (values > np.floor(values)).any() and len(set(values)) > 2
        )
        return None if is_continuous else split_by_label(X, Y, shape)
    is_column = getattr(Y, "shape", None) == (shape[0], 1) and shape[1] > 1
    if is_column and len(set(labels := np.asarray(Y).ravel())) == 2:
        return split_by_label(X, labels, shape)
    return None


class DTMSignatureTest(VersionedEstimator):
    """Test whether two samples have the same shape, up to rotation and translation.

    The signature of a sample is the distribution of its DTM at its rows. The test compares two
    signatures by their Wasserstein distance W1. It is sensitive to scale. Equal signatures do not
    imply equal shapes. By default, outliers and repeated rows are removed first.

    Parameters
    ----------
    m : float or sequence of float, default=0.05
        Mass fraction, in (0, 1]. A smaller value resolves finer detail. Up to 32 values, such as
        ``[0.01, 0.05, 0.25]``, give one p-value that is adjusted for multiple testing.
    q : float, default=2
        Order of the DTM's power mean, at least 1.
    method : {"split", "subsample"}, default="split"
        ``"split"`` compares full leave-one-out signatures, and calibrates on random subsets of the
        larger sample and random halves of both. It counts a repeated row once, unless the data are
        discrete. ``"subsample"`` is Brécheteau's test, on `subsample_size` values of each
        signature, without leave-one-out. It removes no outliers or duplicates.
    trim : bool, default=True
        For ``"split"``. Whether to remove the outliers of both samples: rows whose DTM is far above
        that of 90% of the rows. These include a distant cluster of under about 5% of a sample.
    subsample_size : int, default=None
        For ``"subsample"``. If None, the number of rows to the power 0.4, rounded down. With a
        much larger value, the test does not keep its level.
    n_resamples : int, default=999
        Size of the null distribution.
    alpha : float, default=0.05
        Significance level, in (0, 1).
    metric : str or callable, default="euclidean"
        A metric of :func:`sklearn.metrics.pairwise_distances`. With ``"precomputed"``, both
        samples are square matrices of distances.
    metric_params : dict, default=None
        Arguments of the metric.
    n_jobs : int, default=None
        Number of joblib workers. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Seed of the resampling.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    mass_ : float
        The value of `m` at which the samples differ most significantly.
    statistic_ : float
        W1 between the signatures at `mass_`; for ``"subsample"``, between the subsamples, times
        the square root of their size.
    pvalue_ : float
        ``(1 + number of null values >= statistic_) / (1 + n_resamples)``.
    effect_size_ : float
        W1 at `mass_` over the mean DTM of both samples, corrected for chance. It is in [0, 2]: near
        0 for equal shapes, and ``2 * (s - 1) / (s + 1)`` for a shape and its copy scaled by s > 1.
    masses_ : ndarray of shape (n_masses,)
        The values of `m`, in the given order.
    statistics_ : ndarray of shape (n_masses,)
        The statistic at each of `masses_`.
    pvalues_ : ndarray of shape (n_masses,)
        The p-value at each of `masses_`, adjusted for multiple testing. The smallest is `pvalue_`.
    n_outliers_ : tuple of two ints
        Number of rows of each sample that were removed as outliers.
    n_duplicates_ : tuple of two ints
        Number of rows of each sample that were removed as repeats of other rows, outliers apart.
    null_distribution_ : ndarray of shape (n_resamples,)
        With several masses, each value is the maximum over the masses, on the scale of `mass_`.
    critical_value_ : float
        The test rejects when `statistic_` exceeds this. Infinite if `n_resamples` is too small
        to reject at `alpha`.
    reject_ : bool
        Whether ``pvalue_ <= alpha``.
    signatures_ : tuple of two ndarrays
        The DTM at each remaining row, at `mass_`. The dispersion of a signature depends on the
        sample size. If the sizes differ by more than a few percent, the larger sample has the mean
        of the sorted signatures of many subsets with the size of the smaller one. ``"subsample"``
        uses one subset.
    n_features_in_ : int
        Number of features of `X`.
    feature_names_in_ : ndarray of str
        Feature names, if `X` has any.

    See Also
    --------
    EnergyTest : Detects any change in distribution, including shifts and rotations.

    References
    ----------
    C. Brécheteau, "A statistical test of isomorphism between metric-measure spaces using the
    distance-to-a-measure signature", Electronic Journal of Statistics 13, 2019.

    Z. Wan, "Distance to measure", report, 2018.

    Examples
    --------
    >>> from skdtm import DTMSignatureTest
    >>> from skdtm.datasets import make_spiral
    >>> X, Y = make_spiral(500, v=10, random_state=0), make_spiral(500, v=20, random_state=1)
    >>> X[0] = 100
    >>> test = DTMSignatureTest(n_resamples=99, random_state=0).fit(X, Y)
    >>> test.pvalue_, test.n_outliers_
    (0.01, (1, 0))
    """

    n_outliers_: tuple[int, ...]
    n_duplicates_: tuple[int, ...]

    def __init__(
        self,
        m: float | ArrayLike = 0.05,
        *,
        q: float = 2,
        method: str = "split",
        trim: bool = True,
        subsample_size: int | None = None,
        n_resamples: int = 999,
        alpha: float = 0.05,
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.m = m
        self.q = q
        self.method = method
        self.trim = trim
        self.subsample_size = subsample_size
        self.n_resamples = n_resamples
        self.alpha = alpha
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @atomic
    def fit(self, X: ArrayLike, Y: ArrayLike) -> Self:
        """Run the test.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_x, n_features_x)
            The first sample, with at least 5 rows.
        Y : array-like or sparse matrix of shape (n_y, n_features_y) or (n_y,)
            The second sample. Its size and dimension may differ from those of `X`. Or, as in a
            Pipeline, a binary label for each row of `X`, which then contains both samples. The
            second sample has the label that sorts last, or the last category of an ordered
            categorical. Pass a sample of one integer feature with shape (n_y, 1).

        Returns
        -------
        DTMSignatureTest
            This estimator.
        """
        self.masses_ = check_masses(self.m)
        masses = np.unique(self.masses_)
        q = check_order(self.q)
        check_count(len(masses), "The number of values of m", limit=_MAX_MASSES)
        check_metric(self.metric, self.metric_params)
        check_option(self.method, "method", ["split", "subsample"])
        check_scalar(self.trim, "trim", (bool, np.bool_))
        check_test_params(self, Y)
        check_output_size(8 * self.n_resamples, len(masses), "Lower n_resamples.")
        samples = self._check_samples(X, Y)
        config = SignatureConfig(masses, q, self.metric, self.metric_params, self.n_resamples)
        rng = np.random.default_rng(draw_seed(self.random_state))
        workers = Workers(self.n_jobs, self.verbose)
        if self.method == "split":
            self._store_results(self._run_split_test(samples, config, rng, workers), masses, 1)
        else:
            self.n_outliers_ = self.n_duplicates_ = (0, 0)
            size = self._check_subsample_size(samples)
            result = run_subsample_test(samples, size, config, rng, workers)
            self._store_results(result, masses, math.sqrt(size))
        return self

    def _run_split_test(
        self,
        samples: list[Matrix],
        config: SignatureConfig,
        rng: np.random.Generator,
        workers: Workers,
    ) -> ResamplingResult:
        """Test `samples` without their repeats and outliers, and record the number of each."""
        deduplicated = remove_repeats(samples, config)
        samples = [sample.X for sample in deduplicated]
        outlier_masks = [np.zeros(X.shape[0], bool) for X in samples]
        if self.trim:
            outlier_masks = find_outliers(samples, config, rng, workers)

        pairs = list(zip(deduplicated, outlier_masks, strict=True))
        self.n_outliers_ = tuple(round(sample.multiplicities[mask].sum()) for sample, mask in pairs)
        self.n_duplicates_ = tuple(
            round((sample.multiplicities[~mask] - 1).sum()) for sample, mask in pairs
        )
        inliers = [
            select_samples(sample.X, np.flatnonzero(~mask), self.metric) if mask.any() else sample.X
            for sample, mask in pairs
        ]
        result = run_split_test(inliers, config, rng, workers)
        return result._replace(null=result.null * compute_null_inflation(outlier_masks))

    def _store_results(self, result: ResamplingResult, masses: Array, w1_factor: float) -> None:
        """Store `result`, whose statistics are W1 times `w1_factor` at the sorted `masses`."""
        signatures, statistics, null = result
        means = np.array([(values / len(values)).sum(axis=0) for values in signatures])
        tolerances = 1e-6 * means.max(axis=0)
        best_index, max_null = combine_mass_statistics(statistics, null, tolerances)
        outcomes = [
            PermutationResult.from_null_distribution(statistic, mass_null, self.alpha, atol)
            for statistic, mass_null, atol in zip(statistics, max_null.T, tolerances, strict=True)
        ]
        mass_indices = np.searchsorted(masses, self.masses_)
        self.statistics_ = statistics[mass_indices]
        self.pvalues_ = np.array([outcomes[index].pvalue for index in mass_indices])

        self.mass_ = float(masses[best_index])
        self.statistic_ = float(statistics[best_index])
        self.pvalue_, self.critical_value_ = outcomes[best_index]
        self.reject_ = bool(self.pvalue_ <= self.alpha)
        self.null_distribution_ = max_null[:, best_index].copy()
        self.signatures_ = tuple(values[:, best_index].copy() for values in signatures)
        self._effect_scale_ = w1_factor * float((means[:, best_index] / 2).sum())

    def _compute_relative_distances(self) -> tuple[float, Array]:
        """Return the observed and the null W1, relative to the mean DTM of both samples."""
        check_is_fitted(self)
        scale = self._effect_scale_ or 1.0  # if it is 0, so is the statistic
        return min(self.statistic_ / scale, 2.0), self.null_distribution_ / scale

    @property
    def effect_size_(self) -> float:
        """The relative W1, with the null mean of its square subtracted from its square."""
        distance, null = self._compute_relative_distances()
        return math.sqrt(max(0.0, distance**2 - float(np.mean(null**2))))

    def confidence_interval(self, confidence_level: float = 0.95) -> tuple[float, float]:
        """Return a confidence interval for the quantity that `effect_size_` estimates.

        By the triangle inequality, the error of the observed W1 is at most the W1 that sampling
        noise alone produces, which `null_distribution_` estimates. The interval is therefore
        conservative. At ``confidence_level = 1 - alpha``, it excludes 0 when the test rejects.

        Parameters
        ----------
        confidence_level : float, default=0.95
            In (0, 1). If it is too high for `n_resamples`, the interval is the full range, [0, 2].

        Returns
        -------
        low, high : float
            The bounds of the interval.

        Examples
        --------
        >>> import numpy as np
        >>> from skdtm import DTMSignatureTest
        >>> X, Y = np.random.default_rng(0).random((2, 500, 2))
        >>> low, high = DTMSignatureTest(random_state=0).fit(X, 1.5 * Y).confidence_interval()
        >>> 0.3 < low < 2 * (1.5 - 1) / (1.5 + 1) < high < 0.5
        True
        """
        check_number(confidence_level, "confidence_level", 0, 1, include_boundaries="neither")
        distance, null = self._compute_relative_distances()
        alpha = round(1 - confidence_level, 12)  # 1 - 0.9 is below 0.1 in floating point
        margin = PermutationResult.from_null_distribution(distance, null, alpha, 0).critical_value
        return max(0.0, min(distance - margin, self.effect_size_)), min(distance + margin, 2.0)

    def _check_samples(self, X: Any, Y: Any) -> list[Matrix]:
        x = check_input(self, X, reset=True, metric=self.metric)
        if split := _split_labeled_rows(X, Y, x.shape):
            if self.metric == "precomputed":
                check_distance_matrix(x, "X", square=True)
            names = ["The first class of Y", "The second class of Y"]
            samples = {
                name: select_samples(x, indices, self.metric)
                for name, indices in zip(names, split, strict=True)
            }
        else:
            samples = {"X": x, "Y": check_sample(Y, "Y", self.metric)}
        for name, sample in samples.items():
            if self.metric == "precomputed":
                check_distance_matrix(sample, name, square=True)
            if sample.shape[0] < _MIN_SAMPLES:
                raise ValueError(
                    f"{name} has {sample.shape[0]} sample(s); expected at least {_MIN_SAMPLES}."
                )
        return list(samples.values())

    def _check_subsample_size(self, samples: list[Matrix]) -> int:
        n_smaller = min(sample.shape[0] for sample in samples)
        size = self.subsample_size
        size = int(n_smaller**0.4) if size is None else check_count(size, "subsample_size")
        if size > n_smaller:
            raise ValueError(
                f"subsample_size={size} exceeds the {n_smaller} rows of the smaller sample."
            )
        return size

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.sparse = self.metric != "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        tags.classifier_tags = ClassifierTags(multi_class=False)  # binary labels define X and Y
        return tags
