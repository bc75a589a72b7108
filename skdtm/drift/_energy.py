"""A two-sample test of any change in distribution."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted

from skdtm._base import VersionedEstimator, atomic
from skdtm._energy.kernels import Kernel, check_kernel
from skdtm._energy.weighted_sample import WeightedSample
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_max_abs,
    compute_power_of_two_scale,
    hash_features,
    stack_rows,
    to_dense,
    to_float,
)
from skdtm._utils.deduplication import find_unique_rows, hash_rows
from skdtm._utils.pairwise import SquaredDistances
from skdtm._utils.parallel import Workers
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import PermutationResult, check_test_params
from skdtm._utils.validation import Seed, check_input, check_sample, draw_seed
from skdtm.drift._energy_statistic import (
    MAX_BLOCKS,
    MAX_EXACT_SAMPLES,
    N_LANDMARKS,
    EnergyStatistic,
    compute_potentials,
)
from skdtm.drift._exchangeability import check_groups, make_permutation_blocks
from skdtm.drift._permutation import draw_permutation_null
from skdtm.drift._sort_key import is_monotone
from skdtm.drift._validation import check_same_columns, is_vector, split_by_label

_STATISTIC_RTOL = 4e-13  # relative to the mean of the kernel
_PRECISION_MESSAGE = (
    "The range of {} exceeds float64 precision: some samples are too far from the others. "
    "Remove rows with sentinel values, for example with DTMOutlierScorer."
)


def _make_autocorrelation_features(points: Matrix) -> Array:
    """Return at most 32 features of `points`, clipped, to test for autocorrelation."""
    features = hash_features(points, 32)
    return features.clip(*np.quantile(features[:: len(features) // 4096 + 1], [0.01, 0.99], axis=0))


def _is_below_precision(points: Matrix, kernel: Kernel, min_kernel_value: float) -> bool:
    """Return whether the median distance between unique `points` is too small to resolve.

    It is if its square underflows, or if `kernel` at that distance is below `min_kernel_value`.
    """
    first_indices = find_unique_rows(points)[0]
    subsample = points[first_indices[:: len(first_indices) // 64 + 1]]
    squared_distances = SquaredDistances(subsample)(subsample)[
        np.triu_indices(subsample.shape[0], 1)
    ]
    if len(squared_distances) == 0:
        return False
    median = np.median(squared_distances, keepdims=True)
    return bool(median[0] < 1e-270 or kernel.evaluate(median)[0] < min_kernel_value)


@serializable
class WitnessFunction(NamedTuple):
    """A kernel expansion in rescaled coordinates: the original ones divided by `scale`."""

    points: Matrix
    weights: Array
    offset: float
    kernel: Kernel
    scale: float

    def evaluate(self, queries: Matrix, workers: Workers) -> Array:
        # The score is a difference of distances, which loses its precision beyond this ratio.
        if compute_max_abs(queries) / 1e12 > self.scale:
            raise ValueError(_PRECISION_MESSAGE.format("Z"))
        if sparse.issparse(self.points):
            queries = sparse.csr_array(queries)
        queries = queries / self.scale
        potentials = compute_potentials(self.points, self.weights, self.kernel, queries, workers)
        sqrt_factor = self.scale ** (self.kernel.degree / 2)
        return (potentials - self.offset) * sqrt_factor * sqrt_factor


class EnergyTest(VersionedEstimator):
    """Test whether two samples come from one distribution.

    A permutation test of the squared :func:`energy_distance`. Given enough rows, it detects any
    change: in location, dispersion or proportions, or a new cluster. Its level is exact for
    independent rows or groups, for any sample sizes and with ties.

    The statistic is exact for up to 10,000 rows in total. Above that, it is a Nystroem
    approximation with 1,024 random landmarks from both samples, and the time is linear in the
    number of rows.

    Parameters
    ----------
    kernel : {"energy", "rational", "gaussian"}, default="energy"
        As in :func:`energy_distance`. The default has the most power against shifts, and
        ``"gaussian"`` against changes at about the scale of its bandwidth.
    exponent : float, default=0.5
        In (0, 1). A smaller value gives less weight to distant rows.
    bandwidth : float, default=None
        If None, 0 for ``"energy"``, and otherwise the median non-zero distance between the pooled
        rows.
    n_resamples : int, default=999
        Number of permutations.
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
    statistic_ : float
        The squared energy distance. If the `groups` of `X` and `Y` differ in size, it is computed
        on the rows that remain after balancing them.
    pvalue_ : float
        ``(1 + number of null values >= statistic_) / (1 + n_resamples)``.
    null_distribution_ : ndarray of shape (n_resamples,)
        The statistic after each permutation.
    critical_value_ : float
        The test rejects when `statistic_` exceeds this. Infinite if `n_resamples` is too small
        to reject at `alpha`.
    reject_ : bool
        Whether ``pvalue_ <= alpha``.
    size_ : float
        Effect size: `statistic_` minus the mean of `null_distribution_`, clipped at 0. Unlike
        `statistic_`, it is near 0 under the null hypothesis for any sample size.
    n_features_in_ : int
        Number of features.
    feature_names_in_ : ndarray of str
        Feature names, if `X` has any.

    See Also
    --------
    DriftTest : Accepts mixed-type data frames, and reports which columns changed.
    DTMSignatureTest : Compares shapes, up to translation and rotation.

    References
    ----------
    G. Székely and M. Rizzo, "Energy statistics: a class of statistics based on distances", Journal
    of Statistical Planning and Inference 143, 2013.

    Examples
    --------
    >>> import numpy as np
    >>> from skdtm import EnergyTest
    >>> X, Y = np.random.default_rng(0).normal(size=(2, 300, 2))
    >>> test = EnergyTest(random_state=0).fit(X, Y + [0.5, 0])
    >>> test.pvalue_
    0.001
    >>> test.witness([[-2, 0], [2, 0]]) > 0
    array([False,  True])
    """

    def __init__(
        self,
        *,
        kernel: str = "energy",
        exponent: float = 0.5,
        bandwidth: float | None = None,
        n_resamples: int = 999,
        alpha: float = 0.05,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.kernel = kernel
        self.exponent = exponent
        self.bandwidth = bandwidth
        self.n_resamples = n_resamples
        self.alpha = alpha
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @atomic
    def fit(self, X: ArrayLike, Y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Run the test.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_x, n_features)
            The first sample. A 1-D input is one feature.
        Y : array-like or sparse matrix of shape (n_y, n_features), or array-like of shape (n_x,)
            The second sample, with the same features. Or, as in a Pipeline, a binary label for each
            row of `X`, which then contains both samples. The second sample has the label that
            sorts last, or the last category of an ordered categorical.
        groups : array-like of shape (n_x + n_y,), default=None
            A group label, such as a day or a subject, for each row of `X` and then of the second
            table. Groups are permuted whole, and a group present in both samples swaps its two
            parts. If None, autocorrelated rows are permuted in blocks, with a warning.

        Returns
        -------
        EnergyTest
            This estimator.
        """
        check_kernel(self.kernel, self.exponent, self.bandwidth)
        check_test_params(self, Y)
        points, n_x, group_indices = self._pool_samples(X, Y, groups)
        rng = np.random.default_rng(draw_seed(self.random_state))
        workers = Workers(self.n_jobs, self.verbose)

        if sparse.issparse(points) and points.nnz > 0.05 * np.prod(points.shape):
            points = to_dense(points)
        pooled_sample = WeightedSample.from_samples(points, np.ones(points.shape[0]))
        scale = compute_power_of_two_scale(compute_max_abs(points))
        kernel = pooled_sample.make_kernel(self.kernel, self.exponent, self.bandwidth).rescale(
            scale
        )
        points /= scale
        blocks = make_permutation_blocks(
            group_indices,
            _make_autocorrelation_features(points),
            list(to_dense(points[:, is_monotone(points, n_x)]).T),
            hash_rows(points),
            n_x,
            self.alpha,
            MAX_BLOCKS,
            rng,
        )
        points = points[blocks.order]
        if len(blocks.order) <= MAX_EXACT_SAMPLES:
            energy = EnergyStatistic.build_exact(points, blocks, kernel, workers)
        else:
            energy = EnergyStatistic.build_nystroem(
                points, blocks, kernel, N_LANDMARKS, rng.spawn(1)[0], workers
            )

        atol = _STATISTIC_RTOL * energy.kernel_mean
        # The null standard deviation is about h between two rows, divided by the number of rows.
        if _is_below_precision(
            points,
            kernel,
            100 * atol * min(blocks.sizes[blocks.y_mask].sum(), blocks.sizes[~blocks.y_mask].sum()),
        ):
            raise ValueError(_PRECISION_MESSAGE.format("X or Y"))
        statistic = (
            energy.quadratic_form * np.outer(blocks.contrast_weights, blocks.contrast_weights)
        ).sum()
        statistic = statistic if statistic > atol else 0.0
        null = draw_permutation_null(
            energy.compute_statistics, blocks, self.n_resamples, rng, workers
        )
        null = null.clip(0)
        self.pvalue_, critical_value = PermutationResult.from_null_distribution(
            statistic, null, self.alpha, atol
        )
        self.reject_ = bool(self.pvalue_ <= self.alpha)

        sqrt_factor = scale ** (kernel.degree / 2)  # representable even if its square is not
        self.statistic_ = float(statistic) * sqrt_factor * sqrt_factor
        self.critical_value_ = critical_value * sqrt_factor * sqrt_factor
        with np.errstate(over="ignore"):
            self.null_distribution_ = null * sqrt_factor * sqrt_factor
        self._witness_ = WitnessFunction(
            energy.points, energy.weights, energy.offset, kernel, scale
        )
        return self

    def _pool_samples(self, X: Any, Y: Any, groups: Any) -> tuple[Matrix, int, Array | None]:
        """Return a stacked copy of both samples, the size of the first, and the group indices."""
        x = check_input(self, check_sample(X, "X") if is_vector(X) else X, reset=True)
        if split := split_by_label(X, Y, x.shape):
            group_indices = (
                None if groups is None else check_groups(groups, x.shape[0])[np.r_[split]]
            )
            return to_float(x[np.r_[split]]), len(split[0]), group_indices
        y = check_sample(Y, "Y")
        check_same_columns(X, Y, x, y)
        group_indices = None if groups is None else check_groups(groups, x.shape[0] + y.shape[0])
        return to_float(stack_rows([x, y])), x.shape[0], group_indices

    @property
    def size_(self) -> float:
        """The excess of `statistic_` over its mean under the null hypothesis."""
        return max(0.0, self.statistic_ - float(self.null_distribution_.mean()))

    def witness(self, Z: ArrayLike) -> Array:
        """Evaluate the witness function, which locates the change from `X` to `Y`.

        The score of a row is its mean kernel value to `X` minus that to `Y`: by default, how much
        closer it is to `Y`. The scores are offset so that 0 best separates the two samples.

        Parameters
        ----------
        Z : array-like or sparse matrix of shape (n_queries, n_features)
            Query rows, often those of `Y`.

        Returns
        -------
        ndarray of shape (n_queries,)
            Positive where `Y` is denser than `X`, and negative where it is sparser.
        """
        check_is_fitted(self)
        Z = check_sample(Z, "Z") if self.n_features_in_ == 1 and is_vector(Z) else Z
        queries = to_float(check_input(self, Z, reset=False))
        return self._witness_.evaluate(queries, Workers(self.n_jobs, self.verbose))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        tags.classifier_tags = ClassifierTags(multi_class=False)  # binary labels define X and Y
        return tags
